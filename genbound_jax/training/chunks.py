"""Running a design's runs a chunk at a time: `vmap` within a device, `shard_map` across devices."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.extend
import numpy as np
from jaxtyping import Array, Int, PyTree, UInt8, UInt32

from genbound_jax import devices
from genbound_jax.arrays import check_count
from genbound_jax.design import Design, key_words
from genbound_jax.training.program import Program, Result

_CPU_BYTES, _CPU_RUNS = 2**30, 32


class Chunk(NamedTuple):
    """Finished runs, each named by (supersample, mask). Every leaf of `result` starts with the run axis."""

    runs: Int[np.ndarray, "runs 2"]
    result: Result


Shared = tuple[UInt32[Array, " 2"], Program, PyTree]


@jax.jit
def _one_run(
    shared: Shared, run: Int[Array, " 2"], indices: Int[Array, "n 2"], mask: UInt8[Array, " n"]
) -> Result:
    words, program, data = shared
    # A run's key depends on its place in the design alone, not on chunks, devices, k1 or k2.
    key = jax.random.fold_in(jax.random.fold_in(jax.random.wrap_key_data(words), run[0]), run[1])
    return program.run(key, data, indices, mask)


def _many_runs(shared: Shared, items: tuple[Array, Array, Array]) -> Result:
    return jax.vmap(_one_run, (None, 0, 0, 0))(shared, *items)


def _bytes(jaxpr: Any) -> int:
    """The size of every value that a program computes, with loop bodies counted once. Peak use is less."""
    values = (value.aval for equation in jaxpr.eqns for value in equation.outvars)
    own = sum(math.prod(value.shape) * value.dtype.itemsize for value in values if hasattr(value, "shape"))
    return own + sum(map(_bytes, jax.extend.core.subjaxprs(jaxpr)))


def _automatic_size(run_bytes: int, runs: int) -> int:
    """As many runs a device as fit, evened out so that the last chunk is not mostly padding."""
    if devices.on_cpu():
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 2**33
        most = min(_CPU_RUNS, min(_CPU_BYTES, memory // (2 * jax.local_device_count())) // run_bytes)
    else:
        most = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 2**33) // run_bytes
    each = math.ceil(runs / jax.device_count())
    return math.ceil(each / math.ceil(each / max(devices.least_over_hosts(most), 1)))


def _is_out_of_memory(error: Exception) -> bool:
    text = str(error).lower()
    return isinstance(error, MemoryError) or "resource_exhausted" in text or "out of memory" in text


def _without_padding(result: Result, runs: int, n: int) -> Result:
    result = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:runs], result)
    return result._replace(outputs=jax.tree.map(lambda leaf: leaf[:, :, :n], result.outputs))


def run_chunks(
    key: Any,
    program: Program,
    data: PyTree,
    design: Design,
    *,
    runs: Int[np.ndarray, "runs 2"] | None = None,
    chunk_size: int | None = None,
    rows: int | None = None,
) -> Iterator[Chunk]:
    """Yields the results of `runs` (default: all), `chunk_size` a device at a time.

    `rows` pads every supersample by repeating rows, so that a program which takes n as an argument is
    compiled once for many n.
    """
    k1, k2, n = design.masks.shape
    pending = np.argwhere(np.ones((k1, k2))) if runs is None else runs
    padded = np.arange(rows or n) % n
    shared = devices.replicate((key_words(key), program, data))

    def items(runs: Int[np.ndarray, "*batch 2"]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        i, j = runs[..., 0], runs[..., 1]
        return runs.astype(np.int32), design.indices[i][..., padded, :], design.masks[i, j][..., padded]

    if chunk_size is None:
        traced = jax.make_jaxpr(_one_run)(shared, *items(np.zeros(2, int)))
        chunk_size = _automatic_size(_bytes(traced.jaxpr), k1 * k2)
    check_count("chunk_size", chunk_size, 1)
    chunk_size = min(chunk_size, math.ceil(k1 * k2 / jax.device_count()))
    while len(pending):
        chosen = pending[: chunk_size * jax.device_count()]
        filled = np.resize(chosen, (jax.device_count(), chunk_size, 2))
        try:
            result = devices.to_host(devices.spread(_many_runs, shared, items(filled)))
        except (jax.errors.JaxRuntimeError, MemoryError) as error:
            if not _is_out_of_memory(error):
                raise
            if chunk_size == 1:
                raise MemoryError("One run does not fit in memory. Use a smaller batch or model.") from error
            chunk_size //= 2
            warnings.warn(f"Out of memory. Going on with {chunk_size} runs a device.", RuntimeWarning, 2)
            continue
        yield Chunk(chosen, _without_padding(result, len(chosen), n))
        pending = pending[len(chosen) :]
