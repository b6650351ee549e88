"""How far `seed` moves the limits of the same runs and the same tuples."""

from __future__ import annotations

from pathlib import Path

import numpy as np

import genbound_jax as gb
from benchmarks.learners import CASES, LEARNERS, losses_of
from benchmarks.measuring import show

K2, TABLES = 40, 2**16
BOUNDS = ("square_root", "binary_kl", "fast_rate")


def steadiness(seeds: int = 12) -> None:
    """The largest standard deviation over seeds of any core limit, at m = 3 and 4, as a share of its mean."""
    for case in (case for case in CASES if case.m > 2 and case.learner in ("network", "ridge")):
        learner, rng = LEARNERS[case.learner], np.random.default_rng(0)
        samples = learner.data(rng, 100 * learner.n, Path())
        design = gb.draw_design(0, pool_size=100 * learner.n, n=learner.n, k1=5, k2=K2)
        logits = np.asarray(gb.sweep(0, learner.fit, learner.predict, samples, design))
        labels = np.asarray(samples[1])[design.indices]
        for k1 in (1, 5):
            losses = losses_of(case, logits[:k1], labels[:k1])
            tuples = rng.random((TABLES // k1, learner.n)).argsort(1)[:, : case.m]
            reports = [
                gb.estimate(design.masks[:k1], losses, tuples=tuples, seed=seed) for seed in range(seeds)
            ]
            limits = np.array([[report.bounds[name].limit for name in BOUNDS] for report in reports])
            shares = limits.std(0, ddof=1) / limits.mean(0)
            name = f"{case.learner}, {case.loss}, {k1} x {K2}: {BOUNDS[shares.argmax()]}"
            show(name, 100 * shares.max(), "%", "2")
