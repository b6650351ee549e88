"""Data as Python learners take it: arrays, data frames, sparse matrices and lists, in tuples and dicts."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Int, Shaped

from genbound_jax.design import Design
from genbound_jax.support.arrays import ArrayInput, as_array, is_traced

if TYPE_CHECKING:
    from jaxtyping import PyTree

_LABEL_KEYS = ("labels", "label", "y")


def check_pool(sizes: set[tuple[int, ...]], design: Design | None) -> int:
    """The number of samples, from the first axis of each array. It must cover the design."""
    if len(sizes) != 1 or sizes == {()}:
        found = ", ".join(str(size[0]) if size else "no axis" for size in sorted(sizes)) or "no arrays"
        raise ValueError(
            f"Every array of data must have the samples, equally many, on its first axis, but found {found}."
        )
    ((size,),) = sizes
    if (
        design
        and not is_traced(design.indices)
        and (design.indices.min() < 0 or design.indices.max() >= size)
    ):
        raise ValueError(
            f"The design uses samples {design.indices.min()} to {design.indices.max()}, but data has {size}. "
            f"Draw it with pool_size={size}."
        )
    return size


def sizes(data: PyTree) -> set[tuple[int, ...]]:
    """The first axis of each part. Tuples and dicts hold parts; a list holds samples."""
    if isinstance(data, tuple | Mapping):
        return set().union(*map(sizes, data if isinstance(data, tuple) else data.values()))
    return {(len(data),) if isinstance(data, list) else tuple(getattr(data, "shape", ())[:1])}


def as_parts(data: PyTree) -> PyTree:
    """`[x, y]` as `(x, y)`. Two or three long arrays are no pool of samples."""
    if isinstance(data, list) and len(data) <= 3 and min(sizes(tuple(data)), default=()) > (3,):
        return tuple(data)
    return data


def take(data: PyTree, positions: Int[np.ndarray, " samples"]) -> PyTree:
    """A copy of the data at some samples, in the types that it has."""
    if isinstance(data, Mapping):
        return {name: take(part, positions) for name, part in data.items()}
    if isinstance(data, tuple):
        return getattr(data, "_make", tuple)(take(part, positions) for part in data)
    if isinstance(data, list):
        return [data[position] for position in positions]
    if hasattr(data, "iloc"):
        return data.iloc[positions].copy()
    if hasattr(data, "tocsr"):  # Not every sparse format can be indexed.
        return data.tocsr()[positions]
    return data[positions.astype(np.int64)]


def plain_array(value: ArrayInput, name: str) -> Shaped[np.ndarray, "..."]:
    """Numbers or text, also from a sparse matrix and from the object columns of pandas."""
    if hasattr(value, "toarray"):
        value = value.toarray()
    if hasattr(value, "to_numpy"):
        value = value.to_numpy()
    if isinstance(value, np.ndarray) and value.dtype == object:
        if len({isinstance(item, str) for item in value.flat}) > 1:
            odd = next(item for item in value.flat if not isinstance(item, str))
            raise ValueError(f"{name} mixes text with {odd!r}. Use one kind, and fill in what is missing.")
        value = np.array(value.tolist())
    array = as_array(value, name)
    if array.dtype.kind not in "biufSU":
        raise ValueError(f"{name} must hold real numbers or text, but has type {array.dtype}. Convert it.")
    return array


def labels_in(data: PyTree) -> Shaped[np.ndarray, " samples"] | None:
    """The y of a pair (x, y), or a dict's labels, if that is one number or text for each sample."""
    if isinstance(data, Mapping):
        found = next((data[name] for name in _LABEL_KEYS if name in data), None)
    else:
        found = data[1] if isinstance(data, tuple | list) and len(data) == 2 else None
    if not isinstance(found, list) and len(getattr(found, "shape", ())) != 1:
        return None
    try:
        labels = plain_array(found, "labels")
    except ValueError:  # Only measuring needs labels, and it says so.
        return None
    return labels if labels.ndim == 1 else None
