"""Reading `.npz` and JSON files that may be damaged or hostile, and writing files atomically."""

from __future__ import annotations

import contextlib
import json
import math
import os
import tokenize
import uuid
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
from jaxtyping import Shaped

from genbound_jax.arrays import MAX_ARRAY_BYTES, allocate
from genbound_jax.storage.text import read_text

Arrays = dict[str, Shaped[np.ndarray, "..."]]
DESIGN_FILE, SETTINGS_FILE, RESULTS_FILE = "design.npz", "settings.json", "results.json"
PARTIAL_SUFFIX = ".partial"
_DEFLATE_RATIO = 1032  # The most that deflate can compress.
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    tokenize.TokenError,
    SyntaxError,
    RuntimeError,
    UnicodeError,
)


def _read_member(
    archive: zipfile.ZipFile, member: zipfile.ZipInfo, archive_size: int
) -> Shaped[np.ndarray, "..."]:
    name = member.filename.removesuffix(".npy")
    with archive.open(member) as stream:
        version = np.lib.format.read_magic(stream)
        header = (
            np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
        )
        shape, fortran, dtype = header(stream)
        if dtype.hasobject:
            raise ValueError(f"{name} is an object array, which is a pickle. Save it as numbers or strings.")
        size = math.prod(shape) * dtype.itemsize
        held = min(member.file_size - stream.tell(), _DEFLATE_RATIO * archive_size)
        if not 0 <= size <= min(held, MAX_ARRAY_BYTES):
            raise ValueError(
                f"{name} claims shape {shape}, or {size:,} bytes, which is more than the file holds or than "
                "the limit of 256 GiB. Save it again."
            )
        array = allocate(shape[::-1] if fortran else shape, dtype)
        target = array.reshape(-1).view(np.uint8)
        for start in range(0, size, 2**24):
            block = stream.read(min(2**24, size - start))
            if len(block) < min(2**24, size - start):
                raise EOFError("it ends early")
            target[start : start + len(block)] = np.frombuffer(block, np.uint8)
        stream.read(1)  # The checksum is tested at the end of the stream.
    array = array.astype(dtype.newbyteorder("="), copy=False)
    return array.T if fortran else array


def read_npz(path: Path) -> Arrays:
    """Every array of a file. Sizes are checked before anything is allocated, and no pickle is loaded."""
    if not path.is_file():
        raise ValueError(f"There is no file {path}. Check the path.")
    try:
        with zipfile.ZipFile(path) as archive:
            members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
            return {
                member.filename[:-4]: _read_member(archive, member, path.stat().st_size) for member in members
            }
    except _DAMAGE as error:
        raise ValueError(
            f"{path} is truncated, damaged or not an .npz file ({error}). Save it again with numpy.savez."
        ) from error
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    except OSError as error:
        if error.errno != 22:  # A damaged directory can send the reader to before the start of the file.
            raise
        raise ValueError(f"{path} is damaged. Save it again with numpy.savez.") from error


def read_json(path: Path) -> Any:
    """A JSON file in any usual encoding."""
    try:
        return json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON ({error}). Mend it, or save it again.") from error


@contextlib.contextmanager
def atomically(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the name `path` only once it is whole and on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_npz(path: Path, arrays: Mapping[str, Any]) -> None:
    """Writes arrays atomically."""
    with atomically(path) as file:
        np.savez(file, allow_pickle=False, **arrays)


def write_text(path: Path, text: str) -> None:
    """Writes UTF-8 atomically."""
    with atomically(path) as file:
        file.write(text.encode(errors="replace"))


def write_json(path: Path, value: Any) -> None:
    """Writes strict JSON atomically."""
    write_text(path, json.dumps(value, allow_nan=False) + "\n")
