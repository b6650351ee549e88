"""The data of a study: its size, its labels and groups, and what a report should say of it."""

from __future__ import annotations

import json
import sys
from typing import Literal, NamedTuple

import jax
import numpy as np
from jaxtyping import Int, PyTree, Shaped

from genbound_jax.design.groups import group_numbers
from genbound_jax.losses.labels import declared_order
from genbound_jax.storage.files import Arrays
from genbound_jax.support.arrays import ArrayInput, as_array
from genbound_jax.training import python_data
from genbound_jax.training.digests import digest
from genbound_jax.training.estimators import classes_of

# An identifier names groups if at least this share of the rows repeat one of its values.
_REPEATED_SHARE = 0.05


class StudyData(NamedTuple):
    """A checked pool of samples.

    Attributes:
        samples: as the learners get them.
        size: the number of samples.
        labels: those that are measured, in the order of the samples.
        label_order: the categories of ordered labels, lowest first.
        classes: the distinct values of the y that an estimator trains on, which are its columns.
        groups: the number of each sample's group, if there are groups.
    """

    samples: PyTree
    size: int
    labels: Shaped[np.ndarray, "samples *tags"] | None
    label_order: Shaped[np.ndarray, " categories"] | None
    classes: Shaped[np.ndarray, " classes"] | None
    groups: Int[np.ndarray, " samples"] | None

    def notes(self) -> Arrays:
        """What each cell keeps of the data, beside its labels."""
        notes = {"data_notes": np.array(json.dumps(_repeats_note(self)))}
        if self.label_order is not None:
            notes["label_order"] = self.label_order
        if self.classes is not None and len(self.classes) < self.size:  # Or they are a regression's targets.
            notes["classes"] = self.classes
        return notes


def _parts(data: PyTree) -> tuple[ArrayInput, ...]:
    """The arrays, frames and lists of the data, which may also be a pytree that only JAX knows."""
    parts = []
    for part in python_data.parts_of(data):
        has_samples = isinstance(part, list) or hasattr(part, "shape")
        parts += [part] if has_samples else jax.tree.leaves(part)
    return tuple(parts)


def _given_labels(labels: ArrayInput, data: PyTree, size: int) -> Shaped[np.ndarray, "samples *tags"]:
    array = python_data.plain_array(python_data.in_order_of(data, labels, "labels"), "labels")
    if array.shape[:1] != (size,) or array.ndim > 2:
        raise ValueError(
            f"`labels` needs a label, or a vector of them, for each of the {size} samples, but has shape "
            f"{array.shape}."
        )
    return array


def _repeated_identifier(frame: ArrayInput) -> tuple[str, int] | None:
    """The first column or index of a DataFrame that is a repeated identifier, and its number of values."""
    from genbound_jax.reading.identifiers import is_identifier  # Data without a frame need not wait for pandas.

    levels = [(name, frame.index.get_level_values(place)) for place, name in enumerate(frame.index.names)]
    for name, column in (*levels, *frame.items()):
        try:
            distinct = column.dropna().unique()
        except TypeError:  # Its cells hold lists or arrays.
            continue
        repeats = column.notna().sum() - len(distinct)
        may_be_groups = isinstance(name, str) and repeats >= _REPEATED_SHARE * len(frame)
        if may_be_groups and is_identifier(name, list(map(str, distinct))):
            return name, len(distinct)
    return None


def _check_no_hidden_groups(data: PyTree) -> None:
    """Rows that share a patient or a speaker are not independent, so the user must say what they are."""
    for part in python_data.parts_of(data):
        if hasattr(part, "iloc") and part.ndim == 2 and (found := _repeated_identifier(part)):
            name, distinct = found
            raise ValueError(
                f"In the data, {name!r} looks like an identifier, and it repeats, with {distinct:,} values "
                f"in {len(part):,} rows. If rows that share one are split between training and testing, the "
                "gap can look far smaller than it is on new ones. To hold out whole groups, give its values "
                "as `groups`, and drop it from the features. If rows are independent, give `groups=False`."
            )


def _group_numbers(
    groups: ArrayInput | Literal[False] | None, data: PyTree, size: int
) -> Int[np.ndarray, " samples"] | None:
    if groups is None:
        _check_no_hidden_groups(data)
    if groups is None or groups is False:
        return None
    return group_numbers(python_data.in_order_of(data, groups, "groups"), size)


def study_data(
    data: PyTree, labels: ArrayInput | None, groups: ArrayInput | Literal[False] | None
) -> StudyData:
    """The checked data, with the given labels or else its own."""
    data = python_data.as_parts(data)
    size = python_data.count_samples(_parts(data))
    if labels is None:
        array, order = python_data.labels_in(data), declared_order(python_data.label_part(data))
    else:
        array, order = _given_labels(labels, data, size), declared_order(labels)
    return StudyData(data, size, array, order, classes_of(data), _group_numbers(groups, data, size))


def _fingerprints(part: ArrayInput) -> Int[np.ndarray, " samples"]:
    """A number for each sample of one part of the data, which is the same for equal samples."""
    if hasattr(part, "iloc"):
        try:
            return sys.modules["pandas"].util.hash_pandas_object(part, index=False).to_numpy().view(np.int64)
        except TypeError:  # Its cells hold lists or arrays.
            return _fingerprints(part.to_numpy(object).tolist())
    if hasattr(part, "tocsr"):
        rows = part.tocsr().sorted_indices()
        columns, values = (np.split(array, rows.indptr[1:-1]) for array in (rows.indices, rows.data))
        return np.array(
            [hash((at.tobytes(), row.tobytes())) for at, row in zip(columns, values, strict=True)]
        )
    if isinstance(part, list) or getattr(part, "dtype", None) == np.dtype(object):
        return np.array([hash(digest(sample)) for sample in part])
    return np.array([hash(sample.tobytes()) for sample in as_array(part, "data")])


def _repeats_note(data: StudyData) -> list[tuple[str, str]]:
    """The kind and text of a note on samples that stand twice, if any do. Within a group they do no harm."""
    parts = _parts(data.samples) + (() if data.labels is None else (data.labels,))
    try:
        fingerprints = np.stack(list(map(_fingerprints, parts)), 1)
    except (TypeError, ValueError):  # A container that only its learner can read.
        return []
    units = np.arange(data.size) if data.groups is None else data.groups
    in_their_units = np.unique(np.column_stack([fingerprints, units]), axis=0)
    repeats = len(in_their_units) - len(np.unique(fingerprints, axis=0))
    where = "" if data.groups is None else " in another group"
    text = (
        f"{repeats:,} of {data.size:,} samples repeat an earlier one{where}, label and all. A copy can "
        "be held out while its twin trains, which makes the gap look smaller. If they are duplicates, and "
        "not alike by chance, remove them."
    )
    return [("duplicates", text)] if repeats else []
