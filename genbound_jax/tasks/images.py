"""The tasks on labelled images: the CNN on MNIST's 4 and 9, and a pretrained ResNet-50 on CIFAR-10."""

from __future__ import annotations

from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree, Shaped, UInt8

from genbound_jax import objectives
from genbound_jax.data.labelled import read_labelled
from genbound_jax.models.checkpoints import locate
from genbound_jax.models.initial import Images, Variables, uniform_variables
from genbound_jax.models.resnet import ResNet, load_resnet, preprocess
from genbound_jax.models.small import CNN, MLP, Outputs
from genbound_jax.support.arrays import AnyArray
from genbound_jax.tasks.descent import LossAndUpdates, Minibatches, Optimizer, Positions, program_of
from genbound_jax.tasks.features import Workspace, checkpoint_digest
from genbound_jax.tasks.flags import ResolvedFlags
from genbound_jax.tasks.task import LabelledTask, Setup

SIDE = 224
_MEAN, _SPREAD = 33.3, 78.6  # Of MNIST's 8-bit pixels.
_Pixels = UInt8[Array, "batch height width channels"]
_Image = UInt8[Array, "height width channels"]


def _objective(outputs: Outputs, labels: Int[Array, " batch"]) -> Float[Array, ""]:
    """Cross-entropy for a model with logits, else the supervised contrastive loss."""
    if "logits" in outputs:
        return objectives.cross_entropy(outputs["logits"], labels)
    return objectives.supervised_contrastive(outputs["embeddings"], labels)


class CnnLearner(Minibatches):
    """The CNN, with the pixels and classes of all samples."""

    model: CNN = struct.field(pytree_node=False)
    pixels: UInt8[AnyArray, "samples height width channels"]
    labels: Int[AnyArray, " samples"]

    def _images(self, positions: Positions) -> Images:
        return (jnp.asarray(self.pixels)[positions] - _MEAN) / _SPREAD

    def start(self, key: PRNGKeyArray) -> Variables:
        return uniform_variables(key, self.model, self._images(jnp.arange(2)))

    def loss(self, variables: Variables, positions: Positions, key: PRNGKeyArray) -> LossAndUpdates:
        outputs, updated = self.model.apply(variables, self._images(positions), True, mutable=["batch_stats"])
        return _objective(outputs, jnp.asarray(self.labels)[positions]), dict(updated)

    def outputs(self, variables: Variables, positions: Positions) -> Outputs:
        return cast(Outputs, self.model.apply(variables, self._images(positions)))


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
        learner = CnnLearner(Optimizer.of(flags), flags.batch, model, self.samples, self.codes)
        return Setup(program_of(learner, flags), np.arange(self.size, dtype=np.int32))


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


class HeadLearner(Minibatches):
    """A new head on a ResNet.

    Attributes:
        inputs: the pixels of all samples, or their features if the backbone is frozen.
        pretrained: the backbone's variables, or None if it is frozen.
    """

    backbone: ResNet = struct.field(pytree_node=False)
    head: MLP = struct.field(pytree_node=False)
    inputs: Shaped[AnyArray, "samples ..."]
    labels: Int[AnyArray, " samples"]
    pretrained: Variables | None

    def _apply_head(self, variables: Variables, features: Float[Array, "batch width"]) -> Outputs:
        return cast(Outputs, self.head.apply({"params": variables["params"]["head"]}, features))

    def start(self, key: PRNGKeyArray) -> Variables:
        new_head = uniform_variables(key, self.head, jnp.zeros((1, self.head.widths[0])))["params"]
        pretrained = self.pretrained or {"params": {}}
        return pretrained | {"params": pretrained["params"] | {"head": new_head}}

    def loss(self, variables: Variables, positions: Positions, key: PRNGKeyArray) -> LossAndUpdates:
        x = jnp.asarray(self.inputs)[positions]
        updated: PyTree = {}
        if self.pretrained:
            images = preprocess(augment(key, x), SIDE)
            x, updated = self.backbone.apply(variables, images, True, mutable=["batch_stats"])
        return _objective(self._apply_head(variables, x), jnp.asarray(self.labels)[positions]), updated

    def outputs(self, variables: Variables, positions: Positions) -> Outputs:
        x = jnp.asarray(self.inputs)[positions]
        if self.pretrained:
            x = cast(Array, self.backbone.apply(variables, preprocess(x, SIDE)))
        return self._apply_head(variables, x)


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
        inputs, pretrained = self.samples, self._variables if flags.backbone == "full" else None
        if pretrained is None:
            inputs = workspace.features(self._extract, self._variables, self.samples.__getitem__, self.size)
        head = MLP((self._backbone.hidden_sizes[-1], 128), self.classes if m == 1 else 0)
        optimizer = Optimizer.of(flags)
        learner = HeadLearner(optimizer, flags.batch, self._backbone, head, inputs, self.codes, pretrained)
        return Setup(program_of(learner, flags), np.arange(self.size, dtype=np.int32))
