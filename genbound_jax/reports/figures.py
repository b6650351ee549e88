"""Whole figures: one panel for each series of reports."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from genbound_jax.plots import literal, plot_bounds
from genbound_jax.report import Report
from genbound_jax.storage.files import atomically

Panels = Mapping[str, Sequence[Report]]


def into_panels(reports: Sequence[Report]) -> tuple[str, Panels]:
    """What to put on the x axis (the first of epoch, n and m that varies), and the series by title."""
    varies = [key for key in ("epoch", "n", "m") if len({getattr(report, key) for report in reports}) > 1]
    x = varies[0] if varies else "n"
    panels: dict[str, list[Report]] = {}
    for report in reports:
        fixed = [f"{key} = {getattr(report, key)}" for key in ("m", "n") if key != x]
        title = ", ".join(fixed if x == "m" else [f"{report.loss} loss", *fixed])
        while any(getattr(other, x) == getattr(report, x) for other in panels.get(title, [])):
            title += "'"
        panels.setdefault(title, []).append(report)
    return x, panels


def bounds_figure(x: str, panels: Panels) -> Figure:
    """The panels side by side, under one legend."""
    columns = min(len(panels), 4)
    lines = -(-len(panels) // columns)
    figure = Figure(figsize=(max(3.1 * columns, 5.6), 2.7 * lines + 0.4), layout="constrained")
    for place, (title, reports) in enumerate(panels.items()):
        ax = plot_bounds(reports, figure.add_subplot(lines, columns, place + 1), x=x)
        ax.set_title(literal(title), fontsize="medium")
        ax.legend().remove()
        if place % columns:
            ax.set_ylabel("")
    figure.legend(
        *ax.get_legend_handles_labels(),
        loc="outside lower center",
        ncols=5,
        frameon=False,
        fontsize="small",
        columnspacing=1.2,
    )
    return figure


def render(figure: Figure, kind: str) -> bytes:
    """A "png" or "pdf" file's content. Fonts are embedded as TrueType, as publishers ask."""
    file = io.BytesIO()
    with matplotlib.rc_context({"pdf.fonttype": 42}):
        figure.savefig(file, format=kind, dpi=160)
    return file.getvalue()


def save_figure(figure: Figure, stem: Path) -> list[Path]:
    """Writes a PNG and a PDF file."""
    paths = [stem.with_name(f"{stem.name}.{kind}") for kind in ("png", "pdf")]
    for path in paths:
        with atomically(path) as file:
            file.write(render(figure, path.suffix[1:]))
    return paths
