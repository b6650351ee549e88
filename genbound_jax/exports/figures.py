"""Figures as the content of files."""

from __future__ import annotations

import io
from collections.abc import Sequence

import matplotlib
from matplotlib.figure import Figure

from genbound_jax.plots.column import column_figure, paper_style
from genbound_jax.report import Report


def render(figure: Figure, kind: str, dpi: int = 160) -> bytes:
    """A "png" or "pdf" file's content. It has no date, and its fonts are TrueType, as publishers ask."""
    file = io.BytesIO()
    metadata = {"CreationDate": None} if kind == "pdf" else None
    with matplotlib.rc_context({"pdf.fonttype": 42}):
        figure.savefig(file, format=kind, dpi=dpi, metadata=metadata)
    return file.getvalue()


def column_files(reports: Sequence[Report], bounds: Sequence[str]) -> dict[str, bytes]:
    """The figure of a study, by the kind of file."""
    with paper_style():
        figure = column_figure(reports, bounds)
        return {kind: render(figure, kind, dpi=300) for kind in ("png", "pdf")}
