"""The population of the tuples' laws. Each table is small, but those that look alike can share their runs."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from genbound_jax.estimation.units import Counts, Sums, Units

Features = Float[np.ndarray, "tables features"]
Components = Float[np.ndarray, "components features"]
_COMPONENTS, _ROUNDS, _FITTED_TABLES = 32, 10, 1024
# The features count a pair's two runs apart, though they are little more than one observation.
_PAIRED_EVIDENCE = 0.55
# Pseudo-counts of the mean table, in a component at the start and after each round.
_START_PRIOR, _PRIOR = 1.0, 0.03


def mirrored(
    counts: Float[np.ndarray, "2 levels levels *batch"],
) -> Float[np.ndarray, "2 levels levels *batch"]:
    """The tables after a row's columns are swapped: (s, minus, plus) becomes (1 - s, plus, minus)."""
    return counts[::-1].swapaxes(1, 2)


def balanced(
    counts: Float[np.ndarray, "2 levels levels *batch"],
) -> Float[np.ndarray, "2 levels levels *batch"]:
    """The laws of tables, with s a fair coin. A value of s that no run had takes the law of the other."""
    seen = np.where(counts.any((1, 2), keepdims=True), counts, counts[::-1])
    return seen / np.maximum(2 * seen.sum((1, 2), keepdims=True), 1e-30)


class Population(NamedTuple):
    """Each table's cluster, and whether the table is like the cluster's law or like its mirror image."""

    cluster: Int[np.ndarray, "k1 tuples"]
    flipped: Bool[np.ndarray, "k1 tuples"]

    def laws(self, counts: Counts) -> Counts:
        """For each table, the law of all the runs of its cluster."""
        aligned = np.where(self.flipped, mirrored(counts), counts)
        cells = aligned.reshape(-1, self.cluster.size)
        totals = np.array([np.bincount(self.cluster.ravel(), cell) for cell in cells], np.float32)
        laws = balanced(totals.reshape(*counts.shape[:3], -1)).take(self.cluster, -1)
        return np.where(self.flipped, mirrored(laws), laws)

    def simulate(
        self, rng: np.random.Generator, units: Units, tuples: Int[np.ndarray, " count"], strength: float
    ) -> Units:
        """New runs for `tuples`: each unit is drawn from all those of the table's cluster.

        A unit's two values of s are exchanged at random, so that the laws keep only `strength` of their
        dependence on s.
        """
        count, tables = units.losses.shape[2], self.cluster.size
        sizes = np.bincount(self.cluster.ravel())
        members = self.cluster.argsort(axis=None, kind="stable")
        cluster = self.cluster[:, tuples]
        shape = (count, *cluster.shape)
        places = (sizes.cumsum() - sizes)[cluster] + (rng.random(shape) * sizes[cluster]).astype(int)
        donors = members[places]
        drawn = rng.integers(count, size=shape) * tables + donors
        mirror = self.flipped.ravel()[donors] != self.flipped[:, tuples]
        exchange = rng.random(shape) < (1 - strength) / 2
        # Number a unit's four losses 2 s + (0 for minus, 1 for plus). Both changes then flip bits.
        changed_bits = (3 * mirror) ^ (2 * exchange)
        losses = [
            units.losses.take((number ^ changed_bits) * (count * tables) + drawn) for number in range(4)
        ]
        return units._replace(losses=np.reshape(losses, (2, 2, *shape)))


def _features(sums: Sums) -> tuple[Features, Int[np.ndarray, " features"]]:
    """For each cell, the units that are in it at s = 0 only, at s = 1 only and at both; and their mirror."""
    runs = sums.counts.sum((0, 1, 2))
    alone = np.maximum(runs * balanced(sums.counts) - sums.both, 0)
    features = np.concatenate([alone, sums.both[None]])
    numbers = np.arange(features[..., 0, 0].size).reshape(features.shape[:3])
    mirror = numbers[[1, 0, 2]].swapaxes(1, 2)
    return features.reshape(numbers.size, -1).T, mirror.ravel()


def _distinct(rng: np.random.Generator, features: Features) -> tuple[Features, Float[np.ndarray, " tables"]]:
    """A weighted sample of the distinct tables, in which every common one is sure to be."""
    fingerprints = features @ rng.random(features.shape[1])
    _, first, repeats = np.unique(fingerprints, return_index=True, return_counts=True)
    chance = np.minimum(repeats * _FITTED_TABLES / len(first), 1)
    kept = rng.random(len(first)) < chance
    return features[first[kept]], (repeats / chance)[kept].astype(np.float32)


def _responsibilities(
    features: Features, totals: Components, mirror: Int[np.ndarray, " features"]
) -> Float[np.ndarray, "2*components tables"]:
    """The chance that each table came from each component, and then from each mirror image."""
    totals = np.concatenate([totals, totals[:, mirror]])
    weights = totals.sum(1, keepdims=True)
    scores = np.log(totals / weights) @ features.T + np.log(weights)
    scores -= scores.max(0)
    chances = np.exp(np.maximum(scores, -30))  # Smaller numbers would be subnormal, and slow.
    return chances / chances.sum(0)


def _draw(
    rng: np.random.Generator, chances: Float[np.ndarray, "options tables"]
) -> Int[np.ndarray, " tables"]:
    # A product with a triangular matrix is several times as fast as `cumsum` along this axis.
    cumulative = np.tri(len(chances) - 1, len(chances), dtype=np.float32) @ chances
    return (cumulative < rng.random(chances.shape[1], np.float32)).sum(0)


def fit_population(rng: np.random.Generator, sums: Sums, *, paired: bool) -> Population:
    """Fits a mixture of multinomials, in mirrored pairs, by EM, and draws each table's component."""
    features, mirror = _features(sums)
    if paired:
        features *= _PAIRED_EVIDENCE
    mean = features.mean(0) + features.mean(0)[mirror]
    mean = mean / mean.sum() + np.float32(1e-9)
    tables, weights = _distinct(rng, features)
    count = min(_COMPONENTS, len(tables))
    # Between one chance for each table and one for each distinct table, so that rare kinds get components.
    chances = np.sqrt(weights, dtype=float)
    totals = tables[rng.choice(len(tables), count, replace=False, p=chances / chances.sum())]
    totals += _START_PRIOR * mean
    weighted = weights[:, None] * tables
    for _ in range(_ROUNDS):
        expected = _responsibilities(tables, totals, mirror) @ weighted
        totals = expected[:count] + expected[count:, mirror] + _PRIOR * mean
    component = _draw(rng, _responsibilities(features, totals, mirror))
    flipped, cluster = np.divmod(component.reshape(sums.counts.shape[3:]), count)
    return Population(cluster, flipped == 1)
