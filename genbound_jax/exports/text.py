"""Tables for the terminal."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import IO, Any

from genbound_jax.report import Report, quoting, series
from genbound_jax.report.series import shown
from genbound_jax.report.shared_notes import marks_of, shared_notes
from genbound_jax.report.tabular import TextTable, interval_cell, number_cell
from genbound_jax.report.values import findings_table

# A heading, and the cell of a report.
Columns = list[tuple[str, series.Labeller]]
_OVERVIEW_LEGEND = "Each bound is shown by its limit. Where it has none, its plug-in value is in parentheses."
_SUMMARY_LEGEND = "Each bound has its limit, then its plug-in value in parentheses, and a 95% interval."


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Prints cells as they are: never cut to the terminal's width, and never read as markup."""
    print(TextTable("", [header, *rows]).text())


def _with_interval(figures: str, interval: tuple[float, float] | None) -> str:
    return f"{figures}\n{interval_cell(interval)}" if interval else figures


def _bound_cell(name: str, report: Report) -> str:
    bound = report.bounds.get(name)
    if bound is None:
        return ""
    if bound.withheld:
        return "withheld"
    plug_in = "vacuous" if bound.vacuous else number_cell(bound.gap)
    return _with_interval(f"{number_cell(bound.limit)} ({plug_in})".strip(), bound.interval)


def _key_columns(reports: Sequence[Report]) -> dict[str, series.Labeller]:
    """By their heading, the columns that say which report a row is of."""
    learner, measure = series.learner_labeller(reports), series.measure_labeller(reports)
    keys: dict[str, series.Labeller] = {}
    if any(map(learner, reports)):
        keys["learner"] = learner
    if len(set(map(measure, reports))) > 1:
        keys["measure"] = measure
    if "measure" not in keys or any(report.has_base and report.m == report.row_count for report in reports):
        keys["m"] = lambda report: str(report.m)
    keys["n"] = lambda report: str(report.n)
    if series.varies(reports, "epoch"):
        keys["epoch"] = lambda report: shown(report.epoch)
    return keys


def _short_bound_cell(name: str, report: Report) -> str:
    bound = report.bounds.get(name)
    if bound is None or bound.limit is None:
        return _bound_cell(name, report).partition("\n")[0]
    return number_cell(bound.limit)


def _line_for_each(reports: Sequence[Report], figures: Columns, title: str, legend: str) -> TextTable:
    """A table that says which report each line is of, and marks those with a serious note."""
    notes = shared_notes(reports)
    columns = [*_key_columns(reports).items(), ("train", lambda report: number_cell(report.train_risk))]
    columns += [*figures, ("notes", lambda report: marks_of(report, notes))]
    rows = [[heading for heading, _ in columns]]
    rows += [[cell(report) for _, cell in columns] for report in reports]
    return TextTable(title, rows, [*(note.marked() for note in notes), legend])


def overview(reports: Sequence[Report]) -> TextTable:
    """One line for each report, with the fast-rate bound and any of SGLD."""
    title = "1 report" if len(reports) == 1 else f"{len(reports)} reports"
    if not reports:
        return TextTable(title, [[""]])
    figures: Columns = [
        ("test", lambda report: number_cell(report.test_risk)),
        ("95% interval", lambda report: interval_cell(report.test_risk_interval)),
        ("gap", lambda report: number_cell(report.gap)),
        ("95% interval", lambda report: interval_cell(report.gap_interval)),
    ]
    for name in quoting.chosen_bounds(reports, None):
        figures.append((name, functools.partial(_short_bound_cell, name)))
    return _line_for_each(reports, figures, title, _OVERVIEW_LEGEND)


def print_summary(reports: Sequence[Report], file: IO[str]) -> None:
    """All reports in one table, with every bound. A cell's second line is its interval."""
    figures: Columns = [
        ("test", lambda report: _with_interval(number_cell(report.test_risk), report.test_risk_interval)),
        ("gap", lambda report: _with_interval(number_cell(report.gap), report.gap_interval)),
    ]
    for name in quoting.bound_names(reports):
        figures.append((name, functools.partial(_bound_cell, name)))
    print(_line_for_each(reports, figures, "", _SUMMARY_LEGEND).text(), file=file, flush=True)


def print_each(reports: Sequence[Report], file: IO[str]) -> None:
    """A table for each report. Their serious notes follow the last one."""
    notes = shared_notes(reports)
    for report in reports:
        table = findings_table(report)
        if marks := marks_of(report, notes):
            table = table._replace(
                title=f"{table.title}\nBefore you quote these figures, read note {marks} below."
            )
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
        rows.append([name, f"{value:.7f}", "", ""])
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
