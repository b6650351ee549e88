"""The usual large-sample interval for a mean over tuples, from the variance of a U-statistic.

Let u be the mean loss over T tuples, of which T_g hold the sample or group g and have the total loss S_g:

    variance = sum_g (S_g - u T_g)^2 / (T (T - T_g)).

This is Hoeffding's projection on single samples, for any m. For m = 1 it is the usual s^2 / n, and for the
AUC it is the variance of DeLong et al. (1988). The interval is approximate, and so no certificate.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import stats

from genbound_jax.certificates.tally import Tally


class Influence(NamedTuple):
    """What each sample or group adds to the error of a mean loss.

    Attributes:
        of_units: their squares add up to the variance.
        sampling: the variance that comes from counting only some of the tuples.
        surplus: how much more than once those squares count it, since a tuple holds several units.
    """

    of_units: Float[np.ndarray, " units"]
    sampling: float
    surplus: float


def influence_of(tally: Tally, *, in_rounds: bool) -> Influence | None:
    """The influences in a tally by unit. There are none if one unit is in every tuple."""
    assert tally.by_unit is not None, "Only listed tuples are added up by unit."
    totals, counts = tally.by_unit
    if counts.max() == tally.tuples:
        return None
    losses = tally.losses
    of_units = (totals - losses.mean * counts) / np.sqrt(tally.tuples * (tally.tuples - counts.astype(float)))
    if not in_rounds:
        return Influence(of_units, 0.0, 0.0)
    sampling = float(losses.mean_of((losses.levels - losses.mean) ** 2)) / tally.tuples
    units_in_a_tuple = counts.sum() / tally.tuples
    return Influence(of_units, sampling, (units_in_a_tuple - 1) * sampling)


def approximate_margin(
    weights: Float[np.ndarray, " parts"],
    parts: Sequence[Influence | None],
    confidence: float,
    groups: int | None,
) -> float | None:
    """Half the width of the interval for a mixture, or None if the samples show no variance to go by."""
    known = [part for part in parts if part is not None]
    if len(known) < len(parts):
        return None
    of_units = weights @ np.array([part.of_units for part in known])
    sampling = weights**2 @ [part.sampling for part in known]
    surplus = weights**2 @ [part.surplus for part in known]
    variance = max(np.sum(of_units**2) - surplus, sampling)
    if variance < 1e-24:
        return None
    level = (1 + confidence) / 2
    quantile = stats.norm.ppf(level) if groups is None else stats.t.ppf(level, groups - 1)
    return float(quantile * np.sqrt(variance))
