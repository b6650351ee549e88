"""What the reader of a report should know before quoting it, in words."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping

import numpy as np
from jaxtyping import Float, Int
from scipy.special import stdtrit

from genbound_jax.estimation.advice import advise
from genbound_jax.losses.masked_runs import MaskedRuns
from genbound_jax.membership.places import PlaceScores
from genbound_jax.plugin.point import PlugInEstimate
from genbound_jax.report import Note, Report
from genbound_jax.report.refuted import refuted_bounds, withhold_refuted
from genbound_jax.uncertainty.assessment import Uncertainty

# The chance that noise alone makes a mean look clear of zero.
_FALSE_ALARMS = 1e-3
# As a share of the loss's range. Losses are added up in float32.
_ROUNDING = 1e-6
# From this share of clipped losses on, the clipped loss is no longer a close stand-in for the loss.
_MUCH_CLIPPING = 0.01
_UNBALANCED = (
    "The plug-in estimate assumes that each row trains on both columns equally often, but the masks are "
    "unbalanced. Use antithetic masks, or `estimator='reference'`."
)
_WRONG_FORMULA = "Its formula does not bound the gap of every table. Check the formula."


def _margin(values: Float[np.ndarray, "count *batch"]) -> Float[np.ndarray, "*batch"]:
    """How far from zero the mean of independent values must be, to be clear of it."""
    count = len(values)
    return stdtrit(count - 1, 1 - _FALSE_ALARMS) * values.std(0, ddof=1) / np.sqrt(count)


def _looks_unpaired(scores: PlaceScores) -> Note | None:
    """Says so if the losses of both columns move one way with the mask bit, as those of one sample do.

    In a paired design the bit that trains on one column holds the other out, so both are memorised alike.
    """
    has_both_columns = (scores.weight > 0).all(-1)
    memorisation = (scores.test - scores.train)[has_both_columns]
    if len(memorisation) < 4:
        return None
    first, second = means = memorisation.mean(0)
    cancel = abs(first + second) < abs(first - second) / 2
    are_clear = (abs(means) > _margin(memorisation) + _ROUNDING).all()
    if not (cancel and are_clear):
        return None
    return Note(
        "The losses of both columns move the same way with the mask bit, so the masks look like "
        "membership masks, and the gap cancels. If they say which samples each run trained on, give "
        "them as `members`, with one output a sample.",
        "membership",
    )


def _is_clearly_negative(report: Report) -> bool:
    low, high = report.loss_range
    if report.gap_interval:
        # At the interval's own margin, one in forty learners with no gap would be suspected.
        margin = 2 * (report.gap_interval[1] - report.gap)
    elif report.samples and len(report.samples) > 1:
        margin = float(_margin(report.samples.memorisation))
    else:
        return False
    return report.gap + margin < -_ROUNDING * (high - low)


def _reversed(report: Report) -> Note | None:
    if not _is_clearly_negative(report):
        return None
    if report.keep_ratio is None:
        suspicion = "the masks may be reversed: a mask bit must be the column that trained"
    else:
        suspicion = "`members` may be reversed: it must be 1 where a run trained on a sample"
    return Note(
        f"The gap is clearly negative: the training risk is {report.train_risk:.3g}, and the held-out risk "
        f"only {report.test_risk:.3g}. Learners seldom do worse on their training data, so {suspicion}. "
        "Check too that a larger loss means a worse result.",
        "reversed",
    )


def _repeated_samples(indices: Int[np.ndarray, "k1 n 2"] | None) -> Note | None:
    if indices is None:
        return None
    ordered = np.sort(indices.reshape(len(indices), -1))
    repeats = int((ordered[:, 1:] == ordered[:, :-1]).sum())
    if not repeats:
        return None
    return Note(
        f"{repeats:,} of the design's {indices.size:,} indices repeat a sample of the same supersample, so "
        "runs are tested on samples that they also trained on, and the gap is less than on new data. Draw "
        "the indices without replacement, as gb.draw_design does.",
        "repeated_samples",
    )


def _included(report: Report) -> Note | None:
    if not report.included:
        return None
    return Note(
        f"`include` put {report.included:,} of each supersample's {2 * report.row_count:,} samples there by "
        "choice. "
        "Their own scores and tests are valid, but the risks, the gap and the bounds are for data that holds "
        "them, and not for a random draw. To quote those, use a design without `include`.",
        "included",
    )


def _diverged(report: Report) -> Note | None:
    if not report.diverged_runs:
        return None
    return Note(
        f"{report.diverged_runs} of {report.k1 * report.k2} runs diverged: some of their outputs are not "
        "finite. Every tuple with such an output counts as the worst loss.",
        "diverged",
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


def _undefined(report: Report) -> Note | None:
    names = [name for name, bound in report.bounds.items() if math.isnan(bound.gap)]
    if not names:
        return None
    return Note(f"NaN for some tuple, and so no bound: {', '.join(names)}. Check the formula.", "undefined")


def _below(report: Report, assumption: str) -> Note | None:
    """For the bounds that are below the measured gap, but that its interval does not refute."""
    names = report.bounds
    refuted = refuted_bounds(report, names)
    below = [name for name in names if report.bounds[name].gap < report.gap - 1e-12 and name not in refuted]
    if not below:
        return None
    return Note(f"Below the measured gap, and so no bound on it: {', '.join(below)}. {assumption}", "below")


def is_unbalanced(report: Report, masked: MaskedRuns) -> bool:
    """Whether the masks alone can put a plug-in value below the gap."""
    return report.estimator == "plugin" and not masked.unpaired and bool((masked.masks.mean(1) != 0.5).any())


def with_reference_values(report: Report, reference: PlugInEstimate, levels: Mapping[str, int]) -> Report:
    """The report with the reference estimator's value for each bound that unbalanced masks put too low."""
    bounds = dict(report.bounds)
    refuted = refuted_bounds(report, bounds)
    for name in refuted:
        gap, risk = map(float, reference.bounds[name])
        vacuous, grid = risk >= report.loss_range[1], report.grid and levels[name]
        bounds[name] = dataclasses.replace(bounds[name], gap=gap, risk=risk, vacuous=vacuous, grid=grid)
    readings = ", ".join(f"{name} (it read {report.bounds[name].gap:.3g})" for name in refuted)
    note = Note(
        "The masks are unbalanced, which put some plug-in values clearly below the measured gap. These are "
        f"from the reference estimator, which allows for that: {readings}.",
        "unbalanced",
    )
    return dataclasses.replace(report, bounds=bounds, notes=(*report.notes, note))


def reviewed(
    report: Report,
    masked: MaskedRuns,
    indices: Int[np.ndarray, "k1 n 2"] | None,
    scores: PlaceScores,
    uncertainty: Uncertainty,
) -> Report:
    """The report with its notes, and without any bound that its measured gap refutes.

    Args:
        report: a report with the notes of the earlier stages.
        masked: its runs.
        indices: the design's, if they were given.
        scores: those of its loss, or of one loss of its mixture.
        uncertainty: what its intervals came from.
    """
    assumption = _UNBALANCED if is_unbalanced(report, masked) else _WRONG_FORMULA
    notes = [
        None if masked.unpaired else _looks_unpaired(scores),
        _reversed(report),
        *report.notes,
        _repeated_samples(indices),
        _included(report),
        _diverged(report),
        clipped_note(report.clipped, *report.loss_range),
        _undefined(report),
        _below(report, assumption),
        *advise(report, uncertainty),
    ]
    noted = dataclasses.replace(report, notes=tuple(dict.fromkeys(filter(None, notes))))
    return withhold_refuted(noted, report.bounds, _WRONG_FORMULA)
