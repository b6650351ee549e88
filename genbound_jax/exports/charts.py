"""The page's figures, as places in per cent. The browser draws them, in its own width, colours and fonts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from matplotlib.ticker import MaxNLocator

from genbound_jax.plots.column import Panel, panel_rows
from genbound_jax.plots.curves import Curve
from genbound_jax.plots.places import Places
from genbound_jax.report import Report, series

# How many characters fit along the x axis of a learner's plot.
_ROOM = 14


class Scale(NamedTuple):
    """An axis from `low` to `high`."""

    low: float
    high: float
    is_logarithmic: bool

    def percent(self, value: float) -> float:
        """How far along the axis a value lies."""
        along = math.log if self.is_logarithmic else float
        span = along(self.high) - along(self.low)
        return round(100 * (along(value) - along(self.low)) / span, 2) if span else 50.0


class Point(NamedTuple):
    """One report's mark: along the axis of n or epochs, and along that of the values, with its interval."""

    step: float
    value: float
    interval: list[float]
    is_plug_in: bool


class Plot(NamedTuple):
    """One learner's points of each curve."""

    reports: list[Report]
    lines: list[list[Point]]


class Chart(NamedTuple):
    """A plot for each learner, on shared axes. With one step, each plot is a single row."""

    title: str
    step_title: str
    curves: list[Curve]
    ticks: dict[str, float]
    steps: dict[str, float]
    plots: list[Plot]


def _value_axis(reports: Sequence[Report], panel: Panel) -> tuple[Scale, list[float]]:
    """A scale that holds every mark, and its ticks."""
    marks = [curve.marks(report) for curve in panel.curves for report in reports]
    drawn = [value for each in marks for value in (each.value, each.plug_in, *(each.interval or ()))]
    values = [value for value in drawn if value is not None]
    low, high = min(values, default=0.0), max(values, default=0.0)
    if is_logarithmic := panel.is_logarithmic(low, high):
        ticks = 10 ** MaxNLocator(5, integer=True).tick_values(math.log10(low), math.log10(high))
    else:
        low, high = min(low, 0), max(high, 0) or 1
        ticks = MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(low, high)
    return Scale(low, high, is_logarithmic), [tick for tick in ticks if low <= tick <= high]


def _chart(reports: Sequence[Report], panel: Panel, x: str, name: series.Labeller) -> Chart:
    places = Places(reports, x)
    values, ticks = _value_axis(reports, panel)
    steps = Scale(min(map(places, reports)), max(map(places, reports)), places.is_logarithmic)

    def line(curve: Curve, own: Sequence[Report]) -> list[Point]:
        points = []
        for report in sorted(own, key=places):
            value, interval, plug_in, _ = curve.marks(report)
            if (shown := plug_in if value is None else value) is not None:
                step, ends = steps.percent(places(report)), list(map(values.percent, interval or ()))
                points.append(Point(step, values.percent(shown), ends, is_plug_in=value is None))
        return points

    learners = series.grouped(reports, name).values()
    return Chart(
        title=panel.title,
        step_title=x if len(places.values) > 1 else "",
        curves=panel.curves,
        ticks={f"{tick:zg}": values.percent(tick) for tick in ticks},
        steps={label: steps.percent(number) for number, label in places.number_ticks(_ROOM).items()},
        plots=[Plot(own, [line(curve, own) for curve in panel.curves]) for own in learners],
    )


def charts(reports: Sequence[Report], bounds: Sequence[str], name: series.Labeller) -> list[Chart]:
    """The charts of one measure: against n after the last epoch, and against the epoch at the largest n.

    Args:
        reports: in the order in which their learners shall stand.
        bounds: those to draw beside the gap.
        name: what to call a report's learner.
    """
    largest = max(report.n for report in reports)
    views = {"n": series.last_epochs(reports), "epoch": [each for each in reports if each.n == largest]}

    def has_lines(x: str) -> bool:
        return any(series.varies(own, x) for own in series.grouped(views[x], name).values())

    found = []
    for x in list(filter(has_lines, views)) or ["n"]:
        for row in panel_rows([series.MeasureBlock("", views[x])], bounds):
            found += [_chart(row.reports, panel, x, name) for panel in row.panels]
    return found
