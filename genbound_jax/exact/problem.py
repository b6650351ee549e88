"""A finite learning problem, checked and sized before anything is enumerated."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from genbound_jax.support.arrays import ArrayInput, as_numbers, check_count, ranks

_KEYS = ("n", "m", "mu", "loss_table", "algorithm_table")
_MAX_ROWS = 20
_MAX_CELLS = 2**26
_MAX_WORK = 2**33


class Problem(NamedTuple):
    """The tables of a problem, with every supersample that it can draw and that supersample's weight.

    Attributes:
        n: the size of a training set.
        m: the number of samples in a loss.
        mu: the probability of each sample value.
        levels: the distinct losses, in rising order.
        level_table: the number of the level of each hypothesis's loss on each tuple of values.
        algorithm: the probability of each hypothesis, given the training set.
        supersamples: the sample values of each supersample.
        weights: the probability of each supersample.
        fixed: whether there is just one supersample, which the user gave.
    """

    n: int
    m: int
    mu: Float[np.ndarray, " values"]
    levels: Float[np.ndarray, " levels"]
    level_table: Int[np.ndarray, "hypotheses value_tuples"]
    algorithm: Float[np.ndarray, "training_sets hypotheses"]
    supersamples: Int[np.ndarray, "supersamples n 2"]
    weights: Float[np.ndarray, " supersamples"]
    fixed: bool

    def select(self, rows: Int[np.ndarray, "batch rows 2"]) -> Int[np.ndarray, "batch masks"]:
        """The lexicographic index of the values that each mask selects from `rows`."""
        count = rows.shape[1]
        placed = rows * len(self.mu) ** np.arange(count)[::-1, None]
        masks = digits(2, count).T
        return placed[..., 0] @ (1 - masks) + placed[..., 1] @ masks


def digits(base: int, count: int) -> Int[np.ndarray, "sequences count"]:
    """All sequences of `count` digits, in lexicographic order."""
    return np.arange(base**count)[:, None] // base ** np.arange(count)[::-1] % base


def _unit_numbers(problem: Mapping[str, ArrayInput], name: str, axes: int) -> Float[np.ndarray, "..."]:
    numbers = as_numbers(problem[name], name).astype(float)
    if numbers.ndim != axes or not numbers.size or not ((numbers >= 0) & (numbers <= 1)).all():
        raise ValueError(f"{name} must be a {'list' if axes == 1 else 'table'} of numbers in [0, 1].")
    return numbers


def _probabilities(problem: Mapping[str, ArrayInput], name: str, axes: int) -> Float[np.ndarray, "..."]:
    numbers = _unit_numbers(problem, name, axes)
    sums = numbers.sum(-1, keepdims=True)
    if not np.allclose(sums, 1, rtol=0, atol=1e-6):
        raise ValueError(f"{'Each row of ' if axes == 2 else ''}{name} must sum to 1. Normalise it.")
    return numbers / sums


def _is_small_enough(n: int, m: int, values: int, hypotheses: int, levels: int, *, fixed: bool) -> bool:
    """Whether enumeration fits in memory and ends in minutes. Work is counted in operations on one number."""
    if n > _MAX_ROWS:
        return False
    supersamples = 1 if fixed else values ** (2 * n)
    cells = supersamples * 2**n * hypotheses
    work_a_tuple = 8 * cells + 300 * levels**2 + 100_000
    work_a_subset = cells + values**n * hypotheses + 10_000
    work = math.perm(n, m) * work_a_tuple + 2**n * work_a_subset
    return cells <= _MAX_CELLS and work <= _MAX_WORK


def _check_shape(name: str, table: Float[np.ndarray, "rows columns"], shape: tuple[int, int]) -> None:
    if table.shape != shape:
        raise ValueError(f"{name} has shape {table.shape}, but n, m and mu need {shape}.")


def _supersamples(
    given: ArrayInput | None, mu: Float[np.ndarray, " values"], n: int
) -> tuple[Int[np.ndarray, "supersamples n 2"], Float[np.ndarray, " supersamples"]]:
    """Every supersample with its probability, or else the given one alone."""
    if given is None:
        supersamples = digits(len(mu), 2 * n).reshape(-1, n, 2)
        return supersamples, mu[supersamples].prod((1, 2))
    fixed = as_numbers(given, "supersample")
    if fixed.shape != (n, 2) or not np.isin(fixed, range(len(mu))).all():
        raise ValueError(f"supersample must be {n} rows of 2 sample values from 0 to {len(mu) - 1}.")
    return fixed.astype(int)[None], np.ones(1)


def parse_problem(problem: Mapping[str, ArrayInput], supersample: ArrayInput | None) -> Problem:
    """Checks a problem as users write it, and refuses one that is too large to enumerate."""
    if missing := [key for key in _KEYS if not isinstance(problem, Mapping) or key not in problem]:
        raise ValueError(f"The problem lacks {', '.join(missing)}. It needs the keys {', '.join(_KEYS)}.")
    n, m = problem["n"], problem["m"]
    check_count("n", n, 1)
    check_count("m", m, 1, n)
    mu = _probabilities(problem, "mu", 1)
    losses = _unit_numbers(problem, "loss_table", 2)
    values, hypotheses = len(mu), len(losses)
    levels = np.unique(losses)
    fixed = supersample is not None
    if not _is_small_enough(n, m, values, hypotheses, len(levels), fixed=fixed):
        raise ValueError(
            f"n = {n} and m = {m}, with {values} sample values and {hypotheses} hypotheses, are too large to "
            "enumerate. Shrink the problem, or sample it with `estimate`."
        )

    algorithm = _probabilities(problem, "algorithm_table", 2)
    _check_shape("loss_table", losses, (hypotheses, values**m))
    _check_shape("algorithm_table", algorithm, (values**n, hypotheses))
    supersamples, weights = _supersamples(supersample, mu, n)
    level_table = ranks(losses).astype(int)
    return Problem(n, m, mu, levels, level_table, algorithm, supersamples, weights, fixed)
