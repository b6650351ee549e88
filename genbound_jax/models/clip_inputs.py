"""Turning captions and pixels into CLIP's inputs."""

from __future__ import annotations

import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from genbound_jax.extras import require
from genbound_jax.models.clip import Tower
from genbound_jax.storage.files import read_json

_START, _END = "<|startoftext|>", "<|endoftext|>"
_PIECES = r"'s|'t|'re|'ve|'m|'ll|'d|[\p{L}]+|[\p{N}]|[^\s\p{L}\p{N}]+"
Tokens = Int[np.ndarray, "captions length"]


def _tokenizer(folder: Path) -> Any:
    library = require("tokenizers", "pretrained")
    if (folder / "tokenizer.json").exists():
        return library.Tokenizer.from_file(str(folder / "tokenizer.json"))
    vocabulary, merges = folder / "vocab.json", folder / "merges.txt"
    if not (vocabulary.exists() and merges.exists()):
        raise ValueError(f"{folder} has no tokenizer. It needs tokenizer.json, or vocab.json and merges.txt.")
    pairs = library.models.BPE.from_file(
        str(vocabulary), str(merges), unk_token=_END, end_of_word_suffix="</w>"
    )
    tokenizer, splitters = library.Tokenizer(pairs), library.pre_tokenizers
    tokenizer.normalizer = library.normalizers.Sequence(
        [library.normalizers.NFC(), library.normalizers.Lowercase()]
    )
    words = splitters.Split(library.Regex(_PIECES), "removed", invert=True)
    tokenizer.pre_tokenizer = splitters.Sequence([words, splitters.ByteLevel(add_prefix_space=False)])
    return tokenizer


def _framed(captions: Sequence[Sequence[int]], start: int, end: int, limit: int) -> Tokens:
    """Attention is causal and the first end token is read, so padding is cut to the longest caption."""
    tokens = np.full((len(captions), min(max(map(len, captions)) + 2, limit)), end, np.int32)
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
    encoded = [each.ids for each in tokenizer.encode_batch(list(captions), add_special_tokens=False)]
    return _framed(
        encoded, tokenizer.token_to_id(_START), tokenizer.token_to_id(_END), tower.max_position_embeddings
    )


def hash_words(captions: Sequence[str], tower: Tower) -> Tokens:
    """Tokens for a model trained from scratch. A learned vocabulary would leak the held-out captions."""
    start, end = tower.vocab_size - 2, tower.vocab_size - 1
    words = [
        [zlib.crc32(word.encode()) % start for word in re.findall(r"\w+", text.lower())] for text in captions
    ]
    return _framed(words, start, end, tower.max_position_embeddings)


def pixel_statistics(folder: Path | None) -> Float[np.ndarray, "2 3"]:
    """The mean and standard deviation of 8-bit pixels: the checkpoint's, or else those of OpenAI's CLIP."""
    file = folder and folder / "preprocessor_config.json"
    config = read_json(file) if file and file.exists() else {}
    mean = config.get("image_mean", (0.48145466, 0.4578275, 0.40821073))
    return 255 * np.array([mean, config.get("image_std", (0.26862954, 0.26130258, 0.27577711))], np.float32)
