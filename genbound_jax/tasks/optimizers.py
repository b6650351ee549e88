"""The optimizers that the built-in tasks offer: Adam, SGD with momentum, and SGLD."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from genbound_jax.langevin.sgld import sgld
from genbound_jax.tasks.flags import ResolvedFlags


class Optimizer(NamedTuple):
    """A hashable choice of optimizer, so that equal learners share one compiled program.

    Attributes:
        name: "adam", "sgd" or "sgld".
        learning_rate: the step size, or the first one of the published schedule.
        noise_std: SGLD's noise. With None, the step size and the noise follow the published schedules.
        sgld_noise: "textbook" or "authors", the two readings of the published schedule of noise.
        track_every: SGLD measures its information at every so many steps.
        adam: Adam's two rates of decay, and its epsilon.
    """

    name: str
    learning_rate: float
    noise_std: float | None = None
    sgld_noise: str = "textbook"
    track_every: int = 1
    adam: tuple[float, float, float] = (0.9, 0.999, 1e-8)

    @classmethod
    def of(cls, flags: ResolvedFlags) -> Optimizer:
        """The choice that the flags make."""
        return cls(flags.optimizer, flags.learning_rate, flags.noise_std, flags.sgld_noise, flags.track_every)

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
