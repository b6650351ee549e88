"""The MLP learner of the synthetic and table tasks: anchors, with positives and negatives drawn by label."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from genbound_jax import objectives
from genbound_jax.models.initial import uniform_variables
from genbound_jax.models.small import MLP
from genbound_jax.tasks.descent import Optimizer, program_of
from genbound_jax.tasks.task import Setup
from genbound_jax.training.gradient_samples import gradient_samples

Samples = tuple[Float[Array, "*batch features"], Int[Array, "*batch"]]
_SHARED_ROWS = 128


class Sizes(NamedTuple):
    """The true sizes within the padded ones. They are arguments, so nearby n share a compiled program."""

    n: Any
    anchors: Any
    steps_an_epoch: Any


class _State(NamedTuple):
    params: PyTree
    optimizer: optax.OptState
    step: Int[Array, ""]
    schedules: list[Int[Array, "steps anchors m"]]
    scaling: tuple[Float[Array, "..."], Float[Array, "..."]] | None


def draw_tuples(
    uniform: Float[Array, "steps anchors m"], labels: Int[Array, " rows"], n: Any
) -> Int[Array, "steps anchors m"]:
    """An anchor, a sample of its class, then samples of other classes. At m = 2 the two kinds alternate."""
    m = uniform.shape[-1]
    anchors = (uniform[..., :1] * n).astype(int).clip(max=n - 1)
    if m == 1:
        return anchors
    labels = jnp.where(jnp.arange(len(labels)) < n, labels, jnp.iinfo(labels.dtype).max)
    order = labels.argsort()
    start, end = labels[order].searchsorted(jnp.stack([labels, labels + 1]))[:, anchors]
    count, uniform = end - start, uniform[..., 1:]
    positive = start + (uniform * count).astype(int).clip(max=count - 1)
    negative = (end + (uniform * (n - count)).astype(int).clip(max=n - count - 1)) % n
    wants_positive = np.arange(uniform.shape[1])[:, None] % 2 == 0 if m == 2 else np.arange(m - 1) == 0
    return jnp.concatenate([anchors, order[jnp.where(wants_positive, positive, negative)]], -1)


@dataclasses.dataclass(frozen=True)
class AnchorLearner:
    """`scaling` standardises each "feature", or "all" together, with the training half's statistics."""

    model: MLP
    m: int
    anchors: int
    steps: int
    optimizer: Optimizer
    scaling: str | None

    def _fit_scaling(self, x: Float[Array, "rows features"], n: Any) -> Any:
        axis, real = 0 if self.scaling == "feature" else None, (jnp.arange(len(x)) < n)[:, None]
        # Measuring from the first sample makes the spread of a constant feature exactly zero.
        origin = x[0] if axis == 0 else x[0, 0]
        spread = (x - origin).std(axis, where=real)
        return origin + (x - origin).mean(axis, where=real), 1 / jnp.where(spread > 0, spread, jnp.inf)

    def _apply(self, params: PyTree, scaling: Any, x: Float[Array, "batch features"]) -> Any:
        return self.model.apply(params, x if scaling is None else (x - scaling[0]) * scaling[1])

    def init(self, sizes: Sizes, key: PRNGKeyArray, *halves: Samples) -> _State:
        weights, noise, batches = jax.random.split(key, 3)
        x = halves[0][0].astype(jnp.float32)
        params = uniform_variables(weights, self.model, x)
        # All batches are drawn here: a random draw inside the loop would cost more than the step itself.
        uniform = jax.random.uniform(batches, (self.steps, self.anchors, self.m))
        schedules = [draw_tuples(uniform, labels, sizes.n) for _, labels in halves]
        scaling = self._fit_scaling(x, sizes.n) if self.scaling else None
        return _State(params, self.optimizer.build(noise).init(params), jnp.int32(0), schedules, scaling)

    def _objective(
        self, params: PyTree, scaling: Any, batch: Samples, weights: Any = None
    ) -> Float[Array, ""]:
        x, labels = batch
        outputs = self._apply(params, scaling, x.reshape(-1, x.shape[-1]))
        if self.m == 1:
            return objectives.cross_entropy(outputs["logits"], labels[:, 0], weights=weights)
        # The gradient of a split is one concatenation, where that of each slice is a padded copy.
        anchor, second, rest = jnp.split(outputs["embeddings"].reshape(*labels.shape, -1), [1, 2], 1)
        if self.m == 2:
            return objectives.contrastive(
                anchor[:, 0], second[:, 0], labels[:, 0] == labels[:, 1], weights=weights
            )
        return objectives.npair(anchor[:, 0], second[:, 0], rest, weights=weights)

    def train_epoch(self, sizes: Sizes, key: PRNGKeyArray, state: _State, *halves: Samples) -> _State:
        weights = (jnp.arange(self.anchors) < sizes.anchors).astype(jnp.float32)

        def step(_: Any, state: _State) -> _State:
            def loss(params: PyTree, batch: Samples, weights: Any = None) -> Float[Array, ""]:
                return self._objective(params, state.scaling, batch, weights)

            chosen = [schedule[state.step] for schedule in state.schedules]
            batches = [(x[rows], labels[rows]) for (x, labels), rows in zip(halves, chosen, strict=True)]
            gradient = jax.grad(loss)(state.params, batches[0], weights)
            tracking = gradient_samples(loss, state.params, *batches) if batches[1:] else {}
            updates, optimizer = self.optimizer.build(key).update(
                gradient, state.optimizer, state.params, **tracking
            )
            return state._replace(
                params=optax.apply_updates(state.params, updates), optimizer=optimizer, step=state.step + 1
            )

        return jax.lax.fori_loop(0, sizes.steps_an_epoch, step, state)

    def predict(self, sizes: Sizes, state: _State, samples: Samples) -> Any:
        return self._apply(state.params, state.scaling, samples[0])


def sizes_at(n: int, flags: Any) -> Sizes:
    """The published schedule: min(50, n) // 5 anchors a step, and max(n // 50, 1) steps an epoch."""
    return Sizes(n, flags.batch_size or max(min(50, n) // 5, 2), max(n // 50, 1))


def padded_rows(n: int) -> int:
    """Small n are padded to one size."""
    return max(n, _SHARED_ROWS)


def anchor_setup(data: Any, classes: int, n: int, m: int, flags: Any, scaling: str | None = None) -> Setup:
    """The learner of one cell, on data of (features, class numbers)."""
    sizes, padded = sizes_at(n, flags), sizes_at(padded_rows(n), flags)
    # Gradient samples are those of single tuples, so SGLD's batches cannot be padded.
    anchors = (sizes if flags.optimizer == "sgld" else padded).anchors
    model = MLP(classes=classes if m == 1 else 0)
    learner = AnchorLearner(
        model, m, anchors, flags.epochs * padded.steps_an_epoch, Optimizer.of(flags), scaling
    )
    return Setup(program_of(learner, sizes, flags), data, padded_rows(n))


def anchor_work(features: int, n: int, m: int, flags: Any) -> float:
    """See `Task.work`."""
    sizes, weights = sizes_at(n, flags), 32 * features + 1600
    step = weights * (6 * sizes.anchors * m + 400)
    return (
        flags.epochs
        * sizes.steps_an_epoch
        * step
        * (1 + 20 / flags.track_every if flags.optimizer == "sgld" else 1)
    )
