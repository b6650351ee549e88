"""What would make a report's figures better: more masks, more supersamples, more data or a coarser grid."""

from __future__ import annotations

from typing import NamedTuple

from genbound_jax.estimation.limits import LEAST_MASKS, LEAST_TABLES
from genbound_jax.estimation.measured import Measured
from genbound_jax.estimation.overlap import MOST_OVERLAP
from genbound_jax.estimation.probe import Probe
from genbound_jax.report import Note, Report

# The bound that notes speak of. It is usually the tightest.
_QUOTED = "fast_rate"


class Advice(NamedTuple):
    """What the notes need that a report does not hold.

    Attributes:
        on_two_levels: the fast-rate bound with `grid=2`, for a loss in [0, 1] that has a finer grid.
    """

    on_two_levels: float | None

    @classmethod
    def of(cls, measured: Measured) -> Advice:
        """The advice for these means."""
        if all(part.recipe.levels == 2 for part in measured.parts):
            return cls(None)
        coarse = measured.with_terms(measured.from_probes(Probe.on_two_levels).core)
        return cls(max(coarse[_QUOTED].item(), measured.values["gap"]))

    def notes(self, report: Report) -> list[Note]:
        """The notes on the report's limits, intervals and grid."""
        notes = _no_limit(report), _scope(report), self._grid(report)
        return [note for note in notes if note]

    def _grid(self, report: Report) -> Note | None:
        if self.on_two_levels is None:
            return None
        bound, (low, high) = report.bounds[_QUOTED], report.loss_range
        coarse = (high - low) * self.on_two_levels
        if coarse >= 0.8 * min(bound.gap, bound.gap if bound.limit is None else bound.limit):
            return None
        return Note(
            f"Use `grid=2` for tighter bounds: {_QUOTED} would read about {coarse:.3g}, where {report.grid} "
            f"levels give {bound.gap:.3g}.",
            "grid",
        )


def _no_limit(report: Report) -> Note | None:
    if report.bounds[_QUOTED].limit is not None:
        return None
    missing = "limits" if report.gap_interval else "limits or intervals"
    if report.k2 < LEAST_MASKS:
        remedy = f"Use at least {LEAST_MASKS} masks (k2)."
        return Note(f"No {missing}: {report.k2} masks are too few to estimate them. {remedy}", "few_masks")
    return Note(
        f"No limits: they need at least {LEAST_TABLES} tuples in all supersamples together. Use more "
        "supersamples (k1), rows (n) or tuples.",
        "few_tuples",
    )


def _scope(report: Report) -> Note | None:
    """Says what the intervals are for, where that is not the learner on new data."""
    if report.gap_interval is None:
        return None
    if report.k1 == 1:
        text = "The intervals are for this one supersample. To cover others, use more supersamples (k1)."
        return Note(text, "one_supersample")
    if report.overlap is None:
        return Note(
            "The intervals are for supersamples that share no samples. If these come from one data set, give "
            "the design, with its `indices`, in place of its masks.",
            "no_indices",
        )
    if report.overlap > MOST_OVERLAP:
        return Note(
            f"The supersamples share {report.overlap:.0%} of their samples, so the intervals are for this "
            "data set alone. To cover new data, use more data or a smaller n.",
            "overlap",
        )
    return None
