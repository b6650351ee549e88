"""Which files of a checkpoint's folder hold its weights."""

import fnmatch
import json
import shutil

import huggingface_hub
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax.serialization import msgpack_serialize

from genbound_jax.models.checkpoints import load_variables, locate

INDEX = "model.safetensors.index.json"
FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
RIGHT, WRONG = {"a": 1, "b": 2}, {"a": 8, "b": 9}
SHARDS = {FIRST: {"a": 1}, SECOND: {"b": 2}}
ODD_SHARDS = {"y.safetensors": {"a": 1, "b": 9}, "x.safetensors": {"a": 8, "b": 2}}
ODD_INDEX = {INDEX: {"a": "y.safetensors", "b": "x.safetensors"}}
BESIDE = {
    "model_ema.safetensors": WRONG,
    "model.fp16.safetensors": WRONG,
    "model.fp16-00001-of-00001.safetensors": WRONG,
    "flax_model_old.msgpack": WRONG,
}


def save(folder, files, dtype=np.float32):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        if name.endswith(".json"):
            (folder / name).write_text(json.dumps({"weight_map": content}))
            continue
        arrays = {key: np.full(1, value, dtype) for key, value in content.items()}
        serialize = msgpack_serialize if name.endswith(".msgpack") else safetensors.numpy.save
        (folder / name).write_bytes(serialize(arrays))
    return folder


def load(folder):
    variables = load_variables(folder, {("params", name): (1,) for name in RIGHT})
    return {name: array.item() for name, array in variables["params"].items()}


@pytest.mark.parametrize(
    "files",
    [
        {"model.safetensors": RIGHT},
        {"model.safetensors": RIGHT, INDEX: {"a": FIRST, "b": SECOND}},
        {**SHARDS, INDEX: {"a": FIRST, "b": SECOND}, "model-00003-of-00003.safetensors": WRONG},
        ODD_SHARDS | ODD_INDEX,
        {"flax_model.msgpack": RIGHT},
        {"part.msgpack": RIGHT, "flax_model.msgpack.index.json": dict.fromkeys(RIGHT, "part.msgpack")},
    ],
    ids=["whole", "stale index", "stale shard", "any names", "flax", "flax shards"],
)
def test_the_main_weights_are_read_and_downloaded_whatever_lies_beside_them(tmp_path, monkeypatch, files):
    repository, cache = save(tmp_path / "repository", files | BESIDE), save(tmp_path / "cache", {})
    assert load(repository) == RIGHT

    def snapshot_download(name, allow_patterns):
        for path in repository.iterdir():
            if any(fnmatch.fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, cache)
        return cache

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    assert load(locate("someone/model")) == RIGHT
    assert not {path.name for path in cache.iterdir()} & set(BESIDE)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (BESIDE, "passed over: .*model_ema.safetensors"),
        (SHARDS, f"passed over: {FIRST}.*download their index"),
        ({FIRST: RIGHT}, "index.json of its shards"),
        ({**SHARDS, "model-00001-of-00001.safetensors": WRONG}, "index.json of its shards"),
        ({FIRST: RIGHT, INDEX: {"a": FIRST, "b": SECOND}}, f"lacks {SECOND}"),
        ({"model.safetensors": WRONG} | ODD_SHARDS | ODD_INDEX, "has both"),
        ({INDEX: {"a": "../model.safetensors"}}, "files beside it"),
        ({INDEX: [FIRST]}, "weight_map"),
    ],
)
def test_weights_that_are_in_doubt_are_refused(tmp_path, files, cause):
    with pytest.raises(ValueError, match=cause):
        load(save(tmp_path, files))


def test_narrow_floats_are_read_or_refused_with_a_remedy(tmp_path):
    assert load(save(tmp_path, {"model.safetensors": RIGHT}, jnp.bfloat16)) == RIGHT
    with pytest.raises(ValueError, match="8-bit floats"):
        load(save(tmp_path, {"model.safetensors": RIGHT}, jnp.float8_e4m3fn))
