"""How the built-in tasks train: their optimizers, and gradient descent over shuffled batches."""

from __future__ import annotations

import abc
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from genbound_jax.langevin.gradient_samples import gradient_samples
from genbound_jax.langevin.information import sgld_information
from genbound_jax.langevin.sgld import sgld
from genbound_jax.models.initial import Variables
from genbound_jax.models.small import Outputs
from genbound_jax.tasks.flags import ResolvedFlags
from genbound_jax.training.program import Program

Adam = tuple[float, float, float]
# The places of some samples in the pool.
Positions = Int[Array, " batch"]
# A batch's loss, and the collections that computing it has updated, such as batch statistics.
LossAndUpdates = tuple[Float[Array, ""], Variables]
# A model's Flax collections, each run with its own batch statistics, and its optimizer's state.
_State = tuple[Variables, optax.OptState]
_USUAL_ADAM = (0.9, 0.999, 1e-8)
# For SGLD's tracking a batch is split into so many groups, each of which gives one sample of the gradient.
_SAMPLE_GROUPS = 4


class Optimizer(struct.PyTreeNode):
    """A choice of optimizer. Its step size and noise are arguments, so other values compile nothing.

    Attributes:
        name: "adam", "sgd" or "sgld".
        learning_rate: the step size, or the first one of the published schedule.
        noise_std: SGLD's noise. With None, the step size and the noise follow the published schedules.
        sgld_noise: "textbook" or "authors", the two readings of the published schedule of noise.
        track_every: SGLD measures its information at every so many steps.
        adam: Adam's two rates of decay, and its epsilon.
    """

    name: str = struct.field(pytree_node=False)
    learning_rate: float
    noise_std: float | None = None
    sgld_noise: str = struct.field(pytree_node=False, default="textbook")
    track_every: int = struct.field(pytree_node=False, default=1)
    adam: Adam = struct.field(pytree_node=False, default=_USUAL_ADAM)

    @classmethod
    def of(cls, flags: ResolvedFlags, adam: Adam = _USUAL_ADAM) -> Optimizer:
        """The one that the flags choose."""
        choice = flags.optimizer, flags.learning_rate, flags.noise_std, flags.sgld_noise, flags.track_every
        return jax.tree.map(np.float32, cls(*choice, adam))

    def _published_step(self, step: Int[Array, ""]) -> Float[Array, ""]:
        """eta = learning_rate * 0.9 ** floor(step / 100)."""
        return self.learning_rate * 0.9 ** (step // 100)

    def _published_noise(self, step: Int[Array, ""]) -> Float[Array, ""]:
        """sigma = sqrt(2 eta / beta), at the inverse temperature beta = 10 exp(step / 100) in [100, 4000].

        The authors' code divides that by beta once more.
        """
        beta = jnp.clip(10 * jnp.exp(step / 100), 100, 4000)
        textbook = jnp.sqrt(2 * self._published_step(step) / beta)
        return textbook / beta if self.sgld_noise == "authors" else textbook

    def build(self, key: PRNGKeyArray) -> optax.GradientTransformationExtraArgs:
        """The transform. Only its `init` reads the key."""
        if self.name == "adam":
            return optax.adam(self.learning_rate, *self.adam)
        if self.name == "sgd":
            return optax.sgd(self.learning_rate, momentum=0.9)
        if self.noise_std is None:
            return sgld(self._published_step, self._published_noise, key=key, track_every=self.track_every)
        return sgld(self.learning_rate, self.noise_std, key=key, track_every=self.track_every)


def program_of(learner: PyTree, flags: ResolvedFlags) -> Program:
    """The program of a pytree with `init`, `train_epoch` and `predict`.

    Its leaves are arguments, so all cells whose learners differ only in those share one compiled program.
    """
    methods, is_tracked = type(learner), flags.optimizer == "sgld"
    return Program(
        init=Partial(methods.init, learner),
        train_epoch=Partial(methods.train_epoch, learner),
        predict=Partial(methods.predict, learner),
        summarize=Partial(sgld_information) if is_tracked else None,
        stops=np.array(flags.stops, np.int32),
        held_out=is_tracked,
    )


class Minibatches(struct.PyTreeNode, abc.ABC):
    """A learner that makes shuffled passes in equal batches of at most `batch_size`.

    The runs' data is the samples' positions alone. Pixels stay in the learner, once for all runs and as
    8-bit numbers, and become floats a batch at a time.
    """

    optimizer: Optimizer
    batch_size: int = struct.field(pytree_node=False)

    @abc.abstractmethod
    def start(self, key: PRNGKeyArray) -> Variables:
        """The model's variables before training."""

    @abc.abstractmethod
    def loss(self, variables: Variables, positions: Positions, key: PRNGKeyArray) -> LossAndUpdates:
        """The objective on a batch, in training mode."""

    @abc.abstractmethod
    def outputs(self, variables: Variables, positions: Positions) -> Outputs:
        """Those of a batch, in evaluation mode."""

    def init(self, key: PRNGKeyArray, *_: Positions) -> _State:
        weights_key, noise_key = jax.random.split(key)
        variables = self.start(weights_key)
        return variables, self.optimizer.build(noise_key).init(variables["params"])

    def _step(self, state: _State, item: tuple[PRNGKeyArray, list[Positions]]) -> tuple[_State, None]:
        """One step on the first batch. A second one, from the held-out half, is for SGLD's tracking."""
        variables, optimizer_state = state
        key, batches = item
        params = variables["params"]

        def loss_and_updates(params: PyTree, positions: Positions) -> LossAndUpdates:
            return self.loss(variables | {"params": params}, positions, key)

        def loss(params: PyTree, positions: Positions) -> Float[Array, ""]:
            return loss_and_updates(params, positions)[0]

        gradient, updated = jax.grad(loss_and_updates, has_aux=True)(params, batches[0])
        group_size = max(len(batches[0]) // _SAMPLE_GROUPS, 1)
        tracking = gradient_samples(loss, params, *batches, group_size=group_size) if batches[1:] else {}
        transform = self.optimizer.build(key)
        updates, optimizer_state = transform.update(gradient, optimizer_state, params, **tracking)
        variables = variables | updated | {"params": optax.apply_updates(params, updates)}
        return (variables, optimizer_state), None

    def train_epoch(self, key: PRNGKeyArray, state: _State, *halves: Positions) -> _State:
        n = len(halves[0])
        steps = math.ceil(n / self.batch_size)
        keys = jax.random.split(key, steps + 1)
        shuffled = jax.random.permutation(keys[0], n)
        order = shuffled[: n - n % steps].reshape(steps, -1)  # Equal batches leave a few samples out.
        batches = [half[order % len(half)] for half in halves]  # Beside a base, fewer are held out.
        return jax.lax.scan(self._step, state, (keys[1:], batches))[0]

    def predict(self, state: _State, positions: Positions) -> Outputs:
        variables, _ = state
        count = len(positions)
        steps = math.ceil(count / self.batch_size)
        batches = jnp.resize(positions, (steps, math.ceil(count / steps)))
        by_batch = jax.lax.map(lambda batch: self.outputs(variables, batch), batches)
        return {name: jax.lax.collapse(values, 0, 2)[:count] for name, values in by_batch.items()}
