"""What the table of a paper holds, apart from how LaTeX sets it.

It has a line for each learner and n, in a section for each measure. No part has more columns than fit one
column of a paper: further bounds, SGLD and the differences from a baseline stand in other parts.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from genbound_jax.exports.differences import COMPARED, Baseline, Tests
from genbound_jax.exports.digits import Digits, measure_digits, p_number
from genbound_jax.report import Report, quoting, series
from genbound_jax.report.quoting import bound_title
from genbound_jax.report.shared_notes import marks_of, shared_notes

PLUG_IN_MARK, VACUOUS_MARK = "\N{DAGGER}", "*"
WITHHELD = "withheld"
_BOUNDS_A_PART = 3


class Entry(NamedTuple):
    """The text of one cell, the marks after it that the caption explains, and the interval below it."""

    text: str = ""
    marks: str = ""
    interval: str = ""


class ColumnSpec(NamedTuple):
    """A column's heading in two lines, and its entry for a report, given the digits of that measure."""

    title: str
    subtitle: str
    entry: Callable[[Report, Digits], Entry]


class TableLine(NamedTuple):
    """One learner at one n, with the title of its measure and the letters of its serious notes."""

    section: str
    learner: str
    n: int
    marks: str
    entries: list[Entry]


class TablePart(NamedTuple):
    """Columns that stand side by side."""

    columns: list[ColumnSpec]
    lines: list[TableLine]


def _measured_column(title: str, subtitle: str, figure: str) -> ColumnSpec:
    def entry(report: Report, digits: Digits) -> Entry:
        interval = digits.interval(getattr(report, f"{figure}_interval", None))
        return Entry(digits.number(getattr(report, figure)), interval=interval)

    return ColumnSpec(title, subtitle, entry)


def bound_column(reports: Sequence[Report], name: str) -> ColumnSpec:
    """A bound's limits, or else its plug-in values. SGLD's can dwarf the loss, so have their own digits."""
    among_limits, is_sgld = quoting.has_limits(reports, name), quoting.is_sgld(name)

    def entry(report: Report, digits: Digits) -> Entry:
        bound = quoting.standing_bound(report, name)
        if bound is None:
            return Entry(WITHHELD if name in report.bounds else "")
        plug_in = PLUG_IN_MARK if among_limits and bound.limit is None else ""
        vacuous = VACUOUS_MARK if quoting.is_quoted_vacuous(report, bound) else ""
        value = quoting.quoted(bound)
        return Entry(f"{value:.3g}" if is_sgld else digits.number(value), plug_in + vacuous)

    return ColumnSpec(
        bound_title(name), "limit" if among_limits else "value" if is_sgld else "plug-in", entry
    )


def _information(report: Report, _: Digits) -> Entry:
    tracked = quoting.tracked_information(report)
    return Entry(f"{tracked['mean']:.3g}" if tracked else "")


def _difference_columns(tests: Mapping[int, Tests], name: str) -> list[ColumnSpec]:
    def difference(report: Report, digits: Digits) -> Entry:
        test = tests[id(report)].get(name)
        return Entry(digits.number(test.paired.difference, sign="+") if test else "")

    def p_value(report: Report, _: Digits) -> Entry:
        test = tests[id(report)].get(name)
        return Entry(p_number(test.holm_p_value) if test else "")

    return [ColumnSpec(COMPARED[name], "difference", difference), ColumnSpec("Holm", "p", p_value)]


def _in_threes(columns: list[ColumnSpec]) -> list[list[ColumnSpec]]:
    return [columns[start : start + _BOUNDS_A_PART] for start in range(0, len(columns), _BOUNDS_A_PART)]


def short_table(
    reports: Sequence[Report], bounds: Sequence[str], baseline: Baseline | None
) -> list[TablePart]:
    """The table of the reports after their last epoch."""
    last, learner = series.last_epochs(reports), series.learner_labeller(reports)
    notes = shared_notes(last)

    def lines(columns: list[ColumnSpec], has_unit: bool) -> Iterator[TableLine]:
        for title, members in series.into_blocks(last):
            digits = measure_digits(members, bounds)
            section = title + (digits.unit() if has_unit else "")
            for label, own in series.grouped(members, learner).items():
                for report in sorted(own, key=lambda report: report.n):
                    entries = [column.entry(report, digits) for column in columns]
                    if any(entry.text for entry in entries):
                        yield TableLine(
                            section, label or "unnamed", report.n, marks_of(report, notes), entries
                        )

    def part(columns: list[ColumnSpec], *, has_unit: bool = True) -> TablePart:
        return TablePart(columns, list(lines(columns, has_unit)))

    risks = [_measured_column("Train", "risk", "train_risk"), _measured_column("Test", "risk", "test_risk")]
    counted = [bound_column(last, name) for name in bounds if not quoting.is_sgld(name)]
    sgld = [bound_column(last, name) for name in bounds if quoting.is_sgld(name)]
    parts = [part([*risks, _measured_column("", "Gap", "gap"), *counted[:1]])]
    parts += map(part, _in_threes(counted[1:]))
    of_weights = [ColumnSpec("Information", "(nats)", _information), *sgld]
    parts += [part(columns, has_unit=False) for columns in _in_threes(of_weights)]
    if baseline:
        tests = dict(zip(map(id, reports), baseline.tests, strict=True))
        parts.append(part([column for name in COMPARED for column in _difference_columns(tests, name)]))
    return [each for each in parts if each.lines]
