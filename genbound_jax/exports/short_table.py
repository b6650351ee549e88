"""What the table of a paper holds, apart from how LaTeX sets it.

It has a line for each learner and n, in a section for each measure. No part has more columns than fit one
column of a paper: further bounds, SGLD and the differences from a baseline stand in other parts.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from genbound_jax.exports.differences import COMPARED, Baseline, Tests
from genbound_jax.exports.digits import Digits, p_number
from genbound_jax.report import Bound, Report, quoting, series
from genbound_jax.report.shared_notes import SharedNote, marks_of, shared_notes
from genbound_jax.report.titles import bound_title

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
    """One learner at one n, with the letters of its serious notes."""

    learner: str
    n: int
    marks: str
    entries: list[Entry]


class TableSection(NamedTuple):
    """The lines of one measure."""

    title: str
    lines: list[TableLine]


class TablePart(NamedTuple):
    """Columns that stand side by side."""

    columns: list[ColumnSpec]
    sections: list[TableSection]

    def lines(self) -> list[TableLine]:
        """The lines of all sections."""
        return [line for section in self.sections for line in section.lines]


class ShortTable(NamedTuple):
    """The table's parts, with the reports, bounds and serious notes that they show."""

    parts: list[TablePart]
    blocks: list[series.MeasureBlock]
    bounds: Sequence[str]
    baseline: str | None
    notes: list[SharedNote]
    has_learners: bool

    def reports(self) -> list[Report]:
        """The reports of all measures."""
        return [report for block in self.blocks for report in block.reports]


def _measured(value: float, interval: tuple[float, float] | None, digits: Digits) -> Entry:
    return Entry(digits.number(value), interval=digits.interval(interval) if interval else "")


_RISK_COLUMNS = [
    ColumnSpec("Train", "risk", lambda report, digits: _measured(report.train_risk, None, digits)),
    ColumnSpec(
        "Test", "risk", lambda report, digits: _measured(report.test_risk, report.test_risk_interval, digits)
    ),
    ColumnSpec("", "Gap", lambda report, digits: _measured(report.gap, report.gap_interval, digits)),
]


def _bound_entry(report: Report, name: str, number: Callable[[float], str], *, among_limits: bool) -> Entry:
    bound = report.bounds.get(name)
    if bound is None:
        return Entry()
    if bound.withheld:
        return Entry(WITHHELD)
    plug_in = PLUG_IN_MARK if among_limits and bound.limit is None else ""
    vacuous = VACUOUS_MARK if quoting.is_quoted_vacuous(report, bound) else ""
    return Entry(number(quoting.quoted(bound)), plug_in + vacuous)


def bound_column(reports: Sequence[Report], name: str) -> ColumnSpec:
    """A bound's limits, or its plug-in values if no report has a limit."""
    among_limits = quoting.has_limits(reports, name)

    def entry(report: Report, digits: Digits) -> Entry:
        return _bound_entry(report, name, digits.number, among_limits=among_limits)

    return ColumnSpec(bound_title(name), "limit" if among_limits else "plug-in", entry)


def _own_format(values: Sequence[float], widths: Sequence[float]) -> Callable[[float], str]:
    """SGLD's figures are on no scale of the loss, and one column can span many powers of ten."""
    digits = Digits.of(values, widths)
    if digits.exponent:
        return lambda value: f"{value:.1e}"
    least = min((value for value in values if value > 0), default=1.0)
    enough_for_least = min(Digits.of([least], [least]).decimals, 3)
    return Digits(max(digits.decimals, enough_for_least)).number


def _standing(reports: Sequence[Report], name: str) -> list[Bound]:
    return [bound for report in reports if (bound := quoting.standing_bound(report, name))]


def _sgld_bound_column(reports: Sequence[Report], name: str) -> ColumnSpec:
    bounds = _standing(reports, name)
    widths = [bound.interval[1] - bound.interval[0] for bound in bounds if bound.interval]
    number = _own_format([bound.gap for bound in bounds], widths)
    subtitle = "value" if name.endswith("_estimate") else "bound"
    return ColumnSpec(
        bound_title(name), subtitle, lambda report, _: _bound_entry(report, name, number, among_limits=False)
    )


def _information_column(reports: Sequence[Report]) -> ColumnSpec:
    known = list(filter(None, map(quoting.tracked_information, reports)))
    # A 95% confidence interval is about four standard errors wide.
    number = _own_format([each.mean for each in known], [4 * each.standard_error for each in known])

    def entry(report: Report, _: Digits) -> Entry:
        tracked = quoting.tracked_information(report)
        return Entry(number(tracked.mean)) if tracked else Entry()

    return ColumnSpec("Information", "(nats)", entry)


def _difference_columns(tests: Mapping[int, Tests], name: str) -> list[ColumnSpec]:
    def difference(report: Report, digits: Digits) -> Entry:
        test = tests[id(report)].get(name)
        return Entry(digits.number(test.paired.difference, signed=True)) if test else Entry()

    def p_value(report: Report, _: Digits) -> Entry:
        test = tests[id(report)].get(name)
        return Entry(p_number(test.holm_p_value)) if test else Entry()

    return [ColumnSpec(COMPARED[name], "difference", difference), ColumnSpec("Holm", "p", p_value)]


def measure_digits(reports: Sequence[Report], bounds: Sequence[str] = ()) -> Digits:
    """The one format of a measure's risks, gaps and bounds. It follows the width of the gaps' intervals."""
    values = [value for report in reports for value in (report.train_risk, report.test_risk, report.gap)]
    values += [quoting.quoted(bound) for name in bounds for bound in _standing(reports, name)]
    intervals = [report.gap_interval for report in reports if report.gap_interval]
    return Digits.of(values, [high - low for low, high in intervals])


def _in_threes(columns: list[ColumnSpec]) -> list[list[ColumnSpec]]:
    return [columns[start : start + _BOUNDS_A_PART] for start in range(0, len(columns), _BOUNDS_A_PART)]


def short_table(reports: Sequence[Report], bounds: Sequence[str], baseline: Baseline | None) -> ShortTable:
    """The table of the reports after their last epoch."""
    last = series.last_epochs(reports)
    blocks, learner = series.into_blocks(last), series.learner_labeller(reports)
    notes = shared_notes(last)
    counted = [name for name in bounds if not quoting.is_sgld(name)]

    def part(columns: list[ColumnSpec], *, has_unit: bool = True) -> TablePart:
        sections = []
        for block in blocks:
            digits, lines = measure_digits(block.reports, counted), []
            for label, own in series.grouped(block.reports, learner).items():
                for report in sorted(own, key=lambda report: report.n):
                    entries = [column.entry(report, digits) for column in columns]
                    if any(entry.text for entry in entries):
                        lines.append(
                            TableLine(label or "unnamed", report.n, marks_of(report, notes), entries)
                        )
            if lines:
                sections.append(TableSection(block.title + (digits.unit() if has_unit else ""), lines))
        return TablePart(columns, sections)

    bound_columns = [bound_column(last, name) for name in counted]
    parts = [part(_RISK_COLUMNS + bound_columns[:1]), *map(part, _in_threes(bound_columns[1:]))]
    if any(map(quoting.tracked_information, last)):
        sgld = [_sgld_bound_column(last, name) for name in bounds if quoting.is_sgld(name)]
        parts += [part(columns, has_unit=False) for columns in _in_threes([_information_column(last), *sgld])]
    if baseline:
        tests = dict(zip(map(id, reports), baseline.tests, strict=True))
        tested = [name for name in COMPARED if any(name in each for each in baseline.tests)]
        parts.append(part([column for name in tested for column in _difference_columns(tests, name)]))
    filled = [each for each in parts if each.sections]
    against = baseline.label(reports) if baseline else None
    return ShortTable(filled, blocks, bounds, against, notes, has_learners=len(set(map(learner, last))) > 1)
