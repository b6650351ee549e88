"""Turning the arrays people hold into checked NumPy arrays. Inputs are never written to."""

from __future__ import annotations

import math
import mmap
import os
import tempfile
from typing import Any

import numpy as np
from jaxtyping import Bool, Int, Shaped

MAX_ROWS = 10_000_000
MAX_RUNS = 1_000_000
MAX_MASK_BITS = 2**30
MAX_ARRAY_BYTES = 2**38
_IN_MEMORY_BYTES = 2**27

# What a sweep puts in place of the integer predictions of a run that diverged.
DIVERGED = np.iinfo(np.int32).min


def as_array(value: Any, name: str) -> Shaped[np.ndarray, "..."]:
    """A NumPy view of a NumPy, JAX or torch array, or the stack of a list of them."""
    if isinstance(value, list | tuple) and value and not np.isscalar(value[0]):
        parts = [as_array(part, name) for part in value]
        for index, part in enumerate(parts):
            if part.shape != parts[0].shape:
                raise ValueError(
                    f"Every entry of {name} must have one shape, but entry 0 has {parts[0].shape} "
                    f"and entry {index} has {part.shape}. Give the same samples for every run."
                )
        return np.stack(parts)
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = (value.float() if "bfloat" in str(value.dtype) else value).numpy()
    array = np.asarray(value)
    if array.dtype == object:
        if array.size and all(isinstance(item, str) for item in array.flat):
            return array.astype(str)
        raise ValueError(f"{name} is an object array. Convert it to an array of numbers or strings.")
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def as_numbers(value: Any, name: str) -> Shaped[np.ndarray, "..."]:
    """Like `as_array`, for values that must be booleans, integers or floats."""
    array = as_array(value, name)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold real numbers, but has type {array.dtype}. Convert it.")
    return array


def check_count(name: str, value: Any, low: int, high: float = math.inf) -> None:
    """Refuses anything but a whole number in [low, high]."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not low <= value <= high:
        limits = f"of at least {low}" if high == math.inf else f"from {low} to {high:,}"
        raise ValueError(f"{name} must be a whole number {limits}, but is {value!r}.")


def check_choice(name: str, value: Any, choices: Any) -> None:
    """Refuses a value that is not among `choices`."""
    if value not in tuple(choices):
        raise ValueError(f"Unknown {name} {value!r}. Choose from {', '.join(map(str, choices))}.")


def check_sizes(k1: int, k2: int, n: int) -> None:
    """Refuses sweeps too small to measure, or past the stated limits."""
    check_count("n", n, 1, MAX_ROWS)
    check_count("k1", k1, 1, MAX_RUNS)
    if k2 < 2:
        raise ValueError(f"Information needs at least 2 runs a supersample, but k2 is {k2}. Add runs.")
    check_count("k2", k2, 2, MAX_RUNS)
    if k1 * k2 > MAX_RUNS or k1 * k2 * n > MAX_MASK_BITS:
        raise ValueError(
            f"k1 = {k1}, k2 = {k2} and n = {n} pass the limit of {MAX_RUNS:,} runs or "
            f"{MAX_MASK_BITS:,} mask bits. Use fewer runs or rows."
        )


def check_m(m: int, n: int) -> None:
    """Refuses tuples of more rows than there are."""
    if m > n:
        raise ValueError(f"A tuple of m = {m} distinct rows needs m <= n, but n is {n}. Lower m or raise n.")


def as_masks(value: Any) -> Bool[np.ndarray, "*runs n"]:
    """Checked masks, in the shape given."""
    masks = as_numbers(value, "masks")
    if masks.ndim not in (2, 3):
        raise ValueError(
            f"masks must have shape (k2, n) or (k1, k2, n), with at least 2 runs, but has {masks.shape}."
        )
    check_sizes(*(1, *masks.shape)[-3:])
    wrong = (masks != 0) & (masks != 1)
    if wrong.any():
        raise ValueError(f"masks must be 0 or 1, the column that trained, but holds {masks[wrong][0]}.")
    return masks.astype(bool)


def by_column(
    array: Shaped[np.ndarray, "..."], name: str, masks_shape: tuple[int, ...]
) -> Shaped[np.ndarray, "k1 k2 n 2 ..."]:
    """Outputs with both run axes and a column axis. In the flat layout, sample 2i + c is row i, column c."""
    *runs, n = masks_shape
    for rows in ((n, 2), (2 * n,)):
        lead = (*runs, *rows)
        if array.shape[: len(lead)] == lead:
            return array.reshape(*(1, *runs)[-2:], n, 2, *array.shape[len(lead) :])
    raise ValueError(
        f"{name} has shape {array.shape}, but masks of shape {masks_shape} need it to start with "
        f"{(*runs, n, 2)} or {(*runs, 2 * n)}: every run's output on both samples of every row."
    )


def as_labels(value: Any, k1: int, n: int) -> Shaped[np.ndarray, "k1 n 2"]:
    """Checked labels of each supersample, with the values and type given."""
    labels = as_array(value, "labels")
    if labels.shape not in ((n, 2), (2 * n,), (k1, n, 2), (k1, 2 * n)):
        raise ValueError(
            f"labels has shape {labels.shape}, but the masks need {(n, 2)} or {(k1, n, 2)}, "
            f"or {2 * n} labels a supersample in the flat layout."
        )
    if labels.dtype.kind == "f" and not np.isfinite(labels).all():
        raise ValueError("labels holds NaN or infinity. Give every sample a label.")
    return np.broadcast_to(labels.reshape(-1, n, 2), (k1, n, 2))


def ranks(values: Shaped[np.ndarray, "*shape"]) -> Int[np.ndarray, "*shape"]:
    """Small integers with the order and ties of `values`, which JAX could cut short or not hold at all."""
    return np.unique(values, return_inverse=True)[1].reshape(values.shape).astype(np.int32)


class _Scratch(mmap.mmap):
    """A temporary file of ours, as opposed to a mapping that a user passed in."""


def allocate(shape: tuple[int, ...], dtype: Any) -> Shaped[np.ndarray, "..."]:
    """Zeros. Large arrays are backed by a temporary file, so the system can page them out."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size > MAX_ARRAY_BYTES:
        raise ValueError(f"An array of shape {shape} passes the limit of 256 GiB. Use fewer runs or rows.")
    if size <= _IN_MEMORY_BYTES:
        # CPU devices share an array that starts on a 64-byte boundary, and copy any other.
        room = np.zeros(size + 64, np.uint8)
        return np.ndarray(shape, dtype, room, -room.ctypes.data % 64)
    with tempfile.TemporaryFile() as file:
        if hasattr(os, "posix_fallocate"):  # A full disk is then an OSError here, not a bus error later.
            os.posix_fallocate(file.fileno(), 0, size)
        file.truncate(size)
        return np.ndarray(shape, dtype, _Scratch(file.fileno(), size))


def release(array: Shaped[np.ndarray, "..."]) -> None:
    """Hands back the memory of an array that `allocate` put in a file. Its content stays in that file."""
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, _Scratch) and hasattr(mmap, "MADV_DONTNEED"):
        owner.madvise(mmap.MADV_DONTNEED)


def round_up(value: int, multiple: int) -> int:
    """The least multiple of `multiple` that is at least `value`."""
    return -(-value // multiple) * multiple


def power_of_two(value: float) -> int:
    """The least power of two that is at least `value`."""
    return 1 << max(math.ceil(value) - 1, 0).bit_length()
