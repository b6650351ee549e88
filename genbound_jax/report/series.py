"""Telling reports apart: by what they measure, by learner, and by whatever else differs among them."""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from genbound_jax.report.titles import loss_title, measure_title, range_text, shown
from genbound_jax.report.values import Report, Setting

GroupKey = TypeVar("GroupKey", bound=Hashable)
Labeller = Callable[[Report], str]
FIELDS = ("n", "m", "epoch", "k1", "k2", "name", "loss", "measure")


def param_names(reports: Iterable[Report]) -> list[str]:
    """The hyper-parameters that any of the reports has, in order."""
    return list(dict.fromkeys(name for report in reports for name in report.params))


def value_of(report: Report, key: str) -> Setting | None:
    """One of `FIELDS`, or a hyper-parameter."""
    return getattr(report, key) if key in FIELDS else report.params.get(key)


def varies(reports: Iterable[Report], key: str) -> bool:
    """Whether the reports differ in a field or hyper-parameter."""
    return len({value_of(report, key) for report in reports}) > 1


def is_number(value: Setting | None) -> bool:
    """Whether a value has a place on an axis of numbers."""
    return isinstance(value, int | float) and not isinstance(value, bool)


def grouped(reports: Iterable[Report], key: Callable[[Report], GroupKey]) -> dict[GroupKey, list[Report]]:
    """The reports by their key, in order of first appearance."""
    groups: dict[GroupKey, list[Report]] = {}
    for report in reports:
        groups.setdefault(key(report), []).append(report)
    return groups


def _differing_params(reports: Sequence[Report]) -> list[str]:
    return [key for key in param_names(reports) if len({each.params.get(key) for each in reports}) > 1]


def learner_labeller(reports: Sequence[Report], x: str | None = None) -> Labeller:
    """A function from a report to its name, with the hyper-parameters that differ under that name.

    Reports get one label if they are one learner, apart from `x`. A name that all share is left out where
    there is something else to say.
    """
    by_name = grouped(reports, lambda report: report.name)
    differing = {name: _differing_params(alike) for name, alike in by_name.items()}
    param_on_axis = None if x in FIELDS else x

    def label(report: Report) -> str:
        keys = [key for key in differing[report.name] if key in report.params and key != param_on_axis]
        settings = [shown(f"{key} = {report.params[key]}") for key in keys]
        is_name_needless = x == "name" or (settings and len(by_name) == 1)
        if is_name_needless or not report.name:
            return ", ".join(settings)
        return ", ".join([shown(report.name), *settings])

    return label


def _has_whole_galleries(reports: Sequence[Report]) -> bool:
    """A loss whose gallery is all the rows is one measure, although its m varies with their number."""
    return varies(reports, "m") and all(report.m == report.row_count for report in reports)


# What can differ between two measures of one title.
_QUALIFIERS: tuple[Labeller, ...] = (
    lambda report: loss_title(report.loss),
    lambda report: "all tuples" if report.valid_share is None else "valid tuples",
    lambda report: f"pooled over {report.pool}",
    lambda report: f"{report.estimator} estimator",
)


def _qualifiers(namesakes: Sequence[Report]) -> list[Labeller]:
    """What to add to a title: the size of a tuple, and all that differs among the reports of that title."""
    if _has_whole_galleries(namesakes):
        whole = "m = r" if any(report.has_base for report in namesakes) else "m = n"
        size: list[Labeller] = [lambda report: whole]
        candidates = _QUALIFIERS
    else:
        has_tuples = any(report.m > 1 for report in namesakes)
        size = [lambda report: f"m = {report.m}"] if has_tuples else []
        candidates = (*_QUALIFIERS, lambda report: f"range {range_text(report)}")
    return size + [qualify for qualify in candidates if len(set(map(qualify, namesakes))) > 1]


def measure_labeller(reports: Sequence[Report]) -> Labeller:
    """A function from one of these reports to a title, which it shares with those of the same measure."""
    qualifiers = {title: _qualifiers(alike) for title, alike in grouped(reports, measure_title).items()}

    def label(report: Report) -> str:
        title = measure_title(report)
        return ", ".join([title, *(qualify(report) for qualify in qualifiers[title])])

    return label


class MeasureBlock(NamedTuple):
    """Reports of one measure, with at most one for each learner, n and epoch."""

    title: str
    reports: list[Report]


def into_blocks(reports: Sequence[Report]) -> list[MeasureBlock]:
    """A block for each measure. Reports that nothing tells apart go to further blocks, which get numbers."""
    learner, measure = learner_labeller(reports), measure_labeller(reports)
    seen: collections.Counter[Hashable] = collections.Counter()
    blocks: dict[str, list[Report]] = {}
    for report in reports:
        place = measure(report), learner(report), report.n, report.epoch
        seen[place] += 1
        number = "" if seen[place] == 1 else f" ({seen[place]})"
        blocks.setdefault(measure(report) + number, []).append(report)
    return [MeasureBlock(title, members) for title, members in blocks.items()]


def line_labeller(panels: Sequence[Sequence[Report]], x: str) -> Labeller:
    """Like `learner_labeller`, with whatever else differs at one x of one learner in one panel."""
    reports = [report for panel in panels for report in panel]
    learner, measure = learner_labeller(reports, x), measure_labeller(reports)
    points: list[list[Report]] = []
    for panel in panels:
        points += grouped(panel, lambda report: (learner(report), value_of(report, x))).values()
    keys = [key for key in ("n", "epoch") if any(varies(point, key) for point in points)]
    has_measures = any(len(set(map(measure, point))) > 1 for point in points)

    def label(report: Report) -> str:
        sizes = [f"{key} = {value_of(report, key)}" for key in keys]
        parts = [learner(report), measure(report) if has_measures else "", *sizes]
        return ", ".join(filter(None, parts))

    return label


def last_epochs(reports: Sequence[Report]) -> list[Report]:
    """The reports without those that their learner has again after more epochs."""
    learner, measure = learner_labeller(reports), measure_labeller(reports)

    def training(report: Report) -> tuple[str, str, int]:
        return learner(report), measure(report), report.n

    stages = grouped(reports, training)
    last = {key: max(report.epoch or 0 for report in alike) for key, alike in stages.items()}
    return [report for report in reports if (report.epoch or 0) == last[training(report)]]


def report_labeller(reports: Sequence[Report]) -> Labeller:
    """A function that says which of these reports one is."""
    learner, measure = learner_labeller(reports), measure_labeller(reports)
    has_measures, has_epochs = len(set(map(measure, reports))) > 1, varies(reports, "epoch")
    has_sizes = varies(reports, "n") or not (has_measures or has_epochs)

    def label(report: Report) -> str:
        size = f"n = {report.n}" if has_sizes else ""
        epoch = f"epoch {report.epoch}" if has_epochs and report.epoch is not None else ""
        return ", ".join(
            filter(None, [learner(report), measure(report) if has_measures else "", size, epoch])
        )

    return label
