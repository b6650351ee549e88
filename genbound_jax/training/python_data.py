"""Data as Python learners take it: arrays, data frames, sparse matrices and lists, in tuples and dicts."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Int, Shaped

from genbound_jax.design import Design
from genbound_jax.support.arrays import ArrayInput, as_array, is_tensor, is_traced

if TYPE_CHECKING:
    from jaxtyping import PyTree

_LABEL_KEYS = ("labels", "label", "y")


def parts_of(data: PyTree) -> Iterator[ArrayInput]:
    """The arrays, frames and lists of the data. Tuples and dicts hold parts; a list holds samples."""
    if isinstance(data, tuple | Mapping):
        for part in data if isinstance(data, tuple) else data.values():
            yield from parts_of(part)
    else:
        yield data


def check_pool(sizes: set[tuple[int, ...]], design: Design | None) -> int:
    """The number of samples, from the first axis of each array. It must cover the design."""
    if len(sizes) != 1 or sizes == {()}:
        found = ", ".join(str(size[0]) if size else "no axis" for size in sorted(sizes)) or "no arrays"
        raise ValueError(
            f"Every array of data must have the samples, equally many, on its first axis, but found {found}."
        )
    ((size,),) = sizes
    if design is None or is_traced(design.used_samples):
        return size
    first, last = design.used_samples.min(), design.used_samples.max()
    if first < 0 or last >= size:
        raise ValueError(
            f"The design uses samples {first} to {last}, but data has {size}. Draw it with pool_size={size}."
        )
    return size


def sizes(data: PyTree) -> set[tuple[int, ...]]:
    """The first axis of each part."""
    return {
        (len(part),) if isinstance(part, list) else tuple(getattr(part, "shape", ())[:1])
        for part in parts_of(data)
    }


def count_samples(data: PyTree) -> int:
    """The number of samples, which every part must have."""
    return check_pool(sizes(data), None)


def _check_part(part: object) -> None:
    """Refuses a part from which samples cannot be taken by their positions."""
    jax = sys.modules.get("jax")
    is_pytree = jax is not None and not jax.tree_util.all_leaves([part])
    if is_pytree or isinstance(part, list) or hasattr(part, "shape"):
        return
    if np.isscalar(part):
        raise ValueError(
            f"`data` has the single value {part!r:.40} where a part with all the samples belongs. A tuple "
            "holds the parts of the data, as (x, y) does. Give the samples of each part in a list or array."
        )
    raise ValueError(
        f"`data` holds a {type(part).__name__}, but needs arrays, tensors, data frames or lists of samples. "
        "For a PyTorch Dataset, give its tensors, as in `dataset.tensors`, or a list of samples, as in "
        "`list(dataset)`. If it augments or is too large, give `np.arange(len(dataset))`, and index the "
        "dataset inside `fit` and `predict`."
    )


def as_parts(data: PyTree) -> PyTree:
    """The checked data, with `[x, y]` as `(x, y)`: two or three long arrays are no pool of samples."""
    if isinstance(data, list) and len(data) <= 3 and min(sizes(tuple(data)), default=()) > (3,):
        data = tuple(data)
    for part in parts_of(data):
        _check_part(part)
    return data


def _copied(sample: object) -> object:
    """A sample that shares no memory with the original."""
    if is_tensor(sample):  # A deep copy of a row would copy the whole tensor that it is a view of.
        return sample.clone()  # type: ignore[attr-defined]
    if type(sample) in (tuple, list):
        return type(sample)(map(_copied, sample))  # type: ignore[call-arg, call-overload]
    if type(sample) is dict:
        return {name: _copied(value) for name, value in sample.items()}
    return copy.deepcopy(sample)


def _take_rows(frame: ArrayInput, positions: Int[np.ndarray, " samples"]) -> ArrayInput:
    """A copy of some rows of a DataFrame or Series. pandas would share the objects in their cells."""
    rows = frame.iloc[positions].copy()
    if rows.ndim == 1 and rows.dtype == object:
        return type(rows)(copy.deepcopy(rows.to_numpy()), rows.index, object, rows.name)
    if rows.ndim == 2:
        for column in np.flatnonzero(rows.dtypes == "object"):
            rows.isetitem(column, _take_rows(frame.iloc[:, column], positions))
    return rows


def take(data: PyTree, positions: Int[np.ndarray, " samples"]) -> PyTree:
    """A copy of the data at some samples, in the types that it has. Writing to it changes nothing else."""
    if isinstance(data, Mapping):
        return {name: take(part, positions) for name, part in data.items()}
    if isinstance(data, tuple):
        return getattr(data, "_make", tuple)(take(part, positions) for part in data)
    if isinstance(data, list):
        return [_copied(data[position]) for position in positions]
    if hasattr(data, "iloc"):
        return _take_rows(data, positions)
    if hasattr(data, "tocsr"):  # Not every sparse format can be indexed.
        return data.tocsr()[positions]
    taken = data[positions.astype(np.int64)]
    holds_objects = isinstance(taken, np.ndarray) and taken.dtype.hasobject
    return copy.deepcopy(taken) if holds_objects else taken


def take_columns(data: PyTree, positions: Int[np.ndarray, " columns"]) -> PyTree:
    """Data (x, y) or x, with only some columns of x."""
    if isinstance(data, tuple):
        return (take_columns(data[0], positions), *data[1:])
    return getattr(data, "iloc", data)[:, positions.astype(np.int64)]


def in_order_of(data: PyTree, value: ArrayInput, name: str) -> ArrayInput:
    """A Series or DataFrame with its rows in the order of the data's own index.

    One with pandas' default index 0, 1, 2, ... says nothing of its order, and is taken by position. So is
    any value that is not from pandas, and any value if the data has no index.
    """
    indexes = [part.index for part in parts_of(data) if hasattr(part, "iloc")]
    if not hasattr(value, "iloc") or not indexes or any(map(value.index.equals, indexes)):
        return value
    pandas = sys.modules["pandas"]
    given, wanted = value.index, indexes[0]
    counts_rows = given.equals(pandas.RangeIndex(len(wanted)))
    names_every_sample = given.is_unique and wanted.is_unique and wanted.isin(given).all()
    if counts_rows and not names_every_sample:
        return value
    could_be_default = counts_rows and isinstance(given, pandas.RangeIndex)
    if names_every_sample and not could_be_default:
        return value.loc[wanted]
    raise ValueError(
        f"The index of {name} starts {given[:3].tolist()} and that of the data {wanted[:3].tolist()}, so it "
        "is not clear which row belongs to which sample. Give it the index of the data, or, if its rows are "
        "in the order of the data, give `.to_numpy()`."
    )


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


def label_part(data: PyTree) -> ArrayInput | None:
    """The y of a pair (x, y), or a dict's labels, as the user gave them."""
    if isinstance(data, Mapping):
        return next((data[name] for name in _LABEL_KEYS if name in data), None)
    return data[1] if isinstance(data, tuple | list) and len(data) == 2 else None


def labels_in(data: PyTree) -> Shaped[np.ndarray, "samples *tags"] | None:
    """The labels of the data as an array, if each sample has a number, a text or a vector of those."""
    found = label_part(data)
    has_label_shape = len(getattr(found, "shape", ())) in (1, 2) and not hasattr(found, "toarray")
    if not isinstance(found, list) and not has_label_shape:
        return None
    try:
        labels = plain_array(found, "labels")
    except ValueError:  # Only measuring needs labels, and it says so.
        return None
    return labels if labels.ndim in (1, 2) else None
