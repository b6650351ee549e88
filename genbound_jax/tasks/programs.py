"""From the learner of a built-in task to its program, which many cells of an experiment can share."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import ClassVar, Protocol

import numpy as np
from jax.tree_util import Partial
from jaxtyping import PyTree

from genbound_jax.langevin.information import sgld_information
from genbound_jax.tasks.flags import ResolvedFlags
from genbound_jax.tasks.optimizers import Optimizer
from genbound_jax.training.program import Program


class TaskLearner(Protocol):
    """A frozen dataclass. Its arrays are not its own: each method takes them first, as `constants`."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[object]]]

    @property
    def optimizer(self) -> Optimizer: ...

    @property
    def init(self) -> Callable[..., PyTree]: ...

    @property
    def train_epoch(self) -> Callable[..., PyTree]: ...

    @property
    def predict(self) -> Callable[..., PyTree]: ...


def _with_rates(learner: TaskLearner, rates: Mapping[str, float]) -> TaskLearner:
    optimizer = learner.optimizer._replace(**rates)  # type: ignore[arg-type]
    return dataclasses.replace(learner, optimizer=optimizer)


@dataclasses.dataclass(frozen=True)
class _Method:
    """A learner's method that takes its step size and noise first. It is equal for equal learners."""

    learner: TaskLearner
    name: str

    def __call__(self, rates: Mapping[str, float], *arguments: PyTree) -> PyTree:
        method = getattr(_with_rates(self.learner, rates), self.name)
        return method(*arguments)


def program_of(learner: TaskLearner, constants: PyTree, flags: ResolvedFlags) -> Program:
    """The program of a learner. Those that differ only in step size and noise are compiled once."""
    rates = {"learning_rate": np.float32(learner.optimizer.learning_rate)}
    if learner.optimizer.noise_std is not None:
        rates["noise_std"] = np.float32(learner.optimizer.noise_std)
    without_rates = _with_rates(learner, dict.fromkeys(rates, 0.0))

    def method(name: str) -> Partial:
        return Partial(_Method(without_rates, name), rates, constants)

    is_tracked = flags.optimizer == "sgld"
    return Program(
        init=method("init"),
        train_epoch=method("train_epoch"),
        predict=method("predict"),
        summarize=Partial(sgld_information) if is_tracked else None,
        stops=np.array(flags.stops, np.int32),
        held_out=is_tracked,
    )
