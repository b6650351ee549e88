"""The CNN on MNIST's 4 and 9, or on any small images."""

from __future__ import annotations

import functools
from typing import cast

import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from genbound_jax.data.labelled import read_labelled
from genbound_jax.models.initial import Images, Variables, uniform_variables
from genbound_jax.models.small import CNN, Outputs
from genbound_jax.tasks.descent import (
    LossAndUpdates,
    Minibatches,
    Network,
    Pool,
    Positions,
    labelled_objective,
)
from genbound_jax.tasks.flags import ResolvedFlags
from genbound_jax.tasks.labelled import LabelledTask
from genbound_jax.tasks.optimizers import program_of
from genbound_jax.tasks.task import Setup, Workspace

_MEAN, _SPREAD = 33.3, 78.6  # Of MNIST's 8-bit pixels.


def _inputs(pool: Pool, positions: Positions) -> Images:
    return (jnp.asarray(pool.inputs)[positions] - _MEAN) / _SPREAD


@functools.cache
def cnn_network(classes: int) -> Network:
    """A network whose constants are a `Pool` of pixels. With no classes it trains an embedding."""
    model = CNN(classes)

    def start(pool: Pool, key: PRNGKeyArray) -> Variables:
        return uniform_variables(key, model, _inputs(pool, jnp.arange(2)))

    def loss(pool: Pool, variables: Variables, positions: Positions, key: PRNGKeyArray) -> LossAndUpdates:
        outputs, updated = model.apply(variables, _inputs(pool, positions), True, mutable=["batch_stats"])
        return labelled_objective(outputs, jnp.asarray(pool.labels)[positions]), dict(updated)

    def outputs(pool: Pool, variables: Variables, positions: Positions) -> Outputs:
        return cast(Outputs, model.apply(variables, _inputs(pool, positions)))

    return Network(start, loss, outputs)


class Mnist(LabelledTask):
    """Cross-entropy at m = 1; otherwise the supervised contrastive objective."""

    name = "mnist"

    def __init__(self, flags: ResolvedFlags) -> None:
        super().__init__(flags, read_labelled(str(flags.data), 32), usual_classes=("4", "9"))
        if self.samples.ndim != 4 or min(self.samples.shape[1:3]) < 28:
            raise ValueError(
                "The CNN needs images of at least 28 x 28, but the samples have shape "
                f"{self.samples.shape[1:]}. Use the table task."
            )

    def fitted_numbers(self) -> int:
        return 2 * (32 + 32 + 64 + 256)  # The running means and variances.

    def setup(self, n: int, m: int, flags: ResolvedFlags, workspace: Workspace) -> Setup:
        network = cnn_network(self.classes if m == 1 else 0)
        learner = Minibatches(network, flags.batch)
        program = program_of(learner, Pool(self.samples, self.codes), flags)
        return Setup(program, np.arange(self.size, dtype=np.int32))
