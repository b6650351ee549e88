"""What a folder costs a sweep, and how a looped sweep uses the cores."""

from __future__ import annotations

import functools
import statistics
import tempfile
import time

import jax
import joblib
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

import genbound_jax as gb
from benchmarks.measuring import seconds, show
from genbound_jax.models.small import MLP

_LABELS = np.arange(1000) % 5
_DATA = (np.random.default_rng(0).normal(np.eye(5)[_LABELS], 0.5).astype(np.float32), _LABELS)
_MODEL, _OPTIMIZER = MLP(classes=5), optax.adam(0.01)


def _predict(params: PyTree, samples: PyTree) -> Float[Array, "samples classes"]:
    outputs: PyTree = _MODEL.apply(params, samples[0])
    return outputs["logits"]


def _fit(key: PRNGKeyArray, train: PyTree) -> PyTree:
    def step(_: int, state: PyTree) -> PyTree:
        params, moments = state
        gradient = jax.grad(lambda each: gb.objectives.cross_entropy(_predict(each, train), train[1]))(params)
        updates, moments = _OPTIMIZER.update(gradient, moments)
        return optax.apply_updates(params, updates), moments

    params = _MODEL.init(key, train[0])
    return jax.lax.fori_loop(0, 200, step, (params, _OPTIMIZER.init(params)))[0]


def store() -> None:
    """200 MLPs of 200 full-batch steps at n = 100. Both sides are compiled already, and take turns."""
    design = gb.draw_design(0, pool_size=1000, n=100)
    sweep = functools.partial(gb.sweep, 0, _fit, _predict, _DATA, design, progress=False)
    sweep()
    pairs = []
    for _ in range(21):
        with tempfile.TemporaryDirectory() as folder:
            pairs.append((seconds(sweep), seconds(functools.partial(sweep, out=folder))))
    in_memory, stored = (statistics.median(times) for times in zip(*pairs, strict=True))
    show("sweep of 200 MLPs, in memory", in_memory, "s")
    show("the same into a new folder", stored, "s")
    show("added, median of 21 pairs", 100 * statistics.median(b / a - 1 for a, b in pairs), "%", "under 5")


def looped() -> None:
    """120 fits, each of which keeps a core busy for 50 ms, into a folder."""

    def fit(seed: int, train: PyTree) -> float:
        end = time.thread_time() + 0.05
        while time.thread_time() < end:
            sum(range(1000))
        return float(train[0].mean())

    design = gb.draw_design(0, pool_size=1000, n=100, k1=3)

    def rate(workers: int) -> float:
        with tempfile.TemporaryDirectory() as folder, joblib.parallel_config(n_jobs=workers):
            arguments = (0, fit, lambda mean, samples: samples[0] - mean, _DATA, design)
            return 120 / seconds(lambda: gb.sweep(*arguments, jit=False, out=folder, progress=False))

    one, first, later = rate(1), rate(-1), rate(-1)
    show("one core", one, "fits a second")
    show(f"{joblib.cpu_count()} cores", later, "fits a second")
    show("ratio", later / one, "times", "at least 1.7 on 2 cores")
    show("ratio in the first sweep, which starts the workers", first / one, "times")
