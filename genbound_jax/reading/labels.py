"""The labels of the data as an array, with the order that their type declares."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Shaped

from genbound_jax.reading.containers import as_pandas
from genbound_jax.support.arrays import ArrayInput, as_array

if TYPE_CHECKING:
    from jaxtyping import PyTree

_LABEL_KEYS = ("labels", "label", "y")


@dataclasses.dataclass(frozen=True, eq=False)
class OrderedLabels:
    """Labels of any shape with their categories, lowest first. pandas offers that for one axis only."""

    values: Shaped[np.ndarray, "..."]
    order: Shaped[np.ndarray, " categories"]

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> Shaped[np.ndarray, "..."]:
        return np.asarray(self.values, dtype, copy=copy)


def with_order(labels: ArrayInput, order: Shaped[np.ndarray, " categories"] | None) -> ArrayInput:
    """The labels, with the order of their categories if they have one."""
    return labels if labels is None or order is None else OrderedLabels(labels, order)


def declared_order(labels: ArrayInput) -> Shaped[np.ndarray, " categories"] | None:
    """The categories of an ordered Categorical or a polars Enum, lowest first. Other labels give None."""
    if isinstance(labels, OrderedLabels):
        return labels.order
    kind = getattr(as_pandas(labels), "dtype", None)
    if kind is None or not getattr(kind, "ordered", False):
        return None
    return as_array(kind.categories, "The categories of labels")


def plain_array(value: ArrayInput, name: str) -> Shaped[np.ndarray, "..."]:
    """Numbers or text, also from a sparse matrix and from the object columns of a table."""
    value = value.toarray() if hasattr(value, "toarray") else as_pandas(value)
    if hasattr(value, "to_numpy"):
        value = value.to_numpy()
    if isinstance(value, list) and value and isinstance(value[0], str | float):
        value = np.array(value, object)  # Beside text, NumPy would turn NaN into a class called "nan".
    if isinstance(value, np.ndarray) and value.dtype == object and value.size and np.ndim(value.flat[0]) == 0:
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


def classes_of(data: PyTree) -> Shaped[np.ndarray, " classes"] | None:
    """The classes that the columns of an estimator's scores stand for, if each sample has one label."""
    labels = labels_in(data)
    return None if labels is None or labels.size != len(labels) else np.unique(labels)
