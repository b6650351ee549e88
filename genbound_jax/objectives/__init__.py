"""Training objectives. Each returns the mean over a batch, as a scalar.

Values and gradients stay finite at zero distance and with no positive pair. Inputs in float16 or bfloat16 are
widened to float32, and give a float32 loss. Inputs in float32 are not rescaled: their lengths must be 0 or
between 1e-12 and 1e12. d is the Euclidean distance.

An argument of the wrong shape raises a ValueError, also under `jit`. So does a value that cannot be right,
such as a class past the last logit. Where that value is traced, the loss and its gradient are NaN.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int

from genbound_jax.objectives import guards
from genbound_jax.objectives.distances import euclidean, is_narrow, unit_vectors, widened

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

Weights = Float[Array, " batch"] | None


def _weighted_mean(
    losses: Float[Array, " batch"], weights: Float[Array | np.ndarray, " batch"]
) -> Float[Array, ""]:
    """sum(weights x losses) / sum(weights), or 0 if all weights are 0."""
    weights = widened(jnp.asarray(weights))
    total = weights.sum()
    return (losses * weights).sum() / jnp.where(total > 0, total, 1)


def _mean(losses: Float[Array, " batch"], weights: Weights) -> Float[Array, ""]:
    """The mean over the batch, with the user's weights if there are any."""
    if weights is None:
        return losses.mean()
    guards.check_one_each("weights", weights, losses.shape)
    given = guards.known(weights)
    rule, remedy = "weights must be 0 or more", "To leave an entry out, give it the weight 0."
    losses = guards.valid_or_nan(losses, given >= 0, given, rule, remedy)
    return _weighted_mean(losses, given)


def _is_left_out(weights: Weights, batch: tuple[int, ...]) -> Bool[Array | np.ndarray, " batch"]:
    """Which entries have the weight 0. They may be padding, so their labels are not checked."""
    if weights is None:
        return np.zeros(batch, bool)
    guards.check_one_each("weights", weights, batch)
    return guards.known(weights) == 0


def normalize(embeddings: Float[Array, "*batch d"]) -> Float[Array, "*batch d"]:
    """Scales to unit length. A zero vector stays zero.

    Args:
        embeddings: shape (..., d). The result has their shape and precision.

    >>> normalize(jnp.array([[0.0, -4.0], [0.0, 0.0]])).round(3).tolist()
    [[0.0, -1.0], [0.0, 0.0]]
    """
    unit = unit_vectors(embeddings)
    return unit.astype(embeddings.dtype) if is_narrow(embeddings) else unit


def cross_entropy(
    logits: Float[Array, "batch classes"], labels: Int[Array, " batch"], *, weights: Weights = None
) -> Float[Array, ""]:
    """Softmax cross-entropy: log(the sum over classes of exp(logit)) less the logit of the label.

    Args:
        logits: shape (batch, classes), with at least 2 classes.
        labels: class numbers from 0 to classes - 1, with shape (batch,).
        weights: shape (batch,), for a weighted mean. The label of an entry of weight 0 can be anything.

    >>> round(float(cross_entropy(jnp.zeros((3, 2)), jnp.array([0, 1, 1]))), 3)  # log 2
    0.693
    """
    shape = np.shape(logits)
    is_one_each = len(shape) == 1 and shape == np.shape(labels)
    if not shape or shape[-1] < 2 or is_one_each:
        raise ValueError(
            f"logits must have shape (batch, classes), with at least 2 classes, but have shape {shape}. For "
            "one logit a sample, use optax.sigmoid_binary_cross_entropy."
        )
    batch, classes = shape[:-1], shape[-1]
    guards.check_one_each("labels", labels, batch)
    given = guards.known(labels)
    is_target = given[..., None] == np.arange(classes)
    is_valid = is_target.any(-1) | _is_left_out(weights, batch)
    rule = f"With {classes} logits, labels must be whole numbers from 0 to {classes - 1}"
    remedy = "Number the classes from 0, and give padding the weight 0."
    targets = jnp.asarray(is_target, jnp.float32)
    targets = guards.valid_or_nan(targets, is_valid[..., None], given[..., None], rule, remedy)
    return _mean(optax.softmax_cross_entropy(widened(logits), targets), weights)


def contrastive(
    first: Float[Array, "batch d"],
    second: Float[Array, "batch d"],
    same: Bool[Array, " batch"],
    *,
    margin: float = 0.5,
    weights: Weights = None,
) -> Float[Array, ""]:
    """d for pairs of one class, and max(margin - d, 0) for the others.

    Args:
        first: one embedding of each pair, with shape (batch, d).
        second: the other, with the same shape.
        same: whether the two are of one class, as booleans or as 1 and 0, with shape (batch,).
        margin: the distance from which other pairs cost nothing.
        weights: shape (batch,), for a weighted mean.

    >>> float(contrastive(jnp.zeros((2, 3)), jnp.zeros((2, 3)), jnp.array([True, False])))
    0.25
    """
    batch = guards.batch_shape(first=first, second=second)
    guards.check_one_each("same", same, batch)
    guards.check_margin(margin, batch)
    given = guards.known(same)
    distance = euclidean(first, second)
    shortfall = jax.nn.relu(margin - distance)
    losses = jnp.where(given, distance, shortfall)

    if given.dtype != bool:
        is_valid = (given == 0) | (given == 1) | _is_left_out(weights, batch)
        rule, remedy = "The values of same must be 1 or 0", "For 1 and -1, give same > 0."
        losses = guards.valid_or_nan(losses, is_valid, given, rule, remedy)
    return _mean(losses, weights)


def triplet(
    anchor: Float[Array, "batch d"],
    positive: Float[Array, "batch d"],
    negative: Float[Array, "batch d"],
    *,
    margin: float = 0.5,
    weights: Weights = None,
) -> Float[Array, ""]:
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
    guards.batch_shape(anchor=anchor, positive=positive, negative=negative)
    return quadruplet(anchor, positive, anchor, negative, margin=margin, weights=weights)


def quadruplet(
    anchor: Float[Array, "batch d"],
    positive: Float[Array, "batch d"],
    third: Float[Array, "batch d"],
    fourth: Float[Array, "batch d"],
    *,
    margin: float = 0.5,
    weights: Weights = None,
) -> Float[Array, ""]:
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
    batch = guards.batch_shape(anchor=anchor, positive=positive, third=third, fourth=fourth)
    guards.check_margin(margin, batch)
    excess = euclidean(anchor, positive) - euclidean(third, fourth)
    return _mean(jax.nn.relu(excess + margin), weights)


def npair(
    anchor: Float[Array, "batch d"],
    positive: Float[Array, "batch d"],
    negatives: Float[Array, "batch negatives d"],
    *,
    weights: Weights = None,
) -> Float[Array, ""]:
    """log(1 + the sum over negatives of exp(d(anchor, positive) - d(anchor, negative))).

    Args:
        anchor: shape (batch, d).
        positive: an embedding of each anchor's class, with the same shape.
        negatives: those of other classes, with shape (batch, negatives, d).
        weights: shape (batch,), for a weighted mean.

    >>> round(float(npair(jnp.zeros((4, 3)), jnp.ones((4, 3)), jnp.ones((4, 2, 3)))), 3)  # log 3
    1.099
    """
    size = guards.batch_size(anchor=anchor, positive=positive)
    shape, width = np.shape(negatives), np.shape(anchor)[-1]
    if len(shape) != 3 or (shape[0], shape[2]) != (size, width) or not shape[1]:
        raise ValueError(
            f"negatives must have shape (batch, negatives, d), here ({size}, at least 1, {width}), but have "
            f"shape {shape}. For one negative an anchor, give negatives[:, None]."
        )
    near = euclidean(anchor, positive)
    far = euclidean(anchor[:, None], negatives)
    log_sum = jax.nn.logsumexp(near[:, None] - far, -1)
    return _mean(jax.nn.softplus(log_sum), weights)


def supervised_contrastive(
    embeddings: Float[Array, "batch d"],
    labels: Int[Array, " batch"],
    *,
    temperature: float | Float[Array, ""] = 0.07,
) -> Float[Array, ""]:
    """The loss of Khosla et al. (2020) on cosine similarities. Anchors with no positive are left out.

    With s the cosine over the temperature, an anchor a costs the mean, over the others p of its class, of
    log(the sum over all others o of exp(s(a, o))) - s(a, p).

    Args:
        embeddings: shape (batch, d).
        labels: shape (batch,).
        temperature: what the similarities are divided by.

    >>> round(float(supervised_contrastive(jnp.ones((3, 2)), jnp.array([0, 0, 1]))), 3)  # log 2
    0.693
    """
    size = guards.batch_size(embeddings=embeddings)
    guards.check_one_each("labels", labels, (size,))
    temperature = guards.checked_temperature(temperature)
    unit = unit_vectors(embeddings)
    others = ~jnp.eye(size, dtype=bool)
    never = jnp.finfo(unit.dtype).min / 2
    logits = jnp.where(others, unit @ unit.T / temperature, never)
    positives = (labels[:, None] == labels) & others
    counts = positives.sum(1)
    log_chances = jnp.where(positives, jax.nn.log_softmax(logits), 0)
    losses = -log_chances.sum(1) / jnp.maximum(counts, 1)
    has_positive = (counts > 0).astype(losses.dtype)
    return _weighted_mean(losses, has_positive)


def nt_xent(
    first: Float[Array, "batch d"],
    second: Float[Array, "batch d"],
    *,
    temperature: float | Float[Array, ""] = 0.5,
) -> Float[Array, ""]:
    """SimCLR's loss: each view must pick out its twin among all other views.

    Args:
        first: one view of each sample, with shape (batch, d).
        second: the other, with the same shape.
        temperature: what the cosine similarities are divided by.

    >>> round(float(nt_xent(jnp.ones((2, 3)), jnp.ones((2, 3)))), 3)  # log 3
    1.099
    """
    size = guards.batch_size(first=first, second=second)
    views = jnp.concatenate([first, second])
    labels = jnp.tile(jnp.arange(size), 2)
    return supervised_contrastive(views, labels, temperature=temperature)


def info_nce(
    first: Float[Array, "batch d"],
    second: Float[Array, "batch d"],
    *,
    temperature: float | Float[Array, ""] = 0.07,
    symmetric: bool = True,
) -> Float[Array, ""]:
    """Each first view must pick out its second view.

    With s the cosine over the temperature, view i costs log(the sum over j of exp(s(i, j))) - s(i, i).

    Args:
        first: one view of each sample, with shape (batch, d).
        second: the other, with the same shape.
        temperature: what the cosine similarities are divided by.
        symmetric: as in CLIP, take the mean of this loss and its reverse.

    >>> round(float(info_nce(jnp.ones((2, 3)), jnp.ones((2, 3)))), 3)  # log 2
    0.693
    """
    size = guards.batch_size(first=first, second=second)
    temperature = guards.checked_temperature(temperature)
    logits = unit_vectors(first) @ unit_vectors(second).T / temperature
    twins = jax.nn.one_hot(jnp.arange(size), size)
    forward = optax.softmax_cross_entropy(logits, twins).mean()
    if not symmetric:
        return forward
    backward = optax.softmax_cross_entropy(logits.T, twins).mean()
    return (forward + backward) / 2
