"""Outputs rearranged by role: each run's training half and held-out half."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Int, PyTree, Shaped

from genbound_jax.core.numerics import Values
from genbound_jax.losses.masked_runs import MaskedRuns
from genbound_jax.losses.options import Options
from genbound_jax.support.arrays import AnyArray, is_broken, is_traced, namespace, round_up
from genbound_jax.support.scratch import allocate, release

_NUMBERS_AT_ONCE = 2**18


class Halves(NamedTuple):
    """Every leaf starts with the axes (runs, role). Kernels see one half of one run, without them.

    Attributes:
        outputs: a pytree of arrays (rows, ...). Rows may be padded, so that nearby n share programs.
        labels: shape (rows,) or (rows, tags), or None.
        broken: shape (rows,); the outputs of a run that diverged. None if there are known to be none.
        threshold: one number, or None.
        options: those of a built-in loss. They are no leaf.
    """

    outputs: PyTree
    labels: Values
    broken: Values
    threshold: Values = None
    options: Options = Options()

    def take(self, *index: int | jax.Array) -> Halves:
        """One run, or one half of one run."""
        return jax.tree.map(lambda leaf: leaf[index], self)


class Cleaned(NamedTuple):
    """Outputs in the form and type that kernels take, and which of them are broken."""

    values: Values
    broken: Values


# From outputs with samples on their first three axes to cleaned ones, with one flag for each sample.
Cleaner = Callable[[Shaped[np.ndarray, "runs a b ..."]], Cleaned]


def padded_rows(n: int) -> int:
    """The number of rows that n is padded to: a multiple of the block of the all-pairs route."""
    return round_up(n, 128 if n <= 1024 else 512)


def by_role(
    array: Shaped[AnyArray, "runs n 2 *rest"], masks: Bool[AnyArray, "runs n"]
) -> Shaped[np.ndarray, "runs 2 n *rest"]:
    """The training sample of each row, then its held-out one."""
    runs, n = masks.shape
    columns = masks[:, None] ^ np.array([[0], [1]])
    return namespace(array, masks).asarray(array)[np.arange(runs)[:, None, None], np.arange(n), columns]


def _for_every_run(
    labels: Shaped[AnyArray, "k1 n 2 *tags"], k2: int
) -> Shaped[np.ndarray, "k1 k2 n 2 *tags"]:
    """Labels in the shape of outputs."""
    return namespace(labels).broadcast_to(labels[:, None], (len(labels), k2, *labels.shape[1:]))


def codes_by_role(codes: Int[np.ndarray, "k1 n 2"], masked: MaskedRuns) -> Int[np.ndarray, "runs 2 n"]:
    """The codes of the labels in each half of every run, with no padding."""
    by_run = _for_every_run(codes, masked.k2).reshape(-1, masked.n, 2)
    return by_role(by_run, masked.masks.reshape(-1, masked.n))


def kernel_dtype(given: np.dtype) -> np.dtype:
    """32 bits, or 64 for what a user gave in 64 with JAX's x64 mode on."""
    has_x64 = jax.dtypes.canonicalize_dtype(float) == np.float64
    if given.kind == "f":
        return np.dtype(np.float64 if has_x64 and given.itemsize > 4 else np.float32)
    if given.kind in "iu":
        return np.dtype(np.int64 if has_x64 and not np.can_cast(given, np.int32) else np.int32)
    return np.dtype(bool)


def without_broken(
    values: Shaped[np.ndarray, "runs a b ..."], flags: Bool[np.ndarray, "runs a b ..."]
) -> Cleaned:
    """Zeros for each sample with any flag set."""
    xp = namespace(values)
    broken = flags.reshape(*values.shape[:3], -1).any(-1)
    if is_traced(broken) or broken.any():
        of_each_number = broken.reshape(*broken.shape, *[1] * (values.ndim - 3))
        values = xp.where(of_each_number, xp.zeros((), values.dtype), values)
    return Cleaned(values, broken)


def cleaned_numbers(samples: Shaped[np.ndarray, "runs a b ..."]) -> Cleaned:
    """Any outputs, with their values as they are."""
    dtype = kernel_dtype(samples.dtype)
    with np.errstate(all="ignore"):
        values = samples.astype(dtype)
    broken = is_broken(samples if dtype.kind == "i" else values)
    if dtype.kind == "i" and not is_traced(samples) and ((values != samples) & ~broken).any():
        raise ValueError(
            f"outputs holds integers past {8 * dtype.itemsize} bits, which JAX would cut. Renumber them."
        )
    return without_broken(values, broken)


def _kept_labels(labels: Shaped[np.ndarray, "runs a b ..."]) -> Cleaned:
    """A label is never broken: a `where` must see the NaN that it leaves out."""
    return Cleaned(labels.astype(kernel_dtype(labels.dtype)), np.zeros(labels.shape[:3], bool))


def _whole(
    array: Shaped[np.ndarray, "k1 k2 n 2 ..."], masks: Bool[np.ndarray, "k1 k2 n"], clean: Cleaner
) -> Cleaned:
    """An array by role, with shape (runs, 2, n, ...)."""
    values, broken = clean(array.reshape(-1, *array.shape[2:]))
    flat_masks = masks.reshape(len(values), -1)
    return Cleaned(jnp.asarray(by_role(values, flat_masks)), jnp.asarray(by_role(broken, flat_masks)))


def _in_parts(
    array: Shaped[np.ndarray, "k1 k2 n 2 ..."], masks: Bool[np.ndarray, "k1 k2 n"], clean: Cleaner
) -> Cleaned:
    """Like `_whole`, a few runs at a time, into padded rows that may lie on disk."""
    k1, k2, n = masks.shape
    example = clean(array[0, :1, :1]).values
    values = allocate((k1, k2, 2, padded_rows(n), *example.shape[3:]), example.dtype)
    broken = np.zeros(values.shape[:4], bool)
    step = max(_NUMBERS_AT_ONCE // array[0, 0].size, 1)
    for supersample, start in itertools.product(range(k1), range(0, k2, step)):
        runs = (supersample, slice(start, start + step))
        part = clean(by_role(array[runs], masks[runs]))
        values[runs][:, :, :n] = part.values
        broken[runs][:, :, :n] = part.broken
        release(array)
        release(values)
    return Cleaned(values.reshape(-1, *values.shape[2:]), broken.reshape(k1 * k2, 2, -1))


def labels_by_role(
    labels: Shaped[np.ndarray, "k1 n 2 *tags"], masked: MaskedRuns
) -> Shaped[np.ndarray, "runs 2 rows *tags"]:
    """The labels of each half of every run."""
    rearrange = _whole if masked.traced else _in_parts
    return rearrange(_for_every_run(labels, masked.k2), masked.masks, _kept_labels).values


def arrange(
    outputs: PyTree[Shaped[np.ndarray, "k1 k2 n 2 ..."]],
    labels: Shaped[np.ndarray, "k1 n 2 *tags"] | None,
    masked: MaskedRuns,
    clean: Cleaner = cleaned_numbers,
) -> Halves:
    """The halves of every run."""
    leaves, structure = jax.tree.flatten(outputs)
    if not leaves or not all(leaf.size for leaf in leaves):
        raise ValueError("outputs is empty. Give at least one number for each sample.")
    rearrange = _whole if masked.traced else _in_parts
    parts = [rearrange(leaf, masked.masks, clean) for leaf in leaves]
    values = jax.tree.unflatten(structure, [part.values for part in parts])
    broken = functools.reduce(operator.or_, [part.broken for part in parts])
    if not masked.traced and not broken.any():
        broken = None
    return Halves(values, None if labels is None else labels_by_role(labels, masked), broken)
