"""`groups` and `include` as numbers: each sample's group, and the positions of the included samples."""

from __future__ import annotations

import numbers
import re
import sys
from collections.abc import Set
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Int, Shaped

from genbound_jax.reading.alignment import in_order_of
from genbound_jax.reading.containers import as_pandas
from genbound_jax.support.arrays import ArrayInput, as_array, as_numbers, is_tensor

if TYPE_CHECKING:
    import pandas

# A space between two digits parts two numbers, as in "1 12" and "11 2".
_IDLE_SPACE = re.compile(r"(?<!\d) | (?!\d)")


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
    from genbound_jax.reading import cells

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


def _check_not_row_names(include: ArrayInput, index: pandas.Index | None) -> None:
    """Some of a DataFrame's index, as in `frame.index[flags]`, names rows and does not count them."""
    if index is None or not isinstance(include, sys.modules["pandas"].Index) or not len(include):
        return
    if include.isin(index).all() and not index.equals(sys.modules["pandas"].RangeIndex(len(index))):
        raise ValueError(
            "`include` takes positions, but is a part of the data's index. To include the rows with these "
            "names, give `data.index.isin(names)`."
        )


def included_positions(
    include: ArrayInput | None, size: int, index: pandas.Index | None = None
) -> Int[np.ndarray, " included"]:
    """The distinct positions that `include` names, in rising order. A Series of booleans is aligned.

    >>> included_positions([False, True, True], 3).tolist(), included_positions({2, 0}, 3).tolist()
    ([1, 2], [0, 2])
    """
    if include is None:
        return np.empty(0, int)
    _check_not_row_names(include, index)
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
