"""Runs as independent units (antithetic pairs, or single runs), and how noisy their count tables are."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

Counts = Float[np.ndarray, "2 levels levels k1 tuples"]
Cells = Float[np.ndarray, "levels levels k1 tuples"]


class Sums(NamedTuple):
    """Sums over units of each run's share of each (minus, plus) cell.

    Attributes:
        counts: the count tables.
        squares: the squared shares.
        both: the products of the shares of a pair's two runs; 0 for single runs.
    """

    counts: Counts
    squares: Cells
    both: Cells

    def without(self, part: Sums) -> Sums:
        """The sums over the units that are not in `part`."""
        return Sums(*(np.maximum(whole - some, 0) for whole, some in zip(self, part, strict=True)))


class Units(NamedTuple):
    """Each unit's losses, indexed by s and then by (minus, plus). A single run has NaN for the other s."""

    losses: Float[np.ndarray, "2 2 units k1 tuples"]
    levels: int
    paired: bool

    def sums(self, chosen: Int[np.ndarray, " size"] | slice = slice(None)) -> Sums:
        """The sums over the chosen units. A loss between two levels is split linearly between them."""
        steps = np.arange(self.levels, dtype=np.float32).reshape(-1, 1, 1, 1)
        positions = self.losses[:, :, None, chosen] * np.float32(self.levels - 1)
        shares = np.fmax(1 - abs(positions - steps), 0)  # Unlike `maximum`, this turns NaN into 0.
        counts = np.stack([_by_cell(side) for side in shares])
        squares = _by_cell(shares[0] ** 2) + _by_cell(shares[1] ** 2)
        return Sums(counts, squares, _by_cell(shares[0] * shares[1]))

    def noise(self, sums: Sums, *, pooled: bool) -> Float[np.ndarray, " groups"]:
        """The mean bias of I_pair to second order, by supersample unless they are pooled.

        A cell adds the variance of its counts' difference between s = 0 and s = 1, over twice their sum.
        For 0/1 losses and single runs this is about Miller and Madow's correction.
        """
        runs = np.maximum(sums.counts.sum((1, 2), keepdims=True), 1)
        variance = sums.squares - (sums.counts**2 / runs).sum(0)
        if self.paired:
            covariance = sums.both - sums.counts.prod(0) / runs[0]
            variance -= 2 * covariance
        mass = sums.counts.sum(0)
        if pooled:
            variance, mass = variance.sum(2, keepdims=True), mass.sum(2, keepdims=True)
        by_cell = np.maximum(variance, 0) / np.maximum(2 * mass, 1e-3)
        return (by_cell.sum((0, 1)) / mass.sum((0, 1))).mean(-1, dtype=float)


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
        s = masks[supersamples, pairs[..., 0].T].take(first, 2)
        leading, partner = (losses[:, supersamples, runs] for runs in pairs.T)
    # (minus, plus) is (train, test) where s = 0, and (test, train) where s = 1.
    sides = np.where(s, partner, leading), np.where(s, leading, partner)[::-1]
    return Units(np.array(sides, order="C"), levels, paired=pairs is not None)
