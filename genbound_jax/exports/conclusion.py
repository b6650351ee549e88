"""What a study shows of one measure: its learners in order of test risk, a headline and a few sentences."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from genbound_jax.core.catalog import LEADING_BOUND
from genbound_jax.exports.collection import serious_notes
from genbound_jax.exports.columns import measure_digits
from genbound_jax.exports.differences import Differences
from genbound_jax.report import Report, quoting, series
from genbound_jax.report.series import Labeller, MeasureBlock

Verdict = Literal["higher", "lower", "not clear", "not tested"]
_MOST_PAIRS_SHOWN = 28
_LEVEL = 0.05


def fails_constant(report: Report) -> bool:
    """Whether a constant prediction may be as good. That has no gap either, so a small gap proves nothing."""
    _, highest = report.test_risk_interval or (0.0, report.test_risk)
    return report.constant_risk is not None and highest >= report.constant_risk


def is_sound(report: Report) -> bool:
    """Whether a learner may be called best."""
    return not (serious_notes(report) or fails_constant(report))


class Ranking:
    """Reports of one measure and n.

    Attributes:
        reports: by test risk, the least first.
        leader: the first that is sound. If none is, it is the very first, and no recommendation.
    """

    def __init__(self, reports: Sequence[Report], differences: Differences) -> None:
        self.reports = sorted(reports, key=lambda report: (report.test_risk, report.gap))
        self.leader = next(filter(is_sound, self.reports), self.reports[0])
        self._differences = differences

    def verdict(self, report: Report, figure: str) -> Verdict:
        """How a report's test risk or gap stands to the leader's."""
        test = self._differences.between(report, self.leader).get(figure)
        if test is None:
            return "not tested"
        if test.holm_p_value > _LEVEL:
            return "not clear"
        return "higher" if test.difference > 0 else "lower"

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


def _size(report: Report) -> str:
    return f"n = {report.n:,}" + (" groups" if report.per_group else "")


class Conclusion:
    """It speaks first of the largest n that has several learners, or else of the largest n.

    Attributes:
        title: that of the measure.
        reports: those of the measure, with every epoch.
        rankings: one for each n after the last epoch, the largest n first.
        digits: those of the measure's table, so that a figure reads the same there and in a sentence.
        has_rivals: whether some n has several learners.
    """

    def __init__(
        self, block: MeasureBlock, differences: Differences, bounds: Sequence[str], name: Labeller
    ) -> None:
        self.title, self.reports = block
        last = series.last_epochs(block.reports)
        by_n = series.grouped(last, lambda report: report.n)
        self.rankings = [Ranking(by_n[n], differences) for n in sorted(by_n, reverse=True)]
        self.digits = measure_digits(last, bounds)
        self._label, self._number = name, self.digits.with_unit
        contested = [ranking for ranking in self.rankings if len(ranking.reports) > 1]
        self._main, *self._others = contested or self.rankings[:1]
        self._leader, self.has_rivals = self._main.leader, bool(contested)

    def _name(self, report: Report) -> str:
        """The label of a learner with hyper-parameters has commas of its own, so it gets quotes."""
        label = self._label(report)
        return f'"{label}"' if "," in label else label

    def _say(self, sentence: str, reports: Iterable[Report], most: int = 5) -> str:
        """The sentence with these learners in its braces, or nothing if there are none."""
        names = series.at_most(most, list(map(self._name, reports)))
        return sentence.format(series.listed(names)) if names else ""

    def _figure(self, name: str) -> str:
        value, interval = getattr(self._leader, name), getattr(self._leader, f"{name}_interval")
        ends = " (95% interval {} to {})".format(*map(self._number, interval)) if interval else ""
        return self._number(value) + ends

    def headline(self) -> str:
        """Which learner to use, and how sure that is. Of a lone learner, its test risk."""
        leader = self._leader
        if not self.has_rivals:
            return f"The test risk is {self._number(leader.test_risk)}."
        if not is_sound(leader):
            return "No learner can be recommended from these runs."
        close = self._main.rivals("test_risk", "not clear", "not tested")
        doubt = self._say(", though {} could be as good", close, most=2)
        return f"Use {self._name(leader)}{doubt}."

    def _on_the_test_risk(self) -> Iterator[str]:
        leader, name, rivals = self._leader, self._name(self._leader), self._main.rivals
        epoch = "" if leader.epoch is None else f", after the last epoch ({leader.epoch})"
        if not self.has_rivals:
            claim = f"{name if leader.learner else 'the learner'} has a test risk of"
        elif leader is self._main.reports[0]:
            claim = f"{name} has the least test risk:"
        else:
            claim = f"{name} has the least test risk of those not ruled out:"
        yield f"At {_size(leader)}{epoch}, {claim} {self._figure('test_risk')}."
        yield self._say("It is clearly better than {}.", rivals("test_risk", "higher"))
        yield self._say("Its difference from {} could be chance.", rivals("test_risk", "not clear"))
        untested = rivals("test_risk", "not tested")
        yield self._say("It was not tested against {}, for want of paired runs.", untested)

        if self.has_rivals:
            yield self._say("A serious note rules out {}.", filter(serious_notes, self._main.reports))
        if leader.constant_risk is not None:
            yield f"A constant prediction has a test risk of {self._number(leader.constant_risk)}."
        if self.has_rivals:
            failing = filter(fails_constant, self._main.reports)
            yield self._say("That rules out {}, for not being clearly better.", failing)
        elif fails_constant(leader):
            yield "This learner is not clearly better than that."

    def _on_the_gap(self) -> Iterator[str]:
        whose = f"The gap of {self._name(self._leader)}" if self.has_rivals else "Its gap"
        yield f"{whose}, the test risk less the training risk, is {self._figure('gap')}."
        yield self._say("That is clearly smaller than the gap of {}.", self._main.rivals("gap", "higher"))
        yield self._say("It is clearly larger than the gap of {}.", self._main.rivals("gap", "lower"))
        bound = quoting.standing_bound(self._leader, LEADING_BOUND)
        if bound and not self.has_rivals:
            subject = f"The {quoting.bound_title(LEADING_BOUND).lower()} bound on the gap"
            if quoting.is_quoted_vacuous(self._leader, bound):
                yield f"{subject} is vacuous."
            else:
                verb = "has a plug-in value of" if bound.limit is None else "is estimated at"
                yield f"{subject} {verb} {self._number(quoting.quoted(bound))}."

    def _at_other_size(self, ranking: Ranking) -> str:
        leader = ranking.leader
        if not is_sound(leader):
            return f"At {_size(leader)}, no learner can be recommended."
        beaten = self._say("and is clearly better than {}", ranking.rivals("test_risk", "higher"))
        return f"At {_size(leader)}, {self._name(leader)} leads, {beaten or 'but not clearly'}."

    def _earlier_epoch(self) -> str:
        """Stopping early may beat the leader. An epoch that is picked after the fact gets no test."""
        sound = [each for each in self.reports if each.n == self._leader.n and is_sound(each)]
        least = min([self._leader, *sound], key=lambda report: report.test_risk)
        if least is self._leader:
            return ""
        whose = f" of {self._name(least)}" if self.has_rivals else ""
        risk = self._number(least.test_risk)
        return f"Earlier, after epoch {least.epoch}, the test risk{whose} was {risk}. That could be chance."

    def paragraphs(self) -> list[str]:
        """The test risk and what is ruled out, then the gap, then other sizes and epochs, then leakage."""
        elsewhere = [*map(self._at_other_size, self._others), self._earlier_epoch()]
        paragraphs = [list(self._on_the_test_risk()), list(self._on_the_gap()), elsewhere]
        if (leakage := self._leader.leakage) and leakage.beyond_chance and not self.has_rivals:
            paragraphs.append([leakage.summary()])
        return [" ".join(filter(None, sentences)) for sentences in paragraphs if any(sentences)]
