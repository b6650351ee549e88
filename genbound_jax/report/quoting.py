"""Which bounds are shown and under what title, which are withheld, and which figure of each is quoted."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

from genbound_jax.core.catalog import BUILT_IN, LEADING_BOUND
from genbound_jax.report.notes import Note
from genbound_jax.report.values import Bound, ByMasks, Report
from genbound_jax.support.arrays import check_choice

# As a share of the loss's range. Losses are added up in float32.
ROUNDING = 1e-6
_BOUND_TITLES = {
    "square_root": "Square-root",
    "binary_kl": "Binary KL",
    "fast_rate": "Fast-rate",
    "variance": "Variance",
    "sgld_square_root": "SGLD square-root",
    "sgld_kl": "SGLD KL",
    "sgld_square_root_estimate": "Estimated SGLD square-root",
    "sgld_kl_estimate": "Estimated SGLD KL",
}


def bound_title(name: str) -> str:
    """The title of a bound. One that has none keeps its name."""
    return _BOUND_TITLES.get(name, name)


def tracked_information(report: Report) -> Mapping[str, float] | None:
    """The "mean" and "standard_error" of SGLD's valid form of I(W; Z) in nats, if the learner tracked it."""
    return (report.sgld or {}).get("valid")


def is_sgld(name: str) -> bool:
    """Whether a bound comes from the information in SGLD's weights, and not from counting losses."""
    return name.startswith("sgld_")


def quoted(bound: Bound) -> float:
    """The figure to quote, which the interval is around: the limit, or the plug-in where there is none."""
    return bound.gap if bound.limit is None else bound.limit


def is_quoted_vacuous(report: Report, bound: Bound) -> bool:
    """Whether the quoted figure allows the largest loss, and so says nothing."""
    if bound.limit is None:
        return bound.vacuous
    return report.train_risk + bound.limit >= report.loss_range[1]


def standing_bound(report: Report, name: str) -> Bound | None:
    """A report's bound of this name, unless it has none or that one was withheld."""
    bound = report.bounds.get(name)
    return None if bound is None or bound.withheld else bound


def has_limits(reports: Iterable[Report], name: str) -> bool:
    """Whether a bound is shown by its limits, and not by its plug-in values."""
    return any(name in report.bounds and report.bounds[name].limit is not None for report in reports)


def bound_names(reports: Iterable[Report]) -> list[str]:
    """The bounds that any of the reports has, in order."""
    return list(dict.fromkeys(name for report in reports for name in report.bounds))


def chosen_bounds(reports: Sequence[Report], bounds: str | Sequence[str] | None) -> list[str]:
    """The bounds that a user named, or "all". None means the fast-rate bound, SGLD's and the user's own."""
    available = bound_names(reports)
    if bounds is None:
        return [name for name in available if name == LEADING_BOUND or name not in BUILT_IN]
    names = [bounds] if isinstance(bounds, str) else list(dict.fromkeys(bounds))
    if names == ["all"]:
        return available
    for name in names:
        check_choice("bound", name, available)
    return names


def refuted_bounds(report: Report, names: Iterable[str]) -> list[str]:
    """Those of the named bounds that lie below the whole confidence interval of the measured gap."""
    if report.gap_interval is None:
        return []
    low, high = report.loss_range
    least_gap = min(report.gap_interval[0], report.gap) - ROUNDING * (high - low)
    return [name for name in names if report.bounds[name].gap < least_gap]


def readings(report: Report, names: Iterable[str]) -> str:
    """For a note, these bounds with the values that they are about to lose."""
    return ", ".join(f"{name} (it read {report.bounds[name].gap:.3g})" for name in names)


def _without(by_masks: ByMasks, names: Iterable[str]) -> ByMasks | None:
    kept = {name: values for name, values in by_masks.bounds.items() if name not in names}
    return dataclasses.replace(by_masks, bounds=kept) if kept else None


def withhold_refuted(report: Report, names: Iterable[str], assumption: str) -> Report:
    """The report without the figures of any named bound that the measured gap refutes.

    Such a bound keeps its name and is marked `withheld`. Its value becomes the one that always holds, which
    allows the largest loss, so a program that reads it never gets a false bound.

    Args:
        report: a report that has the named bounds.
        names: bounds that rest on one assumption.
        assumption: whole sentences for the note, which say what must have failed and what to do.
    """
    refuted = refuted_bounds(report, names)
    if not refuted:
        return report
    largest_loss = report.loss_range[1]
    trivial = Bound(gap=largest_loss - report.train_risk, risk=largest_loss, vacuous=True, withheld=True)
    bounds = {**report.bounds, **dict.fromkeys(refuted, trivial)}
    finding = f"Withheld, because clearly below the measured gap of {report.gap:.3g}"
    note = Note(f"{finding}: {readings(report, refuted)}. {assumption}", "withheld")
    by_masks = report.by_masks and _without(report.by_masks, refuted)
    return dataclasses.replace(report, bounds=bounds, by_masks=by_masks, notes=(*report.notes, note))
