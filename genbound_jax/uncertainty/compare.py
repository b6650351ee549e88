"""Paired differences between two reports of one design."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from scipy.special import stdtr

from genbound_jax.report import Pairing, Report
from genbound_jax.report.tabular import TextTable, interval_cell, number_cell
from genbound_jax.uncertainty.intervals import quantile
from genbound_jax.uncertainty.measured import jackknife_error
from genbound_jax.uncertainty.overlap import scope, widening

# Differences below this share of the loss's range are rounding.
_ROUNDING = 1e-6
# Two fits on one design err alike in part: both lean the same way, and each has noise of its own.
_FIT_CORRELATION = 0.5


class Difference(NamedTuple):
    """One figure of a report less that of another, with a 95% interval and a two-sided p-value."""

    difference: float
    interval: tuple[float, float]
    p_value: float


class Comparison(Mapping[str, Difference]):
    """The differences by name: "gap", and each core bound that has a limit in both reports."""

    def __init__(self, differences: Mapping[str, Difference], title: str, notes: tuple[str, ...]) -> None:
        self._differences, self._title, self.notes = dict(differences), title, notes

    def __getitem__(self, name: str) -> Difference:
        return self._differences[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._differences)

    def __len__(self) -> int:
        return len(self._differences)

    def __repr__(self) -> str:
        return self._table(notes=True).text()

    def _repr_html_(self) -> str:
        return self._table(notes=True).html()

    def table(self) -> str:
        """The comparison as printed, without its notes."""
        return self._table(notes=False).text()

    def _table(self, *, notes: bool) -> TextTable:
        rows = [["", "difference", "95% interval", "p"]]
        for name, (difference, interval, p_value) in self.items():
            label = "measured gap" if name == "gap" else f"{name} limit"
            chance = "<0.0001" if p_value < 1e-4 else number_cell(p_value)
            rows.append([label, number_cell(difference), interval_cell(interval), chance])
        return TextTable(self._title, rows, [f"Note: {note}" for note in self.notes if notes])


def _pairing(report: Report, which: str) -> Pairing:
    if not isinstance(report, Report):
        raise ValueError(f"compare takes two reports, but `{which}` is a {type(report).__name__}. Give one.")
    if report.pairing is None:
        raise ValueError(
            f"A comparison needs the replicates of both reports, but `{which}` has none: it has one pair of "
            "masks, or an earlier release made it. Estimate it again, with k2 of at least 4."
        )
    return report.pairing


def _check_one_design(a: Report, b: Report, ours: Pairing, theirs: Pairing) -> None:
    sizes = [f"n = {report.n} with {report.k1} x {report.k2} runs" for report in (a, b)]
    if sizes[0] != sizes[1]:
        found = f"one has {sizes[0]} and the other {sizes[1]}"
    elif ours.masks != theirs.masks or len(ours.changes["gap"]) != len(theirs.changes["gap"]):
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


class _Figure(NamedTuple):
    """The gap or a limit, with its jackknife changes and the two standard errors that those miss."""

    value: float
    changes: tuple[float, ...]
    sampling_error: float
    fit_error: float


def _figures(report: Report, pairing: Pairing) -> dict[str, _Figure]:
    found: dict[str, tuple[float, float | None]] = {"gap": (report.gap, pairing.errors["gap"])}
    for name, bound in report.bounds.items():
        if bound.limit is not None and name in pairing.changes:
            found[name] = bound.limit, bound.sampling_error
    figures = {}
    for name, (value, sampling_error) in found.items():
        sampling = min(sampling_error or 0.0, pairing.errors[name])
        fit = np.sqrt(pairing.errors[name] ** 2 - sampling**2)
        figures[name] = _Figure(value, pairing.changes[name], sampling, fit)
    return figures


def _difference(a: _Figure, b: _Figure, factor: float, rounding: float) -> Difference:
    """A paired t-test, whose jackknife error is widened by `factor`."""
    paired = factor * jackknife_error(np.subtract(a.changes, b.changes))
    independent = np.square([paired, a.sampling_error, b.sampling_error, a.fit_error, b.fit_error, rounding])
    error = float(np.sqrt(independent.sum() - 2 * _FIT_CORRELATION * a.fit_error * b.fit_error))
    difference, margin = a.value - b.value, quantile(len(a.changes)) * error
    p_value = 2 * stdtr(len(a.changes) - 1, -abs(difference) / error)
    return Difference(difference, (difference - margin, difference + margin), float(p_value))


def compare(a: Report, b: Report) -> Comparison:
    """`a` less `b`, for the gap and each core bound's limit, paired supersample by supersample.

    With k1 = 1 the pairing is by masks. Either way, what both learners owe to the design cancels, so a
    difference can be clear where the reports' own intervals overlap.

    Args:
        a: a report, fresh or loaded.
        b: another, of the same design, data, loss and loss range. Any other is refused.

    Returns:
        by "gap" or the name of a bound, its `difference`, 95% `interval` and `p_value`.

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
    rounding = _ROUNDING * float(np.ptp(a.loss_range))

    first, second, factor = _figures(a, ours), _figures(b, theirs), widening(overlap, a.k1)
    shared = [name for name in first if name in second]
    differences = {name: _difference(first[name], second[name], factor, rounding) for name in shared}
    title = f"{a.learner or 'a'} less {b.learner or 'b'}: n = {a.n}, {a.k1} x {a.k2} runs"
    note = scope(overlap, a.k1)
    return Comparison(differences, title, (note,) if note else ())
