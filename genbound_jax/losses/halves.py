"""Outputs rearranged by role: each run's training half and held-out half."""

from __future__ import annotations

import functools
import itertools
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, PyTree, Shaped

from genbound_jax.core.numerics import Values, ratio, sqrt
from genbound_jax.losses.masked_runs import MaskedRuns
from genbound_jax.losses.options import Distance, Options
from genbound_jax.support.arrays import AnyArray, is_broken, is_traced, namespace, round_up
from genbound_jax.support.scratch import allocate, release

ByRole = tuple[Shaped[AnyArray, "runs 2 rows ..."], Bool[AnyArray, "runs 2 rows"]]


class Halves(NamedTuple):
    """Every leaf starts with the axes (runs, role). Kernels see one half of one run, without them.

    Attributes:
        outputs: a pytree of arrays (rows, ...). Rows may be padded, so that nearby n share programs.
        labels: shape (rows,), or None.
        broken: shape (rows,); the outputs that were not finite. None if there are known to be none.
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


def for_every_run(labels: Shaped[AnyArray, "k1 n 2"], k2: int) -> Shaped[np.ndarray, "k1 k2 n 2"]:
    """Labels in the shape of outputs."""
    return namespace(labels).broadcast_to(labels[:, None], (len(labels), k2, *labels.shape[1:]))


def _kernel_dtype(array: Shaped[AnyArray, "..."], distance: Distance | None) -> np.dtype:
    """32 bits, or 64 for what a user gave in 64 with JAX's x64 mode on."""
    wide = jax.dtypes.canonicalize_dtype(float) == np.float64
    if distance == "cosine":
        return np.dtype(np.float32)
    if distance or array.dtype.kind == "f":
        return np.dtype(np.float64 if wide and array.dtype.itemsize > 4 else np.float32)
    if array.dtype.kind in "iu":
        return np.dtype(np.int64 if wide and not np.can_cast(array.dtype, np.int32) else np.int32)
    return np.dtype(bool)


def _unit_length(vectors: Values) -> tuple[Values, Values]:
    """Vectors of length 1 or 0, and which of them were not finite. Their squares must not overflow."""
    if is_traced(vectors):
        broken = is_broken(vectors).any(-1, keepdims=True)
        finite = jnp.where(broken, 0, vectors).astype(jnp.promote_types(vectors.dtype, jnp.float32))
        scaled = ratio(finite, jax.lax.stop_gradient(abs(finite).max(-1, keepdims=True)))
        return ratio(scaled, sqrt((scaled**2).sum(-1, keepdims=True))), broken
    lengths = np.sqrt(np.einsum("...d,...d->...", vectors, vectors, dtype=float))[..., None]
    broken = ~np.isfinite(lengths)
    if vectors.dtype.kind in "iu":
        broken |= is_broken(vectors).any(-1, keepdims=True)
    return vectors * ratio(1, lengths).astype(np.result_type(vectors, np.float32)), broken


def _centred(vectors: Values) -> Values:
    """Each run's vectors less one point among them: far from the origin, products round distances away.

    Each coordinate of the point is one of theirs, so whole numbers stay whole, and ties stay ties.
    """
    xp = namespace(vectors)
    some = vectors.reshape(len(vectors), -1, vectors.shape[-1])[:, :9]
    ordered = xp.sort(xp.where(xp.isfinite(some), some, 0), axis=1)
    point = ordered[:, ordered.shape[1] // 2]
    return vectors - point.reshape(len(vectors), *[1] * (vectors.ndim - 2), -1)


def _any_length(vectors: Values, distance: Distance, dtype: np.dtype) -> tuple[Values, Values]:
    """Vectors as floats, and which of them are not finite, or so long that their products would not be."""
    xp = namespace(vectors)
    values = vectors.astype(xp.promote_types(vectors.dtype, np.float32))
    values = (_centred(values) if distance == "euclidean" else values).astype(dtype)
    fits = (values**2).sum(-1, keepdims=True) < np.finfo(dtype).max / 8
    return values, is_broken(vectors).any(-1, keepdims=True) | ~fits


def _cleaned(samples: Values, distance: Distance | None) -> tuple[Values, Values]:
    """Samples on three axes as kernels take them, with zeros for the broken ones, and which those are."""
    xp, dtype = namespace(samples), _kernel_dtype(samples, distance)
    with np.errstate(all="ignore"):
        if distance == "cosine":
            values, broken = _unit_length(samples)
        elif distance:
            values, broken = _any_length(samples, distance, dtype)
        elif dtype.kind == "i":
            values, broken = samples.astype(dtype), is_broken(samples)
            if not is_traced(samples) and ((values != samples) & ~broken).any():
                raise ValueError(
                    f"outputs holds integers past {8 * dtype.itemsize} bits, which JAX would cut short. "
                    "Renumber them."
                )
        else:
            values = samples.astype(dtype)
            broken = is_broken(values)
    broken = broken.reshape(*samples.shape[:3], -1).any(-1)
    if is_traced(broken) or broken.any():
        spread_out = broken.reshape(*broken.shape, *[1] * (samples.ndim - 3))
        values = xp.where(spread_out, xp.zeros((), dtype), values)
    return values.astype(dtype, copy=False), broken


def _whole(
    array: Shaped[np.ndarray, "k1 k2 n 2 ..."], masks: Bool[np.ndarray, "k1 k2 n"], distance: Distance | None
) -> ByRole:
    values, broken = _cleaned(array.reshape(-1, *array.shape[2:]), distance)
    flat_masks = masks.reshape(len(values), -1)
    return jnp.asarray(by_role(values, flat_masks)), jnp.asarray(by_role(broken, flat_masks))


def _in_parts(
    array: Shaped[np.ndarray, "k1 k2 n 2 ..."], masks: Bool[np.ndarray, "k1 k2 n"], distance: Distance | None
) -> ByRole:
    """Like `_whole`, a few runs at a time, into padded rows that may lie on disk."""
    k1, k2, n, _, *rest = array.shape
    result = allocate((k1, k2, 2, padded_rows(n), *rest), _kernel_dtype(array, distance))
    broken = np.zeros(result.shape[:4], bool)
    step = max(2**18 // array[0, 0].size, 1)
    for supersample, start in itertools.product(range(k1), range(0, k2, step)):
        runs = (supersample, slice(start, start + step))
        result[runs][:, :, :n], broken[runs][:, :, :n] = _cleaned(by_role(array[runs], masks[runs]), distance)
        release(array)
        release(result)
    return result.reshape(-1, *result.shape[2:]), broken.reshape(k1 * k2, 2, -1)


def arrange(
    outputs: PyTree[Shaped[np.ndarray, "k1 k2 n 2 ..."]],
    labels: Shaped[np.ndarray, "k1 n 2"] | None,
    masked: MaskedRuns,
    *,
    distance: Distance | None = None,
) -> Halves:
    """The halves of every run. With a `distance`, the last axis holds vectors to be compared by it."""
    leaves, structure = jax.tree.flatten(outputs)
    if not leaves or not all(leaf.size for leaf in leaves):
        raise ValueError("outputs is empty. Give at least one number for each sample.")
    rearrange = _whole if masked.traced else _in_parts
    arranged, flags = zip(*(rearrange(leaf, masked.masks, distance) for leaf in leaves), strict=True)
    broken = functools.reduce(operator.or_, flags)
    if not masked.traced and not broken.any():
        broken = None
    if labels is None:
        return Halves(jax.tree.unflatten(structure, arranged), None, broken)
    labels_by_role, _ = rearrange(for_every_run(labels, masked.k2), masked.masks, None)
    return Halves(jax.tree.unflatten(structure, arranged), labels_by_role, broken)
