"""Is a sample's memorisation more than chance? The formulas of the tests, and of two kinds of q-value.

Under the null hypothesis a sample's loss does not depend on whether it was trained on. Every test is
one-sided, and valid at any number of runs. Each has a step for one supersample, whose sums add up over the
supersamples that hold the sample, and a step from those sums to a p-value. A loss is NaN in a run where the
sample has none.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import bdtrc, gammaln, ndtr

from genbound_jax.core.numerics import ratio
from genbound_jax.core.tables import Joint

PValues = Float[np.ndarray, " samples"]
# The best constant of Bentkus and Dzindzalieta (2015) is 3.178.
_TAIL_FACTOR = 3.18
# Two numbers this close, for their size, differ only by float32 rounding.
_ROUNDING = 1e-6


def differences(
    first: Float[np.ndarray, "*shape"], second: Float[np.ndarray, "*#shape"]
) -> Float[np.ndarray, "*shape"]:
    """The first losses less the second, and 0 where one is missing or they differ only by rounding."""
    difference = first - second
    return np.where(abs(difference) > _ROUNDING * (abs(first) + abs(second)), difference, 0)


class PairedSums(NamedTuple):
    """Sums over pairs of runs of d, the held-out loss less the training loss, of its square, and of 1."""

    differences: Float[np.ndarray, "*samples"]
    squares: Float[np.ndarray, "*samples"]
    pairs: Float[np.ndarray, "*samples"]


def paired_sums(
    trained: Float[np.ndarray, "*samples pairs"], held_out: Float[np.ndarray, "*samples pairs"]
) -> PairedSums:
    """The sums of one supersample. Under the null a pair's runs can be exchanged, so d is symmetric."""
    d = differences(held_out, trained).astype(float)
    return PairedSums(d.sum(-1), (d**2).sum(-1), (~np.isnan(trained + held_out)).sum(-1))


def sign_test(sums: PairedSums) -> PValues:
    """The exact test where every d is -1, 0 or 1: P(Binomial(pairs with d != 0, 1/2) >= pairs with d = 1)."""
    unequal = np.rint(sums.squares).astype(int)
    positive = np.rint((sums.squares + sums.differences) / 2)
    return np.where(positive > 0, bdtrc(positive - 1, unequal, 0.5), 1.0)


def symmetry_test(sums: PairedSums) -> PValues:
    """The test for any d: p <= 3.18 P(Normal > z), with z = sum d / sqrt(sum d^2)."""
    z = ratio(sums.differences, np.sqrt(sums.squares))
    return np.minimum(_TAIL_FACTOR * ndtr(-z), 1)


class SplitCounts(NamedTuple):
    """A sample's runs, counted by their role and by whether its loss is above or below a threshold."""

    trained_low: Int[np.ndarray, "*samples"]
    trained_high: Int[np.ndarray, "*samples"]
    held_out_low: Int[np.ndarray, "*samples"]
    held_out_high: Int[np.ndarray, "*samples"]


def split_counts(
    losses: Float[np.ndarray, "*samples k2"],
    held_out: Bool[np.ndarray, "*samples k2"],
    share: Float[np.ndarray, "*samples"] | None = None,
) -> SplitCounts:
    """Splits each sample's losses in two, so that the share of high ones is as near to `share` as ties allow.

    By default that is its share of held-out runs. The threshold does not depend on which runs those are, and
    only the order of the losses matters. A sample whose losses are all equal has no split, and counts of 0.
    """
    has_loss = ~np.isnan(losses)
    runs = has_loss.sum(-1)
    wanted = (held_out & has_loss).sum(-1) if share is None else share * runs
    ordered = np.sort(losses, -1)  # NaN comes last.
    can_split = ordered[..., 1:] > ordered[..., :-1]
    low_runs = np.arange(1, losses.shape[-1], dtype=np.float32)
    misses = np.where(can_split, abs(low_runs - (runs - wanted).astype(np.float32)[..., None]), np.inf)
    threshold = np.take_along_axis(ordered[..., 1:], misses.argmin(-1, keepdims=True), -1)
    threshold[~can_split.any(-1)] = np.nan
    low, high = losses < threshold, losses >= threshold
    cells = (low & ~held_out, high & ~held_out, low & held_out, high & held_out)
    return SplitCounts._make(cell.sum(-1) for cell in cells)


def fisher_test(counts: SplitCounts) -> PValues:
    """The exact test without pairs: P(at least so many held-out runs have a high loss, given the margins).

    For 0/1 losses this is Fisher's test, and for others Mood's median test, at the quantile of the split.
    A table has the probability (product of its margins' factorials) / (runs! x product of its cells'
    factorials). The tail is added up here because `scipy.stats` takes most of a second to import.
    """
    cells = np.array(counts, int)
    runs = cells.sum(0)
    log_factorials = gammaln(np.arange(runs.max(initial=0) + 1) + 1)
    table = cells.reshape(2, 2, -1)
    margins = np.concatenate([table.sum(0), table.sum(1)])
    log_scale = log_factorials[margins].sum(0) - log_factorials[runs]

    # The next more extreme table has one more high loss held out, and one fewer trained on.
    step = np.array(SplitCounts(trained_low=1, trained_high=-1, held_out_low=-1, held_out_high=1))[:, None]  # type: ignore[arg-type]
    p_values = np.zeros(len(runs))
    samples = np.arange(len(runs))
    while len(samples):
        p_values[samples] += np.exp(log_scale[samples] - log_factorials[cells].sum(0))
        cells = cells + step
        is_possible = (cells >= 0).all(0)
        samples, cells = samples[is_possible], cells[:, is_possible]
    return np.minimum(p_values, 1)


def split_information(counts: SplitCounts) -> Float[np.ndarray, "*samples"]:
    """What the side of the threshold reveals about a role that is a fair coin, in nats.

    That is the Jensen-Shannon divergence between the side's laws in the two roles, from 0 to log 2.
    """
    table = np.reshape(counts, (2, 2, *counts.trained_low.shape))
    runs_by_role = table.sum(1, keepdims=True)
    return Joint(ratio(table, runs_by_role)).information


def benjamini_hochberg(p_values: PValues) -> PValues:
    """The q-values of tests: with N rising p-values, q_i is the least N p_j / j for j >= i."""
    order = p_values.argsort()
    ranks = np.arange(1, len(order) + 1)
    scaled = p_values[order] * len(order) / ranks
    corrected = np.empty_like(scaled)
    corrected[order] = np.minimum.accumulate(scaled[::-1])[::-1]
    return corrected


def rank_among(values: Float[np.ndarray, " samples"], null: Float[np.ndarray, " draws"]) -> PValues:
    """The chance of so large a value, if it is one more draw from a symmetric law.

    Args:
        values: one for each sample.
        null: the absolute values of draws from that law, in rising order.
    """
    just_below = (values * (1 - 10 * _ROUNDING)).astype(null.dtype)
    as_large = len(null) - np.searchsorted(null, just_below)
    return np.where(values > 0, (1 + as_large) / (1 + 2 * len(null)), 1)


def mirror(statistics: Float[np.ndarray, " samples"]) -> PValues:
    """The q-values of a statistic W that is symmetric about 0 under the null (Barber and Candes, 2015).

    The samples with W <= -t stand for the false ones among those with W >= t. So a sample's q-value is the
    least (1 + #{W <= -t}) / #{W >= t} over the thresholds t that flag it.

    >>> mirror(np.array([-2.0, 1, 3, 4, 5, 6])).tolist()
    [1.0, 0.4, 0.25, 0.25, 0.25, 0.25]
    """
    order = statistics.argsort()
    rising = statistics[order]
    flagged = len(rising) - np.searchsorted(rising, rising)
    mirrored = np.searchsorted(rising, -rising, "right")
    false_share = np.where(rising > 0, (1 + mirrored) / flagged, 1)
    q_values = np.empty(len(rising))
    q_values[order] = np.minimum.accumulate(false_share).clip(max=1)
    return q_values
