"""Tables for the terminal."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import IO, Any

import rich.box
import rich.console
import rich.table
import rich.text

from genbound_jax.report import Bound, Note, Report


def bound_names(reports: Sequence[Report]) -> list[str]:
    """The bounds that any of the reports has, in order."""
    return list(dict.fromkeys(name for report in reports for name in report.bounds))


def shows_epochs(reports: Sequence[Report]) -> bool:
    """Whether the reports are of more than one epoch."""
    return len({report.epoch for report in reports}) > 1


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]], file: IO[str] | None = None) -> None:
    """Prints cells as they are: never cut to the terminal's width, and never read as markup."""
    table = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for name in header:
        table.add_column(rich.text.Text(name), justify="right")
    for row in rows:
        table.add_row(*map(rich.text.Text, row))
    rich.console.Console(file=file, width=10_000).print(table)


def size_keys(reports: Sequence[Report]) -> list[str]:
    """The fields that tell the reports apart."""
    return ["m", "n", "epoch"] if shows_epochs(reports) else ["m", "n"]


def _cell(bound: Bound | None) -> str:
    if bound is None:
        return ""
    if bound.vacuous:
        return "vacuous"
    floor = "" if bound.floor is None else f" ({bound.floor:.3f})"
    return f"{bound.gap:.4f}{floor}"


def print_summary(reports: Sequence[Report], file: IO[str]) -> None:
    """One line for each report."""
    names, keys = bound_names(reports), size_keys(reports)
    rows = [
        [
            *(str(getattr(report, key)) for key in keys),
            *(f"{value:.4f}" for value in (report.train_risk, report.gap)),
            *(_cell(report.bounds.get(name)) for name in names),
        ]
        for report in reports
    ]
    print_table([*keys, "train", "gap", *names], rows, file)
    print("Bounds on the gap. In brackets is each one's floor: what it reads with shuffled masks.", file=file)


def cell_name(report: Report, epochs: bool) -> str:
    """Which of several reports this is."""
    name = f"m = {report.m}, n = {report.n}"
    return f"{name}, epoch {report.epoch}" if epochs else name


def summary_notes(reports: Sequence[Report]) -> list[str]:
    """The last epoch's notes. Of many of one kind, one is shown and the others are counted."""
    last = max(report.epoch or 0 for report in reports)
    kinds: dict[str, list[tuple[Report, str]]] = {}
    for report in reports:
        if (report.epoch or 0) == last:
            for note in report.notes:
                kind = note.kind if isinstance(note, Note) else note
                kinds.setdefault(kind, []).append((report, note))
    lines = []
    for (report, note), *others in kinds.values():
        more = f" (and likewise {len(others)} more)" if others else ""
        lines.append(f"{cell_name(report, False)}{more}: {note}")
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
