"""Paired differences between two reports of one design."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from genbound_jax.report import Note, Pairing, Report
from genbound_jax.report.shared_notes import shared_notes
from genbound_jax.report.tabular import PrintedAsTable, TextTable, interval_cell, number_cell
from genbound_jax.uncertainty import stored_changes
from genbound_jax.uncertainty.constants import CONSTANTS
from genbound_jax.uncertainty.spread import Error, Sampling, error_of

# Differences below this share of the loss's range are rounding.
_ROUNDING = 1e-6
_LABELS = {"gap": "measured gap", "test_risk": "test risk"}


class Difference(NamedTuple):
    """One figure of a report less that of another, with a 95% interval and a two-sided p-value."""

    difference: float
    interval: tuple[float, float]
    p_value: float


class Comparison(PrintedAsTable, Mapping[str, Difference]):
    """The differences by name: "test_risk", "gap", and each bound with a limit in both reports."""

    def __init__(self, differences: Mapping[str, Difference], title: str, notes: tuple[Note, ...]) -> None:
        self._differences, self._title, self.notes = dict(differences), title, notes

    def __getitem__(self, name: str) -> Difference:
        return self._differences[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._differences)

    def __len__(self) -> int:
        return len(self._differences)

    def table(self) -> str:
        """The comparison as printed, with its serious notes and without the routine ones."""
        return self._figures().with_notes([note for note in self.notes if note.is_serious]).text()

    def _table(self) -> TextTable:
        return self._figures().with_notes(self.notes)

    def _figures(self) -> TextTable:
        rows = [["", "difference", "95% interval", "p"]]
        for name, (difference, interval, p_value) in self.items():
            label = _LABELS.get(name, f"{name} limit")
            chance = "<0.0001" if p_value < 1e-4 else number_cell(p_value)
            rows.append([label, number_cell(difference), interval_cell(interval), chance])
        return TextTable(self._title, rows)


def _pairing(report: Report, which: str) -> Pairing:
    if not isinstance(report, Report):
        raise ValueError(f"compare takes two reports, but `{which}` is a {type(report).__name__}. Give one.")
    if report.pairing is None:
        raise ValueError(
            f"A comparison needs the spread of both reports, but `{which}` has none: it has one pair of "
            "masks or one row, or an earlier release made it. Estimate it again, with k2 of at least 4."
        )
    return report.pairing


def _check_one_design(a: Report, b: Report, ours: Pairing, theirs: Pairing) -> None:
    sizes = [f"n = {report.n} with {report.k1} x {report.k2} runs" for report in (a, b)]
    if sizes[0] != sizes[1]:
        found = f"one has {sizes[0]} and the other {sizes[1]}"
    elif ours.masks != theirs.masks:
        found = "their masks differ"
    elif ours.indices and theirs.indices and ours.indices != theirs.indices:
        found = "their supersamples differ"
    else:
        return
    raise ValueError(f"Only reports of one design can be paired, but {found}. Sweep both on the same design.")


def _loss_in_words(report: Report) -> str:
    valid = "" if report.valid_share is None else " over valid tuples"
    return f"{report.loss!r} at m = {report.m}{valid}"


def _check_one_question(a: Report, b: Report) -> None:
    """Refuses reports whose figures mean different things, so that their difference would mean nothing."""
    if a.data_digest and b.data_digest and a.data_digest != b.data_digest:
        raise ValueError(
            "Only reports of one data set can be compared, but these were measured on different data. "
            "Train both learners on the same data."
        )
    remedy = "Estimate both with the same loss."
    if _loss_in_words(a) != _loss_in_words(b):
        raise ValueError(
            f"Only reports of one loss can be compared, but one has {_loss_in_words(a)} and the other "
            f"{_loss_in_words(b)}. {remedy}"
        )
    if a.measure and b.measure and a.measure != b.measure:
        raise ValueError(
            f"Only reports of one loss can be compared, but one measures {a.measure!r} and the other "
            f"{b.measure!r}. {remedy}"
        )
    if a.loss_range != b.loss_range:
        raise ValueError(
            f"Only reports of one loss range can be compared, but one has {a.loss_range} and the other "
            f"{b.loss_range}. Estimate both with the same `loss_range`."
        )


def _values(report: Report, pairing: Pairing) -> dict[str, float]:
    """The figures that can be compared, by name."""
    limits = {name: bound.limit for name, bound in report.bounds.items()}
    values = {"test_risk": report.test_risk, "gap": report.gap} | limits
    return {name: value for name, value in values.items() if value is not None and name in pairing.errors}


def _fit_error(first: float, second: float, correlation: float) -> float:
    """The standard error of a difference, from those of its two sides."""
    return float(np.sqrt(first**2 + second**2 - 2 * correlation * first * second))


def _error(name: str, a: Report, ours: Pairing, theirs: Pairing, overlap: float | None) -> Error:
    """The error of one figure's difference: the same rule as for one report, on the differences."""
    correlation = CONSTANTS.fit_correlation if name in a.bounds else 0.0
    fit = _fit_error(ours.errors[name], theirs.errors[name], correlation)
    if ours.tables is None or theirs.tables is None:
        changes = stored_changes.changes_of(ours, name) - stored_changes.changes_of(theirs, name)
        rounding = _ROUNDING * float(np.ptp(a.loss_range))
        return stored_changes.jackknife_error(changes, a.k1, overlap, fit + rounding)
    sampling = Sampling(k1=a.k1, rows=a.row_count, n=a.n, overlap=min(ours.overlap, theirs.overlap))
    table = np.subtract(ours.tables[name], theirs.tables[name])
    return error_of(table, sampling, one_sample=max(ours.one_sample, theirs.one_sample), fit=fit)


def compare(a: Report, b: Report) -> Comparison:
    """Tests whether two learners differ, from their reports on one design.

    Like a report's own intervals, the test speaks of new data from the same distribution, and rests on the
    spread over rows. What both learners owe to the same rows cancels, so a difference can be clear where the
    reports' intervals overlap. The p-values are not corrected for the number of comparisons.

    Args:
        a: a report, fresh or loaded.
        b: another report, of the same design, data, loss and loss range.

    Returns:
        A mapping from "test_risk", from "gap" and from each bound that has a limit, to that figure of
        `a` less that of `b`. Each has a `difference`, its 95% `interval` and a two-sided `p_value`.
        "test_risk" is absent if a stored report is too old to have its spread.

    Raises:
        ValueError: if the designs, the data, the losses or their ranges differ.

    >>> import genbound_jax as gb
    >>> design = gb.draw_design(0, pool_size=10_000, n=50, k1=5, k2=20)
    >>> chance = np.random.default_rng(0).random((5, 20, 50))
    >>> a, b = (gb.estimate(design, gb.stored_losses(train=chance < 0, test=chance < p)) for p in (0.3, 0.2))
    >>> difference, interval, p_value = compare(a, b)["gap"]
    >>> round(difference, 1), p_value < 0.001
    (0.1, True)
    """
    ours, theirs = _pairing(a, "a"), _pairing(b, "b")
    _check_one_design(a, b, ours, theirs)
    _check_one_question(a, b)
    overlap = b.overlap if a.overlap is None else a.overlap

    first, second = _values(a, ours), _values(b, theirs)
    differences = {}
    for name in filter(second.__contains__, first):
        difference, error = first[name] - second[name], _error(name, a, ours, theirs, overlap)
        interval = difference - error.margin, difference + error.margin
        differences[name] = Difference(difference, interval, error.p_value(difference))
    title = f"{a.learner or 'a'} less {b.learner or 'b'}: n = {a.n}, {a.k1} x {a.k2} runs"
    notes = [Note(each.named(), each.note.kind) for each in shared_notes([a, b])]
    if ours.tables is None or theirs.tables is None:
        notes.append(stored_changes.note_on_changes(a.k1, overlap))
    return Comparison(differences, title, tuple(notes))
