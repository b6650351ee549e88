"""Several reports as one table: in a notebook, and as a DataFrame."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING

from genbound_jax.exports.text import overview
from genbound_jax.report import Report, Setting, quoting, series

if TYPE_CHECKING:
    import pandas

# The cells of one line of a table, by their headings.
Fields = dict[str, Setting | None]
_FIELDS = ("measure", "loss", "m", "n", "epoch", "k1", "k2", "tuples", "train_risk", "test_risk", "gap")
_LEAKAGE = ("guess_rate", "auc", "true_positive_rate")


def learner_fields(reports: Sequence[Report], taken: Collection[str]) -> list[Fields]:
    """Each report's `name` and hyper-parameters. One whose name is `taken` gets the prefix "params."."""
    titles = {key: f"params.{key}" if key in (*taken, "name") else key for key in series.param_names(reports)}
    return [
        {"name": report.name} | {title: report.params.get(key) for key, title in titles.items()}
        for report in reports
    ]


def _sgld_figures(report: Report) -> Fields:
    """`report.sgld` as columns. The valid form, which the bounds use, is `sgld_information`."""
    figures = {}
    for name, value in (report.sgld or {}).items():
        title = "sgld_information" if name == "valid" else f"sgld_{name}"
        if isinstance(value, Mapping):
            figures[title], figures[f"{title}_error"] = value["mean"], value["standard_error"]
        else:
            figures[title] = value
    return figures


def fields_of(report: Report, names: Sequence[str]) -> Fields:
    """Some of a report's attributes."""
    return {name: getattr(report, name) for name in names}


def interval_fields(name: str, interval: tuple[float, float] | None) -> Fields:
    """Both ends of an interval, such as `gap_low` and `gap_high`."""
    low, high = interval or (None, None)
    return {f"{name}_low": low, f"{name}_high": high}


def _leakage_figures(report: Report) -> Fields:
    """Their names say that they are what an attack reached, and no ceiling."""
    figures: Fields = {}
    for name in _LEAKAGE if report.leakage else ():
        figures[f"attack_{name}"] = getattr(report.leakage, name)
        figures |= interval_fields(f"attack_{name}", getattr(report.leakage, f"{name}_interval"))
    return figures


def further_figures(report: Report) -> Fields:
    """The columns that DataFrames and CSV files share, beyond the sizes, the risks and the bounds."""
    figures = interval_fields("gap", report.gap_interval)
    figures |= interval_fields("test_risk", report.test_risk_interval)
    figures |= interval_fields("loss", report.loss_range)
    figures |= fields_of(report, ("row_count", "outputs", "constant_risk"))
    return figures | _sgld_figures(report) | _leakage_figures(report)


def serious_notes(report: Report) -> str:
    """All that undermines a report's figures, as one cell."""
    return " ".join(note for note in report.notes if note.is_serious)


def _bound_figures(report: Report, name: str) -> dict[str, float]:
    figures = dict.fromkeys(("limit", "low", "high", "plugin"))
    if bound := quoting.standing_bound(report, name):
        figures["limit"], figures["plugin"] = bound.limit, bound.gap
        figures["low"], figures["high"] = bound.interval or (None, None)
    return {f"{name}_{kind}": float("nan") if value is None else value for kind, value in figures.items()}


def _frame_row(report: Report) -> Fields:
    row = fields_of(report, _FIELDS) | further_figures(report)
    row["clipped"] = report.clipped or 0.0
    for name in report.bounds:
        row |= _bound_figures(report, name)
    return row | {"notes": serious_notes(report)}


class Reports(list[Report]):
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

        figures = pandas.DataFrame(map(_frame_row, self))
        learners = pandas.DataFrame(learner_fields(self, taken=figures.columns))
        return learners.join(figures)

    def __repr__(self) -> str:
        return overview(self).text()

    def _repr_html_(self) -> str:
        return overview(self).html()
