"""Supersamples that come from one data set share samples, so their spread understates their error."""

from __future__ import annotations

import numpy as np
from jaxtyping import Int

# Past this overlap the spread of supersamples holds little but the noise of their runs.
MOST_OVERLAP = 0.95


def overlap(indices: Int[np.ndarray, "k1 n 2"]) -> float | None:
    """The mean share of samples that two supersamples have in common. It estimates 2n / pool_size.

    >>> overlap(np.array([[[0, 1], [2, 3]], [[3, 4], [5, 6]]]))
    0.25
    """
    k1 = len(indices)
    if k1 == 1:
        return None
    members = np.concatenate([np.unique(supersample) for supersample in indices])
    _, uses = np.unique(members, return_counts=True)
    shared = (uses * (uses - 1)).sum()
    return float(shared / ((k1 - 1) * len(members)))


def widening(share: float | None, k1: int) -> float:
    """The factor on a standard error across supersamples whose overlap is `share`.

    It makes the variance s^2 (1 / k1 + f / (1 - f)), after Nadeau and Bengio (2003).
    """
    if share is None or share > MOST_OVERLAP:
        return 1.0
    return float(np.sqrt(1 + k1 * share / (1 - share)))
