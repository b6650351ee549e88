"""CLIP on captioned images, with the even mixture of the risks of matched and unmatched pairs."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import cast

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree, UInt8

from genbound_jax import objectives
from genbound_jax.data import pictures
from genbound_jax.data.captions import read_captioned
from genbound_jax.exports.results import Sample
from genbound_jax.losses.builtin import suitable
from genbound_jax.models.checkpoints import locate
from genbound_jax.models.clip import CLIP, Tower, hash_words, load_clip, pixel_statistics, tokenize
from genbound_jax.models.initial import Variables, uniform_variables
from genbound_jax.models.small import Outputs
from genbound_jax.studies.cells import Cell
from genbound_jax.support.arrays import ArrayInput
from genbound_jax.tasks.descent import LossAndUpdates, Minibatches, Optimizer, Positions, program_of
from genbound_jax.tasks.features import Workspace, checkpoint_digest, fingerprint
from genbound_jax.tasks.flags import ResolvedFlags
from genbound_jax.tasks.task import Setup, Task

_SMALL_TOWER = Tower(
    64, 128, 2, 2, vocab_size=1024, max_position_embeddings=16, eos_token_id=1023, image_size=32, patch_size=8
)
SMALL = CLIP(_SMALL_TOWER, _SMALL_TOWER, 32)
_PROJECTIONS = ("visual_projection", "text_projection", "logit_scale")
_FIRST_TEMPERATURE, _LEAST_TEMPERATURE = 0.07, 0.01  # As CLIP was trained.
_ADAM = (0.9, 0.98, 1e-6)
_Batch = tuple[UInt8[np.ndarray, "batch side side 3"], Int[np.ndarray, "batch length"]]


class ClipLearner(Minibatches):
    """The whole model, or its projections alone.

    Attributes:
        inputs: (pixels, tokens) of all samples, or both towers' features side by side if those are frozen.
        pretrained: the variables that train, or None for new ones.
    """

    model: CLIP = struct.field(pytree_node=False)
    inputs: PyTree
    pretrained: Variables | None
    pixel_statistics: Float[np.ndarray, "2 3"]

    def start(self, key: PRNGKeyArray) -> Variables:
        if self.pretrained is not None:
            return self.pretrained
        params = uniform_variables(key, self.model, *self.model.example())["params"]
        logit_scale = jnp.log(jnp.float32(1 / _FIRST_TEMPERATURE))
        return {"params": params | {"logit_scale": logit_scale}}

    def outputs(self, variables: Variables, positions: Positions) -> Outputs:
        if isinstance(self.inputs, tuple):
            pixels, tokens = self.inputs
            mean, spread = self.pixel_statistics
            images = (pixels[positions] - mean) / spread
            embeddings = self.model.apply(variables, images, tokens[positions])
        else:
            features = jnp.split(self.inputs[positions], [self.model.vision.hidden_size], 1)
            embeddings = self.model.apply(variables, *features, method=CLIP.project)
        return {"embeddings": cast(Array, embeddings)}

    def loss(self, variables: Variables, positions: Positions, key: PRNGKeyArray) -> LossAndUpdates:
        views = self.outputs(variables, positions)["embeddings"]
        temperature = jnp.maximum(jnp.exp(-variables["params"]["logit_scale"]), _LEAST_TEMPERATURE)
        return objectives.info_nce(views[:, 0], views[:, 1], temperature=temperature), {}


def _checkpoint_folder(flags: ResolvedFlags) -> Path | None:
    """It is None for a new model."""
    if flags.checkpoint == "random" and flags.backbone == "frozen":
        raise ValueError("A new model has nothing worth freezing. Use `backbone='full'`, or a checkpoint.")
    try:
        return None if flags.checkpoint == "random" else locate(str(flags.checkpoint))
    except ValueError as error:
        raise ValueError(f"{error} Or train a small model from scratch: `checkpoint='random'`.") from error


class Clip(Task):
    """Each image with its first caption. Images are decoded a batch at a time, and never kept as floats."""

    name = "clip"

    def __init__(self, flags: ResolvedFlags) -> None:
        super().__init__(flags)
        image_folder = Path(flags.images) if flags.images else None
        self._images, self._captions = read_captioned(Path(str(flags.data)), image_folder, flags.encoding)
        self.size = len(self._images)
        file_sizes = [path.stat().st_size for path in self._images]
        self.digest = fingerprint(np.array(self._captions), np.array(file_sizes))
        # The digest above, which names the folder, would miss a picture that changed but kept its size.
        self._pictures = np.array([hashlib.sha256(path.read_bytes()).hexdigest() for path in self._images])
        self.files["the pictures"] = fingerprint(self._pictures)
        self.summary = f"{self.size:,} captioned images."
        self._used_inputs: _Batch | None = None
        self._variables: Variables | None
        folder = _checkpoint_folder(flags)
        self._statistics = pixel_statistics(folder)
        self._model, self._variables = load_clip(folder) if folder else (SMALL, None)
        if folder is None:
            self._tokens = hash_words(self._captions, SMALL.text)
            return
        self._tokens = tokenize(folder, self._captions, self._model.text)
        inputs = self._tokens, self._statistics
        self.files["the checkpoint"] = checkpoint_digest(folder, (self._variables, inputs))

    def data(self, n: int) -> tuple[ArrayInput, ArrayInput]:
        return self._pictures, np.array(self._captions)

    def labels(self, n: int) -> None:
        return None

    def losses(self, m: int) -> tuple[str, ...]:
        if m != 2:
            raise ValueError(
                "The clip task measures m = 1 and m = 2 together, as `m=2`. "
                "For other m, estimate its folder afterwards with `loss='retrieval'` and `m`."
            )
        return tuple(record.name for record in suitable(m, "views"))

    def _batch(self, positions: Int[np.ndarray, " batch"]) -> _Batch:
        opened = (pictures.open_picture(self._images[index]) for index in positions)
        return pictures.stack(opened, len(positions), self._model.vision.image_size), self._tokens[positions]

    def _extract(self, variables: Variables, batch: _Batch) -> Float[Array, "batch width"]:
        mean, spread = self._statistics
        pixels, tokens = batch
        features: PyTree = self._model.apply(variables, (pixels - mean) / spread, tokens, method=CLIP.towers)
        return jnp.concatenate(features, 1)

    def setup(self, n: int, m: int, flags: ResolvedFlags, workspace: Workspace) -> Setup:
        variables: PyTree = self._variables
        places = np.arange(self.size, dtype=np.int32)
        inputs: PyTree
        if flags.backbone == "frozen":
            inputs = workspace.features(self._extract, variables, self._batch, self.size)
            variables = {"params": {name: variables["params"][name] for name in _PROJECTIONS}}
        else:
            self._used_inputs = self._used_inputs or self._batch(workspace.used)
            inputs = self._used_inputs
            places = workspace.used.searchsorted(places).astype(np.int32)
        optimizer = Optimizer.of(flags, _ADAM)
        learner = ClipLearner(optimizer, flags.batch, self._model, inputs, variables, self._statistics)
        return Setup(program_of(learner, flags), places)

    def describe(self, cell: Cell, index: int) -> Sample:
        path = self._images[index]
        picture = pictures.thumbnail(pictures.square(pictures.open_picture(path), 64))
        return Sample(index=index, label=self._captions[index], name=path.name, thumbnail=picture)
