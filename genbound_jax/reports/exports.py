"""Results as files for a paper. Users' text stays text in each of them."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

from genbound_jax.report import Bound, Report
from genbound_jax.reports.figures import bounds_figure, into_panels, save_figure
from genbound_jax.reports.page import page
from genbound_jax.reports.results import PAGE_FILE, Results
from genbound_jax.reports.text import bound_names, size_keys
from genbound_jax.storage.files import write_text

_LATEX = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {"[": "{[}", "]": "{]}", "*": "{*}", "\n": " ", "\r": " "}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)


def _csv(rows: Iterable[Sequence[object]]) -> str:
    def inert(cell: object) -> object:
        """A leading apostrophe stops a spreadsheet from running text as a formula."""
        if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")):
            return "'" + cell
        return cell

    file = io.StringIO()
    csv.writer(file).writerows([inert(cell) for cell in row] for row in rows)
    return file.getvalue()


def bounds_csv(reports: Sequence[Report]) -> str:
    """One line for each bound of each report."""
    keys = ("loss", "m", "n", "epoch", "k1", "k2", "tuples", "train_risk", "test_risk", "gap")
    header = (*keys, "bound", "bound_gap", "bound_risk", "floor", "low", "high", "vacuous")
    rows = (
        [
            *(getattr(report, key) for key in keys),
            name,
            bound.gap,
            bound.risk,
            bound.floor,
            *(bound.interval or (None, None)),
            bound.vacuous,
        ]
        for report in reports
        for name, bound in report.bounds.items()
    )
    return _csv([header, *rows])


def latex_table(reports: Sequence[Report]) -> str:
    """A tabular environment that needs the booktabs package."""

    def cell(bound: Bound | None) -> str:
        return "--" if bound is None else "vacuous" if bound.vacuous else f"{bound.gap:.4f}"

    names, keys = bound_names(reports), size_keys(reports)
    header = [
        "Loss",
        *["$m$", "$n$", "Epoch"][: len(keys)],
        "Training risk",
        "Gap",
        *(name.translate(_LATEX) for name in names),
    ]
    rows = [
        [
            report.loss.translate(_LATEX),
            *(str(getattr(report, key)) for key in keys),
            *(f"${value:.4f}$" for value in (report.train_risk, report.gap)),
            *(cell(report.bounds.get(name)) for name in names),
        ]
        for report in reports
    ]
    first, *rest = (" & ".join(row) + r" \\" for row in (header, *rows))
    start = r"\begin{tabular}{l" + "r" * (len(header) - 1) + "}"
    return "\n".join([start, r"\toprule", first, r"\midrule", *rest, r"\bottomrule", r"\end{tabular}", ""])


def export_all(results: Results, folder: Path) -> list[Path]:
    """Writes the page and every export, and returns their paths."""
    figure = bounds_figure(*into_panels(results.reports))
    texts = {
        PAGE_FILE: page(results, figure),
        "bounds.csv": bounds_csv(results.reports),
        "bounds.tex": latex_table(results.reports),
    }
    for name, text in texts.items():
        write_text(folder / name, text)
    return [*(folder / name for name in texts), *save_figure(figure, folder / "bounds")]
