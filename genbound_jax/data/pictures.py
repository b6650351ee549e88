"""Decoding image files into squares of 8-bit pixels, and encoding thumbnails."""

from __future__ import annotations

import base64
import io
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from jaxtyping import Shaped, UInt8
from PIL import Image, ImageOps

from genbound_jax.scratch import allocate

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".pgm", ".ppm")


def open_picture(path: Path) -> Image.Image:
    """An upright picture in 8-bit grey or colour."""
    try:
        with Image.open(path) as stored:
            picture = ImageOps.exif_transpose(stored)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"Cannot read the image {path} ({error}). Replace or remove it.") from error
    if picture.mode.startswith("I"):  # Pillow would clip 16-bit grey, not scale it.
        return Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    return picture.convert("L" if picture.mode in ("1", "L", "LA") else "RGB")


def from_pixels(pixels: UInt8[np.ndarray, "height width channels"]) -> Image.Image:
    """A picture of grey or colour pixels."""
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] < 3 else pixels[..., :3])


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
    picture.thumbnail((64, 64))
    picture.save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()
