"""What the reader of a report should do before quoting it, in words."""

from __future__ import annotations

import math
import re

from genbound_jax.estimation.advice import Advice
from genbound_jax.report import Note, Report
from genbound_jax.uncertainty.fit import LEAST_TABLES


def _below_note(report: Report, balanced: bool) -> str | None:
    below = [name for name, bound in report.bounds.items() if bound.gap < report.gap - 1e-12]
    if not below:
        return None
    cause = "Check the formula."
    if not balanced:
        cause = (
            "The masks are unbalanced, so the plug-in estimate can fall short. "
            "Use antithetic masks, or `estimator='reference'`."
        )
    return f"Below the measured gap, and so no bound on it: {', '.join(below)}. {cause}"


def _without_pairs(advice: list[Note]) -> list[Note]:
    """The same advice for an unpaired design, which has runs and samples, and no supersamples."""
    notes = []
    for note in advice:
        if note.kind == "few_tuples":
            notes.append(Note(f"No limits: they need at least {LEAST_TABLES} samples. Give more.", note.kind))
        elif note.kind != "one_supersample":
            notes.append(Note(re.sub(r"masks( \(k2\))?", "runs", note), note.kind))
    return notes


def write_notes(report: Report, advice: Advice, *, balanced: bool) -> list[Note]:
    """The notes of a report. `balanced` says that each row trained on each column equally often."""
    notes = []

    def add(kind: str, text: str | None) -> None:
        if text:
            notes.append(Note(text, kind))

    if report.diverged_runs:
        add(
            "diverged",
            f"{report.diverged_runs} of {report.k1 * report.k2} runs diverged: some of their outputs are not "
            "finite. Every tuple with such an output counts as the worst loss.",
        )
    if report.clipped:
        low, high = report.loss_range
        add(
            "clipped",
            f"{100 * report.clipped:.4g}% of the losses were clipped to [{low:g}, {high:g}], and every "
            "figure is for the clipped loss. To measure more of the loss, widen `loss_range`.",
        )
    if undefined := [name for name, bound in report.bounds.items() if math.isnan(bound.gap)]:
        add("undefined", f"NaN for some tuple, and so no bound: {', '.join(undefined)}. Check the formula.")
    add("below", _below_note(report, balanced))
    advised = advice.notes(report)
    return notes + (advised if report.keep_ratio is None else _without_pairs(advised))
