"""Ten times the runs or the sampled tuples: the growth of time, and of memory beyond inputs and outputs."""

from __future__ import annotations

import concurrent.futures
import multiprocessing

import genbound_jax as gb
from benchmarks.counting import estimator
from benchmarks.measuring import peak_gigabytes, show, warm_seconds
from benchmarks.training import trainer

_RUN_BYTES = 100 * 2 * 16 * 4


def _measure(kind: str, factor: int) -> tuple[float, float]:
    gb.use_all_cores()
    runs = 200 * (1 if kind == "sampled tuples" else factor)
    if kind == "runs trained":
        work = trainer(runs)
    else:
        work = estimator(
            "npair", 4, 100, runs, 16, tuples=200_000 * (factor if kind == "sampled tuples" else 1)
        )
    return warm_seconds(work), peak_gigabytes() - runs * _RUN_BYTES / 1e9


def scaling() -> None:
    """Each size runs in a new process, since a peak never falls."""
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for kind in ("runs trained", "runs counted", "sampled tuples"):
            (time, memory), (later_time, later_memory) = pool.map(_measure, [kind] * 2, (1, 10))
            show(
                f"ten times the {kind}: {time:.2f} s to {later_time:.2f} s", later_time / time, "times", "11"
            )
            show(
                f"  other memory: {memory:.2f} GB to {later_memory:.2f} GB",
                later_memory / memory,
                "times",
                "1",
            )
