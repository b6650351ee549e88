"""The built-in evaluation losses, written for one tuple on the last axis."""

from __future__ import annotations

import math
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from genbound_jax.bounds._numerics import total


class Builtin(NamedTuple):
    """What a built-in loss reads, and the m that it allows."""

    reads: str
    least_m: int
    most_m: float


BUILTINS = {
    "zero_one": Builtin("logits", 1, 1),
    "pair": Builtin("embeddings", 2, 2),
    "triplet": Builtin("embeddings", 3, 3),
    "npair": Builtin("embeddings", 3, math.inf),
    "quadruplet": Builtin("embeddings", 4, 4),
    "auc": Builtin("scores", 2, 2),
    "listwise": Builtin("scores", 2, math.inf),
    "retrieval": Builtin("embeddings", 2, math.inf),
    "clip": Builtin("embeddings", 2, 2),
}


def default_loss(m: int) -> str:
    """The loss of the N-pair family that takes m samples."""
    return {1: "zero_one", 2: "pair", 3: "triplet"}.get(m, "npair")


def npair_score(similarities: Float[Array, "*batch m-1"]) -> Float[Array, "*batch"]:
    """s_12 less the sum of s_1k over k >= 3. At m = 2 it is the pair score s_12."""
    return similarities[..., 0] - total(jnp.moveaxis(similarities[..., 1:], -1, 0))


def npair_related(labels: Int[Array, "*batch m"]) -> Bool[Array, "*batch"]:
    """The second sample has the first one's label, and no later sample does."""
    same = labels[..., 1:] == labels[..., :1]
    return same[..., 0] & ~same[..., 1:].any(-1)


def quadruplet_related(labels: Int[Array, "*batch 4"]) -> Bool[Array, "*batch"]:
    """y_1 = y_2, and y_1, y_3 and y_4 all differ."""
    return npair_related(labels) & (labels[..., 2] != labels[..., 3])


def _misordered(scores: Float[Array, " m"], labels: Int[Array, " m"]) -> Bool[Array, "m m"]:
    # A tie is an error: otherwise a constant score would be a perfect ranking.
    return (labels[:, None] > labels) & (scores[:, None] <= scores)


def auc(scores: Float[Array, " 2"], labels: Int[Array, " 2"]) -> Bool[Array, ""]:
    """The sample with the higher label does not have the higher score."""
    return _misordered(scores, labels).any()


def listwise(scores: Float[Array, " m"], labels: Int[Array, " m"]) -> Float[Array, ""]:
    """The share of the tuple's pairs that are misordered."""
    return jnp.minimum(_misordered(scores, labels).sum() / math.comb(len(scores), 2), 1)


def retrieval_miss(similarities: Float[Array, "*batch m"]) -> Bool[Array, "*batch"]:
    """The first sample's own second view, which comes first, does not beat all the others."""
    return similarities[..., 0] <= similarities[..., 1:].max(-1)
