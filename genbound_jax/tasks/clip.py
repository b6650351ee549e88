"""CLIP on captioned images, with the even mixture of the risks of matched and unmatched pairs."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree, UInt8

from genbound_jax import objectives
from genbound_jax.data import pictures
from genbound_jax.data.captions import read_captioned
from genbound_jax.exports.results import Sample
from genbound_jax.losses.builtin import suitable
from genbound_jax.models import clip_inputs
from genbound_jax.models.checkpoints import locate
from genbound_jax.models.clip import CLIP, Tower, load_clip
from genbound_jax.models.initial import uniform_variables
from genbound_jax.studies.settings import ResolvedFlags
from genbound_jax.studies.task import Setup, Task, Workspace, fingerprint
from genbound_jax.tasks.descent import Minibatches, Network, Optimizer, program_of
from genbound_jax.tasks.features import frozen_features

_SMALL_TOWER = Tower(
    64, 128, 2, 2, vocab_size=1024, max_position_embeddings=16, eos_token_id=1023, image_size=32, patch_size=8
)
SMALL = CLIP(_SMALL_TOWER, _SMALL_TOWER, 32)
_PROJECTIONS = ("visual_projection", "text_projection", "logit_scale")
ADAM = (0.9, 0.98, 1e-6)
_Batch = tuple[UInt8[np.ndarray, "batch side side 3"], Int[np.ndarray, "batch length"]]


class Constants(NamedTuple):
    """`inputs` is both towers' features or (pixels, tokens). `start` is None for new weights."""

    inputs: PyTree
    start: PyTree
    pixel_statistics: PyTree


@functools.cache
def clip_network(model: CLIP, frozen: bool) -> Network:
    """The projections alone if `frozen`, and otherwise the whole model."""

    def start(constants: Constants, key: PRNGKeyArray) -> PyTree:
        if constants.start is not None:
            return constants.start
        params = uniform_variables(key, model, *model.example())["params"]
        return {"params": params | {"logit_scale": jnp.log(jnp.float32(1 / 0.07))}}

    def outputs(constants: Constants, variables: PyTree, positions: Int[Array, " batch"]) -> PyTree:
        inputs, _, (mean, spread) = constants
        if frozen:
            features = jnp.split(inputs[positions], [model.vision.hidden_size], 1)
            return {"embeddings": model.apply(variables, *features, method=CLIP.project)}
        pixels, tokens = inputs
        return {"embeddings": model.apply(variables, (pixels[positions] - mean) / spread, tokens[positions])}

    def loss(
        constants: Constants, variables: PyTree, positions: Int[Array, " batch"], key: PRNGKeyArray
    ) -> PyTree:
        views = outputs(constants, variables, positions)["embeddings"]
        temperature = jnp.maximum(jnp.exp(-variables["params"]["logit_scale"]), 0.01)
        return objectives.info_nce(views[:, 0], views[:, 1], temperature=temperature), {}

    return Network(start, loss, outputs)


class Clip(Task):
    """Each image with its first caption. Images are decoded a batch at a time, and never kept as floats."""

    name = "clip"

    def __init__(self, flags: ResolvedFlags) -> None:
        super().__init__(flags)
        self._data = read_captioned(
            Path(str(flags.data)), Path(flags.images) if flags.images else None, flags.encoding
        )
        self._frozen, self.size = flags.backbone == "frozen", len(self._data.images)
        self.digest = fingerprint(
            np.array(self._data.captions), np.array([path.stat().st_size for path in self._data.images])
        )
        self.summary = f"{self.size:,} captioned images."
        self._inputs: PyTree = None
        if flags.checkpoint == "random":
            if self._frozen:
                raise ValueError(
                    "A new model has nothing worth freezing. Use `backbone='full'`, or a checkpoint."
                )
            self._model, self._variables, folder = SMALL, None, None
            self._tokens = clip_inputs.hash_words(self._data.captions, SMALL.text)
        else:
            try:
                folder = locate(str(flags.checkpoint))
            except ValueError as error:
                raise ValueError(
                    f"{error} Or train a small model from scratch: `checkpoint='random'`."
                ) from error
            self._model, self._variables = load_clip(folder)
            self._tokens = clip_inputs.tokenize(folder, self._data.captions, self._model.text)
        self._statistics = clip_inputs.pixel_statistics(folder)

    def losses(self, m: int) -> tuple[str, ...]:
        if m != 2:
            raise ValueError(
                "The clip task measures m = 1 and m = 2 together, as `m=2`. "
                "For other m, estimate its folder afterwards with `loss='retrieval'` and `m`."
            )
        return tuple(record.name for record in suitable(m, "views"))

    def _batch(self, positions: Int[np.ndarray, " batch"]) -> _Batch:
        opened = (pictures.open_picture(self._data.images[index]) for index in positions)
        return pictures.stack(opened, len(positions), self._model.vision.image_size), self._tokens[positions]

    def _extract(self, variables: PyTree, batch: _Batch) -> Float[Array, "batch width"]:
        mean, spread = self._statistics
        features: PyTree = self._model.apply(
            variables, (batch[0] - mean) / spread, batch[1], method=CLIP.towers
        )
        return jnp.concatenate(features, 1)

    def setup(self, n: int, m: int, flags: ResolvedFlags, workspace: Workspace) -> Setup:
        variables: PyTree = self._variables
        places = np.arange(self.size, dtype=np.int32)
        if self._frozen:
            if self._inputs is None:
                self._inputs = frozen_features(self._extract, variables, self._batch, self.size, workspace)
            variables = {
                "params": {name: jax.tree.map(np.asarray, variables["params"][name]) for name in _PROJECTIONS}
            }
        else:
            self._inputs = self._inputs or self._batch(workspace.used)
            places = workspace.used.searchsorted(places).astype(np.int32)
        optimizer = Optimizer.of(flags)._replace(adam=ADAM)
        learner = Minibatches(clip_network(self._model, self._frozen), optimizer, flags.batch)
        constants = Constants(self._inputs, variables, self._statistics)
        return Setup(program_of(learner, constants, flags), places)

    def describe(self, n: int, index: int) -> Sample:
        picture = pictures.thumbnail(pictures.square(pictures.open_picture(self._data.images[index]), 64))
        return Sample(index=index, label=self._data.captions[index], thumbnail=picture)
