"""Outputs rearranged by role: each run's training half and held-out half, ready for the devices."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, PyTree, Shaped

from genbound_jax.arrays import DIVERGED, allocate, release, round_up


class Halves(NamedTuple):
    """Every leaf starts with the axes (runs, role). Kernels see one half of one run, without them.

    Rows are padded, so that programs are shared between nearby n. `broken` marks outputs that were not
    finite, and is None when there are none; so are `labels` and `threshold` for losses without them.
    """

    outputs: PyTree[Shaped[Any, "*lead rows ..."]]
    labels: Shaped[Any, "*lead rows"]
    broken: Bool[Any, "*lead rows"] | None
    threshold: Float[Any, "*lead"] = None

    def take(self, *index: Any) -> Halves:
        """One run, or one half of one run."""
        return jax.tree.map(lambda leaf: leaf[index], self)


def padded_rows(n: int) -> int:
    """The number of rows that n is padded to: a multiple of the block of the all-pairs route."""
    return round_up(n, 128 if n <= 1024 else 512)


def _stored_type(array: np.ndarray) -> Any:
    if array.dtype.kind not in "iu":
        return bool if array.dtype == bool else np.float32
    if array.min() < -(2**31) or array.max() >= 2**31:
        raise ValueError("outputs holds integers past 32 bits, which JAX would cut short. Renumber them.")
    return np.int32


def _by_role(
    array: Shaped[np.ndarray, "k1 k2 n 2 *rest"], masks: Bool[np.ndarray, "k1 k2 n"], unit: bool
) -> tuple[Shaped[np.ndarray, "runs 2 rows *rest"], Bool[np.ndarray, "runs 2 rows"]]:
    k1, k2, n, _, *rest = array.shape
    result = allocate((k1, k2, 2, padded_rows(n), *rest), np.float32 if unit else _stored_type(array))
    broken = np.zeros(result.shape[:4], bool)
    step = max(2**18 // array[0, 0].size, 1)
    for supersample, start in ((i, j) for i in range(k1) for j in range(0, k2, step)):
        runs = (supersample, slice(start, start + step))
        columns = masks[runs][:, None] ^ np.array([[0], [1]])
        part = array[runs][np.arange(len(columns))[:, None, None], np.arange(n), columns]
        with np.errstate(all="ignore"):
            if unit:
                lengths = np.sqrt(np.einsum("...d,...d->...", part, part, dtype=float))[..., None]
                bad = ~np.isfinite(lengths)
                part = part * (1 / np.where(lengths > 0, lengths, 1)).astype(np.result_type(part, "f4"))
            else:
                part = part.astype(result.dtype)
                bad = part == DIVERGED if result.dtype == np.int32 else ~np.isfinite(part)
        bad = bad.reshape(*columns.shape, -1).any(-1)
        part[bad] = 0
        result[runs][:, :, :n], broken[runs][:, :, :n] = part, bad
        release(array)
        release(result)
    return result.reshape(-1, *result.shape[2:]), broken.reshape(k1 * k2, 2, -1)


def arrange(
    outputs: PyTree[Shaped[np.ndarray, "k1 k2 n 2 ..."]],
    labels: Shaped[np.ndarray, "k1 n 2"] | None,
    masks: Bool[np.ndarray, "k1 k2 n"],
    *,
    unit: bool,
) -> Halves:
    """Arranges outputs a few runs at a time. With `unit`, their last axis is scaled to unit length."""
    leaves, structure = jax.tree.flatten(outputs)
    if not leaves or not all(leaf.size for leaf in leaves):
        raise ValueError("outputs is empty. Give at least one number for each sample.")
    arranged, flags = zip(*(_by_role(leaf, masks, unit) for leaf in leaves), strict=True)
    broken = functools.reduce(np.logical_or, flags)
    if labels is not None:
        labels = _by_role(np.broadcast_to(labels[:, None], (*masks.shape, 2)), masks, False)[0]
    return Halves(jax.tree.unflatten(structure, arranged), labels, broken if broken.any() else None)
