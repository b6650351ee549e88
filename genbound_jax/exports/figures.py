"""Whole figures: one panel for each series of reports."""

from __future__ import annotations

import collections
import io
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from genbound_jax.exports.ownership import write_batch
from genbound_jax.plots import plot_masks
from genbound_jax.plots.drawing import BoundsPlot, literal, plain_axis
from genbound_jax.report import Report, series

Panels = Mapping[str, Sequence[Report]]


def _x_axis(reports: Sequence[Report]) -> str:
    """The first that varies within a learner of epoch, n and the hyper-parameters; else the name, or m."""
    by_name = series.grouped(reports, lambda report: report.name).values()
    common = [key for key in series.param_names(reports) if all(key in each.params for each in reports)]
    for key in ("epoch", "n", *common):
        if any(series.varies(alike, key) for alike in by_name):
            return key
    if series.varies(reports, "n"):
        return "n"
    return next((key for key in ("name", "m") if series.varies(reports, key)), "n")


def into_panels(reports: Sequence[Report]) -> tuple[str, Panels]:
    """What to put on the x axis, and the reports of each panel by its title. Learners share a panel."""
    x = _x_axis(reports)
    learner = series.learner_labeller(reports, x)
    seen: collections.Counter[tuple[str, str, object]] = collections.Counter()
    panels: dict[str, list[Report]] = {}
    for report in reports:
        fixed = [f"{key} = {getattr(report, key)}" for key in ("m", "n") if key != x]
        title = ", ".join(fixed if x == "m" else [f"{report.loss} loss", *fixed])
        point = title, learner(report), series.value_of(report, x)
        seen[point] += 1
        panels.setdefault(title if seen[point] == 1 else f"{title} ({seen[point]})", []).append(report)
    return x, panels


def bounds_figure(x: str, panels: Panels) -> Figure:
    """The panels side by side, under one legend."""
    plot = BoundsPlot(list(panels.values()), x)
    keys = plot.legend_keys()
    columns = min(len(panels), 4)
    lines, width = -(-len(panels) // columns), max(3.1 * columns, 5.6)
    key_inches = 0.55 + 0.07 * max(len(str(key.get_label())) for key in keys)
    key_lines = math.ceil(len(keys) / max(width // key_inches, 1))
    figure = Figure(figsize=(width, 2.8 * lines + 0.2 * key_lines + 0.2), layout="constrained")
    for place, (title, reports) in enumerate(panels.items()):
        ax = plain_axis(figure.add_subplot(lines, columns, place + 1))
        plot.draw(ax, reports)
        ax.set_title(literal(title), fontsize="medium")
        if place % columns:
            ax.set_ylabel("")
    key_columns = math.ceil(len(keys) / key_lines)
    figure.legend(
        handles=keys, loc="outside lower center", ncols=key_columns, frameon=False, fontsize="small"
    )
    return figure


def masks_figure(report: Report) -> Figure:
    """One report's bounds against the number of masks."""
    figure = Figure(figsize=(4.8, 3.2), layout="constrained")
    plot_masks(report, figure.add_subplot())
    return figure


def render(figure: Figure, kind: str) -> bytes:
    """A "png" or "pdf" file's content. Fonts are embedded as TrueType, as publishers ask."""
    file = io.BytesIO()
    with matplotlib.rc_context({"pdf.fonttype": 42}):
        figure.savefig(file, format=kind, dpi=160)
    return file.getvalue()


def save_figure(figure: Figure, stem: Path) -> list[Path]:
    """Writes a PNG and a PDF file."""
    files = {f"{stem.name}.{kind}": render(figure, kind) for kind in ("png", "pdf")}
    return write_batch(stem.parent, stem.name, files)
