"""Similarities within tuples, by whichever way is cheapest for the shape of a tile.

A similarity is the product of two vectors, or minus their Euclidean distance. The vectors have the form that
`vectors.py` gives them, so for the cosine they already have unit length.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from genbound_jax.core.numerics import sqrt
from genbound_jax.counting.source import TileRows
from genbound_jax.losses.options import Options

# Unit vectors whose squared distance is this near to 2 are orthogonal, but for rounding.
_ORTHOGONAL_WITHIN = 1e-6


def _precise_similarity(
    one: Float[Array, "*batch width"], other: Float[Array, "*batch width"], options: Options
) -> Float[Array, "*batch"]:
    """The similarity less a constant, whose digits would crowd out those that differ.

    For unit vectors u and v, cos(u, v) - 1 = -|u - v|^2 / 2.
    For a = c + x and b = c + y, a.b - c.c = x.y + c.x + c.y, and a vector's last entry is its c.x.
    """
    if options.distance == "dot":
        return (one[..., :-1] * other[..., :-1]).sum(-1) + (one[..., -1] + other[..., -1])
    rounded, rest = jnp.split(one - other, 2, axis=-1)
    squares = ((rounded + rest) ** 2).sum(-1)
    if options.distance == "euclidean":
        return -sqrt(squares)
    # A vector of length 0 is held as NaN, and has cosine 0 with all others.
    is_orthogonal = jnp.isnan(squares) | (abs(squares - 2) < _ORTHOGONAL_WITHIN)
    return jnp.where(is_orthogonal, -1, -squares / 2)


def similarity(
    one: Float[Array, "*batch d"], other: Float[Array, "*batch d"], options: Options
) -> Float[Array, "*batch"]:
    """The similarity of each vector with its counterpart."""
    if options.precise:
        return _precise_similarity(one, other, options)
    if options.distance == "euclidean":
        return -sqrt(((one - other) ** 2).sum(-1))
    return (one * other).sum(-1)


def all_similarities(
    anchors: Float[Array, "anchors d"], targets: Float[Array, "*targets d"], options: Options
) -> Float[Array, "anchors *targets"]:
    """The similarity of every anchor with one target, or with each of several, by a matrix product.

    Distances come from |a - b|^2 = |a|^2 + |b|^2 - 2 a.b.
    """
    assert not options.precise, "A matrix product would lose the further digits."
    products = jnp.matmul(anchors, targets.T, precision="highest")
    if options.distance != "euclidean":
        return products
    of_anchors = (anchors**2).sum(-1, keepdims=targets.ndim == 2)
    squares = of_anchors + (targets**2).sum(-1) - 2 * products
    return -sqrt(jnp.maximum(squares, 0))


def with_first_row(
    anchors: Float[Array, "rows d"],
    targets: Float[Array, "rows d"],
    tuples: TileRows,
    others: Int[Array, "lines width k"],
    options: Options,
) -> Float[Array, "lines width k"]:
    """The similarity of the anchor of each line's first row with the targets of `others`."""
    is_small = len(anchors) < len(tuples) and len(targets) <= 256
    if is_small and not options.precise:
        return all_similarities(anchors, targets, options)[tuples[:, :1, :1], others]
    anchors = anchors[tuples[:, 0, 0]]
    if options.precise or len(targets) > 16 * others[0].size:
        return similarity(anchors[:, None, None], targets[others], options)
    # A matrix product with every row is cheaper than fetching this many vectors one by one.
    return jax.vmap(lambda line, rows: line[rows])(all_similarities(anchors, targets, options), others)
