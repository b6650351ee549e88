"""Clusters of tables that look alike. Each table has few runs, but a cluster has many.

The model is a mixture of multinomials, fitted by expectation-maximization (EM). Where rows have two columns,
each component also has a mirror image with the same weight.
"""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Float, Int

from genbound_jax.uncertainty.constants import Constants
from genbound_jax.uncertainty.units import UnitLosses

CategoryCounts: TypeAlias = Float[np.ndarray, "tables categories"]
# The expected count of each category in each component, over all of its tables.
ComponentCounts: TypeAlias = Float[np.ndarray, "components categories"]
# The chance that each table came from each component, as it is and then mirrored.
Responsibilities: TypeAlias = Float[np.ndarray, "images components tables"]


class _Categories(NamedTuple):
    """What a unit can be. A pair's two runs are correlated, so its category is that of all four losses.

    Attributes:
        images: where each category goes in a table as it is, and then in its mirror image if it has one.
        exchanged: where it goes when s = 0 and s = 1 change places.
        multinomials: how many multinomials make a table. Single runs make one for each s.
    """

    images: Int[np.ndarray, "images categories"]
    exchanged: Int[np.ndarray, " categories"]
    multinomials: int


def _categorise(units: UnitLosses, levels: int, pooled: bool) -> tuple[CategoryCounts, _Categories]:
    shares = units.shares(levels)
    if units.paired:
        counts = np.einsum("aukt,bukt->abkt", *shares)
        places = np.arange(levels**4).reshape([levels] * 4)
        mirrored, exchanged = places.T, places.transpose(2, 3, 0, 1)
    else:
        counts = shares.sum(2)
        places = np.arange(2 * levels**2).reshape(2, levels, levels)
        mirrored, exchanged = places[::-1].swapaxes(1, 2), places[::-1]
    if pooled:
        counts = counts.sum(2)
    images = [places.ravel(), mirrored.ravel()] if units.has_columns else [places.ravel()]
    categories = _Categories(np.array(images), exchanged.ravel(), 1 if units.paired else 2)
    return counts.reshape(places.size, -1).T, categories


def _expectation_step(
    tables: CategoryCounts, components: ComponentCounts, categories: _Categories
) -> Responsibilities:
    """Bayes' rule: a component's weight times the table's likelihood under it, normalized."""
    counts = np.concatenate([components[:, image] for image in categories.images])
    by_multinomial = counts.reshape(len(counts), categories.multinomials, -1)
    probabilities = by_multinomial / by_multinomial.sum(2, keepdims=True)
    scores = np.log(probabilities).reshape(counts.shape) @ tables.T
    scores += np.log(counts.sum(1, keepdims=True))
    scores -= scores.max(0)
    # Smaller chances would be subnormal numbers, which are slow.
    chances = np.exp(np.maximum(scores, -30, out=scores), out=scores)
    chances /= chances.sum(0)
    return chances.reshape(len(categories.images), len(components), -1)


def _maximization_step(
    tables: CategoryCounts, responsibilities: Responsibilities, categories: _Categories
) -> ComponentCounts:
    """Each component's share of all the counts, with those of its mirror image mirrored back."""
    by_image = zip(responsibilities @ tables, categories.images, strict=True)
    return np.sum([counts[:, image] for counts, image in by_image], 0)


def cluster(
    rng: np.random.Generator, units: UnitLosses, levels: int, constants: Constants, *, pooled: bool
) -> Responsibilities:
    """Fits the mixture to the tables of these units, which may be `pooled` over supersamples.

    Components start with no dependence on s, and gain it only as far as the tables show it. Single rare
    errors fit a leak as well as they fit chance, and would else keep whatever leak the start gave them.
    """
    tables, categories = _categorise(units, min(levels, constants.cluster_levels), pooled)
    mean_table = tables.mean(0)[categories.images].sum(0)
    prior = constants.pseudo_count * (mean_table / mean_table.sum() + np.float32(1e-9))

    # Equal tables are fitted once, with a weight.
    fingerprints = (tables @ rng.random(tables.shape[1])).round(9)
    _, first, kinds, repeats = np.unique(
        fingerprints, return_index=True, return_inverse=True, return_counts=True
    )
    distinct = tables[first]
    weighted = repeats[:, None].astype(np.float32) * distinct

    count = min(constants.components, len(distinct))
    starts = distinct[rng.choice(len(distinct), count, replace=False, p=repeats / repeats.sum())]
    components = _without_leak(starts, categories) + prior
    for _ in range(constants.rounds):
        responsibilities = _expectation_step(distinct, components, categories)
        components = _maximization_step(weighted, responsibilities, categories) + prior
    return _expectation_step(distinct, components, categories).take(kinds, -1)


def _without_leak(tables: CategoryCounts, categories: _Categories) -> CategoryCounts:
    """Each table averaged with the one in which s = 0 and s = 1 change places."""
    return (tables + tables[:, categories.exchanged]) / 2


def draw_clusters(rng: np.random.Generator, responsibilities: Responsibilities) -> Int[np.ndarray, " tables"]:
    """One cluster for each table, at its responsibilities. Mirror images come after all the components."""
    chances = responsibilities.reshape(-1, responsibilities.shape[-1])
    # A product with a triangular matrix is several times as fast as `cumsum` along this axis.
    cumulative = np.tri(len(chances) - 1, len(chances), dtype=np.float32) @ chances
    return (cumulative < rng.random(chances.shape[1], np.float32)).sum(0)
