"""One run of a learner in plain Python. Workers import this module, so it does not import JAX."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Mapping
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
    from genbound_jax.storage.store import RunPlace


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


@dataclasses.dataclass(frozen=True)
class PythonRun:
    """One training of a Python learner.

    Attributes:
        key_words: the key of the whole sweep.
        number: its position among all runs of the design.
        samples: the data at all samples of its supersample, with those of the base.
        positions: where among `samples` it trains, holds out and predicts.
        groups: the group of each training sample, if the learner is to be told.
    """

    key_words: UInt32[np.ndarray, " 2"]
    place: RunPlace
    number: int
    samples: PyTree
    positions: RunSamples
    groups: Int[np.ndarray, " size"] | None

    def __str__(self) -> str:
        supersample, mask = self.place
        return f"run {self.number} (supersample {supersample}, mask {mask}, seed {self.seed()})"

    def entropy(self, *stream: int) -> np.random.SeedSequence:
        """Depends on the run's place alone. Each epoch has a stream, and global generators have the root."""
        return np.random.SeedSequence(self.key_words.tolist(), spawn_key=(*self.place, *stream))

    def seed(self, epoch: int = 0) -> int:
        """The seed that the learner is given. It fits a signed 32-bit integer."""
        return int(self.entropy(epoch).generate_state(1)[0] >> 1)

    def opposite(self) -> PythonRun:
        """A run of the same size that trains on the samples which this one holds out."""
        train, held_out, measured = self.positions
        is_in_a_row = np.isin(train, measured)
        others = np.concatenate([held_out, train[~is_in_a_row], train])[: len(train)]
        return dataclasses.replace(self, positions=RunSamples(others, held_out, measured))

    def _stage(self, learner: Learner, state: PyTree) -> Arrays:
        """The outputs and the summary of one state, and whether it has diverged."""
        train, _, measured = self.positions
        samples = take(self.samples, measured)
        predicted = learner.predict(state, take(self.samples, measured))
        summarized = learner.summarize(state) if learner.summarize else {}
        try:
            outputs = _by_column(_flattened("outputs", predicted, samples), len(measured) // 2)
            summary = _flattened("summary", summarized)
        except ValueError as error:
            raise Refusal(error) from None

        diverged = any(np.isnan(array).any() for array in outputs.values() if array.dtype.kind == "f")
        labels = [name for name, array in outputs.items() if divergence.hides_nan(array)]
        if labels and divergence.has_diverged(state, self.samples, len(train)):
            diverged = True
            outputs |= {name: divergence.marked_as_diverged(outputs[name]) for name in labels}
        return outputs | {"diverged": np.array(diverged)} | summary

    def train(self, learner: Learner) -> tuple[Arrays, PyTree]:
        """The arrays to store, and the last state. With epochs, each array has an axis of stages first."""
        train, held_out, _ = self.positions
        given = [train, held_out] if learner.held_out else [train]
        halves = [take(self.samples, positions) for positions in given]
        groups = {} if self.groups is None else {"groups": self.groups.copy()}
        state = learner.init(self.seed(), *halves, **groups)
        if learner.train_epoch is None:
            return self._stage(learner, state), state

        stages = []
        for start, stop in itertools.pairwise((0, *learner.epochs)):
            for epoch in range(start, stop):
                state = learner.train_epoch(self.seed(epoch + 1), state, *halves)
            stages.append(self._stage(learner, state))
        return {name: np.stack([stage[name] for stage in stages]) for name in stages[0]}, state
