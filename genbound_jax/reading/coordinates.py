"""Samples of any kind as rows of numbers, which can be compared with each other."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, Shaped

from genbound_jax.reading import identifiers
from genbound_jax.reading.parts import as_pandas, has_index
from genbound_jax.support.arrays import ArrayInput, as_array, is_tensor

# A part with more columns than this, such as pixels or an embedding, is not looked at column by column.
WIDE = 64
_MOST_DENSE_CELLS = 2**24
_DEEPEST = 8
# Blocks of numbers, which have two axes, and columns of codes, which have one.
_Features = Iterator[np.ndarray]


class Coordinates(NamedTuple):
    """The features of some samples, without any column that only numbers them.

    Attributes:
        numbers: blocks of numeric columns, each in the type that it came in.
        codes: a column for each feature that is no number, such as a text. Equal values have one code.
    """

    numbers: list[Shaped[np.ndarray, "samples columns"]]
    codes: list[Int[np.ndarray, " samples"]]


def _codes_of(keys: Iterable[Hashable]) -> Int[np.ndarray, " samples"]:
    """For each key, the position of the first one that is equal to it.

    >>> _codes_of("abab").tolist()
    [0, 1, 0, 1]
    """
    first: dict[Hashable, int] = {}
    return np.array([first.setdefault(key, place) for place, key in enumerate(keys)], int)


def _key_of_array(array: Shaped[np.ndarray, "..."]) -> bytes:
    return hashlib.blake2b(array.tobytes(), digest_size=16).digest()


def row_codes(rows: Shaped[np.ndarray, "samples ..."]) -> Int[np.ndarray, " samples"]:
    """For each row of an array, the position of the first one that is equal to it."""
    if rows.nbytes > 8 * WIDE * len(rows):
        return _codes_of(map(_key_of_array, rows))
    flat = np.ascontiguousarray(rows).reshape(len(rows), -1)
    as_bytes = flat.view(f"V{flat.shape[1] * flat.itemsize}").ravel()
    _, first, kinds = np.unique(as_bytes, return_index=True, return_inverse=True)
    return first[kinds]


def _key(sample: object, depth: int = 0) -> Hashable:
    """What is equal for equal samples. It runs no code of the user's, and an unknown object equals itself."""
    if sample is None or np.isscalar(sample) or isinstance(sample, os.PathLike):
        return repr(sample)
    if depth > _DEEPEST:
        return id(sample)
    if hasattr(type(sample), "__array__") or hasattr(type(sample), "__array_interface__"):
        array = as_array(sample, "data") if is_tensor(sample) else np.asarray(sample)
        if not array.dtype.hasobject:
            return array.shape, _key_of_array(array)
        return _key(array.tolist(), depth + 1)
    if isinstance(sample, list | tuple):
        return tuple(_key(item, depth + 1) for item in sample)
    if isinstance(sample, Mapping):
        return frozenset((name, _key(item, depth + 1)) for name, item in sample.items())
    if attributes := getattr(sample, "__dict__", None):
        return _key(attributes, depth + 1)
    return sample if isinstance(sample, Hashable) else id(sample)


def _numbers_rows(values: Shaped[np.ndarray, " samples"], name: str = "") -> bool:
    """Whether a numeric column is a row number: whole, never the same twice, and so named or without gaps."""
    if values.dtype.kind == "b" or (values.dtype.kind == "f" and not np.array_equal(values, values.round())):
        return False
    distinct = np.unique(values)
    if len(distinct) < len(values) or not np.isfinite(distinct).all():
        return False
    if float(distinct[-1]) - float(distinct[0]) < 2 * len(values) or np.array_equal(distinct, values):
        return True
    return bool(identifiers.has_identifier_name(name) or identifiers.row_numbering(name, values))


def _of_array(array: Shaped[np.ndarray, "samples ..."]) -> _Features:
    rows = array.reshape(len(array), -1)
    is_wide = rows.shape[1] > WIDE
    if rows.dtype == object:
        for column in rows.T:
            yield from _of_samples(column.tolist())
    elif rows.dtype.kind not in "biuf":
        yield from map(row_codes, [rows] if is_wide else rows.T)
    elif is_wide:
        start, stop = int(_numbers_rows(rows[:, 0])), rows.shape[1] - _numbers_rows(rows[:, -1])
        yield rows[:, start:stop]
    else:
        yield rows[:, [not _numbers_rows(column) for column in rows.T]]


def _of_table(table: ArrayInput) -> _Features:
    numbers = []
    for name, column in table.infer_objects().items():
        if column.dtype.kind in "biuf":
            values = column.to_numpy(float, na_value=np.nan)
            numbers += [] if _numbers_rows(values, str(name)) else [values]
            continue
        cells = column.tolist()
        if isinstance(cells[0], list | np.ndarray):
            yield from _of_samples(cells)
            continue
        codes = _codes_of(map(_key if column.dtype == object else str, cells))
        is_unique = np.array_equal(codes, np.arange(len(codes)))
        is_time = column.dtype.kind == "M"
        if not is_unique or not (is_time or identifiers.is_identifier(str(name), list(map(str, cells)))):
            yield codes
    if numbers:
        yield np.column_stack(numbers)


def _of_samples(samples: list[ArrayInput]) -> _Features:
    """A list of samples: numbers, arrays of one shape, records with the same fields, or anything else."""
    first = samples[0]
    if type(first) is dict and all(type(each) is dict and each.keys() == first.keys() for each in samples):
        samples = [tuple(each[name] for name in first) for each in samples]
    if all(type(each) is tuple and len(each) == len(first) for each in samples):
        for field in zip(*samples, strict=True):
            yield from _of_samples(list(field))
        return
    array = None
    if isinstance(first, int | float | list | np.number) or hasattr(first, "shape"):
        with contextlib.suppress(ValueError, TypeError):  # They differ in shape.
            array = as_array(samples, "data")
    yield from [_codes_of(map(_key, samples))] if array is None else _of_array(array)


def _of_part(part: ArrayInput) -> _Features:
    if has_index(part):
        yield from _of_table(part if part.ndim == 2 else part.to_frame())
    elif hasattr(part, "tocsr") and np.prod(part.shape, dtype=float) <= _MOST_DENSE_CELLS:
        yield from _of_array(part.toarray())
    elif hasattr(part, "tocsr"):
        rows = part.tocsr().sorted_indices()
        columns, values = (np.split(array, rows.indptr[1:-1]) for array in (rows.indices, rows.data))
        yield _codes_of(zip(map(bytes, columns), map(bytes, values), strict=True))
    elif isinstance(part, list):
        yield from _of_samples(part)
    elif isinstance(part, np.ndarray) and part.dtype.names:
        for name in part.dtype.names:
            yield from _of_array(part[name])
    elif is_tensor(part) or hasattr(part, "addressable_shards"):
        yield from _of_array(as_array(part, "data"))
    elif isinstance(part, np.ndarray) or type(part).__module__.startswith("pandas"):  # As an Index is.
        array = np.asarray(part)
        yield from _of_array(array if array.dtype == object else as_array(array, "data"))
    else:
        raise TypeError("Only its learner can read this container, which may well be larger than the memory.")


def coordinates_of(parts: Iterable[ArrayInput]) -> Coordinates:
    """The features in some parts of the data. It raises a TypeError for a container that it does not know."""
    found = [each for part in parts for each in _of_part(as_pandas(part)) if each.size]
    return Coordinates(
        numbers=[block for block in found if block.ndim == 2],
        codes=[column for column in found if column.ndim == 1],
    )
