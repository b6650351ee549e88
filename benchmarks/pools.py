"""Intervals and paired tests when all supersamples come from one data set, over many data sets."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
import tyro
from jaxtyping import Bool, Float, Int
from scipy.special import stdtr

import genbound_jax as gb
from genbound_jax.exports.text import print_table
from genbound_jax.uncertainty.variances import quantile

N, K1, K2 = 50, 5, 40
Points = Float[np.ndarray, "*runs samples features"]
Signs = Int[np.ndarray, "*runs samples"]
# From training points and their classes, -1 or 1, to a score for each of some other points.
Learner = Callable[[np.random.Generator, Points, Signs, Points], Float[np.ndarray, "*runs samples"]]


def _neighbour(rng: np.random.Generator, train: Points, signs: Signs, points: Points) -> Signs:
    distances = (train**2).sum(-1)[..., None, :] - 2 * points @ train.swapaxes(-1, -2)
    return np.take_along_axis(signs, distances.argmin(-1), -1)


def _ridge(
    rng: np.random.Generator, train: Points, signs: Signs, points: Points, penalty: float, noise: float = 0
) -> Float[np.ndarray, "*runs samples"]:
    across = train.swapaxes(-1, -2)
    weights = np.linalg.solve(across @ train + penalty * np.eye(train.shape[-1]), across @ signs[..., None])
    return (points @ (weights + noise * rng.normal(size=weights.shape)))[..., 0]


LEARNERS: dict[str, Learner] = {
    "nearest neighbour": _neighbour,
    "ridge": functools.partial(_ridge, penalty=1),
    "noisy ridge": functools.partial(_ridge, penalty=1, noise=0.05),
}
_STEADIER: Learner = functools.partial(_ridge, penalty=30, noise=0.05)


def _draw(rng: np.random.Generator, count: int) -> tuple[Points, Signs]:
    signs = rng.choice([-1, 1], count)
    return rng.normal(size=(count, 10)) + 0.3 * signs[:, None], signs


def errors(
    rng: np.random.Generator, learner: Learner, data: tuple[Points, Signs], design: gb.Design
) -> Bool[np.ndarray, "k1 k2 n 2"]:
    """Each run's error on both samples of every row."""
    points, signs = data
    rows, trained = design.indices.reshape(len(design.indices), 1, -1), design.train_indices
    scores = learner(rng, points[trained], signs[trained], points[rows])
    return (scores * signs[rows] <= 0).reshape(*design.masks.shape, 2)


def true_gap(learner: Learner, draws: int = 20_000) -> float:
    """The mean gap over fresh training and test sets."""
    rng, gaps = np.random.default_rng(1), []
    for _ in range(draws // 500):
        design = gb.Design(np.arange(500 * N * 2).reshape(500, N, 2), np.zeros((500, 1, N), np.uint8))
        train, test = errors(rng, learner, _draw(rng, 500 * N * 2), design).mean((0, 1, 2))
        gaps.append(test - train)
    return float(np.mean(gaps))


def gap_coverage(
    learner: Learner, truth: float, pool_size: int, repeats: int, k2: int = K2
) -> tuple[float, float, float]:
    """The coverage of the gap's interval given the design, its mean width, and that given the masks alone."""
    rng, rows = np.random.default_rng([2, pool_size]), []
    for repeat in range(repeats):
        design = gb.draw_design(repeat, pool_size=pool_size, n=N, k1=K1, k2=k2)
        wrong = errors(rng, learner, _draw(rng, pool_size), design)
        report = gb.estimate(design, gb.stored_losses(wrong))
        low, high = report.gap_interval or (np.nan, np.nan)
        gaps = (np.diff(wrong.astype(int))[..., 0] * (1 - 2.0 * design.masks)).mean((1, 2))
        plain_margin = quantile(K1) * gaps.std(ddof=1) / np.sqrt(K1)
        rows.append([low <= truth <= high, high - low, abs(report.gap - truth) <= plain_margin])
    return tuple(np.mean(rows, 0))


def _unpaired_p_value(a: gb.Report, b: gb.Report, name: str) -> float:
    """A two-sample t-test from the reports' own intervals."""
    if name == "gap":
        values, intervals = [a.gap, b.gap], [a.gap_interval, b.gap_interval]
    else:
        values = [each.bounds[name].limit or 0.0 for each in (a, b)]
        intervals = [each.bounds[name].interval for each in (a, b)]
    errors = (np.array(intervals)[:, 1] - values) / quantile(a.k1)
    return float(2 * stdtr(2 * (a.k1 - 1), -abs(values[0] - values[1]) / np.linalg.norm(errors)))


def rejections(pool_size: int, repeats: int, k1: int = K1) -> dict[str, list[float]]:
    """How often p < 0.05: against other training seeds; and against a larger penalty, paired and unpaired."""
    rng, learner = np.random.default_rng([3, pool_size, k1]), LEARNERS["noisy ridge"]
    p_values: dict[str, list[list[float]]] = {}
    for repeat in range(repeats):
        data, design = _draw(rng, pool_size), gb.draw_design(repeat, pool_size=pool_size, n=N, k1=k1, k2=K2)
        first, again, other = (
            gb.estimate(design, gb.stored_losses(errors(rng, each, data, design)), seed=seed)
            for seed, each in enumerate([learner, learner, _STEADIER])
        )
        same, different = gb.compare(first, again), gb.compare(first, other)
        for name in ("gap", *first.bounds):
            found = [same[name].p_value, different[name].p_value, _unpaired_p_value(first, other, name)]
            p_values.setdefault(name, []).append(found)
    return {name: (np.array(values) < 0.05).mean(0).tolist() for name, values in p_values.items()}


def main(repeats: int = 300) -> None:
    """Prints the gap's coverage, and then how often a comparison rejects."""
    rows = []
    for name, learner in LEARNERS.items():
        truth = true_gap(learner)
        for size in (2.5, 4, 20):
            covered, width, uncorrected = gap_coverage(learner, truth, int(size * N), repeats)
            rows.append([name, f"{size}n", f"{covered:.1%}", f"{width:.3f}", f"{uncorrected:.1%}"])
    print_table(["learner", "pool", "covers (target: 92%)", "width", "with masks alone"], rows)
    rows = []
    for size in (4, 200):
        for name, shares in rejections(size * N, repeats).items():
            rows.append([f"{size}n", name, *(f"{share:.1%}" for share in shares)])
    print_table(["pool", "figure", "itself (target: 8%)", "another, paired", "another, unpaired"], rows)


if __name__ == "__main__":
    tyro.cli(main)
