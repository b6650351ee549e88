"""Naming reports, and telling them apart by their measure, their learner and whatever else differs."""

from __future__ import annotations

import collections
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from genbound_jax.report.values import Report, Setting

GroupKey = TypeVar("GroupKey", bound=Hashable)
Labeller = Callable[[Report], str]
FIELDS = ("n", "m", "epoch", "k1", "k2", "name", "loss", "measure")


_LOSS_TITLES = {
    "zero_one": "0/1 error",
    "cross_entropy": "Cross-entropy",
    "squared_error": "Squared error",
    "pair": "Pair error",
    "triplet": "Triplet error",
    "npair": "N-pair error",
    "quadruplet": "Quadruplet error",
    "triplet_order": "Triplet order error",
    "quadruplet_order": "Quadruplet order error",
    "recall_error": "Recall error",
    "retrieval": "Retrieval error",
    "info_nce": "InfoNCE loss",
    "auc": "Pairwise ranking error",
    "auc_error": "1 - AUC",
    "listwise": "Listwise ranking error",
    "clip": "CLIP matching error",
    "one_minus_probability": "1 - probability of the true class",
    "stored": "Stored loss",
    "custom": "Custom loss",
}


def shown(value: Setting | None) -> str:
    """A value as a label. Floats keep six digits, and a function without a name is "custom"."""
    if value is None:
        return ""
    return f"{value:g}" if isinstance(value, float) else str(value).replace("<lambda>", "custom")


def at_most(count: int, names: Sequence[str]) -> list[str]:
    """The names, or the first few and the number of the others.

    >>> at_most(2, ["a", "b", "c"])
    ['a', '2 more']
    """
    return [*names] if len(names) <= count else [*names[: count - 1], f"{len(names) - count + 1} more"]


def listed(words: Sequence[str]) -> str:
    """Words as a sentence lists them.

    >>> listed(["a", "b", "c"])
    'a, b and c'
    """
    *others, last = words
    return f"{', '.join(others)} and {last}" if others else last


def range_text(report: Report) -> str:
    """The range of a report's loss, such as "[0, 5]"."""
    return "[{:.4g}, {:.4g}]".format(*report.loss_range)


def loss_title(loss: str) -> str:
    """The title of a loss, with its options. A mixture, or a user's function, keeps its name.

    >>> loss_title("zero_one"), loss_title("recall_error(k=5)"), loss_title("<lambda>")
    ('0/1 error', 'Recall error (k=5)', 'Custom loss')
    """
    parts = re.fullmatch(r"(\w+)(\([^()]*\))?", shown(loss))
    if parts is None:
        return shown(loss)
    name, options = parts.groups()
    return " ".join(filter(None, [_LOSS_TITLES.get(name, name), options]))


def measure_title(report: Report) -> str:
    """The name that the user gave to a report's measure, or else the title of its loss."""
    if report.measure and report.measure != report.loss:
        return report.measure
    return loss_title(report.loss)


def param_names(reports: Iterable[Report]) -> list[str]:
    """The hyper-parameters that any of the reports has, in order."""
    return list(dict.fromkeys(name for report in reports for name in report.params))


def value_of(report: Report, key: str) -> Setting | None:
    """One of `FIELDS`, or a hyper-parameter."""
    return getattr(report, key) if key in FIELDS else report.params.get(key)


def varies(reports: Iterable[Report], key: str | Labeller) -> bool:
    """Whether the reports differ in a field, a hyper-parameter or a label."""
    return len({key(report) if callable(key) else value_of(report, key) for report in reports}) > 1


def is_number(value: Setting | None) -> bool:
    """Whether a value has a place on an axis of numbers."""
    return isinstance(value, int | float) and not isinstance(value, bool)


def grouped(reports: Iterable[Report], key: Callable[[Report], GroupKey]) -> dict[GroupKey, list[Report]]:
    """The reports by their key, in order of first appearance."""
    groups: dict[GroupKey, list[Report]] = {}
    for report in reports:
        groups.setdefault(key(report), []).append(report)
    return groups


def _joined(labellers: Sequence[Labeller]) -> Labeller:
    return lambda report: ", ".join(filter(None, (label(report) for label in labellers)))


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


# What can differ between two measures of one title.
_QUALIFIERS: tuple[Labeller, ...] = (
    lambda report: loss_title(report.loss),
    lambda report: "all tuples" if report.valid_share is None else "valid tuples",
    lambda report: f"pooled over {report.pool}",
    lambda report: f"{report.estimator} estimator",
)


def _qualifiers(namesakes: Sequence[Report]) -> list[Labeller]:
    """What to add to a title: the size of a tuple, and all that differs among the reports of that title."""
    differing = [qualify for qualify in _QUALIFIERS if varies(namesakes, qualify)]
    # A loss whose gallery is all the rows is one measure, although its m and range vary with their number.
    if varies(namesakes, "m") and all(report.m == report.row_count for report in namesakes):
        whole = "m = r" if any(report.has_base for report in namesakes) else "m = n"
        return [lambda report: whole, *differing]
    if varies(namesakes, range_text):
        differing.append(lambda report: f"range {range_text(report)}")
    has_tuples = any(report.m > 1 for report in namesakes)
    return [lambda report: f"m = {report.m}", *differing] if has_tuples else differing


def measure_labeller(reports: Sequence[Report]) -> Labeller:
    """A function from one of these reports to a title, which it shares with those of the same measure."""
    by_title = grouped(reports, measure_title)
    labellers = {title: _joined([measure_title, *_qualifiers(alike)]) for title, alike in by_title.items()}
    return lambda report: labellers[measure_title(report)](report)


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


def size_label(report: Report) -> str:
    """A report's n, in words."""
    return f"n = {report.n}"


def _epoch_label(report: Report) -> str:
    return "" if report.epoch is None else f"epoch {report.epoch}"


def line_labeller(panels: Sequence[Sequence[Report]], x: str) -> Labeller:
    """Like `learner_labeller`, with whatever else differs at one x of one learner in one panel."""
    reports = [report for panel in panels for report in panel]
    learner, others = learner_labeller(reports, x), (measure_labeller(reports), size_label, _epoch_label)
    points: list[list[Report]] = []
    for panel in panels:
        points += grouped(panel, lambda report: (learner(report), value_of(report, x))).values()
    differing = [label for label in others if any(varies(point, label) for point in points)]
    return _joined([learner, *differing])


def last_epochs(reports: Sequence[Report]) -> list[Report]:
    """The reports without those that their learner has again after more epochs."""
    learner, measure = learner_labeller(reports), measure_labeller(reports)

    def training(report: Report) -> tuple[str, str, int]:
        return learner(report), measure(report), report.n

    stages = grouped(reports, training)
    last = {key: max(report.epoch or 0 for report in alike) for key, alike in stages.items()}
    return [report for report in reports if (report.epoch or 0) == last[training(report)]]


def report_labeller(reports: Sequence[Report]) -> Labeller:
    """A function that says which of these reports one is: its learner, and what else differs, or its n."""
    others = measure_labeller(reports), size_label, _epoch_label
    differing = [label for label in others if varies(reports, label)]
    return _joined([learner_labeller(reports), *(differing or [size_label])])
