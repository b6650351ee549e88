"""From the information that a sweep of SGLD runs accumulated to bounds on their gap."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import stdtrit

from genbound_jax.core import formulas
from genbound_jax.langevin.information import SGLDInformation
from genbound_jax.report import Bound, Note, Report
from genbound_jax.report.refuted import refuted_bounds, withhold_refuted
from genbound_jax.support.arrays import check_count

_NATS_A_FLOAT = 32 * float(np.log(2))
# The KL form nears the largest loss without reaching it. From this share of the range on, it says nothing.
_VACUOUS_RISK = 0.999
_ASSUMPTION = (
    "SGLD's bounds assume that the training half reaches the model through the tracked, noisy steps alone. "
    "Unless this gap is a rare chance, it reached it in another way too. Look for starting weights that were "
    "fitted to it, updates outside the optimizer or after sgld, a step size or stopping time chosen from it, "
    "held-out samples that are training samples, or fitted numbers that `fitted_numbers` does not count."
)


class _MeanOverRuns(NamedTuple):
    """A mean, its standard error, and that error's degrees of freedom."""

    mean: float
    error: float
    freedom: int


def _mean_over_runs(values: Float[np.ndarray, "k1 k2"]) -> _MeanOverRuns:
    """Runs on one supersample are not independent, so with several the error comes from their means."""
    units = values.mean(1) if len(values) > 1 else values[0]
    error = units.std(ddof=1) / np.sqrt(len(units))
    return _MeanOverRuns(float(units.mean()), float(error), len(units) - 1)


def _known_forms(report: Report, information: SGLDInformation) -> dict[str, _MeanOverRuns]:
    """By name, the forms of the information that every run has."""
    if np.size(information.valid) != report.k1 * report.k2:
        raise ValueError(
            f"The information has shape {np.shape(information.valid)}, but the report has "
            f"{report.k1} x {report.k2} runs. Give that of the same sweep."
        )
    forms = {}
    for name, values in information._asdict().items():
        if name != "is_estimate" and np.isfinite(values).all():
            by_run = np.asarray(values, float).reshape(report.k1, report.k2)
            forms[name] = _mean_over_runs(by_run)
    return forms


def _bounds(report: Report, valid: _MeanOverRuns, fitted: float) -> dict[str, Bound]:
    """The two bounds at I = the valid form + `fitted` nats, and at the ends of I's 95% t interval.

    For a loss in [0, 1] and k = floor(n / m), they are gap <= sqrt(I / 2k), and the largest test risk with
    kl(training risk || test risk) <= I / k.
    """
    margin = stdtrit(valid.freedom, 0.975) * valid.error
    mean_and_ends = valid.mean + fitted + np.array([0, -margin, margin])
    nats = np.maximum(mean_and_ends, 0)
    low, high = report.loss_range
    train_risk = (report.train_risk - low) / (high - low)
    k = report.n // report.m

    def bound(unit_gaps: Float[np.ndarray, " 3"]) -> Bound:
        gap, least, most = ((high - low) * unit_gaps).tolist()
        risk = min(report.train_risk + gap, high)
        vacuous = bool(train_risk + unit_gaps[0] > _VACUOUS_RISK)
        return Bound(gap=gap, risk=risk, interval=(least, most), vacuous=vacuous)

    return {
        "sgld_square_root": bound(formulas.input_output_square_root(nats, k)),
        "sgld_kl": bound(formulas.input_output_kl(train_risk, nats, k)),
    }


def _with_checked_bounds(report: Report, added: dict[str, Bound]) -> tuple[Report, bool]:
    """The report with the added bounds, and whether they were withheld.

    All rest on one figure for the information. If the gap refutes one, that figure is wrong for them all.
    """
    report = dataclasses.replace(report, bounds={**report.bounds, **added})
    refuted = refuted_bounds(report, added)
    if not refuted:
        return report, False
    others = [name for name in added if name not in refuted]
    also = "".join(f"So is {name}, which rests on the same information. " for name in others)
    report = withhold_refuted(report, refuted, also + _ASSUMPTION)
    withheld = dict.fromkeys(others, report.bounds[refuted[0]])
    return dataclasses.replace(report, bounds={**report.bounds, **withheld}), True


def _summary(known: dict[str, _MeanOverRuns], fitted: float, *, is_estimate: bool, is_refuted: bool) -> Note:
    """What the runs tracked, and what it says of the information in their weights."""
    valid = known.get("valid")
    if valid is None:
        text = "No SGLD bound: a run had no held-out gradient samples, lost its noise or diverged."
    else:
        nats = f"{valid.mean:.4g} +/- {valid.error:.2g} nats"
        if fitted:
            nats += f", plus {fitted:.4g} for fitted numbers"
        if is_refuted:
            text = f"SGLD's steps add up to {nats}, but the measured gap shows that the model holds more."
        elif is_estimate:
            text = f"SGLD's valid form is estimated, from only some of the steps, at {nats}."
        else:
            text = f"SGLD's valid form gives I(W; Z) at most {nats}."
    if printed := known.get("printed_full"):
        text += f" Theorem 3.12 as printed reads {printed.mean:.4g}, and is no bound."
    if is_refuted:
        return Note(text, "sgld_refuted")
    return Note(text, "no_sgld" if valid is None else "sgld")


def with_sgld_bounds(report: Report, information: SGLDInformation, *, fitted_numbers: int = 0) -> Report:
    """Adds to a report the bounds that follow from the information in SGLD's weights.

    They are `sgld_square_root` (Theorem 3.2) and `sgld_kl` (Corollary 3.13), at the valid form. They hold
    only if the training data reached the model through SGLD's tracked steps alone. If one lies below the
    whole confidence interval of the measured gap, both are withheld, and a note says what to look for.

    Args:
        report: the estimate of the same runs.
        information: `sgld_information` of every run, with shape (k1, k2).
        fitted_numbers: how many float32 numbers that the loss depends on were fitted to the training half
            outside SGLD, such as feature scales or batch statistics. Each can hold 32 bits, which are added.
            A built-in loss's threshold is counted already.

    Returns:
        A new report, whose `sgld` has the mean and standard error of each form of the information.

    >>> import genbound_jax as gb
    >>> masks = gb.draw_design(0, pool_size=200, n=100, k1=1, k2=2).masks
    >>> report = gb.estimate(masks, gb.stored_losses(np.zeros((1, 2, 100, 2))))
    >>> two_nats = SGLDInformation(*np.full((5, 1, 2), 2.0), is_estimate=False)
    >>> with_sgld_bounds(report, two_nats).bounds["sgld_square_root"].gap
    0.1
    """
    check_count("fitted_numbers", fitted_numbers, 0)
    known = _known_forms(report, information)
    fitted = _NATS_A_FLOAT * (fitted_numbers + report.thresholds)
    is_estimate = bool(np.any(information.is_estimate))
    forms = {name: {"mean": form.mean, "standard_error": form.error} for name, form in known.items()}
    section = {**forms, "fitted_information": fitted, "is_estimate": is_estimate}

    is_refuted = False
    if valid := known.get("valid"):
        suffix = "_estimate" if is_estimate else ""
        added = {name + suffix: bound for name, bound in _bounds(report, valid, fitted).items()}
        report, is_refuted = _with_checked_bounds(report, added)
    summary = _summary(known, fitted, is_estimate=is_estimate, is_refuted=is_refuted)
    return dataclasses.replace(report, sgld=section, notes=(*report.notes, summary))
