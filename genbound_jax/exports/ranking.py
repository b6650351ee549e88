"""The learners of one measure and n in order of test risk, and which of them can be recommended."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Literal, NamedTuple

from genbound_jax.exports.collection import serious_notes
from genbound_jax.exports.differences import Differences
from genbound_jax.report import Report, series

Verdict = Literal["higher", "lower", "not clear", "not tested"]
_MOST_PAIRS_SHOWN = 28


def fails_constant(report: Report) -> bool:
    """Whether a constant prediction may be as good. That has no gap either, so a small gap proves nothing."""
    _, highest = report.test_risk_interval or (0.0, report.test_risk)
    return report.constant_risk is not None and highest >= report.constant_risk


def is_sound(report: Report) -> bool:
    """Whether a learner may be called best."""
    return not (serious_notes(report) or fails_constant(report))


class Ranking(NamedTuple):
    """Reports of one measure and n.

    Attributes:
        reports: by test risk, the least first.
        leader: the first that is sound. If none is, it is the very first, and no recommendation.
    """

    reports: list[Report]
    leader: Report
    differences: Differences

    def verdict(self, report: Report, figure: str) -> Verdict:
        """How a report's test risk or gap stands to the leader's."""
        test = self.differences.between(report, self.leader).get(figure)
        if test is None:
            return "not tested"
        if not test.is_real:
            return "not clear"
        return "higher" if test.paired.difference > 0 else "lower"

    def is_ruled_out(self, report: Report) -> bool:
        """Whether it is out of the running. Where no learner is sound, all are still compared."""
        return is_sound(self.leader) and not is_sound(report)

    def rivals(self, figure: str, *verdicts: Verdict) -> list[Report]:
        """The other reports in the running that have one of these verdicts."""
        others = [each for each in self.reports if each is not self.leader and not self.is_ruled_out(each)]
        return [report for report in others if self.verdict(report, figure) in verdicts]

    def pairs(self) -> list[tuple[Report, Report]]:
        """The pairs to show, the worse one first: all, or of many only those with the leader."""
        pairs = [(worse, better) for better, worse in itertools.combinations(self.reports, 2)]
        if len(pairs) <= _MOST_PAIRS_SHOWN:
            return pairs
        return [(report, self.leader) for report in self.reports if report is not self.leader]


def rankings(reports: Sequence[Report], differences: Differences) -> list[Ranking]:
    """For the reports of one measure, a ranking after the last epoch at each n, the largest n first."""
    by_n = series.grouped(series.last_epochs(reports), lambda report: report.n)
    found = []
    for n in sorted(by_n, reverse=True):
        ranked = sorted(by_n[n], key=lambda report: (report.test_risk, report.gap))
        found.append(Ranking(ranked, next(filter(is_sound, ranked), ranked[0]), differences))
    return found
