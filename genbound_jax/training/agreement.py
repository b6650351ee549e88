"""Whether two trainings of one run gave the same outputs, up to rounding. This module does not import JAX."""

from __future__ import annotations

import math

import numpy as np
from jaxtyping import Float, Shaped

from genbound_jax.storage.files import Arrays
from genbound_jax.support.arrays import is_text

# Solvers in double precision stop at a tolerance, and some compute in single precision inside.
_LEAST_TOLERANCE = 1e-6


def _float_distance(first: Float[np.ndarray, "*shape"], second: Float[np.ndarray, "*shape"]) -> float:
    """max |first - second| / spread, or 0 if that is within the square root of the type's precision."""
    finite = np.isfinite(first) & np.isfinite(second)
    if not np.array_equal(first[~finite], second[~finite], equal_nan=True):
        return math.inf
    if not finite.any():
        return 0.0
    precision = max(float(np.finfo(array.dtype).eps) for array in (first, second))
    values = np.stack([first[finite], second[finite]]).astype(np.float64)
    difference, spread = np.abs(values[0] - values[1]).max(), np.ptp(values)
    last_digits = 16 * precision * np.abs(values).max()
    rounding = max(math.sqrt(precision), _LEAST_TOLERANCE) * spread + last_digits
    return 0.0 if difference <= rounding else float(difference / spread)


def array_distance(first: Shaped[np.ndarray, "..."], second: Shaped[np.ndarray, "..."]) -> float:
    """0 for arrays that agree. Otherwise the relative difference of floats, or the share of unequal labels.

    >>> array_distance(np.array([0, 1 + 1e-9]), np.array([0, 1.0]))
    0.0
    >>> array_distance(np.array(["a", "b"]), np.array(["a", "c"]))
    0.5
    """
    if first.shape != second.shape or is_text(first) != is_text(second):
        return math.inf
    if first.dtype.kind == second.dtype.kind == "f":
        return _float_distance(first, second)
    return float(np.mean(first != second)) if first.size else 0.0


def output_distance(first: Arrays, second: Arrays) -> float:
    """The largest `array_distance` between two runs' outputs. Summaries may be timings, and do not count."""
    names, other_names = ({name for name in each if name.startswith("outputs")} for each in (first, second))
    if names != other_names:
        return math.inf
    return max((array_distance(first[name], second[name]) for name in names), default=0.0)
