"""The data of a study: its size, its labels, and what a report should say of it."""

from __future__ import annotations

import json
import sys
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Int, PyTree, Shaped

from genbound_jax.losses.labels import declared_order
from genbound_jax.storage.files import Arrays
from genbound_jax.support.arrays import ArrayInput, as_array
from genbound_jax.training import python_data
from genbound_jax.training.digests import digest
from genbound_jax.training.estimators import classes_of


class StudyData(NamedTuple):
    """A checked pool of samples.

    Attributes:
        samples: as the learners get them.
        size: the number of samples.
        labels: those that are measured, in the order of the samples.
        label_order: the categories of ordered labels, lowest first.
        classes: the distinct values of the y that an estimator trains on, which are its columns.
    """

    samples: PyTree
    size: int
    labels: Shaped[np.ndarray, "samples *tags"] | None
    label_order: Shaped[np.ndarray, " categories"] | None
    classes: Shaped[np.ndarray, " classes"] | None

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


def study_data(data: PyTree, labels: ArrayInput | None) -> StudyData:
    """The checked data, with the given labels or else its own."""
    data = python_data.as_parts(data)
    size = python_data.count_samples(_parts(data))
    if labels is None:
        array, order = python_data.labels_in(data), declared_order(python_data.label_part(data))
    else:
        array, order = _given_labels(labels, data, size), declared_order(labels)
    return StudyData(data, size, array, order, classes_of(data))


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
    """The kind and text of a note on samples that stand twice, if any do."""
    parts = _parts(data.samples) + (() if data.labels is None else (data.labels,))
    try:
        fingerprints = np.stack(list(map(_fingerprints, parts)), 1)
    except (TypeError, ValueError):  # A container that only its learner can read.
        return []
    repeats = data.size - len(np.unique(fingerprints, axis=0))
    text = (
        f"{repeats:,} of {data.size:,} samples repeat an earlier one, label and all. A copy can be held "
        "out while its twin trains, which makes the gap look smaller. If they are duplicates, and not alike "
        "by chance, remove them."
    )
    return [("duplicates", text)] if repeats else []
