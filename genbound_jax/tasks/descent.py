"""The optimizers of the tasks, and a learner that passes over shuffled batches."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import ClassVar, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from genbound_jax import objectives
from genbound_jax.langevin.gradient_samples import gradient_samples
from genbound_jax.langevin.information import sgld_information
from genbound_jax.langevin.sgld import sgld
from genbound_jax.studies.settings import ResolvedFlags
from genbound_jax.support.arrays import round_up
from genbound_jax.training.program import Program

_SAMPLE_GROUPS = 4


class Optimizer(NamedTuple):
    """A hashable choice of optimizer, so that equal learners share one compiled program."""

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
        return self.learning_rate * 0.9 ** (step // 100)

    def _published_noise(self, step: Int[Array, ""]) -> Float[Array, ""]:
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


class Learner(Protocol):
    """A hashable learner. Its arrays are not its own: each method takes them first, as `constants`."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[object]]]

    @property
    def optimizer(self) -> Optimizer: ...

    @property
    def init(self) -> Callable[..., PyTree]: ...

    @property
    def train_epoch(self) -> Callable[..., PyTree]: ...

    @property
    def predict(self) -> Callable[..., PyTree]: ...


def _with_rates(learner: Learner, rates: PyTree) -> Learner:
    return dataclasses.replace(learner, optimizer=learner.optimizer._replace(**rates))


def program_of(learner: Learner, constants: PyTree, flags: ResolvedFlags) -> Program:
    """The program of a learner. Those that differ only in step size and noise share a compiled program."""
    sizes = {name: getattr(learner.optimizer, name) for name in ("learning_rate", "noise_std")}
    rates = {name: np.float32(size) for name, size in sizes.items() if size is not None}
    general = _with_rates(learner, dict.fromkeys(rates, 0.0))
    methods = (_Method(general, name) for name in ("init", "train_epoch", "predict"))
    init, train_epoch, predict = (Partial(method, rates, constants) for method in methods)
    tracked = flags.optimizer == "sgld"
    summarize = Partial(sgld_information) if tracked else None
    return Program(init, train_epoch, predict, summarize, np.array(flags.stops, np.int32), held_out=tracked)


@dataclasses.dataclass(frozen=True)
class _Method:
    """Unlike a bound method, this is equal for equal learners."""

    learner: Learner
    name: str

    def __call__(self, rates: PyTree, *arguments: PyTree) -> PyTree:
        return getattr(_with_rates(self.learner, rates), self.name)(*arguments)


def in_batches(function: Callable[[PyTree], PyTree], samples: PyTree, size: int) -> PyTree:
    """`function` on all samples, at most `size` at a time."""
    count = len(jax.tree.leaves(samples)[0])
    batches = math.ceil(count / size)
    chosen = jnp.arange(round_up(count, batches)).reshape(batches, -1) % count
    results = jax.lax.map(lambda part: function(jax.tree.map(lambda leaf: leaf[part], samples)), chosen)
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:count], results)


def labelled_objective(outputs: dict[str, Array], labels: Int[Array, " batch"]) -> Float[Array, ""]:
    """Cross-entropy for a model with logits, else the supervised contrastive loss."""
    if "logits" in outputs:
        return objectives.cross_entropy(outputs["logits"], labels)
    return objectives.supervised_contrastive(outputs["embeddings"], labels)


class Pool(NamedTuple):
    """A learner's constants: the inputs and classes of all samples, and any pretrained weights."""

    inputs: PyTree
    labels: PyTree
    pretrained: PyTree = None


class State(NamedTuple):
    """A model's Flax collections, each run with its own batch statistics, and its optimizer's state."""

    variables: PyTree
    optimizer: optax.OptState


class Network(NamedTuple):
    """A model with its objective.

    Attributes:
        start: from (constants, key) to variables.
        loss: from (constants, variables, positions, key) to the loss and the updated collections.
        outputs: from (constants, variables, positions) to outputs, in evaluation mode.
    """

    start: Callable[..., PyTree]
    loss: Callable[..., tuple[Float[Array, ""], PyTree]]
    outputs: Callable[..., dict[str, Array]]


@dataclasses.dataclass(frozen=True)
class Minibatches:
    """Shuffled passes in equal batches of at most `batch_size`.

    The runs' data is the samples' positions alone. Pixels stay in `constants`, once for all runs and as
    8-bit numbers, and become floats a batch at a time.
    """

    network: Network
    optimizer: Optimizer
    batch_size: int

    def init(self, constants: PyTree, key: PRNGKeyArray, *_: object) -> State:
        weights, noise = jax.random.split(key)
        variables = self.network.start(constants, weights)
        return State(variables, self.optimizer.build(noise).init(variables["params"]))

    def _step(
        self, constants: PyTree, state: State, item: tuple[PRNGKeyArray, list[Array]]
    ) -> tuple[State, None]:
        key, batches = item
        params = state.variables["params"]

        def loss(params: PyTree, positions: Int[Array, " batch"]) -> tuple[Float[Array, ""], PyTree]:
            return self.network.loss(constants, state.variables | {"params": params}, positions, key)

        gradient, updated = jax.grad(loss, has_aux=True)(params, batches[0])
        group_size = max(len(batches[0]) // _SAMPLE_GROUPS, 1)
        tracking: Mapping[str, object] = {}
        if len(batches) > 1:
            tracking = gradient_samples(lambda *both: loss(*both)[0], params, *batches, group_size=group_size)
        updates, optimizer = self.optimizer.build(key).update(gradient, state.optimizer, params, **tracking)
        variables = state.variables | updated | {"params": optax.apply_updates(params, updates)}
        return State(variables, optimizer), None

    def train_epoch(
        self, constants: PyTree, key: PRNGKeyArray, state: State, *halves: Int[Array, " n"]
    ) -> State:
        n = len(halves[0])
        steps = math.ceil(n / self.batch_size)
        keys = jax.random.split(key, steps + 1)
        order = jax.random.permutation(keys[0], n)[: n - n % steps].reshape(steps, -1)
        batches = [half[order] for half in halves]
        state, _ = jax.lax.scan(functools.partial(self._step, constants), state, (keys[1:], batches))
        return state

    def predict(self, constants: PyTree, state: State, positions: Int[Array, " samples"]) -> dict[str, Array]:
        return in_batches(
            functools.partial(self.network.outputs, constants, state.variables), positions, self.batch_size
        )
