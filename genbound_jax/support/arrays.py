"""Turning the arrays people hold into checked ones. Inputs are never written to.

This module does not import JAX, which drawing a design and saving a job do not need.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from jaxtyping import Bool, Int, Shaped

if TYPE_CHECKING:
    import jax

    AnyArray: TypeAlias = np.ndarray | jax.Array
else:
    AnyArray = np.ndarray

# What users hand in: a NumPy or JAX array, a torch tensor, or a list of those.
ArrayInput: TypeAlias = Any

MAX_ROWS = 10_000_000
MAX_RUNS = 1_000_000
MAX_MASK_BITS = 2**30
# What a sweep puts in place of the text predictions of a run that diverged.
DIVERGED_TEXT = ""


def namespace(*values: object) -> ModuleType:
    """`jax.numpy` if any value is a JAX array, else `numpy`."""
    jax = sys.modules.get("jax")
    if jax and any(isinstance(value, jax.Array) for value in values):
        return jax.numpy
    return np


def is_traced(*values: object) -> bool:
    """Whether any of the values is a JAX tracer, whose numbers cannot be looked at."""
    jax = sys.modules.get("jax")
    return jax is not None and any(isinstance(value, jax.core.Tracer) for value in values)


def is_tensor(value: object) -> bool:
    """Whether a value is a PyTorch tensor. Open files have a `detach` too, which closes them."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _stack(entries: Iterable[ArrayInput], name: str) -> Shaped[np.ndarray, "entries ..."]:
    parts = [as_array(entry, name) for entry in entries]
    for index, part in enumerate(parts):
        if part.shape != parts[0].shape:
            raise ValueError(
                f"Every entry of {name} must have one shape, but entry 0 has {parts[0].shape} "
                f"and entry {index} has {part.shape}. Give the same samples for every run."
            )
    return namespace(*parts).stack(parts)


def _of_lists(cells: Shaped[np.ndarray, " rows"], name: str) -> Shaped[np.ndarray, "rows ..."]:
    """A column whose cells are lists or arrays, as Arrow, polars and pandas hold embeddings."""
    lengths = [len(cell) if isinstance(cell, list | tuple | np.ndarray) else None for cell in cells]
    if odd := next((row for row, length in enumerate(lengths) if length != lengths[0]), 0):
        found = [
            f"{length} values" if length is not None else "no list" for length in (lengths[0], lengths[odd])
        ]
        raise ValueError(
            f"{name} is a column of lists, which must be equally long, but row 0 has {found[0]} and row "
            f"{odd} has {found[1]}. Pad the lists, or leave such rows out."
        )
    return _stack(cells, name)


def _of_objects(array: Shaped[np.ndarray, "..."], name: str, *, is_numpy: bool) -> Shaped[np.ndarray, "..."]:
    """Text, lists of one length, or the numbers of a table whose columns have several types."""
    if array.size and all(isinstance(item, str) for item in array.flat):
        return array.astype(str)
    if array.size and array.shape[1:] in ((), (1,)) and isinstance(array.flat[0], list | tuple | np.ndarray):
        return _of_lists(array.ravel(), name)
    if not is_numpy and all(isinstance(item, int | float | np.number | np.bool_) for item in array.flat):
        numbers = np.array(array.tolist())
        if numbers.dtype != object:
            return numbers
    raise ValueError(
        f"{name} is an object array, or has missing values. Convert it to an array of numbers or strings."
    )


def as_array(value: ArrayInput, name: str) -> Shaped[np.ndarray, "..."]:
    """A NumPy view of an array, or the stack of a list of them. A tracer stays what it is."""
    if is_traced(value):
        return value.astype(np.float32) if value.dtype.name == "bfloat16" else value
    if isinstance(value, list | tuple) and value and not np.isscalar(value[0]):
        return _stack(value, name)
    if is_tensor(value):
        tensor = value.detach().cpu()
        value = (tensor.float() if "bfloat" in str(tensor.dtype) else tensor).numpy()
    array = np.asarray(value)
    if array.dtype == object:
        return _of_objects(array, name, is_numpy=isinstance(value, np.ndarray))
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def as_numbers(value: ArrayInput, name: str) -> Shaped[np.ndarray, "..."]:
    """Like `as_array`, for values that must be booleans, integers or floats."""
    array = as_array(value, name)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold real numbers, but has type {array.dtype}. Convert it.")
    return array


def is_text(array: Shaped[AnyArray, "..."]) -> bool:
    """Whether an array holds strings or bytes."""
    return array.dtype.kind in "SU"


def check_count(name: str, value: object, low: int, high: float = math.inf) -> None:
    """Refuses anything but a whole number in [low, high]."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not low <= value <= high:
        limits = f"of at least {low}" if high == math.inf else f"from {low} to {high:,}"
        raise ValueError(f"{name} must be a whole number {limits}, but is {value!r}.")


def check_choice(name: str, value: object, choices: Iterable[object]) -> None:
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


def as_bits(value: ArrayInput, name: str) -> Bool[np.ndarray, "..."]:
    """Mask bits, which must be 0 or 1."""
    bits = as_numbers(value, name)
    if not is_traced(bits):
        wrong = (bits != 0) & (bits != 1)
        if wrong.any():
            raise ValueError(f"{name} must be 0 or 1, the column that trained, but holds {bits[wrong][0]}.")
    return bits.astype(bool)


def as_masks(value: ArrayInput) -> Bool[np.ndarray, "*runs n"]:
    """Checked masks, in the shape given."""
    masks = as_numbers(value, "masks")
    if masks.ndim not in (2, 3):
        raise ValueError(
            f"masks must have shape (k2, n) or (k1, k2, n), with at least 2 runs, but has {masks.shape}."
        )
    k1 = len(masks) if masks.ndim == 3 else 1
    check_sizes(k1, *masks.shape[-2:])
    return as_bits(masks, "masks")


def ranks(values: Shaped[np.ndarray, "*shape"]) -> Int[np.ndarray, "*shape"]:
    """Small integers with the order and ties of `values`, which JAX could cut short or not hold at all."""
    if is_traced(values):
        xp = namespace(values)
        return xp.searchsorted(xp.sort(values.ravel()), values).astype(np.int32)
    _, places = np.unique(values, return_inverse=True)
    return places.reshape(values.shape).astype(np.int32)


def diverged_mark(dtype: np.dtype) -> np.integer:
    """What a sweep puts in place of the integer predictions of a run that diverged."""
    if dtype.kind == "u":
        return dtype.type(np.iinfo(dtype).max)
    return np.int32(np.iinfo(np.int32).min)


def is_broken(outputs: Shaped[AnyArray, "*shape"]) -> Bool[np.ndarray, "*shape"]:
    """Which outputs are NaN or infinity, or bear the mark of a run that diverged.

    Minus infinity is not broken: it is the logarithm of a probability of zero.
    """
    xp = namespace(outputs)
    if outputs.dtype.kind in "iu" and outputs.dtype.itemsize >= 4:
        return xp.equal(outputs, diverged_mark(outputs.dtype))
    if outputs.dtype.kind == "f":
        return xp.isnan(outputs) | xp.isposinf(outputs)
    return xp.zeros(outputs.shape, bool)


def round_up(value: int, multiple: int) -> int:
    """The least multiple of `multiple` that is at least `value`."""
    return -(-value // multiple) * multiple


def power_of_two(value: float) -> int:
    """The least power of two that is at least `value`."""
    return 1 << max(math.ceil(value) - 1, 0).bit_length()
