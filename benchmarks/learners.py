"""Learners that are cheap enough to train on thousands of masks, and the losses measured on them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

import genbound_jax as gb
from genbound_jax.losses.recipe import TupleLosses

Features = Float[Array | np.ndarray, "samples features"]
Labels = Int[Array | np.ndarray, " samples"]
Samples = tuple[Features, Labels]
Logits = Float[Array, "samples classes"]
# From a generator, a number of samples and the folder of real data.
Data = Callable[[np.random.Generator, int, Path], Samples]


def gaussians(
    rng: np.random.Generator,
    count: int,
    folder: Path,
    *,
    classes: int,
    features: int,
    spread: float,
    flipped: float = 0.0,
) -> Samples:
    """Classes around the unit vectors, with a share of the labels changed to another."""
    labels = rng.integers(classes, size=count)
    points = rng.normal(np.eye(classes, features)[labels], spread)
    shifts = rng.integers(1, classes, size=count) * (rng.random(count) < flipped)
    return points.astype(np.float32), (labels + shifts) % classes


def pictures(
    rng: np.random.Generator, count: int, folder: Path, *, file: str, kept: tuple[int, ...]
) -> Samples:
    """Pictures of the `kept` classes, averaged over squares of 4 x 4 pixels."""
    with np.load(folder / file) as stored:
        images, labels = stored["image"], stored["label"]
    chosen = rng.choice(np.flatnonzero(np.isin(labels, kept)), count, replace=False)
    side = images.shape[1] // 4
    squares = images[chosen].reshape(count, side, 4, side, 4, -1).mean((2, 4)) / 255
    return squares.reshape(count, -1).astype(np.float32), np.searchsorted(kept, labels[chosen])


def _targets(labels: Labels, classes: int) -> Logits:
    return jax.nn.one_hot(labels, classes) - 1 / classes


def ridge(key: PRNGKeyArray, train: Samples, points: Features, *, classes: int, penalty: float) -> Logits:
    """Least squares on centred features."""
    centre = train[0].mean(0)
    centred = train[0] - centre
    gram = centred.T @ centred + penalty * jnp.eye(len(centre))
    return (points - centre) @ jnp.linalg.solve(gram, centred.T @ _targets(train[1], classes))


def class_means(key: PRNGKeyArray, train: Samples, points: Features, *, classes: int, noise: float) -> Logits:
    """Minus the squared distance to each class's mean, after Gaussian noise is added to the means."""
    members = jax.nn.one_hot(train[1], classes)
    means = members.T @ train[0] / jnp.maximum(members.sum(0), 1)[:, None]
    means += noise * jax.random.normal(key, means.shape)
    logits = 2 * points @ means.T - (means**2).sum(1)
    return logits - logits.mean(1, keepdims=True)


def nearest_neighbour(key: PRNGKeyArray, train: Samples, points: Features, *, classes: int) -> Logits:
    """The label of the nearest training sample."""
    distances = (train[0] ** 2).sum(1) - 2 * points @ train[0].T
    return _targets(train[1][distances.argmin(1)], classes)


def network(key: PRNGKeyArray, train: Samples, points: Features, *, classes: int) -> Logits:
    """A hidden layer of 16 units, after 60 steps of gradient descent with momentum from a random start."""
    centre, features, labels = train[0].mean(0), points.shape[1], jnp.asarray(train[1])
    keys = jax.random.split(key)
    start = (
        jax.random.normal(keys[0], (features, 16)) / features**0.5,
        jax.random.normal(keys[1], (16, classes)) / 4,
    )

    def logits(weights: PyTree, points: Features) -> Logits:
        return jax.nn.relu((points - centre) @ weights[0]) @ weights[1]

    def step(_: int, state: PyTree) -> PyTree:
        weights, velocity = state
        gradient = jax.grad(lambda each: gb.objectives.cross_entropy(logits(each, train[0]), labels))(weights)
        velocity = jax.tree.map(lambda old, new: 0.9 * old + new, velocity, gradient)
        return jax.tree.map(lambda old, change: old - 0.2 * change, weights, velocity), velocity

    weights, _ = jax.lax.fori_loop(0, 60, step, (start, jax.tree.map(jnp.zeros_like, start)))
    return jax.nn.softmax(logits(weights, points)) - 1 / classes


def guessing(key: PRNGKeyArray, train: Samples, points: Features, *, classes: int) -> Logits:
    """Ignores its training set: the first features, with fresh noise."""
    return 1.35 * jax.random.normal(key, (len(points), classes)) + points[:, :classes]


class Learner(NamedTuple):
    """A rule, its data and its n. `rule(key, train, points)` trains, and gives the logits of the points."""

    rule: Callable[[PRNGKeyArray, Samples, Features], Logits]
    data: Data
    n: int

    def fit(self, key: PRNGKeyArray, train: Samples) -> tuple[PRNGKeyArray, Samples]:
        """The rule trains when it is asked for logits, so the state is all that it needs for that."""
        return key, train

    def predict(self, state: tuple[PRNGKeyArray, Samples], samples: Samples) -> Logits:
        """The logits of the samples."""
        return self.rule(*state, samples[0])


def _learner(rule: Callable[..., Logits], data: Data, n: int, **settings: float) -> Learner:
    return Learner(functools.partial(rule, **settings), data, n)


_FIVE = functools.partial(gaussians, classes=5, features=5, spread=0.35)
_APART = functools.partial(gaussians, classes=2, features=20, spread=0.26)
_FLIPPED = functools.partial(gaussians, classes=2, features=20, spread=0.4, flipped=0.15)
_TWO = functools.partial(gaussians, classes=2, features=5, spread=0.7)
_EXACT = functools.partial(gaussians, classes=2, features=2, spread=0.0)
_DIGITS = functools.partial(pictures, file="mnist_4_9.npz", kept=(4, 9))
_PHOTOS = functools.partial(pictures, file="cifar10_4000.npz", kept=(1, 6, 8))

# The method and its constants were chosen on these. `benchmarks.new_learners` has others.
LEARNERS = {
    "network": _learner(network, _FIVE, 100, classes=5),
    "ridge, classes far apart": _learner(ridge, _APART, 300, classes=2, penalty=1.0),
    "ridge, flipped labels": _learner(ridge, _FLIPPED, 300, classes=2, penalty=1.0),
    "noisy means": _learner(class_means, _TWO, 300, classes=2, noise=0.3),
    "guessing": _learner(guessing, _EXACT, 500, classes=2),
    "MNIST network": _learner(network, _DIGITS, 60, classes=2),
    "ridge": _learner(ridge, _FIVE, 40, classes=5, penalty=1.0),
    "noisy means, few samples": _learner(class_means, _TWO, 60, classes=2, noise=0.3),
    "MNIST ridge": _learner(ridge, _DIGITS, 100, classes=2, penalty=1.0),
    "MNIST neighbour": _learner(nearest_neighbour, _DIGITS, 100, classes=2),
    "MNIST noisy means": _learner(class_means, _DIGITS, 200, classes=2, noise=0.03),
    "CIFAR means": _learner(class_means, _PHOTOS, 100, classes=3, noise=0.0),
}


class Case(NamedTuple):
    """A loss of a learner."""

    learner: str
    loss: str
    m: int


CASES = (
    Case("network", "zero_one", 1),
    Case("network", "pair", 2),
    Case("network", "triplet", 3),
    Case("network", "quadruplet", 4),
    Case("ridge, classes far apart", "zero_one", 1),
    Case("ridge, classes far apart", "pair", 2),
    Case("ridge, flipped labels", "zero_one", 1),
    Case("noisy means", "zero_one", 1),
    Case("guessing", "zero_one", 1),
    Case("guessing", "auc", 2),
    Case("MNIST network", "zero_one", 1),
    Case("MNIST network", "pair", 2),
    Case("MNIST network", "hinge", 1),
    Case("ridge", "triplet", 3),
    Case("ridge", "quadruplet", 4),
    Case("noisy means, few samples", "auc", 2),
    Case("MNIST ridge", "hinge", 1),
    Case("MNIST ridge", "listwise", 3),
    Case("MNIST neighbour", "zero_one", 1),
    Case("MNIST noisy means", "zero_one", 1),
    Case("CIFAR means", "pair", 2),
    Case("CIFAR means", "triplet", 3),
    Case("noisy means", "hinge", 1),
    Case("guessing", "hinge", 1),
    Case("ridge", "soft_triplet", 3),
)


def _hinge(scores: Float[Array, " 1"], labels: Int[Array, " 1"]) -> Float[Array, ""]:
    return jnp.clip(0.5 - scores[0] * (labels[0] - 0.5), 0, 1)


def _soft_triplet(points: Float[Array, "3 classes"], labels: Int[Array, " 3"]) -> Float[Array, ""]:
    """Small where the first point is nearer to whichever of the others shares its label."""
    nearer = ((points[0] - points[2]) ** 2 - (points[0] - points[1]) ** 2).sum()
    sign = 1.0 * (labels[0] == labels[1]) - (labels[0] == labels[2])
    return jax.nn.sigmoid(-4 * sign * nearer)


def losses_of(
    case: Case, logits: Float[np.ndarray, "k1 k2 n 2 classes"], labels: Int[np.ndarray, "k1 n 2"]
) -> TupleLosses:
    """The case's loss. Logits serve as embeddings too, and the difference of two as a score."""
    if case.loss == "soft_triplet":
        return gb.tuple_losses(_soft_triplet, logits, labels, m=case.m)
    if case.loss not in ("auc", "listwise", "hinge"):
        return gb.tuple_losses(case.loss, logits, labels, m=case.m)
    scores = logits[..., 1] - logits[..., 0]
    return gb.tuple_losses(_hinge if case.loss == "hinge" else case.loss, scores, labels, m=case.m)
