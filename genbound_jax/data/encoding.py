"""A table as arrays for a sweep, and the encoding that each run fits to its own training half."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from genbound_jax.support.arrays import ranks

# Every column of categories gets this many slots, so that no width depends on held-out rows.
SLOTS = 32
_FAR, _LARGEST = 1e3, 1e15


def _rescaled(column: Shaped[np.ndarray, " rows"]) -> Float[np.ndarray, " rows"]:
    """A column near 0 and of a size near 1, which float32 holds well whatever its offset and unit.

    Standardising undoes the shift up to rounding, and the power of two exactly.
    """
    column = column.astype(float)
    present = column[~np.isnan(column)]
    if not present.size or present.min() == present.max():
        return column * 0
    middle = np.quantile(present, 0.5, method="lower")
    spread = np.median(abs(present[present != middle] - middle))
    origin = present[0] if abs(present[0] - middle) <= _FAR * spread else middle
    _, exponent = np.frexp(spread)
    with np.errstate(over="ignore"):
        return np.ldexp(column - origin, -exponent).clip(-_LARGEST, _LARGEST)


def as_features(
    values: Shaped[np.ndarray, "rows columns"], are_categories: Sequence[bool]
) -> Float[np.ndarray, "rows columns"]:
    """What an `Encoder` takes: the numbers, rescaled, and then the codes of the categories."""
    features = np.empty(values.shape, np.float32)
    for place, index in enumerate(np.argsort(are_categories, kind="stable")):
        column = values[:, index]
        features[:, place] = column if are_categories[index] else _rescaled(column)
    return features


def _commonest(codes: Float[Array, " rows"], real: Bool[Array, " rows"]) -> Float[Array, " slots"]:
    """The codes that occur most, the first seen first among equals, and then -1, which none has."""
    codes = jnp.where(real, codes, jnp.inf)
    order = codes.argsort(stable=True)
    start, end = (codes[order].searchsorted(codes, side) for side in ("left", "right"))
    is_first = real & (order[start] == jnp.arange(len(codes)))
    counts = jnp.pad(jnp.where(is_first, end - start, 0), (0, SLOTS))
    chosen = (-counts).argsort(stable=True)[:SLOTS]
    return jnp.where(counts[chosen] > 0, codes.take(chosen, mode="clip"), -1)


class Encoder(NamedTuple):
    """A function from features to a network's inputs, and a pytree that can be part of a learner's state.

    Numbers are standardised, and a missing one becomes the mean. A category is one of `SLOTS` zeros and ones;
    one that training did not see, or saw too rarely for a slot, is all zeros.
    """

    mean: Float[Array, " numbers"]
    factor: Float[Array, " numbers"]
    slots: Float[Array, "categories slots"]

    @classmethod
    def fit(cls, train: Float[Array, "rows columns"], categories: int, real: Bool[Array, " rows"]) -> Encoder:
        """From the `real` rows of a training half, whose last columns are so many categories."""
        numbers, codes = jnp.split(train, [train.shape[1] - categories], 1)
        present = real[:, None] & ~jnp.isnan(numbers)
        # Measuring from the first value makes the spread of a constant feature exactly zero.
        origin = jnp.take_along_axis(numbers, present.argmax(0)[None], 0)[0]
        mean = origin + (numbers - origin).mean(0, where=present)
        spread = (numbers - origin).std(0, where=present)
        slots = jax.vmap(_commonest, (1, None))(codes, real)
        return cls(jnp.nan_to_num(mean), 1 / jnp.where(spread > 0, spread, jnp.inf), slots)

    def __call__(self, features: Float[Array, "*batch columns"]) -> Float[Array, "*batch inputs"]:
        numbers, codes = jnp.split(features, [len(self.mean)], -1)
        standard = jnp.where(jnp.isnan(numbers), 0, (numbers - self.mean) * self.factor)
        one_hot = codes[..., None] == self.slots
        return jnp.concatenate([standard, one_hot.reshape(*codes.shape[:-1], self.slots.size)], -1)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Table:
    """What `read_table` returns. Give `(features, labels)` to a sweep, and call `fit_encoder` in `fit`.

    Attributes:
        values: the columns as they were read.
        label_names: each row's class as it was written.
        columns: the names of the features.
        are_categories: which of them hold the codes of categories.
        rows: each sample's place among the table's rows, from 0.
    """

    values: Shaped[np.ndarray, "rows columns"]
    label_names: Shaped[np.ndarray, " rows"]
    columns: Sequence[str]
    are_categories: Sequence[bool]
    rows: Int[np.ndarray, " rows"]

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
        """The function from `features` to inputs, fitted to the features of a training half alone."""
        return Encoder.fit(jnp.asarray(train), sum(self.are_categories), jnp.ones(len(train), bool))

    def summary(self) -> str:
        """The features by kind."""
        parts = []
        for kind, wanted in (("Numbers", False), ("Categories", True)):
            names = [
                name for name, each in zip(self.columns, self.are_categories, strict=True) if each == wanted
            ]
            more = f", and {len(names) - 40:,} more" if len(names) > 40 else ""
            parts += [f"{kind}: {', '.join(names[:40])}{more}."] if names else []
        if missing := int(np.isnan(self.values).sum()):
            parts.append(f"{missing:,} missing numbers take their training half's mean.")
        return " ".join(parts)

    def __repr__(self) -> str:
        return f"A table of {len(self.values):,} rows in {len(self.classes)} classes. {self.summary()}"
