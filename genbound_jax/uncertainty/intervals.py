"""95% confidence intervals of the test risk, the gap and the bounds, each from its `spread.error_of`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from genbound_jax.core import formulas
from genbound_jax.core.catalog import RISKS, NamedMeans
from genbound_jax.core.numerics import ratio
from genbound_jax.uncertainty.linking import BASE, Links
from genbound_jax.uncertainty.measured import ByFigure, Measured
from genbound_jax.uncertainty.spread import Error, Interval, RowTable, Sampling, error_of
from genbound_jax.uncertainty.subset import Replicates

# An event that was not seen in N trials has a chance below this over N, at 95% confidence.
_RULE_OF_THREE = 3.0
_TINY = 1e-9


class Figure(NamedTuple):
    """A figure's interval, and what it came from."""

    interval: Interval
    table: RowTable
    error: Error

    def scaled(self, factor: float) -> Figure:
        """The same for a loss that is so many times as large."""
        (low, high), (data, runs, fit, degrees) = self.interval, self.error
        error = Error(factor**2 * data, factor**2 * runs, factor**2 * fit, degrees)
        return Figure((factor * low, factor * high), factor * self.table, error)


class Spread(NamedTuple):
    """All that the rows show of a loss in [0, 1].

    Attributes:
        measured: its means.
        tables: the `RowTable` of each of those.
        sampling: how the rows were drawn.
        one_sample: how far one sample can move a supersample's risk.
    """

    measured: Measured
    tables: Replicates
    sampling: Sampling
    one_sample: float

    def error(self, table: RowTable, fit: float = 0.0) -> Error:
        """The error of the figure that has this table."""
        return error_of(table, self.sampling, one_sample=self.one_sample, fit=fit)


def wilson_interval(risk: float, margin: float) -> Interval:
    """Wilson's (1927) interval, in which the variance grows with risk x (1 - risk) as that of a count does.

    It is near risk +- margin where the margin is small, and is skewed away from 0 and 1.

    >>> [round(end, 3) for end in wilson_interval(0.02, 0.02)]
    [0.008, 0.052]
    """
    spread = risk * (1 - risk)
    if spread <= 0:
        return risk, risk
    pull = margin**2 / spread
    middle, half = risk + pull / 2, np.sqrt(margin**2 + pull**2 / 4)
    return float((middle - half) / (1 + pull)), float((middle + half) / (1 + pull))


def of_test_risk(spread: Spread, of_tuples: float) -> Figure:
    """The test risk's interval. It allows for errors so rare that none was seen.

    `of_tuples` is a further standard error, from sampling tuples.
    """
    error, risk = spread.error(spread.tables["test"], of_tuples), float(spread.measured.read["test"])
    top = max(spread.measured.valid_share, risk)
    low, high = (top * end for end in wilson_interval(risk / top, error.margin / top))
    unseen = min(_RULE_OF_THREE * spread.one_sample * spread.sampling.variance_kept, top)
    return Figure((min(low, top - unseen, risk), max(high, unseen, risk)), spread.tables["test"], error)


def of_gap(spread: Spread, unseen: float) -> Figure:
    """The gap's interval, with a further standard error for what the rows and runs do not show."""
    table, gap = spread.tables["test"] - spread.tables["train"], spread.measured.gap
    error = spread.error(table, unseen)
    widest = max(spread.measured.valid_share, abs(gap))
    return Figure((max(gap - error.margin, -widest), min(gap + error.margin, widest)), table, error)


def _bounds_along(
    spread: Spread, links: Links, means: NamedMeans, margins: Mapping[str, float]
) -> tuple[ByFigure, Float[np.ndarray, " inputs 2"]]:
    """Each bound at these means, and then with each input in turn down by its margin, and up.

    The mean root follows I_difference, as it would if all tuples leaked more or less. By itself it only
    goes up. The second result is how it moves with each input.
    """
    moved = {name: np.full(1 + 2 * len(margins), float(means[name])) for name in margins}
    for place, (name, margin) in enumerate(margins.items()):
        moved[name][1 + 2 * place : 3 + 2 * place] += 0 if name == "square_root" else -margin, margin
    moved |= {name: np.maximum(moved[name], 0) for name in BASE}
    evenness = ratio(means["square_root"], formulas.square_root(means["difference"])) or 1.0
    roots = evenness * formulas.square_root(moved["difference"])
    moved["square_root"] += roots - roots[0]
    own = {name: moved[name] for name in links.slopes}
    followed = links.following(means | own, {name: moved[name] for name in BASE})
    return spread.measured.bounds_at(followed), roots[1:].reshape(-1, 2)


def of_bounds(spread: Spread, links: Links, means: NamedMeans, fits: NamedMeans) -> dict[str, Figure]:
    """The interval of each bound, around its value at some means.

    A bound's inputs are the risks, the core terms, and what further terms do not share with those. Its slope
    is infinite at zero information, so it is taken along a chord across each input's own interval.

    Args:
        spread: that of the plug-in means.
        links: how further terms follow the core ones.
        means: the estimates of the means.
        fits: further standard errors of some inputs.
    """
    tables = {name: spread.tables[name] for name in BASE} | links.residuals(spread.tables)
    # Where no sample moves a residual, that is because its term has none.
    spreads = dict.fromkeys(BASE, spread) | dict.fromkeys(links.slopes, spread._replace(one_sample=_TINY))
    margins = {name: spreads[name].error(table, fits.get(name, 0.0)).margin for name, table in tables.items()}
    along, roots = _bounds_along(spread, links, means, margins)

    # A mean of roots grows as a root if all tuples leak more, but in proportion if more tuples leak.
    root_slope = np.diff(roots).sum() / (2 * margins["difference"])
    if_more_leak = tables["square_root"] - root_slope * tables["difference"]

    figures = {}
    for bound, values in along.items():
        value, ends = float(values[0]), dict(zip(margins, values[1:].reshape(-1, 2), strict=True))
        of_root = (ends.pop("square_root")[1] - value) / margins["square_root"]
        rises = {name: high - low for name, (low, high) in ends.items() if high != low}
        slopes = {name: rise / (2 * margins[name]) for name, rise in rises.items()}
        table = sum((slope * tables[name] for name, slope in slopes.items()), 0 * if_more_leak)
        if of_root:
            table = max(table, table + of_root * if_more_leak, key=lambda each: spread.error(each).margin)
        of_fit = sum(abs(slope) * fits.get(name, 0.0) for name, slope in slopes.items())
        error = spread.error(table, float(np.hypot(of_fit, of_root * fits.get("square_root", 0.0))))
        middle = value + sum(float(ends[name].mean()) - value for name in ends if name not in RISKS)
        interval = min(middle - error.margin, value), max(middle + error.margin, value)
        figures[bound] = Figure(interval, table, error)
    return figures


def of_limits(
    spread: Spread, links: Links, limits: NamedMeans, fits: NamedMeans, floors: Mapping[str, float]
) -> dict[str, Figure]:
    """The intervals of the bounds at the `limits` of their terms.

    A fit to few tables can take noise for a leak. The floor shows what noise alone gives, so an interval
    reaches down to 0 unless the plug-in value is above its floor by the margin.
    """
    figures, plug_ins = of_bounds(spread, links, limits, fits), spread.measured.bounds_at({})
    for bound, figure in figures.items():
        if plug_ins[bound] - floors[bound] <= figure.error.margin:
            low, high = figure.interval
            figures[bound] = figure._replace(interval=(min(low, 0.0), high))
    return figures


def of_plug_ins(
    spread: Spread, links: Links, fits: NamedMeans, floors: Mapping[str, float]
) -> dict[str, Figure]:
    """The intervals of the bounds where there is too little to fit their limits.

    A plug-in information reads too high, by up to its floor. A mean of their roots can also read too low, but
    by Jensen's inequality it is truly at most the root of their mean.
    """
    measured = spread.measured
    even_root = formulas.square_root(measured.read["difference"])
    as_if_even = links.following(measured.read, {"square_root": even_root})
    figures = of_bounds(spread, links, as_if_even, fits)
    plug_ins, raised = measured.bounds_at({}), measured.bounds_at(as_if_even)
    for bound, figure in figures.items():
        low, high = figure.interval
        allowance = abs(floors[bound]) + abs(float(raised[bound] - plug_ins[bound]))
        figures[bound] = figure._replace(interval=(low - allowance, high))
    return figures


def above_the_gap(figure: Figure, gap: Figure) -> Figure:
    """Raises each end to that of the gap's interval, and to 0, since no true bound is below either."""
    low, high = np.maximum(figure.interval, gap.interval).clip(0).tolist()
    return figure._replace(interval=(low, high))
