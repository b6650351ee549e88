"""One way to spread work over every device of every host: each device takes one item of a batch."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

_AXIS = "devices"


def use_all_cores() -> None:
    """Gives JAX one CPU device for each core. Call it before any JAX computation.

    XLA barely spreads small models over cores by itself. This does nothing if JAX has already started or
    the number of CPU devices was chosen through `JAX_NUM_CPU_DEVICES` or `XLA_FLAGS`.
    """
    if "JAX_NUM_CPU_DEVICES" in os.environ or "device_count" in os.environ.get("XLA_FLAGS", ""):
        return
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        jax.config.update("jax_num_cpu_devices", cores)
    except RuntimeError:
        return


def on_cpu() -> bool:
    """Whether work runs on CPUs, which want tiles that fit their caches, or on accelerators."""
    return jax.default_backend() == "cpu"


@functools.cache
def _mesh() -> Mesh:
    return Mesh(np.array(jax.devices()), (_AXIS,))


def _place(tree: PyTree, spec: PartitionSpec) -> PyTree:
    sharding = NamedSharding(_mesh(), spec)

    def place(leaf: Any) -> jax.Array:
        if isinstance(leaf, jax.Array):
            if leaf.sharding.is_equivalent_to(sharding, leaf.ndim):
                return leaf
            if jax.process_count() == 1:
                return jax.device_put(leaf, sharding)
        host = np.asarray(leaf)
        return jax.make_array_from_callback(host.shape, sharding, host.__getitem__)

    return jax.tree.map(place, tree)


def replicate(tree: PyTree) -> PyTree:
    """`tree` on every device. CPU devices share one copy of a large array."""
    return _place(tree, PartitionSpec())


def _spread(function: Callable[[PyTree, PyTree], PyTree], shared: PyTree, items: PyTree) -> PyTree:
    def local(shared: PyTree, items: PyTree) -> PyTree:
        result = function(shared, jax.tree.map(lambda leaf: leaf[0], items))
        return jax.tree.map(lambda leaf: leaf[None], result)

    split = PartitionSpec(_AXIS)
    mapped = jax.shard_map(
        local, mesh=_mesh(), in_specs=(PartitionSpec(), split), out_specs=split, check_vma=False
    )
    return mapped(shared, items)


@functools.cache
def _compiled_spread() -> Any:
    # On CPUs LLVM's first level compiles in two thirds of the time, and these kernels run as fast.
    options: dict[str, Any] = {"xla_backend_optimization_level": 1}
    if jax.__version__ == "0.10.2":  # Installed despite our requirements. Its fused sums can be wrong.
        options["xla_cpu_experimental_ynn_fusion_type"] = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
    return jax.jit(_spread, static_argnums=0, compiler_options=options if on_cpu() else None)


def spread(function: Callable[[PyTree, PyTree], PyTree], shared: PyTree, items: PyTree) -> PyTree:
    """`function(shared, item)` for a leading axis of one item a device. Equal functions compile once."""
    return _compiled_spread()(function, replicate(shared), _place(items, PartitionSpec(_AXIS)))


def to_host(tree: PyTree) -> PyTree:
    """The whole of a spread result as NumPy arrays, on every host."""
    if jax.process_count() == 1:
        return jax.device_get(tree)
    return jax.tree.map(
        lambda leaf: (
            multihost_utils.process_allgather(leaf, tiled=True) if isinstance(leaf, jax.Array) else leaf
        ),
        tree,
    )


def least_over_hosts(value: int) -> int:
    """The least of the hosts' values, so that hosts with different memory make the same choice."""
    if jax.process_count() == 1:
        return value
    return int(multihost_utils.process_allgather(np.int32(min(value, 2**31 - 1))).min())


def on_first_host(action: Callable[[], object]) -> None:
    """Runs `action` on host 0 while the others wait. If it fails there, all hosts stop."""
    failure: Exception | None = None
    if jax.process_index() == 0:
        try:
            action()
        except (ValueError, OSError) as error:
            failure = error
    if jax.process_count() > 1 and multihost_utils.broadcast_one_to_all(np.int32(failure is not None)):
        failure = failure or ValueError("Host 0 could not use the run folder. Its message has the cause.")
    if failure:
        raise failure
