"""Clocks, peak memory and one way to print a figure."""

from __future__ import annotations

import contextlib
import gc
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from unittest import mock

import jax

from genbound_jax import devices


@contextlib.contextmanager
def as_on_an_accelerator() -> Iterator[None]:
    """Takes the accelerator's side of every branch, on whichever device there is."""
    jax.clear_caches()
    try:
        with mock.patch.object(devices, "on_cpu", return_value=False):
            yield
    finally:
        jax.clear_caches()


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    """The median wall time of `work`, waiting for the devices."""
    times = []
    for _ in range(repeats):
        gc.collect()  # Earlier tracing leaves garbage, whose collection would fall in some timing by chance.
        start = time.perf_counter()
        jax.block_until_ready(work())
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def warm_seconds(work: Callable[[], object], repeats: int = 3) -> float:
    """The same after one call, which compiles."""
    seconds(work)
    return seconds(work, repeats)


def peak_gigabytes(who: int = resource.RUSAGE_SELF) -> float:
    """The most host memory that this process, or its children, held at once."""
    return resource.getrusage(who).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def show(name: str, value: float, unit: str, target: str = "") -> None:
    """One line of the output."""
    print(f"  {name:58}{value:10.3g} {unit:22}{target and f'target: {target}'}".rstrip(), flush=True)


def show_memory(target: str = "") -> None:
    """The peak on the host and, where there is one, on the accelerator."""
    show("peak memory, inputs included", peak_gigabytes(), "GB", target)
    if jax.default_backend() != "cpu":
        show(
            "peak accelerator memory",
            (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0) / 1e9,
            "GB",
        )
