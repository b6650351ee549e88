"""Paired differences between two reports of one design."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from scipy.special import stdtr

from genbound_jax.core.catalog import CORE
from genbound_jax.report import Pairing, Report
from genbound_jax.report.tabular import TextTable, interval_cell, number_cell
from genbound_jax.uncertainty.constants import CONSTANTS
from genbound_jax.uncertainty.overlap import hidden_variance, scope
from genbound_jax.uncertainty.variances import Variances, jackknife_variance, margin

# Differences below this share of the loss's range are rounding.
_ROUNDING = 1e-6
_LABELS = {"gap": "measured gap", "test_risk": "test risk"}


class Difference(NamedTuple):
    """One figure of a report less that of another, with a 95% interval and a two-sided p-value."""

    difference: float
    interval: tuple[float, float]
    p_value: float


class Comparison(Mapping[str, Difference]):
    """The differences by name: "gap", each core bound that has a limit in both reports, and "test_risk"."""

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
            label = _LABELS.get(name, f"{name} limit")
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


class _PairedFigure(NamedTuple):
    """A figure of one report, with its jackknife changes and the two standard errors that those miss."""

    value: float
    changes: tuple[float, ...]
    sampling_error: float
    fit_error: float


def _figures(report: Report, pairing: Pairing) -> dict[str, _PairedFigure]:
    changes, errors = pairing.changes, pairing.errors
    figures = {"gap": _PairedFigure(report.gap, changes["gap"], errors["gap"], 0.0)}
    for name in CORE:
        bound = report.bounds.get(name)
        if bound and bound.limit is not None and name in changes:
            # A report keeps the two errors as one, and the sampling error beside it.
            sampling_error = min(bound.sampling_error or 0.0, errors[name])
            fit_error = np.sqrt(errors[name] ** 2 - sampling_error**2)
            figures[name] = _PairedFigure(bound.limit, changes[name], sampling_error, fit_error)
    if "test_risk" in changes:
        figures["test_risk"] = _PairedFigure(report.test_risk, changes["test_risk"], errors["test_risk"], 0.0)
    return figures


def _difference(a: _PairedFigure, b: _PairedFigure, hidden: float, rounding: float) -> Difference:
    """A paired t-test. Overlap hides a variance that is `hidden` times that of the paired jackknife."""
    design = jackknife_variance(np.subtract(a.changes, b.changes)) + rounding**2
    fit_covariance = CONSTANTS.fit_correlation * a.fit_error * b.fit_error
    variances = Variances(
        design=design,
        overlap=hidden * design,
        tuples=a.sampling_error**2 + b.sampling_error**2,
        fit=a.fit_error**2 + b.fit_error**2 - 2 * fit_covariance,
    )
    difference, groups = a.value - b.value, len(a.changes)
    half = margin(variances, groups)
    p_value = 2 * stdtr(groups - 1, -abs(difference) / np.sqrt(sum(variances)))
    return Difference(difference, (difference - half, difference + half), float(p_value))


def compare(a: Report, b: Report) -> Comparison:
    """Tests whether two learners differ, from their reports on one design.

    The test is a paired t-test over supersamples, or over masks if k1 = 1. What both learners owe to the
    design cancels, so a difference can be clear where the reports' own intervals overlap. The p-values are
    not corrected for the number of comparisons.

    Args:
        a: a report, fresh or loaded.
        b: another report, of the same design, data, loss and loss range.

    Returns:
        A mapping from "gap", from each core bound that has a limit, and from "test_risk", to that figure of
        `a` less that of `b`. Each has a `difference`, its 95% `interval` and a two-sided `p_value`.
        "test_risk" is absent if a stored report is too old to have its replicates.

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
    rounding = _ROUNDING * float(np.ptp(a.loss_range))

    hidden = hidden_variance(overlap, a.k1)
    first, second = _figures(a, ours), _figures(b, theirs)
    shared = [name for name in first if name in second]
    differences = {name: _difference(first[name], second[name], hidden, rounding) for name in shared}
    title = f"{a.learner or 'a'} less {b.learner or 'b'}: n = {a.n}, {a.k1} x {a.k2} runs"
    note = scope(overlap, a.k1)
    return Comparison(differences, title, (note,) if note else ())
