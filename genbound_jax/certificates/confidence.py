"""Upper confidence bounds on a risk, from losses in [0, 1] on tuples that share samples.

Each bound takes the tuples' losses as a histogram, the number N of independent samples that those tuples
are worth, and delta. Its result is below the true risk with probability at most delta. Below, u is the mean
loss and r a candidate for the risk. Last comes the usual large-sample interval, which guarantees nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import special, stats

_BISECTIONS = 48
_LARGEST_BET = 0.9


class Histogram(NamedTuple):
    """How many tuples have each of some losses, which are evenly spaced from 0 to 1."""

    counts: Float[np.ndarray, " levels"]

    @property
    def levels(self) -> Float[np.ndarray, " levels"]:
        """The loss that each count stands for."""
        return np.linspace(0, 1, len(self.counts))

    def mean_of(self, values: Float[np.ndarray, "*batch levels"]) -> Float[np.ndarray, "*batch"]:
        """The mean over tuples of a function of the loss, given at each level."""
        return values @ self.counts / self.counts.sum()

    @property
    def mean(self) -> float:
        """The mean loss."""
        return min(float(self.mean_of(self.levels)), 1.0)

    def mirrored(self) -> Histogram:
        """The histogram of 1 - loss."""
        return Histogram(self.counts[::-1])


# From the losses, N and delta to an upper bound on the risk.
UpperBound = Callable[[Histogram, float, float], float]


def _largest_risk(is_plausible: Callable[[float], bool], mean: float) -> float:
    """The largest plausible risk in [mean, 1]. Bisection returns the upper end, so rounding is safe."""
    low, high = mean, 1.0
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        if not low < middle < high:
            break
        if is_plausible(middle):
            low = middle
        else:
            high = middle
    return high


def clopper_pearson(losses: Histogram, samples: float, delta: float) -> float:
    """For N independent 0/1 losses: the r at which P(Binomial(N, r) <= N u) = delta.

    >>> round(clopper_pearson(Histogram(np.array([100, 0])), 100, 0.05), 6)
    0.029513
    """
    errors = round(losses.mean * samples)
    if errors == samples:
        return 1.0
    return float(special.betainccinv(errors + 1, samples - errors, delta))


def binomial_shortfall(losses: Histogram, samples: float, delta: float) -> float:
    """For an average over rounds of N disjoint tuples: the largest r with C(r) <= N u.

    C(r) is the mean of the lowest delta fraction of Binomial(N, r). With F_N its distribution function, and k
    the least integer with F_N(k) >= delta,

        C(r) = k - [k F_N(k - 1) - N r F_{N-1}(k - 2)] / delta.

    N u is an average of sums of N independent losses. It is therefore below the binomial in convex order
    (Hoeffding, 1963), and its own delta-quantile is at least C(risk).

    >>> round(binomial_shortfall(Histogram(np.array([95, 5])), 500, 0.05), 6)
    0.072931
    """

    def is_plausible(risk: float) -> bool:
        quantile = stats.binom.ppf(delta, samples, risk)
        chance_below = stats.binom.cdf(quantile - 1, samples, risk)
        errors_below = samples * risk * stats.binom.cdf(quantile - 2, samples - 1, risk)
        lowest_mean = quantile - (quantile * chance_below - errors_below) / delta
        return bool(lowest_mean <= samples * losses.mean)

    return _largest_risk(is_plausible, losses.mean)


def chernoff(losses: Histogram, samples: float, delta: float) -> float:
    """For any list of tuples: the largest r with kl(u, r) <= log(1 / delta) / N.

    kl is the relative entropy of two coins. For T tuples, at most D of which hold any one sample, N = T / D.
    Finner's inequality bounds the moment generating function of u by that of a mean of N independent losses,
    and Chernoff's method does the rest.

    >>> round(chernoff(Histogram(np.array([9, 1])), 213_800 / 6_890, 0.05), 6)
    0.278512
    """
    mean = losses.mean

    def is_plausible(risk: float) -> bool:
        divergence = special.rel_entr(mean, risk) + special.rel_entr(1 - mean, 1 - risk)
        return bool(divergence <= math.log(1 / delta) / samples)

    return _largest_risk(is_plausible, mean)


def betting(losses: Histogram, samples: float, delta: float) -> float:
    """For any losses in [0, 1], with either kind of N: the largest r with e(r) < 1 / delta.

    A gambler stakes the share c_j = 0.9 / 2^j of their wealth on each loss being below r, for j = 0 to J - 1
    and J = max(1, ceil(log2(N) / 2)). Their mean wealth is

        e(r) = mean_j exp(N mean_t log(1 - c_j + c_j (1 - loss_t) / (1 - r))).

    At the true risk, E e <= 1 by Finner's inequality (after Waudby-Smith and Ramdas, 2024). The logarithm is
    concave, so splitting a loss between two levels of the histogram only lowers e. The bound is tight where
    losses vary little, as do the differences between two models.
    """
    bets = max(1, math.ceil(math.log2(samples) / 2))
    stakes = _LARGEST_BET / 2.0 ** np.arange(bets)[:, None]

    def is_plausible(risk: float) -> bool:
        payoffs = (1 - losses.levels) / (1 - risk)
        growth = losses.mean_of(np.log(1 - stakes + stakes * payoffs))
        log_wealth = special.logsumexp(samples * growth) - math.log(bets)
        return bool(log_wealth < math.log(1 / delta))

    return _largest_risk(is_plausible, losses.mean)


def two_sided(
    upper_bound: UpperBound, losses: Histogram, samples: float, delta: float
) -> tuple[float, float]:
    """An interval that misses the risk on each side with probability at most delta / 2."""
    lower = 1 - upper_bound(losses.mirrored(), samples, delta / 2)
    upper = upper_bound(losses, samples, delta / 2)
    return lower, upper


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


def influence_of(
    losses: Histogram,
    totals: Float[np.ndarray, " units"],
    counts: Int[np.ndarray, " units"],
    *,
    in_rounds: bool,
) -> Influence | None:
    """The terms of the variance of a U-statistic. There are none if one unit is in every tuple.

    Of T tuples, let T_g hold the sample or group g, and let those have the total loss S_g. Then

        variance = sum_g (S_g - u T_g)^2 / (T (T - T_g)).

    This is Hoeffding's projection on single samples, for any m. For m = 1 it is the usual s^2 / n, and for
    the AUC it is the variance of DeLong et al. (1988).
    """
    tuples = round(losses.counts.sum())
    if counts.max() == tuples:
        return None
    of_units = (totals - losses.mean * counts) / np.sqrt(tuples * (tuples - counts.astype(float)))
    sampling = float(losses.mean_of((losses.levels - losses.mean) ** 2)) / tuples if in_rounds else 0.0
    units_in_a_tuple = counts.sum() / tuples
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
