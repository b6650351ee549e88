"""Certificates for one model: how often they hold and how tight they are, and the time for all pairs."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Shaped

import genbound_jax as gb
from benchmarks.measuring import seconds, show, show_memory
from genbound_jax.certificates.confidence import Histogram, clopper_pearson

_DATA_SETS, _RESAMPLES, _DELTA = 200, 200, 0.05


class Problem(NamedTuple):
    """A loss over two samples that are uniform on [0, 1], and its true risk."""

    name: str
    n: int
    risk: float
    of_two: Callable[[np.ndarray, np.ndarray], np.ndarray]


PROBLEMS = (
    Problem("rare errors", 200, 1 - 0.99**2, lambda a, b: (a < 0.01) | (b < 0.01)),
    Problem("either member is bad", 400, 1 - 0.7**2, lambda a, b: (a < 0.3) | (b < 0.3)),
    Problem("real-valued", 400, 0.25, lambda a, b: a * b),
)


def _as_if_independent(losses: Shaped[np.ndarray, "n n"]) -> float:
    """The binomial bound that takes every pair for a sample of its own."""
    pairs = losses[np.triu_indices(len(losses), 1)]
    return clopper_pearson(Histogram(np.array([1 - pairs.mean(), pairs.mean()])), len(pairs), _DELTA)


def _bootstrap(losses: Shaped[np.ndarray, "n n"], rng: np.random.Generator) -> float:
    """The percentile bootstrap over samples, without the pairs of a sample with its own copies."""
    n = len(losses)
    copies = rng.multinomial(n, np.full(n, 1 / n), _RESAMPLES).astype(float)
    distinct = 1 - np.eye(n)

    def total(values: Shaped[np.ndarray, "n n"]) -> Float[np.ndarray, " resamples"]:
        return ((copies @ (values * distinct)) * copies).sum(1)

    return float(np.quantile(total(losses) / total(distinct), 1 - _DELTA))


def _uppers(problem: Problem, rng: np.random.Generator) -> dict[str, float]:
    values = rng.random(problem.n, np.float32)
    losses = problem.of_two(values[:, None], values)
    certificate = gb.certify(gb.tuple_losses(lambda pair: problem.of_two(*pair), values, m=2))
    return {
        "certify": certificate.upper,
        "independent tuples": _as_if_independent(losses),
        "bootstrap": _bootstrap(losses, rng),
    }


def certificate_coverage() -> None:
    """The share of data sets in which each 95% upper bound holds, and its mean over the true risk."""
    rng = np.random.default_rng(0)
    for problem in PROBLEMS:
        found = [_uppers(problem, rng) for _ in range(_DATA_SETS)]
        for method in found[0]:
            uppers = np.array([each[method] for each in found])
            tightness = f"%; {uppers.mean() / problem.risk:.2f} x the risk"
            target = "95" if method == "certify" else ""
            show(f"{problem.name}: {method}", 100 * np.mean(uppers >= problem.risk), tightness, target)


def certificate_pairs() -> None:
    """All pairs of 20,000 embeddings of width 128, compilation included, beside blocks of them in NumPy."""
    rng = np.random.default_rng(0)
    labels = rng.integers(100, size=20_000)
    embeddings = rng.standard_normal((100, 128), np.float32)[labels]
    embeddings += 1.5 * rng.standard_normal(embeddings.shape, np.float32)
    risks = {}

    def certify() -> None:
        found = gb.certify(gb.tuple_losses("pair", embeddings, labels, thresholds=0.2))
        assert found.tuples == 20_000 * 19_999
        risks["certify"] = found.risk

    def in_numpy() -> None:
        unit = embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)
        wrong = 0
        for rows in np.split(np.arange(20_000), 40):
            wrong += int(np.count_nonzero((unit[rows] @ unit.T >= 0.2) != (labels[rows, None] == labels)))
        risks["numpy"] = wrong / (20_000 * 19_999)

    show("certify, 400 million pairs", seconds(certify), "s", "10")
    show_memory("1")
    show("NumPy, the risk alone", seconds(in_numpy), "s")
    show("difference between the two risks", abs(risks["certify"] - risks["numpy"]), "")
