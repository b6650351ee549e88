"""Runs as independent units (antithetic pairs, or single runs), and how noisy their count tables are."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Bool, Float, Int

Counts: TypeAlias = Float[np.ndarray, "2 levels levels *batch"]
Cells: TypeAlias = Float[np.ndarray, "levels levels k1 tuples"]
Shares: TypeAlias = Float[np.ndarray, "2 2 levels units k1 tuples"]


def mirrored(counts: Counts) -> Counts:
    """The tables after a row's columns are swapped: (s, minus, plus) becomes (1 - s, plus, minus)."""
    return counts[::-1].swapaxes(1, 2)


def balanced(counts: Counts) -> Counts:
    """The laws of tables, with s a fair coin. A value of s that no run had takes the law of the other."""
    seen = np.where(counts.any((1, 2), keepdims=True), counts, counts[::-1])
    return seen / np.maximum(2 * seen.sum((1, 2), keepdims=True), 1e-30)


class Sums(NamedTuple):
    """Sums over units of each run's share of each (minus, plus) cell.

    Attributes:
        counts: the count tables, with shape (2, levels, levels, k1, tuples).
        squares: the same of the squared shares.
        both: the products of the shares of a pair's two runs; 0 for single runs.
    """

    counts: Counts
    squares: Counts
    both: Cells

    def without(self, part: Sums) -> Sums:
        """The sums over the units that are not in `part`."""
        rests = (whole - some for whole, some in zip(self, part, strict=True))
        # Fractional counts leave a rounding error where nothing is left.
        return Sums._make(np.where(rest > 1e-5, rest, 0) for rest in rests)


class Noise(NamedTuple):
    """The mean bias of I_pair to second order, and the part of it from cells that hold one run at most."""

    total: float
    lone: float


class Units(NamedTuple):
    """The losses of some tuples, unit by unit.

    Attributes:
        losses: indexed by s, and then by (minus, plus). A single run has NaN for the other s.
        levels: the number of values that a loss is counted on.
        paired: whether a unit is an antithetic pair.
        has_columns: whether rows have two columns, so that a table is as likely as its mirror image.
    """

    losses: Float[np.ndarray, "2 2 units k1 tuples"]
    levels: int
    paired: bool
    has_columns: bool = True

    def shares(self, levels: int, chosen: Int[np.ndarray, " size"] | slice = slice(None)) -> Shares:
        """Each loss, split linearly between the two levels next to it."""
        steps = np.arange(levels, dtype=np.float32).reshape(-1, 1, 1, 1)
        positions = self.losses[:, :, None, chosen] * np.float32(levels - 1)
        return np.fmax(1 - abs(positions - steps), 0)  # Unlike `maximum`, this turns NaN into 0.

    def sums(self, chosen: Int[np.ndarray, " size"] | slice = slice(None)) -> Sums:
        """The sums over the chosen units."""
        shares = self.shares(self.levels, chosen)
        counts = np.stack([_by_cell(side) for side in shares])
        squares = np.stack([_by_cell(side**2) for side in shares])
        return Sums(counts, squares, _by_cell(shares[0] * shares[1]))

    def noise(self, sums: Sums, *, pooled: bool) -> Noise:
        """The noise of tables that may be pooled over supersamples.

        A cell adds the variance of its probability's difference between s = 0 and s = 1, over eight times
        its probability. For 0/1 losses and single runs this is about Miller and Madow's correction.
        """
        runs = np.maximum(sums.counts.sum((1, 2), keepdims=True), 1)
        means = sums.counts / runs
        variance = ((sums.squares / runs - means**2) / runs).sum(0)
        if self.paired:
            covariance = (sums.both / runs[0] - means.prod(0)) / runs[0]
            variance -= 2 * covariance
        probability, count = means.mean(0), sums.counts.sum(0)
        if pooled:
            variance, probability = variance.mean(2) / variance.shape[2], probability.mean(2)
            count = count.sum(2)
        by_cell = np.maximum(variance, 0) / np.maximum(8 * probability, 1e-6)
        tables = by_cell[0, 0].size
        return Noise(by_cell.sum(dtype=float) / tables, by_cell[count <= 1].sum(dtype=float) / tables)


def _by_cell(shares: Float[np.ndarray, "2 levels units k1 tuples"]) -> Cells:
    return np.einsum("aukt,bukt->abkt", *shares)


def as_units(
    first: Int[np.ndarray, " tuples"],
    losses: Float[np.ndarray, "2 k1 k2 tuples"],
    masks: Bool[np.ndarray, "k1 k2 n"],
    pairs: Int[np.ndarray, "k1 pairs 2"] | None,
    levels: int,
) -> Units:
    """Arranges the training and test losses of tuples whose first rows are `first`."""
    losses = losses.astype(np.float32, copy=False)
    if pairs is None:
        s, leading = masks.swapaxes(0, 1).take(first, 2), losses.swapaxes(1, 2)
        partner = np.full_like(leading, np.nan)
    else:
        supersamples = np.arange(len(masks))
        s = masks.take(first, 2)[supersamples, pairs[..., 0].T]
        leading, partner = (losses[:, supersamples, runs] for runs in pairs.T)
    # (minus, plus) is (train, test) where s = 0, and (test, train) where s = 1.
    sides = np.where(s, partner, leading), np.where(s, leading, partner)[::-1]
    return Units(np.array(sides, order="C"), levels, paired=pairs is not None)
