"""Cosine similarities within tuples, by whichever way is cheapest for the shape of a tile."""

from __future__ import annotations

import jax
from jaxtyping import Array, Float, Int

from genbound_jax.counting.source import TileRows


def with_first_row(
    anchors: Float[Array, "rows d"],
    targets: Float[Array, "rows d"],
    tuples: TileRows,
    others: Int[Array, "lines width k"],
) -> Float[Array, "lines width k"]:
    """The product of the anchor of each line's first row with the targets of `others`."""
    if len(anchors) < len(tuples) and len(targets) <= 256:
        return (anchors @ targets.T)[tuples[:, :1, :1], others]
    anchors = anchors[tuples[:, 0, 0]]
    if len(targets) > 16 * others[0].size:
        return (anchors[:, None, None] * targets[others]).sum(-1)
    # A matrix product with every row is cheaper than fetching this many vectors one by one.
    return jax.vmap(lambda line, rows: line[rows])(anchors @ targets.T, others)
