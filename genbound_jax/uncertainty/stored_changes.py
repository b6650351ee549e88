"""Paired differences for reports of formats 2 and 3, which kept a jackknife over the design and no rows."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float

from genbound_jax.report import Note, Pairing
from genbound_jax.uncertainty.spread import Error

# Past this overlap the supersamples differ by little but the noise of their runs.
_MOST_OVERLAP = 0.95
_MOST_GROUPS = 20


def changes_of(pairing: Pairing, name: str) -> Float[np.ndarray, " groups"]:
    """How a figure moves without each group of supersamples, or with k1 = 1 each group of masks."""
    if pairing.changes is not None:
        return np.array(pairing.changes[name])
    assert pairing.tables, "A pairing has changes or tables."
    by_group = np.mean(pairing.tables[name], 2)
    values = by_group[0] if len(by_group) == 1 else by_group.mean(1)
    groups = np.array_split(np.arange(len(values)), min(len(values), _MOST_GROUPS))
    return np.array([np.delete(values, group).mean() for group in groups]) - values.mean()


def _speaks_of_new_data(k1: int, overlap: float | None) -> bool:
    return k1 > 1 and overlap is not None and overlap <= _MOST_OVERLAP


def jackknife_error(
    changes: Float[np.ndarray, " groups"], k1: int, overlap: float | None, fit: float
) -> Error:
    """The jackknife's error, with Nadeau and Bengio's (2003) allowance for overlap."""
    variance = (len(changes) - 1) * float(changes.var())
    share = overlap if overlap and _speaks_of_new_data(k1, overlap) else 0.0
    return Error(
        data=k1 * share / (1 - share) * variance, runs=variance, fit=fit**2, degrees=len(changes) - 1
    )


def note_on_changes(k1: int, overlap: float | None) -> Note:
    """Says what such a comparison means."""
    meaning = "come from the spread of its few supersamples"
    if not _speaks_of_new_data(k1, overlap):
        meaning = "speak only of the samples that were measured, and are too small for new data"
    return Note(
        f"An earlier release made a report, so the intervals and p-values {meaning}. Estimate it again.",
        "old_report",
    )
