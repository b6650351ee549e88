"""What a study shows of one measure, in a headline and a few short sentences."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from genbound_jax.core.catalog import LEADING_BOUND
from genbound_jax.exports.collection import serious_notes
from genbound_jax.exports.digits import Digits
from genbound_jax.exports.ranking import Ranking, fails_constant, is_sound
from genbound_jax.report import Report, quoting, series
from genbound_jax.report.quoting import bound_title
from genbound_jax.report.series import listed


def _size(report: Report) -> str:
    return f"n = {report.n:,}" + (" groups" if report.per_group else "")


def _in_a_sentence(label: str) -> str:
    """The label of a learner with hyper-parameters has commas of its own."""
    return f'"{label}"' if "," in label else label


class Conclusion:
    """It speaks first of the largest n that has several learners, or else of the largest n.

    Args:
        reports: those of one measure, with every epoch.
        rankings: theirs, the largest n first.
        name: what to call a report's learner.
        digits: those of the table, so that a figure reads the same in both.
    """

    def __init__(
        self, reports: Sequence[Report], rankings: Sequence[Ranking], name: series.Labeller, digits: Digits
    ) -> None:
        self._reports, self._number = reports, digits.with_unit
        self._name: series.Labeller = lambda report: _in_a_sentence(name(report))
        contested = [ranking for ranking in rankings if len(ranking.reports) > 1]
        self._main, *self._others = contested or rankings[:1]
        self._leader, self._has_rivals = self._main.leader, bool(contested)

    def _say(self, sentence: str, reports: Sequence[Report], most: int = 5) -> str:
        """The sentence with these learners in its braces, or nothing if there are none."""
        names = list(map(self._name, reports))
        if len(names) > most:
            names[most - 1 :] = [f"{len(names) - most + 1} more"]
        return sentence.format(listed(names)) if names else ""

    def _figure(self, name: str) -> str:
        value, interval = getattr(self._leader, name), getattr(self._leader, f"{name}_interval")
        ends = " (95% interval {} to {})".format(*map(self._number, interval)) if interval else ""
        return self._number(value) + ends

    def headline(self) -> str:
        """Which learner to use, and how sure that is. Of a lone learner, its test risk."""
        leader = self._leader
        if not self._has_rivals:
            return f"The test risk is {self._number(leader.test_risk)}."
        if not is_sound(leader):
            return "No learner can be recommended from these runs."
        close = self._main.rivals("test_risk", "not clear", "not tested")
        doubt = self._say(", though {} could be as good", close, most=2)
        return f"Use {self._name(leader)}{doubt}."

    def _test_risk(self) -> str:
        leader, name = self._leader, self._name(self._leader)
        epoch = "" if leader.epoch is None else f", after the last epoch ({leader.epoch})"
        if not self._has_rivals:
            claim = f"{name if leader.learner else 'the learner'} has a test risk of"
        elif leader is self._main.reports[0]:
            claim = f"{name} has the least test risk:"
        else:
            claim = f"{name} has the least test risk of those not ruled out:"
        return f"At {_size(leader)}{epoch}, {claim} {self._figure('test_risk')}."

    def _leads(self) -> list[str]:
        beside = functools.partial(self._main.rivals, "test_risk")
        return [
            self._say("It is clearly better than {}.", beside("higher")),
            self._say("Its difference from {} could be chance.", beside("not clear")),
            self._say("It was not tested against {}, for want of paired runs.", beside("not tested")),
        ]

    def _ruled_out(self) -> list[str]:
        reports, constant = self._main.reports, self._leader.constant_risk
        failing = list(filter(fails_constant, reports))
        beside = (
            "" if constant is None else f"A constant prediction has a test risk of {self._number(constant)}."
        )
        if not self._has_rivals:
            return [beside, "This learner is not clearly better than that." if failing else ""]
        return [
            self._say("A serious note rules out {}.", list(filter(serious_notes, reports))),
            beside,
            self._say("That rules out {}, for not being clearly better.", failing),
        ]

    def _gap(self) -> list[str]:
        whose = f"The gap of {self._name(self._leader)}" if self._has_rivals else "Its gap"
        return [
            f"{whose}, the test risk less the training risk, is {self._figure('gap')}.",
            self._say("That is clearly smaller than the gap of {}.", self._main.rivals("gap", "higher")),
            self._say("It is clearly larger than the gap of {}.", self._main.rivals("gap", "lower")),
        ]

    def _bound(self) -> str:
        bound = quoting.standing_bound(self._leader, LEADING_BOUND)
        if bound is None:
            return ""
        subject = f"The {bound_title(LEADING_BOUND).lower()} bound on the gap"
        if quoting.is_quoted_vacuous(self._leader, bound):
            return f"{subject} is vacuous."
        verb = "has a plug-in value of" if bound.limit is None else "is estimated at"
        return f"{subject} {verb} {self._number(quoting.quoted(bound))}."

    def _at_other_size(self, ranking: Ranking) -> str:
        leader = ranking.leader
        if not is_sound(leader):
            return f"At {_size(leader)}, no learner can be recommended."
        beaten = self._say("and is clearly better than {}", ranking.rivals("test_risk", "higher"))
        return f"At {_size(leader)}, {self._name(leader)} leads, {beaten or 'but not clearly'}."

    def _earlier_epoch(self) -> str:
        """Stopping early may beat the leader. An epoch that is picked after the fact gets no test."""
        sound = [each for each in self._reports if each.n == self._leader.n and is_sound(each)]
        least = min([self._leader, *sound], key=lambda report: report.test_risk)
        if least is self._leader:
            return ""
        whose = f" of {self._name(least)}" if self._has_rivals else ""
        risk = self._number(least.test_risk)
        return f"Earlier, after epoch {least.epoch}, the test risk{whose} was {risk}. That could be chance."

    def paragraphs(self) -> list[str]:
        """The test risk, then what is ruled out, then the gap, then other sizes and epochs."""
        leakage = self._leader.leakage
        leaks = leakage.summary() if leakage and leakage.beyond_chance and not self._has_rivals else ""
        paragraphs = [
            [self._test_risk(), *self._leads(), *self._ruled_out()],
            [*self._gap(), "" if self._has_rivals else self._bound()],
            [*map(self._at_other_size, self._others), self._earlier_epoch()],
            [leaks],
        ]
        return [" ".join(filter(None, sentences)) for sentences in paragraphs if any(sentences)]
