"""The page's figures, as places in per cent. The browser draws them, in its own width, colours and fonts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from matplotlib.colors import LogNorm, Normalize
from matplotlib.ticker import LogLocator, MaxNLocator

from genbound_jax.plots.column import Panel, panel_rows
from genbound_jax.plots.curves import Curve
from genbound_jax.plots.places import Places
from genbound_jax.report import Report, series

# How many characters fit along the x axis of a learner's plot.
_ROOM = 14


def _percent(scale: Normalize, value: float) -> float:
    return round(100 * float(scale(value)), 2)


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


def _value_axis(reports: Sequence[Report], panel: Panel) -> tuple[Normalize, list[float]]:
    """A scale that holds every mark, and its ticks."""
    marks = [curve.marks(report) for curve in panel.curves for report in reports]
    drawn = [value for each in marks for value in (each.value, each.plug_in, *(each.interval or ()))]
    values = [value for value in drawn if value is not None]
    low, high = min(values, default=0.0), max(values, default=0.0)
    if panel.is_logarithmic(low, high):
        return LogNorm(low, high), list(LogLocator(numticks=6).tick_values(low, high))
    low, high = min(low, 0), max(high, 0) or 1
    return Normalize(low, high), list(MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(low, high))


def _chart(reports: Sequence[Report], panel: Panel, x: str, name: series.Labeller) -> Chart:
    places = Places(reports, x)
    numbers = list(map(places, reports))
    values, ticks = _value_axis(reports, panel)
    steps = (LogNorm if places.is_logarithmic else Normalize)(min(numbers), max(numbers))

    def line(curve: Curve, own: Sequence[Report]) -> list[Point]:
        points = []
        for report in sorted(own, key=places):
            value, interval, plug_in, _ = curve.marks(report)
            if (shown := plug_in if value is None else value) is not None:
                step, ends = (
                    _percent(steps, places(report)),
                    [_percent(values, end) for end in interval or ()],
                )
                points.append(Point(step, _percent(values, shown), ends, is_plug_in=value is None))
        return points

    learners = series.grouped(reports, name).values()
    return Chart(
        title=panel.title,
        step_title=x if len(places.values) > 1 else "",
        curves=panel.curves,
        ticks={f"{tick:zg}": _percent(values, tick) for tick in ticks if 0 <= values(tick) <= 1},
        steps={label: _percent(steps, number) for number, label in places.number_ticks(_ROOM).items()},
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
