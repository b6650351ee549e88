"""What the limits add to the time and the memory of a report."""

from __future__ import annotations

import functools
import statistics
import time
import tracemalloc
from collections.abc import Callable
from unittest import mock

import numpy as np

import genbound_jax as gb
from benchmarks.measuring import show
from genbound_jax.estimation import estimate
from genbound_jax.losses.recipe import TupleLosses
from genbound_jax.uncertainty import assessment as uncertainty

K1, K2, N = 5, 40, 100


def _processor_seconds(work: Callable[[], object]) -> float:
    work()
    times = []
    for _ in range(5):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return statistics.median(times)


def _peak_megabytes(work: Callable[[], object]) -> float:
    work()
    tracemalloc.start()
    work()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak / 1e6


def limit() -> None:
    """Times the step that holds the fit, with it and without, on random runs, whose tables all differ."""
    rng, design = np.random.default_rng(0), gb.draw_design(0, pool_size=10**6, n=N, k1=K1, k2=K2)
    embeddings, labels = rng.standard_normal((K1, K2, N, 2, 4), np.float32), rng.integers(5, size=(K1, N, 2))

    def assessment(losses: TupleLosses, tuples: int) -> Callable[[], object]:
        with mock.patch.object(estimate, "assess", wraps=uncertainty.assess) as assess:
            gb.estimate(design, losses, tuples=tuples, grid=5)
        return functools.partial(uncertainty.assess, *assess.call_args.args)

    cases = {
        "0/1 loss, m = 1": gb.stored_losses(embeddings[..., 0] > 0.5),
        "0/1 loss, m = 3": gb.tuple_losses("triplet", embeddings, labels),
        "real loss, m = 2": gb.tuple_losses(
            lambda pair: abs(pair[0, 0] * pair[1, 0]).clip(max=1), embeddings, m=2
        ),
    }
    for name, losses in cases.items():
        work = assessment(losses, 10**4)
        with mock.patch.object(uncertainty, "enough_to_fit", return_value=False):
            without = _processor_seconds(work)
        show(f"time added, {name}", _processor_seconds(work) - without, "s of one core", "0.3")
    for tuples in (10**4, 10**5, 9 * 10**5):
        work = assessment(cases["0/1 loss, m = 3"], tuples)
        show(f"peak memory of limits and intervals, {tuples:,} tuples", _peak_megabytes(work), "MB")
