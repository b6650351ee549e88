"""One run of a learner in plain Python. Workers import this module, so it does not import JAX."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Int, UInt32

from genbound_jax.design import RunSamples
from genbound_jax.reading.alignment import in_order_of, index_of
from genbound_jax.reading.labels import plain_array
from genbound_jax.reading.parts import take
from genbound_jax.training import divergence

if TYPE_CHECKING:
    from jaxtyping import PyTree

    from genbound_jax.storage.files import Arrays


class Learner(NamedTuple):
    """A user's functions. With no `train_epoch`, `init` does all the training."""

    init: Callable[..., PyTree]
    train_epoch: Callable[..., PyTree] | None
    predict: Callable[..., PyTree]
    epochs: tuple[int, ...] = (0,)
    summarize: Callable[[PyTree], PyTree] | None = None
    held_out: bool = False


class Refusal(ValueError):
    """A fault of the learner or its data that a run found, and whose message names the remedy."""


def seed_of(key_words: UInt32[np.ndarray, " 2"], run: tuple[int, int], epoch: int = 0) -> int:
    """A seed that depends on the run's place in the design alone, and that fits a signed 32-bit integer."""
    sequence = np.random.SeedSequence(key_words.tolist(), spawn_key=(*run, epoch))
    return int(sequence.generate_state(1)[0] >> 1)


def _flattened(name: str, value: PyTree, samples: PyTree = None) -> Arrays:
    """Each array under its path. It is copied, since further training may change it in place.

    A Series or DataFrame is put into the order of `samples`.
    """
    if isinstance(value, Mapping):
        for key in value:
            if not isinstance(key, str) or key.isdecimal() or "." in key:
                raise ValueError(f"The keys of {name} must be names without a dot, but one is {key!r}.")
    elif isinstance(value, tuple):
        value = dict(enumerate(value))
    elif value is None:
        raise ValueError(f"{name} is None. Return the values from `predict` and `summarize`.")
    else:
        return {name: np.array(plain_array(in_order_of(index_of(samples), value, name), name))}
    parts = (_flattened(f"{name}.{key}", part, samples) for key, part in value.items())
    return {path: array for part in parts for path, array in part.items()}


def unflattened(name: str, arrays: Arrays) -> PyTree:
    """The array, tuple or dict that a run stored under `name`; None if there is none."""
    if name in arrays:
        return arrays[name]
    below = (path.removeprefix(f"{name}.") for path in arrays if path.startswith(f"{name}."))
    keys = dict.fromkeys(path.split(".")[0] for path in below)
    parts = {key: unflattened(f"{name}.{key}", arrays) for key in keys}
    return tuple(parts.values()) if "0" in parts else parts or None


def _by_column(outputs: Arrays, rows: int) -> Arrays:
    """Outputs of shape (2 * rows, ...) as (rows, 2, ...)."""
    for array in outputs.values() or [np.empty(0)]:
        if array.shape[:1] != (2 * rows,):
            raise ValueError(
                f"predict must return one output for each of the {2 * rows} samples that it is given, but "
                f"gave shape {array.shape}."
            )
    return {name: array.reshape(rows, 2, *array.shape[1:]) for name, array in outputs.items()}


def _stage(learner: Learner, state: PyTree, run: PythonRun) -> Arrays:
    """The outputs and the summary of one state, and whether it has diverged."""
    measured = np.asarray(run.positions.measured)
    samples = take(run.samples, measured)
    predicted = learner.predict(state, take(run.samples, measured))
    summarized = learner.summarize(state) if learner.summarize else {}
    try:
        outputs = _by_column(_flattened("outputs", predicted, samples), len(measured) // 2)
        summary = _flattened("summary", summarized)
    except ValueError as error:
        raise Refusal(error) from None

    diverged = any(np.isnan(array).any() for array in outputs.values() if array.dtype.kind == "f")
    labels = [name for name, array in outputs.items() if divergence.hides_nan(array)]
    if labels and divergence.has_diverged(state, run.samples, len(run.positions.train)):
        diverged = True
        outputs |= {name: divergence.marked_as_diverged(outputs[name]) for name in labels}
    return outputs | {"diverged": np.array(diverged)} | summary


class Trained(NamedTuple):
    """What one run gives: the arrays to store, and its last state."""

    arrays: Arrays
    state: PyTree


@dataclasses.dataclass(frozen=True)
class PythonRun:
    """One training of a Python learner.

    Attributes:
        key_words: the key of the whole sweep.
        run: the number of its supersample, and of its mask there.
        samples: the data at all samples of its supersample, with those of the base.
        positions: where among `samples` it trains, holds out and predicts.
        groups: the group of each training sample, if the learner is to be told.
    """

    key_words: UInt32[np.ndarray, " 2"]
    run: tuple[int, int]
    samples: PyTree
    positions: RunSamples
    groups: Int[np.ndarray, " size"] | None = None

    def entropy(self) -> np.random.SeedSequence:
        """The source of the seeds of global generators. Its streams are apart from those of `seed_of`."""
        return np.random.SeedSequence(self.key_words.tolist(), spawn_key=self.run)

    def opposite(self) -> PythonRun:
        """A run of the same size that trains on the samples which this one holds out."""
        train, held_out, measured = map(np.asarray, self.positions)
        is_in_a_row = np.isin(train, measured)
        others = np.concatenate([held_out, train[~is_in_a_row], train])[: len(train)]
        return dataclasses.replace(self, positions=RunSamples(others, held_out, measured))

    def _stages(self, learner: Learner) -> Iterator[Trained]:
        given = (
            [self.positions.train, self.positions.held_out] if learner.held_out else [self.positions.train]
        )
        halves = [take(self.samples, np.asarray(positions)) for positions in given]
        groups = {} if self.groups is None else {"groups": self.groups.copy()}
        state = learner.init(seed_of(self.key_words, self.run), *halves, **groups)
        for start, stop in itertools.pairwise((0, *learner.epochs)):
            for epoch in range(start, stop):
                assert learner.train_epoch, "A learner without one stops at epoch 0."
                state = learner.train_epoch(seed_of(self.key_words, self.run, epoch + 1), state, *halves)
            yield Trained(_stage(learner, state, self), state)

    def train(self, learner: Learner) -> Trained:
        """Trains and predicts. With epochs, every array has the stages on its first axis."""
        stages = []
        for last in self._stages(learner):
            stages.append(last.arrays)
        if learner.train_epoch is None:
            return last
        return last._replace(arrays={name: np.stack([stage[name] for stage in stages]) for name in stages[0]})
