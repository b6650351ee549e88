"""CLIP's towers and projections, with modules named as in Hugging Face checkpoints, and its inputs."""

from __future__ import annotations

import functools
import re
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from genbound_jax.models.checkpoints import load_variables
from genbound_jax.models.initial import Images, Variables, variable_shapes
from genbound_jax.storage.files import read_json
from genbound_jax.support.arrays import check_choice
from genbound_jax.support.extras import require

if TYPE_CHECKING:  # An optional dependency.
    from tokenizers import Tokenizer

_OPENAI_MEAN = (0.48145466, 0.4578275, 0.40821073)
_OPENAI_STD = (0.26862954, 0.26130258, 0.27577711)
_START, _END = "<|startoftext|>", "<|endoftext|>"
_PIECES = r"'s|'t|'re|'ve|'m|'ll|'d|[\p{L}]+|[\p{N}]|[^\s\p{L}\p{N}]+"
Tokens = Int[np.ndarray, "captions length"]

Features = Float[Array, "batch width"]
Sequences = Float[Array, "batch length width"]
_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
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
    """Transformer layers that normalise before each block."""

    tower: Tower
    causal: bool

    @nn.nowrap
    def _attention(self, x: Sequences, name: str) -> Sequences:
        batch, length, width = x.shape

        def heads(part: str) -> Float[Array, "batch length heads head_width"]:
            projected = nn.Dense(width, name=f"{name}.{part}_proj")(x)
            return projected.reshape(batch, length, self.tower.num_attention_heads, -1)

        attended = jax.nn.dot_product_attention(heads("q"), heads("k"), heads("v"), is_causal=self.causal)
        return nn.Dense(width, name=f"{name}.out_proj")(attended.reshape(x.shape))

    @nn.nowrap
    def _mlp(self, x: Sequences, name: str) -> Sequences:
        activation = _ACTIVATIONS[self.tower.hidden_act]
        hidden = nn.Dense(self.tower.intermediate_size, name=f"{name}.fc1")(x)
        return nn.Dense(self.tower.hidden_size, name=f"{name}.fc2")(activation(hidden))

    @nn.compact
    def __call__(self, x: Sequences) -> Sequences:
        for layer in range(self.tower.num_hidden_layers):
            name = f"layers.{layer}"
            normalised = self.tower.norm(f"{name}.layer_norm1")(x)
            x += self._attention(normalised, f"{name}.self_attn")
            normalised = self.tower.norm(f"{name}.layer_norm2")(x)
            x += self._mlp(normalised, f"{name}.mlp")
        return x


class _Vision(nn.Module):
    """A transformer over patches, read at a class token in front of them."""

    tower: Tower

    @nn.compact
    def __call__(self, images: Images) -> Features:
        tower, batch, width = self.tower, len(images), self.tower.hidden_size
        patch = (tower.patch_size, tower.patch_size)
        embed_patches = nn.Conv(
            width, patch, patch, "VALID", use_bias=False, name="embeddings.patch_embedding"
        )
        patches = embed_patches(images)
        class_token = self.param("embeddings.class_embedding", nn.initializers.normal(), (width,))
        class_tokens = jnp.broadcast_to(class_token, (batch, 1, width))
        x = jnp.concatenate([class_tokens, patches.reshape(batch, -1, width)], 1)
        x += nn.Embed(x.shape[1], width, name="embeddings.position_embedding").embedding
        x = tower.norm("pre_layrnorm")(x)  # Spelled as in checkpoints.
        x = _Encoder(tower, causal=False, name="encoder")(x)
        return tower.norm("post_layernorm")(x[:, 0])


class _Text(nn.Module):
    """A causal transformer over tokens, read at the first end token."""

    tower: Tower

    @nn.compact
    def __call__(self, tokens: Int[Array, "batch length"]) -> Features:
        tower, width = self.tower, self.tower.hidden_size
        batch, length = tokens.shape
        x = nn.Embed(tower.vocab_size, width, name="embeddings.token_embedding")(tokens)
        positions = nn.Embed(tower.max_position_embeddings, width, name="embeddings.position_embedding")
        x += positions.embedding[:length]
        x = _Encoder(tower, causal=True, name="encoder")(x)
        # Older configurations wrongly give 2 as the end token; theirs is the largest in the vocabulary.
        peaks_at_end = tokens if tower.eos_token_id == 2 else tokens == tower.eos_token_id
        ends = x[jnp.arange(batch), peaks_at_end.argmax(1)]
        return tower.norm("final_layer_norm")(ends)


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
    def example(self) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
        """The shapes of one image and one caption."""
        side, length = self.vision.image_size, self.text.max_position_embeddings
        image = jax.ShapeDtypeStruct((1, side, side, 3), jnp.float32)
        caption = jax.ShapeDtypeStruct((1, length), jnp.int32)
        return image, caption


def load_clip(folder: Path) -> tuple[CLIP, Variables]:
    """The model of a checkpoint and its variables."""
    config = read_json(folder / "config.json")
    if config.get("model_type") != "clip":
        raise ValueError(
            f"{folder} holds a {config.get('model_type')} model, not CLIP. Give a CLIP checkpoint."
        )

    def tower(name: str, defaults: Tower) -> Tower:
        given = config.get(f"{name}_config_dict") or config.get(f"{name}_config") or {}
        stated = {field: given[field] for field in Tower._fields if given.get(field) is not None}
        result = defaults._replace(**stated)
        check_choice("activation", result.hidden_act, _ACTIVATIONS)
        return result

    model = CLIP(tower("text", Tower()), tower("vision", _VISION), config.get("projection_dim", 512))
    shapes = variable_shapes(model, *model.example())
    return model, load_variables(folder, shapes)


def _tokenizer(folder: Path) -> Tokenizer:
    library = require("tokenizers", "pretrained")
    if (folder / "tokenizer.json").exists():
        return library.Tokenizer.from_file(str(folder / "tokenizer.json"))
    vocabulary, merges = folder / "vocab.json", folder / "merges.txt"
    if not (vocabulary.exists() and merges.exists()):
        raise ValueError(f"{folder} has no tokenizer. It needs tokenizer.json, or vocab.json and merges.txt.")
    pairs = library.models.BPE.from_file(
        str(vocabulary), str(merges), unk_token=_END, end_of_word_suffix="</w>"
    )
    normalizers, splitters = library.normalizers, library.pre_tokenizers
    tokenizer = library.Tokenizer(pairs)
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()])
    words = splitters.Split(library.Regex(_PIECES), "removed", invert=True)
    tokenizer.pre_tokenizer = splitters.Sequence([words, splitters.ByteLevel(add_prefix_space=False)])
    return tokenizer


def _framed(captions: Sequence[Sequence[int]], start: int, end: int, limit: int) -> Tokens:
    """Attention is causal and the first end token is read, so padding is cut to the longest caption."""
    longest = max(len(caption) for caption in captions)
    length = min(longest + 2, limit)
    tokens = np.full((len(captions), length), end, np.int32)
    for row, caption in zip(tokens, captions, strict=True):
        kept = [start, *caption[: limit - 2]]
        row[: len(kept)] = kept
    return tokens


def tokenize(folder: Path, captions: Sequence[str], tower: Tower) -> Tokens:
    """Tokens by the checkpoint's own tokenizer, cut to the tower's length."""
    tokenizer = _tokenizer(folder)
    tokenizer.no_padding()
    if tokenizer.get_vocab_size() > tower.vocab_size:
        raise ValueError(f"The tokenizer in {folder} has more tokens than its model. Use the model's own.")
    encodings = tokenizer.encode_batch(list(captions), add_special_tokens=False)
    start, end = tokenizer.token_to_id(_START), tokenizer.token_to_id(_END)
    if start is None or end is None:
        raise ValueError(f"The tokenizer in {folder} lacks {_START} or {_END}. Use a CLIP tokenizer.")
    return _framed([encoding.ids for encoding in encodings], start, end, tower.max_position_embeddings)


def hash_words(captions: Sequence[str], tower: Tower) -> Tokens:
    """Tokens for a model trained from scratch. A learned vocabulary would leak the held-out captions."""
    start, end = tower.vocab_size - 2, tower.vocab_size - 1

    def hashed(caption: str) -> list[int]:
        words = re.findall(r"\w+", caption.lower())
        return [zlib.crc32(word.encode()) % start for word in words]

    return _framed([hashed(caption) for caption in captions], start, end, tower.max_position_embeddings)


def pixel_statistics(folder: Path | None) -> Float[np.ndarray, "2 3"]:
    """The mean and standard deviation of 8-bit pixels: the checkpoint's, or else those of OpenAI's CLIP."""
    file = folder and folder / "preprocessor_config.json"
    config = read_json(file) if file and file.exists() else {}
    mean = config.get("image_mean", _OPENAI_MEAN)
    std = config.get("image_std", _OPENAI_STD)
    return 255 * np.array([mean, std], np.float32)
