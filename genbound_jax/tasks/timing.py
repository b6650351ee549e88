"""The estimate of a task's time, from its operations and this machine's rate of matrix products."""

from __future__ import annotations

import time

import jax
import jax.numpy as jnp
import numpy as np

from genbound_jax import devices


def _square(_: None, matrix: jax.Array) -> jax.Array:
    return jnp.matmul(matrix, matrix)[0, 0:1] + jnp.matmul(matrix, matrix.T).max()


def _operations_a_second() -> float:
    side = 512 if devices.on_cpu() else 4096
    matrices, times = np.ones((jax.device_count(), side, side), np.float32), []
    for _ in range(4):
        start = time.perf_counter()
        devices.to_host(devices.spread(_square, None, matrices))
        times.append(time.perf_counter() - start)
    return len(matrices) * 4 * side**3 / min(times)


def estimated_time(operations: float, cells: int) -> str:
    """In words, with an allowance for compiling and measuring."""
    seconds = operations / _operations_a_second() + 5 + cells
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(round(seconds / 10), 1) * 10} seconds"
