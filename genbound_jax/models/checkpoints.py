"""Hugging Face checkpoints, from the hub or a folder. Only formats that are not pickles are read."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from flax.serialization import msgpack_restore
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Float, PyTree, Shaped

from genbound_jax.storage.files import Arrays, read_json
from genbound_jax.support.extras import require

_TORCH_NAMES = {
    "kernel": "weight",
    "scale": "weight",
    "embedding": "weight",
    "mean": "running_mean",
    "var": "running_var",
}
_DOWNLOAD_AGAIN = "Download them again."


def _read_safetensors(file: Path) -> Arrays:
    safetensors = require("safetensors", "pretrained")
    try:
        return require("safetensors.numpy", "pretrained").load_file(file)
    except safetensors.SafetensorError as error:
        raise ValueError(f"The weights in {file.parent} are damaged ({error}). {_DOWNLOAD_AGAIN}") from error
    except (AttributeError, TypeError) as error:  # It looks each tensor's type up in NumPy.
        raise ValueError(
            f"{file} holds numbers of a type that NumPy lacks, such as 8-bit floats ({error}). Use a "
            "checkpoint in float32, float16 or bfloat16."
        ) from error


def _read_msgpack(file: Path) -> Arrays:
    try:
        return flatten_dict(msgpack_restore(file.read_bytes()), sep=".")
    except ValueError as error:
        raise ValueError(f"The weights in {file.parent} are damaged ({error}). {_DOWNLOAD_AGAIN}") from error


class _WeightsFormat(NamedTuple):
    """A format, whose weights are in STEM.SUFFIX, or in shards that STEM.SUFFIX.index.json lists."""

    stem: str
    suffix: str
    read: Callable[[Path], Arrays]

    @property
    def whole(self) -> str:
        return f"{self.stem}.{self.suffix}"

    @property
    def index_name(self) -> str:
        return f"{self.whole}.index.json"

    @property
    def shards(self) -> str:
        """The pattern of the shards' usual names."""
        return f"{self.stem}-[0-9]*-of-[0-9]*.{self.suffix}"


_FORMATS = (
    _WeightsFormat("model", "safetensors", _read_safetensors),
    _WeightsFormat("flax_model", "msgpack", _read_msgpack),
)


def _weight_map(index: Path) -> dict[str, str]:
    """By each tensor's name, the file beside the index that holds it. Without an index it is empty."""
    if not index.is_file():
        return {}
    stored = read_json(index)
    shard_of = stored.get("weight_map") if isinstance(stored, dict) else None
    shards = shard_of.values() if isinstance(shard_of, dict) else ()
    if not shard_of or not shards or not all(Path(str(shard)).name == shard for shard in shards):
        raise ValueError(f"{index} needs a weight_map that names files beside it. Download it again.")
    return shard_of


def _read_by_index(folder: Path, shard_of: Mapping[str, str], weights: _WeightsFormat) -> Arrays:
    """Each tensor from the shard that the index gives for it."""
    tensors: Arrays = {}
    for shard in sorted(set(shard_of.values())):
        if not (folder / shard).is_file():
            raise ValueError(f"{folder} lacks {shard}, which {weights.index_name} lists. Download it again.")
        stored = weights.read(folder / shard)
        tensors |= {name: array for name, array in stored.items() if shard_of.get(name) == shard}
    return tensors


def _numbered_shards(folder: Path, weights: _WeightsFormat) -> list[Path]:
    """Shards whose index is lost. Their names must show them to be one whole set."""
    numbered = re.compile(rf"{weights.stem}-(\d+)-of-(\d+)\.{weights.suffix}")
    names = [name for path in sorted(folder.iterdir()) if (name := numbered.fullmatch(path.name))]
    numbers = [(int(name[1]), int(name[2])) for name in names]
    if numbers != [(place + 1, len(names)) for place in range(len(names))]:
        raise ValueError(
            f"{folder} has no {weights.index_name}, and its shards are not one whole set: "
            f"{', '.join(name[0] for name in names[:6])}. {_DOWNLOAD_AGAIN}"
        )
    return [folder / name[0] for name in names]


def _read_format(folder: Path, weights: _WeightsFormat) -> Arrays:
    """The main weights in one format, or none. Other files, such as averaged weights, are not read."""
    shard_of = _weight_map(folder / weights.index_name)
    shards = set(shard_of.values())
    whole = folder / weights.whole
    if whole.is_file() and weights.whole not in shards:
        # Saving into a folder again can leave either behind. An index whose shards are gone is such a rest.
        if any((folder / shard).is_file() for shard in shards):
            raise ValueError(
                f"{folder} has both {weights.whole} and the shards that {weights.index_name} lists, which "
                "may be different weights. Move away those that you do not want."
            )
        return weights.read(whole)
    if shard_of:
        return _read_by_index(folder, shard_of, weights)
    tensors: Arrays = {}
    for shard in _numbered_shards(folder, weights):
        tensors |= weights.read(shard)
    return tensors


def _read_tensors(folder: Path) -> Arrays:
    """Every tensor by its dotted name, from the first format that the folder has."""
    for weights in _FORMATS:
        if tensors := _read_format(folder, weights):
            return tensors
    others = [path.name for weights in _FORMATS for path in sorted(folder.glob(f"*.{weights.suffix}"))]
    remedy = "A .bin file is a pickle and is never loaded: convert it to safetensors."
    if others:
        remedy = f"These files were passed over: {', '.join(others[:6])}. To use one, rename it."
    raise ValueError(f"{folder} has no model.safetensors or flax_model.msgpack, whole or in shards. {remedy}")


def _download(name: str, patterns: list[str]) -> Path:
    hub = require("huggingface_hub", "pretrained")
    try:
        return Path(hub.snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # The hub's client raises its own errors and those of its HTTP library.
        raise ValueError(
            f"{name} is not a folder, and the hub did not serve it ({type(error).__name__}). Download it "
            "elsewhere, and give its folder as `checkpoint`."
        ) from error


def locate(name: str) -> Path:
    """The folder of a checkpoint. If `name` is no folder, its settings and main weights are downloaded."""
    if Path(name).is_dir():
        return Path(name)
    for weights in _FORMATS:
        folder = _download(name, ["*.json", "merges.txt", weights.whole, weights.shards])
        shards = set(_weight_map(folder / weights.index_name).values())
        if lacking := [shard for shard in sorted(shards) if not (folder / shard).is_file()]:
            folder = _download(name, lacking)
        if shards or (folder / weights.whole).is_file() or any(folder.glob(weights.shards)):
            break
    return folder


def _find(tensors: Arrays, path: tuple[str, ...]) -> Shaped[np.ndarray, "..."] | None:
    """A variable in Flax's layout, whether the checkpoint has it under Flax's name or PyTorch's."""
    _collection, *modules, leaf = path
    flax_name = ".".join([*modules, leaf])
    if flax_name in tensors:
        return tensors[flax_name]
    torch_name = ".".join([*modules, _TORCH_NAMES.get(leaf, leaf)])
    array = tensors.get(torch_name)
    if array is None or leaf != "kernel":
        return array
    # PyTorch's kernels are (outputs, inputs, *window), and Flax's (*window, inputs, outputs).
    return array.transpose(*range(2, array.ndim), 1, 0)


def load_variables(
    folder: Path, shapes: dict[tuple[str, ...], tuple[int, ...]], prefix: str = ""
) -> PyTree[Float[np.ndarray, "..."]]:
    """Variables in float32, for a Flax model whose modules are named as in the checkpoint.

    Args:
        folder: that of the checkpoint.
        shapes: the shape of each variable, by its path, such as ("params", "layer", "bias").
        prefix: what the checkpoint's names may start with, such as "resnet.".
    """
    tensors = {name.removeprefix(prefix): array for name, array in _read_tensors(folder).items()}
    variables = {}
    for path, shape in shapes.items():
        array = _find(tensors, path)
        if array is None or array.shape != shape:
            raise ValueError(
                f"The checkpoint in {folder} lacks {'.'.join(path[1:])} of shape {shape}. "
                "Is it the right model?"
            )
        variables[path] = np.array(array, np.float32, order="C")
    return unflatten_dict(variables)
