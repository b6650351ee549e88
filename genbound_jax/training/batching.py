"""Many runs in one program: side by side in a `vmap`, and one group of those after another."""

from __future__ import annotations

import functools

import jax

from genbound_jax.training.program import Place, Program, Shared, one_run
from genbound_jax.training.trainer import Result

# The inner `jit` makes the learner one step of the traced program, apart from the taking of its samples.
staged_run = functools.partial(one_run, run=jax.jit(Program.run))


def many_runs(shared: Shared, places: Place) -> Result:
    """Places and results have the axes (groups, width) first."""

    def side_by_side(group: Place) -> Result:
        # A lone run is faster without `vmap`. But a user's may give `sgld` one key, which only `vmap` parts.
        if len(group.run) > 1 or shared.program.users_code:
            return jax.vmap(staged_run, (None, 0))(shared, group)
        alone = staged_run(shared, jax.tree.map(lambda leaf: leaf[0], group))
        return jax.tree.map(lambda leaf: leaf[None], alone)

    if len(places.run) > 1:
        return jax.lax.map(side_by_side, places)
    together = side_by_side(jax.tree.map(lambda leaf: leaf[0], places))
    return jax.tree.map(lambda leaf: leaf[None], together)
