"""The one figure of every experiment that trains: the gap and three bounds, in a panel for each measure."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

import jax
import tyro
from matplotlib.figure import Figure

from genbound_jax.cli.guard import say, short_errors
from genbound_jax.cli.running import run
from genbound_jax.exports.ownership import write_batch
from genbound_jax.plots.column import render
from genbound_jax.plots.curves import GAP, THREE_BOUNDS, CurvePlot, bound_curves, reach_zero, usual_x
from genbound_jax.plots.style import literal, plain_axis
from genbound_jax.report.series import MeasureBlock, into_blocks
from genbound_jax.tasks.flags import RunFlags

_PANELS_A_ROW, _KEYS_A_ROW = 4, 5
_PANEL_INCHES, _LEAST_WIDTH_INCHES, _KEY_ROW_INCHES = 3.0, 8.0, 0.3


def wide_figure(panels: Sequence[MeasureBlock]) -> Figure:
    """The gap and each bound's limit with their confidence intervals, and the plug-in values as hollow marks.

    The panels share their y axis and one legend.
    """
    reports = [report for panel in panels for report in panel.reports]
    plot = CurvePlot([panel.reports for panel in panels], usual_x(reports))
    curves = [*bound_curves(reports, THREE_BOUNDS), GAP]
    keys = plot.learner_keys() + plot.curve_keys(curves)

    columns = min(len(panels), _PANELS_A_ROW)
    rows = math.ceil(len(panels) / columns)
    width = max(_PANEL_INCHES * columns, _LEAST_WIDTH_INCHES)
    height = _PANEL_INCHES * rows + _KEY_ROW_INCHES * math.ceil(len(keys) / _KEYS_A_ROW)
    figure = Figure(figsize=(width, height), layout="constrained")
    for place, panel in enumerate(panels):
        first = figure.axes[0] if place else None
        ax = plain_axis(figure.add_subplot(rows, columns, place + 1, sharey=first))
        ax.margins(x=0.08)
        plot.draw(ax, panel.reports, curves)
        ax.set_title(literal(panel.title), fontsize="medium")
        if place % columns == 0:
            ax.set_ylabel("Generalization gap")
    reach_zero(figure.axes[0])
    figure.legend(
        handles=keys, loc="outside lower center", ncols=_KEYS_A_ROW, frameon=False, fontsize="small"
    )
    return figure


def save(figure: Figure, stem: Path) -> None:
    """Writes a PNG and a PDF file, on the first host only, and says where."""
    if jax.process_index() == 0:
        files = {f"{stem.name}.{kind}": render(figure, kind) for kind in ("png", "pdf")}
        say("Wrote {} and {}.".format(*write_batch(stem.parent, stem.name, files)))


def run_and_draw(task: str, name: str, description: str | None, defaults: RunFlags | None = None) -> None:
    """Runs a task with the flags of `genbound run`, and saves its figure under `name` in the run folder."""
    flags = tyro.cli(RunFlags, default=defaults or RunFlags(), description=description)
    with short_errors():
        folder, results = run(task, flags)
        save(wide_figure(into_blocks(results.reports)), folder / name)
