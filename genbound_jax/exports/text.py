"""Tables for the terminal."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import IO, Any

import rich.box
import rich.console
import rich.table
import rich.text

from genbound_jax.report import Bound, Note, Report, series
from genbound_jax.report.tabular import number_cell

SUMMARY_LEGEND = (
    "Each bound has its estimated limit at unlimited masks, (its plug-in value, which has the guarantee) "
    "and [a 95% interval]."
)


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]], file: IO[str] | None = None) -> None:
    """Prints cells as they are: never cut to the terminal's width, and never read as markup."""
    table = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for name in header:
        table.add_column(rich.text.Text(name), justify="right")
    for row in rows:
        table.add_row(*map(rich.text.Text, row))
    rich.console.Console(file=file, width=10_000).print(table)


def _with_interval(figures: str, interval: tuple[float, float] | None) -> str:
    return f"{figures}\n[{interval[0]:.4f}, {interval[1]:.4f}]" if interval else figures


def _cell(bound: Bound | None) -> str:
    if bound is None:
        return ""
    plug_in = "vacuous" if bound.vacuous else number_cell(bound.gap)
    return _with_interval(f"{number_cell(bound.limit)} ({plug_in})".strip(), bound.interval)


def summary_rows(reports: Sequence[Report]) -> list[list[str]]:
    """A header, and a row for each report. A cell's second line is its interval."""
    learner, names = series.learner_labeller(reports), series.bound_names(reports)
    keys = ["m", "n", "epoch"] if series.varies(reports, "epoch") else ["m", "n"]
    rows = [["learner", *keys, "train", "gap", *names]]
    for report in reports:
        sizes = [series.shown(getattr(report, key)) for key in keys]
        gap = _with_interval(number_cell(report.gap), report.gap_interval)
        bounds = [_cell(report.bounds.get(name)) for name in names]
        rows.append([learner(report), *sizes, number_cell(report.train_risk), gap, *bounds])
    return rows if any(map(learner, reports)) else [row[1:] for row in rows]


def print_summary(reports: Sequence[Report], file: IO[str]) -> None:
    """All reports in one table."""
    header, *rows = summary_rows(reports)
    print_table(header, rows, file)
    print(SUMMARY_LEGEND, file=file)


def summary_notes(reports: Sequence[Report]) -> list[str]:
    """The last epoch's notes. Of many of one kind, one is shown and the others are counted."""
    last = series.last_epochs(reports)
    kinds: dict[str, list[tuple[Report, str]]] = {}
    for report in last:
        for note in report.notes:
            kind = note.kind if isinstance(note, Note) else note
            kinds.setdefault(kind, []).append((report, note))
    lines = []
    for (report, note), *others in kinds.values():
        more = f" (and likewise {len(others)} more)" if others else ""
        lines.append(f"{series.cell_name(report, last)}{more}: {note}")
    return lines


def exact_table(result: Mapping[str, Any]) -> str:
    """The result of `solve_exact`."""
    lines = [f"n = {result['n']}, m = {result['m']}"]
    lines += [f"{name:34}{result[name]:12.7f}" for name in ("train_risk", "test_risk", "gap")]
    for title, part in [
        ("From the losses", result),
        *((f"From the hypothesis, k = {k}", each) for k, each in result["by_k"].items()),
    ]:
        lines += ["", f"{title:34}{'value':>12}"]
        lines += [f"  {name:32}{value:12.7f}" for name, value in part["information"].items()]
        lines += [f"{'  bound on':34}{'gap':>12}{'risk':>12}"]
        lines += [
            f"  {name:32}{bound['gap']:12.7f}{bound['risk']:12.7f}" for name, bound in part["bounds"].items()
        ]
    return "\n".join(lines)
