"""Telling the files that this library wrote from the user's, which are never replaced, moved or removed.

A file that is written more than once carries a `checksum` of its arrays, so that an edit shows.
"""

from __future__ import annotations

import itertools
import re
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from genbound_jax.storage.files import PARTIAL_SUFFIX, Arrays

CHECKSUM = "checksum"
_PARTIAL_NAME = re.compile(rf"\..+\.[0-9a-f]{{32}}{re.escape(PARTIAL_SUFFIX)}")


def _checksum(arrays: Arrays) -> int:
    """The CRC-32 of each array's name, shape and bytes, in the order of the names."""
    checksum = 0
    for name in sorted(arrays.keys() - {CHECKSUM}):
        checksum = zlib.crc32(f"{name}{arrays[name].shape}".encode(), checksum)
        checksum = zlib.crc32(arrays[name].tobytes(), checksum)
    return checksum


def with_checksum(arrays: Mapping[str, ArrayLike]) -> Arrays:
    """Arrays to write, with the checksum that shows later whether they were edited."""
    given = {name: np.asarray(value) for name, value in arrays.items()}
    native = {name: array.astype(array.dtype.newbyteorder("="), copy=False) for name, array in given.items()}
    return native | {CHECKSUM: np.array([_checksum(native)])}


def was_edited(arrays: Arrays) -> bool:
    """Whether the arrays of a file no longer match its checksum, if it has one."""
    return CHECKSUM in arrays and arrays[CHECKSUM].tolist() != [_checksum(arrays)]


def not_ours(path: Path) -> ValueError:
    """The refusal to replace a file."""
    return ValueError(
        f"{path} was edited, or not written by genbound, so it is not replaced. Move it away, or choose "
        "another `out`."
    )


def set_aside(path: Path) -> None:
    """Gives a damaged file of ours the ending `.damaged`, with a number if that name is taken."""
    suffixes = itertools.chain([".damaged"], (f".damaged-{number}" for number in itertools.count(2)))
    names = map(path.with_suffix, suffixes)
    path.rename(next(name for name in names if not name.exists() and not name.is_symlink()))


def remove_partial_files(folder: Path) -> None:
    """Removes what a killed process was writing in a folder and in its `runs`. It needs the lock."""
    for path in (*folder.glob(f".*{PARTIAL_SUFFIX}"), *folder.glob(f"runs/.*{PARTIAL_SUFFIX}")):
        if _PARTIAL_NAME.fullmatch(path.name):
            path.unlink()
