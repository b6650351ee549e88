"""A pretrained ResNet-50 with a new head, on CIFAR-10 or any images."""

from __future__ import annotations

import functools
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree, UInt8

from genbound_jax.data.labelled import read_labelled
from genbound_jax.models.checkpoints import locate
from genbound_jax.models.initial import Variables, uniform_variables
from genbound_jax.models.resnet import ResNet, load_resnet, preprocess
from genbound_jax.models.small import MLP, Outputs
from genbound_jax.tasks.descent import (
    LossAndUpdates,
    Minibatches,
    Network,
    Pool,
    Positions,
    labelled_objective,
)
from genbound_jax.tasks.features import frozen_features
from genbound_jax.tasks.flags import ResolvedFlags
from genbound_jax.tasks.labelled import LabelledTask
from genbound_jax.tasks.optimizers import program_of
from genbound_jax.tasks.task import Setup, Workspace, checkpoint_digest

SIDE = 224
_Pixels = UInt8[Array, "batch height width channels"]
_Image = UInt8[Array, "height width channels"]


def augment(key: PRNGKeyArray, pixels: _Pixels) -> _Pixels:
    """Random flips, and crops after padding each side by an eighth."""
    pad = pixels.shape[1] // 8

    def one(key: PRNGKeyArray, image: _Image) -> _Image:
        choices = np.array([2 * pad + 1, 2 * pad + 1, 2])
        top, left, flip = jax.random.randint(key, (3,), 0, choices)
        padded = jnp.pad(image, ((pad, pad), (pad, pad), (0, 0)))
        crop = jax.lax.dynamic_slice(padded, (top, left, 0), image.shape)
        return jnp.where(flip, crop[:, ::-1], crop)

    return jax.vmap(one)(jax.random.split(key, len(pixels)), pixels)


@functools.cache
def resnet_network(backbone: ResNet, classes: int, frozen: bool) -> Network:
    """Its constants are a `Pool` of features if `frozen`, and otherwise of pixels."""
    width = backbone.hidden_sizes[-1]
    head = MLP((width, 128), classes)

    def apply_head(variables: Variables, features: Float[Array, "batch width"]) -> Outputs:
        return cast(Outputs, head.apply({"params": variables["params"]["head"]}, features))

    def start(pool: Pool, key: PRNGKeyArray) -> Variables:
        new_head = uniform_variables(key, head, jnp.zeros((1, width)))["params"]
        pretrained = pool.pretrained or {"params": {}}
        return pretrained | {"params": pretrained["params"] | {"head": new_head}}

    def loss(pool: Pool, variables: Variables, positions: Positions, key: PRNGKeyArray) -> LossAndUpdates:
        x = jnp.asarray(pool.inputs)[positions]
        updated: PyTree = {}
        if not frozen:
            images = preprocess(augment(key, x), SIDE)
            x, updated = backbone.apply(variables, images, True, mutable=["batch_stats"])
        labels = jnp.asarray(pool.labels)[positions]
        return labelled_objective(apply_head(variables, x), labels), updated

    def outputs(pool: Pool, variables: Variables, positions: Positions) -> Outputs:
        x = jnp.asarray(pool.inputs)[positions]
        if not frozen:
            x = cast(Array, backbone.apply(variables, preprocess(x, SIDE)))
        return apply_head(variables, x)

    return Network(start, loss, outputs)


class Cifar10(LabelledTask):
    """A frozen backbone sees each image once, so only full fine-tuning has flips and crops."""

    name = "cifar10"

    def __init__(self, flags: ResolvedFlags) -> None:
        super().__init__(flags, read_labelled(str(flags.data), SIDE))
        if self.samples.ndim != 4:
            raise ValueError("The ResNet needs images, but the data has feature vectors. Use the table task.")
        folder = locate(str(flags.checkpoint))
        self._backbone, self._variables = load_resnet(folder)
        self.files["the checkpoint"] = checkpoint_digest(folder, self._variables)
        self._frozen = flags.backbone == "frozen"
        self._features: Float[np.ndarray, "samples width"] | None = None

    def _extract(self, variables: Variables, pixels: _Pixels) -> Float[Array, "batch width"]:
        return cast(Array, self._backbone.apply(variables, preprocess(pixels, SIDE)))

    def _pool(self, workspace: Workspace) -> Pool:
        if not self._frozen:
            return Pool(self.samples, self.codes, self._variables)
        if self._features is None:
            pixels_at = self.samples.__getitem__
            self._features = frozen_features(self._extract, self._variables, pixels_at, self.size, workspace)
        return Pool(self._features, self.codes)

    def setup(self, n: int, m: int, flags: ResolvedFlags, workspace: Workspace) -> Setup:
        network = resnet_network(self._backbone, self.classes if m == 1 else 0, self._frozen)
        learner = Minibatches(network, flags.batch)
        program = program_of(learner, self._pool(workspace), flags)
        return Setup(program, np.arange(self.size, dtype=np.int32))
