"""Where reports stand on a figure's x axis, and how that axis is labelled."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator

from genbound_jax.plots.names import literal
from genbound_jax.report import Report, Setting, series
from genbound_jax.report.series import loss_title, shown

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
