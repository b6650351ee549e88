"""What would make a report's figures better: more masks, more supersamples, more data or a coarser grid."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, NamedTuple

from genbound_jax.report import Note, Report
from genbound_jax.uncertainty.fit import LEAST_MASKS, LEAST_TABLES
from genbound_jax.uncertainty.measured import Measured
from genbound_jax.uncertainty.overlap import scope
from genbound_jax.uncertainty.subset import TupleSubset

if TYPE_CHECKING:
    from genbound_jax.uncertainty.assessment import Uncertainty

Shortage = Literal["masks", "supersamples", "data", "tuples"]
# The bound that notes speak of. It is usually the tightest.
_QUOTED = "fast_rate"
# An interval is wide if it reaches twice the limit, and passes it by this share of the loss's range.
_NEGLIGIBLE = 0.01
_REMEDIES: dict[Shortage, str] = {
    "masks": "Most of that is noise in the runs: use more masks (k2).",
    "supersamples": "Supersamples differ that much: use more of them (k1).",
    "data": "The supersamples share many samples: use more data, or a smaller n.",
    "tuples": "Most of that comes from sampling tuples: ask for more `tuples`.",
}


def on_two_levels(measured: Measured) -> float | None:
    """What the quoted bound would read with `grid=2`, if the losses were counted on a finer grid."""
    if all(part.recipe.levels == 2 for part in measured.parts):
        return None
    coarse = measured.with_terms(measured.from_subsets(TupleSubset.on_two_levels).core)
    return max(coarse[_QUOTED].item(), measured.values["gap"])


class Advice(NamedTuple):
    """What the notes need that a report does not hold.

    Attributes:
        on_two_levels: see the function of that name.
        shortage: what would narrow the limits' intervals most.
    """

    on_two_levels: float | None
    shortage: Shortage | None = None

    def notes(self, report: Report) -> list[Note]:
        """The notes on the report's limits, intervals and grid."""
        meaning = scope(report.overlap, report.k1) if report.gap_interval else None
        notes = _no_limit(report), self._wide(report), meaning, self._grid(report)
        return [note for note in notes if note]

    def _wide(self, report: Report) -> Note | None:
        bound, (low, high) = report.bounds[_QUOTED], report.loss_range
        if self.shortage is None or bound.limit is None or bound.interval is None:
            return None
        most = bound.interval[1]
        if most - bound.limit < max(bound.limit, _NEGLIGIBLE * (high - low)):
            return None
        finding = f"The limit of {_QUOTED} is estimated at {bound.limit:.3f}, but could be {most:.3f}."
        return Note(f"{finding} {_REMEDIES[self.shortage]}", f"more_{self.shortage}")

    def _grid(self, report: Report) -> Note | None:
        bound = report.bounds[_QUOTED]
        present = bound.gap if bound.limit is None else min(bound.gap, bound.limit)
        if self.on_two_levels is None or self.on_two_levels >= 0.8 * present - 1e-6:
            return None
        return Note(
            f"Use `grid=2` for tighter bounds: the plug-in {_QUOTED} would read about "
            f"{self.on_two_levels:.3f}, where {report.grid} levels give {bound.gap:.3f}.",
            "grid",
        )


def _no_limit(report: Report) -> Note | None:
    if report.bounds[_QUOTED].limit is not None or report.bounds[_QUOTED].floor is None:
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


def advise(report: Report, uncertainty: Uncertainty) -> list[Note]:
    """The notes on a report's limits, intervals and grid."""
    advised = uncertainty.advice.notes(report)
    if report.keep_ratio is None:
        return advised
    notes = []
    for note in advised:
        if note.kind == "few_tuples":
            notes.append(Note(f"No limits: they need at least {LEAST_TABLES} samples. Give more.", note.kind))
        elif note.kind != "one_supersample":
            notes.append(Note(note.replace("masks (k2)", "runs").replace("masks", "runs"), note.kind))
    return notes
