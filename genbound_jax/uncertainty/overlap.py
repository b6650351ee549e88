"""Supersamples that come from one data set share samples, so their spread understates their error."""

from __future__ import annotations

import numpy as np
from jaxtyping import Int

from genbound_jax.report import Note

# Past this overlap the spread of supersamples holds little but the noise of their runs.
_MOST_OVERLAP = 0.95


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
    if share is None or share > _MOST_OVERLAP:
        return 1.0
    return float(np.sqrt(1 + k1 * share / (1 - share)))


def scope(share: float | None, k1: int) -> Note | None:
    """Says what intervals are for, where that is not the learner on new data."""
    if k1 == 1:
        text = "The intervals are for this one supersample. To cover others, use more supersamples (k1)."
        return Note(text, "one_supersample")
    if share is None:
        return Note(
            "The intervals are for supersamples that share no samples. If these come from one data set, give "
            "the design, with its `indices`, in place of its masks.",
            "no_indices",
        )
    if share > _MOST_OVERLAP:
        return Note(
            f"The supersamples share {share:.0%} of their samples, so the intervals are for this data set "
            "alone. To cover new data, use more data or a smaller n.",
            "overlap",
        )
    return None
