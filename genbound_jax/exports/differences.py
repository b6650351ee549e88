"""Paired differences between learners. Each has one corrected p-value, wherever an export shows it."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from genbound_jax.report import Report, series
from genbound_jax.uncertainty.compare import Difference, compare

# The figures of a report that learners are compared by, with their titles.
COMPARED = {"test_risk": "Test risk", "gap": "Gap"}
CORRECTION = "Holm's correction for all pairs of learners at every n of a measure"
_LEVEL = 0.05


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
    """A paired difference, and its p-value after Holm's correction."""

    paired: Difference
    holm_p_value: float

    @property
    def is_real(self) -> bool:
        """Whether chance is an unlikely cause."""
        return self.holm_p_value <= _LEVEL


# By the names in `COMPARED`, for the figures that could be tested.
Tests = dict[str, AdjustedTest]


class Differences:
    """The tests of every pair of learners, for each measure and n, after the last epoch.

    The best learner is picked after the results are seen, and any pair at any n could have shown a lead. So
    all tests of one figure of one measure are corrected together, even if a table shows only some of them.
    """

    def __init__(self, reports: Sequence[Report]) -> None:
        self._tests: dict[tuple[int, int], Tests] = {}
        for block in series.into_blocks(series.last_epochs(reports)):
            by_n = series.grouped(block.reports, lambda report: report.n).values()
            self._add_family([pair for rivals in by_n for pair in itertools.combinations(rivals, 2)])
        self.has_tests = bool(self._tests)

    def _add_family(self, pairs: Sequence[tuple[Report, Report]]) -> None:
        found = {}
        for first, second in pairs:
            with contextlib.suppress(ValueError):  # They differ in design or data, or have too few runs.
                found[id(first), id(second)] = compare(first, second)
        for name in COMPARED:
            tested = {pair: each[name] for pair, each in found.items() if name in each}
            adjusted = holm([each.p_value for each in tested.values()]).tolist()
            for (pair, paired), holm_p_value in zip(tested.items(), adjusted, strict=True):
                difference, (low, high), p_value = paired
                opposite = Difference(-difference, (-high, -low), p_value)
                self._tests.setdefault(pair, {})[name] = AdjustedTest(paired, holm_p_value)
                self._tests.setdefault(pair[::-1], {})[name] = AdjustedTest(opposite, holm_p_value)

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


def _baseline_label(reports: Sequence[Report], name: str) -> str:
    learner = series.learner_labeller(reports)
    labels = list(dict.fromkeys(map(learner, reports)))
    if name in labels:
        return name
    matches = {learner(report) for report in reports if name in (report.name, report.learner)}
    if len(matches) == 1:
        return matches.pop()
    found = "stands for several settings" if matches else "is none of the learners"
    choices = "; ".join(repr(label) for label in labels if label in matches or not matches)
    raise ValueError(f"`baseline` must name one learner, but {name!r} {found}. Choose one of: {choices}.")


def against_baseline(reports: Sequence[Report], name: str, differences: Differences) -> Baseline:
    """The differences from one learner."""
    label, learner = _baseline_label(reports, name), series.learner_labeller(reports)
    pairs: dict[int, tuple[Report, Report]] = {}
    for block in series.into_blocks(series.last_epochs(reports)):
        by_n = {report.n: report for report in block.reports if learner(report) == label}
        others = [report for report in block.reports if learner(report) != label and report.n in by_n]
        pairs |= {id(report): (report, by_n[report.n]) for report in others}
    if not pairs:
        raise ValueError(f"No other learner has the same measure and n as {label!r}. Leave out `baseline`.")
    tests = [differences.between(*pairs[id(report)]) if id(report) in pairs else {} for report in reports]
    if not any(tests):
        compare(*pairs.popitem()[1])  # Its error says why they cannot be paired.
    return Baseline(list(map(learner, reports)).index(label), tests)
