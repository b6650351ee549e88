"""Paired differences between learners. Each has one corrected p-value, wherever an export shows it."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from genbound_jax.report import Report, series
from genbound_jax.uncertainty.compare import Difference, compare

# The figures of a report that learners are compared by, with their titles.
COMPARED = {"test_risk": "Test risk", "gap": "Gap"}
CORRECTION = "Holm's correction for all pairs of learners at every n of a measure"


def holm(p_values: Sequence[float]) -> Float[np.ndarray, " tests"]:
    """Holm's (1979) adjusted p-values, which bound the chance of any false finding, under any dependence.

    With k p-values in rising order, the i-th becomes min(1, max over j <= i of (k - j + 1) p_j).

    >>> holm([0.01, 0.04, 0.03]).tolist()
    [0.03, 0.06, 0.06]
    """
    order = np.argsort(p_values)
    tests_left = np.arange(len(order), 0, -1)
    rising = np.maximum.accumulate(tests_left * np.asarray(p_values, float)[order])
    adjusted = np.empty(len(order))
    adjusted[order] = np.minimum(rising, 1)
    return adjusted


class AdjustedTest(NamedTuple):
    """A paired difference with its 95% interval, and its p-value before and after Holm's correction."""

    difference: float
    difference_interval: tuple[float, float]
    p_value: float
    holm_p_value: float


# By the names in `COMPARED`, for the figures that could be tested.
Tests = dict[str, AdjustedTest]


class Differences:
    """The tests of every pair of learners, for each measure and n, after the last epoch.

    The best learner is picked after the results are seen, and any pair at any n could have shown a lead. So
    all tests of one figure of one measure are corrected together, even if a table shows only some of them.

    Attributes:
        pairs: each pair of reports that are rivals, both ways round, whether or not it could be tested.
    """

    def __init__(self, reports: Sequence[Report]) -> None:
        self.pairs: list[tuple[Report, Report]] = []
        self._tests: dict[tuple[int, int], Tests] = {}
        for block in series.into_blocks(series.last_epochs(reports)):
            found = {}
            for rivals in series.grouped(block.reports, lambda report: report.n).values():
                for first, second in itertools.combinations(rivals, 2):
                    self.pairs += [(first, second), (second, first)]
                    with contextlib.suppress(ValueError):  # Their designs or data differ, or runs are few.
                        found[id(first), id(second)] = compare(first, second)
            for name in COMPARED:
                self._add_family(name, {pair: each[name] for pair, each in found.items() if name in each})
        self.has_tests = bool(self._tests)

    def _add_family(self, name: str, family: Mapping[tuple[int, int], Difference]) -> None:
        adjusted = holm([each.p_value for each in family.values()]).tolist()
        for pair, holm_p_value in zip(family, adjusted, strict=True):
            difference, (low, high), p_value = family[pair]
            opposite = AdjustedTest(-difference, (-high, -low), p_value, holm_p_value)
            self._tests.setdefault(pair, {})[name] = AdjustedTest(*family[pair], holm_p_value)
            self._tests.setdefault(pair[::-1], {})[name] = opposite

    def between(self, first: Report, second: Report) -> Tests:
        """One report less another."""
        return self._tests.get((id(first), id(second)), {})


class Baseline(NamedTuple):
    """The learner that the others are set against.

    Attributes:
        place: that of one of its reports, among all.
        tests: for each report, its differences from the baseline at the same n and measure.
    """

    place: int
    tests: list[Tests]

    def label(self, reports: Sequence[Report]) -> str:
        """What the baseline is called among the reports, however those spell their names."""
        return series.learner_labeller(reports)(reports[self.place])


def against_baseline(reports: Sequence[Report], name: str, differences: Differences) -> Baseline:
    """The differences from one learner, which is named by its label, or by its name if that is enough."""
    learner = series.learner_labeller(reports)
    labels = list(map(learner, reports))
    namesakes = [learner(report) for report in reports if name in (report.name, report.learner)]
    if name not in labels and len(set(namesakes)) != 1:
        found = "stands for several settings" if namesakes else "is none of the learners"
        choices = "; ".join(map(repr, dict.fromkeys(namesakes or labels)))
        raise ValueError(f"`baseline` must name one learner, but {name!r} {found}. Choose one of: {choices}.")
    label = name if name in labels else namesakes[0]

    pairs = [(other, own) for other, own in differences.pairs if learner(own) == label]
    if not pairs:
        raise ValueError(f"No other learner has the same measure and n as {label!r}. Leave out `baseline`.")
    tests = {id(other): differences.between(other, own) for other, own in pairs}
    if not any(tests.values()):
        compare(*pairs[-1])  # Its error says why they cannot be paired.
    return Baseline(labels.index(label), [tests.get(id(report), {}) for report in reports])
