"""Similarities within tuples, by whichever way is cheapest for the shape of a tile.

A similarity is the product of two vectors, or minus their Euclidean distance. For the cosine, the vectors
already have unit length.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from genbound_jax.core.numerics import sqrt
from genbound_jax.counting.source import TileRows
from genbound_jax.losses.options import Distance


def similarity(
    one: Float[Array, "*batch d"], other: Float[Array, "*batch d"], distance: Distance
) -> Float[Array, "*batch"]:
    """The similarity of each vector with its counterpart."""
    if distance == "euclidean":
        return -sqrt(((one - other) ** 2).sum(-1))
    return (one * other).sum(-1)


def all_similarities(
    anchors: Float[Array, "anchors d"], targets: Float[Array, "*targets d"], distance: Distance
) -> Float[Array, "anchors *targets"]:
    """The similarity of every anchor with one target, or with each of several, by a matrix product."""
    products = jnp.matmul(anchors, targets.T, precision="highest")
    if distance != "euclidean":
        return products
    of_anchors = (anchors**2).sum(-1, keepdims=targets.ndim == 2)
    squares = of_anchors + (targets**2).sum(-1) - 2 * products
    return -sqrt(jnp.maximum(squares, 0))


def with_first_row(
    anchors: Float[Array, "rows d"],
    targets: Float[Array, "rows d"],
    tuples: TileRows,
    others: Int[Array, "lines width k"],
    distance: Distance,
) -> Float[Array, "lines width k"]:
    """The similarity of the anchor of each line's first row with the targets of `others`."""
    if len(anchors) < len(tuples) and len(targets) <= 256:
        return all_similarities(anchors, targets, distance)[tuples[:, :1, :1], others]
    anchors = anchors[tuples[:, 0, 0]]
    if len(targets) > 16 * others[0].size:
        return similarity(anchors[:, None, None], targets[others], distance)
    # A matrix product with every row is cheaper than fetching this many vectors one by one.
    return jax.vmap(lambda line, rows: line[rows])(all_similarities(anchors, targets, distance), others)
