"""A pool of samples, read once: its parts in one order, with its labels, groups and notes."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal

import numpy as np
from jaxtyping import Int, Shaped

from genbound_jax.reading.alignment import aligned, in_order_of, index_of
from genbound_jax.reading.copies import find_copies
from genbound_jax.reading.identifiers import hidden_groups_in
from genbound_jax.reading.labels import (
    classes_of,
    declared_order,
    group_numbers,
    included_positions,
    label_part,
    labels_in,
    plain_array,
)
from genbound_jax.reading.parts import as_parts, count_samples, map_parts, tables_in, without_column
from genbound_jax.report import Note
from genbound_jax.support.arrays import ArrayInput

if TYPE_CHECKING:
    import pandas
    from jaxtyping import PyTree

_STUDYS_REMEDY = (
    "To hold out whole groups, give it as `groups`. If rows are independent, give `groups=False`."
)


@dataclasses.dataclass(frozen=True, eq=False)
class Pool:
    """A checked pool of samples.

    Attributes:
        samples: as the learners get them.
        size: the number of samples.
        labels: those that are measured, in the order of the samples.
        label_order: the categories of ordered labels, lowest first.
        classes: the distinct values of the y that an estimator trains on, which are its columns.
        groups: the number of each sample's group, if there are groups.
        include: the positions of the samples that every supersample must hold.
        notes: what every report on this data must say of it.
    """

    samples: PyTree
    size: int
    labels: Shaped[np.ndarray, "samples *tags"] | None
    label_order: Shaped[np.ndarray, " categories"] | None
    classes: Shaped[np.ndarray, " classes"] | None
    groups: Int[np.ndarray, " samples"] | None
    include: Int[np.ndarray, " included"]
    notes: tuple[Note, ...]


def _given_labels(
    labels: ArrayInput, index: pandas.Index | None, size: int
) -> Shaped[np.ndarray, "size *tags"]:
    array = plain_array(in_order_of(index, labels, "labels"), "labels")
    if array.shape[:1] != (size,) or array.ndim > 2:
        raise ValueError(
            f"`labels` needs a label, or a vector of them, for each of the {size} samples, but has shape "
            f"{array.shape}."
        )
    return array


def _named_groups(data: PyTree, name: str) -> tuple[PyTree, ArrayInput]:
    """The values of a dict's entry, a column or an index, and the data without such a column."""
    if isinstance(data, Mapping) and name in data:
        return data, data[name]
    known: list[object] = list(data) if isinstance(data, Mapping) else []
    for table in tables_in(data):
        if name in getattr(table, "columns", ()):
            return map_parts(lambda part: without_column(part, name), data), table[name]
        if name in table.index.names:
            return data, table.index.get_level_values(name)
        known += [*getattr(table, "columns", ()), *filter(None, table.index.names)]
    found = f"Its names are {known[:12]}" if known else "It has no named columns"
    raise ValueError(
        f"`groups` names the column {name!r}, which the data lacks. {found}. Name one that it has, or give "
        "each sample's group."
    )


def read_pool(
    data: PyTree,
    *,
    labels: ArrayInput | None = None,
    groups: ArrayInput | str | Literal[False] | None = None,
    include: ArrayInput | None = None,
) -> Pool:
    """The data of a study, with the given labels or else its own. The arguments are those of `study`.

    >>> pool = read_pool((np.arange(4.0), ["b", "a", "b", "a"]), groups=[7, 7, 3, 3], include=[1])
    >>> pool.size, pool.classes.tolist(), pool.groups.tolist()
    (4, ['a', 'b'], [0, 0, 1, 1])
    """
    data = as_parts(data)
    size = count_samples(data)
    data = aligned(data, "the data's parts")
    index = index_of(data)
    if isinstance(groups, str):
        data, groups = _named_groups(data, groups)

    array = labels_in(data) if labels is None else _given_labels(labels, index, size)
    numbers = None if groups is None or groups is False else group_numbers(groups, size, index)
    hidden = hidden_groups_in(data, array) if groups is None else None
    notes = [hidden.note(_STUDYS_REMEDY)] if hidden else []
    if hidden and hidden.is_whole:
        raise ValueError(str(notes[0]))
    return Pool(
        samples=data,
        size=size,
        labels=array,
        label_order=declared_order(label_part(data) if labels is None else labels),
        classes=classes_of(data),
        groups=numbers,
        include=included_positions(include, size, index),
        notes=(*notes, *find_copies(data, array, numbers).notes),
    )
