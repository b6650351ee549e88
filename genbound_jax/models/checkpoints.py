"""Hugging Face checkpoints, from the hub or a folder. Only formats that are not pickles are read."""

from __future__ import annotations

from pathlib import Path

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


def _read_safetensors(file: Path) -> Arrays:
    safetensors = require("safetensors", "pretrained")
    try:
        return require("safetensors.numpy", "pretrained").load_file(file)
    except safetensors.SafetensorError as error:
        raise ValueError(f"The weights in {file} are damaged ({error}). Download them again.") from error
    except (AttributeError, TypeError) as error:  # It looks each tensor's type up in NumPy.
        raise ValueError(
            f"{file} holds numbers of a type that NumPy lacks, such as 8-bit floats ({error}). Use a "
            "checkpoint in float32, float16 or bfloat16."
        ) from error


def _read_msgpack(file: Path) -> Arrays:
    try:
        return flatten_dict(msgpack_restore(file.read_bytes()), sep=".")
    except ValueError as error:
        raise ValueError(f"The weights in {file} are damaged ({error}). Download them again.") from error


# The weights are in one of these files, or in shards that a file of that name with .index.json lists.
_READERS = {"model.safetensors": _read_safetensors, "flax_model.msgpack": _read_msgpack}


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


def _read_format(folder: Path, whole: str) -> Arrays:
    """The main weights in one format, or none. Other files, such as averaged weights, are not read."""
    read, index = _READERS[whole], f"{whole}.index.json"
    shard_of = _weight_map(folder / index)
    shards = sorted(set(shard_of.values()))
    lacking = [shard for shard in shards if not (folder / shard).is_file()]
    if (folder / whole).is_file() and whole not in shards:
        # Saving into a folder again can leave either behind. An index whose shards are gone is such a rest.
        if lacking != shards:
            raise ValueError(
                f"{folder} has both {whole} and the shards that {index} lists, which may be different "
                "weights. Move away those that you do not want."
            )
        return read(folder / whole)
    if lacking:
        raise ValueError(f"{folder} lacks {lacking[0]}, which {index} lists. Download it again.")
    tensors: Arrays = {}
    for shard in shards:
        stored = read(folder / shard)
        tensors |= {name: array for name, array in stored.items() if shard_of.get(name) == shard}
    return tensors


def _read_tensors(folder: Path) -> Arrays:
    """Every tensor by its dotted name, from the first format that the folder has."""
    for whole in _READERS:
        if tensors := _read_format(folder, whole):
            return tensors
    others = [path.name for path in sorted(folder.iterdir()) if path.suffix in (".safetensors", ".msgpack")]
    remedy = "A .bin file is a pickle and is never loaded: convert it to safetensors."
    if others:
        remedy = f"These were passed over: {', '.join(others[:6])}. Rename one, or download their index."
    raise ValueError(f"{folder} has no {' or '.join(_READERS)}, nor an .index.json of its shards. {remedy}")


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
    for whole in _READERS:
        folder = _download(name, ["*.json", "merges.txt", whole])
        shards = sorted(set(_weight_map(folder / f"{whole}.index.json").values()))
        if shards or (folder / whole).is_file():
            return _download(name, shards) if shards else folder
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
