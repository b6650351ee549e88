"""JAX holds 32 bits unless its x64 mode is on. What users give in 64 must survive that, or be refused."""

from __future__ import annotations

import warnings

import jax
import numpy as np
from jaxtyping import Float, Shaped

from genbound_jax.support.arrays import is_traced

_SAMPLE = 2**20
# Rounding may move numbers by this share of their spread. Ordinary data moves by about 1e-7 of it.
_TOLERANCE = 1e-3
_X64 = "or switch on 64 bits with jax.config.update('jax_enable_x64', True)"


def jax_dtype(array: Shaped[np.ndarray, "..."]) -> np.dtype:
    """The type that JAX gives an array of numbers."""
    return np.dtype(jax.dtypes.canonicalize_dtype(array.dtype))


def integers_fit(array: Shaped[np.ndarray, "..."]) -> bool:
    """Whether JAX holds every integer of an array as it is."""
    if array.dtype.kind not in "iu" or jax_dtype(array) == array.dtype or not array.size:
        return True
    limits = np.iinfo(jax_dtype(array))
    return bool(limits.min <= array.min() and array.max() <= limits.max)


def _check_rounding(values: Float[np.ndarray, "samples columns"], name: str) -> None:
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        rounded = values.astype(np.float32)
        finite = np.isfinite(rounded)  # Whatever overflows is reported as a run that diverged.
        error = abs(rounded - values).mean(0, where=finite)
        size = abs(values).mean(0, where=finite)
        spread = values.std(0, where=finite)
    varies = spread > 1e-14 * size  # Less than that is float64's own rounding of a constant.
    lost = varies & (error > _TOLERANCE * spread)
    if lost.any():
        raise ValueError(
            f"{name} holds numbers near {size[lost][0]:.3g} that differ by about {spread[lost][0]:.3g}, "
            f"which JAX's 32 bits would round away. Centre and rescale them, {_X64}."
        )
    if (error > 0.25).any():
        warnings.warn(
            f"{name} holds numbers so large that JAX's 32 bits move them by about {np.nanmax(error):.3g}. "
            f"If differences of that size matter, subtract an offset, {_X64}.",
            RuntimeWarning,
            stacklevel=2,
        )


def check_survives(array: Shaped[np.ndarray, "..."], name: str, *, by_column: bool = False) -> None:
    """Refuses numbers that JAX would change by more than ordinary rounding.

    With `by_column`, the first axis holds samples, and each feature is held to its own spread.
    """
    if is_traced(array) or not array.size or jax_dtype(array) == array.dtype:
        return
    if not integers_fit(array):
        raise ValueError(
            f"{name} holds integers past 32 bits, which JAX would cut short. Renumber them, {_X64}."
        )
    if array.dtype.kind != "f":
        return
    rng = np.random.default_rng(0)
    if by_column:
        count = max(_SAMPLE // array[0].size, 16)
        some = array if len(array) <= count else array[rng.integers(len(array), size=count)]
        _check_rounding(some.reshape(len(some), -1), name)
    else:
        count = _SAMPLE // 16
        some = array.ravel() if array.size <= count else array.flat[rng.integers(array.size, size=count)]
        _check_rounding(some[:, None], name)
