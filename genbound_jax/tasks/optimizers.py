"""The optimizers of the built-in tasks, and the program that trains a task's learner with one."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from genbound_jax.langevin.information import sgld_information
from genbound_jax.langevin.sgld import sgld
from genbound_jax.tasks.flags import ResolvedFlags
from genbound_jax.training.program import Program

Adam = tuple[float, float, float]
_USUAL_ADAM = (0.9, 0.999, 1e-8)
_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Optimizer:
    """A choice of optimizer. Its step size and noise are arguments, so other values compile nothing.

    Attributes:
        name: "adam", "sgd" or "sgld".
        learning_rate: the step size, or the first one of the published schedule.
        noise_std: SGLD's noise. With None, the step size and the noise follow the published schedules.
        sgld_noise: "textbook" or "authors", the two readings of the published schedule of noise.
        track_every: SGLD measures its information at every so many steps.
        adam: Adam's two rates of decay, and its epsilon.
    """

    name: str = dataclasses.field(metadata=_STATIC)
    learning_rate: float
    noise_std: float | None = None
    sgld_noise: str = dataclasses.field(default="textbook", metadata=_STATIC)
    track_every: int = dataclasses.field(default=1, metadata=_STATIC)
    adam: Adam = dataclasses.field(default=_USUAL_ADAM, metadata=_STATIC)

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


def program_of(learner: PyTree, constants: PyTree, flags: ResolvedFlags, adam: Adam = _USUAL_ADAM) -> Program:
    """The program of a learner, which all cells with an equal learner share.

    Args:
        learner: a static pytree. Its `init` and `train_epoch` take the optimizer and the constants first, and
            its `predict` the constants.
        constants: the learner's arrays.
    """
    choice = flags.optimizer, flags.learning_rate, flags.noise_std, flags.sgld_noise, flags.track_every
    optimizer = jax.tree.map(np.float32, Optimizer(*choice, adam))
    methods, is_tracked = type(learner), flags.optimizer == "sgld"
    return Program(
        init=Partial(methods.init, learner, optimizer, constants),
        train_epoch=Partial(methods.train_epoch, learner, optimizer, constants),
        predict=Partial(methods.predict, learner, constants),
        summarize=Partial(sgld_information) if is_tracked else None,
        stops=np.array(flags.stops, np.int32),
        held_out=is_tracked,
    )
