"""95% confidence intervals of the test risk, the gap and the bounds, each from its `spread.error_of`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from genbound_jax.core import formulas
from genbound_jax.core.catalog import CoreTerms
from genbound_jax.core.numerics import ratio
from genbound_jax.uncertainty.measured import Measured
from genbound_jax.uncertainty.spread import Error, Interval, RowTable, Sampling, error_of
from genbound_jax.uncertainty.subset import Replicates

# An event that was not seen in N trials has a chance below this over N, at 95% confidence.
_RULE_OF_THREE = 3.0
_INFORMATIONS = ("difference", "pair", "minus", "plus", "least")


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


def of_test_risk(spread: Spread) -> Figure:
    """The test risk's interval. It allows for errors so rare that none was seen."""
    error, risk = spread.error(spread.tables.test), float(spread.measured.risks.test)
    top = max(float(spread.measured.means.valid_share), risk)
    low, high = (top * end for end in wilson_interval(risk / top, error.margin / top))
    unseen = min(_RULE_OF_THREE * spread.one_sample * spread.sampling.variance_kept, top)
    return Figure((min(low, top - unseen, risk), max(high, unseen, risk)), spread.tables.test, error)


def of_gap(spread: Spread) -> Figure:
    """The gap's interval."""
    table, gap = spread.tables.test - spread.tables.train, spread.measured.gap
    error = spread.error(table)
    widest = max(float(spread.measured.means.valid_share), abs(gap))
    return Figure((max(gap - error.margin, -widest), min(gap + error.margin, widest)), table, error)


class _Chords(NamedTuple):
    """A bound across the intervals of its inputs, which are the training risk and the informations.

    A bound's slope is infinite at zero information, so a tangent would be no guide.

    Attributes:
        value: the bound at the estimates.
        slopes: by input, the slope from one end of its interval to the other.
        middle: the mean of the bound at both ends of its information's interval.
    """

    value: float
    slopes: dict[str, float]
    middle: float


def _chords(measured: Measured, terms: CoreTerms, margins: Mapping[str, float]) -> dict[str, _Chords]:
    """Those of each core bound, from the margin of "train" and of each information."""
    # The first place moves no input. Then each in turn goes down by its margin, and up.
    moves = {name: np.zeros(1 + 2 * len(margins)) for name in margins}
    for place, name in enumerate(margins):
        moves[name][1 + 2 * place : 3 + 2 * place] = -margins[name], margins[name]
    informations = {name: np.maximum(getattr(terms, name) + moves[name], 0) for name in _INFORMATIONS}
    evenness = ratio(terms.square_root, formulas.square_root(terms.difference)) or 1.0
    moved = CoreTerms(**informations, square_root=evenness * formulas.square_root(informations["difference"]))
    risks = measured.risks_after(Replicates(train=moves["train"], test=0.0, core=moved))

    chords = {}
    for bound, values in measured.bounds_at(risks, moved).items():
        value, ends = float(values[0]), dict(zip(margins, values[1:].reshape(-1, 2), strict=True))
        slopes = {name: (high - low) / (2 * margins[name]) for name, (low, high) in ends.items()}
        sag = sum(ends[name].mean() - value for name in _INFORMATIONS)
        chords[bound] = _Chords(value, slopes, middle=value + float(sag))
    return chords


def of_bounds(spread: Spread, terms: CoreTerms, fit: CoreTerms) -> dict[str, Figure]:
    """The interval of each core bound, around its value at some terms.

    Args:
        spread: that of the plug-in terms.
        terms: the estimates of the terms.
        fit: their further standard errors.
    """
    of_terms = spread.tables.core
    tables = {"train": spread.tables.train} | {name: getattr(of_terms, name) for name in _INFORMATIONS}
    fits = {"train": 0.0} | fit._asdict()
    margins = {name: spread.error(table, fits[name]).margin for name, table in tables.items()}

    figures = {}
    for bound, (value, slopes, middle) in _chords(spread.measured, terms, margins).items():
        table = np.sum([slope * tables[name] for name, slope in slopes.items()], 0)
        of_fit = sum(slope * fits[name] for name, slope in slopes.items())
        if bound == "square_root":
            of_fit = np.hypot(of_fit, fit.square_root)
            # A mean of roots grows as a root if all tuples leak more, but in proportion if more tuples leak.
            table = max(table, of_terms.square_root, key=lambda each: spread.error(each).margin)
        error = spread.error(table, float(of_fit))
        interval = min(middle - error.margin, value), max(middle + error.margin, value)
        figures[bound] = Figure(interval, table, error)
    return figures


def of_limits(
    spread: Spread, terms: CoreTerms, fit: CoreTerms, floors: Mapping[str, float]
) -> dict[str, Figure]:
    """The intervals of the limits, whose terms have the further standard errors `fit`.

    A fit to few tables can take noise for a leak. The floor shows what noise alone gives, so an interval
    starts at 0 unless the plug-in value is above its floor by the margin.
    """
    measured, figures = spread.measured, of_bounds(spread, terms, fit)
    plug_ins = measured.bounds_at(measured.risks, measured.core)
    for bound, figure in figures.items():
        if plug_ins[bound] - floors[bound] <= figure.error.margin:
            figures[bound] = figure._replace(interval=(0.0, figure.interval[1]))
    return figures


def of_plug_ins(spread: Spread, floors: Mapping[str, float]) -> dict[str, Figure]:
    """The intervals of the bounds where there is too little to fit their limits.

    A plug-in information reads too high, by up to its floor. A mean of their roots can also read too low, but
    by Jensen's inequality it is truly at most the root of their mean.
    """
    read = spread.measured.core
    as_if_even = read._replace(square_root=formulas.square_root(read.difference))
    figures = of_bounds(spread, as_if_even, fit=CoreTerms._make(np.zeros(len(read))))
    allowances = dict(floors)
    allowances["square_root"] += float(as_if_even.square_root - read.square_root)
    for bound, figure in figures.items():
        low, high = figure.interval
        figures[bound] = figure._replace(interval=(low - allowances[bound], high))
    return figures


def above_the_gap(figure: Figure, gap: Figure) -> Figure:
    """Raises each end to that of the gap's interval, and to 0, since no true bound is below either."""
    low, high = np.maximum(figure.interval, gap.interval).tolist()
    return figure._replace(interval=(max(low, 0.0), high))
