"""How series of reports are drawn on a matplotlib axis: places, colours, marks and the legend."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator
from matplotlib.transforms import ScaledTranslation, Transform

from genbound_jax.report import Report, Setting, series
from genbound_jax.support.arrays import check_choice

# Okabe and Ito's colours, which readers with colour blindness can tell apart.
BLUE = "#0072B2"
_PALETTE = (BLUE, "#D55E00", "#009E73", "#E69F00", "#CC79A7", "#56B4E9", "#000000")
_BOUND_LOOKS = {
    "square_root": ("#E69F00", "s"),
    "binary_kl": ("#009E73", "^"),
    "fast_rate": (BLUE, "D"),
    "variance": ("#CC79A7", "v"),
}
_OTHER_MARKERS = "PX*hp<>"
_AXIS_TITLES = {
    "n": "Training set size $n$",
    "m": "Samples in a loss $m$",
    "epoch": "Epoch",
    "k1": "Supersamples $k_1$",
    "k2": "Masks $k_2$",
    "name": "",
    "loss": "Loss",
}
_GREY = "#666666"


def literal(text: str) -> str:
    """Text that matplotlib will not read as mathematics, nor leave out of a legend."""
    shown = f" {text}" if text.startswith("_") else text
    return shown.replace("$", r"\$")


def plain_axis(ax: Axes | None) -> Axes:
    """The given axis or a new one, in the style of all our plots."""
    if ax is None:
        import matplotlib.pyplot

        ax = matplotlib.pyplot.subplots(figsize=(4.8, 3.5), layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(axis="y", linewidth=0.4, alpha=0.5)
    return ax


class Look(NamedTuple):
    """The style of one line."""

    colour: str
    marker: str
    line: str = "-"

    def key(self, label: str, *, hollow: bool = False) -> Line2D:
        """An entry for a legend."""
        face = "none" if hollow else self.colour
        style = {"color": self.colour, "marker": self.marker, "linestyle": self.line}
        return Line2D([], [], markersize=4, markerfacecolor=face, label=literal(label), **style)  # type: ignore[arg-type]


def bound_look(name: str, place: int) -> Look:
    """The style of a bound, which is at `place` among those drawn."""
    other = f"C{(place + 3) % 10}", _OTHER_MARKERS[place % len(_OTHER_MARKERS)]
    return Look(*_BOUND_LOOKS.get(name, other))


def _learner_colours(count: int) -> Sequence[str]:
    if count <= len(_PALETTE):
        return _PALETTE[:count]
    return [to_hex(colour) for colour in matplotlib.colormaps["viridis"](np.linspace(0, 0.9, count))]


class _Places:
    """Where reports stand on the x axis. Values that are not numbers stand side by side, and unjoined."""

    def __init__(self, reports: Sequence[Report], x: str) -> None:
        self._x = x
        self._values = list(dict.fromkeys(map(self._value, reports)))
        self.are_numbers = all(map(series.is_number, self._values))

    def _value(self, report: Report) -> Setting | None:
        return (report.epoch or 0) if self._x == "epoch" else series.value_of(report, self._x)

    def __call__(self, report: Report) -> float:
        value = self._value(report)
        return float(value) if self.are_numbers else self._values.index(value)  # type: ignore[arg-type]

    def label_axis(self, ax: Axes) -> None:
        ax.set_xlabel(_AXIS_TITLES.get(self._x, literal(self._x)))
        labels = [literal(series.shown(value)) for value in self._values]
        if not self.are_numbers:
            crowded = sum(map(len, labels)) > 36
            ax.set_xticks(
                range(len(labels)), labels, rotation=25 * crowded, ha="right" if crowded else "center"
            )
            ax.set_xlim(-0.5, len(labels) - 0.5)
            return
        numbers = np.array(self._values, float)
        if self._x != "epoch" and 0 < 10 * numbers.min() <= numbers.max():
            ax.set_xscale("log")
            ax.xaxis.set_minor_locator(NullLocator())
        if len(numbers) <= 10:
            ax.set_xticks(numbers, labels)


class BoundsPlot:
    """The gap and its bounds against `x`, in one look on every axis that it is drawn on.

    One learner has a colour for each bound. Several have a colour each, and by default only the fast-rate
    bound.
    """

    def __init__(
        self,
        panels: Sequence[Sequence[Report]],
        x: str,
        bounds: Sequence[str] | None = None,
        *,
        intervals: bool = True,
        floors: bool = False,
    ) -> None:
        reports = [report for panel in panels for report in panel]
        if not reports:
            raise ValueError(f"Give one report for each {x}, but there are none.")
        check_choice("x", x, (*series.FIELDS, *series.param_names(reports)))
        self._x, self._intervals, self._floors = x, intervals, floors
        self._label = series.line_labeller(panels, x)
        learners = list(series.grouped(reports, self._label))
        self._colours = dict(zip(learners, _learner_colours(len(learners)), strict=True))
        self._overlay = len(learners) > 1
        default = ["fast_rate"] if self._overlay else ["square_root", "binary_kl", "fast_rate"]
        self._bounds = default if bounds is None else [bounds] if isinstance(bounds, str) else list(bounds)
        for report in reports:
            for name in self._bounds:
                check_choice("bound", name, report.bounds)
        drawn = [report.bounds[name] for report in reports for name in self._bounds]
        self._has_limits = any(bound.limit is not None for bound in drawn)

    def _looks(self, colour: str) -> list[Look]:
        """Those of the bounds, and then that of the gap, for a learner of this colour."""
        looks = [bound_look(name, place) for place, name in enumerate(self._bounds)]
        if not self._overlay:
            return [*looks, Look("black", "o")]
        return [*(look._replace(colour=colour) for look in looks), Look(colour, "o", "--")]

    def legend_keys(self) -> list[Line2D]:
        """The entries of the one legend."""
        keys = []
        if self._overlay:
            keys += [Look(colour, "").key(label or "unnamed") for label, colour in self._colours.items()]
        suffix = " limit" if self._has_limits else ""
        titles = [*(series.bound_title(name) + suffix for name in self._bounds), "Measured gap"]
        keys += map(Look.key, self._looks(_GREY), titles)
        if self._has_limits:
            keys.append(Look(_GREY, "D", "none").key("Plug-in value", hollow=True))
        if self._floors:
            keys.append(Look(_GREY, "_", ":").key("Floor"))
        return keys

    def draw(self, ax: Axes, reports: Sequence[Report]) -> None:
        """Draws one of the panels. A line never joins two learners."""
        places = _Places(reports, self._x)
        learners = series.grouped(reports, self._label)
        for label, each in learners.items():
            if len(set(map(places, each))) < len(each):
                values = [series.value_of(report, self._x) for report in each]
                raise ValueError(
                    f"Give one report for each {self._x}, but {label or 'they'} have {self._x} = {values}. "
                    "Select some, change x, or give each learner a `name` in gb.estimate."
                )
        count = len(learners) * (len(self._bounds) + 1)
        # Lines move apart by a few points, marks and bars together, so that their intervals do not overlap.
        step = min(2.6 if places.are_numbers else 9, 30 / count)
        shifts = iter(step * (np.arange(count) - (count - 1) / 2))
        for label, each in learners.items():
            ordered = sorted(each, key=places)
            for name, look in zip([*self._bounds, None], self._looks(self._colours[label]), strict=True):
                moved = ax.transData + ScaledTranslation(next(shifts) / 72, 0, ax.figure.dpi_scale_trans)
                line = _Line(ax, list(map(places, ordered)), moved)
                self._draw_line(
                    line, look if places.are_numbers else look._replace(line="none"), name, ordered
                )
        places.label_axis(ax)
        ax.set_ylabel("Generalization gap")
        ax.set_ylim(bottom=min(0, ax.dataLim.ymin * 1.05))

    def _draw_line(self, line: _Line, look: Look, name: str | None, reports: Sequence[Report]) -> None:
        if name is None:
            line.values([report.gap for report in reports], look, "Measured gap")
            intervals = [report.gap_interval for report in reports]
        else:
            bounds = [report.bounds[name] for report in reports]
            if not self._has_limits:
                line.values([bound.gap for bound in bounds], look, series.bound_title(name))
            else:
                line.values([bound.limit for bound in bounds], look, f"{series.bound_title(name)} limit")
                line.values([bound.gap for bound in bounds], look._replace(line="none"), hollow=True)
            if self._floors:
                line.values([bound.floor for bound in bounds], Look(look.colour, "_", ":"))
            intervals = [bound.interval for bound in bounds]
        if self._intervals:
            line.bars(intervals, look.colour)


class _Line(NamedTuple):
    """Marks at the places `x`, all moved by one transform."""

    ax: Axes
    x: Sequence[float]
    moved: Transform

    def values(self, y: Sequence[float | None], look: Look, label: str = "", *, hollow: bool = False) -> None:
        (line,) = self.ax.plot(
            self.x,
            np.array(y, float),
            color=look.colour,
            marker=look.marker,
            linestyle=look.line,
            markersize=4,
            markerfacecolor="none" if hollow else look.colour,
            markeredgewidth=0.8,
            linewidth=1.3,
            label=literal(label),
        )
        line.set_transform(self.moved)  # Only now, as the axis takes its limits from plain data alone.

    def bars(self, intervals: Sequence[tuple[float, float] | None], colour: str) -> None:
        low, high = np.array([interval or (np.nan, np.nan) for interval in intervals]).T
        self.ax.vlines(self.x, low, high, color=colour, alpha=0.4, linewidth=1.8).set_transform(self.moved)
