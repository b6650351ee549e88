"""Reports as rows of figures: in a DataFrame, and in CSV files with every fact of the table's caption."""

from __future__ import annotations

import csv
import io
import math
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from genbound_jax.exports.differences import Baseline
from genbound_jax.exports.text import overview
from genbound_jax.report import Report, quoting, series
from genbound_jax.report.leakage import BY_CHANCE
from genbound_jax.report.per_sample import SCORES, Samples
from genbound_jax.report.tabular import PrintedAsTable, TextTable

if TYPE_CHECKING:
    import pandas

# The cells of one row, by their headings.
Row = dict[str, object]
_SIZES = ("loss", "m", "n", "epoch")
_RISKS = ("k1", "k2", "tuples", "train_risk", "test_risk", "gap")
_FURTHER = ("gap_interval", "test_risk_interval", "loss_range", "row_count", "outputs", "constant_risk")
_HOW_MEASURED = (
    *("measure", "clipped", "sampled", "valid_share", "pool", "estimator"),
    *("per_group", "keep_ratio", "included", "diverged_runs"),
)


def _cells(record: object, names: Iterable[str], prefix: str = "") -> Row:
    """Some attributes of a record. An interval or a range gives two, such as `gap_low` and `gap_high`."""
    cells = {}
    for name in names:
        stem, has_ends = re.subn("(interval|range)$", "", prefix + name)
        if has_ends:
            cells[f"{stem}low"], cells[f"{stem}high"] = getattr(record, name) or (None, None)
        else:
            cells[stem] = getattr(record, name)
    return cells


def _learners(reports: Sequence[Report], rows: Iterable[Row]) -> list[Row]:
    """Each report's `name` and hyper-parameters. One that is named like a column of `rows` gets a prefix."""
    taken = {"name"}.union(*rows)
    titles = {key: f"params.{key}" if key in taken else key for key in series.param_names(reports)}
    return [{"name": each.name} | {titles[key]: each.params.get(key) for key in titles} for each in reports]


def _further_figures(report: Report) -> Row:
    """The columns that DataFrames and `bounds.csv` share, beyond the sizes, the risks and the bounds."""
    row = _cells(report, _FURTHER)
    for name, value in (report.sgld or {}).items():
        # The valid form is the one that the bounds use.
        title = "sgld_information" if name == "valid" else f"sgld_{name}"
        if isinstance(value, Mapping):
            row[title], row[f"{title}_error"] = value["mean"], value["standard_error"]
        else:
            row[title] = value
    for name in BY_CHANCE if report.leakage else ():
        # Their names say that they are what an attack reached, and no ceiling.
        row |= _cells(report.leakage, (name, f"{name}_interval"), "attack_")
    return row


def serious_notes(report: Report) -> str:
    """All that undermines a report's figures, as one cell."""
    return " ".join(note for note in report.notes if note.is_serious)


def _frame_row(report: Report) -> Row:
    row = _cells(report, ("measure", *_SIZES, *_RISKS)) | _further_figures(report)
    row["clipped"] = report.clipped or 0.0
    for name, bound in report.bounds.items():
        cells = _cells(bound, ("limit", "interval")) | {"plugin": None if bound.withheld else bound.gap}
        row |= {f"{name}_{kind}": math.nan if cell is None else cell for kind, cell in cells.items()}
    return row | {"notes": serious_notes(report)}


class Reports(PrintedAsTable, list[Report]):
    """A list of reports that prints as one table, with a line for each, in a terminal or a notebook.

    >>> import genbound_jax as gb
    >>> report = gb.estimate([[0], [1]], gb.stored_losses([[[0, 1]], [[1, 0]]]), params={"width": 8})
    >>> Reports([report]).to_frame()[["width", "gap"]]
       width  gap
    0      8  1.0
    """

    def to_frame(self) -> pandas.DataFrame:
        """A pandas DataFrame with a row for each report.

        Returns:
            A frame with the `name`, each hyper-parameter, the `measure`, the loss with its range (`loss_low`,
            `loss_high`) and `clipped` share, the sizes, the risks and the `gap`. The confidence intervals are
            `test_risk_low` to `test_risk_high`, and `gap_low` to `gap_high`. Each bound has four columns,
            such as `fast_rate_limit`, the interval `fast_rate_low` to `fast_rate_high`, and
            `fast_rate_plugin`. SGLD's bounds have no limit, so their values are `sgld_kl_plugin` and
            `sgld_square_root_plugin`. The information behind them is `sgld_information`, in nats, with the
            standard error `sgld_information_error`. The figures of `report.leakage` start with `attack_`.
            `constant_risk` is the test risk to beat. What a report lacks or withholds is NaN.
            `notes` has the text of its serious notes, if any.
        """
        import pandas

        rows = list(map(_frame_row, self))
        return pandas.DataFrame(map(operator.or_, _learners(self, rows), rows))

    def _table(self) -> TextTable:
        return overview(self)


def _as_text(text: str) -> str:
    """A leading apostrophe stops a spreadsheet from running text as a formula."""
    is_formula = text.lstrip().startswith(("=", "+", "-", "@"))
    return "'" + text if is_formula else text


def _inert(cell: object) -> object:
    return _as_text(series.shown(cell)) if isinstance(cell, str) else cell


def _csv(rows: Sequence[Row]) -> str:
    """A row that holds arrays gives a line for each of their entries, on which its other cells repeat."""
    header = list(dict.fromkeys(name for row in rows for name in row))
    file = io.StringIO()
    writer = csv.writer(file)
    writer.writerow(map(_inert, header))
    for row in rows:
        cells = [np.asarray(_inert(row.get(name)), object) for name in header]
        columns = np.broadcast_arrays(*np.atleast_1d(*cells))
        writer.writerows(zip(*columns, strict=True))
    return file.getvalue()


def _bound_rows(report: Report, differences: Row) -> Iterator[Row]:
    start = _cells(report, _SIZES + _RISKS)
    end = _further_figures(report) | _cells(report, _HOW_MEASURED) | differences
    for name, bound in report.bounds.items():
        gap, risk = (None, None) if bound.withheld else (bound.gap, bound.risk)
        plug_in: Row = {"bound": name, "bound_gap": gap, "bound_risk": risk}
        others = _cells(bound, ("floor", "interval", "vacuous", "limit"))
        grid = None if quoting.is_sgld(name) else bound.grid or report.grid
        counting: Row = {"grid": grid, "withheld": bound.withheld, "notes": serious_notes(report)}
        yield start | plug_in | others | end | counting


def bounds_csv(reports: Sequence[Report], baseline: Baseline | None) -> str:
    """One line for each bound of each report."""
    label: Row = {"baseline": baseline.label(reports)} if baseline else {}
    rows: list[Row] = []
    for place, report in enumerate(reports):
        differences = label.copy()
        for name, test in baseline.tests[place].items() if baseline else ():
            differences |= _cells(test, test._fields, f"{name}_")
        rows += _bound_rows(report, differences)
    learners = _learners([report for report in reports for _ in report.bounds], rows)
    return _csv(list(map(operator.or_, rows, learners)))


def _samples_row(report: Report, samples: Samples, shown: Mapping[int, Mapping]) -> Row:
    row = _cells(report, _SIZES) | _cells(samples, SCORES)
    row["flagged"] = None if samples.q_value is None else np.isin(samples.index, samples.flagged().index)
    row |= _cells(report, ("measure", "loss_range", "pool_size", "unexamined"))
    # Of a note only the first sentence is given, since every line has it.
    row["notes"] = " ".join(note.finding for note in report.notes if note.is_serious)
    # These are stored only on request, and only for some samples.
    names = {index: sample["name"] for index, sample in shown.items() if "name" in sample}
    for heading, texts in (("description", samples.descriptions), ("sample_name", names)):
        if texts:
            row[heading] = [_as_text(texts.get(index, "")) for index in samples.index.tolist()]
    return row


def samples_csv(reports: Sequence[Report], shown_of: Callable[[Report], Mapping[int, Mapping]]) -> str:
    """One line for each sample of each report. `flagged` says whether its q-value is at most 0.05."""
    rows = [_samples_row(report, report.samples, shown_of(report)) for report in reports if report.samples]
    learners = _learners([report for report in reports if report.samples], rows)
    return _csv(list(map(operator.or_, learners, rows)))
