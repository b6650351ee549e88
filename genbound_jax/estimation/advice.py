"""The notes that say what would make a report's limits and intervals better."""

from __future__ import annotations

from genbound_jax.core.catalog import LEADING_BOUND
from genbound_jax.design import n_for_rows
from genbound_jax.estimation.given_runs import GivenRuns
from genbound_jax.report import Note, Report
from genbound_jax.uncertainty.assessment import Uncertainty
from genbound_jax.uncertainty.constants import CONSTANTS
from genbound_jax.uncertainty.spread import Error

# An interval is wide if it reaches twice the limit, and passes it by this share of the loss's range.
_NEGLIGIBLE = 0.01
_REMEDIES = {
    "masks": "Most of that is noise in the runs: use more masks (k2).",
    "supersamples": "Most of that is the luck of the rows: examine more, with more supersamples (k1).",
    "data": "Most of that is the luck of the data set, and only more data would narrow it.",
    "tuples": "Most of that comes from sampling tuples: ask for more `tuples`.",
}


def advise(report: Report, uncertainty: Uncertainty) -> list[Note]:
    """The notes on a report's limits and intervals."""
    if not uncertainty.floors:  # Nothing was assessed.
        return []
    leading = uncertainty.figures.get(LEADING_BOUND)
    notes = [_no_limit(report), leading and _wide_interval(report, leading.error)]
    return [note for note in notes if note]


def on_the_rows(report: Report, runs: GivenRuns) -> list[Note]:
    """The notes on what the design's rows cannot show."""
    notes = [_few_rows(report, runs)] if report.gap_interval or report.row_count == 1 else []
    if report.gap_interval and runs.may_hide_overlap:
        text = (
            "It is not known how many samples or groups the supersamples share, so the intervals allow for "
            "all. For narrower ones give the design as it was drawn, with its `indices` and `provenance`."
        )
        notes.append(Note(text, "no_indices"))
    return [note for note in notes if note]


def _few_rows(report: Report, runs: GivenRuns) -> Note | None:
    rows, m = report.row_count, report.m
    # A gallery of all the others has one tuple for each row, however many rows there are.
    places = 1 if m == rows == report.tuples else m
    needed = min(max(CONSTANTS.rows_a_place * places, CONSTANTS.least_rows), places + CONSTANTS.least_rows)
    if rows >= needed:
        return None
    if _is_unpaired(report):
        finding, remedy = f"there are {rows}", "Give more samples."
    elif runs.design is None:
        finding, remedy = f"the masks have {rows}", f"Use n of at least {needed}."
    else:
        finding, remedy = f"n = {report.n:,} gives {rows}", n_for_rows(runs.design, needed)
    what = "samples" if _is_unpaired(report) else "rows"
    return Note(f"Useful intervals need at least {needed} {what}, but {finding}. {remedy}", "few_rows")


def _is_unpaired(report: Report) -> bool:
    """An unpaired design has runs and samples, and neither masks nor supersamples."""
    return report.keep_ratio is not None


def _no_limit(report: Report) -> Note | None:
    if report.bounds[LEADING_BOUND].limit is not None:
        return None
    least_masks, least_tables = CONSTANTS.least_masks, CONSTANTS.least_tables
    if report.k2 < least_masks and report.row_count > 1:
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


def _shortage(report: Report, error: Error) -> str:
    """What the largest part of the leading bound's variance comes from."""
    of_tuples = (report.bounds[LEADING_BOUND].sampling_error or 0.0) ** 2
    is_mostly_examined = report.unexamined is not None and 2 * report.unexamined <= (report.pool_size or 0)
    # Supersamples that share nothing are drawn afresh, or dealt until the pool is used up.
    is_fresh = report.overlap == 0 and report.row_count == report.n
    of_rows = "data" if is_mostly_examined and not is_fresh else "supersamples"
    variances = {"masks": error.runs + error.fit, of_rows: error.data - of_tuples, "tuples": of_tuples}
    return max(variances, key=variances.__getitem__)


def _wide_interval(report: Report, error: Error) -> Note | None:
    bound, (low, high) = report.bounds[LEADING_BOUND], report.loss_range
    if bound.limit is None or bound.interval is None:
        return None
    most = bound.interval[1]
    if most - bound.limit < max(bound.limit, _NEGLIGIBLE * (high - low)):
        return None
    finding = f"The limit of {LEADING_BOUND} is estimated at {bound.limit:.3f}, but could be {most:.3f}."
    shortage = _shortage(report, error)
    remedy = _REMEDIES[shortage]
    if _is_unpaired(report):
        remedy = remedy.replace("masks (k2)", "runs")
    return Note(f"{finding} {remedy}", f"more_{shortage}")
