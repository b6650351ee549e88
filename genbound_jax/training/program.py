"""What one run does: train on its half, and give outputs on the whole supersample at chosen epochs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Int, PRNGKeyArray, PyTree, Shaped, UInt8, UInt32

from genbound_jax import devices
from genbound_jax.design import Design, checked_design, key_of
from genbound_jax.support.arrays import AnyArray, as_numbers, diverged_mark, is_broken
from genbound_jax.support.precision import check_survives
from genbound_jax.training.python_data import check_pool
from genbound_jax.training.trainer import Result


class Place(NamedTuple):
    """A run's supersample and mask: their numbers, and their content."""

    run: Int[AnyArray, "*runs 2"]
    indices: Int[AnyArray, "*runs n 2"]
    mask: UInt8[AnyArray, "*runs n"]


class Shared(NamedTuple):
    """What all runs of a sweep have in common."""

    key_words: UInt32[AnyArray, " 2"]
    program: Program
    data: PyTree


def _is_float(leaf: Shaped[Array, "..."]) -> bool:
    return jnp.issubdtype(jnp.result_type(leaf), jnp.floating)


def _has_nan(tree: PyTree) -> Bool[Array, ""]:
    found = [jnp.isnan(leaf).any() for leaf in jax.tree.leaves(tree) if _is_float(leaf)]
    return jnp.array([False, *found]).any()


def _output(leaf: Shaped[Array, "samples ..."], n: int, lost: Bool[Array, ""]) -> Shaped[Array, "n 2 ..."]:
    if jnp.shape(leaf)[:1] != (2 * n,) or jnp.iscomplexobj(leaf):
        raise ValueError(
            f"predict must return one output of real numbers for each of the {2 * n} samples that it is "
            f"given, but gave {jnp.result_type(leaf)} of shape {jnp.shape(leaf)}."
        )
    leaf = jnp.reshape(leaf, (n, 2, *leaf.shape[1:]))
    if _is_float(leaf):
        return leaf
    if np.can_cast(leaf.dtype, np.int32):
        leaf = leaf.astype(jnp.int32)
    # An argmax or a comparison turns NaN into an ordinary label, which could be right by luck.
    return jnp.where(lost, diverged_mark(leaf.dtype), leaf)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Program:
    """A learner as a pytree. Arrays bound to its functions with `Partial` are arguments, not constants.

    `users_code` says that its functions may do something else at each call, though they are the same objects.
    """

    init: Partial
    train_epoch: Partial | None
    predict: Partial
    summarize: Partial | None
    stops: Int[AnyArray, " stages"]
    held_out: bool = dataclasses.field(metadata={"static": True})
    users_code: bool = dataclasses.field(metadata={"static": True})

    def _finish(self, state: PyTree, samples: PyTree, n: int) -> Result:
        lost = _has_nan(state)
        outputs = jax.tree.map(lambda leaf: _output(leaf, n, lost), self.predict(state, samples))
        marked = [is_broken(leaf).any() for leaf in jax.tree.leaves(outputs) if not _is_float(leaf)]
        diverged = jnp.array([_has_nan(outputs), *marked]).any()
        return Result(outputs, self.summarize(state) if self.summarize else None, diverged)

    def run(self, key: PRNGKeyArray, halves: Sequence[PyTree], samples: PyTree) -> Result:
        """Trains on the first half, and predicts on all 2n samples."""
        n, train_epoch = len(jax.tree.leaves(samples)[0]) // 2, self.train_epoch
        if train_epoch is None:
            result = self._finish(self.init(key, *halves), samples, n)
            return jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], result)

        def one_epoch(epoch: Int[Array, ""], state: PyTree) -> PyTree:
            return train_epoch(jax.random.fold_in(key, epoch + 1), state, *halves)

        def stage(state: PyTree, span: tuple[Array, Array]) -> tuple[PyTree, Result]:
            state = jax.lax.fori_loop(*span, one_epoch, state)
            return state, self._finish(state, samples, n)

        starts = jnp.pad(self.stops[:-1], (1, 0))
        first_state = self.init(jax.random.fold_in(key, 0), *halves)
        return jax.lax.scan(stage, first_state, (starts, jnp.asarray(self.stops)))[1]


def one_run(shared: Shared, place: Place, run: Callable[..., Result] = Program.run) -> Result:
    """A run's key depends on its place in the design alone, not on chunks, devices, k1 or k2."""

    def take(chosen: Int[AnyArray, " samples"]) -> PyTree:
        return jax.tree.map(lambda leaf: jnp.asarray(leaf)[chosen], shared.data)

    supersample_key = jax.random.fold_in(key_of(shared.key_words), place.run[0])
    key = jax.random.fold_in(supersample_key, place.run[1])
    roles = (0, 1) if shared.program.held_out else (0,)
    halves = [take(jnp.where(place.mask == role, place.indices[:, 0], place.indices[:, 1])) for role in roles]
    return run(shared.program, key, halves, take(place.indices.ravel()))


def as_partial(function: Callable[..., PyTree]) -> Partial:
    """A user's function as a pytree. It is traced anew, and what `Partial` binds stays an argument."""
    if isinstance(function, Partial):
        return Partial(devices.fresh(function.func), *function.args, **function.keywords)
    return Partial(devices.fresh(function))


def make_program(
    init: Callable[..., PyTree],
    train_epoch: Callable[..., PyTree] | None,
    predict: Callable[..., PyTree],
    *,
    epochs: Sequence[int] = (0,),
    summarize: Callable[[PyTree], PyTree] | None = None,
    held_out: bool = False,
    users_code: bool = True,
) -> Program:
    """With no `train_epoch`, `init` does all the training."""

    def bound(function: Callable[..., PyTree]) -> Partial:
        if users_code:
            return as_partial(function)
        return function if isinstance(function, Partial) else Partial(function)

    return Program(
        init=bound(init),
        train_epoch=bound(train_epoch) if train_epoch else None,
        predict=bound(predict),
        summarize=bound(summarize) if summarize else None,
        stops=np.array(epochs, np.int32),
        held_out=held_out,
        users_code=users_code,
    )


def checked_inputs(program: Program, data: PyTree, design: Design) -> tuple[PyTree, Design, int]:
    """A user's data and design, unless they disagree or JAX would change them, and the pool's size."""
    design = checked_design(design)
    data = jax.tree.map(lambda leaf: as_numbers(leaf, "data"), data)
    size = check_pool({leaf.shape[:1] for leaf in jax.tree.leaves(data)}, design)
    for leaf in jax.tree.leaves(data):
        check_survives(leaf, "data", by_column=True)
    for leaf in jax.tree.leaves(program):
        if isinstance(leaf, np.ndarray | np.generic | int):
            check_survives(np.asarray(leaf), "An array that is bound with Partial")
    return data, Design(design.indices.astype(np.int32), design.masks), size
