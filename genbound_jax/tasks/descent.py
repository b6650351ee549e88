"""The learner of the image tasks: gradient descent over shuffled batches."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree, Shaped

from genbound_jax import objectives
from genbound_jax.langevin.gradient_samples import gradient_samples
from genbound_jax.models.initial import Variables
from genbound_jax.models.small import Outputs
from genbound_jax.support.arrays import AnyArray
from genbound_jax.tasks.optimizers import Optimizer

# The places of some samples in the pool.
Positions = Int[Array, " batch"]
# A batch's loss, and the collections that computing it has updated, such as batch statistics.
LossAndUpdates = tuple[Float[Array, ""], Variables]

_KeyAndBatches = tuple[PRNGKeyArray, list[Positions]]
# For SGLD's tracking a batch is split into so many groups, each of which gives one sample of the gradient.
_SAMPLE_GROUPS = 4


def labelled_objective(outputs: Outputs, labels: Int[Array, " batch"]) -> Float[Array, ""]:
    """Cross-entropy for a model with logits, else the supervised contrastive loss."""
    if "logits" in outputs:
        return objectives.cross_entropy(outputs["logits"], labels)
    return objectives.supervised_contrastive(outputs["embeddings"], labels)


class Pool(NamedTuple):
    """A learner's constants: the inputs and classes of all samples, and any pretrained weights."""

    inputs: Shaped[AnyArray, "samples ..."]
    labels: Int[AnyArray, " samples"]
    pretrained: Variables | None = None


class _State(NamedTuple):
    """A model's Flax collections, each run with its own batch statistics, and its optimizer's state."""

    variables: Variables
    optimizer: optax.OptState


class Network(NamedTuple):
    """A model with its objective.

    Attributes:
        start: from (constants, key) to variables.
        loss: from (constants, variables, positions, key) to the loss and the updated collections.
        outputs: from (constants, variables, positions) to outputs, in evaluation mode.
    """

    start: Callable[..., Variables]
    loss: Callable[..., LossAndUpdates]
    outputs: Callable[..., Outputs]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Minibatches:
    """Shuffled passes in equal batches of at most `batch_size`.

    The runs' data is the samples' positions alone. Pixels stay in `constants`, once for all runs and as
    8-bit numbers, and become floats a batch at a time.
    """

    network: Network
    batch_size: int

    def init(self, optimizer: Optimizer, constants: PyTree, key: PRNGKeyArray, *_: object) -> _State:
        weights_key, noise_key = jax.random.split(key)
        variables = self.network.start(constants, weights_key)
        optimizer_state = optimizer.build(noise_key).init(variables["params"])
        return _State(variables, optimizer_state)

    def _step(
        self, optimizer: Optimizer, constants: PyTree, state: _State, item: _KeyAndBatches
    ) -> tuple[_State, None]:
        """One step on the first batch. A second one, from the held-out half, is for SGLD's tracking."""
        key, batches = item
        params = state.variables["params"]

        def loss_and_updates(params: PyTree, positions: Positions) -> LossAndUpdates:
            return self.network.loss(constants, state.variables | {"params": params}, positions, key)

        def loss(params: PyTree, positions: Positions) -> Float[Array, ""]:
            return loss_and_updates(params, positions)[0]

        gradient, updated = jax.grad(loss_and_updates, has_aux=True)(params, batches[0])
        tracking: Mapping[str, object] = {}
        if len(batches) > 1:
            group_size = max(len(batches[0]) // _SAMPLE_GROUPS, 1)
            tracking = gradient_samples(loss, params, *batches, group_size=group_size)

        updates, optimizer_state = optimizer.build(key).update(gradient, state.optimizer, params, **tracking)
        variables = state.variables | updated | {"params": optax.apply_updates(params, updates)}
        return _State(variables, optimizer_state), None

    def train_epoch(
        self, optimizer: Optimizer, constants: PyTree, key: PRNGKeyArray, state: _State, *halves: Positions
    ) -> _State:
        n = len(halves[0])
        steps = math.ceil(n / self.batch_size)
        keys = jax.random.split(key, steps + 1)
        shuffled = jax.random.permutation(keys[0], n)
        order = shuffled[: n - n % steps].reshape(steps, -1)  # Equal batches leave a few samples out.
        batches = [half[order % len(half)] for half in halves]  # Beside a base, fewer are held out.
        step = functools.partial(self._step, optimizer, constants)
        return jax.lax.scan(step, state, (keys[1:], batches))[0]

    def predict(self, constants: PyTree, state: _State, positions: Positions) -> Outputs:
        count = len(positions)
        steps = math.ceil(count / self.batch_size)
        batches = jnp.resize(positions, (steps, math.ceil(count / steps)))
        by_batch = jax.lax.map(functools.partial(self.network.outputs, constants, state.variables), batches)
        return {name: jax.lax.collapse(values, 0, 2)[:count] for name, values in by_batch.items()}
