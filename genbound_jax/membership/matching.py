"""For each row, pairs of runs in which its mask bit differs.

If a sample's loss does not depend on its role, the two runs of a pair can be exchanged. The mirror
statistic, the paired tests and the attacks rest on that alone, so they hold for every design.

Runs without pairs may differ in size. A large run holds most samples, and has a lower loss on all, so every
sample would look memorised. Such runs are paired with their neighbours in size.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped
from scipy.special import chdtrc

from genbound_jax.design import complementary_runs
from genbound_jax.losses.masked_runs import MaskedRuns

Bits = Bool[np.ndarray, "k1 rows k2"]
# The chance of finding a difference in size, or an effect of it, where there is none.
FALSE_ALARMS = 1e-3


class Pairs(NamedTuple):
    """Each pair's run with the bit 0 and its run with the bit 1. Pairs that are not `valid` are padding."""

    zero: Int[np.ndarray, "k1 rows pairs"]
    one: Int[np.ndarray, "k1 rows pairs"]
    valid: Bool[np.ndarray, "k1 rows pairs"]


def _antithetic(masks: Bool[np.ndarray, "k1 k2 n"]) -> Int[np.ndarray, "k1 pairs 2"] | None:
    """The antithetic pairs, padded with pairs of a run and itself. None unless most runs have a partner."""
    k1, k2, _ = masks.shape
    found = [complementary_runs(of_supersample) for of_supersample in masks]
    if sum(pairs.size for pairs in found) <= k1 * k2 / 2:
        return None
    padded = np.zeros((k1, k2 // 2, 2), int)
    for supersample, pairs in enumerate(found):
        padded[supersample, : len(pairs)] = pairs
    return padded


def _unequal_shares(masked: MaskedRuns) -> Float[np.ndarray, " k2"] | None:
    """The share of the samples that each run held out, if those differ more than by independent draws."""
    if not masked.unpaired:
        return None
    held_out = masked.masks[0]
    sizes = held_out.sum(1)
    variance_by_chance = held_out.mean(0) @ (1 - held_out.mean(0))
    statistic = (masked.k2 - 1) * sizes.var() / variance_by_chance
    return sizes / masked.n if chdtrc(masked.k2 - 1, statistic) < FALSE_ALARMS else None


def _neighbours_in_size(shares: Float[np.ndarray, " k2"]) -> Int[np.ndarray, "1 pairs 2"]:
    """Pairs of runs that are next to each other in size. The first holds out no more than the second."""
    order = shares.argsort(kind="stable")
    return order[: len(order) // 2 * 2].reshape(1, -1, 2)


def of_runs(
    values: Shaped[np.ndarray, "k1 *rest k2"], runs: Int[np.ndarray, "k1 pairs"]
) -> Shaped[np.ndarray, "k1 *rest pairs"]:
    """The values in some runs of each supersample."""
    return np.stack([each.take(its_runs, -1) for each, its_runs in zip(values, runs, strict=True)])


class Matching:
    """How the runs of a design are paired.

    Attributes:
        masked: the runs.
        shares: the share of the samples that each run held out, where runs differ in size.
        runs: pairs that serve all rows: antithetic ones, or neighbours in size. If it is None, each row's
            runs are paired at random.
    """

    def __init__(self, masked: MaskedRuns, seed: int) -> None:
        self.masked = masked
        self.shares = _unequal_shares(masked)
        self.runs = _antithetic(masked.masks) if self.shares is None else _neighbours_in_size(self.shares)
        self._rng = np.random.default_rng([seed, 5])

    def pairs(self, bits: Bits) -> Pairs:
        """The pairs of some rows."""
        if self.runs is None:
            return self._at_random(bits)
        first, second = self.runs[..., 0], self.runs[..., 1]
        first_bit, second_bit = of_runs(bits, first), of_runs(bits, second)
        valid = first_bit != second_bit
        if self.shares is not None:
            # A sample is more often in the larger run of a pair. Dropping the excess makes the roles even.
            low, high = self.shares[first], self.shares[second]
            draws = self._rng.random(valid.shape)
            valid &= first_bit | (draws * high * (1 - low) < low * (1 - high))
        zero = np.where(first_bit, second[:, None], first[:, None])
        one = np.where(first_bit, first[:, None], second[:, None])
        return Pairs(zero, one, valid)

    def _at_random(self, bits: Bits) -> Pairs:
        """As many pairs as the rarer bit has runs."""
        k2 = bits.shape[-1]
        zeros_then_ones = (2 * bits + self._rng.random(bits.shape, np.float32)).argsort(-1)
        ones = bits.sum(-1, keepdims=True)
        valid = np.arange(k2 // 2) < np.minimum(ones, k2 - ones)
        return Pairs(zeros_then_ones[..., : k2 // 2], zeros_then_ones[..., ::-1][..., : k2 // 2], valid)


def by_role(
    losses: Float[np.ndarray, "k1 rows columns k2"], pairs: Pairs
) -> Float[np.ndarray, "2 k1 rows columns pairs"]:
    """Each sample's loss in the run of each pair that trained on it, and in the other. Padding is NaN."""
    k1, rows, columns, k2 = losses.shape
    starts = k2 * np.arange(k1 * rows * columns).reshape(k1, rows, columns, 1)
    runs = np.stack([pairs.zero, pairs.one], 2)  # Column 0 trains where the bit is 0.
    found = [losses.take(starts + each[:, :, :columns]) for each in (runs, runs[:, :, ::-1])]
    return np.where(pairs.valid[:, :, None], found, np.nan)
