"""How many digits a column of figures shows."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from genbound_jax.report import Report, quoting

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
