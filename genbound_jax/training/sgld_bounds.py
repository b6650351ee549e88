"""From the information that a sweep of SGLD runs accumulated to bounds on their gap."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy.special import stdtrit

from genbound_jax import bounds
from genbound_jax.arrays import check_count
from genbound_jax.report import Bound, Report
from genbound_jax.training.sgld import SGLDInformation

_NATS_A_FLOAT = 32 * float(np.log(2))
_THRESHOLDED = ("pair", "triplet", "npair", "quadruplet", "clip")


def _mean_and_error(values: Float[np.ndarray, "k1 k2"]) -> tuple[float, float, int]:
    """Runs on one supersample are not independent, so with several the error comes from their means."""
    units = values.mean(1) if len(values) > 1 else values[0]
    return float(units.mean()), float(units.std(ddof=1) / np.sqrt(len(units))), len(units) - 1


def with_sgld_bounds(report: Report, information: SGLDInformation, *, fitted_numbers: int = 0) -> Report:
    """`report` with Theorem 3.2 and Corollary 3.13 at the valid form, and the printed forms as diagnostics.

    Args:
        report: the estimate of the same runs.
        information: `sgld_information` of every run, with shape (k1, k2).
        fitted_numbers: how many float32 numbers that the loss depends on were fitted to the training half
            outside SGLD, such as feature scales or batch statistics. Each can hold 32 bits, which are added.
            A built-in loss's threshold is counted already.
    """
    check_count("fitted_numbers", fitted_numbers, 0)
    if np.size(information.valid) != report.k1 * report.k2:
        raise ValueError(
            f"The information has shape {np.shape(information.valid)}, but the report has "
            f"{report.k1} x {report.k2} runs. Give that of the same sweep."
        )
    forms = {
        name: np.asarray(values, float).reshape(report.k1, report.k2)
        for name, values in information._asdict().items()
        if name != "is_estimate"
    }
    known = {name: _mean_and_error(values) for name, values in forms.items() if np.isfinite(values).all()}
    fitted = _NATS_A_FLOAT * (fitted_numbers + sum(word in _THRESHOLDED for word in report.loss.split()))
    is_estimate = bool(np.any(information.is_estimate))
    section: dict[str, Any] = {
        name: {"mean": mean, "standard_error": error} for name, (mean, error, _) in known.items()
    }
    section |= {"fitted_information": fitted, "is_estimate": is_estimate}
    printed = (
        f" Theorem 3.12 as printed reads {known['printed_full'][0]:.4g}, and is no bound."
        if "printed_full" in known
        else ""
    )
    if "valid" not in known:
        note = "No SGLD bound: a run had no held-out gradient samples, lost its noise or diverged."
        return dataclasses.replace(report, sgld=section, notes=(*report.notes, note + printed))

    mean, error, freedom = known["valid"]
    nats = np.maximum(mean + fitted + stdtrit(freedom, 0.975) * error * np.array([0, -1, 1]), 0)
    low, high = report.loss_range
    train, k = (report.train_risk - low) / (high - low), report.n // report.m
    gaps = {
        "sgld_square_root": bounds.input_output_square_root(nats, k),
        "sgld_kl": bounds.input_output_kl(train, nats, k),
    }
    added = {}
    for name, values in gaps.items():
        gap, *interval = ((high - low) * values).tolist()
        added[name + "_estimate" * is_estimate] = Bound(
            gap=gap,
            risk=min(report.train_risk + gap, high),
            interval=(interval[0], interval[1]),
            # The KL form nears the largest loss without reaching it; within a thousandth it says nothing.
            vacuous=bool(train + values[0] > 0.999),
        )
    kind = "is estimated, from only some of the steps, at" if is_estimate else "gives I(W; Z) at most"
    note = (
        f"SGLD's valid form {kind} {mean:.4g} +/- {error:.2g} nats"
        + f", plus {fitted:.4g} for fitted numbers" * bool(fitted)
    )
    return dataclasses.replace(
        report, bounds={**report.bounds, **added}, sgld=section, notes=(*report.notes, f"{note}.{printed}")
    )
