"""Quantities of reports as curves against one x, with a line for each learner."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.transforms import ScaledTranslation

from genbound_jax.plots.places import Places
from genbound_jax.plots.style import CAUTION_MARK, GREY, Look, learner_colours
from genbound_jax.report import Report, series
from genbound_jax.report.shared_notes import marks_of, shared_notes
from genbound_jax.support.arrays import check_choice

_POINTS_AN_INCH = 72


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


class CurvePlot:
    """Draws curves against `x`, and gives a learner one colour on every axis.

    Args:
        panels: the reports of each axis that will be drawn on.
        x: a field of the reports, or a hyper-parameter.
        room: how many characters fit along an x axis.
    """

    def __init__(self, panels: Sequence[Sequence[Report]], x: str, room: int = 36) -> None:
        self._reports = [report for panel in panels for report in panel]
        if not self._reports:
            raise ValueError(f"Give one report for each {x}, but there are none.")
        check_choice("x", x, (*series.FIELDS, *series.param_names(self._reports)))
        self._x, self._room = x, room
        self._label = series.line_labeller(panels, x)
        learners = list(series.grouped(self._reports, self._label))
        self._colours = dict(zip(learners, learner_colours(len(learners)), strict=True))
        self._notes = [note for note in shared_notes(self._reports) if note.subject]
        self.has_several_learners = len(learners) > 1

    def _coloured(self, look: Look, colour: str) -> Look:
        return look._replace(colour=colour) if self.has_several_learners else look

    def learner_keys(self) -> list[Line2D]:
        """The legend's entries for the learners' colours."""
        if not self.has_several_learners:
            return []
        return [Look(colour, "").key(label or "unnamed") for label, colour in self._colours.items()]

    def curve_keys(self, curves: Sequence[Curve]) -> list[Line2D]:
        """The legend's entries for the curves, and for each further kind of mark that they have."""
        keys = [self._coloured(curve.look, GREY).key(curve.label) for curve in curves]
        marks = [curve.marks(report) for curve in curves for report in self._reports]
        if any(each.plug_in is not None for each in marks):
            keys.append(Look(GREY, "D", "none", hollow=True).key("Plug-in value"))
        if any(each.floor is not None for each in marks):
            keys.append(Look(GREY, "_", ":").key("Floor"))
        return keys

    def _lines(self, reports: Sequence[Report], places: Places) -> dict[str, list[Report]]:
        """Each learner's reports, from left to right."""
        learners = series.grouped(reports, self._label)
        for label, own in learners.items():
            if len(set(map(places, own))) < len(own):
                values = [series.value_of(report, self._x) for report in own]
                raise ValueError(
                    f"Give one report for each {self._x}, but {label or 'they'} have {self._x} = {values}. "
                    "Select some, change x, or give each learner a `name` in gb.estimate."
                )
        return {label: sorted(own, key=places) for label, own in learners.items()}

    def _shifts(self, count: int, places: Places) -> list[float]:
        """By how many points each line moves sideways, so that the bars of one x do not overlap."""
        has_space = not places.are_numbers or len(places.values) == 1
        widest_step = 9 if has_space else 2.6
        whole_width = self._room * (3.5 if len(places.values) == 1 else 0.85)
        step = min(widest_step, whole_width / count)
        return [step * (place - (count - 1) / 2) for place in range(count)]

    def draw(self, ax: Axes, reports: Sequence[Report], curves: Sequence[Curve]) -> None:
        """Draws one of the panels. A line never joins two learners."""
        places = Places(reports, self._x)
        lines = self._lines(reports, places)
        shifts = iter(self._shifts(len(lines) * len(curves), places))
        for label, own in lines.items():
            for curve in curves:
                look = self._coloured(curve.look, self._colours[label])
                if not places.are_numbers:
                    look = look._replace(line="none")
                shift = next(shifts)
                _draw_curve(ax, curve._replace(look=look), own, places, shift)
                _mark(ax, curve, [report for report in own if marks_of(report, self._notes)], places, shift)
        places.label_axis(ax, self._room)
        ax.autoscale_view()


def _draw_curve(ax: Axes, curve: Curve, reports: Sequence[Report], places: Places, shift: float) -> None:
    x, look = list(map(places, reports)), curve.look
    values, intervals, plug_ins, floors = zip(*map(curve.marks, reports), strict=True)
    moved = ax.transData + ScaledTranslation(shift / _POINTS_AN_INCH, 0, ax.figure.dpi_scale_trans)
    parts = [
        (values, look, curve.label),
        (plug_ins, look._replace(line="none", hollow=True), ""),
        (floors, Look(look.colour, "_", ":"), ""),
    ]
    # Each is moved only once it is added, since an axis takes its limits from plain data alone.
    for y, part_look, label in parts:
        if any(value is not None for value in y):
            ax.add_line(part_look.drawn(x, y, label)).set_transform(moved)
    if any(intervals):
        low, high = np.array([interval or (np.nan, np.nan) for interval in intervals]).T
        ax.vlines(x, low, high, color=look.colour, alpha=0.4, linewidth=1.6).set_transform(moved)


def _mark(ax: Axes, curve: Curve, reports: Sequence[Report], places: Places, shift: float) -> None:
    for report in reports:
        if (value := curve.marks(report).value) is not None:
            point, beside = (places(report), value), (shift + 2.5, 1)
            ax.annotate(CAUTION_MARK, point, beside, textcoords="offset points", weight="bold")


def reach_zero(ax: Axes) -> None:
    """Makes the y axis hold zero and every mark, on this axis and on those that share it."""
    drawn = [each.dataLim.intervaly for each in ax.get_shared_y_axes().get_siblings(ax)]
    ends = [0.0, *filter(np.isfinite, np.ravel(drawn))]
    margin = 0.06 * (np.ptp(ends) or 1)
    ax.set_ylim(min(ends) - margin if min(ends) < 0 else 0, max(ends) + margin)
