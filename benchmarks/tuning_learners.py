"""Learners on which the rule for intervals was tried while it was chosen, so their figures may flatter it."""

from __future__ import annotations

import functools

import numpy as np
from jaxtyping import Array
from numpy.random import Generator

from benchmarks.simulation import (
    Answers,
    Learner,
    Queries,
    Sample,
    TrainLabels,
    TrainPoints,
    TupleLabels,
    TupleOutputs,
)


def _two_clouds(rng: Generator, count: int, features: int = 10, shift: float = 0.3) -> Sample:
    signs = rng.choice([-1, 1], count)
    return rng.normal(size=(count, features)) + shift * signs[:, None], signs


def _neighbour(rng: Generator, train: TrainPoints, signs: TrainLabels, points: Queries) -> Answers:
    distances = (train**2).sum(-1)[:, None] - 2 * points @ train.swapaxes(1, 2)
    return np.take_along_axis(signs, distances.argmin(-1), -1)[..., None]


def _ridge(
    rng: Generator, train: TrainPoints, signs: TrainLabels, points: Queries, noise: float = 0
) -> Answers:
    across = train.swapaxes(1, 2)
    weights = np.linalg.solve(across @ train + np.eye(train.shape[2]), across @ signs[..., None])
    return points @ (weights + noise * rng.normal(size=weights.shape))


def _wrong(scores: TupleOutputs, signs: TupleLabels) -> Array:
    return scores[0, 0] * signs[0] <= 0


def _wrong_pair(scores: TupleOutputs, signs: TupleLabels) -> Array:
    return scores.prod() * signs.prod() <= 0


def _wrong_triplet(scores: TupleOutputs, signs: TupleLabels) -> Array:
    is_nearer = abs(scores[0, 0] - scores[1, 0]) < abs(scores[0, 0] - scores[2, 0])
    return (signs[1] != signs[2]) & (is_nearer != (signs[0] == signs[1]))


_noisy_ridge = functools.partial(_ridge, noise=0.05)
TUNING_LEARNERS = {
    "nearest neighbour": Learner(_neighbour, _two_clouds, _wrong, 1),
    "ridge": Learner(_ridge, _two_clouds, _wrong, 1),
    "ridge, rare errors": Learner(_ridge, functools.partial(_two_clouds, shift=0.7), _wrong, 1),
    "noisy ridge, pairs": Learner(_noisy_ridge, _two_clouds, _wrong_pair, 2),
    "ridge, triplets": Learner(_ridge, _two_clouds, _wrong_triplet, 3),
}
