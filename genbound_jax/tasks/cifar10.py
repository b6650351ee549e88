"""A pretrained ResNet-50 with a new head, on CIFAR-10 or any images."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree, UInt8

from genbound_jax.data.labelled import read_labelled
from genbound_jax.models.checkpoints import locate
from genbound_jax.models.initial import uniform_variables
from genbound_jax.models.resnet import ResNet, load_resnet, preprocess
from genbound_jax.models.small import MLP
from genbound_jax.studies.settings import ResolvedFlags
from genbound_jax.studies.task import Setup, Workspace
from genbound_jax.tasks.descent import Minibatches, Network, Optimizer, Pool, labelled_objective, program_of
from genbound_jax.tasks.features import frozen_features
from genbound_jax.tasks.labelled import LabelledTask

SIDE = 224
Pixels = UInt8[Array, "batch height width channels"]


def augment(key: PRNGKeyArray, pixels: Pixels) -> Pixels:
    """Random flips, and crops after padding each side by an eighth."""
    pad = pixels.shape[1] // 8

    def one(
        key: PRNGKeyArray, image: UInt8[Array, "height width channels"]
    ) -> UInt8[Array, "height width channels"]:
        top, left, flip = jax.random.randint(key, (3,), 0, np.array([2 * pad + 1, 2 * pad + 1, 2]))
        crop = jax.lax.dynamic_slice(
            jnp.pad(image, ((pad, pad), (pad, pad), (0, 0))), (top, left, 0), image.shape
        )
        return jnp.where(flip, crop[:, ::-1], crop)

    return jax.vmap(one)(jax.random.split(key, len(pixels)), pixels)


@functools.cache
def resnet_network(backbone: ResNet, classes: int, frozen: bool) -> Network:
    """Its constants are a `Pool` of features if `frozen`, and otherwise of pixels."""
    width = backbone.hidden_sizes[-1]
    head = MLP((width, 128), classes)

    def start(pool: Pool, key: PRNGKeyArray) -> PyTree:
        new = uniform_variables(key, head, jnp.zeros((1, width)))["params"]
        if frozen:
            return {"params": {"head": new}}
        return pool.pretrained | {"params": pool.pretrained["params"] | {"head": new}}

    def loss(pool: Pool, variables: PyTree, positions: Int[Array, " batch"], key: PRNGKeyArray) -> PyTree:
        x = pool.inputs[positions]
        updated: PyTree = {}
        if not frozen:
            x, updated = backbone.apply(
                variables, preprocess(augment(key, x), SIDE), True, mutable=["batch_stats"]
            )
        outputs: PyTree = head.apply({"params": variables["params"]["head"]}, x)
        return labelled_objective(outputs, pool.labels[positions]), updated

    def outputs(pool: Pool, variables: PyTree, positions: Int[Array, " batch"]) -> PyTree:
        x = pool.inputs[positions]
        if not frozen:
            x = backbone.apply(variables, preprocess(x, SIDE))
        return head.apply({"params": variables["params"]["head"]}, x)

    return Network(start, loss, outputs)


class Cifar10(LabelledTask):
    """A frozen backbone sees each image once, so only full fine-tuning has flips and crops."""

    name = "cifar10"

    def __init__(self, flags: ResolvedFlags) -> None:
        super().__init__(flags, read_labelled(str(flags.data), SIDE))
        if self.samples.ndim != 4:
            raise ValueError("The ResNet needs images, but the data has feature vectors. Use the table task.")
        self._backbone, self._variables = load_resnet(locate(str(flags.checkpoint)))
        self._frozen = flags.backbone == "frozen"
        self._features: Float[np.ndarray, "samples width"] | None = None

    def _extract(self, variables: PyTree, pixels: Pixels) -> PyTree:
        return self._backbone.apply(variables, preprocess(pixels, SIDE))

    def setup(self, n: int, m: int, flags: ResolvedFlags, workspace: Workspace) -> Setup:
        if self._frozen and self._features is None:
            self._features = frozen_features(
                self._extract, self._variables, self.samples.__getitem__, self.size, workspace
            )
        classes = self.classes if m == 1 else 0
        learner = Minibatches(
            resnet_network(self._backbone, classes, self._frozen), Optimizer.of(flags), flags.batch
        )
        if self._frozen:
            pool = Pool(self._features, self.codes)
        else:
            pool = Pool(self.samples, self.codes, self._variables)
        return Setup(program_of(learner, pool, flags), np.arange(self.size, dtype=np.int32))
