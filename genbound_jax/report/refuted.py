"""Withholding the bounds that a report's own measurements refute."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from genbound_jax.report.notes import Note
from genbound_jax.report.values import Bound, ByMasks, Report

# As a share of the loss's range. Losses are added up in float32.
ROUNDING = 1e-6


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
