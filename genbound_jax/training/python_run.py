"""One run of a learner in plain Python. Workers import this module, so it does not import JAX."""

from __future__ import annotations

import dataclasses
import itertools
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import UInt8, UInt32

from genbound_jax.training.python_data import plain_array, take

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


class Failure(NamedTuple):
    """An exception as text, since not every one can leave a worker."""

    message: str
    traceback: str
    is_refusal: bool


class Outcome(NamedTuple):
    """A run's arrays, or else its failure."""

    run: tuple[int, int]
    seconds: float
    arrays: Arrays
    failure: Failure | None = None


def seed_of(key_words: UInt32[np.ndarray, " 2"], run: tuple[int, int], epoch: int = 0) -> int:
    """A seed that depends on the run's place in the design alone, and that fits a signed 32-bit integer."""
    sequence = np.random.SeedSequence(key_words.tolist(), spawn_key=(*run, epoch))
    return int(sequence.generate_state(1)[0] >> 1)


def _flattened(name: str, value: PyTree) -> Arrays:
    """Each array under its path. It is copied, since further training may change it in place."""
    if isinstance(value, Mapping):
        for key in value:
            if not isinstance(key, str) or key.isdecimal() or "." in key:
                raise ValueError(f"The keys of {name} must be names without a dot, but one is {key!r}.")
    elif isinstance(value, tuple):
        value = dict(enumerate(value))
    elif value is None:
        raise ValueError(f"{name} is None. Return the values from `predict` and `summarize`.")
    else:
        return {name: np.array(plain_array(value, name))}
    parts = (_flattened(f"{name}.{key}", part) for key, part in value.items())
    return {path: array for part in parts for path, array in part.items()}


def unflattened(name: str, arrays: Arrays) -> PyTree:
    """The array, tuple or dict that a run stored under `name`; None if there is none."""
    if name in arrays:
        return arrays[name]
    below = (path.removeprefix(f"{name}.") for path in arrays if path.startswith(f"{name}."))
    keys = dict.fromkeys(path.split(".")[0] for path in below)
    parts = {key: unflattened(f"{name}.{key}", arrays) for key in keys}
    return tuple(parts.values()) if "0" in parts else parts or None


def _stage(learner: Learner, state: PyTree, samples: PyTree, n: int) -> Arrays:
    outputs = learner.predict(state, take(samples, np.arange(2 * n)))
    summary = learner.summarize(state) if learner.summarize else {}
    try:
        return _by_column(_flattened("outputs", outputs), n) | _flattened("summary", summary)
    except ValueError as error:
        raise Refusal(error) from None


def _by_column(outputs: Arrays, n: int) -> Arrays:
    for array in outputs.values() or [np.empty(0)]:
        if array.shape[:1] != (2 * n,):
            raise ValueError(
                f"predict must return one output for each of the {2 * n} samples that it is given, but gave "
                f"shape {array.shape}."
            )
    diverged = any(np.isnan(array).any() for array in outputs.values() if array.dtype.kind == "f")
    by_column = {name: array.reshape(n, 2, *array.shape[1:]) for name, array in outputs.items()}
    return by_column | {"diverged": np.array(diverged)}


@dataclasses.dataclass(frozen=True)
class PythonRun:
    """`samples` is the data at the run's supersample: both columns of each row in turn."""

    key_words: UInt32[np.ndarray, " 2"]
    run: tuple[int, int]
    mask: UInt8[np.ndarray, " n"]
    samples: PyTree

    def _stages(self, learner: Learner) -> Iterator[Arrays]:
        n = len(self.mask)
        roles = (0, 1) if learner.held_out else (0,)
        halves = [take(self.samples, 2 * np.arange(n) + (self.mask ^ role)) for role in roles]
        state = learner.init(seed_of(self.key_words, self.run), *halves)
        for start, stop in itertools.pairwise((0, *learner.epochs)):
            for epoch in range(start, stop):
                assert learner.train_epoch, "A learner without one stops at epoch 0."
                state = learner.train_epoch(seed_of(self.key_words, self.run, epoch + 1), state, *halves)
            yield _stage(learner, state, self.samples, n)

    def _arrays(self, learner: Learner) -> Arrays:
        stages = list(self._stages(learner))
        if learner.train_epoch is None:
            return stages[0]
        return {name: np.stack([stage[name] for stage in stages]) for name in stages[0]}

    def outcome(self, learner: Learner) -> Outcome:
        """Trains and predicts. A failure is returned, so that the runs sent along with this one are kept."""
        start = time.perf_counter()
        try:
            arrays = self._arrays(learner)
        except Exception as error:
            failure = Failure(
                f"{type(error).__name__}: {error}", traceback.format_exc(), isinstance(error, Refusal)
            )
            return Outcome(self.run, 0.0, {}, failure)
        return Outcome(self.run, time.perf_counter() - start, arrays)
