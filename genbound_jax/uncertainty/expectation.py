"""The mean bias and the mean noise of a cell under a known law, computed without simulation.

A cell's frequencies A and B (see `noise`) are sums over independent units. The means of x log x and of
1 / x over such a sum follow from its Laplace transform, which is a product over the units, because

    x log x = integral over t > 0 of x (exp(-t) - exp(-t x)) / t,    1 / x = integral over t > 0 of exp(-t x).

For 0/1 losses the result is exact. A loss that is split between levels gives a run any share of a cell.
That share is replaced by one that is 0 or one other value, with the same first and second moments.
"""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Float
from scipy.special import xlogy

from genbound_jax.core.numerics import ratio
from genbound_jax.uncertainty.noise import CellSums

ByCell: TypeAlias = Float[np.ndarray, "cells clusters"]
# Pairs are all of one kind. Single runs are of two: those with s = 0, and those with s = 1.
ByOutcome: TypeAlias = Float[np.ndarray, "kinds 4 cells clusters"]
# The trapezoid rule in log t. At this step and over this range its error is below 1e-7.
_STEP, _LEAST_LOG, _MOST_LOG_OVER_RUNS = 0.5, -20.0, 8.0


class _CellLaw(NamedTuple):
    """What a unit adds to A and to B, in each of four outcomes: no run is in the cell, one is, or both are.

    Attributes:
        chances: the probability of each outcome.
        to_a: what it adds to A.
        to_b: what it adds to B.
        units: the number of units of each kind.
    """

    chances: Float[np.ndarray, "4 cells clusters"]
    to_a: ByOutcome
    to_b: ByOutcome
    units: Float[np.ndarray, "kinds 1 clusters"]


def _cell_law(sums: CellSums, dependence: float, paired: bool) -> _CellLaw:
    """The law with the moments of these sums, less part of their dependence on s."""
    means, squares = ratio(sums.counts, sums.runs), ratio(sums.squares, sums.runs)
    means, squares = weakened(means, dependence), weakened(squares, dependence)
    # A share that is w with probability p, and else 0, has the mean p w and the mean square p w^2.
    shares = ratio(squares, means)
    at_zero, at_one = np.minimum(ratio(means, shares), 1)
    if paired:
        both = ratio(ratio(sums.products[0], sums.runs[0]), shares[0] * shares[1])
        both = np.clip(both, at_zero + at_one - 1, np.minimum(at_zero, at_one))
    else:
        both = at_zero * at_one
    chances = np.maximum([1 - at_zero - at_one + both, at_zero - both, at_one - both, both], 0)

    steps, nothing = ratio(shares, sums.runs), np.zeros_like(both)
    to_a = np.array([nothing, steps[0], nothing, steps[0]])
    to_b = np.array([nothing, nothing, steps[1], steps[1]])
    if paired:
        return _CellLaw(chances, to_a[None], to_b[None], sums.runs[:1])
    return _CellLaw(chances, np.array([to_a, 0 * to_a]), np.array([0 * to_b, to_b]), sums.runs)


def weakened(laws: Float[np.ndarray, "2 *rest"], dependence: float) -> Float[np.ndarray, "2 *rest"]:
    """Laws given s = 0 and s = 1, with their difference multiplied by `dependence` and their mean kept."""
    return laws + (1 - dependence) / 2 * (laws[::-1] - laws)


def _tilted(
    law: _CellLaw, steps: ByOutcome, t: Float[np.ndarray, "nodes 1 1 cells clusters"]
) -> tuple[Float[np.ndarray, "nodes kinds 4 cells clusters"], Float[np.ndarray, "nodes cells clusters"]]:
    """For X, the sum of all units' steps: the chances reweighted by exp(-t step), and E[exp(-t X)]."""
    weights = law.chances * np.exp(-np.minimum(t * steps, 500))
    of_one_unit = weights.sum(2)
    transform = np.exp((law.units * np.log(of_one_unit)).sum(1))
    return weights / of_one_unit[:, :, None], transform


def expected_bias_and_noise(sums: CellSums, dependence: float, *, paired: bool) -> tuple[ByCell, ByCell]:
    """For each cell, the mean of its plug-in term less its true term, and the mean of its `cell_noise`.

    With L(t) = E[exp(-t X)], and m(t) and v(t) the sums over units of a mean and a variance under the
    reweighted chances,

        E[X exp(-t X)] = L(t) m(t)    and    E[estimated Var(A - B) exp(-t X)] = L(t) v(t).

    Args:
        sums: those of each cluster's average table. The cluster's law has their moments and their runs.
        dependence: the share of those sums' dependence on s that the law keeps.
        paired: whether units are antithetic pairs.
    """
    law = _cell_law(CellSums._make(each.astype(float) for each in sums), dependence, paired)
    to_sum, to_difference = law.to_a + law.to_b, law.to_a - law.to_b

    def over_units(chances: Float[np.ndarray, "*outcomes"], values: Float[np.ndarray, "*outcomes"]) -> ByCell:
        return (law.units * (chances * values).sum(-3)).sum(-3)

    # Each cell is integrated on its own scale: the most that A + B can be.
    scale = np.maximum((law.units * to_sum[:, -1]).sum(0), 1e-30)
    logs = np.arange(_LEAST_LOG, np.log1p(law.units.max()) + _MOST_LOG_OVER_RUNS, _STEP)
    t = np.exp(logs).reshape(-1, 1, 1, 1, 1) / scale

    def jensen_gap(steps: ByOutcome) -> ByCell:
        """E[Y log Y] - E[Y] log E[Y], for Y = X / scale, and then in the units of X."""
        chances, transform = _tilted(law, steps, t)
        mean = over_units(law.chances, steps)
        integrand = mean * np.exp(-t[:, 0, 0] * scale) - transform * over_units(chances, steps)
        return _STEP * integrand.sum(0) - xlogy(mean, mean / scale)

    bias = (jensen_gap(law.to_a) + jensen_gap(law.to_b) - jensen_gap(to_sum)) / 2

    chances, transform = _tilted(law, to_sum, t)
    deviations = to_difference - (chances * to_difference).sum(2, keepdims=True)
    noise = _STEP * (t[:, 0, 0] * transform * over_units(chances, deviations**2)).sum(0) / 4
    return bias, noise
