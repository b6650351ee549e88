"""Decoding image files into squares of 8-bit pixels, and encoding thumbnails.

Transparent parts become white, or black if all that shows is light. Grey pictures of more than 8 bits share
one scale. Pillow keeps only the upper 8 bits of 16-bit colour, so such a set can read as nearly black.
"""

from __future__ import annotations

import base64
import contextlib
import functools
import io
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Shaped, UInt8
from PIL import Image, ImageOps

from genbound_jax.support.scratch import allocate

SUFFIXES = (
    ".png",
    ".jpg",
    ".jpeg",
    ".jfif",
    ".bmp",
    ".gif",
    ".webp",
    ".avif",
    ".tif",
    ".tiff",
    ".pgm",
    ".ppm",
)
# Pillow knows these but cannot decode them itself. For EPS it would start another program.
_NOT_DECODED = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}
_UNREADABLE = (OSError, SyntaxError, ValueError, Image.DecompressionBombError)
_LIGHT = 200  # A grey level that would not show on white.
_THUMBNAIL_SIDE = 64


@functools.cache
def _formats() -> list[str]:
    Image.init()
    return [name for name in Image.ID if name not in _NOT_DECODED]


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=_formats()) as stored:
            yield stored
    except _UNREADABLE as error:
        raise ValueError(f"Cannot read the image {path} ({error}). Replace or remove it.") from error


def is_picture(path: Path) -> bool:
    """Whether Pillow reads a file. One that is named as a picture counts, so that its damage is an error."""
    if path.suffix.lower() in SUFFIXES:
        return True
    try:
        with _opened(path) as stored:
            stored.load()
    except ValueError:
        return False
    return True


def _is_deep(picture: Image.Image) -> bool:
    """Whether it is grey of more than 8 bits, which Pillow would clip and not scale."""
    return picture.mode.startswith(("I", "F"))


class _Depth(NamedTuple):
    """Deep pixels become (pixel - black) x gain."""

    black: float
    gain: float

    @classmethod
    def of(cls, paths: Sequence[Path]) -> _Depth:
        """One for all the deep pictures of a set, so that they keep their brightness among each other."""
        least, most, are_whole = 0.0, 0.0, True
        for path in paths:
            with _opened(path) as stored:
                if _is_deep(stored):
                    pixels = np.asarray(stored, float)
                    finite = np.isfinite(pixels)
                    least = min(least, pixels.min(initial=0, where=finite))
                    most = max(most, pixels.max(initial=0, where=finite))
                    are_whole &= stored.mode != "F"
        return cls._of_range(least, most, are_whole=are_whole)

    @classmethod
    def _of_range(cls, least: float, most: float, *, are_whole: bool) -> _Depth:
        """The usual scale that pixels in this range were saved on, or else the range itself."""
        if least == 0 and are_whole:
            bits = int(most).bit_length()
            if bits == 15:  # Dim pictures of 16 bits are far commoner than any of 15.
                bits = 16
            return cls(0, 2.0 ** (8 - bits))
        if least == 0 and 32 <= most <= 255:
            return cls(0, 1)
        if least == 0 and 0.25 < most <= 1:
            return cls(0, 255.5)
        return cls(least, 255.5 / (most - least or 1))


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
    depth = _Depth.of(paths)
    for path in paths:
        with _opened(path) as stored:
            picture = ImageOps.exif_transpose(stored)
        if _is_deep(picture):
            levels = (np.asarray(picture, float) - depth.black) * depth.gain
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
