"""Telling reports apart: by learner, and by what differs among them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from genbound_jax.report import Bound, Report, Setting

Key = TypeVar("Key", bound=Hashable)
FIELDS = ("n", "m", "epoch", "k1", "k2", "name", "loss")
_TITLES = {
    "square_root": "Square-root",
    "binary_kl": "Binary KL",
    "fast_rate": "Fast-rate",
    "variance": "Variance",
}


def bound_title(name: str) -> str:
    """A bound's name as a paper would print it."""
    return _TITLES.get(name, name)


def quoted(bound: Bound) -> float:
    """The figure to quote, which the interval is around: the limit, or the plug-in where there is none."""
    return bound.gap if bound.limit is None else bound.limit


def bound_names(reports: Iterable[Report]) -> list[str]:
    """The bounds that any of the reports has, in order."""
    return list(dict.fromkeys(name for report in reports for name in report.bounds))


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


def shown(value: Setting | None) -> str:
    """A value as a label. Floats keep six digits."""
    if value is None:
        return ""
    return f"{value:g}" if isinstance(value, float) else str(value)


def grouped(reports: Iterable[Report], key: Callable[[Report], Key]) -> dict[Key, list[Report]]:
    """The reports by their key, in order of first appearance."""
    groups: dict[Key, list[Report]] = {}
    for report in reports:
        groups.setdefault(key(report), []).append(report)
    return groups


def learner_labeller(reports: Sequence[Report], x: str | None = None) -> Callable[[Report], str]:
    """A function from a report to its name, with the hyper-parameters that differ under that name.

    Reports get one label if they are one learner, apart from `x`. A name that all share is left out where
    there is something else to say.
    """
    by_name = grouped(reports, lambda report: report.name)
    differing = {}
    for name, alike in by_name.items():
        keys = [key for key in param_names(alike) if key != x or x in FIELDS]
        differing[name] = [key for key in keys if len({report.params.get(key) for report in alike}) > 1]

    def label(report: Report) -> str:
        settings = [f"{key} = {report.params[key]}" for key in differing[report.name] if key in report.params]
        is_needless = x == "name" or (settings and len(by_name) == 1)
        return ", ".join(settings if is_needless or not report.name else [report.name, *settings])

    return label


def line_labeller(panels: Sequence[Sequence[Report]], x: str) -> Callable[[Report], str]:
    """Like `learner_labeller`, with whatever else differs at one x of one learner in one panel."""
    learner = learner_labeller([report for panel in panels for report in panel], x)
    points: list[list[Report]] = []
    for panel in panels:
        points += grouped(panel, lambda report: (learner(report), value_of(report, x))).values()
    keys = [key for key in ("loss", "m", "n", "epoch") if any(varies(point, key) for point in points)]

    def label(report: Report) -> str:
        sizes = [f"{key} = {value_of(report, key)}" for key in keys]
        return ", ".join(filter(None, [learner(report), *sizes]))

    return label


def last_epochs(reports: Sequence[Report]) -> list[Report]:
    """The reports without those that their learner has again after more epochs."""
    learner = learner_labeller(reports)

    def run(report: Report) -> tuple[str, str, int, int]:
        return learner(report), report.loss, report.m, report.n

    last = {key: max(each.epoch or 0 for each in stages) for key, stages in grouped(reports, run).items()}
    return [report for report in reports if (report.epoch or 0) == last[run(report)]]


def cell_name(report: Report, among: Sequence[Report]) -> str:
    """Which of several reports this is."""
    epoch = f"epoch {report.epoch}" if report.epoch is not None and varies(among, "epoch") else ""
    return ", ".join(
        filter(None, [learner_labeller(among)(report), f"m = {report.m}", f"n = {report.n}", epoch])
    )
