"""How often the 95% intervals cover the truth, on learners small enough to enumerate every mask."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator

import jax
import numpy as np
import tyro
from jaxtyping import Bool, Float, Int

import genbound_jax as gb
from benchmarks.truth import bounds_of, table_means
from genbound_jax.core.catalog import CORE, NamedMeans
from genbound_jax.exports.text import print_table

N = 12
MASKS = np.array(list(itertools.product((0, 1), repeat=N)), np.uint8)
Points = Float[np.ndarray, "n 2 2"]
Labels = Int[np.ndarray, "n 2"]
# For every mask and each of a few equally likely training seeds, the (training, test) loss of every tuple.
Losses = Bool[np.ndarray, "2 seeds masks *rows"]
Learner = Callable[[Points, Labels, np.random.Generator], Losses]


def _halves(values: np.ndarray) -> np.ndarray:
    return np.stack([values[np.arange(N), MASKS ^ role] for role in (0, 1)])


def _neighbour_labels(points: Points, labels: Labels) -> Int[np.ndarray, "2 masks n"]:
    x, y = _halves(points), _halves(labels)
    nearest = ((x[:, :, :, None] - x[0, :, None]) ** 2).sum(-1).argmin(-1)
    return np.take_along_axis(y[:1], nearest, -1)


def _nearest_neighbour(points: Points, labels: Labels, rng: np.random.Generator) -> Losses:
    return (_neighbour_labels(points, labels) != _halves(labels))[:, None]


def _pair_neighbour(points: Points, labels: Labels, rng: np.random.Generator) -> Losses:
    wrong = _nearest_neighbour(points, labels, rng)
    return wrong[..., None] != wrong[..., None, :]


def _class_means(points: Points, labels: Labels, rng: np.random.Generator, noise: float) -> Losses:
    x, signs = _halves(points), 2 * _halves(labels) - 1
    weights = (x[0] * signs[0, ..., None]).mean(1) + noise * rng.normal(size=(8 if noise else 1, 1, 2))
    return np.einsum("smd,rmnd->rsmn", weights, x) * signs[:, None] < 0


def _guessing(points: Points, labels: Labels, rng: np.random.Generator, rate: float) -> Losses:
    return np.stack([_halves(errors) for errors in rng.random((64, N, 2)) < rate], 1)


LEARNERS: dict[str, Learner] = {
    "nearest neighbour": _nearest_neighbour,
    "class means": functools.partial(_class_means, noise=0.0),
    "noisy class means": functools.partial(_class_means, noise=0.5),
    "nearest neighbour, m = 2": _pair_neighbour,
    "guessing": functools.partial(_guessing, rate=0.3),
    "rare errors": functools.partial(_guessing, rate=0.02),
}


def _true_means(losses: Losses) -> NamedMeans:
    """The means of one supersample over every mask and seed."""
    rows = np.array(list(itertools.permutations(range(N), losses.ndim - 3))).T
    train, test = losses[(slice(None),) * 3 + tuple(rows)].reshape(2, -1, rows.shape[1])
    tables = gb.bounds.count_tables(np.tile(MASKS[:, rows[0]], (losses.shape[1], 1)), train, test)
    return table_means(tables) | {"train_square": (train.mean(1) ** 2).mean()}


@functools.lru_cache(1)
def population(learner: Learner, size: int) -> tuple[list[Losses], list[NamedMeans]]:
    """Some supersamples, with the losses of every mask and the true means."""
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=(size, N, 2))
    losses = [
        learner(rng.normal(size=(N, 2, 2)) + 1.2 * (each[..., None] - 0.5), each, rng) for each in labels
    ]
    return losses, list(map(_true_means, losses))


def reports(
    learner: Learner, *, k1: int, k2: int, repeats: int, size: int = 40
) -> Iterator[tuple[gb.Report, dict[str, float]]]:
    """Reports of random runs, each with its true core bounds.

    Supersamples come from a population of `size`, and the truth is that of the population.
    """
    (losses, means), rng = population(learner, size), np.random.default_rng([k1, k2])
    of_population = bounds_of(jax.tree.map(lambda *each: np.mean(each), *means))
    for repeat in range(repeats):
        chosen, half = rng.integers(size, size=k1), rng.integers(len(MASKS), size=(k1, k2 // 2))
        runs = np.hstack([half, len(MASKS) - 1 - half])
        drawn = []
        for supersample, masks in zip(chosen, runs, strict=True):
            seeds = rng.integers(losses[supersample].shape[1], size=k2)
            drawn.append(losses[supersample][:, seeds, masks])
        train, test = np.stack(drawn, 1)
        design = gb.Design(np.arange(k1 * N * 2).reshape(k1, N, 2), MASKS[runs])
        report = gb.estimate(design, gb.stored_losses(train=train, test=test), seed=repeat)
        yield report, of_population


def study(
    learner: Learner, *, k1: int, k2: int, repeats: int, size: int = 40
) -> tuple[dict[str, float], dict[str, float]]:
    """The coverage and the mean width of each core bound's interval, over some `reports`."""
    hits, widths = [], []
    for report, of_bounds in reports(learner, k1=k1, k2=k2, repeats=repeats, size=size):
        truth = np.array([of_bounds[name] for name in CORE])
        low, high = np.array([report.bounds[name].interval for name in CORE]).T
        hits.append((low - 1e-6 <= truth) & (truth <= high + 1e-6))
        widths.append(high - low)
    return dict(zip(CORE, np.mean(hits, 0), strict=True)), dict(zip(CORE, np.mean(widths, 0), strict=True))


def main(repeats: int = 400) -> None:
    """Prints each bound's coverage, and in brackets its interval's mean width."""
    rows, least = [], 1.0
    for (name, learner), k1, k2 in itertools.product(LEARNERS.items(), (1, 5), (30, 100)):
        covered, widths = study(learner, k1=k1, k2=k2, repeats=repeats)
        rows.append(
            [name, str(k1), str(k2), *(f"{covered[bound]:.1%} ({widths[bound]:.3f})" for bound in CORE)]
        )
        least = min(least, *covered.values())
    print_table(["learner", "k1", "k2", *CORE], rows)
    print(f"Least coverage: {least:.1%}. Target: 93%.")


if __name__ == "__main__":
    tyro.cli(main)
