"""Large arrays in temporary files, which the system can page out."""

from __future__ import annotations

import math
import mmap
import os
import tempfile

import numpy as np
from jaxtyping import Shaped
from numpy.typing import DTypeLike

MAX_ARRAY_BYTES = 2**38
IN_MEMORY_BYTES = 2**27
_LEAST_FILE_BYTES = 2**23  # A process can have only so many files open.


class _Scratch(mmap.mmap):
    """A temporary file of ours, as opposed to a mapping that a user passed in."""


def allocate(shape: tuple[int, ...], dtype: DTypeLike, sharing: int = 1) -> Shaped[np.ndarray, "..."]:
    """Zeros. Large arrays are backed by a temporary file, the sooner the more are `sharing` the memory."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size > MAX_ARRAY_BYTES:
        raise ValueError(f"An array of shape {shape} passes the limit of 256 GiB. Use fewer runs or rows.")
    if size <= min(max(IN_MEMORY_BYTES // sharing, _LEAST_FILE_BYTES), IN_MEMORY_BYTES):
        # CPU devices share an array that starts on a 64-byte boundary, and copy any other.
        room = np.zeros(size + 64, np.uint8)
        return np.ndarray(shape, dtype, room, -room.ctypes.data % 64)
    with tempfile.TemporaryFile() as file:
        if hasattr(os, "posix_fallocate"):  # A full disk is then an OSError here, not a bus error later.
            os.posix_fallocate(file.fileno(), 0, size)
        file.truncate(size)
        return np.ndarray(shape, dtype, _Scratch(file.fileno(), size))


def release(array: Shaped[np.ndarray, "..."]) -> None:
    """Hands back the memory of an array whose content is safe in a file: ours, or a read-only one."""
    owner: object = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if not isinstance(owner, mmap.mmap) or not hasattr(mmap, "MADV_DONTNEED"):
        return
    if isinstance(owner, _Scratch) or memoryview(owner).readonly:
        owner.madvise(mmap.MADV_DONTNEED)
