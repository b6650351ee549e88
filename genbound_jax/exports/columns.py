"""The columns of the exported tables: the figures that each holds, and how many digits they show."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from genbound_jax.exports.differences import COMPARED, Tests
from genbound_jax.report import Report, quoting

PLUG_IN_MARK, VACUOUS_MARK = "\N{DAGGER}", "*"
WITHHELD = "withheld"
_BOUNDS_A_PART = 3
# More would not fit a column of a paper.
_MOST_DIGITS = 5
_LEAST_PLAIN, _MOST_PLAIN = 1e-3, 1e4


def _magnitude(value: float) -> int:
    return math.floor(math.log10(value))


class Digits(NamedTuple):
    """One format for figures: so many decimals, in units of 10^exponent."""

    decimals: int
    exponent: int = 0

    @classmethod
    def of(cls, values: Iterable[float], widths: Iterable[float]) -> Digits:
        """Two digits of the median width of the confidence intervals, or else three of the largest value.

        >>> Digits.of([0.41, 0.05], widths=[0.031]), Digits.of([2.5e6], widths=[4e5])
        (Digits(decimals=3, exponent=0), Digits(decimals=2, exponent=6))
        """
        largest = max((abs(value) for value in values if math.isfinite(value)), default=0.0)
        if largest == 0:
            return cls(3)
        positive = [width for width in widths if 0 < width < math.inf]
        last_place = _magnitude(statistics.median(positive)) - 1 if positive else _magnitude(largest) - 2
        exponent = 0 if _LEAST_PLAIN <= largest < _MOST_PLAIN else _magnitude(largest)
        whole_digits = max(_magnitude(largest) - exponent + 1, 1)
        decimals = min(exponent - last_place, _MOST_DIGITS - whole_digits)
        return cls(max(decimals, 0), exponent)

    def number(self, value: float, sign: str = "-") -> str:
        """A figure in these units. `sign` is that of `format`."""
        return f"{value / 10.0**self.exponent:{sign}z.{self.decimals}f}"

    def with_unit(self, value: float) -> str:
        """A figure that stands alone."""
        return self.number(value) + (f"e{self.exponent}" if self.exponent else "")

    def interval(self, ends: tuple[float, float] | None) -> str:
        """Both ends in these units, or nothing."""
        return "[{}, {}]".format(*map(self.number, ends)) if ends else ""

    def unit(self) -> str:
        """Words to put after a heading, if the unit is not 1."""
        return f" (in units of 1e{self.exponent})" if self.exponent else ""


def measure_digits(reports: Sequence[Report], bounds: Sequence[str]) -> Digits:
    """The one format of a measure's risks, gaps and bounds. It follows the width of the gaps' intervals."""
    counted = [name for name in bounds if not quoting.is_sgld(name)]
    standing = [quoting.standing_bound(report, name) for report in reports for name in counted]
    values = [value for report in reports for value in (report.train_risk, report.test_risk, report.gap)]
    values += map(quoting.quoted, filter(None, standing))
    intervals = [report.gap_interval for report in reports if report.gap_interval]
    return Digits.of(values, [high - low for low, high in intervals])


def full_number(value: float, sign: str = "-") -> str:
    """A figure with four decimals, or with an exponent if it is tiny or huge. `sign` is that of `format`."""
    is_plain = value == 0 or 1e-4 <= abs(value) < _MOST_PLAIN
    return f"{value:{sign}z.4f}" if is_plain else f"{value:{sign}.2e}"


def p_number(p_value: float) -> str:
    """A p-value for a table."""
    return "<0.001" if p_value < 0.001 else f"{p_value:.3f}"


class Entry(NamedTuple):
    """The text of one cell, the marks after it that the caption explains, and the interval below it."""

    text: str = ""
    marks: str = ""
    interval: str = ""


class Column(NamedTuple):
    """A column's heading in two lines, and its entry for a report, given the digits of that measure."""

    title: str
    subtitle: str
    entry: Callable[[Report, Digits], Entry]
    has_unit: bool = True


def _measured_column(title: str, subtitle: str, figure: str) -> Column:
    def entry(report: Report, digits: Digits) -> Entry:
        interval = digits.interval(getattr(report, f"{figure}_interval", None))
        return Entry(digits.number(getattr(report, figure)), interval=interval)

    return Column(title, subtitle, entry)


def bound_column(reports: Sequence[Report], name: str) -> Column:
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

    subtitle = "limit" if among_limits else "value" if is_sgld else "plug-in"
    return Column(quoting.bound_title(name), subtitle, entry, has_unit=not is_sgld)


def _information(report: Report, _: Digits) -> Entry:
    tracked = quoting.tracked_information(report)
    return Entry(f"{tracked['mean']:.3g}" if tracked else "")


def _difference_columns(tests: Mapping[int, Tests], name: str) -> list[Column]:
    def difference(report: Report, digits: Digits) -> Entry:
        test = tests.get(id(report), {}).get(name)
        return Entry(digits.number(test.difference, sign="+") if test else "")

    def p_value(report: Report, _: Digits) -> Entry:
        test = tests.get(id(report), {}).get(name)
        return Entry(p_number(test.holm_p_value) if test else "")

    return [Column(COMPARED[name], "difference", difference), Column("Holm", "p", p_value)]


def _in_threes(columns: list[Column]) -> list[list[Column]]:
    return [columns[start : start + _BOUNDS_A_PART] for start in range(0, len(columns), _BOUNDS_A_PART)]


def column_parts(
    reports: Sequence[Report], bounds: Sequence[str], tests: Mapping[int, Tests]
) -> list[list[Column]]:
    """The columns of a paper's table, in parts that each fit one column of the paper.

    Args:
        reports: those that get a line.
        bounds: the first stands beside the risks. The others, and SGLD's, have parts of their own.
        tests: by the `id` of a report, its differences from any baseline.
    """
    risks = [_measured_column("Train", "risk", "train_risk"), _measured_column("Test", "risk", "test_risk")]
    counted = [bound_column(reports, name) for name in bounds if not quoting.is_sgld(name)]
    sgld = [bound_column(reports, name) for name in bounds if quoting.is_sgld(name)]
    first = [*risks, _measured_column("", "Gap", "gap"), *counted[:1]]
    of_weights = [Column("Information", "(nats)", _information, has_unit=False), *sgld]
    differences = [column for name in COMPARED for column in _difference_columns(tests, name)]
    return [first, *_in_threes(counted[1:]), *_in_threes(of_weights), differences]
