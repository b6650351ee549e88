"""A grid of 20 learning rates through `vmap` and `estimate_grid`, beside the same `study`."""

from __future__ import annotations

import functools
import json
import sys
import time

import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

import genbound_jax as gb
from benchmarks.measuring import show
from benchmarks.versions import Figures, medians, run_once

_RATES = np.geomspace(0.01, 3, 20, dtype=np.float32)
_X = np.random.default_rng(0).standard_normal((1000, 20), np.float32)
_Y = (_X[:, 0] + _X[:, 1] > 0).astype(int)
_N = 100


def _fit(key: PRNGKeyArray, train: PyTree, rate: Float[Array, ""]) -> Float[Array, "20 2"]:
    gradient = jax.grad(lambda weights: gb.objectives.cross_entropy(train[0] @ weights, train[1]))
    start = jax.random.normal(key, (20, 2)) / 10
    return jax.lax.fori_loop(0, 30, lambda _, weights: weights - rate * gradient(weights), start)


def _predict(weights: Float[Array, "20 2"], samples: PyTree) -> Float[Array, "samples 2"]:
    return samples[0] @ weights


def _by_study() -> gb.Reports:
    return gb.study(0, (_fit, _predict), (_X, _Y), loss="zero_one", n=_N, params={"rate": _RATES})


def _by_vmap() -> gb.Reports:
    design = gb.draw_design(0, pool_size=len(_Y), n=_N)

    def outputs(rate: Float[Array, ""]) -> PyTree:
        return gb.functional.sweep(0, functools.partial(_fit, rate=rate), _predict, (_X, _Y), design)

    losses = gb.tuple_losses("zero_one", jax.jit(jax.vmap(outputs))(_RATES), _Y[design.indices])
    return gb.estimate_grid(design, losses, params={"rate": _RATES})


def _figures(route: str) -> Figures:
    """The seconds of one route, and the figures to quote of each report."""
    start = time.perf_counter()
    reports = {"study": _by_study, "vmap": _by_vmap}[route]()
    figures = {"seconds": time.perf_counter() - start}
    quoted = reports.to_frame()[["gap", "gap_high", "fast_rate_limit", "fast_rate_high"]]
    return figures | {f"figure {place}": value for place, value in enumerate(quoted.to_numpy().ravel())}


def grid(rounds: int = 3) -> None:
    """Each route in new processes, so that it also compiles."""
    turns = [[run_once(["-m", __name__, route]) for route in ("vmap", "study")] for _ in range(rounds)]
    ours, study = map(medians, zip(*turns, strict=True))
    for name, unit in (("seconds", "the call"), ("cpu", "the process's CPU")):
        title = f"{unit}: {ours[name]:.3g} s over {study[name]:.3g} in a study"
        show(title, ours[name] / study[name], "times", "at most 1")
    differences = [abs(ours[name] - study[name]) for name in ours if name.startswith("figure")]
    show("largest difference in a gap, a limit or an upper end", max(differences), "")


if __name__ == "__main__":
    gb.use_all_cores()
    print(json.dumps(_figures(sys.argv[1])))
