"""Filling a store with runs, a chunk at a time: `vmap` within a device, `shard_map` across devices."""

from __future__ import annotations

import functools
import math
import os
import warnings
from collections.abc import Callable, Iterator

import jax
import jax.extend
import numpy as np
from jaxtyping import Int, PyTree

from genbound_jax import devices
from genbound_jax.arrays import check_count
from genbound_jax.design import Design, Key, key_words
from genbound_jax.storage.files import Arrays
from genbound_jax.storage.store import MemoryStore, Store
from genbound_jax.training.program import Place, Program, Result, Shared, one_run

_CPU_BYTES, _CPU_RUNS = 2**30, 32
_traced_once = jax.jit(one_run)  # Sizing a run and training it share one trace.


def _many_runs(shared: Shared, places: Place) -> Result:
    return jax.vmap(_traced_once, (None, 0))(shared, places)


def _places(design: Design, runs: Int[np.ndarray, "*batch 2"], rows: int) -> Place:
    """Rows past the last one repeat the first ones."""
    supersamples, masks = runs[..., 0], runs[..., 1]
    padded = np.arange(rows) % design.masks.shape[2]
    indices = design.indices[supersamples][..., padded, :]
    return Place(runs.astype(np.int32), indices, design.masks[supersamples, masks][..., padded])


def _bytes(jaxpr: jax.extend.core.Jaxpr) -> int:
    """The size of every value that a program computes, with loop bodies counted once. Peak use is less."""
    values = (value.aval for equation in jaxpr.eqns for value in equation.outvars)
    arrays = [value for value in values if isinstance(value, jax.core.ShapedArray)]
    own = sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)
    return own + sum(map(_bytes, jax.extend.core.subjaxprs(jaxpr)))


def _room() -> int:
    """The bytes that one device's runs may take."""
    if not devices.on_cpu():
        return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 2**33)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 2**33
    return min(_CPU_BYTES, memory // (2 * jax.local_device_count()))


def _automatic_size(run_bytes: int, runs_a_device: int) -> int:
    """As many runs a device as fit, evened out so that the last chunk is not mostly padding."""
    most = _room() // run_bytes
    if devices.on_cpu():
        most = min(most, _CPU_RUNS)
    chunks = math.ceil(runs_a_device / max(devices.least_over_hosts(most), 1))
    return math.ceil(runs_a_device / chunks)


def _without_padding(result: Result, runs: int, n: int) -> Result:
    result = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:runs], result)
    return result._replace(outputs=jax.tree.map(lambda leaf: leaf[:, :, :n], result.outputs))


def fill(
    store: Store,
    key: Key,
    program: Program,
    data: PyTree,
    named: Callable[[Result], Arrays],
    *,
    chunk_size: int | None = None,
    rows: int | None = None,
) -> Iterator[int]:
    """Trains the runs that the store lacks, and yields how many each chunk added.

    Args:
        store: it has the design.
        key: of the whole sweep.
        program: the learner.
        data: a pytree of arrays with the samples on their first axis.
        named: the arrays to store of a chunk's results, which have the runs on their first axis.
        chunk_size: runs a device at a time.
        rows: pads every supersample, so that a program which takes n as an argument serves many n.
    """
    k1, k2, n = store.design.masks.shape
    pending = store.missing()
    places = functools.partial(_places, store.design, rows=rows or n)
    shared = devices.replicate(Shared(key_words(key), program, data))
    train = devices.Spreader(_many_runs, users_code=program.users_code)
    runs_a_device = math.ceil(k1 * k2 / jax.device_count())
    if chunk_size is None:
        with train.tracing():
            traced = jax.make_jaxpr(_traced_once)(shared, places(np.zeros(2, int)))
        chunk_size = _automatic_size(_bytes(traced.jaxpr), runs_a_device)
    check_count("chunk_size", chunk_size, 1)
    chunk_size = min(chunk_size, runs_a_device)

    while len(pending):
        chosen = pending[: chunk_size * jax.device_count()]
        by_device = np.resize(chosen, (jax.device_count(), chunk_size, 2))
        try:
            with devices.memory_errors("One run does not fit in memory. Use a smaller batch or model."):
                result = train(shared, places(by_device))
                devices.wait_for(result)
                result = devices.to_host(result)
        except MemoryError:
            if chunk_size == 1:
                raise
            chunk_size //= 2
            warnings.warn(f"Out of memory. Going on with {chunk_size} runs a device.", RuntimeWarning, 2)
            continue
        add = functools.partial(store.add, chosen, named(_without_padding(result, len(chosen), n)))
        if store.on_disk:
            devices.on_first_host(add)
        else:
            add()
        pending = pending[len(chosen) :]
        yield len(chosen)


def train_in_memory(
    key: Key,
    program: Program,
    data: PyTree,
    design: Design,
    *,
    chunk_size: int | None = None,
    rows: int | None = None,
) -> Result:
    """The results of every run, with the axes (k1, k2) first."""
    store, structures = MemoryStore(design), []

    def numbered(result: Result) -> Arrays:
        leaves, structure = jax.tree.flatten(result)
        structures.append(structure)
        return {str(number): leaf for number, leaf in enumerate(leaves)}

    for _ in fill(store, key, program, data, numbered, chunk_size=chunk_size, rows=rows):
        pass
    return jax.tree.unflatten(structures[0], store.read().values())
