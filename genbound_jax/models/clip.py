"""CLIP's two towers and projections, with modules named as in Hugging Face checkpoints."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from genbound_jax.arrays import check_choice
from genbound_jax.models.checkpoints import load_variables
from genbound_jax.models.convolution import Conv, Images
from genbound_jax.models.initial import variable_shapes
from genbound_jax.storage.files import read_json

Features = Float[Array, "batch width"]
Sequences = Float[Array, "batch length width"]
_ACTIVATIONS: dict[str, Any] = {
    "quick_gelu": lambda x: x * nn.sigmoid(1.702 * x),
    "gelu": functools.partial(nn.gelu, approximate=False),
    "gelu_new": nn.gelu,
    "gelu_pytorch_tanh": nn.gelu,
    "relu": nn.relu,
}


class Tower(NamedTuple):
    """One tower's configuration. The defaults, which checkpoints may leave out, are ViT-B/32's text tower."""

    hidden_size: int = 512
    intermediate_size: int = 2048
    num_hidden_layers: int = 12
    num_attention_heads: int = 8
    hidden_act: str = "quick_gelu"
    layer_norm_eps: float = 1e-5
    vocab_size: int = 49408
    max_position_embeddings: int = 77
    eos_token_id: int = 49407
    image_size: int = 224
    patch_size: int = 32

    def norm(self, name: str) -> nn.LayerNorm:
        """A layer normalisation whose variance stays accurate on large activations."""
        return nn.LayerNorm(self.layer_norm_eps, use_fast_variance=False, name=name)


_VISION = Tower(hidden_size=768, intermediate_size=3072, num_attention_heads=12)


class _Encoder(nn.Module):
    tower: Tower
    causal: bool

    @nn.compact
    def __call__(self, x: Sequences) -> Sequences:
        tower, width = self.tower, self.tower.hidden_size
        for layer in range(tower.num_hidden_layers):
            name = f"layers.{layer}"
            y = tower.norm(f"{name}.layer_norm1")(x)
            query, key, value = (
                nn.Dense(width, name=f"{name}.self_attn.{part}_proj")(y).reshape(
                    *x.shape[:2], tower.num_attention_heads, -1
                )
                for part in "qkv"
            )
            y = jax.nn.dot_product_attention(query, key, value, is_causal=self.causal).reshape(x.shape)
            x += nn.Dense(width, name=f"{name}.self_attn.out_proj")(y)
            y = nn.Dense(tower.intermediate_size, name=f"{name}.mlp.fc1")(
                tower.norm(f"{name}.layer_norm2")(x)
            )
            x += nn.Dense(width, name=f"{name}.mlp.fc2")(_ACTIVATIONS[tower.hidden_act](y))
        return x


class _Vision(nn.Module):
    tower: Tower

    @nn.compact
    def __call__(self, images: Images) -> Features:
        tower, width = self.tower, self.tower.hidden_size
        patches = Conv(width, tower.patch_size, tower.patch_size, name="embeddings.patch_embedding")(images)
        start = self.param("embeddings.class_embedding", nn.initializers.normal(), (width,))
        x = jnp.concatenate(
            [jnp.broadcast_to(start, (len(images), 1, width)), patches.reshape(len(images), -1, width)], 1
        )
        x += nn.Embed(x.shape[1], width, name="embeddings.position_embedding").embedding
        x = _Encoder(tower, causal=False, name="encoder")(
            tower.norm("pre_layrnorm")(x)
        )  # Spelled as in checkpoints.
        return tower.norm("post_layernorm")(x[:, 0])


class _Text(nn.Module):
    tower: Tower

    @nn.compact
    def __call__(self, tokens: Int[Array, "batch length"]) -> Features:
        tower, width = self.tower, self.tower.hidden_size
        x = nn.Embed(tower.vocab_size, width, name="embeddings.token_embedding")(tokens)
        x += nn.Embed(tower.max_position_embeddings, width, name="embeddings.position_embedding").embedding[
            : x.shape[1]
        ]
        x = _Encoder(tower, causal=True, name="encoder")(x)
        # Older configurations wrongly give 2 as the end token; theirs is the largest in the vocabulary.
        end = (tokens if tower.eos_token_id == 2 else tokens == tower.eos_token_id).argmax(1)
        return tower.norm("final_layer_norm")(x[jnp.arange(len(x)), end])


class CLIP(nn.Module):
    """Both views of each sample, with shape (batch, 2, d): the image's embedding, then the caption's."""

    text: Tower = Tower()
    vision: Tower = _VISION
    projection_dim: int = 512

    def setup(self) -> None:
        self.vision_model, self.text_model = _Vision(self.vision), _Text(self.text)
        self.visual_projection = nn.Dense(self.projection_dim, use_bias=False)
        self.text_projection = nn.Dense(self.projection_dim, use_bias=False)
        self.logit_scale = self.param("logit_scale", nn.initializers.zeros, ())

    def towers(self, images: Images, tokens: Int[Array, "batch length"]) -> tuple[Features, Features]:
        """The features before the projections."""
        return self.vision_model(images), self.text_model(tokens)

    def project(self, image: Features, text: Features) -> Float[Array, "batch 2 d"]:
        """The embeddings of those features."""
        return jnp.stack([self.visual_projection(image), self.text_projection(text)], 1)

    def __call__(self, images: Images, tokens: Int[Array, "batch length"]) -> Float[Array, "batch 2 d"]:
        return self.project(*self.towers(images, tokens))

    @nn.nowrap
    def example(self) -> tuple[Any, Any]:
        """The shapes of one image and one caption."""
        side, length = self.vision.image_size, self.text.max_position_embeddings
        return jax.ShapeDtypeStruct((1, side, side, 3), jnp.float32), jax.ShapeDtypeStruct(
            (1, length), jnp.int32
        )


def load_clip(folder: Path) -> tuple[CLIP, PyTree]:
    """The model of a checkpoint and its variables."""
    config = read_json(folder / "config.json")
    if config.get("model_type") != "clip":
        raise ValueError(
            f"{folder} holds a {config.get('model_type')} model, not CLIP. Give a CLIP checkpoint."
        )

    def tower(name: str, defaults: Tower) -> Tower:
        given = config.get(f"{name}_config_dict") or config.get(f"{name}_config") or {}
        result = defaults._replace(
            **{field: given[field] for field in Tower._fields if given.get(field) is not None}
        )
        check_choice("activation", result.hidden_act, _ACTIVATIONS)
        return result

    model = CLIP(tower("text", Tower()), tower("vision", _VISION), config.get("projection_dim", 512))
    return model, load_variables(folder, variable_shapes(model, *model.example()))
