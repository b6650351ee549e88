"""Turning captions and pixels into CLIP's inputs."""

from __future__ import annotations

import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float, Int

from genbound_jax.models.clip import Tower
from genbound_jax.storage.files import read_json
from genbound_jax.support.extras import require

if TYPE_CHECKING:  # An optional dependency.
    from tokenizers import Tokenizer

_OPENAI_MEAN = (0.48145466, 0.4578275, 0.40821073)
_OPENAI_STD = (0.26862954, 0.26130258, 0.27577711)
_START, _END = "<|startoftext|>", "<|endoftext|>"
_PIECES = r"'s|'t|'re|'ve|'m|'ll|'d|[\p{L}]+|[\p{N}]|[^\s\p{L}\p{N}]+"
Tokens = Int[np.ndarray, "captions length"]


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
