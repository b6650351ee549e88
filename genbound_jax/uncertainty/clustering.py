"""Clustering count tables with a mixture of multinomials, whose components come in mirrored pairs."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Float, Int

from genbound_jax.uncertainty.units import Units

Observed: TypeAlias = Float[np.ndarray, "tables categories"]
# The expected count of each category in each component.
Totals: TypeAlias = Float[np.ndarray, "components categories"]
COMPONENTS = 32
_ROUNDS, _FITTED_TABLES, _MOST_LEVELS = 20, 1024, 5
# Pseudo-counts of the mean table, in a component at the start and after each round.
_START_PRIOR, _PRIOR = 1.0, 0.03


class _Categories(NamedTuple):
    """What a unit can be. A pair's two runs are correlated, so its category is that of all four losses.

    Attributes:
        images: where each category goes in a table as it is, and then in its mirror image if it has one.
        exchanged: where it goes when s = 0 and s = 1 change places.
        blocks: the number of multinomials in a table. Single runs make one for each s.
    """

    images: Int[np.ndarray, "images categories"]
    exchanged: Int[np.ndarray, " categories"]
    blocks: int


def _categorise(units: Units) -> tuple[Observed, _Categories]:
    levels = min(units.levels, _MOST_LEVELS)
    shares = units.shares(levels)
    cells = shares[:, 0, :, None] * shares[:, 1, None]
    by_table = cells.reshape(2, levels**2, units.losses.shape[2], -1).transpose(0, 3, 1, 2)
    if units.paired:
        counts = by_table[0] @ by_table[1].swapaxes(1, 2)
        numbers = np.arange(levels**4).reshape([levels] * 4)
        mirror, exchanged = numbers.T, numbers.transpose(2, 3, 0, 1)
    else:
        counts = by_table.sum(3).swapaxes(0, 1)
        numbers = np.arange(2 * levels**2).reshape(2, levels, levels)
        mirror, exchanged = numbers[::-1].swapaxes(1, 2), numbers[::-1]
    images = np.array([numbers.ravel(), mirror.ravel()] if units.has_columns else [numbers.ravel()])
    return counts.reshape(-1, numbers.size), _Categories(images, exchanged.ravel(), 1 if units.paired else 2)


def _distinct(rng: np.random.Generator, observed: Observed) -> tuple[Observed, Float[np.ndarray, " tables"]]:
    """A weighted sample of the distinct tables, in which every common one is sure to be."""
    fingerprints = (observed @ rng.random(observed.shape[1])).round(9)
    _, first, repeats = np.unique(fingerprints, return_index=True, return_counts=True)
    chance = np.minimum(repeats * _FITTED_TABLES / len(first), 1)
    kept = rng.random(len(first)) < chance
    return observed[first[kept]], (repeats / chance)[kept].astype(np.float32)


def _responsibilities(
    observed: Observed, totals: Totals, categories: _Categories
) -> Float[np.ndarray, "images*components tables"]:
    """The chance that each table came from each component, and then from each one's mirror image."""
    totals = np.concatenate([totals[:, image] for image in categories.images])
    by_block = totals.reshape(len(totals), categories.blocks, -1)
    probabilities = (by_block / by_block.sum(2, keepdims=True)).reshape(totals.shape)
    scores = np.log(probabilities) @ observed.T + np.log(totals.sum(1, keepdims=True))
    scores -= scores.max(0)
    chances = np.exp(np.maximum(scores, -30))  # Smaller numbers would be subnormal, and slow.
    return chances / chances.sum(0)


def _draw(
    rng: np.random.Generator, chances: Float[np.ndarray, "options tables"]
) -> Int[np.ndarray, " tables"]:
    # A product with a triangular matrix is several times as fast as `cumsum` along this axis.
    cumulative = np.tri(len(chances) - 1, len(chances), dtype=np.float32) @ chances
    return (cumulative < rng.random(chances.shape[1], np.float32)).sum(0)


def draw_components(rng: np.random.Generator, units: Units) -> Int[np.ndarray, "2 k1 tuples"]:
    """Fits the mixture by EM, and draws for each table whether it is a mirror image, and its component.

    Components start with no dependence on s, and gain it only as far as the tables show it. Single rare
    errors fit a leak as well as they fit chance, and would else keep whatever leak the start gave them.
    """
    observed, categories = _categorise(units)
    mean = observed.mean(0)[categories.images].sum(0)
    mean = mean / mean.sum() + np.float32(1e-9)
    tables, weights = _distinct(rng, observed)
    count = min(COMPONENTS, len(tables))
    # Between one chance for each table and one for each distinct table, so that rare kinds get components.
    chances = np.sqrt(weights, dtype=float)
    starts = tables[rng.choice(len(tables), count, replace=False, p=chances / chances.sum())]
    totals = (starts + starts[:, categories.exchanged]) / 2 + _START_PRIOR * mean
    weighted = weights[:, None] * tables
    for _ in range(_ROUNDS):
        expected = np.split(_responsibilities(tables, totals, categories) @ weighted, len(categories.images))
        aligned = [each[:, image] for each, image in zip(expected, categories.images, strict=True)]
        totals = np.sum(aligned, 0) + _PRIOR * mean
    drawn = _draw(rng, _responsibilities(observed, totals, categories))
    return np.array(np.divmod(drawn, count)).reshape(2, *units.losses.shape[3:])
