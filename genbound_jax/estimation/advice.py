"""The notes that say what would make a report's limits and intervals better."""

from __future__ import annotations

from genbound_jax.report import Note, Report
from genbound_jax.uncertainty.assessment import Uncertainty
from genbound_jax.uncertainty.constants import CONSTANTS
from genbound_jax.uncertainty.overlap import scope
from genbound_jax.uncertainty.shortage import Shortage

# The bound that notes speak of. It is usually the tightest.
_QUOTED = "fast_rate"
# An interval is wide if it reaches twice the limit, and passes it by this share of the loss's range.
_NEGLIGIBLE = 0.01
_REMEDIES: dict[Shortage, str] = {
    "masks": "Most of that is noise in the runs: use more masks (k2).",
    "supersamples": "For the same cost, supersamples narrow that more than masks do: use more of them (k1).",
    "data": "The supersamples share many samples: use more data, or a smaller n.",
    "tuples": "Most of that comes from sampling tuples: ask for more `tuples`.",
}


def advise(report: Report, uncertainty: Uncertainty) -> list[Note]:
    """The notes on a report's limits and intervals."""
    if not uncertainty.floors:  # Nothing was assessed.
        return []
    notes = [_no_limit(report), _wide_interval(report, uncertainty.shortage)]
    if report.gap_interval and not _is_unpaired(report):
        notes.append(scope(report.overlap, report.k1))
    return [note for note in notes if note]


def _is_unpaired(report: Report) -> bool:
    """An unpaired design has runs and samples, and neither masks nor supersamples."""
    return report.keep_ratio is not None


def _no_limit(report: Report) -> Note | None:
    if report.bounds[_QUOTED].limit is not None:
        return None
    least_masks, least_tables = CONSTANTS.least_masks, CONSTANTS.least_tables
    if report.k2 < least_masks:
        missing = "limits" if report.gap_interval else "limits or intervals"
        runs, option = ("runs", "") if _is_unpaired(report) else ("masks", " (k2)")
        finding = f"No {missing}: {report.k2} {runs} are too few to estimate them."
        return Note(f"{finding} Use at least {least_masks} {runs}{option}.", "few_masks")
    if _is_unpaired(report):
        return Note(f"No limits: they need at least {least_tables} samples. Give more.", "few_tuples")
    return Note(
        f"No limits: they need at least {least_tables} tuples in all supersamples together. Use more "
        "supersamples (k1), rows (n) or tuples.",
        "few_tuples",
    )


def _wide_interval(report: Report, shortage: Shortage | None) -> Note | None:
    bound, (low, high) = report.bounds[_QUOTED], report.loss_range
    if shortage is None or bound.limit is None or bound.interval is None:
        return None
    most = bound.interval[1]
    if most - bound.limit < max(bound.limit, _NEGLIGIBLE * (high - low)):
        return None
    finding = f"The limit of {_QUOTED} is estimated at {bound.limit:.3f}, but could be {most:.3f}."
    remedy = _REMEDIES[shortage]
    if _is_unpaired(report):
        remedy = remedy.replace("masks (k2)", "runs")
    return Note(f"{finding} {remedy}", f"more_{shortage}")
