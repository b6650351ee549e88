"""Image classification sets from tensorflow-datasets. Prepared ones are read without TensorFlow."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import urllib.error
import urllib.request
from collections.abc import Iterator
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Int
from PIL import Image

from genbound_jax.data.pictures import from_pixels
from genbound_jax.support.extras import require

if TYPE_CHECKING:
    from tensorflow_datasets.core import DatasetBuilder

_STORE = "https://storage.googleapis.com/tfds-data/"
_OTHERWISE = "Or give `data` a file or folder, or set TFDS_DATA_DIR to prepared data."


def _is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def _require_tensorflow(name: str, reason: str) -> None:
    if not _is_installed("tensorflow"):
        raise ValueError(
            f"The data set {name} {reason} needs TensorFlow. Run: pip install tensorflow. {_OTHERWISE}"
        )


def _hide_gpus_from_tensorflow() -> None:
    """It only reads files here, but would take all their memory. Once it has started, that is too late."""
    with contextlib.suppress(RuntimeError):
        importlib.import_module("tensorflow").config.set_visible_devices([], "GPU")


def _require_network(name: str) -> None:
    """Without this check, tensorflow-datasets retries for minutes."""
    request = urllib.request.Request(_STORE, method="HEAD")
    try:
        urllib.request.urlopen(request, timeout=4).close()
    except urllib.error.HTTPError:  # Any answer shows that there is a network.
        return
    except OSError as error:
        raise ValueError(
            f"The data set {name} must be downloaded, but there is no network. Connect. {_OTHERWISE}"
        ) from error


def _builder(tfds: ModuleType, name: str) -> DatasetBuilder:
    """The builder of a data set, which is downloaded and prepared unless it is on the disk."""
    folder = os.environ.get("TFDS_DATA_DIR")
    try:
        return tfds.core.read_only_builder.builder_from_files(name, data_dir=folder)
    except tfds.core.DatasetNotFoundError:
        _require_tensorflow(name, "is not prepared, and preparing it")
    _require_network(name)
    _hide_gpus_from_tensorflow()
    # ArrayRecord files are read without TensorFlow, but their reader is installed on Linux alone.
    file_format = "array_record" if _is_installed("array_record") else "tfrecord"
    try:
        builder = tfds.builder(name, data_dir=folder, file_format=file_format)
    except tfds.core.DatasetNotFoundError as error:
        raise ValueError(
            f"tensorflow-datasets has no data set {name}. Check the name in its catalogue."
        ) from error
    builder.download_and_prepare()
    return builder


def read_dataset(name: str) -> tuple[Iterator[Image.Image], Int[np.ndarray, " count"]]:
    """The training split's images, one at a time, and its labels, which fill in as the images are read."""
    tfds = require("tensorflow_datasets", "datasets")
    builder = _builder(tfds, name)
    info = builder.info
    if not {"image", "label"} <= set(info.features.keys()):
        raise ValueError(
            f"The data set {name} has {sorted(info.features.keys())}, not image and label. Use another."
        )
    split = "train" if "train" in info.splits else next(iter(info.splits))
    if info.file_format == tfds.core.FileFormat.ARRAY_RECORD and not _is_installed("array_record"):
        raise ValueError(
            f"The data set {name} was prepared as ArrayRecord files, and array_record is not installed. Run: "
            "pip install array_record. Or set TFDS_DATA_DIR to an empty folder, to prepare it again."
        )
    if info.file_format in tfds.core.FileFormat.with_random_access():
        examples = builder.as_data_source(split=split)
    else:
        _require_tensorflow(name, "is stored as TFRecord, and reading that")
        _hide_gpus_from_tensorflow()
        examples = tfds.as_numpy(builder.as_dataset(split=split))
    labels = np.empty(info.splits[split].num_examples, int)

    def images() -> Iterator[Image.Image]:
        for index, example in enumerate(examples):
            labels[index] = example["label"]
            yield from_pixels(example["image"])

    return images(), labels
