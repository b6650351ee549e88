"""Prints some figures as JSON. It works with every release, so it imports no other benchmark."""

from __future__ import annotations

import collections
import functools
import json
import statistics
import sys
import time
import timeit
from collections.abc import Callable
from unittest import mock

import jax
import numpy as np
from jax._src.interpreters.pxla import ExecuteReplicated
from jaxtyping import Array, Bool, Float, Int, PyTree

import genbound_jax as gb
from genbound_jax import devices


def _soft_pair(vectors: Float[Array, "2 d"], labels: Int[Array, " 2"]) -> Float[Array, ""]:
    return jax.nn.sigmoid((2 * (labels[0] != labels[1]) - 1) * (vectors[0] @ vectors[1]))


def _out_of_order(vectors: Float[Array, "3 d"], labels: Int[Array, " 3"]) -> Bool[Array, ""]:
    return vectors[0] @ vectors[1] < vectors[0] @ vectors[2]


def _estimator(
    loss: str | Callable[..., Array], m: int, n: int, k2: int, d: int, bounds: str = "core"
) -> Callable[[], gb.Report]:
    rng, masks = np.random.default_rng(0), gb.draw_design(0, pool_size=2 * n, n=n, k1=5, k2=k2).masks
    vectors, labels = rng.standard_normal((5, k2, n, 2, d), np.float32), rng.integers(5, size=(5, n, 2))
    losses = gb.tuple_losses(loss, vectors, labels, m=m)
    return functools.partial(gb.estimate, masks, losses, tuples="all", bounds=bounds)


def estimates() -> dict[str, float]:
    """The median seconds of each kind of report, in 5 x 40 runs."""
    times = {}
    for n in (200, 600):
        works = {
            f"a real-valued loss of one's own, n = {n}": _estimator(_soft_pair, 2, n, 40, 16),
            f"pairs with every bound, n = {n}": _estimator("pair", 2, n, 40, 16, "all"),
        }
        for name, work in works.items():
            times[name] = statistics.median(timeit.repeat(work, number=1, repeat=4 if n == 200 else 2)[1:])
    return times


def host_work() -> dict[str, float]:
    """Programs started, arrays moved either way, and the calling thread's time, for 10^8 triples."""
    counts: collections.Counter[str] = collections.Counter()
    execute, upload, download = ExecuteReplicated.__call__, jax.make_array_from_callback, jax.device_get

    def counted(name: str, function: Callable[..., PyTree], leaves: bool = False) -> Callable[..., PyTree]:
        def call(*arguments: PyTree) -> PyTree:
            counts[name] += len(jax.tree.leaves(arguments)) if leaves else 1
            return function(*arguments)

        return call

    work = _estimator(_out_of_order, 3, 465, 8, 1)
    with mock.patch.object(devices, "on_cpu", lambda: False):
        # Without its fast path, JAX starts every program from Python, where it can be counted.
        with (
            mock.patch("jax._src.pjit._get_fastpath_data", return_value=None),
            mock.patch("jax._src.interpreters.pxla.MeshExecutable.create_cpp_call", return_value=None),
            mock.patch.object(ExecuteReplicated, "__call__", counted("dispatches", execute)),
            mock.patch.object(jax, "make_array_from_callback", counted("transfers", upload)),
            mock.patch.object(jax, "device_get", counted("transfers", download, leaves=True)),
        ):
            work()
        start = time.thread_time()
        work()
    return {**counts, "seconds": time.thread_time() - start}


if __name__ == "__main__":
    gb.use_all_cores()
    print(json.dumps({"estimates": estimates, "host_work": host_work}[sys.argv[1]]()))
