"""What one run does: train on its half, and give outputs on the whole supersample at chosen epochs."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree, Shaped, UInt32

from genbound_jax import devices
from genbound_jax.design import Design, RunSamples, key_of
from genbound_jax.support.arrays import AnyArray, diverged_mark, is_broken
from genbound_jax.support.precision import check_survives
from genbound_jax.training.carrying import is_array, results_by_stage
from genbound_jax.training.divergence import state_has_diverged
from genbound_jax.training.python_run import Learner
from genbound_jax.training.trainer import Result


class Place(NamedTuple):
    """The numbers of a run's supersample and mask, and the samples that it sees."""

    run: Int[AnyArray, "*runs 2"]
    samples: RunSamples


def _repeated(positions: Int[np.ndarray, "*runs count"], size: int) -> Int[np.ndarray, "*runs size"]:
    return positions[..., np.arange(size) % positions.shape[-1]]


def places_of(design: Design, runs: Int[np.ndarray, "*runs 2"], padded_n: int | None = None) -> Place:
    """The places of some runs.

    With `padded_n`, the samples start again from the first until there are as many as at that n without a
    base. So a program that takes the true n as an argument serves many n.
    """
    samples = design.samples_of(runs[..., 0], runs[..., 1])
    if padded_n is not None:
        half = padded_n * (design.per_group or 1)
        measured = 2 * (padded_n if padded_n > design.n else design.row_count)
        samples = RunSamples(
            train=_repeated(samples.train, half),
            held_out=_repeated(samples.held_out, half),
            measured=_repeated(samples.measured, measured),
        )
    return jax.tree.map(lambda leaf: leaf.astype(np.int32), Place(runs, samples))


class Shared(NamedTuple):
    """What all runs of a sweep have in common."""

    key_words: UInt32[AnyArray, " 2"]
    program: Program
    data: PyTree


def _is_float(leaf: object) -> bool:
    return isinstance(leaf, float) or (is_array(leaf) and jnp.issubdtype(jnp.result_type(leaf), jnp.floating))  # type: ignore[arg-type]


def _floats(tree: PyTree) -> list[Float[Array, "..."]]:
    return [jnp.asarray(leaf) for leaf in jax.tree.leaves(tree) if _is_float(leaf)]


def _has_nan(tree: PyTree) -> Bool[Array, ""]:
    found = [jnp.isnan(leaf).any() for leaf in _floats(tree)]
    return jnp.array([False, *found]).any()


def _by_column(
    output: Shaped[Array, "samples ..."], n: int, state_diverged: Bool[AnyArray, ""]
) -> Shaped[Array, "n 2 ..."]:
    """One of the arrays that `predict` gave, checked and laid out as the supersample is."""
    if jnp.shape(output)[:1] != (2 * n,) or jnp.iscomplexobj(output):
        raise ValueError(
            f"predict must return one output of real numbers for each of the {2 * n} samples that it is "
            f"given, but gave {jnp.result_type(output)} of shape {jnp.shape(output)}."
        )
    output = jnp.reshape(output, (n, 2, *output.shape[1:]))
    if _is_float(output):
        return output
    if np.can_cast(output.dtype, np.int32):
        output = output.astype(jnp.int32)
    # An argmax or a comparison turns NaN into an ordinary label, which could be right by luck.
    return jnp.where(state_diverged, diverged_mark(output.dtype), output)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Program:
    """A learner as a pytree. Arrays bound to its functions with `Partial` are arguments, not constants.

    Attributes:
        init: gives the first state. With no `train_epoch` it does all the training.
        train_epoch: gives the state after one more epoch.
        predict: gives the outputs of a state on samples.
        summarize: gives further values of a state.
        stops: the epochs after which there are outputs. Each is one stage.
        held_out: whether `init` and `train_epoch` also get the held-out half.
    """

    init: Partial
    train_epoch: Partial | None
    predict: Partial
    summarize: Partial | None
    stops: Int[AnyArray, " stages"]
    held_out: bool = dataclasses.field(metadata={"static": True})

    def _finish(self, state: PyTree, samples: PyTree, data_has_nan: Bool[Array, ""]) -> Result:
        """The result of one stage."""
        n = len(jax.tree.leaves(samples)[0]) // 2
        state_diverged = state_has_diverged(_floats(state), data_has_nan)
        outputs = self.predict(state, samples)
        outputs = jax.tree.map(lambda output: _by_column(output, n, state_diverged), outputs)
        marked = [is_broken(leaf).any() for leaf in jax.tree.leaves(outputs) if not _is_float(leaf)]
        diverged = jnp.array([_has_nan(outputs), *marked]).any()
        summary = self.summarize(state) if self.summarize else None
        return Result(outputs, summary, diverged)

    def run(self, key: PRNGKeyArray, halves: Sequence[PyTree], samples: PyTree) -> Result:
        """Trains on the first half, and predicts on all 2n samples. The result has an axis of stages."""
        finish = functools.partial(self._finish, samples=samples, data_has_nan=_has_nan(halves))
        train_epoch = self.train_epoch
        if train_epoch is None:
            result = finish(self.init(key, *halves))
            return jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], result)

        def epoch(number: Int[Array, ""], state: PyTree) -> PyTree:
            return train_epoch(jax.random.fold_in(key, number + 1), state, *halves)

        first_state = self.init(jax.random.fold_in(key, 0), *halves)
        return results_by_stage(first_state, epoch, finish, jnp.asarray(self.stops))


def run_inputs(shared: Shared, place: Place) -> tuple[PRNGKeyArray, list[PyTree], PyTree]:
    """The arguments of `Program.run` for one run.

    Its key depends on its place in the design alone, not on chunks, devices, k1 or k2.
    """

    def take(chosen: Int[AnyArray, " samples"]) -> PyTree:
        return jax.tree.map(lambda leaf: jnp.asarray(leaf)[chosen], shared.data)

    supersample, mask_number = place.run
    supersample_key = jax.random.fold_in(key_of(shared.key_words), supersample)
    key = jax.random.fold_in(supersample_key, mask_number)

    train, held_out, measured = place.samples
    halves = [take(train), take(held_out)] if shared.program.held_out else [take(train)]
    return key, halves, take(measured)


def as_partial(function: Callable[..., PyTree]) -> Partial:
    """A user's function as a pytree. It is traced anew, and what `Partial` binds stays an argument."""
    if isinstance(function, Partial):
        return Partial(devices.fresh(function.func), *function.args, **function.keywords)
    return Partial(devices.fresh(function))


def make_program(learner: Learner) -> Program:
    """The program of a user's functions, as they are now."""
    return Program(
        init=as_partial(learner.init),
        train_epoch=as_partial(learner.train_epoch) if learner.train_epoch else None,
        predict=as_partial(learner.predict),
        summarize=as_partial(learner.summarize) if learner.summarize else None,
        stops=np.array(learner.epochs, np.int32),
        held_out=learner.held_out,
    )


def check_precision(program: Program, data: PyTree) -> None:
    """Refuses data and bound arrays that JAX would change by more than rounding."""
    for leaf in jax.tree.leaves(data):
        check_survives(leaf, "data", by_column=True)
    for leaf in jax.tree.leaves(program):
        if isinstance(leaf, np.ndarray | np.generic | int):
            check_survives(np.asarray(leaf), "An array that is bound with Partial")
