"""What the reader of a report should know before quoting it, and what would make it better, in words."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping

import numpy as np
from jaxtyping import Float
from scipy.special import stdtrit

from genbound_jax.core.catalog import LEADING_BOUND
from genbound_jax.design import n_for_rows
from genbound_jax.estimation.given_runs import GivenRuns
from genbound_jax.losses.masked_runs import MaskedRuns
from genbound_jax.membership.places import PlaceScores
from genbound_jax.report import Bound, Note, Report
from genbound_jax.report.quoting import ROUNDING, readings, refuted_bounds, withhold_refuted
from genbound_jax.uncertainty.assessment import Uncertainty
from genbound_jax.uncertainty.constants import CONSTANTS
from genbound_jax.uncertainty.spread import Error

# The chance that noise alone makes a mean look clear of zero.
_FALSE_ALARMS = 1e-3
# From this share of clipped losses on, the clipped loss is no longer a close stand-in for the loss.
_MUCH_CLIPPING = 0.01
# An interval is wide if it reaches twice the limit, and passes it by this share of the loss's range.
_NEGLIGIBLE = 0.01
_UNBALANCED = (
    "The plug-in estimate assumes that each row trains on both columns equally often, but the masks are "
    "unbalanced. Use antithetic masks, or `estimator='reference'`."
)
_WRONG_FORMULA = "Its formula does not bound the gap of every table. Check the formula."
_REMEDIES = {
    "masks": "Most of that is noise in the runs: use more masks (k2).",
    "supersamples": "Most of that is the luck of the rows: examine more, with more supersamples (k1).",
    "data": "Most of that is the luck of the data set, and only more data would narrow it.",
    "tuples": "Most of that comes from sampling tuples: ask for more `tuples`.",
}


def _margin(values: Float[np.ndarray, "count *batch"]) -> Float[np.ndarray, "*batch"]:
    """How far from zero the mean of independent values must be, to be clear of it."""
    count = len(values)
    return stdtrit(count - 1, 1 - _FALSE_ALARMS) * values.std(0, ddof=1) / np.sqrt(count)


def _looks_unpaired(scores: PlaceScores) -> bool:
    """Whether the losses of both columns move one way with the mask bit, as those of one sample do.

    In a paired design the bit that trains on one column holds the other out, so both are memorised alike.
    """
    has_both_columns = (scores.weight > 0).all(-1)
    memorisation = (scores.test - scores.train)[has_both_columns]
    if len(memorisation) < 4:
        return False
    first, second = means = memorisation.mean(0)
    cancel = abs(first + second) < abs(first - second) / 2
    return cancel and (abs(means) > _margin(memorisation) + ROUNDING).all()


def _is_clearly_negative(report: Report) -> bool:
    low, high = report.loss_range
    if report.gap_interval:
        # At the interval's own margin, one in forty learners with no gap would be suspected.
        margin = 2 * (report.gap_interval[1] - report.gap)
    elif report.samples and len(report.samples) > 1:
        margin = float(_margin(report.samples.memorisation))
    else:
        return False
    return report.gap + margin < -ROUNDING * (high - low)


def _on_misread_masks(report: Report, masked: MaskedRuns, scores: PlaceScores) -> Iterator[Note]:
    if not masked.unpaired and _looks_unpaired(scores):
        yield Note(
            "The losses of both columns move the same way with the mask bit, so the masks look like "
            "membership masks, and the gap cancels. If they say which samples each run trained on, give "
            "them as `members`, with one output a sample.",
            "membership",
        )
    if _is_clearly_negative(report):
        if masked.unpaired:
            suspicion = "`members` may be reversed: it must be 1 where a run trained on a sample"
        else:
            suspicion = "the masks may be reversed: a mask bit must be the column that trained"
        yield Note(
            f"The gap is clearly negative: the training risk is {report.train_risk:.3g}, and the held-out "
            f"risk only {report.test_risk:.3g}. Learners seldom do worse on their training data, so "
            f"{suspicion}. Check too that a larger loss means a worse result.",
            "reversed",
        )


def _on_few_rows(report: Report, runs: GivenRuns) -> Iterator[Note]:
    rows, m = report.row_count, report.m
    # A gallery of all the others has one tuple for each row, however many rows there are.
    places = 1 if m == rows == report.tuples else m
    needed = min(max(CONSTANTS.rows_a_place * places, CONSTANTS.least_rows), places + CONSTANTS.least_rows)
    if rows < needed and (report.gap_interval or rows == 1):
        if runs.masked.unpaired:
            shortfall = f"samples, but there are {rows}. Give more samples."
        elif runs.design is None:
            shortfall = f"rows, but the masks have {rows}. Use n of at least {needed}."
        else:
            shortfall = f"rows, but n = {report.n:,} gives {rows}. {n_for_rows(runs.design, needed)}"
        yield Note(f"Useful intervals need at least {needed} {shortfall}", "few_rows")


def _on_the_design(report: Report, runs: GivenRuns) -> Iterator[Note]:
    if report.gap_interval and runs.may_hide_overlap:
        yield Note(
            "It is not known how many samples or groups the supersamples share, so the intervals allow for "
            "all. For narrower ones give the design as it was drawn, with its `indices` and `provenance`.",
            "no_indices",
        )
    if runs.indices is not None:
        ordered = np.sort(runs.indices.reshape(report.k1, -1))
        if repeats := int((ordered[:, 1:] == ordered[:, :-1]).sum()):
            yield Note(
                f"{repeats:,} of the design's {ordered.size:,} indices repeat a sample of the same "
                "supersample, so runs are tested on samples that they also trained on, and the gap is less "
                "than on new data. Draw the indices without replacement, as gb.draw_design does.",
                "repeated_samples",
            )
    if report.included:
        yield Note(
            f"`include` put {report.included:,} of each supersample's {2 * report.row_count:,} samples there "
            "by choice. Their own scores and tests are valid, but the risks, the gap and the bounds are for "
            "data that holds them, and not for a random draw. To quote those, use a design without "
            "`include`.",
            "included",
        )


def clipped_note(share: float | None, low: float, high: float) -> Note | None:
    """Says how many of the losses of a report or a certificate were clipped, if any."""
    if not share:
        return None
    return Note(
        f"{100 * share:.4g}% of the losses were clipped to [{low:g}, {high:g}], and every "
        "figure is for the clipped loss. To measure more of the loss, widen `loss_range`.",
        "clipped" if share >= _MUCH_CLIPPING else "slightly_clipped",
    )


def _on_the_figures(report: Report, masked: MaskedRuns) -> Iterator[Note]:
    if report.diverged_runs:
        yield Note(
            f"{report.diverged_runs} of {report.k1 * report.k2} runs diverged: some of their outputs are not "
            "finite. Every tuple with such an output counts as the worst loss.",
            "diverged",
        )
    if clipped := clipped_note(report.clipped, *report.loss_range):
        yield clipped
    # A bound that the gap's interval refutes is withheld, with a note of its own.
    refuted = refuted_bounds(report, report.bounds)
    gaps = {name: bound.gap for name, bound in report.bounds.items() if name not in refuted}
    if undefined := ", ".join(name for name in gaps if math.isnan(gaps[name])):
        yield Note(f"NaN for some tuple, and so no bound: {undefined}. Check the formula.", "undefined")
    if below := ", ".join(name for name in gaps if gaps[name] < report.gap - 1e-12):
        assumption = _UNBALANCED if is_unbalanced(report, masked) else _WRONG_FORMULA
        yield Note(f"Below the measured gap, and so no bound on it: {below}. {assumption}", "below")


def _no_limit(report: Report, masked: MaskedRuns) -> Note:
    least_masks, least_tables = CONSTANTS.least_masks, CONSTANTS.least_tables
    if report.k2 < least_masks and report.row_count > 1:
        missing = "limits" if report.gap_interval else "limits or intervals"
        runs, option = ("runs", "") if masked.unpaired else ("masks", " (k2)")
        finding = f"No {missing}: {report.k2} {runs} are too few to estimate them."
        return Note(f"{finding} Use at least {least_masks} {runs}{option}.", "few_masks")
    if masked.unpaired:
        what = "samples. Give more."
    else:
        what = "tuples in all supersamples together. Use more supersamples (k1), rows (n) or tuples."
    return Note(f"No limits: they need at least {least_tables} {what}", "few_tuples")


def _shortage(report: Report, error: Error) -> str:
    """What the largest part of the leading bound's variance comes from."""
    of_tuples = (report.bounds[LEADING_BOUND].sampling_error or 0.0) ** 2
    is_mostly_examined = report.unexamined is not None and 2 * report.unexamined <= (report.pool_size or 0)
    # Supersamples that share nothing are drawn afresh, or dealt until the pool is used up.
    is_fresh = report.overlap == 0 and report.row_count == report.n
    of_rows = "data" if is_mostly_examined and not is_fresh else "supersamples"
    variances = {"masks": error.runs + error.fit, of_rows: error.data - of_tuples, "tuples": of_tuples}
    return max(variances, key=variances.__getitem__)


def _on_the_limits(report: Report, masked: MaskedRuns, uncertainty: Uncertainty) -> Iterator[Note]:
    bound, (low, high) = report.bounds[LEADING_BOUND], report.loss_range
    if bound.limit is None:
        if uncertainty.floors:  # Else nothing was assessed.
            yield _no_limit(report, masked)
    elif bound.interval and bound.interval[1] - bound.limit >= max(bound.limit, _NEGLIGIBLE * (high - low)):
        most, shortage = bound.interval[1], _shortage(report, uncertainty.figures[LEADING_BOUND].error)
        finding = f"The limit of {LEADING_BOUND} is estimated at {bound.limit:.3f}, but could be {most:.3f}."
        remedy = _REMEDIES[shortage].replace("masks (k2)", "runs") if masked.unpaired else _REMEDIES[shortage]
        yield Note(f"{finding} {remedy}", f"more_{shortage}")


def is_unbalanced(report: Report, masked: MaskedRuns) -> bool:
    """Whether the masks alone can put a plug-in value below the gap."""
    return report.estimator == "plugin" and not masked.unpaired and bool((masked.masks.mean(1) != 0.5).any())


def with_reference_values(report: Report, reference: Mapping[str, Bound]) -> Report:
    """The report with the reference estimator's bounds, where unbalanced masks put its own too low."""
    note = Note(
        "The masks are unbalanced, which put some plug-in values clearly below the measured gap. These are "
        f"from the reference estimator, which allows for that: {readings(report, reference)}.",
        "unbalanced",
    )
    return dataclasses.replace(report, bounds={**report.bounds, **reference}, notes=(*report.notes, note))


def reviewed(report: Report, runs: GivenRuns, scores: PlaceScores, uncertainty: Uncertainty) -> Report:
    """The report with its notes, and without any bound that its measured gap refutes.

    Args:
        report: a report with the notes of the earlier stages.
        runs: its runs.
        scores: those of its loss, or of one loss of its mixture.
        uncertainty: what its intervals came from.
    """
    notes = [
        *_on_misread_masks(report, runs.masked, scores),
        *report.notes,
        *_on_few_rows(report, runs),
        *_on_the_design(report, runs),
        *_on_the_figures(report, runs.masked),
        *_on_the_limits(report, runs.masked, uncertainty),
    ]
    noted = dataclasses.replace(report, notes=tuple(dict.fromkeys(notes)))
    return withhold_refuted(noted, report.bounds, _WRONG_FORMULA)
