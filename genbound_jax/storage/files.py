"""Reading `.npz` and JSON files that may be damaged or hostile, and writing files so that none is lost.

Each file is written atomically, and the user's are never replaced, moved or removed. To tell them from ours,
a file that is written more than once carries a `checksum` of its arrays, by which an edit shows.
"""

from __future__ import annotations

import contextlib
import errno
import itertools
import json
import math
import os
import re
import tempfile
import tokenize
import uuid
import zipfile
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np
from jaxtyping import Shaped

from genbound_jax.runs.record import Arrays as Arrays
from genbound_jax.storage.kinds import NPZ, kind_of
from genbound_jax.support import scratch

# What a JSON file holds before its layout is checked.
Json: TypeAlias = Any

DESIGN_FILE, SETTINGS_FILE, RESULTS_FILE = "design.npz", "settings.json", "results.json"
CHECKSUM = "checksum"
_PARTIAL_NAME = re.compile(r"\..+\.[0-9a-f]{32}\.partial")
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
    if size != held or size > min(_DEFLATE_RATIO * archive_size, scratch.MAX_ARRAY_BYTES):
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
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_npz(path: Path, arrays: Arrays) -> None:
    """Writes arrays atomically."""
    with atomically(path) as file:
        np.savez(file, allow_pickle=False, **arrays)


def write_json(path: Path, value: object) -> None:
    """Writes strict JSON atomically."""
    with atomically(path) as file:
        file.write(json.dumps(value, allow_nan=False).encode() + b"\n")


def remove_partial_files(folder: Path) -> None:
    """Removes what a killed process was writing in a folder and in its `runs`. It needs the lock."""
    for path in (*folder.glob(".*"), *folder.glob("runs/.*")):
        if _PARTIAL_NAME.fullmatch(path.name):
            path.unlink()


def with_checksum(arrays: Arrays) -> Arrays:
    """Arrays to write, with the CRC-32 of each one's name, shape and bytes, in the order of the names."""
    checksum = 0
    for name in sorted(arrays.keys() - {CHECKSUM}):
        as_read = arrays[name].astype(arrays[name].dtype.newbyteorder("="), copy=False)
        checksum = zlib.crc32(f"{name}{as_read.shape}".encode(), checksum)
        checksum = zlib.crc32(as_read.tobytes(), checksum)
    return arrays | {CHECKSUM: np.array([checksum])}


def was_edited(arrays: Arrays) -> bool:
    """Whether the arrays of a file no longer match its checksum, if it has one."""
    return CHECKSUM in arrays and not np.array_equal(arrays[CHECKSUM], with_checksum(arrays)[CHECKSUM])


def not_ours(path: Path) -> ValueError:
    """The refusal to replace a file."""
    return ValueError(
        f"{path} was edited, or not written by genbound, so it is not replaced. Move it away, or choose "
        "another `out`."
    )


def set_aside(path: Path) -> None:
    """Gives a damaged file of ours the ending `.damaged`, with a number if that name is taken."""
    suffixes = itertools.chain([".damaged"], (f".damaged-{number}" for number in itertools.count(2)))
    path.rename(next(name for name in map(path.with_suffix, suffixes) if not os.path.lexists(name)))
