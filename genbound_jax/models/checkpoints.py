"""Hugging Face checkpoints, from the hub or a folder. Only formats that are not pickles are read."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from flax.serialization import msgpack_restore
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import PyTree

from genbound_jax.storage.files import Arrays
from genbound_jax.support.extras import require

_SAFETENSORS, _MSGPACK = "model*.safetensors", "flax_model*.msgpack"
_TORCH_NAMES = {
    "kernel": "weight",
    "scale": "weight",
    "embedding": "weight",
    "mean": "running_mean",
    "var": "running_var",
}


def locate(name: str) -> Path:
    """The folder of a checkpoint, downloaded if `name` is not a folder already."""
    if Path(name).is_dir():
        return Path(name)
    hub = require("huggingface_hub", "pretrained")
    try:
        folder = Path(hub.snapshot_download(name, allow_patterns=["*.json", "merges.txt", _SAFETENSORS]))
        if not list(folder.glob(_SAFETENSORS)):
            folder = Path(hub.snapshot_download(name, allow_patterns=[_MSGPACK]))
    except Exception as error:  # The hub's client raises its own errors and those of its HTTP library.
        raise ValueError(
            f"{name} is not a folder, and the hub did not serve it ({type(error).__name__}). Download it "
            "elsewhere, and give its folder as `checkpoint`."
        ) from error
    return folder


def _read_safetensors(file: Path) -> Arrays:
    safetensors = require("safetensors", "pretrained")
    try:
        return require("safetensors.numpy", "pretrained").load_file(file)
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"The weights in {file.parent} are damaged ({error}). Download them again."
        ) from error


def _read_msgpack(file: Path) -> Arrays:
    nested = msgpack_restore(file.read_bytes())
    return flatten_dict(nested, sep=".")


def _read_tensors(folder: Path) -> Arrays:
    """Every tensor by its dotted name, from all shards of the first format that the folder has."""
    for pattern, read in ((_SAFETENSORS, _read_safetensors), (_MSGPACK, _read_msgpack)):
        if files := sorted(folder.glob(pattern)):
            return {name: array for file in files for name, array in read(file).items()}
    raise ValueError(
        f"{folder} has no model.safetensors or flax_model.msgpack. A .bin file is a pickle and is never "
        "loaded: convert it to safetensors."
    )


def _find(tensors: Arrays, path: tuple[str, ...]) -> np.ndarray | None:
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


def load_variables(folder: Path, shapes: dict[tuple[str, ...], tuple[int, ...]], prefix: str = "") -> PyTree:
    """Variables for a model whose modules are named as in the checkpoint, after an optional `prefix`."""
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
