"""The MLP learner of the synthetic and table tasks: anchors, with positives and negatives drawn by label."""

from __future__ import annotations

import functools
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from genbound_jax import objectives
from genbound_jax.data.encoding import Encoder
from genbound_jax.langevin.gradient_samples import gradient_samples
from genbound_jax.models.initial import Variables, uniform_variables
from genbound_jax.models.small import MLP, Outputs
from genbound_jax.tasks.descent import Optimizer, program_of
from genbound_jax.tasks.flags import ResolvedFlags
from genbound_jax.tasks.task import Setup

_Labelled = tuple[Float[Array, "*batch features"], Int[Array, "*batch"]]
_RealRows = int | Int[Array, ""]
_SHARED_ROWS = 128


class Inputs(NamedTuple):
    """How features are to be encoded: as pixels, which share one scale, or as a table's columns."""

    are_pixels: bool = False
    categories: int = 0

    def fit_encoder(self, x: Float[Array, "rows features"], n: _RealRows) -> Encoder:
        """The encoder of a training half, whose first n rows are real."""
        real = jnp.arange(len(x)) < n
        if not self.are_pixels:
            return Encoder.fit(x, self.categories, real)
        mean, factor, slots = Encoder.fit(x.reshape(-1, 1), 0, real.repeat(x.shape[1]))
        return Encoder(mean.repeat(x.shape[1]), factor, slots)


class _State(NamedTuple):
    params: Variables
    optimizer: optax.OptState
    step: Int[Array, ""]
    schedules: list[Int[Array, "steps anchors m"]]
    encoder: Encoder | None


def _below(limit: int | Int[Array, "..."], uniform: Float[Array, "*shape"]) -> Int[Array, "*shape"]:
    """Whole numbers that are uniform below `limit`, from numbers that are uniform in [0, 1)."""
    return (uniform * limit).astype(int).clip(max=limit - 1)


def draw_tuples(
    uniform: Float[Array, "steps anchors m"], labels: Int[Array, " rows"], n: _RealRows
) -> Int[Array, "steps anchors m"]:
    """An anchor, a sample of its class, then samples of other classes. At m = 2 the two kinds alternate."""
    m = uniform.shape[-1]
    anchors = _below(n, uniform[..., :1])
    if m == 1:
        return anchors
    is_real = jnp.arange(len(labels)) < n
    labels = jnp.where(is_real, labels, jnp.iinfo(labels.dtype).max)  # The padding sorts last.
    order = labels.argsort()
    # In this order, each anchor's class is the stretch from start to end, and the others wrap around it.
    start, end = labels[order].searchsorted(jnp.stack([labels, labels + 1]))[:, anchors]
    count = end - start
    positive = start + _below(count, uniform[..., 1:])
    negative = (end + _below(n - count, uniform[..., 1:])) % n
    is_even_anchor = np.arange(uniform.shape[1])[:, None] % 2 == 0
    is_second = np.arange(m - 1) == 0
    wants_positive = is_even_anchor if m == 2 else is_second
    partners = order[jnp.where(wants_positive, positive, negative)]
    return jnp.concatenate([anchors, partners], -1)


class AnchorLearner(struct.PyTreeNode):
    """A learner whose true sizes are arguments within padded ones, so that nearby n share a program.

    Attributes:
        n: how many samples of a training half are real.
        anchors: how many of the tuples in a step count.
        schedule_shape: the steps of all epochs, the tuples in each, and m, all as they are padded.
        inputs: how each run's training half encodes the features. With None they are taken as they are.
    """

    optimizer: Optimizer
    n: int
    anchors: int
    steps_an_epoch: int
    schedule_shape: tuple[int, int, int] = struct.field(pytree_node=False)
    model: MLP = struct.field(pytree_node=False)
    inputs: Inputs | None = struct.field(pytree_node=False)

    def _apply(self, params: Variables, encoder: Encoder | None, x: Float[Array, "batch width"]) -> Outputs:
        return cast(Outputs, self.model.apply(params, encoder(x) if encoder else x))

    def init(self, key: PRNGKeyArray, *halves: _Labelled) -> _State:
        weights_key, noise_key, batches_key = jax.random.split(key, 3)
        x = halves[0][0].astype(jnp.float32)
        encoder = self.inputs.fit_encoder(x, self.n) if self.inputs else None
        params = uniform_variables(weights_key, self.model, encoder(x) if encoder else x)
        # All batches are drawn here: a random draw inside the loop would cost more than the step itself.
        uniform = jax.random.uniform(batches_key, self.schedule_shape)
        schedules = [draw_tuples(uniform, labels, self.n) for _, labels in halves]
        optimizer_state = self.optimizer.build(noise_key).init(params)
        return _State(params, optimizer_state, jnp.int32(0), schedules, encoder)

    def _objective(
        self, encoder: Encoder | None, params: Variables, batch: _Labelled, weights: objectives.Weights = None
    ) -> Float[Array, ""]:
        x, labels = batch
        m = labels.shape[1]
        outputs = self._apply(params, encoder, x.reshape(-1, x.shape[-1]))
        if m == 1:
            return objectives.cross_entropy(outputs["logits"], labels[:, 0], weights=weights)
        # The gradient of a split is one concatenation, where that of each slice is a padded copy.
        anchor, second, rest = jnp.split(outputs["embeddings"].reshape(*labels.shape, -1), [1, 2], 1)
        if m == 2:
            same_class = labels[:, 0] == labels[:, 1]
            return objectives.contrastive(anchor[:, 0], second[:, 0], same_class, weights=weights)
        return objectives.npair(anchor[:, 0], second[:, 0], rest, weights=weights)

    def train_epoch(self, key: PRNGKeyArray, state: _State, *halves: _Labelled) -> _State:
        weights = (jnp.arange(self.schedule_shape[1]) < self.anchors).astype(jnp.float32)

        def step(_: object, state: _State) -> _State:
            loss = functools.partial(self._objective, state.encoder)

            chosen = [schedule[state.step] for schedule in state.schedules]
            batches = [(x[rows], labels[rows]) for (x, labels), rows in zip(halves, chosen, strict=True)]
            gradient = jax.grad(loss)(state.params, batches[0], weights)
            tracking = gradient_samples(loss, state.params, *batches) if len(batches) > 1 else {}
            transform = self.optimizer.build(key)
            updates, optimizer_state = transform.update(gradient, state.optimizer, state.params, **tracking)
            params = optax.apply_updates(state.params, updates)
            return state._replace(params=params, optimizer=optimizer_state, step=state.step + 1)

        return jax.lax.fori_loop(0, self.steps_an_epoch, step, state)

    def predict(self, state: _State, samples: _Labelled) -> Outputs:
        return self._apply(state.params, state.encoder, samples[0])


def _schedule(samples: int, flags: ResolvedFlags) -> tuple[int, int]:
    """As published: min(50, n) // 5 anchors a step, and max(n // 50, 1) steps an epoch."""
    anchors = flags.batch_size or max(min(50, samples) // 5, 2)
    return anchors, max(samples // 50, 1)


def padded_rows(n: int) -> int:
    """Small n are padded to one size."""
    return max(n, _SHARED_ROWS)


def anchor_setup(
    data: PyTree,
    classes: int,
    n: int,
    m: int,
    flags: ResolvedFlags,
    inputs: Inputs | None = None,
    per_group: int = 1,
) -> Setup:
    """The learner of one cell, on data of (features, class numbers). It trains on n x per_group samples."""
    anchors, steps = _schedule(n * per_group, flags)
    padded_anchors, padded_steps = _schedule(padded_rows(n) * per_group, flags)
    if flags.optimizer == "sgld":  # Gradient samples are those of single tuples, so batches cannot be padded.
        padded_anchors = anchors
    shape = (flags.epochs * padded_steps, padded_anchors, m)
    model = MLP(classes=classes if m == 1 else 0)
    learner = AnchorLearner(Optimizer.of(flags), n * per_group, anchors, steps, shape, model, inputs)
    return Setup(program_of(learner, flags), data, padded_rows(n))
