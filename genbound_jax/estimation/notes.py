"""What the reader of a report should do before quoting it, in words."""

from __future__ import annotations

import math

from genbound_jax.estimation.advice import advise
from genbound_jax.report import Note, Report
from genbound_jax.uncertainty.assessment import Uncertainty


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


def write_notes(report: Report, uncertainty: Uncertainty, *, balanced: bool) -> list[Note]:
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
    return notes + advise(report, uncertainty)
