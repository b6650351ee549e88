"""A finite learning problem, checked and sized before anything is enumerated."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from genbound_jax.support.arrays import ArrayInput, as_numbers, check_count, ranks

_KEYS = ("n", "m", "mu", "loss_table", "algorithm_table")
_MAX_CELLS = 2**26
_MAX_WORK = 2**33


class Problem(NamedTuple):
    """The tables of a problem, with every supersample that it can draw and that supersample's weight."""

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


def _table(problem: Mapping[str, Any], name: str, rank: int) -> Float[np.ndarray, "..."]:
    table = as_numbers(problem[name], name).astype(float)
    if table.ndim != rank or not table.size or not ((table >= 0) & (table <= 1)).all():
        raise ValueError(f"{name} must be a {'list' if rank == 1 else 'table'} of numbers in [0, 1].")
    if name == "loss_table":
        return table
    if not np.allclose(table.sum(-1), 1, rtol=0, atol=1e-6):
        raise ValueError(f"{'Each row of ' if rank == 2 else ''}{name} must sum to 1. Normalise it.")
    return table / table.sum(-1, keepdims=True)


def parse_problem(problem: Mapping[str, Any], supersample: ArrayInput | None) -> Problem:
    """Checks a problem as users write it, and refuses one that is too large to enumerate."""
    if missing := [key for key in _KEYS if not isinstance(problem, Mapping) or key not in problem]:
        raise ValueError(f"The problem lacks {', '.join(missing)}. It needs the keys {', '.join(_KEYS)}.")
    n, m = problem["n"], problem["m"]
    check_count("n", n, 1)
    check_count("m", m, 1, n)
    mu, losses = _table(problem, "mu", 1), _table(problem, "loss_table", 2)
    values, hypotheses, levels = len(mu), len(losses), np.unique(losses)
    too_large = ValueError(
        f"n = {n} and m = {m}, with {values} sample values and {hypotheses} hypotheses, are too large to "
        "enumerate. Shrink the problem, or sample it with `estimate`."
    )
    if n > 20:
        raise too_large
    cells = (values ** (2 * n) if supersample is None else 1) * 2**n * hypotheses
    passes = math.perm(n, m) * (8 * cells + 300 * len(levels) ** 2 + 100_000)
    if cells > _MAX_CELLS or passes + 2**n * (cells + values**n * hypotheses + 10_000) > _MAX_WORK:
        raise too_large
    algorithm = _table(problem, "algorithm_table", 2)
    for name, table, shape in (
        ("loss_table", losses, (hypotheses, values**m)),
        ("algorithm_table", algorithm, (values**n, hypotheses)),
    ):
        if table.shape != shape:
            raise ValueError(f"{name} has shape {table.shape}, but n, m and mu need {shape}.")
    if supersample is None:
        supersamples = digits(values, 2 * n).reshape(-1, n, 2)
        weights = mu[supersamples].prod((1, 2))
    else:
        fixed = as_numbers(supersample, "supersample")
        if fixed.shape != (n, 2) or not np.isin(fixed, range(values)).all():
            raise ValueError(f"supersample must be {n} rows of 2 sample values from 0 to {values - 1}.")
        supersamples, weights = fixed.astype(int)[None], np.ones(1)
    level_table = ranks(losses).astype(int)
    return Problem(n, m, mu, levels, level_table, algorithm, supersamples, weights, supersample is not None)
