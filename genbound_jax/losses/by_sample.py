"""A formula on each sample's output, a few samples at a time: outputs may fill the memory, or lie on disk."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Shaped

from genbound_jax.support.arrays import ArrayInput, as_array, is_broken, is_tensor, is_traced, namespace

_NUMBERS_AT_ONCE = 2**18


def without_copy(values: ArrayInput, name: str) -> Shaped[np.ndarray, "..."]:
    """Like `as_array`, but numbers in bfloat16 stay so. `each_sample` widens them part by part."""
    if is_traced(values) or "bfloat16" not in str(getattr(values, "dtype", "")):
        return as_array(values, name)
    if is_tensor(values):
        return values.detach().cpu().view(sys.modules["torch"].int16).numpy().view(jnp.bfloat16)
    return np.asarray(values)


def as_floats(array: Shaped[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
    """In 64 bits on the host, with NaN for the mark of a run that diverged."""
    xp = namespace(array)
    wide = array.astype(xp.promote_types(array.dtype, np.float32) if is_traced(array) else float)
    return xp.where(is_broken(array), np.nan, wide) if array.dtype.kind in "iu" else wide


def each_sample(
    formula: Callable[..., Shaped[np.ndarray, "*samples"]],
    outputs: Shaped[np.ndarray, "k1 k2 n 2 width"],
    *labels: Shaped[np.ndarray, "k1 n 2 ..."],
) -> Shaped[np.ndarray, "k1 k2 n 2"]:
    """One value for each sample, from its outputs as floats and from any labels."""
    if is_traced(outputs, *labels):
        return formula(
            as_floats(namespace(outputs, *labels).asarray(outputs)), *(each[:, None] for each in labels)
        )
    if outputs.strides[3] == 0 and all(each.strides[2] == 0 for each in labels):
        # Without pairs of samples, both columns are the same one.
        once = _in_parts(formula, outputs[:, :, :, :1], [each[:, :, :1] for each in labels])
        return np.broadcast_to(once, outputs.shape[:4])
    return _in_parts(formula, outputs, list(labels))


def _in_parts(
    formula: Callable[..., Shaped[np.ndarray, "*samples"]],
    outputs: Shaped[np.ndarray, "k1 k2 n columns width"],
    labels: list[Shaped[np.ndarray, "k1 n columns ..."]],
) -> Shaped[np.ndarray, "k1 k2 n columns"]:
    k1, k2, n = outputs.shape[:3]
    rows_at_once = max(_NUMBERS_AT_ONCE // outputs[0, 0, 0].size, 1)
    runs_at_once = max(rows_at_once // n, 1)

    def of_part(supersample: int, runs: slice, rows: slice) -> Shaped[np.ndarray, "runs rows columns"]:
        own_labels = [each[supersample, None, rows] for each in labels]
        with np.errstate(all="ignore"):
            return formula(as_floats(outputs[supersample, runs, rows]), *own_labels)

    found = np.empty(outputs.shape[:4], of_part(0, slice(1), slice(1)).dtype)
    starts = itertools.product(range(k1), range(0, k2, runs_at_once), range(0, n, rows_at_once))
    for supersample, run, row in starts:
        runs, rows = slice(run, run + runs_at_once), slice(row, row + rows_at_once)
        found[supersample, runs, rows] = of_part(supersample, runs, rows)
    return found
