"""One way to spread work over every device of every host: each device takes one item of a batch."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.stages import Compiled, Traced
from jax.tree_util import PyTreeDef
from jaxtyping import PyTree
from threadpoolctl import ThreadpoolController

from genbound_jax import rewriting
from genbound_jax.devices.compiling import KEPT_PROGRAMS, compile_once, current_settings

_Tree = TypeVar("_Tree")
# From what all devices share, and one device's item, to that device's result.
DeviceFunction = Callable[[PyTree, PyTree], PyTree]

_AXIS = "devices"
_ON_EVERY_DEVICE = PartitionSpec()
_ONE_ITEM_A_DEVICE = PartitionSpec(_AXIS)
_WITH_WIDE_VECTORS: set[DeviceFunction] = set()
# How XLA, cuDNN and cuBLAS say that an allocation failed.
_OUT_OF_MEMORY = ("resource_exhausted", "out of memory", "alloc_failed", "allocation_failed")


def _usable_cores() -> int:
    """The cores that JAX may use, or 0 if the user has chosen the number of CPU devices."""
    if "JAX_NUM_CPU_DEVICES" in os.environ or "device_count" in os.environ.get("XLA_FLAGS", ""):
        return 0
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def use_all_cores() -> None:
    """Gives JAX one CPU device for each core. Call it before any JAX computation.

    XLA barely spreads small programs over cores by itself. Training uses every core even without this call,
    and counting tuples is faster with it. It does nothing if JAX has already started, or if the number of
    CPU devices was chosen through `JAX_NUM_CPU_DEVICES` or `XLA_FLAGS`.

    Example:
        >>> use_all_cores()
    """
    if cores := _usable_cores():
        with contextlib.suppress(RuntimeError):  # JAX has started.
            jax.config.update("jax_num_cpu_devices", cores)


def threads_a_device() -> int:
    """How many programs should run at once on a device: one, unless a lone CPU device has all the cores."""
    was_chosen = jax.config.values["jax_num_cpu_devices"] > 0
    if was_chosen or not on_cpu() or jax.device_count() > 1:
        return 1
    return _usable_cores() or 1


@functools.cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def one_blas_thread() -> contextlib.AbstractContextManager[object]:
    """For NumPy's small products, after each of which idle threads would spin on the cores that XLA needs."""
    if all(library["num_threads"] == 1 for library in _blas().info()):
        return contextlib.nullcontext()  # If another thread set that limit, only it may undo it.
    return _blas().limit(limits=1)


def on_cpu() -> bool:
    """Whether work runs on CPUs, which want tiles that fit their caches, or on accelerators."""
    return jax.default_backend() == "cpu"


@functools.cache
def _mesh() -> Mesh:
    return Mesh(np.array(jax.devices()), (_AXIS,))


def _place(tree: _Tree, spec: PartitionSpec) -> _Tree:
    sharding = NamedSharding(_mesh(), spec)

    def place(leaf: object) -> jax.Array:
        if isinstance(leaf, jax.Array):
            if leaf.sharding.is_equivalent_to(sharding, leaf.ndim):
                return leaf
            if jax.process_count() == 1:
                return jax.device_put(leaf, sharding)
        host = np.asarray(leaf)
        return jax.make_array_from_callback(host.shape, sharding, host.__getitem__)

    return jax.tree.map(place, tree)


def replicate(tree: _Tree) -> _Tree:
    """`tree` on every device. CPU devices share one copy of a large array."""
    return _place(tree, _ON_EVERY_DEVICE)


def with_wide_vectors(function: DeviceFunction) -> DeviceFunction:
    """Lets a function for `spread` use a CPU's vectors of 512 bits, where it has them.

    Counting takes up to a quarter less time with them. Training gains nothing, and would round differently.
    """
    _WITH_WIDE_VECTORS.add(function)
    return function


def _compiler_options(function: DeviceFunction) -> dict[str, int | str] | None:
    if not on_cpu():
        return None
    # On CPUs LLVM's first level compiles in two thirds of the time, and these kernels run as fast.
    options: dict[str, int | str] = {"xla_backend_optimization_level": 1}
    if function in _WITH_WIDE_VECTORS:
        options["xla_cpu_prefer_vector_width"] = 512
    if jax.__version__ == "0.10.2":  # Installed despite our requirements. Its fused sums can be wrong.
        options["xla_cpu_experimental_ynn_fusion_type"] = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
    return options


def _on_all_devices(
    function: DeviceFunction, structure: PyTreeDef, leaves: tuple[jax.ShapeDtypeStruct, ...]
) -> Traced:
    """`function` on every device, traced as a program of the leaves of (shared, items)."""

    def on_one_device(shared: PyTree, items: PyTree) -> PyTree:
        item = jax.tree.map(lambda leaf: leaf[0], items)
        return jax.tree.map(lambda leaf: leaf[None], function(shared, item))

    def spread_over_devices(*leaves: jax.Array) -> PyTree:
        on_all_devices = jax.shard_map(
            on_one_device,
            mesh=_mesh(),
            in_specs=(_ON_EVERY_DEVICE, _ONE_ITEM_A_DEVICE),
            out_specs=_ONE_ITEM_A_DEVICE,
            check_vma=False,
        )
        return on_all_devices(*jax.tree.unflatten(structure, leaves))

    # A program that dropped its unused arguments could have the text of one that reads other ones.
    jitted = jax.jit(spread_over_devices, keep_unused=True, compiler_options=_compiler_options(function))
    return jitted.trace(*leaves)


@functools.lru_cache(maxsize=KEPT_PROGRAMS)
def _program(
    function: DeviceFunction,
    structure: PyTreeDef,
    leaves: tuple[jax.ShapeDtypeStruct, ...],
    settings: Hashable,
) -> Compiled:
    """`function`, compiled for every device. `settings` only keys the cache."""
    traced = _on_all_devices(function, structure, leaves)
    if on_cpu() and rewriting.can_hang(traced.jaxpr.jaxpr):
        guarded = rewriting.rewritten(function, rewriting.one_matrix_at_a_time)
        traced = _on_all_devices(guarded, structure, leaves)
    return compile_once(traced)


def _abstract(tree: PyTree, spec: PartitionSpec) -> list[jax.ShapeDtypeStruct]:
    sharding = NamedSharding(_mesh(), spec)
    return [
        jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding, weak_type=jax.typeof(leaf).weak_type)
        for leaf in jax.tree.leaves(tree)
    ]


def _program_and_arguments(
    function: DeviceFunction, shared: PyTree, items: PyTree
) -> tuple[Compiled, list[jax.Array]]:
    shared = replicate(shared)
    items = _place(items, _ONE_ITEM_A_DEVICE)
    arguments, structure = jax.tree.flatten((shared, items))
    leaves = (*_abstract(shared, _ON_EVERY_DEVICE), *_abstract(items, _ONE_ITEM_A_DEVICE))
    return _program(function, structure, leaves, current_settings()), arguments


def compiled(function: DeviceFunction, shared: PyTree, items: PyTree) -> Compiled:
    """The program that `spread` runs for arguments like these, to ask for its memory."""
    return _program_and_arguments(function, shared, items)[0]


def spread(function: DeviceFunction, shared: PyTree, items: PyTree) -> PyTree:
    """`function(shared, item)` on each device, where `items` has a leading axis of one item a device.

    `function` must be hashable, and equal functions are traced once. A user's function that it calls, or
    that `shared` holds, must therefore have been wrapped by `fresh`.
    """
    program, arguments = _program_and_arguments(function, shared, items)
    return program(*arguments)


def spread_at_once(function: DeviceFunction, shared: PyTree, batches: Sequence[PyTree]) -> list[PyTree]:
    """`spread` for each of `threads_a_device()` batches of items, all running at the same time.

    A CPU device runs the programs of one thread one after another, and those of several threads together.
    """
    if len(batches) == 1:
        return [spread(function, shared, batches[0])]
    calls = [_program_and_arguments(function, shared, items) for items in batches]
    all_started = threading.Barrier(len(calls))

    def start(program: Compiled, arguments: list[jax.Array]) -> PyTree:
        all_started.wait()  # Starting takes no time, so one thread would otherwise take several calls.
        return program(*arguments)

    with ThreadPoolExecutor(len(calls)) as threads:
        started = [threads.submit(start, *call) for call in calls]
    return [each.result() for each in started]


def wait_for(tree: PyTree) -> None:
    """Waits for a long computation in a way that Ctrl-C can interrupt, which JAX's own waiting cannot."""
    start = time.monotonic()
    while not all(leaf.is_ready() for leaf in jax.tree.leaves(tree)):
        waited = time.monotonic() - start
        time.sleep(min(max(waited / 100, 0.001), 0.05))


@contextlib.contextmanager
def memory_errors(message: str) -> Iterator[None]:
    """Turns running out of memory, on a device or on the host, into a short `MemoryError`."""
    try:
        yield
    except MemoryError as error:
        raise MemoryError(message) from error
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # JAX's fast path raises the second.
        if any(words in str(error).lower() for words in _OUT_OF_MEMORY):
            raise MemoryError(message) from error
        raise
