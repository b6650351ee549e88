"""Paired differences between learners, with Holm's correction for the number of tests."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from genbound_jax.report import Report, series
from genbound_jax.uncertainty.compare import Difference, compare

# The figures of a report that learners are compared by, with their names in a sentence.
COMPARED = {"test_risk": "held-out risk", "gap": "gap"}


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


class Contrast(NamedTuple):
    """One report less another. `tests` has those of `COMPARED` that could be tested."""

    first: Report
    second: Report
    tests: dict[str, AdjustedTest]


def _paired(first: Report, second: Report) -> dict[str, Difference]:
    try:
        return dict(compare(first, second))
    except ValueError:  # They differ in their design or data, or have too few runs.
        return {}


def _family(pairs: Sequence[tuple[Report, Report]]) -> list[Contrast]:
    """Tests the pairs. The tests of one figure, such as the gap, are corrected together."""
    found = [_paired(first, second) for first, second in pairs]
    contrasts = [Contrast(first, second, {}) for first, second in pairs]
    for name in COMPARED:
        tested = [place for place, differences in enumerate(found) if name in differences]
        adjusted = holm([found[place][name].p_value for place in tested])
        for place, p_value in zip(tested, adjusted.tolist(), strict=True):
            contrasts[place].tests[name] = AdjustedTest(found[place][name], p_value)
    return contrasts


def all_pairs(rivals: Sequence[Report]) -> list[Contrast]:
    """Every pair of learners in one setting.

    The best learner is picked after the results are seen, and any pair could have held it. So its lead
    must be corrected for all pairs, and not only for its own.
    """
    return _family(list(itertools.combinations(rivals, 2)))


class Baseline(NamedTuple):
    """Each other learner less one, at the same n and measure, after the last epoch."""

    label: str
    contrasts: list[Contrast]

    def tests_of(self, report: Report) -> dict[str, AdjustedTest]:
        """The tests of a report's differences from the baseline."""
        return next((each.tests for each in self.contrasts if each.first is report), {})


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


def against_baseline(reports: Sequence[Report], name: str) -> Baseline:
    """The differences from one learner. Those of one measure are corrected together, over learners and n."""
    label, learner = _baseline_label(reports, name), series.learner_labeller(reports)
    contrasts = []
    for block in series.into_blocks(series.last_epochs(reports)):
        by_n = {report.n: report for report in block.reports if learner(report) == label}
        others = [report for report in block.reports if learner(report) != label and report.n in by_n]
        pairs = [(report, by_n[report.n]) for report in others]
        contrasts += _family(pairs)
    if not contrasts:
        raise ValueError(f"No other learner has the same measure and n as {label!r}. Leave out `baseline`.")
    if not any(contrast.tests for contrast in contrasts):
        compare(contrasts[0].first, contrasts[0].second)  # Its error says why they cannot be paired.
    return Baseline(label, contrasts)
