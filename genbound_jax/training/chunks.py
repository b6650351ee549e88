"""Filling a store with runs, a chunk at a time: `vmap` within a device, `shard_map` across devices."""

from __future__ import annotations

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Generator, Hashable, Sequence

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.stages import Compiled
from jax.tree_util import PyTreeDef
from jaxtyping import Int, PyTree, Shaped

from genbound_jax import devices, rewriting
from genbound_jax.design import Design, Key, key_words
from genbound_jax.devices.compiling import KEPT_PROGRAMS, current_settings
from genbound_jax.runs.record import PROGRAM, TRACKING, Fingerprint
from genbound_jax.storage.files import Arrays
from genbound_jax.storage.store import Store, check_room
from genbound_jax.support.jaxprs import all_equations, has_operation
from genbound_jax.support.needs_jax import explaining_tracers
from genbound_jax.training import sizing
from genbound_jax.training.program import Place, Program, Shared, places_of, run_inputs
from genbound_jax.training.sizing import Chunk
from genbound_jax.training.tracing import JIT_FALSE, program_digest
from genbound_jax.training.trainer import Result, Trainer


def _alone(train: Callable[[Place], Result], places: Place) -> Result:
    """Like a `vmap` over one place. It is faster, since under `vmap` a `cond` takes both of its branches."""
    result = train(jax.tree.map(lambda leaf: leaf[0], places))
    return jax.tree.map(lambda leaf: leaf[None], result)


@dataclasses.dataclass(frozen=True, eq=False)
class TracedRun:
    """The trace of one run, which trains a chunk of them on one device. It never calls the learner itself.

    Attributes:
        as_written: the program before any rewriting. Its digest is the learner's.
        rewritten: what the devices run.
        shapes: those of one run's result.
    """

    as_written: ClosedJaxpr
    rewritten: ClosedJaxpr
    shapes: Result

    def __call__(self, shared: Shared, places: Place) -> Result:
        """Places and results have the axes (groups, width) first. A group's runs train side by side."""
        groups, width, _ = places.run.shape
        # A run may act otherwise under `vmap`, as `sgld` does to give each run its own noise.
        needs_vmap = width > 1 or has_operation(self.rewritten.jaxpr, "custom_vmap_call")

        def one_run(place: Place) -> Result:
            inputs = jax.tree.leaves((shared.program, run_inputs(shared, place)))
            results = jaxpr_as_fun(self.rewritten)(*inputs)
            return jax.tree.unflatten(jax.tree.structure(self.shapes), results)

        one_group = jax.vmap(one_run) if needs_vmap else functools.partial(_alone, one_run)
        return jax.lax.map(one_group, places) if groups > 1 else _alone(one_group, places)


@functools.lru_cache(maxsize=KEPT_PROGRAMS)
def _traced(structure: PyTreeDef, leaves: tuple[jax.ShapeDtypeStruct, ...], settings: Hashable) -> TracedRun:
    """Programs with equal functions and shapes share a trace, and so are compiled once.

    `settings` only keys the cache.
    """

    def run(*leaves: jax.Array) -> Result:
        return Program.run(*jax.tree.unflatten(structure, leaves))

    # From JAX 0.11 on, some operations hide their settings and bodies. `lojax` spells them out.
    traced = jax.jit(run).trace(*leaves).lojax
    rewritten = rewriting.faster_on_cpu(traced.jaxpr) if devices.on_cpu() else traced.jaxpr
    return TracedRun(traced.jaxpr, rewritten, traced.out_info)


def _without_padding(results: Sequence[Result], runs: int, n: int) -> Result:
    """Joins results with the axes (devices, groups, width) first, less the repeated runs and rows."""

    def joined(*parts: Shaped[np.ndarray, "devices groups width ..."]) -> Shaped[np.ndarray, "runs ..."]:
        whole = np.concatenate(parts) if len(parts) > 1 else parts[0]
        return whole.reshape(math.prod(whole.shape[:3]), *whole.shape[3:])[:runs]

    result = jax.tree.map(joined, *results)
    return result._replace(outputs=jax.tree.map(lambda leaf: leaf[:, :, :n], result.outputs))


def _by_path(result: Result) -> dict[str, PyTree]:
    leaves = jax.tree.leaves_with_path(result)
    named = {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}
    if len(named) < len(leaves):
        raise ValueError(f"Two outputs have one path among {list(named)}. Use keys without dots.")
    return named


def _nudged(leaf: Shaped[np.ndarray, "..."]) -> Shaped[np.ndarray, "..."]:
    if not isinstance(leaf, np.ndarray) or leaf.dtype.kind != "f":
        return leaf
    is_moved = np.random.default_rng(0).integers(2, size=leaf.shape, dtype=bool)
    return np.where(is_moved, leaf * leaf.dtype.type(1 + np.finfo(np.float32).eps), leaf)


@dataclasses.dataclass(eq=False, repr=False)
class Mapped(Trainer):
    """The trainer of a JAX learner.

    Attributes:
        key: of the whole sweep.
        program: the learner.
        data: a pytree of arrays with the samples on their first axis.
        design: any design with the n and the `per_group` of those that it will train.
        chunk_size: runs a device at a time.
        rows: pads every supersample, so that a program which takes n as an argument serves many n.
    """

    is_traced = True

    key: Key
    program: Program
    data: PyTree
    design: Design
    chunk_size: int | None = None
    rows: int | None = None

    @property
    def _shared(self) -> Shared:
        return Shared(key_words(self.key), self.program, self.data)

    def with_other_rounding(self) -> Mapped:
        """The trainer with every other float of its data and arrays moved by one step of single precision."""
        program, data = jax.tree.map(_nudged, (self.program, self.data))
        return dataclasses.replace(self, program=program, data=data)

    def samples_at(self, positions: Int[np.ndarray, " count"]) -> PyTree:
        return [leaf[positions] for leaf in jax.tree.leaves(self.data)]

    def _storable(self, result: Result) -> Arrays:
        """NumPy's files cannot hold bfloat16 and the like, whose values float32 has exactly."""
        if self.program.train_epoch is None:
            result = jax.tree.map(lambda leaf: leaf[:, 0], result)
        arrays = _by_path(result).items()
        return {name: array if array.dtype.isbuiltin < 2 else array.astype("f4") for name, array in arrays}

    @functools.cached_property
    def traced(self) -> TracedRun:
        """The program of one run, and the shapes of its result."""
        place = places_of(self.design, np.zeros(2, int), self.rows)
        with explaining_tracers("this learner", JIT_FALSE):
            inputs = jax.eval_shape(lambda shared: (shared.program, *run_inputs(shared, place)), self._shared)
            leaves, structure = jax.tree.flatten(inputs)
            return _traced(structure, tuple(leaves), current_settings())

    @functools.cached_property
    def fingerprint(self) -> Fingerprint:
        bound_arrays = jax.tree.leaves(self.program)
        digest = program_digest(self.traced.as_written, bound_arrays, list(_by_path(self.traced.shapes)))
        scopes = (str(each.source_info.name_stack) for each in all_equations(self.traced.as_written.jaxpr))
        is_tracked = any(TRACKING in scope for scope in scopes)
        return Fingerprint(digest, {PROGRAM: digest, TRACKING: "on" if is_tracked else ""})

    def check_room(self) -> None:
        """Traces the learner, and refuses outputs that would be too large to read."""
        check_room(self.design, _by_path(self.traced.shapes))

    def restore(self, arrays: Arrays) -> Result:
        shapes = self.traced.shapes
        wanted = _by_path(shapes)
        if wanted.keys() != arrays.keys():
            raise ValueError(
                f"The stored runs have {sorted(arrays)}, but this learner gives {sorted(wanted)}. "
                "Choose another `out`."
            )
        leaves = (arrays[name].astype(shape.dtype, copy=False) for name, shape in wanted.items())
        return jax.tree.unflatten(jax.tree.structure(shapes), leaves)

    def _by_device(self, design: Design, runs: Int[np.ndarray, "count 2"], chunk: Chunk) -> Place:
        """The places of a chunk on each device. Too few runs are repeated."""
        return places_of(design, np.resize(runs, (jax.device_count(), *chunk, 2)), self.rows)

    def compiled(self, design: Design, width: int) -> Compiled:
        """The program that trains so many runs side by side."""
        places = self._by_device(design, np.zeros((1, 2), int), Chunk(1, width))
        return devices.compiled(self.traced, self._placed, places)

    @functools.cached_property
    def _placed(self) -> Shared:
        return devices.replicate(self._shared)

    def _first_chunk(self, design: Design) -> Chunk:
        """It follows from the whole design, so that a resumed sweep runs the same program."""
        k1, k2, _ = design.masks.shape
        run = self.traced.as_written.jaxpr
        own_runs = math.ceil(k1 * k2 / (jax.device_count() * devices.threads_a_device()))
        if self.chunk_size:
            size = min(self.chunk_size, own_runs)
        elif devices.on_cpu():
            size = sizing.evened(sizing.most_on_a_cpu(run), own_runs)
        else:
            most = sizing.most_on_an_accelerator(functools.partial(self.compiled, design))
            size = sizing.evened(most, own_runs)
        return Chunk.of(size, sizing.cached_width(run) if devices.on_cpu() else size)

    def _train(self, design: Design, runs: Int[np.ndarray, "count 2"], chunk: Chunk) -> Result:
        """The results of at most one chunk for each device and thread, with one axis of runs."""
        step = chunk.runs * jax.device_count()
        batches = [
            self._by_device(design, runs[start : start + step], chunk) for start in range(0, len(runs), step)
        ]
        with devices.memory_errors("One run does not fit in memory. Use a smaller batch or model."):
            results = devices.spread_at_once(self.traced, self._placed, batches)
            devices.wait_for(results)
            results = devices.to_host(results)
        return _without_padding(results, len(runs), design.masks.shape[2])

    def fill(self, store: Store) -> Generator[int, None, None]:
        pending = store.missing()
        if not len(pending):
            return
        self.check_room()
        chunk, threads = self._first_chunk(store.design), devices.threads_a_device()
        while len(pending):
            chosen = pending[: chunk.runs * jax.device_count() * threads]
            try:
                result = self._train(store.design, chosen, chunk)
            except MemoryError:
                if chunk.runs == threads == 1:
                    raise
                chunk, threads = Chunk(1, chunk.width // 2 or 1), 1
                warnings.warn(f"Out of memory. Going on with {chunk.runs} runs a device.", RuntimeWarning, 2)
                continue
            add = functools.partial(store.add, chosen, self._storable(result))
            if store.on_disk:
                devices.on_first_host(add)
            else:
                add()
            pending = pending[len(chosen) :]
            yield len(chosen)
