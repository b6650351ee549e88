"""95% confidence intervals: of the gap, of the limits, and of bounds that have no limit.

Each is a value plus or minus `variances.margin`. A limit's is then widened by the rules in `widening`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from genbound_jax.core import formulas
from genbound_jax.core.catalog import CoreTerms, Risks
from genbound_jax.uncertainty import widening
from genbound_jax.uncertainty.constants import Constants
from genbound_jax.uncertainty.correction import Correction
from genbound_jax.uncertainty.limits import LimitTerms, limit_terms
from genbound_jax.uncertainty.measured import ByFigure, Measured
from genbound_jax.uncertainty.runs import RunLayout
from genbound_jax.uncertainty.subset import Replicates
from genbound_jax.uncertainty.variances import ErrorSource, Variances, mapped, margin, variances_of
from genbound_jax.uncertainty.widening import Informations, Interval


class FigureError(NamedTuple):
    """A figure's interval, its variances, and its value without each of the design's groups."""

    interval: Interval
    variances: Variances
    replicates: Float[np.ndarray, " groups"]


class LimitChanges(NamedTuple):
    """For each replicate, the risks, and how far the limits of the terms are from their mean."""

    risks: Risks
    changes: LimitTerms


def _around(
    value: float, name: str, sources: Sequence[ErrorSource[ByFigure]], level: float = 0.975, fit: float = 0.0
) -> FigureError:
    """The interval value +- margin, for the figure of this name. The design is the first source."""
    replicates = sources[0].replicates[name]
    variances = variances_of(sources, itemgetter(name))
    variances = variances._replace(fit=variances.fit + fit)
    half = margin(variances, len(replicates), level)
    return FigureError((value - half, value + half), variances, replicates)


def gap_errors(measured: Measured, sources: Sequence[ErrorSource[Replicates]]) -> dict[str, FigureError]:
    """The errors of the gap and of the test risk."""
    figures = mapped(measured.gaps_after, sources)
    gap = _around(measured.gap, "gap", figures)
    low, high = gap.interval
    return {
        "gap": gap._replace(interval=(max(low, -1.0), min(high, 1.0))),
        "test_risk": _around(measured.risks.test, "test_risk", figures),
    }


def plug_in_intervals(
    measured: Measured,
    sources: Sequence[ErrorSource[Replicates]],
    without_units: Replicates,
    floors: Mapping[str, float],
    gap: Interval,
) -> dict[str, Interval]:
    """Intervals around the plug-in values, for when there is too little to fit the limits.

    Each end moves out by twice the jackknife's bias if that points its way: near zero information a bound
    grows as a square root, so the jackknife sees only half of the bias. With rare errors it even gets the
    sign wrong. The lower end therefore allows for the whole floor as well.
    """
    values = measured.bounds_at(measured.risks, measured.core)
    figures = mapped(measured.bounds_after, sources)
    intervals = {}
    for name, replicates in measured.bounds_after(without_units).items():
        value = float(values[name])
        bias = (len(replicates) - 1) * (replicates.mean() - value)
        low, high = _around(value, name, figures).interval
        low = max(low - max(2 * bias, floors[name]), gap[0], 0.0)
        intervals[name] = min(low, value), high + max(-2 * bias, 0.0)
    return intervals


def limit_sources(
    measured: Measured,
    sources: Sequence[ErrorSource[Replicates]],
    correction: Correction,
    constants: Constants,
) -> list[ErrorSource[LimitChanges]]:
    """How the limits of the terms move in each source of error, and by the error of the fit."""

    def corrected(changes: Replicates, bias_changes: Float[np.ndarray, "4 groups"]) -> LimitChanges:
        bias = correction.bias[:, None] + bias_changes
        terms = limit_terms(measured.core_after(changes), bias, correction)
        centred = jax.tree.map(lambda values: values - values.mean(), terms)
        return LimitChanges(measured.risks_after(changes), centred)

    found = []
    for name, changes, weight in sources:
        bias_changes = np.zeros((4, 1)) if name == "tuples" else correction.bias_changes
        found.append(ErrorSource(name, corrected(changes, bias_changes), weight))
    # Two replicates, a standard error either side, have just that standard error.
    unchanged = jax.tree.map(lambda _: np.zeros(2), sources[0].replicates)
    either_side = np.outer(constants.fit_error * correction.modelled_bias, [-1, 1])
    return [*found, ErrorSource("fit", corrected(unchanged, either_side))]


def _information_margins(sources: Sequence[ErrorSource[LimitChanges]], level: float) -> Informations:
    groups = len(sources[0].replicates.risks.train)
    terms = [ErrorSource(name, replicates.changes, weight) for name, replicates, weight in sources]
    return np.array([margin(variances_of(terms, itemgetter(place)), groups, level) for place in range(5)])


def limit_errors(
    measured: Measured,
    layout: RunLayout,
    correction: Correction,
    sources: Sequence[ErrorSource[LimitChanges]],
    shuffled: CoreTerms,
    gap: Interval,
    constants: Constants,
) -> dict[str, FigureError]:
    """The error of each core bound's limit."""
    terms = limit_terms(measured.core, correction.bias, correction)
    informations = np.maximum(terms[:5], 0)

    # The interval of each information, and the bounds at its ends.
    of_rows = widening.margin_of_the_rows(measured, layout)
    margins = _information_margins(sources, constants.level)
    margins = np.maximum(margins, np.multiply(of_rows, measured.core[:5]))
    lower = widening.zero_unless_clear(informations - margins, margins, measured.core, shuffled)
    ends = np.column_stack([lower, informations, informations + margins])
    at_ends = measured.bounds_at(measured.risks, LimitTerms._make([*ends, terms.evenness]).as_core())

    # The bounds in each replicate. A bound's slope is infinite at zero information, so start further up.
    start = LimitTerms._make([*np.maximum(informations, constants.slope_start * margins), terms.evenness])

    def bounds(replicates: LimitChanges) -> ByFigure:
        moved = jax.tree.map(np.add, start, replicates.changes)
        return measured.bounds_at(replicates.risks, moved.as_core())

    figures = mapped(bounds, sources)
    # Noise also hides how evenly the tuples leak, which only the square-root bound depends on.
    of_evenness = (constants.root_error * formulas.square_root(correction.modelled_bias[0])) ** 2
    errors = {}
    for name, (lowest, value, highest) in at_ends.items():
        fit = of_evenness if name == "square_root" else 0.0
        error = _around(value, name, figures, constants.level, fit=fit)
        interval = widening.with_information_scale(error.interval, (lowest, highest))
        if name == "square_root":
            plug_in, share = float(measured.core.square_root), constants.root_power * of_rows
            interval = widening.with_margin_of_the_roots(interval, value, plug_in, share)
        errors[name] = error._replace(interval=widening.above_the_gap(interval, gap))
    return errors
