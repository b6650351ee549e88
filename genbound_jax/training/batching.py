"""One run as a traced program, and many runs in one program: side by side, and one group after another."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import NamedTuple

import jax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.tree_util import PyTreeDef

from genbound_jax import devices, rewriting
from genbound_jax.devices.compiling import KEPT_PROGRAMS, current_settings
from genbound_jax.support.jaxprs import has_operation
from genbound_jax.training.program import Place, Program, Shared, run_inputs
from genbound_jax.training.trainer import Result


@dataclasses.dataclass(frozen=True)
class ManyRuns:
    """Trains a chunk of runs on one device, from the trace of one run. It never calls the learner itself."""

    run: ClosedJaxpr
    result_structure: PyTreeDef

    def one_run(self, shared: Shared, place: Place) -> Result:
        """The result of the run at one place of the design."""
        inputs = jax.tree.leaves((shared.program, run_inputs(shared, place)))
        return jax.tree.unflatten(self.result_structure, jaxpr_as_fun(self.run)(*inputs))

    def _watches_vmap(self) -> bool:
        """Whether the run acts otherwise under `vmap`, as `sgld` does to give each run its own noise."""
        return has_operation(self.run.jaxpr, "custom_vmap_call")

    def side_by_side(self, shared: Shared, places: Place) -> Result:
        """Places and results have an axis of runs first."""
        run = functools.partial(self.one_run, shared)
        return jax.vmap(run)(places) if len(places.run) > 1 or self._watches_vmap() else _alone(run, places)

    def __call__(self, shared: Shared, places: Place) -> Result:
        """Places and results have the axes (groups, width) first."""
        group = functools.partial(self.side_by_side, shared)
        return jax.lax.map(group, places) if len(places.run) > 1 else _alone(group, places)


def _alone(train: Callable[[Place], Result], places: Place) -> Result:
    """Like a `vmap` over one place. It is faster, since under `vmap` a `cond` takes both of its branches."""
    result = train(jax.tree.map(lambda leaf: leaf[0], places))
    return jax.tree.map(lambda leaf: leaf[None], result)


class TracedRun(NamedTuple):
    """What tracing a learner gives.

    Attributes:
        as_written: the program of one run, before any rewriting. Its digest is the learner's.
        shapes: those of one run's result.
        train: what the devices run.
    """

    as_written: ClosedJaxpr
    shapes: Result
    train: ManyRuns


@functools.lru_cache(maxsize=KEPT_PROGRAMS)
def _traced(structure: PyTreeDef, leaves: tuple[jax.ShapeDtypeStruct, ...], settings: Hashable) -> TracedRun:
    """`settings` only keys the cache."""

    def run(*leaves: jax.Array) -> Result:
        return Program.run(*jax.tree.unflatten(structure, leaves))

    # From JAX 0.11 on, some operations hide their settings and bodies. `lojax` spells them out.
    traced = jax.jit(run).trace(*leaves).lojax
    program = rewriting.faster_on_cpu(traced.jaxpr) if devices.on_cpu() else traced.jaxpr
    return TracedRun(traced.jaxpr, traced.out_info, ManyRuns(program, traced.out_tree))


def trace_run(shared: Shared, place: Place) -> TracedRun:
    """Traces one run. Programs with equal functions and shapes share the trace, and so are compiled once."""
    arguments = jax.eval_shape(lambda shared: (shared.program, *run_inputs(shared, place)), shared)
    leaves, structure = jax.tree.flatten(arguments)
    return _traced(structure, tuple(leaves), current_settings())
