"""The figure of a study, as wide as one column of a two-column paper."""

from __future__ import annotations

import contextlib
import io
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, NullFormatter, StrMethodFormatter

from genbound_jax.plots.curves import GAP, Curve, CurvePlot, Marks, bound_curves, reach_zero, usual_x
from genbound_jax.plots.style import Look, caution_lines, literal, plain_axis
from genbound_jax.report import Report, quoting, series

# Columns are 3.03 to 3.5 inches wide. Shrunk to the narrowest, this text is still over 7 points.
_WIDTH_INCHES, _FONT_POINTS = 3.15, 7.5
_ROW_INCHES, _LEAST_ROW_INCHES, _PAGE_INCHES = 1.5, 1.0, 6.8
# How many characters fit across the figure, and along the x axis of one panel.
_CHARACTERS, _PANEL_CHARACTERS = 48, 13
_PAPER_STYLE = {
    "font.size": _FONT_POINTS,
    "axes.titlesize": 8,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.labelpad": 2,
    "axes.xmargin": 0.15,
    "xtick.major.pad": 2,
    "ytick.major.pad": 2,
    "legend.frameon": False,
    "legend.handlelength": 2.0,
    "legend.handletextpad": 0.4,
    "legend.columnspacing": 1.0,
    "legend.labelspacing": 0.25,
    "legend.borderpad": 0.0,
    "legend.borderaxespad": 0.2,
}


def paper_style() -> contextlib.AbstractContextManager[None]:
    """The settings in which the figure is made and saved, whatever the user's own are.

    Only the choice of font is kept, since names in some scripts need a font of their own.
    """
    chosen = matplotlib.rcParams.find_all(r"^font\.(family|serif|sans-serif)$")
    fonts = {str(name): value for name, value in chosen.items()}
    return matplotlib.style.context(["default", _PAPER_STYLE | fonts])


class Panel(NamedTuple):
    """The curves that share an axis of values."""

    title: str
    curves: list[Curve]
    may_be_logarithmic: bool = False

    def is_logarithmic(self, least: float, largest: float) -> bool:
        """Whether values between these need a logarithmic axis."""
        return self.may_be_logarithmic and 0 < 30 * least < largest


class PanelRow(NamedTuple):
    """Panels of the same reports."""

    title: str
    reports: list[Report]
    panels: list[Panel]


def _information(report: Report) -> Marks:
    tracked = quoting.tracked_information(report)
    return Marks(tracked["mean"] if tracked else None)


def panel_rows(blocks: Sequence[series.MeasureBlock], bounds: Sequence[str]) -> list[PanelRow]:
    """A row for each measure. SGLD's bounds can dwarf the gap, so they get a row of their own."""
    every = [report for block in blocks for report in block.reports]
    of_losses = [name for name in bounds if not quoting.is_sgld(name)]
    curves = bound_curves(every, [*of_losses, *filter(quoting.is_sgld, bounds)], plug_ins=False)
    counted, sgld = [GAP, *curves[: len(of_losses)]], curves[len(of_losses) :]
    look = Look("black", "o")
    test_risk = Curve("Test risk", look, lambda report: Marks(report.test_risk, report.test_risk_interval))
    gap = Panel("Gap and bound" if len(counted) > 1 else "Gap", counted)
    information = Panel("Information (nats)", [Curve("Information", look, _information)], True)
    on_weights = [information, Panel("SGLD bound", sgld, True)] if sgld else [information]
    rows = []
    for title, reports in blocks:
        rows.append(PanelRow(title, reports, [Panel("Test risk", [test_risk]), gap]))
        if tracked := [report for report in reports if quoting.tracked_information(report)]:
            rows.append(PanelRow(f"{title}: SGLD", tracked, on_weights))
    return rows


def _scale_y(ax: Axes, panel: Panel) -> None:
    if panel.is_logarithmic(*ax.dataLim.intervaly):
        ax.set_yscale("log")
        ax.yaxis.set_minor_formatter(NullFormatter())
    else:
        reach_zero(ax)
        ax.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    # The usual labels can have exponents, whose type would be too small.
    ax.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))


def _legend(figure: Figure, keys: list[Line2D], place: Any, title: str = "") -> float:
    """Adds as many columns of keys as fit, and returns their inches. A mark is as wide as six characters."""
    labels = [textwrap.fill(str(key.get_label()), _CHARACTERS - 8) for key in keys]
    longest = max((len(line) for label in labels for line in label.splitlines()), default=0)
    columns = max(_CHARACTERS // (longest + 6), 1)
    legend = figure.legend(keys, labels, ncols=columns, loc=place, title=title)
    return legend.get_window_extent().height / figure.dpi


def column_figure(reports: Sequence[Report], bounds: Sequence[str]) -> Figure:
    """For each measure, the test risk beside the gap and these bounds. Call it in `paper_style()`."""
    blocks = series.into_blocks(reports)
    plot = CurvePlot([block.reports for block in blocks], usual_x(reports), room=_PANEL_CHARACTERS)
    rows = panel_rows(blocks, bounds)
    beside_risks = {curve.label: curve for row in rows for panel in row.panels[1:] for curve in panel.curves}
    keys = plot.curve_keys(list(beside_risks.values()))

    figure = Figure(figsize=(_WIDTH_INCHES, _PAGE_INCHES), layout="constrained")
    caution = "\n".join(caution_lines(reports, _CHARACTERS + 4))
    legend_inches = _legend(figure, keys, "outside lower center", caution)
    if plot.has_several_learners:
        legend_inches += _legend(figure, plot.learner_keys(), "outside upper center")
    share_of_page = (_PAGE_INCHES - legend_inches) / len(rows)
    row_inches = min(_ROW_INCHES, max(share_of_page, _LEAST_ROW_INCHES))
    figure.set_figheight(len(rows) * row_inches + legend_inches)
    for number, row in enumerate(rows):
        for side, panel in enumerate(row.panels):
            ax = plain_axis(figure.add_subplot(len(rows), 2, 2 * number + side + 1))
            plot.draw(ax, row.reports, panel.curves)
            ax.set_ylabel(panel.title)
            _scale_y(ax, panel)
            if side == 0:
                ax.set_title(literal(textwrap.fill(row.title, _CHARACTERS - 14)))
    return figure


def render(figure: Figure, kind: str, dpi: int = 160) -> bytes:
    """A "png" or "pdf" file's content. It has no date, and its fonts are TrueType, as publishers ask."""
    file = io.BytesIO()
    with matplotlib.rc_context({"pdf.fonttype": 42}):
        figure.savefig(file, format=kind, dpi=dpi, metadata={"CreationDate": None} if kind == "pdf" else None)
    return file.getvalue()


def column_files(reports: Sequence[Report], bounds: Sequence[str]) -> dict[str, bytes]:
    """The figure of a study, by the kind of file."""
    with paper_style():
        figure = column_figure(reports, bounds)
        return {kind: render(figure, kind, dpi=300) for kind in ("png", "pdf")}
