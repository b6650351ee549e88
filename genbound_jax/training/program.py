"""What one run does: train on its half, and give outputs on the whole supersample at chosen epochs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Int, PRNGKeyArray, PyTree, Shaped, UInt8

from genbound_jax.arrays import DIVERGED


class Result(NamedTuple):
    """One run's results at each of its stages."""

    outputs: PyTree[Shaped[Any, "*runs stages n 2 ..."]]
    summary: PyTree[Shaped[Any, "*runs stages ..."]]
    diverged: Bool[Any, "*runs stages"]


def _has_nan(tree: PyTree) -> Bool[Array, ""]:
    leaves = [leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(jnp.result_type(leaf), jnp.floating)]
    return jnp.array([False, *(jnp.isnan(leaf).any() for leaf in leaves)]).any()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Program:
    """A learner as a pytree. Arrays bound to its functions with `Partial` are arguments, not constants."""

    init: Partial
    train_epoch: Partial | None
    predict: Partial
    summarize: Partial | None
    stops: Int[Any, " stages"]
    held_out: bool = dataclasses.field(metadata={"static": True})

    def _finish(self, state: PyTree, samples: PyTree, n: int) -> Result:
        lost = _has_nan(state)

        def by_row(leaf: Shaped[Array, "samples ..."]) -> Shaped[Array, "n 2 ..."]:
            if jnp.shape(leaf)[:1] != (2 * n,):
                raise ValueError(
                    f"predict must return one output for each of the {2 * n} samples that it is given, "
                    f"but gave shape {jnp.shape(leaf)}."
                )
            leaf = leaf.reshape(n, 2, *leaf.shape[1:])
            if jnp.issubdtype(leaf.dtype, jnp.floating):
                return leaf
            # An argmax or a comparison turns NaN into an ordinary label, which could be right by luck.
            return jnp.where(lost, DIVERGED, leaf.astype(jnp.int32))

        outputs = jax.tree.map(by_row, self.predict(state, samples))
        marked = [(leaf == DIVERGED).any() for leaf in jax.tree.leaves(outputs) if leaf.dtype == jnp.int32]
        diverged = jnp.array([_has_nan(outputs), *marked]).any()
        return Result(outputs, self.summarize(state) if self.summarize else None, diverged)

    def run(
        self, key: PRNGKeyArray, data: PyTree, indices: Int[Array, "n 2"], mask: UInt8[Array, " n"]
    ) -> Result:
        """Trains on the columns that `mask` selects."""

        def take(chosen: Int[Array, " samples"]) -> PyTree:
            return jax.tree.map(lambda leaf: leaf[chosen], data)

        halves = [
            take(jnp.where(mask == role, indices[:, 0], indices[:, 1])) for role in range(1 + self.held_out)
        ]
        samples, train_epoch = take(indices.ravel()), self.train_epoch
        if train_epoch is None:
            return jax.tree.map(
                lambda leaf: jnp.asarray(leaf)[None],
                self._finish(self.init(key, *halves), samples, len(mask)),
            )

        def stage(state: PyTree, span: tuple[Array, Array]) -> tuple[PyTree, Result]:
            state = jax.lax.fori_loop(
                *span,
                lambda epoch, state: train_epoch(jax.random.fold_in(key, epoch + 1), state, *halves),
                state,
            )
            return state, self._finish(state, samples, len(mask))

        spans = (jnp.pad(self.stops[:-1], (1, 0)), self.stops)
        return jax.lax.scan(stage, self.init(jax.random.fold_in(key, 0), *halves), spans)[1]


def make_program(
    init: Callable[..., PyTree],
    train_epoch: Callable[..., PyTree] | None,
    predict: Callable[..., PyTree],
    *,
    epochs: Sequence[int] = (0,),
    summarize: Callable[[PyTree], PyTree] | None = None,
    held_out: bool = False,
) -> Program:
    """With no `train_epoch`, `init` does all the training."""

    def bound(function: Any) -> Any:
        return function if function is None or isinstance(function, Partial) else Partial(function)

    return Program(
        bound(init),
        bound(train_epoch),
        bound(predict),
        bound(summarize),
        np.array(epochs, np.int32),
        held_out,
    )
