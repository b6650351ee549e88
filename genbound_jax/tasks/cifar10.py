"""A pretrained ResNet-50 on CIFAR-10."""

from __future__ import annotations

from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, PRNGKeyArray, PyTree, UInt8

from genbound_jax.data.labelled import read_labelled
from genbound_jax.models.checkpoints import locate
from genbound_jax.models.initial import Variables, uniform_variables
from genbound_jax.models.resnet import ResNet, load_resnet, preprocess
from genbound_jax.models.small import MLP
from genbound_jax.tasks.descent import Optimizer, Positions, program_of
from genbound_jax.tasks.features import Workspace, checkpoint_digest
from genbound_jax.tasks.flags import ResolvedFlags
from genbound_jax.tasks.mnist import Classifier
from genbound_jax.tasks.task import LabelledTask, Setup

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


class FineTuning(Classifier):
    """An MLP as the new head of a pretrained ResNet, which trains with it on the pixels."""

    backbone: ResNet = struct.field(pytree_node=False)
    pretrained: Variables

    def _apply(self, variables: Variables, positions: Positions, key: PRNGKeyArray | None) -> PyTree:
        pixels = self._batch(positions)
        images = preprocess(pixels if key is None else augment(key, pixels), SIDE)
        features, updated = self.backbone.apply(variables, images, key is not None, mutable=["batch_stats"])
        return self.model.apply({"params": variables["params"]["head"]}, features), updated

    def start(self, key: PRNGKeyArray) -> Variables:
        head = uniform_variables(key, self.model, jnp.zeros((1, self.backbone.hidden_sizes[-1])))
        params = self.pretrained["params"] | {"head": head["params"]}
        return self.pretrained | {"params": params}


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

    def _extract(self, variables: Variables, pixels: _Pixels) -> Float[Array, "batch width"]:
        return cast(Array, self._backbone.apply(variables, preprocess(pixels, SIDE)))

    def setup(self, n: int, m: int, flags: ResolvedFlags, workspace: Workspace) -> Setup:
        optimizer, backbone, variables = Optimizer.of(flags), self._backbone, self._variables
        head = MLP((backbone.hidden_sizes[-1], 128), self.classes if m == 1 else 0)
        if flags.backbone == "frozen":
            features = workspace.features(self._extract, variables, self.samples.__getitem__, self.size)
            learner = Classifier(optimizer, flags.batch, head, features, self.codes)
        else:
            learner = FineTuning(optimizer, flags.batch, head, self.samples, self.codes, backbone, variables)
        return Setup(program_of(learner, flags), np.arange(self.size, dtype=np.int32))
