"""From the information that a sweep of SGLD runs accumulated to bounds on their gap."""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple, TypeVar, cast

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from scipy.special import stdtrit

from genbound_jax.core import formulas
from genbound_jax.core.numerics import Values
from genbound_jax.langevin.information import SGLDInformation
from genbound_jax.plugin.point import BoundValue, Extent, PlugInEstimate
from genbound_jax.report import Bound, Note, Report
from genbound_jax.report.quoting import refuted_bounds, withhold_refuted
from genbound_jax.support.arrays import check_count

_Result = TypeVar("_Result", bound=Report | list[Report] | PlugInEstimate)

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


def _fitted_information(extent: Report | Extent, fitted_numbers: int) -> Values:
    """The most that the numbers which were fitted outside SGLD can hold."""
    return _NATS_A_FLOAT * (fitted_numbers + extent.thresholds)


def _gaps(extent: Report | Extent, train_risk: Values, nats: Values) -> dict[str, Values]:
    """The two bounds on the gap at I = `nats`, in the units of the loss.

    For a loss in [0, 1] and k = floor(n / m), they are gap <= sqrt(I / 2k), and the largest test risk with
    kl(training risk || test risk) <= I / k.
    """
    low, high = extent.loss_range
    span = high - low
    per_tuple = nats / (extent.n // extent.m)
    return {
        "sgld_square_root": span * formulas.input_output_square_root(per_tuple),
        "sgld_kl": span * formulas.input_output_kl((train_risk - low) / span, per_tuple),
    }


def _bounds(report: Report, valid: _MeanOverRuns, fitted: float) -> dict[str, Bound]:
    """The two bounds at I = the valid form + `fitted` nats, and at the ends of I's 95% t interval."""
    margin = stdtrit(valid.freedom, 0.975) * valid.error
    mean_and_ends = valid.mean + fitted + np.array([0, -margin, margin])
    low, high = report.loss_range
    bounds = {}
    for name, gaps in _gaps(report, report.train_risk, np.maximum(mean_and_ends, 0)).items():
        gap, least, most = gaps.tolist()
        risk = min(report.train_risk + gap, high)
        vacuous = risk - low > _VACUOUS_RISK * (high - low)
        bounds[name] = Bound(gap=gap, risk=risk, interval=(least, most), vacuous=bool(vacuous))
    return bounds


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


def _of_report(report: Report, information: SGLDInformation, fitted_numbers: int) -> Report:
    known = _known_forms(report, information)
    fitted = _fitted_information(report, fitted_numbers)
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


def _of_grid(reports: list[Report], information: SGLDInformation, fitted_numbers: int) -> list[Report]:
    """The reports are in the order of the information's leading axes, as `estimate_grid` gives them."""
    shape = np.shape(information.valid)
    if math.prod(shape[:-2]) != len(reports):
        raise ValueError(
            f"The information has shape {shape}, but there are {len(reports)} reports. It needs the axes of "
            "their grid, and then those of the k1 x k2 runs."
        )
    forms = [np.broadcast_to(form, shape).reshape(len(reports), *shape[-2:]) for form in information]
    by_point = map(SGLDInformation._make, zip(*forms, strict=True))
    return type(reports)(_of_report(*pair, fitted_numbers) for pair in zip(reports, by_point, strict=True))


def _of_pure_result(
    result: PlugInEstimate, information: SGLDInformation, fitted_numbers: int
) -> PlugInEstimate:
    """The result may have the leading axes of a `vmap`, which the information then has too."""
    assert result.extent, "The pure estimate gives its extent."
    grid, shape = jnp.shape(result.gap), jnp.shape(information.valid)
    run_axes = tuple(range(len(grid), len(shape)))
    if shape[: len(grid)] != grid or len(run_axes) not in (1, 2):
        raise ValueError(
            f"The information has shape {shape}, but needs the result's axes {grid}, and then those of the "
            "k1 x k2 runs. Give that of the same sweep."
        )
    valid = jnp.where(information.is_estimate, jnp.nan, information.valid).mean(run_axes)
    nats = valid + _fitted_information(result.extent, fitted_numbers)
    _, largest_loss = result.extent.loss_range
    added = {}
    for name, gap in _gaps(result.extent, result.train_risk, nats).items():
        gap = jnp.where(jnp.isfinite(nats), gap, jnp.nan)
        added[name] = BoundValue(gap, jnp.minimum(result.train_risk + gap, largest_loss))
    return result._replace(information=result.information | {"sgld": valid}, bounds=result.bounds | added)


def with_sgld_bounds(report: _Result, information: SGLDInformation, *, fitted_numbers: int = 0) -> _Result:
    """Adds the bounds that follow from the information in SGLD's weights.

    They are `sgld_square_root` (Theorem 3.2) and `sgld_kl` (Corollary 3.13), at the valid form. They hold
    only if the training data reached the model through SGLD's tracked steps alone. If one lies below a
    report's whole confidence interval of the gap, both are withheld, and a note says what to look for.

    Their intervals come from the spread of the information over runs. So unlike the others, they leave out
    the luck of the data set itself.

    Args:
        report: what `estimate`, `estimate_grid` or `functional.estimate` gave for the same runs. With the
            last, this is a pure function. The bounds are then NaN unless every run tracked every step.
        information: `sgld_information` of every run, with shape (k1, k2), after the axes of any grid.
        fitted_numbers: how many float32 numbers that the loss depends on were fitted to the training half
            outside SGLD, such as feature scales or batch statistics. Each can hold 32 bits, which are added.
            A built-in loss's threshold is counted already.

    Returns:
        A new value of the same type. A report's `sgld` has the mean and standard error of each form of the
        information, and a pure result has the mean of the valid form as `information["sgld"]`.

    >>> import genbound_jax as gb
    >>> masks = gb.draw_design(0, pool_size=200, n=100, k1=1, k2=2).masks
    >>> report = gb.estimate(masks, gb.stored_losses(np.zeros((1, 2, 100, 2))))
    >>> two_nats = SGLDInformation(*np.full((5, 1, 2), 2.0), is_estimate=False)
    >>> with_sgld_bounds(report, two_nats).bounds["sgld_square_root"].gap
    0.1
    """
    check_count("fitted_numbers", fitted_numbers, 0)
    if not isinstance(information, SGLDInformation):
        raise ValueError(
            f"`information` must come from gb.sgld_information, but is a {type(information).__name__}. Give "
            "the sweep `summarize=gb.sgld_information`."
        )
    if isinstance(report, Report):
        return cast(_Result, _of_report(report, information, fitted_numbers))
    if isinstance(report, list):
        return cast(_Result, _of_grid(report, information, fitted_numbers))
    if isinstance(report, PlugInEstimate):
        return cast(_Result, _of_pure_result(report, information, fitted_numbers))
    raise ValueError(
        f"`report` must come from gb.estimate, gb.estimate_grid or gb.functional.estimate, but is a "
        f"{type(report).__name__}."
    )
