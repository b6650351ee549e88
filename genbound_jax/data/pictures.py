"""Finding image files, decoding them into squares of 8-bit pixels, and encoding thumbnails.

Transparent parts become white, or black if all that shows is light. Grey pictures of more than 8 bits share
one scale. Pillow keeps only the upper 8 bits of 16-bit colour, so such a set can read as nearly black.
"""

from __future__ import annotations

import base64
import contextlib
import io
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Shaped, UInt8
from PIL import Image, ImageOps

from genbound_jax.support.scratch import allocate

# Pillow knows these but cannot decode them itself. For EPS it would start another program.
_NOT_DECODED = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}
Image.init()
_FORMATS = [name for name in Image.ID if name not in _NOT_DECODED]
SUFFIXES = {suffix for suffix, name in Image.registered_extensions().items() if name in _FORMATS}
_UNREADABLE = (OSError, SyntaxError, ValueError, Image.DecompressionBombError)
_LIGHT = 200  # A grey level that would not show on white.
_THUMBNAIL_SIDE = 64
_SPLITS = {"train", "training", "test", "testing", "val", "valid", "validation", "dev"}


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=_FORMATS) as stored:
            yield stored
    except _UNREADABLE as error:
        raise ValueError(f"Cannot read the image {path} ({error}). Replace or remove it.") from error


def _is_picture(path: Path) -> bool:
    """Whether Pillow reads a file. One that is named as a picture counts, so that its damage is an error."""
    if path.suffix.lower() in SUFFIXES:
        return True
    try:
        with _opened(path) as stored:
            stored.load()
    except ValueError:
        return False
    return True


def class_pictures(folder: Path) -> tuple[list[Path], list[str]]:
    """Every picture at any depth of each class's folder, and its class. Other files are counted in a note."""
    paths, left_out = [], []
    for entry in sorted(folder.iterdir()):
        for path in sorted(entry.rglob("*")) if entry.is_dir() else [entry]:
            is_hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
            if is_hidden or path.is_dir():
                continue
            if path != entry and _is_picture(path):
                paths.append(path)
            else:
                left_out.append(path)
    labels = [path.relative_to(folder).parts[0] for path in paths]
    if not paths:
        raise ValueError(
            f"{folder} has no IDX files and no class folders of images. Give the folder that holds them."
        )
    names = sorted(set(labels))
    directly_in_a_class = sum(path.parent.parent == folder for path in paths)
    is_nested = 2 * directly_in_a_class < len(paths)
    splits = _SPLITS & {name.lower() for name in names}
    if is_nested and (len(names) == 1 or len(splits) > 1):
        raise ValueError(
            f"The folders of {folder} ({', '.join(names[:4])}) hold further folders, and look like no "
            f"classes. Give the one that holds the classes, such as {folder / names[0]}."
        )
    if left_out:
        left_out.sort(key=lambda path: len(path.parts))
        some = ", ".join(str(path.relative_to(folder)) for path in left_out[:3])
        warnings.warn(
            f"{len(left_out):,} of {len(left_out) + len(paths):,} files in {folder} are left out, as no "
            f"pictures that Pillow reads or as in no class's folder, such as {some}.",
            stacklevel=4,
        )
    return paths, labels


def _is_deep(picture: Image.Image) -> bool:
    """Whether it is grey of more than 8 bits, which Pillow would clip and not scale."""
    return picture.mode.startswith(("I", "F"))


def _shared_scale(paths: Sequence[Path]) -> tuple[float, float]:
    """The black level and the gain of all deep pictures of a set, so that they keep their brightness.

    It is the usual scale that pixels in their range were saved on, or else the range itself.
    """
    least, most, are_whole = 0.0, 0.0, True
    for path in paths:
        with _opened(path) as stored:
            if _is_deep(stored):
                pixels = np.asarray(stored, float)
                finite = np.isfinite(pixels)
                least = min(least, pixels.min(initial=0, where=finite))
                most = max(most, pixels.max(initial=0, where=finite))
                are_whole &= stored.mode != "F"
    if least == 0 and are_whole:
        bits = int(most).bit_length()
        if bits == 15:  # Dim pictures of 16 bits are far commoner than any of 15.
            bits = 16
        return 0, 2.0 ** (8 - bits)
    if least == 0 and 32 <= most <= 255:
        return 0, 1
    if least == 0 and 0.25 < most <= 1:
        return 0, 255.5
    return least, 255.5 / (most - least or 1)


def _on_a_background(picture: Image.Image) -> Image.Image:
    """Transparent parts become white, or black where all that shows is light."""
    coloured = picture.convert("RGBA")
    shows = np.asarray(coloured)[..., 3] > 0
    darkest = np.asarray(coloured.convert("L")).min(initial=255, where=shows)
    is_light = shows.any() and darkest > _LIGHT
    background = Image.new("RGBA", picture.size, "black" if is_light else "white")
    return Image.alpha_composite(background, coloured)


def open_pictures(paths: Sequence[Path]) -> Iterator[Image.Image]:
    """Upright pictures in 8-bit colour, decoded one at a time."""
    black, gain = _shared_scale(paths)
    for path in paths:
        with _opened(path) as stored:
            picture = ImageOps.exif_transpose(stored)
        if _is_deep(picture):
            levels = (np.asarray(picture, float) - black) * gain
            picture = Image.fromarray(np.nan_to_num(levels).clip(0, 255).astype(np.uint8))
        elif picture.has_transparency_data:
            picture = _on_a_background(picture)
        yield picture.convert("RGB")


def open_picture(path: Path) -> Image.Image:
    """The same for one picture."""
    return next(open_pictures([path]))


def from_pixels(pixels: UInt8[np.ndarray, "height width channels"]) -> Image.Image:
    """A picture of grey or colour pixels, with or without a channel of opacity."""
    if pixels.shape[-1] in (2, 4):
        return _on_a_background(Image.fromarray(pixels))
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def square(picture: Image.Image, side: int) -> UInt8[np.ndarray, "side side 3"]:
    """The shorter side resized to `side`, bicubically, and the centre cut out, as CLIP does."""
    width, height = (side * length // min(picture.size) for length in picture.size)
    left, top = (width - side) // 2, (height - side) // 2
    resized = picture.convert("RGB").resize((width, height), Image.Resampling.BICUBIC)
    return np.asarray(resized.crop((left, top, left + side, top + side)))


def stack(pictures: Iterable[Image.Image], count: int, side: int) -> UInt8[np.ndarray, "count side side 3"]:
    """Pictures as squares, decoded one at a time into an array that stays on disk if it is large."""
    pixels = allocate((count, side, side, 3), np.uint8)
    for target, picture in zip(pixels, pictures, strict=True):
        target[...] = square(picture, side)
    return pixels


def thumbnail(pixels: Shaped[np.ndarray, "height width channels"]) -> str:
    """A PNG of at most 64 pixels a side, in base64."""
    picture, file = from_pixels(pixels), io.BytesIO()
    picture.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    picture.save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()
