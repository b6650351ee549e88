"""Tables for the terminal."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import IO, Any

from genbound_jax.report import Bound, Note, Report, quoting, series
from genbound_jax.report.tabular import TextTable, interval_cell, number_cell
from genbound_jax.report.titles import shown

_OVERVIEW_LEGEND = "Each bound is shown by its limit. Where it has none, its plug-in value is in parentheses."
_SUMMARY_LEGEND = "Each bound has its limit, then its plug-in value in parentheses, and a 95% interval."


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]], file: IO[str] | None = None) -> None:
    """Prints cells as they are: never cut to the terminal's width, and never read as markup."""
    print(TextTable("", [header, *rows]).text(), file=file)


def _with_interval(figures: str, interval: tuple[float, float] | None) -> str:
    return f"{figures}\n{interval_cell(interval)}" if interval else figures


def _bound_cell(bound: Bound | None) -> str:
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
    else:
        keys["m"] = lambda report: str(report.m)
    keys["n"] = lambda report: str(report.n)
    if series.varies(reports, "epoch"):
        keys["epoch"] = lambda report: shown(report.epoch)
    return keys


def _short_bound_cell(report: Report, name: str) -> str:
    bound = report.bounds.get(name)
    if bound is None or bound.limit is None:
        return _bound_cell(bound).partition("\n")[0]
    return number_cell(bound.limit)


def overview(reports: Sequence[Report]) -> TextTable:
    """One line for each report, with the fast-rate bound and any of SGLD."""
    keys, names = _key_columns(reports), quoting.chosen_bounds(reports, None)
    rows = [[*keys, "train", "test", "gap", "95% interval", *names]]
    for report in reports:
        labels = [label(report) for label in keys.values()]
        risks = map(number_cell, (report.train_risk, report.test_risk, report.gap))
        bounds = [_short_bound_cell(report, name) for name in names]
        rows.append([*labels, *risks, interval_cell(report.gap_interval), *bounds])
    title = "1 report" if len(reports) == 1 else f"{len(reports)} reports"
    return TextTable(title, rows, [_OVERVIEW_LEGEND]) if reports else TextTable(title, [[""]])


def _summary_rows(reports: Sequence[Report]) -> list[list[str]]:
    """A header, and a row for each report. A cell's second line is its interval."""
    keys, names = _key_columns(reports), quoting.bound_names(reports)
    rows = [[*keys, "train", "test", "gap", *names]]
    for report in reports:
        labels = [label(report) for label in keys.values()]
        risks = [number_cell(report.train_risk), number_cell(report.test_risk)]
        gap = _with_interval(number_cell(report.gap), report.gap_interval)
        bounds = [_bound_cell(report.bounds.get(name)) for name in names]
        rows.append([*labels, *risks, gap, *bounds])
    return rows


def print_summary(reports: Sequence[Report], file: IO[str]) -> None:
    """All reports in one table."""
    print(TextTable("", _summary_rows(reports), [_SUMMARY_LEGEND]).text(), file=file)


def summary_notes(reports: Sequence[Report]) -> list[str]:
    """The last epoch's notes. Of many of one kind, one is shown and the others are counted."""
    last = series.last_epochs(reports)
    kinds: dict[str, list[tuple[Report, str]]] = {}
    for report in last:
        for note in report.notes:
            kind = note.kind if isinstance(note, Note) else note
            kinds.setdefault(kind, []).append((report, note))
    label, lines = series.report_labeller(last), []
    for (report, note), *others in kinds.values():
        more = f" (and likewise {len(others)} more)" if others else ""
        lines.append(f"{label(report)}{more}: {note}")
    return lines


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
