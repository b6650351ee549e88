"""What is said of each sample, as arrays: its label, its group, and whether it is included."""

from __future__ import annotations

import dataclasses
import numbers
import re
import sys
import warnings
from collections.abc import Mapping, Set
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Int, Shaped

from genbound_jax.reading import cells
from genbound_jax.reading.alignment import counts_rows, in_order_of
from genbound_jax.reading.parts import as_pandas
from genbound_jax.report import Note
from genbound_jax.support.arrays import ArrayInput, as_array, as_numbers, is_tensor

if TYPE_CHECKING:
    import pandas
    from jaxtyping import PyTree

# A space between two digits parts two numbers, as in "1 12" and "11 2".
_IDLE_SPACE = re.compile(r"(?<!\d) | (?!\d)")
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


def _looks_continuous(classes: Shaped[np.ndarray, " classes"], count: int) -> bool:
    """Numbers with fractions, or whole ones that are many and do not count from 0 or 1 as classes do."""
    try:
        numbers = np.char.replace(classes.astype(str), ",", ".").astype(float)
    except ValueError:
        return False
    has_fractions = (numbers != numbers.round()).any()
    if len(numbers) > 5 and has_fractions:
        return True
    are_counted = numbers.min() in (0, 1) and np.ptp(numbers) + 1 == len(numbers)
    are_rare = 5 * len(numbers) > count
    return len(numbers) > 20 and (not are_counted or are_rare)


def doubted_labels(labels: Shaped[np.ndarray, " count"]) -> tuple[Note, ...]:
    """A note if labels look like a regression target. It is also given as a warning."""
    names = np.unique(labels)
    if not _looks_continuous(names, len(labels)):
        return ()
    text = (
        f"The labels are {len(names):,} different numbers, like a regression target, but each is taken for a "
        "class. Group them, or measure a regression loss of your own from Python."
    )
    warnings.warn(text, stacklevel=3)
    return (Note(text, "regression_target"),)


def _group_names(groups: ArrayInput) -> Shaped[np.ndarray, "..."]:
    if isinstance(groups, str):
        raise ValueError(
            f"`groups` is the name {groups!r}, but there is no table here to find that column in. Give the "
            "column itself."
        )
    if is_tensor(groups):
        return as_array(groups, "groups")
    if isinstance(groups, list | tuple) and all(np.isscalar(each) or each is None for each in groups):
        return np.array(groups, object)  # Beside text, NumPy would turn NaN into a group called "nan".
    return np.asarray(as_pandas(groups))


def _check_spellings(names: Shaped[np.ndarray, " groups"]) -> None:
    """Refuses different names that are one name in two types, or with other spaces."""
    has_numbers = any(isinstance(name, numbers.Number) for name in names)
    first_spelling: dict[object, object] = {}
    for name in names.tolist():
        text = _IDLE_SPACE.sub("", cells.tidy(name))
        meaning: object = name if isinstance(name, numbers.Number) else text
        if has_numbers and isinstance(name, str | bytes) and cells.marks_of(text):
            meaning = int(text) if text.isdecimal() else cells.number(text, cells.marks_of(text)[0])
        if not text:
            raise ValueError(
                "`groups` has empty names. Give every sample a group, or leave those samples out."
            )
        if first_spelling.setdefault(meaning, name) is not name:
            raise ValueError(
                f"`groups` has both {first_spelling[meaning]!r} and {name!r}, which differ only in type or "
                "in spaces. If they are one group, spell them alike. If they are two, rename one."
            )


def group_numbers(
    groups: ArrayInput, size: int, index: pandas.Index | None = None
) -> Int[np.ndarray, " size"]:
    """Each sample's group as a number from 0, in the order in which the groups first appear.

    Args:
        groups: a name for each sample, of any type.
        size: the number of samples.
        index: the names of the samples, by which a Series is put into their order.

    >>> group_numbers(["b", "a", "b"], 3).tolist()
    [0, 1, 0]
    """
    import pandas

    names = _group_names(in_order_of(index, groups, "groups"))
    if names.shape != (size,):
        raise ValueError(
            f"`groups` needs a value for each of the {size:,} samples, but has shape {names.shape}."
        )
    try:
        codes, distinct = pandas.factorize(names)
    except TypeError:
        raise ValueError("`groups` is a column of lists. Give one name or number for each sample.") from None
    missing = np.flatnonzero(codes < 0)
    if len(missing):
        raise ValueError(
            f"`groups` has missing values, the first at position {missing[0]}. Give every sample a group, or "
            "leave those samples out."
        )
    if distinct.dtype.kind in "OSU":
        _check_spellings(distinct)
    return codes


def included_positions(
    include: ArrayInput | None, size: int, index: pandas.Index | None = None
) -> Int[np.ndarray, " included"]:
    """The distinct positions that `include` names, in rising order. A Series of booleans is aligned.

    >>> included_positions([False, True, True], 3).tolist(), included_positions({2, 0}, 3).tolist()
    ([1, 2], [0, 2])
    """
    if include is None:
        return np.empty(0, int)
    # Some of a DataFrame's index, as in `frame.index[flags]`, names rows and does not count them.
    may_be_names = index is not None and isinstance(include, sys.modules["pandas"].Index) and len(include)
    if may_be_names and include.isin(index).all() and not counts_rows(index):
        raise ValueError(
            "`include` takes positions, but is a part of the data's index. To include the rows with these "
            "names, give `data.index.isin(names)`."
        )
    given = np.atleast_1d(as_numbers(list(include) if isinstance(include, Set) else include, "include"))
    if given.dtype == bool:
        given = as_numbers(in_order_of(index, include, "include"), "include")
    if given.dtype == bool and given.shape == (size,):
        given = np.flatnonzero(given)
    if given.size and (given.ndim != 1 or given.dtype.kind not in "iu"):
        raise ValueError(
            f"`include` must be a list of positions in the pool, or {size} booleans, but is "
            f"{given.dtype} with shape {given.shape}."
        )
    outside = given[(given < 0) | (given >= size)]
    if len(outside):
        raise ValueError(f"`include` must hold positions from 0 to {size - 1}, but holds {outside[0]}.")
    return np.unique(given).astype(int)
