"""CLIP on captioned images, with the even mixture of the risks of matched and unmatched pairs."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree, UInt8

from genbound_jax import objectives
from genbound_jax.data import pictures
from genbound_jax.data.captions import read_captioned
from genbound_jax.models import clip_inputs
from genbound_jax.models.checkpoints import locate
from genbound_jax.models.clip import CLIP, Tower, load_clip
from genbound_jax.models.initial import uniform_variables
from genbound_jax.tasks.descent import Minibatches, Optimizer, program_of
from genbound_jax.tasks.features import frozen_features
from genbound_jax.tasks.settings import Training
from genbound_jax.tasks.task import Setup, Task, Workspace, fingerprint

_SMALL_TOWER = Tower(
    64, 128, 2, 2, vocab_size=1024, max_position_embeddings=16, eos_token_id=1023, image_size=32, patch_size=8
)
SMALL = CLIP(_SMALL_TOWER, _SMALL_TOWER, 32)
_PROJECTIONS = ("visual_projection", "text_projection", "logit_scale")
ADAM = (0.9, 0.98, 1e-6)


def clip_learner(model: CLIP, frozen: bool, optimizer: Optimizer, batch_size: int) -> Minibatches:
    """Its constants are (inputs, starting variables or None for new ones, pixel statistics).

    The inputs are both towers' features if `frozen`, and otherwise (pixels, tokens).
    """

    def start(constants: Any, key: PRNGKeyArray) -> PyTree:
        if constants[1] is not None:
            return constants[1]
        params = uniform_variables(key, model, *model.example())["params"]
        return {"params": params | {"logit_scale": jnp.log(jnp.float32(1 / 0.07))}}

    def outputs(constants: Any, variables: PyTree, positions: Int[Array, " batch"]) -> Any:
        inputs, _, (mean, spread) = constants
        if frozen:
            features = jnp.split(inputs[positions], [model.vision.hidden_size], 1)
            return {"embeddings": model.apply(variables, *features, method=CLIP.project)}
        return {
            "embeddings": model.apply(variables, (inputs[0][positions] - mean) / spread, inputs[1][positions])
        }

    def loss(constants: Any, variables: PyTree, positions: Int[Array, " batch"], key: PRNGKeyArray) -> Any:
        views = outputs(constants, variables, positions)["embeddings"]
        temperature = jnp.maximum(jnp.exp(-variables["params"]["logit_scale"]), 0.01)
        return objectives.info_nce(views[:, 0], views[:, 1], temperature=temperature), {}

    return Minibatches(start, loss, outputs, optimizer, batch_size)


def _tower_work(tower: Tower, length: int) -> float:
    return (
        3.0
        * length
        * tower.num_hidden_layers
        * (tower.hidden_size + 100)
        * (4 * tower.hidden_size + 2 * tower.intermediate_size)
    )


class Clip(Task):
    """Each image with its first caption. Images are decoded a batch at a time, and never kept as floats."""

    name = "clip"

    def __init__(self, flags: Training) -> None:
        super().__init__(flags)
        self._data = read_captioned(
            Path(str(flags.data)), Path(flags.images) if flags.images else None, flags.encoding
        )
        self._frozen, self.size = flags.backbone == "frozen", len(self._data.images)
        self.digest = fingerprint(
            np.array(self._data.captions), np.array([path.stat().st_size for path in self._data.images])
        )
        self.summary = f"{self.size:,} captioned images."
        self._inputs: Any = None
        if flags.checkpoint == "random":
            if self._frozen:
                raise ValueError(
                    "A new model has nothing worth freezing. Use --backbone full, or a checkpoint."
                )
            self._model, self._variables, folder = SMALL, None, None
            self._tokens = clip_inputs.hash_words(self._data.captions, SMALL.text)
        else:
            try:
                folder = locate(str(flags.checkpoint))
            except ValueError as error:
                raise ValueError(
                    f"{error} Or train a small model from scratch: --checkpoint random."
                ) from error
            self._model, self._variables = load_clip(folder)
            self._tokens = clip_inputs.tokenize(folder, self._data.captions, self._model.text)
        self._statistics = clip_inputs.pixel_statistics(folder)

    def losses(self, m: int) -> tuple[str, ...]:
        if m != 2:
            raise ValueError(
                "The clip task measures m = 1 and m = 2 together, as --m 2. "
                "For other m, use `genbound estimate DIR --loss retrieval --m M` afterwards."
            )
        return ("clip", "retrieval")

    def _towers_work(self) -> float:
        vision = self._model.vision
        return _tower_work(vision, (vision.image_size // vision.patch_size) ** 2) + _tower_work(
            self._model.text, self._tokens.shape[1]
        )

    def work(self, n: int, m: int) -> float:
        return n * (self.flags.epochs + 0.7) * (2e7 if self._frozen else 3 * self._towers_work())

    def shared_work(self, used: int) -> float:
        return used * self._towers_work() * self._frozen

    def _batch(
        self, positions: Int[np.ndarray, " batch"]
    ) -> tuple[UInt8[np.ndarray, "batch side side 3"], Any]:
        opened = (pictures.open_picture(self._data.images[index]) for index in positions)
        return pictures.stack(opened, len(positions), self._model.vision.image_size), self._tokens[positions]

    def _extract(self, variables: PyTree, batch: Any) -> Float[Array, "batch width"]:
        mean, spread = self._statistics
        features: Any = self._model.apply(variables, (batch[0] - mean) / spread, batch[1], method=CLIP.towers)
        return jnp.concatenate(features, 1)

    def setup(self, n: int, m: int, workspace: Workspace) -> Setup:
        variables: Any = self._variables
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
        learner = clip_learner(
            self._model, self._frozen, Optimizer.of(self.flags)._replace(adam=ADAM), self.flags.batch_size
        )
        return Setup(program_of(learner, (self._inputs, variables, self._statistics), self.flags), places)

    def describe(self, n: int, index: int) -> dict[str, Any]:
        picture = pictures.thumbnail(pictures.square(pictures.open_picture(self._data.images[index]), 64))
        return {"index": index, "label": self._data.captions[index], "thumbnail": picture}
