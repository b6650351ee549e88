"""The CNN on MNIST's 4 and 9."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree, Shaped

from genbound_jax import objectives
from genbound_jax.data.labelled import read_labelled
from genbound_jax.models.initial import Variables, uniform_variables
from genbound_jax.models.small import CNN, MLP, Outputs
from genbound_jax.support.arrays import AnyArray
from genbound_jax.tasks.descent import LossAndUpdates, Minibatches, Optimizer, Positions, program_of
from genbound_jax.tasks.features import Workspace
from genbound_jax.tasks.flags import ResolvedFlags
from genbound_jax.tasks.task import LabelledTask, Setup

_MEAN, _SPREAD = 33.3, 78.6  # Of MNIST's 8-bit pixels.


class Classifier(Minibatches):
    """A new model, with the inputs and classes of all samples: the CNN on pixels, or an MLP on features."""

    model: CNN | MLP = struct.field(pytree_node=False)
    inputs: Shaped[AnyArray, "samples ..."]
    labels: Int[AnyArray, " samples"]

    def _batch(self, positions: Positions) -> Float[Array, "batch ..."]:
        x = jnp.asarray(self.inputs)[positions]
        return (x - _MEAN) / _SPREAD if isinstance(self.model, CNN) else x

    def _apply(self, variables: Variables, positions: Positions, key: PRNGKeyArray | None) -> PyTree:
        """The outputs and the new batch statistics. With a key it is in training mode."""
        return self.model.apply(variables, self._batch(positions), key is not None, mutable=["batch_stats"])

    def start(self, key: PRNGKeyArray) -> Variables:
        return uniform_variables(key, self.model, self._batch(jnp.arange(2)))

    def loss(self, variables: Variables, positions: Positions, key: PRNGKeyArray) -> LossAndUpdates:
        outputs, updated = self._apply(variables, positions, key)
        labels = jnp.asarray(self.labels)[positions]
        if self.model.classes:
            return objectives.cross_entropy(outputs["logits"], labels), updated
        return objectives.supervised_contrastive(outputs["embeddings"], labels), updated

    def outputs(self, variables: Variables, positions: Positions) -> Outputs:
        return self._apply(variables, positions, None)[0]


class Mnist(LabelledTask):
    """Cross-entropy at m = 1; otherwise the supervised contrastive objective."""

    name = "mnist"
    fitted_numbers = 2 * (32 + 32 + 64 + 256)  # The running means and variances.

    def __init__(self, flags: ResolvedFlags) -> None:
        super().__init__(flags, read_labelled(str(flags.data), 32), usual_classes=("4", "9"))
        if self.samples.ndim != 4 or min(self.samples.shape[1:3]) < 28:
            raise ValueError(
                "The CNN needs images of at least 28 x 28, but the samples have shape "
                f"{self.samples.shape[1:]}. Use the table task."
            )

    def setup(self, n: int, m: int, flags: ResolvedFlags, workspace: Workspace) -> Setup:
        model = CNN(self.classes if m == 1 else 0)
        learner = Classifier(Optimizer.of(flags), flags.batch, model, self.samples, self.codes)
        return Setup(program_of(learner, flags), np.arange(self.size, dtype=np.int32))
