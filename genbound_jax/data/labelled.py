"""Labelled samples from an `.npz` file, IDX files, a folder of class folders or tensorflow-datasets."""

from __future__ import annotations

import gzip
import itertools
import math
import struct
import warnings
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Shaped, UInt8
from PIL import Image

from genbound_jax.data import pictures
from genbound_jax.data.tensorflow_datasets import read_dataset
from genbound_jax.reading.labels import doubted_labels
from genbound_jax.report import Note
from genbound_jax.storage.files import Arrays, read_npz
from genbound_jax.support.arrays import as_numbers

# A set of pictures with no pixel this bright was probably saved in more than 8 bits of colour.
_DARK = 16
_IDX_OF_BYTES = 0x800  # An IDX file starts with this plus its number of axes.
_MOST_IDX_BYTES = 2**33
_Pixels = UInt8[np.ndarray, "count height width channels"]


class Labelled(NamedTuple):
    """Feature vectors, or 8-bit images with a channel axis, their labels as given, and notes for reports.

    Pictures from a folder have their paths within it as `names`.
    """

    samples: Shaped[np.ndarray, "count ..."]
    labels: Shaped[np.ndarray, " count"]
    notes: tuple[Note, ...] = ()
    names: Sequence[str] = ()


def _as_images(array: Shaped[np.ndarray, "..."], path: Path) -> _Pixels:
    """Pixels from 0 to 1 or from 0 to 255, with or without an axis of channels, as 8-bit images."""
    images = array[..., None] if array.ndim == 3 else array
    if images.ndim != 4 or images.shape[-1] not in (1, 3):
        raise ValueError(
            f"image in {path} has shape {array.shape}. Save it as (count, height, width, 1 or 3)."
        )
    if images.dtype == np.uint8:
        return images
    if not 0 <= images.min() <= images.max() <= 255:
        raise ValueError(
            f"image in {path} must hold pixels from 0 to 255, or from 0 to 1. Undo any normalisation."
        )
    gain = 255.0 if images.max() <= 1 else 1.0
    return np.rint(images * gain).astype(np.uint8)


def _key(arrays: Arrays, path: Path, spellings: Sequence[str]) -> str:
    """The one of these spellings that the file has."""
    found = [key for key in spellings if key in arrays]
    if len(found) != 1:
        raise ValueError(f"{path} needs one of the keys {', '.join(spellings)}, but has {sorted(arrays)}.")
    return found[0]


def _from_npz(path: Path) -> Labelled:
    arrays = read_npz(path)
    # The usual spellings come first, so that a file which has them may hold anything else.
    label = "label" if "label" in arrays else _key(arrays, path, ("label", "labels", "y", "Y"))
    usual = ("image", "features")
    has_usual = any(key in arrays for key in usual)
    name = _key(arrays, path, usual if has_usual else (*usual, "images", "X", "x"))
    samples, labels = as_numbers(arrays[name], name), arrays[label]
    count = len(samples) if samples.size and samples.ndim else 0
    if not count or labels.shape not in ((count,), (count, 1)):
        raise ValueError(
            f"{path} has {name} of shape {samples.shape} and {label} of shape {labels.shape}. "
            "Give one label a sample."
        )
    if labels.dtype.kind == "f" and not np.isfinite(labels).all():
        raise ValueError(f"{label} in {path} holds NaN or infinity. Fill in or remove those samples.")
    if name.startswith("image"):
        return Labelled(_as_images(samples, path), labels.ravel())
    if np.isinf(samples).any():
        raise ValueError(f"{name} in {path} holds infinity. Mend it, or write NaN for a missing value.")
    return Labelled(samples.reshape(len(samples), -1), labels.ravel())


def _read_idx(path: Path, rank: int) -> UInt8[np.ndarray, "..."]:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    try:
        with gzip.open(path) if zipped else path.open("rb") as file:
            header = file.read(4 * (1 + rank))
            magic, *shape = struct.unpack(f">{1 + rank}I", header)
            if magic != _IDX_OF_BYTES + rank or math.prod(shape) > _MOST_IDX_BYTES:
                raise ValueError("its header is not that of 8-bit data up to 8 GiB")
            return np.frombuffer(file.read(), np.uint8).reshape(shape)
    except (ValueError, struct.error, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is truncated or not an IDX file ({error}). Download it again.") from error


def _from_idx(path: Path) -> Labelled:
    labels_path = path.with_name(path.name.replace("images", "labels").replace("idx3", "idx1"))
    if not labels_path.is_file():
        raise ValueError(f"The labels of {path} are missing. Put {labels_path.name} beside it.")
    images, labels = _read_idx(path, 3), _read_idx(labels_path, 1)
    if len(images) != len(labels):
        raise ValueError(f"{path} has {len(images)} images but {labels_path} has {len(labels)} labels.")
    return Labelled(images[..., None], labels)


def _stacked(images: Iterable[Image.Image], labels: Shaped[np.ndarray, " count"], most_side: int) -> Labelled:
    """Squares of the first image's size, or `most_side` if that is less. All-grey sets get one channel."""
    rest = iter(images)
    first = next(rest)
    side = min(*first.size, most_side)
    pixels = pictures.stack(itertools.chain([first], rest), len(labels), side)
    are_grey = all((image == image[..., :1]).all() for image in pixels)
    return Labelled(pixels[..., :1] if are_grey else pixels, labels)


def _from_folder(folder: Path, most_side: int) -> Labelled:
    idx_files = sorted(path for path in folder.glob("*images*idx3*") if path.is_file())
    if idx_files:
        training_files = [path for path in idx_files if "train" in path.name]
        return _from_idx((training_files or idx_files)[0])
    paths, labels = pictures.class_pictures(folder)
    names = [path.relative_to(folder).as_posix() for path in paths]
    return _stacked(pictures.open_pictures(paths), np.array(labels), most_side)._replace(names=names)


def _doubted_pixels(pixels: _Pixels, source: str) -> tuple[Note, ...]:
    """Refuses pictures that all read the same. Dark ones get a note, which is also given as a warning."""
    if len(pixels) > 1 and all((image == pixels[0]).all() for image in pixels):
        raise ValueError(f"All pictures of {source} read as the same one. Save them as ordinary 8-bit files.")
    if any(image.max() >= _DARK for image in pixels):
        return ()
    finding = f"reads above {pixels.max()} of 255."
    remedy = "If the pictures should not be nearly black, save them as ordinary 8-bit files."
    warnings.warn(f"No pixel of {source} {finding} {remedy}", stacklevel=3)
    return (Note(f"No pixel of the data {finding} {remedy}", "dark_pictures"),)


def read_labelled(source: str, most_side: int) -> Labelled:
    """Reads a path, or "tfds:NAME". Images that come one by one are cut to at most `most_side` pixels."""
    path = Path(source)
    if source.startswith("tfds:"):
        data = _stacked(*read_dataset(source.removeprefix("tfds:")), most_side)
    elif path.is_dir():
        data = _from_folder(path, most_side)
    elif "idx3" in path.name and path.is_file():
        data = _from_idx(path)
    else:
        data = _from_npz(path)
    notes = _doubted_pixels(data.samples, source) if data.samples.ndim == 4 else ()
    return data._replace(notes=(*notes, *doubted_labels(data.labels)))
