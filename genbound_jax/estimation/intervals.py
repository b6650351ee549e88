"""From means and their errors to the limits of the bounds, and to 95% intervals."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float
from scipy.special import stdtrit

from genbound_jax.core import formulas
from genbound_jax.core.catalog import CoreTerms, Risks, gap_bounds
from genbound_jax.core.numerics import Values
from genbound_jax.estimation.limits import Fitted
from genbound_jax.estimation.measured import Measured, Spread, Statistics
from genbound_jax.estimation.probe import Replicates

Interval = tuple[float, float]
# The standard error of a fit, as a share of the bias that it removes from an information.
_FIT_ERROR = 0.06


def quantile(groups: int) -> float:
    """How many standard errors of a jackknife with so many groups make half of a 95% interval."""
    return float(stdtrit(groups - 1, 0.975))


def combined_errors(spreads: Sequence[Spread], values: Sequence[Statistics]) -> dict[str, float]:
    """Each statistic's standard error from independent sources, given its values after their changes."""
    errors: dict[str, float] = {}
    for spread, statistics in zip(spreads, values, strict=True):
        for name, each in statistics.items():
            errors[name] = float(np.hypot(errors.get(name, 0), spread.error(each)))
    return errors


def plug_in_interval(value: float, bias: float, floor: float, margin: float, gap: Interval) -> Interval:
    """An interval for a bound that has no limit, and whose jackknife bias is `bias`.

    Near zero information a bound grows as a square root, so the jackknife sees only half of the bias; with
    rare errors it even gets the sign wrong. The lower end therefore allows for the whole floor as well.
    """
    low = max(value - max(2 * bias, floor) - margin, gap[0], 0)
    return min(low, value), value + 2 * max(-bias, 0) + margin


def _evenness(laws: CoreTerms) -> Values:
    """The mean root of I_difference over the root of its mean. It is 1 where all tuples leak alike."""
    return (laws.square_root + 1e-9) / (formulas.square_root(laws.difference) + 1e-9)


class Limits(NamedTuple):
    """The limits of a mixture's informations and bounds.

    Attributes:
        informations: unbiased as far as the fit is, so one that is near zero can be negative.
    """

    measured: Measured
    fitted: Fitted
    informations: CoreTerms

    @classmethod
    def of(cls, measured: Measured, fitted: Fitted) -> Limits:
        """Takes the fitted bias off the measured means."""
        return cls(measured, fitted, jax.tree.map(np.subtract, measured.core, fitted.bias))

    def _bounds(self, risks: Risks, informations: CoreTerms, laws: CoreTerms) -> Statistics:
        core = CoreTerms._make(np.maximum(each, 0) for each in informations)
        core = core._replace(square_root=_evenness(laws) * formulas.square_root(core.difference))
        further = bool(self.measured.parts[0].recipe.further)
        return gap_bounds(risks, core, binary=self.measured.binary, further=further)

    def at(self, informations: CoreTerms) -> dict[str, float]:
        """The bounds at these informations. None can truly be below the gap, or below 0."""
        bounds = self._bounds(self.measured.risks, informations, self.fitted.laws)
        return {name: max(float(value), self.measured.values["gap"], 0) for name, value in bounds.items()}

    def after(self, start: CoreTerms, changes: Replicates, laws: CoreTerms) -> Statistics:
        """The bounds after each change of the risks, and of the informations from `start`."""
        informations = jax.tree.map(np.add, start, changes.core)
        return self._bounds(self.measured.risks_after(changes), informations, laws)


class LimitErrors(NamedTuple):
    """By name, each bound's interval, its value in each replicate, and the standard error besides."""

    intervals: dict[str, Interval]
    replicates: dict[str, Float[np.ndarray, " groups"]]
    other_errors: dict[str, float]


def limit_errors(
    limits: Limits, main: Spread, refitted: Fitted, sampling: Sequence[Spread], gap: Interval
) -> LimitErrors:
    """The errors of the limits. `main` leaves out runs or supersamples, and `refitted` the same ones.

    A bound is the root of an information near zero, and nearly linear in it further up. An interval holds
    both of the intervals that are symmetric on those two scales.
    """
    bias_changes = jax.tree.map(lambda bias: bias - bias.mean(), refitted.bias)
    changes = jax.tree.map(lambda core, bias: core - core.mean() - bias, main.changes.core, bias_changes)
    main = main._replace(changes=main.changes._replace(core=changes))
    t = quantile(len(main.changes.train))

    fit_errors = _FIT_ERROR * np.abs(limits.fitted.bias)
    by_source = [[spread.error(each) for each in spread.changes.core] for spread in (main, *sampling)]
    margins = t * np.linalg.norm(np.vstack([by_source, fit_errors]), axis=0)
    informations = np.maximum(limits.informations, 0)
    lowest = limits._bounds(
        limits.measured.risks, CoreTerms._make(informations - margins), limits.fitted.laws
    )
    highest = limits.at(CoreTerms._make(informations + margins))

    # At zero information a bound's slope is infinite. From here it is that of the chord to the upper end.
    start = CoreTerms._make(np.maximum(informations, margins / 4))
    replicates = limits.after(start, main.changes, refitted.laws)
    misfit = CoreTerms._make(np.outer(fit_errors, [-1, 1]))
    others = [*sampling, Spread(Replicates(np.zeros(2), np.zeros(2), misfit))]
    other_errors = combined_errors(
        others, [limits.after(start, each.changes, limits.fitted.laws) for each in others]
    )

    intervals = {}
    for name, value in limits.at(limits.informations).items():
        margin = t * np.hypot(main.error(replicates[name]), other_errors[name])
        low = max(min(value - margin, lowest[name]), gap[0], 0)
        high = max(value + margin, highest[name], gap[1])
        intervals[name] = (float(low), float(high))
    return LimitErrors(intervals, replicates, other_errors)
