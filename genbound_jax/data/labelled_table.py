"""A table as arrays for a sweep."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float, Int, Shaped

from genbound_jax.report import Note
from genbound_jax.support.arrays import ranks
from genbound_jax.support.wording import first_few

if TYPE_CHECKING:
    from jaxtyping import Array

    from genbound_jax.data.encoding import Encoder

_FAR, _LARGEST = 1e3, 1e15
_NAMES_SHOWN = 40


def _rescaled(column: Shaped[np.ndarray, " rows"]) -> Float[np.ndarray, " rows"]:
    """A column near 0 and of a size near 1, which float32 holds well whatever its offset and unit.

    It is (column - origin) / 2^exponent. The origin is the first value, or the median if that one is far
    out, and 2^exponent is about the median distance from the median. Standardising undoes the shift up to
    rounding, and the power of two exactly.
    """
    column = column.astype(float)
    present = column[~np.isnan(column)]
    if not present.size or present.min() == present.max():
        return column * 0
    middle = np.quantile(present, 0.5, method="lower")
    distances = abs(present[present != middle] - middle)
    spread = np.median(distances)
    is_first_near = abs(present[0] - middle) <= _FAR * spread
    origin = present[0] if is_first_near else middle
    _, exponent = np.frexp(spread)
    with np.errstate(over="ignore"):
        scaled = np.ldexp(column - origin, -exponent)
    return scaled.clip(-_LARGEST, _LARGEST)


def as_features(
    values: Shaped[np.ndarray, "rows columns"], are_categories: Sequence[bool]
) -> Float[np.ndarray, "rows columns"]:
    """What an `Encoder` takes: the numbers, rescaled, and then the codes of the categories."""
    features = np.empty(values.shape, np.float32)
    numbers_first = np.argsort(are_categories, kind="stable")
    for place, index in enumerate(numbers_first):
        column = values[:, index]
        features[:, place] = column if are_categories[index] else _rescaled(column)
    return features


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class LabelledTable:
    """What `read_table` returns. Give `(features, labels)` to a sweep, and call `fit_encoder` in `fit`.

    Attributes:
        values: the columns as they were read, with shape (rows, columns).
        label_names: each row's class as it was written.
        columns: the names of the features.
        are_categories: which of them hold the codes of categories.
        rows: each sample's place among the table's rows, from 0.
        groups: each sample's group, numbered from 0 in the order of first appearance. It is None unless
            `read_table` was given `groups`.
        notes: what a report on this table should say, and cannot tell from its features and labels.
    """

    values: Shaped[np.ndarray, "rows columns"]
    label_names: Shaped[np.ndarray, " rows"]
    columns: Sequence[str]
    are_categories: Sequence[bool]
    rows: Int[np.ndarray, " rows"]
    groups: Int[np.ndarray, " rows"] | None = None
    notes: tuple[Note, ...] = ()

    @functools.cached_property
    def features(self) -> Float[np.ndarray, "rows columns"]:
        """The numbers in float32, each column in units of its own, and then the codes of the categories."""
        return as_features(self.values, self.are_categories)

    @functools.cached_property
    def labels(self) -> Int[np.ndarray, " rows"]:
        """Each row's place among `classes`."""
        return ranks(self.label_names)

    @property
    def classes(self) -> list[str]:
        """The names of the classes."""
        return np.unique(self.label_names).astype(str).tolist()

    def fit_encoder(self, train: Float[Array, "rows columns"]) -> Encoder:
        """The function from `features` to a network's inputs, fitted to a training half alone.

        Args:
            train: the rows of `features` that train, with shape (rows, columns).

        Returns:
            A function that standardises numbers and turns categories into zeros and ones. It is also a
            pytree, and so can be part of a learner's state.
        """
        from genbound_jax.data.encoding import Encoder  # Reading a table needs no JAX.

        return Encoder.fit(train, sum(self.are_categories), np.ones(len(train), bool))

    def summary(self) -> str:
        """The features by kind."""
        kinds = list(zip(self.columns, self.are_categories, strict=True))
        parts = []
        if numbers := [name for name, is_category in kinds if not is_category]:
            parts.append(f"Numbers: {first_few(numbers, _NAMES_SHOWN)}.")
        if categories := [name for name, is_category in kinds if is_category]:
            parts.append(f"Categories: {first_few(categories, _NAMES_SHOWN)}.")
        if missing := int(np.isnan(self.values).sum()):
            parts.append(f"{missing:,} missing numbers take their training half's mean.")
        return " ".join(parts)

    def __repr__(self) -> str:
        groups = "" if self.groups is None else f" and {self.groups.max() + 1:,} groups"
        return (
            f"A table of {len(self.values):,} rows in {len(self.classes)} classes{groups}. {self.summary()}"
        )
