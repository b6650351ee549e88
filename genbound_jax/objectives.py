"""Training objectives. Each returns the mean over a batch, as a scalar.

Values and gradients stay finite at zero distance and with no positive pair. Inputs in float16 or bfloat16 are
widened to float32, and give a float32 loss. Inputs in float32 are not rescaled: their lengths must be 0 or
between 1e-12 and 1e12. d is the Euclidean distance.
"""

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
Vectors = Float[Array, "*batch d"]
Weights = Float[Array, " batch"] | None

_LEAST_SQUARE = 1e-24  # Much below this, the gradient of 1 / sqrt(square) overflows float32.
_EXTREME = 2.0**100  # Both it and its reciprocal are well within float32.


def _is_narrow(values: Array) -> bool:
    dtype = jnp.result_type(values)
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4


def _widened(values: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """At least float32. In float16 a square overflows from 256, and in bfloat16 a sum keeps two digits."""
    return jnp.asarray(values, jnp.float32) if _is_narrow(values) else values


def _scale(vectors: Vectors) -> Float[Array, "*batch 1"]:
    """A divisor that keeps each vector's square within float32, whose whole range bfloat16 has."""
    largest = jnp.abs(jax.lax.stop_gradient(vectors)).max(-1, keepdims=True, initial=0)
    return jnp.where(largest < 1 / _EXTREME, 1, jnp.minimum(largest, _EXTREME))


def _unit(vectors: Vectors) -> Vectors:
    """`normalize`, in at least float32."""
    if _is_narrow(vectors):
        wide = _widened(vectors)
        vectors = wide / _scale(wide)
    square = (vectors**2).sum(-1, keepdims=True)
    return vectors * jax.lax.rsqrt(jnp.where(square > _LEAST_SQUARE, square, 1))


def _length(vectors: Vectors) -> Float[Array, "*batch"]:
    # The gradient of a square root at zero is infinite, and masking it afterwards gives NaN.
    square = (vectors**2).sum(-1)
    is_zero = square == 0
    return jnp.where(is_zero, 0, jnp.sqrt(jnp.where(is_zero, 1, square)))


def _distance(a: Vectors, b: Vectors) -> Float[Array, "*batch"]:
    difference = _widened(a) - _widened(b)
    if not (_is_narrow(a) or _is_narrow(b)):
        return _length(difference)
    scale = _scale(difference)
    return scale[..., 0] * _length(difference / scale)


def _mean(losses: Float[Array, " batch"], weights: Weights) -> Scalar:
    if weights is None:
        return losses.mean()
    weights = _widened(weights)
    total = weights.sum()
    return (losses * weights).sum() / jnp.where(total > 0, total, 1)


def normalize(embeddings: Vectors) -> Vectors:
    """Scales to unit length. A zero vector stays zero.

    Args:
        embeddings: shape (..., d). The result has their shape and precision.

    >>> normalize(jnp.array([[0.0, -4.0], [0.0, 0.0]])).round(3).tolist()
    [[0.0, -1.0], [0.0, 0.0]]
    """
    unit = _unit(embeddings)
    return unit.astype(embeddings.dtype) if _is_narrow(embeddings) else unit


def cross_entropy(
    logits: Float[Array, "batch classes"], labels: Int[Array, " batch"], *, weights: Weights = None
) -> Scalar:
    """Softmax cross-entropy.

    Args:
        logits: shape (batch, classes).
        labels: class numbers from 0, with shape (batch,).
        weights: shape (batch,), for a weighted mean.

    >>> round(float(cross_entropy(jnp.zeros((3, 2)), jnp.array([0, 1, 1]))), 3)  # log 2
    0.693
    """
    targets = jax.nn.one_hot(labels, logits.shape[-1])
    return _mean(optax.softmax_cross_entropy(_widened(logits), targets), weights)


def contrastive(
    first: Batch, second: Batch, same: Bool[Array, " batch"], *, margin: float = 0.5, weights: Weights = None
) -> Scalar:
    """d for pairs of one class, and max(margin - d, 0) for the others.

    Args:
        first: one embedding of each pair, with shape (batch, d).
        second: the other, with the same shape.
        same: whether the two are of one class, with shape (batch,).
        margin: the distance from which other pairs cost nothing.
        weights: shape (batch,), for a weighted mean.

    >>> float(contrastive(jnp.zeros((2, 3)), jnp.zeros((2, 3)), jnp.array([True, False])))
    0.25
    """
    distance = _distance(first, second)
    shortfall = jax.nn.relu(margin - distance)
    return _mean(jnp.where(same, distance, shortfall), weights)


def triplet(
    anchor: Batch, positive: Batch, negative: Batch, *, margin: float = 0.5, weights: Weights = None
) -> Scalar:
    """max(d(anchor, positive) - d(anchor, negative) + margin, 0).

    Args:
        anchor: shape (batch, d).
        positive: an embedding of each anchor's class, with the same shape.
        negative: one of another class, with the same shape.
        margin: how much further away the negative must be to cost nothing.
        weights: shape (batch,), for a weighted mean.

    >>> float(triplet(jnp.array([[0.0]]), jnp.array([[2.0]]), jnp.array([[1.0]])))
    1.5
    """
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
    """max(d(anchor, positive) - d(third, fourth) + margin, 0).

    Args:
        anchor: shape (batch, d).
        positive: an embedding of each anchor's class, with the same shape.
        third: one embedding of an unrelated pair, with the same shape.
        fourth: the other, with the same shape.
        margin: how much further apart the unrelated pair must be to cost nothing.
        weights: shape (batch,), for a weighted mean.

    >>> anchor, positive, third, fourth = jnp.array([0.0, 2.0, 5.0, 6.0]).reshape(4, 1, 1)
    >>> float(quadruplet(anchor, positive, third, fourth))
    1.5
    """
    excess = _distance(anchor, positive) - _distance(third, fourth)
    return _mean(jax.nn.relu(excess + margin), weights)


def npair(
    anchor: Batch, positive: Batch, negatives: Float[Array, "batch negatives d"], *, weights: Weights = None
) -> Scalar:
    """log(1 + the sum over negatives of exp(d(anchor, positive) - d(anchor, negative))).

    Args:
        anchor: shape (batch, d).
        positive: an embedding of each anchor's class, with the same shape.
        negatives: those of other classes, with shape (batch, negatives, d).
        weights: shape (batch,), for a weighted mean.

    >>> round(float(npair(jnp.zeros((4, 3)), jnp.ones((4, 3)), jnp.ones((4, 2, 3)))), 3)  # log 3
    1.099
    """
    near = _distance(anchor, positive)
    far = _distance(anchor[:, None], negatives)
    log_sum = jax.nn.logsumexp(near[:, None] - far, -1)
    return _mean(jax.nn.softplus(log_sum), weights)


def supervised_contrastive(
    embeddings: Batch, labels: Int[Array, " batch"], *, temperature: float = 0.07
) -> Scalar:
    """The loss of Khosla et al. (2020) on cosine similarities. Anchors with no positive are left out.

    Args:
        embeddings: shape (batch, d).
        labels: shape (batch,).
        temperature: what the similarities are divided by.

    >>> round(float(supervised_contrastive(jnp.ones((3, 2)), jnp.array([0, 0, 1]))), 3)  # log 2
    0.693
    """
    unit = _unit(embeddings)
    others = ~jnp.eye(len(labels), dtype=bool)
    never = jnp.finfo(unit.dtype).min / 2
    logits = jnp.where(others, unit @ unit.T / temperature, never)
    positives = (labels[:, None] == labels) & others
    counts = positives.sum(1)
    log_chances = jnp.where(positives, jax.nn.log_softmax(logits), 0)
    losses = -log_chances.sum(1) / jnp.maximum(counts, 1)
    has_positive = (counts > 0).astype(losses.dtype)
    return _mean(losses, has_positive)


def nt_xent(first: Batch, second: Batch, *, temperature: float = 0.5) -> Scalar:
    """SimCLR's loss: each view must pick out its twin among all other views.

    Args:
        first: one view of each sample, with shape (batch, d).
        second: the other, with the same shape.
        temperature: what the cosine similarities are divided by.

    >>> round(float(nt_xent(jnp.ones((2, 3)), jnp.ones((2, 3)))), 3)  # log 3
    1.099
    """
    views = jnp.concatenate([first, second])
    labels = jnp.tile(jnp.arange(len(first)), 2)
    return supervised_contrastive(views, labels, temperature=temperature)


def info_nce(
    first: Batch, second: Batch, *, temperature: float | Scalar = 0.07, symmetric: bool = True
) -> Scalar:
    """Each first view must pick out its second view.

    Args:
        first: one view of each sample, with shape (batch, d).
        second: the other, with the same shape.
        temperature: what the cosine similarities are divided by.
        symmetric: as in CLIP, take the mean of this loss and its reverse.

    >>> round(float(info_nce(jnp.ones((2, 3)), jnp.ones((2, 3)))), 3)  # log 2
    0.693
    """
    logits = _unit(first) @ _unit(second).T / temperature
    labels = jnp.arange(len(first))
    forward = cross_entropy(logits, labels)
    if not symmetric:
        return forward
    return (forward + cross_entropy(logits.T, labels)) / 2
