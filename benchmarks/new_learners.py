"""Learners that played no part in choosing any rule or constant of the limits and their intervals.

Keep it so. If a change is made because of what these show, they have become tuning learners, and
`benchmarks.coverage` needs others. That is so for the first six of `FEW_CHOICES` at n = 0.9.

Each rule trains on many training sets at once, in NumPy.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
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


def _moons(rng: Generator, count: int) -> Sample:
    labels, angles = rng.integers(2, size=count), rng.uniform(0, np.pi, count)
    arcs = np.column_stack([np.cos(angles) - 0.5, np.sin(angles) - 0.25]) * (2 * labels[:, None] - 1)
    return rng.normal(arcs, 0.3), labels


def _heavy_tails(rng: Generator, count: int) -> Sample:
    labels = rng.integers(3, size=count)
    return 1.8 * np.eye(3, 6)[labels] + rng.standard_t(4, (count, 6)), labels


def _rare_class(rng: Generator, count: int) -> Sample:
    labels = (rng.random(count) < 0.3).astype(int)
    return rng.normal(0.6 * labels[:, None], 1 + 0.4 * labels[:, None], (count, 6)), labels


def _thin_margin(rng: Generator, count: int) -> Sample:
    points = rng.normal(size=(count, 5))
    points[:, 0] += 0.7 * np.sign(points[:, 0])
    return points, (points[:, 0] > 0).astype(int)


def _squared_distances(train: TrainPoints, points: Queries | TrainPoints) -> Float[np.ndarray, "runs _ n"]:
    return (points**2).sum(-1)[..., None] - 2 * points @ train.swapaxes(1, 2) + (train**2).sum(-1)[:, None]


def _signs(labels: TrainLabels) -> Float[np.ndarray, "runs n 1"]:
    return 2.0 * labels[..., None] - 1


def _class_centres(train: TrainPoints, labels: TrainLabels) -> Float[np.ndarray, "runs classes features"]:
    members = np.eye(3)[labels].swapaxes(1, 2)
    return members @ train / np.maximum(members.sum(2, keepdims=True), 1)


def _kernel_ridge(rng: Generator, train: TrainPoints, labels: TrainLabels, points: Queries) -> Answers:
    landmarks = train[:, :24]
    across = np.exp(-3 * _squared_distances(train, landmarks))
    weights = np.linalg.solve(across @ across.swapaxes(1, 2) + 0.01 * np.eye(24), across @ _signs(labels))
    return np.exp(-3 * _squared_distances(landmarks, points)) @ weights


def _five_neighbours(rng: Generator, train: TrainPoints, labels: TrainLabels, points: Queries) -> Answers:
    distances = _squared_distances(train, points)
    is_near = distances <= np.partition(distances, 4)[..., 4:5]
    return is_near @ _signs(labels)


def _stump(rng: Generator, train: TrainPoints, labels: TrainLabels, points: Queries) -> Answers:
    cuts = np.linspace(-1, 2, 7)
    votes = np.sign(train[..., None] - cuts).reshape(*labels.shape, -1)
    best = (_signs(labels) * votes).sum(1).argmax(1)
    return np.sign(points[..., None] - cuts).reshape(len(points), -1).T[best][..., None]


def _best_direction(rng: Generator, train: TrainPoints, labels: TrainLabels, points: Queries) -> Answers:
    """Of the lines through the origin at 12 angles, the one with the fewest training errors."""
    angles = np.arange(12) * np.pi / 6
    directions = np.array([np.cos(angles), np.sin(angles)])
    best = (_signs(labels) * np.sign(train @ directions)).sum(1).argmax(1)
    return (points @ directions).T[best][..., None]


def _best_feature(rng: Generator, train: TrainPoints, labels: TrainLabels, points: Queries) -> Answers:
    """The one feature that varies most with the label, as a log-odds."""
    best = ((train - train.mean(1, keepdims=True)) * _signs(labels)).sum(1).argmax(1)
    return 0.7 * points.T[best][..., None] - 1


def _majority_of_cell(rng: Generator, train: TrainPoints, labels: TrainLabels, points: Queries) -> Answers:
    """The majority in each of the eight cells that the signs of three features make."""
    train_cells, cells = (np.eye(8)[(each[..., :3] > 0.3) @ [1, 2, 4]] for each in (train, points))
    return cells @ (train_cells.swapaxes(1, 2) @ _signs(labels))


def _best_corner(rng: Generator, train: TrainPoints, labels: TrainLabels, points: Queries) -> Answers:
    """Of the rules "a feature is high or another is", the one with the fewest training errors."""

    def votes(features: TrainPoints | Queries) -> Float[np.ndarray, "*samples rules"]:
        is_high = (features[..., None] > np.array([1.0, 2.0])).reshape(*features.shape[:-1], -1)
        return 2.0 * (is_high[..., None] | is_high[..., None, :]).reshape(*features.shape[:-1], -1) - 1

    best = (_signs(labels) * votes(train)).sum(1).argmax(1)
    return votes(points).T[best][..., None]


def _rounded_weights(rng: Generator, train: TrainPoints, labels: TrainLabels, points: Queries) -> Answers:
    """A scorecard: the features' covariances with the label, rounded to whole points."""
    weights = (4 * train * _signs(labels)).mean(1).round()
    return points @ weights[..., None]


def _best_plane(rng: Generator, train: TrainPoints, labels: TrainLabels, points: Queries) -> Answers:
    """The two features in which the centres of the classes lie farthest apart."""
    kept = _class_centres(train, labels).var(1).argsort(1)[:, -2:]
    return points.T[np.sort(kept)].swapaxes(1, 2)


def _best_window(rng: Generator, train: TrainPoints, labels: TrainLabels, points: Queries) -> Answers:
    """Of the windows of the first feature that end at quarters, the one with the fewest training errors."""
    ends = np.arange(-8, 9) / 4
    low, high = (ends[places] for places in np.triu_indices(len(ends), 1))
    votes, answers = (np.sign((each[..., :1] - low) * (high - each[..., :1])) for each in (train, points))
    return answers.T[(_signs(labels) * votes).sum(1).argmax(1)][..., None]


def _best_three(rng: Generator, train: TrainPoints, labels: TrainLabels, points: Queries) -> Answers:
    """A vote by the sum of the three features that vary most with the label."""
    kept = ((train - train.mean(1, keepdims=True)) * _signs(labels)).sum(1).argsort(1)[:, -3:]
    return points.T[np.sort(kept)].sum(1)[..., None] - 2


def _best_of_each_class(rng: Generator, train: TrainPoints, labels: TrainLabels, points: Queries) -> Answers:
    """Each class scores by the feature in which it is highest, less half of that in which it is lowest."""
    centres = _class_centres(train, labels)
    return (points.T[centres.argmax(2)] - points.T[centres.argmin(2)] / 2).swapaxes(1, 2)


def _perceptron(rng: Generator, train: TrainPoints, labels: TrainLabels, points: Queries) -> Answers:
    signed, weights = train * _signs(labels), np.zeros_like(train[:, 0])
    for rows in rng.integers(train.shape[1], size=(100, len(train))):
        drawn = signed[np.arange(len(train)), rows]
        weights += drawn * ((drawn * weights).sum(1, keepdims=True) <= 0)
    return points @ weights[..., None]


def _naive_bayes(rng: Generator, train: TrainPoints, labels: TrainLabels, points: Queries) -> Answers:
    means = _class_centres(train, labels)[:, :2]
    precisions = 1 / (_class_centres(train**2, labels)[:, :2] - means**2 + 0.2)
    constants = (np.log(precisions) - precisions * means**2).sum(2)[:, None]
    scores = (
        constants + 2 * points @ (precisions * means).swapaxes(1, 2) - points**2 @ precisions.swapaxes(1, 2)
    )
    return np.diff(scores) / 2


def _langevin_logistic(rng: Generator, train: TrainPoints, labels: TrainLabels, points: Queries) -> Answers:
    signed, weights = train * _signs(labels), np.zeros((len(train), train.shape[2], 1))
    for _ in range(10):
        mistakes = 1 / (1 + np.exp(signed @ weights))
        weights += signed.swapaxes(1, 2) @ mistakes / train.shape[1] + 0.08 * rng.normal(size=weights.shape)
    return points @ weights


def _random_features(rng: Generator, train: TrainPoints, labels: TrainLabels, points: Queries) -> Answers:
    directions = rng.normal(size=(len(train), train.shape[2], 12)) / 3
    features = np.tanh(train @ directions)
    across = features.swapaxes(1, 2)
    weights = np.linalg.solve(across @ features + np.eye(12), across @ np.eye(3)[labels])
    return np.tanh(points @ directions) @ weights


def _discriminant(rng: Generator, train: TrainPoints, labels: TrainLabels, points: Queries) -> Answers:
    centres = _class_centres(train, labels)
    within = train - np.take_along_axis(centres, labels[..., None], 1)
    covariance = within.swapaxes(1, 2) @ within / train.shape[1] + 0.1 * np.eye(train.shape[2])
    return points @ np.linalg.solve(covariance, centres.swapaxes(1, 2))


def _principal_plane(rng: Generator, train: TrainPoints, labels: TrainLabels, points: Queries) -> Answers:
    weighted = train + 2 * np.take_along_axis(_class_centres(train, labels), labels[..., None], 1)
    weighted -= weighted.mean(1, keepdims=True)
    _, directions = np.linalg.eigh(weighted.swapaxes(1, 2) @ weighted)
    return points @ directions[..., -2:]


def _kernel_votes(rng: Generator, train: TrainPoints, labels: TrainLabels, points: Queries) -> Answers:
    closeness = 1 / (3 + _squared_distances(train, points)) ** 2
    return closeness @ np.eye(3)[labels] / closeness.sum(2, keepdims=True)


def _prototypes(rng: Generator, train: TrainPoints, labels: TrainLabels, points: Queries) -> Answers:
    """The vote of the nearest of 12 training samples, each of which stands for those nearest to it."""
    prototypes = train[:, :12]
    cells = np.eye(12)[_squared_distances(prototypes, train).argmin(2)]
    means = cells.swapaxes(1, 2) @ _signs(labels) / cells.sum(1)[..., None]
    return np.eye(12)[_squared_distances(prototypes, points).argmin(2)] @ means


def _wrong_sign(scores: TupleOutputs, labels: TupleLabels) -> Array:
    return (scores[0, 0] > 0) != (labels[0] == 1)


def _brier(log_odds: TupleOutputs, labels: TupleLabels) -> Array:
    return (jax.nn.sigmoid(log_odds[0, 0]) - labels[0]) ** 2


def _misordered(scores: TupleOutputs, labels: TupleLabels) -> Array:
    return (scores[0, 0] - scores[1, 0]) * (labels[0] - labels[1]) < 0


def _wrong_about_a_match(scores: TupleOutputs, labels: TupleLabels) -> Array:
    return (scores[0].argmax() == scores[1].argmax()) != (labels[0] == labels[1])


def _labels_differ(labels: TupleLabels) -> Array:
    return labels[0] != labels[1]


def _wrong_side(points: TupleOutputs, labels: TupleLabels) -> Array:
    """Positive where just one of two samples has the anchor's label, and it is the farther from it."""
    farther = ((points[0] - points[1]) ** 2 - (points[0] - points[2]) ** 2).sum()
    return farther * (1.0 * (labels[0] == labels[1]) - (labels[0] == labels[2]))


def _wrong_triplet(points: TupleOutputs, labels: TupleLabels) -> Array:
    return _wrong_side(points, labels) > 0


def _triplet_ramp(points: TupleOutputs, labels: TupleLabels) -> Array:
    return jnp.clip(0.3 + 3 * _wrong_side(points, labels), 0, 1)


NEW_LEARNERS = {
    "kernel ridge": Learner(_kernel_ridge, _moons, _wrong_sign, 1),
    "five neighbours": Learner(_five_neighbours, _moons, _wrong_sign, 1),
    "stump": Learner(_stump, _rare_class, _wrong_sign, 1),
    "perceptron, independent masks": Learner(_perceptron, _thin_margin, _wrong_sign, 1, antithetic=False),
    "naive Bayes, Brier score": Learner(_naive_bayes, _rare_class, _brier, 1),
    "Langevin logistic, 1 - AUC": Learner(_langevin_logistic, _rare_class, _misordered, 2, _labels_differ),
    "random features, matching": Learner(_random_features, _heavy_tails, _wrong_about_a_match, 2),
    "prototypes, ranking": Learner(_prototypes, _moons, _misordered, 2),
    "discriminant, triplets": Learner(_discriminant, _heavy_tails, _wrong_triplet, 3),
    "kernel votes, triplet ramp": Learner(_kernel_votes, _heavy_tails, _triplet_ramp, 3),
    "principal plane, triplets": Learner(_principal_plane, _heavy_tails, _wrong_triplet, 3),
}
# Learners that pick one of a few rules, and so can pick the same in every run.
FEW_CHOICES = {
    "stump": NEW_LEARNERS["stump"],
    "best direction": Learner(_best_direction, _moons, _wrong_sign, 1),
    "best feature, Brier score": Learner(_best_feature, _rare_class, _brier, 1),
    "majority of a cell": Learner(_majority_of_cell, _rare_class, _wrong_sign, 1),
    "best corner": Learner(_best_corner, _rare_class, _wrong_sign, 1),
    "best feature, 1 - AUC": Learner(_best_feature, _rare_class, _misordered, 2, _labels_differ),
    "scorecard": Learner(_rounded_weights, _moons, _wrong_sign, 1),
    "best window": Learner(_best_window, _moons, _wrong_sign, 1),
    "best three features": Learner(_best_three, _rare_class, _wrong_sign, 1),
    "best feature of a class, matching": Learner(_best_of_each_class, _heavy_tails, _wrong_about_a_match, 2),
    "best plane, triplets": Learner(_best_plane, _heavy_tails, _wrong_triplet, 3),
}
# Real-valued losses on the default grids, which use all, a tenth and a hundredth of their range.
IN_WIDE_RANGES = {
    name + (f", range {largest}" if largest > 1 else ""): learner._replace(largest=largest, grid=None)
    for name, learner in NEW_LEARNERS.items()
    if learner.loss in (_brier, _triplet_ramp)
    for largest in (1, 10, 100)
}
