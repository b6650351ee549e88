"""What a study shows, as a conclusion in a few plain sentences for each measure."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import NamedTuple

from genbound_jax.core.catalog import LEADING_BOUND
from genbound_jax.exports.differences import COMPARED, Contrast, all_pairs
from genbound_jax.exports.digits import p_text
from genbound_jax.report import Report, quoting, series
from genbound_jax.report.titles import bound_title, listed

_LEVEL = 0.05
_MOST_NAMED, _MOST_PAIRS_SHOWN = 3, 28


class Conclusion(NamedTuple):
    """The findings on one measure, and the paired tests to show beside them."""

    title: str
    sentences: list[str]
    contrasts: list[Contrast]


class _Rival(NamedTuple):
    """A learner that trails the best, with the adjusted p-value of the difference if that was tested."""

    name: str
    value: float
    p_value: float | None


def _size(report: Report) -> str:
    return f"n = {report.n:,}" + (" groups" if report.per_group else "")


def _with_interval(report: Report, figure: str) -> str:
    interval = getattr(report, f"{figure}_interval")
    ends = " (95% confidence interval {:z.3g} to {:z.3g})".format(*interval) if interval else ""
    return f"{getattr(report, figure):z.3g}{ends}"


def _named(rivals: Sequence[_Rival]) -> str:
    """The nearest rivals with their figures, and the number of the others."""
    texts = []
    for name, value, p_value in rivals[:_MOST_NAMED]:
        test = "" if p_value is None else f", {p_text(p_value)}"
        texts.append(f"{name} ({value:z.3g}{test})")
    others = len(rivals) - len(texts)
    return listed([*texts, f"{others} more"] if others else texts)


def _verdicts(rivals: Sequence[_Rival]) -> list[str]:
    """Which of the best learner's leads are real, which could be chance, and which were not tested."""
    untested = [rival for rival in rivals if rival.p_value is None]
    beaten = [rival for rival in rivals if rival.p_value is not None and rival.p_value <= _LEVEL]
    verdicts = {
        "is unlikely to be chance": beaten,
        "could be chance": [rival for rival in rivals if rival not in beaten + untested],
        "was not tested: these reports lack the paired runs": untested,
    }
    return [f"Its lead over {_named(some)} {verdict}." for verdict, some in verdicts.items() if some]


def _ranking(
    reports: Sequence[Report], contrasts: Sequence[Contrast], figure: str, name: series.Labeller
) -> str:
    """Which learner has the least of one figure, and whether its lead is real."""
    best, *others = sorted(reports, key=lambda report: getattr(report, figure))
    least, words = getattr(best, figure), COMPARED[figure]
    tied = [name(report) for report in others if getattr(report, figure) == least]
    if len(tied) == len(others):
        return f"All learners have the same {words}, {least:z.3g}."
    p_values = {}
    for first, second, tests in contrasts:
        if figure in tests and (first is best or second is best):
            p_values[id(second if first is best else first)] = tests[figure].holm_p_value
    trailing = others[len(tied) :]
    rivals = [_Rival(name(each), getattr(each, figure), p_values.get(id(each))) for each in trailing]
    tie = f", tied with {listed(tied)}" if tied else ""
    leader = f"At {_size(best)}, {name(best)} has the least {words}, {_with_interval(best, figure)}{tie}."
    return " ".join([leader, *_verdicts(rivals)])


def _comparison(rivals: Sequence[Report], contrasts: Sequence[Contrast], name: series.Labeller) -> list[str]:
    by_risk, by_gap = (_ranking(rivals, contrasts, figure, name) for figure in COMPARED)
    steadiest = min(rivals, key=lambda report: (report.gap, report.test_risk))
    if steadiest.test_risk > min(report.test_risk for report in rivals):
        by_gap += (
            f" A small gap is not a small risk: the held-out risk of {name(steadiest)} is "
            f"{steadiest.test_risk:.3g}."
        )
    return [by_risk, by_gap]


def _gap_sentence(report: Report, whose: str) -> str:
    return (
        f"At {_size(report)}, the risk{whose} is {report.train_risk:.3g} on training samples and "
        f"{_with_interval(report, 'test_risk')} on held-out ones, a gap of {_with_interval(report, 'gap')}."
    )


def _bound_sentence(report: Report) -> str:
    bound = quoting.standing_bound(report, LEADING_BOUND)
    if bound is None:
        return ""
    subject = f"The {bound_title(LEADING_BOUND).lower()} bound on the gap"
    plug_in = "is vacuous" if bound.vacuous else f"is {bound.gap:.3g}"
    if bound.limit is None:
        return f"{subject}, as a plug-in value from these runs, {plug_in}."
    return f"{subject} is estimated at {bound.limit:.3g}; its plug-in value from these runs {plug_in}."


def _trend_sentence(report: Report, own: Sequence[Report]) -> str:
    """The same learner and measure at the least n, or else at the first epoch."""
    smallest = min(series.last_epochs(own), key=lambda each: each.n)
    if smallest.n < report.n:
        return f"At {_size(smallest)} the gap was {smallest.gap:z.3g}."
    earliest = min(own, key=lambda each: each.epoch or 0)
    if earliest.epoch != report.epoch:
        return f"After epoch {earliest.epoch} the gap was {earliest.gap:z.3g}."
    return ""


def _shown_contrasts(rivals: Sequence[Report], contrasts: list[Contrast]) -> list[Contrast]:
    """All pairs, or of many only those that hold a learner which leads in something."""
    if len(contrasts) <= _MOST_PAIRS_SHOWN:
        return contrasts
    leaders = {id(min(rivals, key=operator.attrgetter(figure))) for figure in COMPARED}
    return [each for each in contrasts if leaders & {id(each.first), id(each.second)}]


def _conclusion(block: series.MeasureBlock, name: series.Labeller, *, has_learners: bool) -> Conclusion:
    by_n = series.grouped(series.last_epochs(block.reports), lambda report: report.n)
    rivals = max(by_n.values(), key=lambda alike: (len(alike), alike[0].n))
    contrasts = all_pairs(rivals)
    if contrasts:
        sentences = _comparison(rivals, contrasts, name)
    else:
        (report,) = rivals
        own = [each for each in block.reports if name(each) == name(report)]
        whose = f" of {name(report)}" if has_learners else ""
        sentences = [_gap_sentence(report, whose), _bound_sentence(report), _trend_sentence(report, own)]
        if report.leakage and report.leakage.beyond_chance:
            sentences.append(report.leakage.summary())
    said = [sentence for sentence in sentences if sentence]
    return Conclusion(block.title, said, _shown_contrasts(rivals, contrasts))


def conclusions(reports: Sequence[Report]) -> list[Conclusion]:
    """A conclusion for each measure, at the largest of the n that have the most learners."""
    learner = series.learner_labeller(reports)
    has_learners = len(set(map(learner, reports))) > 1

    def name(report: Report) -> str:
        return learner(report) or "unnamed"

    return [_conclusion(block, name, has_learners=has_learners) for block in series.into_blocks(reports)]
