"""Training objectives. Each returns the mean over a batch, with finite values and gradients everywhere."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

__all__ = [
    "contrastive",
    "cross_entropy",
    "info_nce",
    "normalize",
    "npair",
    "nt_xent",
    "quadruplet",
    "supervised_contrastive",
    "triplet",
]

Scalar = Float[Array, ""]
Batch = Float[Array, "batch d"]
Weights = Float[Array, " batch"] | None


def normalize(embeddings: Float[Array, "*batch d"]) -> Float[Array, "*batch d"]:
    """Scales to unit length. A zero vector stays zero."""
    square = (embeddings**2).sum(-1, keepdims=True)
    return embeddings * jax.lax.rsqrt(jnp.where(square > 1e-12, square, 1))


def _distance(a: Float[Array, "*batch d"], b: Float[Array, "*batch d"]) -> Float[Array, "*batch"]:
    # The gradient of a square root at zero is infinite, and masking it afterwards gives NaN.
    square = ((a - b) ** 2).sum(-1)
    return jnp.where(square == 0, 0, jnp.sqrt(jnp.where(square == 0, 1, square)))


def _mean(losses: Float[Array, " batch"], weights: Weights) -> Scalar:
    if weights is None:
        return losses.mean()
    return (losses * weights).sum() / jnp.where(weights.sum() > 0, weights.sum(), 1)


def cross_entropy(
    logits: Float[Array, "batch classes"], labels: Int[Array, " batch"], *, weights: Weights = None
) -> Scalar:
    """Softmax cross-entropy. Here and below, `weights` makes the mean a weighted one."""
    return _mean(optax.softmax_cross_entropy(logits, jax.nn.one_hot(labels, logits.shape[-1])), weights)


def contrastive(
    first: Batch, second: Batch, same: Bool[Array, " batch"], *, margin: float = 0.5, weights: Weights = None
) -> Scalar:
    """d for pairs of one class, and max(margin - d, 0) for the others, with Euclidean d.

    >>> float(contrastive(jnp.zeros((2, 3)), jnp.zeros((2, 3)), jnp.array([True, False])))
    0.25
    """
    distance = _distance(first, second)
    return _mean(jnp.where(same, distance, jax.nn.relu(margin - distance)), weights)


def triplet(
    anchor: Batch, positive: Batch, negative: Batch, *, margin: float = 0.5, weights: Weights = None
) -> Scalar:
    """max(d(anchor, positive) - d(anchor, negative) + margin, 0)."""
    return quadruplet(anchor, positive, anchor, negative, margin=margin, weights=weights)


def quadruplet(
    anchor: Batch,
    positive: Batch,
    third: Batch,
    fourth: Batch,
    *,
    margin: float = 0.5,
    weights: Weights = None,
) -> Scalar:
    """max(d(anchor, positive) - d(third, fourth) + margin, 0)."""
    return _mean(jax.nn.relu(_distance(anchor, positive) - _distance(third, fourth) + margin), weights)


def npair(
    anchor: Batch, positive: Batch, negatives: Float[Array, "batch negatives d"], *, weights: Weights = None
) -> Scalar:
    """log(1 + the sum over negatives of exp(d(anchor, positive) - d(anchor, negative)))."""
    excess = _distance(anchor, positive)[:, None] - _distance(anchor[:, None], negatives)
    return _mean(jax.nn.softplus(jax.nn.logsumexp(excess, -1)), weights)


def supervised_contrastive(
    embeddings: Batch, labels: Int[Array, " batch"], *, temperature: float = 0.07
) -> Scalar:
    """The loss of Khosla et al. (2020) on cosine similarities. Anchors with no positive are left out."""
    unit = normalize(embeddings)
    others = ~jnp.eye(len(labels), dtype=bool)
    logits = jnp.where(others, unit @ unit.T / temperature, jnp.finfo(unit.dtype).min / 2)
    positives = (labels[:, None] == labels) & others
    counts = positives.sum(1)
    losses = -jnp.where(positives, jax.nn.log_softmax(logits), 0).sum(1) / jnp.maximum(counts, 1)
    return _mean(losses, (counts > 0).astype(losses.dtype))


def nt_xent(first: Batch, second: Batch, *, temperature: float = 0.5) -> Scalar:
    """SimCLR's loss: each view must pick out its twin among all other views."""
    labels = jnp.tile(jnp.arange(len(first)), 2)
    return supervised_contrastive(jnp.concatenate([first, second]), labels, temperature=temperature)


def info_nce(
    first: Batch, second: Batch, *, temperature: float | Scalar = 0.07, symmetric: bool = True
) -> Scalar:
    """Each first view must pick out its second view; with `symmetric`, as in CLIP, the reverse as well."""
    logits = normalize(first) @ normalize(second).T / temperature
    labels = jnp.arange(len(first))
    forward = cross_entropy(logits, labels)
    return (forward + cross_entropy(logits.T, labels)) / 2 if symmetric else forward
