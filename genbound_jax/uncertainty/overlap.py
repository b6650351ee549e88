"""Supersamples that come from one data set share samples, so their spread understates their error."""

from __future__ import annotations

import numpy as np
from jaxtyping import Int

from genbound_jax.report import Note
from genbound_jax.uncertainty.constants import CONSTANTS


def overlap(identifiers: Int[np.ndarray, "k1 *places"]) -> float | None:
    """The mean share of their members that two supersamples have in common. It is None with k1 = 1.

    Args:
        identifiers: for each supersample, the identifiers of the independent things that it holds, such as
            the positions of its samples in the data. For those, the result estimates 2n / pool_size.

    >>> overlap(np.array([[[0, 1], [2, 3]], [[3, 4], [5, 6]]]))
    0.25
    """
    k1 = len(identifiers)
    if k1 == 1:
        return None
    members = np.concatenate([np.unique(supersample) for supersample in identifiers])
    _, uses = np.unique(members, return_counts=True)
    shared = (uses * (uses - 1)).sum()
    return float(shared / ((k1 - 1) * len(members)))


def hidden_variance(share: float | None, k1: int) -> float:
    """The variance that an overlap of f = `share` hides, as a multiple of the jackknife's.

    With s^2 the variance across supersamples, the jackknife gives s^2 / k1. The whole variance is
    s^2 (1 / k1 + f / (1 - f)), after Nadeau and Bengio (2003), so the multiple is k1 f / (1 - f).

    >>> hidden_variance(0.5, k1=5)
    5.0
    """
    if share is None or share > CONSTANTS.most_overlap:
        return 0.0
    return k1 * share / (1 - share)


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
    if share > CONSTANTS.most_overlap:
        return Note(
            f"The supersamples share {share:.0%} of their samples, so the intervals are for this data set "
            "alone. To cover new data, use more data or a smaller n.",
            "overlap",
        )
    return None
