"""`export_reports`: results as a page, and as files for a paper. Users' text stays text in each of them."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from genbound_jax.exports.collection import bounds_csv, samples_csv
from genbound_jax.exports.differences import Differences, against_baseline
from genbound_jax.exports.latex import latex_table
from genbound_jax.exports.latex_text import latex_text
from genbound_jax.exports.ownership import write_batch
from genbound_jax.exports.page import page
from genbound_jax.exports.results import EXPORTS_BATCH, read_results
from genbound_jax.plots.column import column_files
from genbound_jax.plots.style import told_apart
from genbound_jax.report.quoting import chosen_bounds


def export_reports(
    path: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    bounds: Sequence[str] | None = None,
    baseline: str | None = None,
) -> list[Path]:
    r"""Writes the page and every export of a `results.json`. This is `genbound report`.

    The page recommends the learner of least test risk, unless that has a serious note or is not clearly
    better than a constant prediction. A report's `constant_risk` is known for the 0/1 error, cross-entropy,
    squared error, 1 - AUC, and the pair, triplet and N-pair errors. Notes that an earlier release stored with
    labels in them lose those labels when they are read.

    The table `bounds.tex` and the figure `bounds.pdf` each fit one column of a two-column paper. The table
    is a whole float with its caption: write `\input{bounds}`, and load the booktabs package.

    Earlier exports are replaced. A file that is yours, or that you have edited, is not: it stays, the
    export gets a name such as `bounds-2.tex`, and a warning says so. An export that was interrupted can
    simply be run again.

    Args:
        path: a `results.json`, or its folder.
        out: the folder to write into. By default, that of the results.
        bounds: the names of the bounds for the table and the figures, or "all". By default "fast_rate", and
            SGLD's bounds where a report has them. `bounds.csv` and the page always have every bound.
        baseline: a learner's name, or its label in the table if it has several settings. The table and
            `bounds.csv` then add each other learner's paired differences from it, in test risk and in gap.
            Their p-values have Holm's correction for all pairs of learners at every n, as on the page.

    Returns:
        The paths of `report.html`, `bounds.csv`, `bounds.tex`, `samples.csv` (if the reports score single
        samples), `bounds.png` and `bounds.pdf`, in this order.

    >>> import tempfile, genbound_jax as gb
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     gb.save_reports(folder, [gb.estimate([[0], [1]], gb.stored_losses([[[0, 1]], [[1, 0]]]))])
    ...     [path.name for path in export_reports(folder)][:3]
    ['report.html', 'bounds.csv', 'bounds.tex']
    """
    if not isinstance(path, str | os.PathLike):
        raise ValueError(
            f"export_reports takes a folder of results, but got a {type(path).__name__}. Give the study's "
            "`out`, or first write the reports to a folder with gb.save_reports(folder, reports)."
        )
    source = Path(path).expanduser()
    results = read_results(source).for_sharing()
    reports = results.reports
    names = chosen_bounds(reports, bounds)
    differences = Differences(reports)
    against = None if baseline is None else against_baseline(reports, baseline, differences)
    for_paper = told_apart(reports, latex_text)

    texts = {
        "report.html": page(results, names, differences),
        "bounds.csv": bounds_csv(reports, against),
        "bounds.tex": latex_table(for_paper, names, against),
    }
    if any(report.samples for report in reports):
        texts["samples.csv"] = samples_csv(reports, results.shown_of)
    files = {name: text.encode(errors="replace") for name, text in texts.items()}
    files |= {f"bounds.{kind}": content for kind, content in column_files(for_paper, names).items()}
    beside = source if source.is_dir() else source.parent
    return write_batch(Path(out).expanduser() if out else beside, EXPORTS_BATCH, files)
