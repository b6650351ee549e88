"""One way to spread work over every device of every host: each device takes one item of a batch."""

from __future__ import annotations

import collections
import contextlib
import functools
import hashlib
import itertools
import os
import time
from collections.abc import Callable, Iterator

import jax
import jax.extend
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.stages import Compiled, Lowered
from jaxtyping import PyTree

_AXIS = "devices"
# From what all devices share, and one device's item, to that device's result.
Kernel = Callable[[PyTree, PyTree], PyTree]


def use_all_cores() -> None:
    """Gives JAX one CPU device for each core. Call it before any JAX computation.

    XLA barely spreads small models over cores by itself. This does nothing if JAX has already started or
    the number of CPU devices was chosen through `JAX_NUM_CPU_DEVICES` or `XLA_FLAGS`.

    >>> use_all_cores()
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

    def place(leaf: object) -> jax.Array:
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


def _spread(function: Kernel, shared: PyTree, items: PyTree) -> PyTree:
    def local(shared: PyTree, items: PyTree) -> PyTree:
        result = function(shared, jax.tree.map(lambda leaf: leaf[0], items))
        return jax.tree.map(lambda leaf: leaf[None], result)

    split = PartitionSpec(_AXIS)
    mapped = jax.shard_map(
        local, mesh=_mesh(), in_specs=(PartitionSpec(), split), out_specs=split, check_vma=False
    )
    return mapped(shared, items)


def _compiler_options() -> dict[str, int | str] | None:
    if not on_cpu():
        return None
    # On CPUs LLVM's first level compiles in two thirds of the time, and these kernels run as fast.
    options: dict[str, int | str] = {"xla_backend_optimization_level": 1}
    if jax.__version__ == "0.10.2":  # Installed despite our requirements. Its fused sums can be wrong.
        options["xla_cpu_experimental_ynn_fusion_type"] = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
    return options


@functools.cache
def _compiled_spread() -> Callable[..., PyTree]:
    return jax.jit(_spread, static_argnums=0, compiler_options=_compiler_options())


def spread(function: Kernel, shared: PyTree, items: PyTree) -> PyTree:
    """`function(shared, item)` for a leading axis of one item a device.

    Equal functions are traced once, so this is for our own code. A user's needs a `Spreader`.
    """
    return _compiled_spread()(function, replicate(shared), _place(items, PartitionSpec(_AXIS)))


_RECENT_PROGRAMS: collections.OrderedDict[tuple[bytes, object], Compiled] = collections.OrderedDict()
_KEPT_PROGRAMS = 32


def _compile(lowered: Lowered) -> Compiled:
    """Compiles, unless the very same program was compiled lately."""
    text = lowered.as_text()
    # The text names a Python callback without holding it, and from JAX 0.12 on a large constant too.
    if "callback" in text or "jax.const" in text:
        return lowered.compile()
    key = (hashlib.sha256(text.encode()).digest(), lowered.out_tree)
    program = _RECENT_PROGRAMS.pop(key, None) or lowered.compile()
    _RECENT_PROGRAMS[key] = program
    if len(_RECENT_PROGRAMS) > _KEPT_PROGRAMS:
        _RECENT_PROGRAMS.popitem(last=False)
    return program


# JAX reuses nothing that it traced under another value of this.
_GENERATION = jax.make_user_context(default_value=0)
_GENERATIONS = itertools.count(1)


class Spreader:
    """`spread` of one function, for the length of one public call.

    `jit`, `scan` and the like know a function by its identity, and so miss a global or an attribute that
    has changed. Users' code is therefore traced anew by each of these objects. It is compiled only if that
    gives another program than before.
    """

    def __init__(self, function: Kernel, *, users_code: bool) -> None:
        self._function = function
        self._generation = next(_GENERATIONS) if users_code else 0
        self._programs: dict[object, Compiled] = {}

    def tracing(self) -> contextlib.AbstractContextManager[object]:
        """The context in which to trace anything that the function calls."""
        return _GENERATION(self._generation) if self._generation else contextlib.nullcontext()

    def _program(self, shared: PyTree, items: PyTree) -> tuple[Compiled, list[jax.Array]]:
        leaves, structure = jax.tree.flatten((replicate(shared), _place(items, PartitionSpec(_AXIS))))
        signature = (structure, *map(jax.typeof, leaves))

        def of_leaves(*leaves: jax.Array) -> PyTree:
            return _spread(self._function, *jax.tree.unflatten(structure, leaves))

        if signature not in self._programs:
            jitted = jax.jit(of_leaves, keep_unused=True, compiler_options=_compiler_options())
            with self.tracing():
                lowered = jitted.lower(*leaves)
            self._programs[signature] = _compile(lowered)
        return self._programs[signature], leaves

    def compiled(self, shared: PyTree, items: PyTree) -> Compiled:
        """The program for arguments like these, to ask for its memory."""
        return self._program(shared, items)[0]

    def __call__(self, shared: PyTree, items: PyTree) -> PyTree:
        if not self._generation:
            return spread(self._function, shared, items)
        program, leaves = self._program(shared, items)
        return program(*leaves)


def wait_for(tree: PyTree) -> None:
    """Waits for a long computation in a way that Ctrl-C can interrupt, which JAX's own waiting cannot."""
    start = time.monotonic()
    while not all(leaf.is_ready() for leaf in jax.tree.leaves(tree)):
        waited = time.monotonic() - start
        time.sleep(min(max(waited / 100, 0.001), 0.05))


def to_host(tree: PyTree) -> PyTree:
    """The whole of a spread result as NumPy arrays, on every host."""
    if jax.process_count() == 1:
        return jax.device_get(tree)

    def gather(leaf: object) -> object:
        return multihost_utils.process_allgather(leaf, tiled=True) if isinstance(leaf, jax.Array) else leaf

    return jax.tree.map(gather, tree)


@contextlib.contextmanager
def memory_errors(message: str) -> Iterator[None]:
    """Turns running out of memory, on a device or on the host, into a short `MemoryError`."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, MemoryError) as error:
        text = str(error).lower()
        if isinstance(error, MemoryError) or "resource_exhausted" in text or "out of memory" in text:
            raise MemoryError(message) from error
        raise


def check_untraced(name: str) -> None:
    """Refuses a call of the eager function `name` inside `jit`, `vmap` or `grad`."""
    inside = jax.extend.core.get_opaque_trace_state()
    with jax.core.eval_context():
        outside = jax.extend.core.get_opaque_trace_state()
    if inside != outside:
        raise ValueError(
            f"gb.{name} cannot run inside jit, vmap or grad. There, use gb.functional.sweep and "
            "gb.functional.estimate."
        )


def least_over_hosts(value: int) -> int:
    """The least of the hosts' values, so that hosts with different memory make the same choice."""
    if jax.process_count() == 1:
        return value
    return int(multihost_utils.process_allgather(np.int32(min(value, 2**31 - 1))).min())


@contextlib.contextmanager
def first_host_first() -> Iterator[None]:
    """The other hosts enter once host 0 has left, and so find what it downloaded or prepared."""
    _meet()  # The first meeting connects the hosts, and waits least patiently.
    if jax.process_index() > 0:
        _meet()
    try:
        yield
    finally:
        if jax.process_index() == 0:
            _meet()


def _meet() -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("genbound")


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
