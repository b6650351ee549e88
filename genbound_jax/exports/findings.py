"""What a set of reports shows, in a few plain sentences, and the comparisons of its learners."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from genbound_jax.core.catalog import CORE
from genbound_jax.report import Report, series
from genbound_jax.uncertainty.compare import Comparison, compare

_ALL_PAIRS_UP_TO = 4
_LEVEL = 0.05


class Pair(NamedTuple):
    """Two learners in one setting. `comparison` is the first less the second, or None if unpaired."""

    first: str
    second: str
    setting: str
    comparison: Comparison | None


def _setting(report: Report) -> str:
    return f"{report.loss} loss, m = {report.m}, n = {report.n}"


def _compared(first: Report, second: Report) -> Comparison | None:
    try:
        return compare(first, second)
    except ValueError:
        return None


def _rivals(reports: Sequence[Report]) -> list[list[Report]]:
    """For each setting, its learners after their last epoch, by rising gap. The largest n comes last."""
    learner = series.learner_labeller(reports)
    last = sorted(series.last_epochs(reports), key=lambda report: (report.n, -report.m))
    groups = []
    for alike in series.grouped(last, _setting).values():
        one_each = [each[-1] for each in series.grouped(alike, learner).values()]
        groups.append(sorted(one_each, key=lambda report: report.gap))
    return groups


def learner_pairs(reports: Sequence[Report]) -> list[Pair]:
    """In each setting, every pair of learners, or of many, each with the one whose gap is least."""
    learner, pairs = series.learner_labeller(reports), []
    for group in _rivals(reports):
        chosen = list(itertools.combinations(group, 2))
        for lower, higher in chosen if len(group) <= _ALL_PAIRS_UP_TO else chosen[: len(group) - 1]:
            first, second = (learner(report) or "unnamed" for report in (higher, lower))
            pairs.append(Pair(first, second, _setting(lower), _compared(higher, lower)))
    return pairs


def p_text(p_value: float) -> str:
    """A p-value as it is usually written."""
    return "p < 0.001" if p_value < 0.001 else f"p = {p_value:.2g}"


def _gap_sentence(report: Report) -> str:
    interval = " (95% interval {:.3g} to {:.3g})".format(*report.gap_interval) if report.gap_interval else ""
    return (
        f"With the {_setting(report)}, the risk is {report.train_risk:.3g} on training samples and "
        f"{report.test_risk:.3g} on held-out ones, a gap of {report.gap:.3g}{interval}."
    )


def _bound_sentence(report: Report, whose: str = "") -> str | None:
    core = {name: bound for name, bound in report.bounds.items() if name in CORE}
    if not core:
        return None
    name = min(core, key=lambda name: series.quoted(core[name]))
    bound, subject = core[name], f"{whose or 'The'} tightest core bound, {series.bound_title(name)},"
    if bound.limit is not None:
        value = "vacuous" if bound.vacuous else f"{bound.gap:.3g}"
        plug_in = f"its plug-in value from {report.k2} masks is {value}"
        return f"{subject} is estimated at {bound.limit:.3g}; {plug_in}."
    return (
        f"{subject} is vacuous."
        if bound.vacuous
        else f"{subject} reads {bound.gap:.3g} from {report.k2} masks."
    )


def _trend_sentence(report: Report, reports: Sequence[Report]) -> str | None:
    """The same learner and loss at the least n, or else at the first epoch."""
    alike = [each for each in reports if (each.loss, each.m) == (report.loss, report.m)]
    smallest = min(series.last_epochs(alike), key=lambda each: each.n)
    if smallest.n < report.n:
        return f"At n = {smallest.n} the gap was {smallest.gap:.3g}."
    earliest = min(alike, key=lambda each: each.epoch or 0)
    if earliest.epoch != report.epoch:
        return f"From epoch {earliest.epoch} to {report.epoch} the gap moved there from {earliest.gap:.3g}."
    return None


def _difference_sentence(least: Report, runner_up: Report, name: str) -> str:
    comparison = _compared(runner_up, least)
    if comparison is None:
        return f"It cannot be paired with the second least, of {name}, so the difference was not tested."
    gap = comparison["gap"]
    verdict = "is unlikely to be chance" if gap.p_value < _LEVEL else "could be chance"
    return (
        f"The second least, of {name}, is {gap.difference:.2g} higher, which {verdict} "
        f"({p_text(gap.p_value)} in a paired test)."
    )


def findings(reports: Sequence[Report]) -> list[str]:
    """Two or three sentences on the setting with the most learners and the largest n."""
    group = max(reversed(_rivals(reports)), key=len)
    least = group[0]
    if len(group) == 1:
        learner = series.learner_labeller(reports)
        own = [report for report in reports if learner(report) == learner(least)]
        first = _gap_sentence(least)
        if len(own) < len(reports):
            first = f"{learner(least) or 'unnamed'}: {first}"
        return list(filter(None, [first, _bound_sentence(least), _trend_sentence(least, own)]))
    names = [series.learner_labeller(reports)(report) or "unnamed" for report in group]
    ranking = (
        f"With the {_setting(least)}, {names[0]} has the least gap, {least.gap:.3g}, at a held-out risk of "
        f"{least.test_risk:.3g}"
    )
    ranking += f", and {names[-1]} the largest, {group[-1].gap:.3g}." if len(group) > 2 else "."
    difference = _difference_sentence(least, group[1], names[1])
    return list(filter(None, [ranking, difference, _bound_sentence(least, f"For {names[0]}, the")]))
