"""Results as files for a paper. Users' text stays text in each of them."""

from __future__ import annotations

import csv
import io
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from genbound_jax.exports.collection import identifying_columns
from genbound_jax.exports.figures import bounds_figure, into_panels, render
from genbound_jax.exports.latex import latex_table
from genbound_jax.exports.ownership import write_batch
from genbound_jax.exports.page import page
from genbound_jax.exports.results import EXPORTS_BATCH, read_results
from genbound_jax.report import Report

_REPORT_KEYS = ("loss", "m", "n", "epoch", "k1", "k2", "tuples", "train_risk", "test_risk", "gap")
_BOUND_COLUMNS = ("bound", "bound_gap", "bound_risk", "floor", "low", "high", "vacuous", "limit")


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
    header = [*_REPORT_KEYS, *_BOUND_COLUMNS, "gap_low", "gap_high"]
    learners = identifying_columns(reports, taken=header)
    rows: list[Sequence[object]] = [[*header, *learners]]
    for place, report in enumerate(reports):
        first = [getattr(report, key) for key in _REPORT_KEYS]
        last = [*(report.gap_interval or (None, None)), *(column[place] for column in learners.values())]
        for name, bound in report.bounds.items():
            low, high = bound.interval or (None, None)
            figures = [bound.gap, bound.risk, bound.floor, low, high, bound.vacuous, bound.limit]
            rows.append([*first, name, *figures, *last])
    return _csv(rows)


def samples_csv(reports: Sequence[Report]) -> str:
    """One line for each sample of each report."""
    sizes, scores = ("loss", "m", "n", "epoch"), ("index", "memorisation", "information", "runs")
    learners = identifying_columns(reports, taken=(*sizes, *scores))
    rows: list[Sequence[object]] = [[*learners, *sizes, *scores]]
    for place, report in enumerate(reports):
        if report.samples:
            first = [
                *(column[place] for column in learners.values()),
                *(getattr(report, key) for key in sizes),
            ]
            columns = (getattr(report.samples, key).tolist() for key in scores)
            rows += [[*first, *values] for values in zip(*columns, strict=True)]
    return _csv(rows)


def export_reports(path: str | os.PathLike[str], out: str | os.PathLike[str] | None = None) -> list[Path]:
    """`genbound report`: writes the page and every export of a `results.json`, and returns their paths.

    `path` is that file or its folder. They go beside it, or into `out`.

    >>> import tempfile, genbound_jax as gb
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     gb.save_reports(folder, [gb.estimate([[0], [1]], gb.stored_losses([[[0, 1]], [[1, 0]]]))])
    ...     [path.name for path in export_reports(folder)][:3]
    ['report.html', 'bounds.csv', 'bounds.tex']
    """
    source = Path(path)
    results = read_results(source)
    folder = Path(out or (source if source.is_dir() else source.parent))
    figure = bounds_figure(*into_panels(results.reports))
    texts = {
        "report.html": page(results, figure),
        "bounds.csv": bounds_csv(results.reports),
        "bounds.tex": latex_table(results.reports),
    }
    if any(report.samples for report in results.reports):
        texts["samples.csv"] = samples_csv(results.reports)
    files = {name: text.encode(errors="replace") for name, text in texts.items()}
    files |= {f"bounds.{kind}": render(figure, kind) for kind in ("png", "pdf")}
    return write_batch(folder, EXPORTS_BATCH, files)
