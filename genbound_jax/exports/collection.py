"""Several reports as one table: in a notebook, and as a DataFrame."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from genbound_jax.exports.text import SUMMARY_LEGEND, summary_rows
from genbound_jax.report import Report, Setting, series
from genbound_jax.report.tabular import TextTable

if TYPE_CHECKING:
    import pandas

Columns = dict[str, list[Setting | None]]
_FIELDS = ("loss", "m", "n", "epoch", "k1", "k2", "tuples", "train_risk", "test_risk", "gap")


def identifying_columns(reports: Sequence[Report], taken: Collection[str]) -> Columns:
    """`name`, and each hyper-parameter. One whose name is `taken` gets the prefix "params."."""
    columns: Columns = {"name": [report.name for report in reports]}
    for key in series.param_names(reports):
        title = f"params.{key}" if key in taken or key in columns else key
        columns[title] = [report.params.get(key) for report in reports]
    return columns


def _figures(report: Report) -> dict[str, Setting | None]:
    row = {key: getattr(report, key) for key in _FIELDS}
    row["gap_low"], row["gap_high"] = report.gap_interval or (None, None)
    for name, bound in report.bounds.items():
        low, high = bound.interval or (None, None)
        figures = {"limit": bound.limit, "low": low, "high": high, "plugin": bound.gap}
        row |= {f"{name}_{kind}": float("nan") if value is None else value for kind, value in figures.items()}
    return row


class Reports(list[Report]):
    """A list of reports that shows as one table in a notebook.

    >>> import genbound_jax as gb
    >>> report = gb.estimate([[0], [1]], gb.stored_losses([[[0, 1]], [[1, 0]]]), params={"width": 8})
    >>> Reports([report]).to_frame()[["width", "gap"]]
       width  gap
    0      8  1.0
    """

    def to_frame(self) -> pandas.DataFrame:
        """A row for each report: its name, hyper-parameters, sizes and risks, and four columns a bound.

        Those of `fast_rate` are `fast_rate_limit`, the interval `fast_rate_low` to `fast_rate_high`, and
        `fast_rate_plugin`.
        """
        import pandas

        figures = pandas.DataFrame(map(_figures, self))
        learners = pandas.DataFrame(identifying_columns(self, taken=figures.columns))
        return learners.join(figures)

    def _repr_html_(self) -> str:
        title = "1 report" if len(self) == 1 else f"{len(self)} reports"
        return TextTable(title, summary_rows(self), [SUMMARY_LEGEND]).html()
