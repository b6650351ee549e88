"""Reading `.npz` and JSON files that may be damaged or hostile, and writing files atomically."""

from __future__ import annotations

import contextlib
import errno
import json
import math
import os
import tempfile
import tokenize
import uuid
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np
from jaxtyping import Shaped
from numpy.typing import ArrayLike

from genbound_jax.runs.record import Arrays as Arrays
from genbound_jax.storage.kinds import NPZ, kind_of
from genbound_jax.support import scratch
from genbound_jax.support.scratch import MAX_ARRAY_BYTES

# What a JSON file holds before its layout is checked.
Json: TypeAlias = Any

DESIGN_FILE, SETTINGS_FILE, RESULTS_FILE = "design.npz", "settings.json", "results.json"
PARTIAL_SUFFIX = ".partial"
_MAX_TEXT_BYTES = 2**31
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


def _check_size(archive: zipfile.ZipFile, member: zipfile.ZipInfo, archive_size: int) -> None:
    """NumPy allocates whatever a header claims, so the claim is first held against the file."""
    with archive.open(member) as stream:
        if np.lib.format.read_magic(stream) == (1, 0):
            shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(stream)
        held = member.file_size - stream.tell()
    name = member.filename.removesuffix(".npy")
    if dtype.hasobject:
        raise ValueError(f"{name} is an object array, which is a pickle. Save it as numbers or strings.")
    size = math.prod(shape) * dtype.itemsize
    if size != held or size > min(_DEFLATE_RATIO * archive_size, MAX_ARRAY_BYTES):
        raise ValueError(
            f"{name} claims shape {shape}, or {size:,} bytes, which is not what the file holds or passes "
            "the limit of 256 GiB. Save it again."
        )


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Shaped[np.ndarray, "..."]:
    if member.file_size <= scratch.IN_MEMORY_BYTES:
        with archive.open(member) as stream:
            array = np.lib.format.read_array(stream, allow_pickle=False)
    else:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            array = np.asarray(np.load(archive.extract(member, folder), mmap_mode="r", allow_pickle=False))
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def read_npz(path: Path, only: Collection[str] | None = None) -> Arrays:
    """The arrays of a file, or `only` some. Sizes are checked first, and no pickle is loaded."""
    if (kind := kind_of(path)) and kind is not NPZ:
        raise ValueError(f"{path} is {kind.name}, not an .npz file. {kind.as_arrays}")
    try:
        with zipfile.ZipFile(path) as archive:
            arrays = {}
            for member in archive.infolist():
                name = member.filename.removesuffix(".npy")
                if name != member.filename and (only is None or name in only):
                    _check_size(archive, member, path.stat().st_size)
                    arrays[name] = _read_member(archive, member)
            return arrays
    except _DAMAGE as error:
        raise ValueError(
            f"{path} is truncated, damaged or not an .npz file ({error}). Save it again with numpy.savez."
        ) from error
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    except OSError as error:
        if error.errno != errno.EINVAL:  # Damage can send the reader to before the start of the file.
            raise
        raise ValueError(f"{path} is damaged. Save it again with numpy.savez.") from error


def read_bytes(path: Path) -> bytes:
    """The content of a text file."""
    if not path.is_file():
        raise ValueError(f"There is no file {path}. Check the path.")
    if path.stat().st_size > _MAX_TEXT_BYTES:
        raise ValueError(f"{path} passes the limit of 2 GiB for a text file. Use a part, or an .npz file.")
    return path.read_bytes()


def read_json(path: Path) -> Json:
    """A JSON file in UTF-8, UTF-16 or UTF-32."""
    content = read_bytes(path)
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON ({error}). Mend it, or save it as UTF-8.") from error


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


def write_npz(path: Path, arrays: Mapping[str, ArrayLike]) -> None:
    """Writes arrays atomically."""
    with atomically(path) as file:
        np.savez(file, allow_pickle=False, **arrays)


def write_text(path: Path, text: str) -> None:
    """Writes UTF-8 atomically."""
    with atomically(path) as file:
        file.write(text.encode(errors="replace"))


def write_json(path: Path, value: object) -> None:
    """Writes strict JSON atomically."""
    write_text(path, json.dumps(value, allow_nan=False) + "\n")
