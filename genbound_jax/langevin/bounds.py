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
from genbound_jax.support.arrays import check_count

_NATS_A_FLOAT = 32 * float(np.log(2))


class _Mean(NamedTuple):
    mean: float
    error: float
    freedom: int


def _mean_over_runs(values: Float[np.ndarray, "k1 k2"]) -> _Mean:
    """Runs on one supersample are not independent, so with several the error comes from their means."""
    units = values.mean(1) if len(values) > 1 else values[0]
    return _Mean(float(units.mean()), float(units.std(ddof=1) / np.sqrt(len(units))), len(units) - 1)


def _known_forms(report: Report, information: SGLDInformation) -> dict[str, _Mean]:
    """By name, the forms of the information that every run has."""
    if np.size(information.valid) != report.k1 * report.k2:
        raise ValueError(
            f"The information has shape {np.shape(information.valid)}, but the report has "
            f"{report.k1} x {report.k2} runs. Give that of the same sweep."
        )
    return {
        name: _mean_over_runs(np.asarray(values, float).reshape(report.k1, report.k2))
        for name, values in information._asdict().items()
        if name != "is_estimate" and np.isfinite(values).all()
    }


def _bounds(report: Report, valid: _Mean, fitted: float) -> dict[str, Bound]:
    margin = stdtrit(valid.freedom, 0.975) * valid.error
    nats = np.maximum(valid.mean + fitted + np.array([0, -margin, margin]), 0)
    low, high = report.loss_range
    train = (report.train_risk - low) / (high - low)
    k = report.n // report.m

    def bound(values: Float[np.ndarray, " 3"]) -> Bound:
        gap, least, most = ((high - low) * values).tolist()
        # The KL form nears the largest loss without reaching it; within a thousandth it says nothing.
        vacuous = bool(train + values[0] > 0.999)
        return Bound(
            gap=gap, risk=min(report.train_risk + gap, high), interval=(least, most), vacuous=vacuous
        )

    return {
        "sgld_square_root": bound(formulas.input_output_square_root(nats, k)),
        "sgld_kl": bound(formulas.input_output_kl(train, nats, k)),
    }


def with_sgld_bounds(report: Report, information: SGLDInformation, *, fitted_numbers: int = 0) -> Report:
    """`report` with Theorem 3.2 and Corollary 3.13 at the valid form, and the printed forms as diagnostics.

    Args:
        report: the estimate of the same runs.
        information: `sgld_information` of every run, with shape (k1, k2).
        fitted_numbers: how many float32 numbers that the loss depends on were fitted to the training half
            outside SGLD, such as feature scales or batch statistics. Each can hold 32 bits, which are added.
            A built-in loss's threshold is counted already.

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

    bounds = dict(report.bounds)
    if valid := known.get("valid"):
        suffix = "_estimate" if is_estimate else ""
        bounds |= {name + suffix: bound for name, bound in _bounds(report, valid, fitted).items()}
        claim = "is estimated, from only some of the steps, at" if is_estimate else "gives I(W; Z) at most"
        added = f", plus {fitted:.4g} for fitted numbers" if fitted else ""
        kind, text = "sgld", f"SGLD's valid form {claim} {valid.mean:.4g} +/- {valid.error:.2g} nats{added}."
    else:
        kind, text = (
            "no_sgld",
            "No SGLD bound: a run had no held-out gradient samples, lost its noise or diverged.",
        )
    if printed := known.get("printed_full"):
        text += f" Theorem 3.12 as printed reads {printed.mean:.4g}, and is no bound."
    return dataclasses.replace(report, bounds=bounds, sgld=section, notes=(*report.notes, Note(text, kind)))
