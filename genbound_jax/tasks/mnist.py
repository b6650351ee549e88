"""The CNN on MNIST's 4 and 9, or on any small images."""

from __future__ import annotations

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from genbound_jax.data.labelled import read_labelled
from genbound_jax.models.initial import uniform_variables
from genbound_jax.models.small import CNN
from genbound_jax.tasks.descent import Minibatches, Optimizer, labelled_objective, program_of
from genbound_jax.tasks.settings import Training
from genbound_jax.tasks.task import LabelledTask, Setup, Workspace

_MEAN, _SPREAD = 33.3, 78.6  # Of MNIST's 8-bit pixels.


def _inputs(constants: Any, positions: Int[Array, " batch"]) -> Float[Array, "batch height width channels"]:
    return (constants[0][positions] - _MEAN) / _SPREAD


@functools.cache
def cnn_learner(classes: int, optimizer: Optimizer, batch_size: int) -> Minibatches:
    """A learner whose constants are (pixels, class numbers). With no classes it trains an embedding."""
    model = CNN(classes)

    def start(constants: Any, key: PRNGKeyArray) -> PyTree:
        return uniform_variables(key, model, _inputs(constants, jnp.arange(2)))

    def loss(constants: Any, variables: PyTree, positions: Int[Array, " batch"], key: PRNGKeyArray) -> Any:
        outputs, updated = model.apply(
            variables, _inputs(constants, positions), True, mutable=["batch_stats"]
        )
        return labelled_objective(outputs, constants[1][positions]), updated

    def outputs(constants: Any, variables: PyTree, positions: Int[Array, " batch"]) -> Any:
        return model.apply(variables, _inputs(constants, positions))

    return Minibatches(start, loss, outputs, optimizer, batch_size)


class Mnist(LabelledTask):
    """Cross-entropy at m = 1; otherwise the supervised contrastive objective."""

    name = "mnist"

    def __init__(self, flags: Training) -> None:
        super().__init__(flags, read_labelled(str(flags.data), 32), usual_classes=("4", "9"))
        if self.samples.ndim != 4 or min(self.samples.shape[1:3]) < 28:
            raise ValueError(
                "The CNN needs images of at least 28 x 28, but the samples have shape "
                f"{self.samples.shape[1:]}. Use the table task."
            )

    def fitted_numbers(self) -> int:
        return 2 * (32 + 32 + 64 + 256)  # The running means and variances.

    def work(self, n: int, m: int) -> float:
        tracking = 1.6 / self.flags.track_every if self.flags.optimizer == "sgld" else 0
        reports = self.flags.epochs / (self.flags.report_every or self.flags.epochs)
        return (
            n * 3e4 * np.prod(self.samples.shape[1:3]) * (self.flags.epochs * (1 + tracking) + 0.6 * reports)
        )

    def setup(self, n: int, m: int, workspace: Workspace) -> Setup:
        learner = cnn_learner(self.classes if m == 1 else 0, Optimizer.of(self.flags), self.flags.batch_size)
        return Setup(
            program_of(learner, (self.samples, self.codes), self.flags), np.arange(self.size, dtype=np.int32)
        )
