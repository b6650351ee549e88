"""From a jackknife's replicates to 95% intervals: of the gap, of limits, and of bounds that have none."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float
from scipy.special import stdtrit

from genbound_jax.core.catalog import CoreTerms
from genbound_jax.core.numerics import Values, ratio
from genbound_jax.counting.means import weighted_sum
from genbound_jax.estimation.advice import Shortage
from genbound_jax.uncertainty.limits import Limits, evenness
from genbound_jax.uncertainty.measured import Measured, Spread, Statistics, jackknife_error
from genbound_jax.uncertainty.runs import Runs
from genbound_jax.uncertainty.subset import Replicates

Interval = tuple[float, float]
# Informations are skewed, so a limit's interval needs a little more than Student's 97.5% to cover 95%.
_SKEWED_LEVEL = 0.9825
# Below this k1, a limit's margin is at least so many of the standard errors that the rows give.
_FEW_SUPERSAMPLES, _ROW_ERRORS = 10, 2.1
# A mean of square roots goes as a power of the mean information that is between 1/2 and 1.
_ROOT_POWER = 0.75


class Spreads(NamedTuple):
    """The sources of error. `runs` leaves out units. So does `main` with k1 = 1, and else supersamples."""

    main: Spread
    runs: Spread
    sampling: Sequence[Spread]

    @property
    def quantile(self) -> float:
        """How many standard errors make half of a 95% interval."""
        return quantile(len(self.main.changes.train))


class Error(NamedTuple):
    """A statistic's interval, its value in each main replicate, and the standard error that those miss."""

    interval: Interval
    replicates: Float[np.ndarray, " groups"]
    other: float


def quantile(groups: int) -> float:
    """Student's quantile for a 95% interval from a jackknife with so many groups."""
    return float(stdtrit(groups - 1, 0.975))


def combined_errors(spreads: Sequence[Spread], after: Callable[[Replicates], Statistics]) -> dict[str, float]:
    """The standard error of each statistic from independent sources."""
    errors: dict[str, float] = {}
    for spread in spreads:
        for name, values in after(spread.changes).items():
            errors[name] = float(np.hypot(errors.get(name, 0), spread.error(values)))
    return errors


def gap_error(measured: Measured, spreads: Spreads) -> Error:
    """The error of the measured gap."""

    def gaps(changes: Replicates) -> Statistics:
        risks = measured.risks_after(changes)
        return {"gap": risks.test - risks.train}

    gap, replicates = measured.values["gap"], gaps(spreads.main.changes)["gap"]
    other = combined_errors(spreads.sampling, gaps).get("gap", 0.0)
    margin = spreads.quantile * np.hypot(spreads.main.error(replicates), other)
    return Error((max(gap - margin, -1), min(gap + margin, 1)), replicates, other)


def plug_in_intervals(
    measured: Measured, spreads: Spreads, floors: Mapping[str, float], gap: Interval
) -> dict[str, Interval]:
    """Intervals around the plug-in values, for when there is too little to fit the limits.

    Near zero information a bound grows as a square root, so the jackknife sees only half of the bias; with
    rare errors it even gets the sign wrong. The lower end therefore allows for the whole floor as well.
    """
    errors = combined_errors([spreads.main, *spreads.sampling], measured.after)
    without_runs = measured.after(spreads.runs.changes)
    found = {}
    for name, floor in floors.items():
        value, margin = measured.values[name], spreads.quantile * errors[name]
        bias = (len(without_runs[name]) - 1) * (without_runs[name].mean() - value)
        low = max(value - max(2 * bias, floor) - margin, gap[0], 0)
        found[name] = min(low, value), value + 2 * max(-bias, 0) + margin
    return found


def _misfit(errors: CoreTerms) -> Spread:
    """The fit's standard errors, as the two replicates that would give them."""
    return Spread(Replicates(np.zeros(2), np.zeros(2), CoreTerms._make(np.outer(errors, [-1, 1]))))


def _least_margin(measured: Measured, runs: Runs) -> float:
    """The least margin of an information, as a share of its plug-in value.

    A few supersamples can agree by chance, and do so often where most are alike and some are far off. Their
    rows are many, and show about how much they must differ. Where a tuple has several rows, each row also
    acts on tuples that it does not start, which doubles its effect at least.
    """
    if not 1 < runs.k1 < _FEW_SUPERSAMPLES:
        return 0.0
    shares, deviations = [], []
    for part in measured.parts:
        by_row, row_tuples = part.counted.rows.information, part.counted.row_tuples
        expected = by_row.sum(1, keepdims=True) * row_tuples / row_tuples.sum()
        shares.append(by_row)
        deviations.append((2 if part.tuples > runs.n else 1) * (by_row - expected))
    share, deviation = (weighted_sum(measured.weights, each) for each in (shares, deviations))
    # Supersamples that overlap differ less than independent ones.
    apart = np.sqrt(1 - (runs.overlap or 0))
    return float(_ROW_ERRORS * apart * ratio(np.linalg.norm(deviation), share.sum()))


def limit_errors(limits: Limits, spreads: Spreads, shuffled: CoreTerms, gap: Interval) -> dict[str, Error]:
    """The error of each core bound's limit.

    A bound is the root of an information near zero, and nearly linear in it further up. Its interval holds
    both of those that are symmetric on these two scales. A fit to few tables can take noise for a leak, so
    an information's interval reaches 0 unless it stands clear of what it reads with `shuffled` masks.
    """
    measured, refitted, changes = limits.measured, limits.refitted(), spreads.main.changes
    moved = jax.tree.map(np.subtract, changes.core, refitted.bias)
    centred = jax.tree.map(lambda values: values - values.mean(), moved)
    main = spreads.main._replace(changes=changes._replace(core=centred))
    others = [*spreads.sampling, _misfit(limits.fitted.error)]

    informations = np.maximum(limits.informations, 0)
    by_source = [[spread.error(each) for each in spread.changes.core] for spread in (main, *others)]
    t = stdtrit(len(changes.train) - 1, _SKEWED_LEVEL)
    least = main.factor * _least_margin(measured, limits.runs)
    margins = np.maximum(t * np.linalg.norm(by_source, axis=0), np.multiply(least, measured.core))
    stands_clear = np.subtract(measured.core, np.mean(shuffled, 1)) > margins
    lower = np.where(stands_clear, informations - margins, 0)
    ends = CoreTerms._make(np.column_stack([lower, informations, informations + margins]))
    at_ends = limits.bounds(measured.risks, ends, limits.evenness)

    # At zero information a bound's slope is infinite. From here it is that of the chord to the upper end.
    start = CoreTerms._make(np.maximum(informations, margins / 4))

    def after(changes: Replicates, evenness: Values = limits.evenness) -> Statistics:
        return limits.bounds(
            measured.risks_after(changes), jax.tree.map(np.add, start, changes.core), evenness
        )

    replicates = after(main.changes, evenness(jax.tree.map(np.add, measured.core, changes.core), refitted))
    other_errors = combined_errors(others, after)
    other_errors["square_root"] = float(
        np.hypot(other_errors["square_root"], limits.fitted.error.square_root)
    )

    found = {}
    for name, (lowest, value, highest) in at_ends.items():
        margin = t * np.hypot(main.error(replicates[name]), other_errors[name])
        if name == "square_root":
            margin = max(margin, _ROOT_POWER * least * measured.values[name])
        low = max(min(value - margin, lowest), gap[0], 0)
        high = max(value + margin, highest, gap[1])
        found[name] = Error((low, high), replicates[name], other_errors[name])
    return found


def shortage(limits: Limits, spreads: Spreads) -> Shortage:
    """What there is too little of: the largest part of the variance of the fast-rate bound's information."""
    between = jackknife_error(spreads.main.changes.core.least) ** 2
    within = min(jackknife_error(spreads.runs.changes.core.least) ** 2, between)
    widening = spreads.main.factor**2
    variances: dict[Shortage, float] = {
        "masks": widening * within + limits.fitted.error.least**2,
        "supersamples": between - within,
        "data": (widening - 1) * (between - within),
        "tuples": sum(spread.error(spread.changes.core.least) ** 2 for spread in spreads.sampling),
    }
    return max(variances, key=variances.__getitem__)
