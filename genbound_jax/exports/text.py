"""Tables for the terminal."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import IO, Any

from genbound_jax.report import Bound, Report, quoting, series
from genbound_jax.report.shared_notes import SharedNote, marks_of, shared_notes
from genbound_jax.report.tabular import TextTable, interval_cell, number_cell
from genbound_jax.report.values import findings_table

_BRIEF_LEGEND = "Each bound is shown by its limit. Where it has none, its plug-in value is in parentheses."
_FULL_LEGEND = "Each bound has its limit, then its plug-in value in parentheses, and a 95% interval."


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Prints cells as they are: never cut to the terminal's width, and never read as markup."""
    print(TextTable("", [header, *rows]).text())


def _key_columns(reports: Sequence[Report]) -> dict[str, series.Labeller]:
    """By their heading, the columns that say which report a row is of."""
    learner, measure = series.learner_labeller(reports), series.measure_labeller(reports)
    keys: dict[str, series.Labeller] = {}
    if any(map(learner, reports)):
        keys["learner"] = learner
    if series.varies(reports, measure):
        keys["measure"] = measure
    if "measure" not in keys or any(report.has_base and report.m == report.row_count for report in reports):
        keys["m"] = lambda report: str(report.m)
    keys["n"] = lambda report: str(report.n)
    if series.varies(reports, "epoch"):
        keys["epoch"] = lambda report: series.shown(report.epoch)
    return keys


def _bound_cell(bound: Bound | None, *, brief: bool) -> str:
    if bound is None or bound.withheld:
        return "withheld" if bound else ""
    limit = number_cell(bound.limit)
    plug_in = "(vacuous)" if bound.vacuous else f"({number_cell(bound.gap)})"
    return (limit or plug_in) if brief else f"{limit} {plug_in}\n{interval_cell(bound.interval)}".strip()


def _line_for_each(reports: Sequence[Report], *, brief: bool) -> TextTable:
    """A table that says which report each line is of, and marks those with a serious note.

    A brief table has only the usual bounds. The other has all, with each interval below its figure.
    """
    keys, notes = _key_columns(reports), shared_notes(reports)
    bounds = quoting.chosen_bounds(reports, None if brief else "all")
    measured = ["test", "95% interval", "gap", "95% interval"] if brief else ["test", "gap"]
    rows = [[*keys, "train", *measured, *bounds, "notes"]]
    for report in reports:
        row = [*(key(report) for key in keys.values()), number_cell(report.train_risk)]
        for value, ends in ((report.test_risk, report.test_risk_interval), (report.gap, report.gap_interval)):
            cells = [number_cell(value), interval_cell(ends)]
            row += cells if brief else ["\n".join(cells).strip()]
        row += [_bound_cell(report.bounds.get(name), brief=brief) for name in bounds]
        rows.append([*row, marks_of(report, notes)])
    return TextTable("", rows, [*map(SharedNote.marked, notes), _BRIEF_LEGEND if brief else _FULL_LEGEND])


def overview(reports: Sequence[Report]) -> TextTable:
    """One line for each report, with the fast-rate bound and any of SGLD."""
    table = _line_for_each(reports, brief=True) if reports else TextTable("", [[""]])
    return table._replace(title="1 report" if len(reports) == 1 else f"{len(reports)} reports")


def print_summary(reports: Sequence[Report], file: IO[str]) -> None:
    """All reports in one table, with every bound. A cell's second line is its interval."""
    print(_line_for_each(reports, brief=False).text(), file=file, flush=True)


def print_each(reports: Sequence[Report], file: IO[str]) -> None:
    """A table for each report. Their serious notes follow the last one."""
    notes = shared_notes(reports)
    for report in reports:
        table = findings_table(report)
        if marks := marks_of(report, notes):
            caution = f"Before you quote these figures, read note {marks} below."
            table = table._replace(title=f"{table.title}\n{caution}")
        print(table.text(), file=file, flush=True)
    for note in notes:
        print(note.marked(), file=file, flush=True)


def summary_notes(reports: Sequence[Report], *, serious: bool = True) -> list[str]:
    """The last epoch's notes, each once. Without `serious`, only those that the tables leave out."""
    last = series.last_epochs(reports)
    notes = (shared_notes(last) if serious else []) + shared_notes(last, "routine")
    return [note.named() for note in notes]


def _exact_part(title: str, part: Mapping[str, Any]) -> str:
    rows = [[title, "value", "gap", "risk"]]
    for name, value in part["information"].items():
        rows.append([name, f"{value:.7f}"])
    for name, bound in part["bounds"].items():
        rows.append([f"bound {name}", "", f"{bound['gap']:.7f}", f"{bound['risk']:.7f}"])
    return TextTable("", rows).text()


def exact_table(result: Mapping[str, Any]) -> str:
    """The result of `solve_exact`."""
    risks = [[name, f"{result[name]:.7f}"] for name in ("train_risk", "test_risk", "gap")]
    tables = [TextTable(f"n = {result['n']}, m = {result['m']}", risks).text()]
    tables.append(_exact_part("From the losses", result))
    tables += [_exact_part(f"From the hypothesis, k = {k}", part) for k, part in result["by_k"].items()]
    return "\n\n".join(tables)
