"""Tuning learners whose errors are independent at known rates, on so many rows that only the fit can err."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from jaxtyping import Float

import genbound_jax as gb
from benchmarks.truth import bounds_of, table_means
from genbound_jax.core.catalog import FURTHER

N, K2 = 8000, 20
ByRow = Float[np.ndarray, " n"]
# From each row's hardness, between 0 and 1, to the error rates of its samples in training and held out.
RATES: dict[str, Callable[[ByRow], tuple[ByRow, ByRow]]] = {
    "a weak leak in every row": lambda hardness: (0.3 * hardness, 0.45 * hardness),
    "a strong leak in a few rows": lambda hardness: (0.1 + 0 * hardness, 0.1 + 0.7 * hardness**12),
    "rare errors, all held out": lambda hardness: (0 * hardness, 0.3 * hardness**30),
    "rare errors, half of them leaks": lambda hardness: (0.1 * hardness**8, 0.3 * hardness**8),
}


def report(name: str, seed: int) -> tuple[gb.Report, dict[str, float]]:
    """A report of 1 x 20 runs, and the true bounds."""
    train, test = RATES[name](np.linspace(0, 1, N))
    at_zero = np.array([1 - train, train])[:, None] * np.array([1 - test, test])
    laws = gb.bounds.Tables(np.array([at_zero, at_zero.swapaxes(0, 1)]), np.array([0.0, 1.0]))
    truth = bounds_of(table_means(laws, FURTHER), FURTHER)

    rng = np.random.default_rng(seed)
    leading = rng.random((K2 // 2, N)) < 0.5
    losses = gb.stored_losses(train=rng.random((K2, N)) < train, test=rng.random((K2, N)) < test)
    return gb.estimate(np.concatenate([leading, ~leading]), losses, bounds="all", seed=seed), truth
