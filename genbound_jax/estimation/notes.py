"""What a reader must know before trusting a report, in words."""

from __future__ import annotations

import math

from genbound_jax.arrays import round_up
from genbound_jax.report import Note, Report


def _floor_note(report: Report) -> str | None:
    shares = {
        name: bound.floor / bound.gap
        for name, bound in report.bounds.items()
        if bound.floor and bound.gap > 1e-6 and bound.floor > bound.gap / 2
    }
    if not shares:
        return None
    name = "square_root" if "square_root" in shares else next(iter(shares))
    # The floor falls about as 1 / sqrt(k2).
    masks = round_up(int(report.k2 * (4 * min(shares[name], 1)) ** 2), 10)
    verdict = "cannot be told from noise" if shares[name] > 0.9 else "may be mostly noise"
    return (
        f"The floor is most of the bound for {', '.join(shares)}. Shuffled masks give "
        f"{report.bounds[name].floor:.3f} against {report.bounds[name].gap:.3f}, so {name} {verdict}. "
        f"About {masks} masks (k2) would cut the floor to a quarter of this bound."
    )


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


def write_notes(report: Report, *, balanced: bool) -> list[Note]:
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
    add("floor", _floor_note(report))
    if report.grid:
        add(
            "grid",
            f"The losses are not 0/1, so they were split over a grid of {report.grid} levels, and the "
            "variance bound does not apply.",
        )
    if report.gap_interval is None:
        add("one_pair", "One pair of masks gives no interval. Use k2 of at least 4.")
    elif report.k1 == 1:
        add("one_supersample", "With k1 = 1 the intervals speak of this one supersample only.")
    return notes
