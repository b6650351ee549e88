"""Quantities of reports as curves against one x: where each report stands, and a line for each learner."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator
from matplotlib.transforms import ScaledTranslation

from genbound_jax.plots.style import CAUTION_MARK, GREY, Look, bound_look, learner_colours, literal
from genbound_jax.report import Report, Setting, quoting, series
from genbound_jax.report.series import loss_title, shown
from genbound_jax.report.shared_notes import marks_of, shared_notes
from genbound_jax.support.arrays import check_choice

THREE_BOUNDS = ("square_root", "binary_kl", "fast_rate")
_POINTS_AN_INCH = 72
_AXIS_TITLES = {
    "n": "Training set size $n$",
    "m": "Samples in a loss $m$",
    "epoch": "Epoch",
    "k1": "Supersamples $k_1$",
    "k2": "Masks $k_2$",
    "name": "",
    "loss": "Loss",
    "measure": "Measure",
}
_MOST_TICKS = 10


def usual_x(reports: Sequence[Report]) -> str:
    """The first that varies within a learner of epoch, n and the numeric hyper-parameters; else n."""
    by_name = series.grouped(reports, lambda report: report.name).values()
    numeric = [
        key
        for key in series.param_names(reports)
        if key not in series.FIELDS and all(series.is_number(each.params.get(key)) for each in reports)
    ]
    for key in ("epoch", "n", *numeric):
        if any(series.varies(alike, key) for alike in by_name):
            return key
    return "n"


class Places:
    """The place of each report. Values that are not numbers stand side by side, and unjoined."""

    def __init__(self, reports: Sequence[Report], x: str) -> None:
        self._x = x
        self.values = list(dict.fromkeys(map(self._value, reports)))
        self.are_numbers = all(map(series.is_number, self.values))
        spans_a_decade = self.are_numbers and 0 < 10 * min(map(self, reports)) <= max(map(self, reports))
        self.is_logarithmic = spans_a_decade and x != "epoch"
        counts_groups = x == "n" and all(report.per_group for report in reports)
        self._title = "Training groups $n$" if counts_groups else _AXIS_TITLES.get(x, literal(x))

    def _value(self, report: Report) -> Setting | None:
        if self._x == "epoch":
            return report.epoch or 0
        return loss_title(report.loss) if self._x == "loss" else series.value_of(report, self._x)

    def __call__(self, report: Report) -> float:
        value = self._value(report)
        return float(value or 0) if self.are_numbers else self.values.index(value)

    def label_axis(self, ax: Axes, room: int) -> None:
        """Sets the title, scale and ticks of an axis along which `room` characters fit."""
        ax.set_xlabel(self._title)
        if self.is_logarithmic:
            ax.set_xscale("log")
            ax.xaxis.set_minor_locator(NullLocator())
        if not self.are_numbers:
            self._tick_names(ax, room)
        elif self.is_logarithmic or len(self.values) <= _MOST_TICKS:
            ticks = self.number_ticks(room)
            ax.set_xticks(list(ticks), list(ticks.values()))

    def _tick_names(self, ax: Axes, room: int) -> None:
        labels = [literal(shown(value)) for value in self.values]
        is_crowded = sum(map(len, labels)) > room
        rotation, alignment = (25, "right") if is_crowded else (0, "center")
        ax.set_xticks(range(len(labels)), labels, rotation=rotation, ha=alignment)
        ax.set_xlim(-0.5, len(labels) - 0.5)

    def number_ticks(self, room: int) -> dict[float, str]:
        """The labels of as many of the numbers as fit side by side in `room` characters."""
        numbers = np.sort(np.array(self.values, float))
        along = np.log(numbers) if self.is_logarithmic else numbers
        centres = room * (along - along[0]) / (np.ptp(along) or 1)
        ticks, free_from = {}, -np.inf
        for number, centre in zip(numbers.tolist(), centres, strict=True):
            label = shown(int(number) if number.is_integer() else number)
            if centre - len(label) / 2 >= free_from:
                ticks[number] = label
                free_from = centre + len(label) / 2 + 0.5
        return ticks


class Marks(NamedTuple):
    """What a curve shows of one report: a joined mark, a bar, a hollow mark and a dotted line."""

    value: float | None = None
    interval: tuple[float, float] | None = None
    plug_in: float | None = None
    floor: float | None = None


class Curve(NamedTuple):
    """One quantity. It has its own colour where there is one learner, and else the learner's."""

    label: str
    look: Look
    marks: Callable[[Report], Marks]


GAP = Curve("Measured gap", Look("black", "o", "--"), lambda report: Marks(report.gap, report.gap_interval))


def bound_curves(
    reports: Sequence[Report], names: Sequence[str], *, plug_ins: bool = True, floors: bool = False
) -> list[Curve]:
    """For each bound its limits, or its plug-in values where no report has a limit.

    Args:
        reports: all that will be drawn.
        names: the bounds.
        plug_ins: show the plug-in value beside every limit, and not only where a limit is missing.
        floors: show what the bound reads when the masks are shuffled.
    """

    def curve(place: int, name: str) -> Curve:
        has_limits = quoting.has_limits(reports, name)

        def marks(report: Report) -> Marks:
            bound = quoting.standing_bound(report, name)
            if bound is None:
                return Marks()
            value = bound.limit if has_limits else bound.gap
            plug_in = bound.gap if has_limits and (plug_ins or value is None) else None
            return Marks(value, bound.interval, plug_in, bound.floor if floors else None)

        kind = " limit" if has_limits else "" if quoting.is_sgld(name) else " plug-in"
        return Curve(quoting.bound_title(name) + kind, bound_look(name, place), marks)

    return [curve(place, name) for place, name in enumerate(names)]


class CurvePlot:
    """Draws curves against `x`, and gives a learner one colour on every axis.

    Args:
        panels: the reports of each axis that will be drawn on.
        x: a field of the reports, or a hyper-parameter.
        room: how many characters fit along an x axis.
        bars: whether to draw the confidence intervals.
    """

    def __init__(
        self, panels: Sequence[Sequence[Report]], x: str, room: int = 36, *, bars: bool = True
    ) -> None:
        self._reports = [report for panel in panels for report in panel]
        if not self._reports:
            raise ValueError(f"Give one report for each {x}, but there are none.")
        check_choice("x", x, (*series.FIELDS, *series.param_names(self._reports)))
        self._x, self._room, self._has_bars = x, room, bars
        self._label = series.line_labeller(panels, x)
        self._colours = learner_colours(series.grouped(self._reports, self._label))
        self._notes = [note for note in shared_notes(self._reports) if note.subject]
        self.has_several_learners = len(self._colours) > 1

    def _coloured(self, look: Look, colour: str) -> Look:
        return look._replace(color=colour) if self.has_several_learners else look

    def learner_keys(self) -> list[Line2D]:
        """The legend's entries for the learners' colours."""
        keys = [Look(colour, "").key(label or "unnamed") for label, colour in self._colours.items()]
        return keys if self.has_several_learners else []

    def curve_keys(self, curves: Sequence[Curve]) -> list[Line2D]:
        """The legend's entries for the curves, and for each further kind of mark that they have."""
        keys = [self._coloured(curve.look, GREY).key(curve.label) for curve in curves]
        marks = [curve.marks(report) for curve in curves for report in self._reports]
        if any(each.plug_in is not None for each in marks):
            keys.append(Look(GREY, "D", "none", fillstyle="none").key("Plug-in value"))
        if any(each.floor is not None for each in marks):
            keys.append(Look(GREY, "_", ":").key("Floor"))
        return keys

    def _shifts(self, count: int, places: Places) -> list[float]:
        """By how many points each line moves sideways, so that the bars of one x do not overlap."""
        has_space = not places.are_numbers or len(places.values) == 1
        widest_step = 9 if has_space else 2.6
        whole_width = self._room * (3.5 if len(places.values) == 1 else 0.85)
        step = min(widest_step, whole_width / count)
        return [step * (place - (count - 1) / 2) for place in range(count)]

    def draw(self, ax: Axes, reports: Sequence[Report], curves: Sequence[Curve]) -> None:
        """Draws one of the panels. A line never joins two learners."""
        places, learners = Places(reports, self._x), series.grouped(reports, self._label)
        shifts = iter(self._shifts(len(learners) * len(curves), places))
        for label, own in learners.items():
            if len(set(map(places, own))) < len(own):
                values = [series.value_of(report, self._x) for report in own]
                raise ValueError(
                    f"Give one report for each {self._x}, but {label or 'they'} have {self._x} = {values}. "
                    "Select some, change x, or give each learner a `name` in gb.estimate."
                )
            for curve in curves:
                self._draw_curve(ax, curve, sorted(own, key=places), places, next(shifts))
        places.label_axis(ax, self._room)
        ax.autoscale_view()

    def _draw_curve(self, ax: Axes, curve: Curve, own: list[Report], places: Places, shift: float) -> None:
        look = self._coloured(curve.look, self._colours[self._label(own[0])])
        x, unjoined = list(map(places, own)), look._replace(linestyle="none")
        values, intervals, plug_ins, floors = zip(*map(curve.marks, own), strict=True)
        moved = ax.transData + ScaledTranslation(shift / _POINTS_AN_INCH, 0, ax.figure.dpi_scale_trans)
        parts = [
            (values, look if places.are_numbers else unjoined, curve.label),
            (plug_ins, unjoined._replace(fillstyle="none"), ""),
            (floors, Look(look.color, "_", ":"), ""),
        ]
        # Each is moved only once it is added, since an axis takes its limits from plain data alone.
        for y, part_look, label in parts:
            if any(value is not None for value in y):
                ax.add_line(part_look.drawn(x, y, label)).set_transform(moved)
        if self._has_bars and any(intervals):
            low, high = np.array([interval or (np.nan, np.nan) for interval in intervals]).T
            ax.vlines(x, low, high, color=look.color, alpha=0.4, linewidth=1.6).set_transform(moved)
        for report, value in zip(own, values, strict=True):
            if value is not None and marks_of(report, self._notes):
                point, beside = (places(report), value), (shift + 2.5, 1)
                ax.annotate(CAUTION_MARK, point, beside, textcoords="offset points", weight="bold")


def reach_zero(ax: Axes) -> None:
    """Makes the y axis hold zero and every mark, on this axis and on those that share it."""
    drawn = [each.dataLim.intervaly for each in ax.get_shared_y_axes().get_siblings(ax)]
    ends = [0.0, *filter(np.isfinite, np.ravel(drawn))]
    margin = 0.06 * (np.ptp(ends) or 1)
    ax.set_ylim(min(ends) - margin if min(ends) < 0 else 0, max(ends) + margin)
