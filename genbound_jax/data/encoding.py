"""The encoding of a table's features that each run fits to its own training half."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

# Every column of categories gets this many slots, so that no width depends on held-out rows.
SLOTS = 32


def _commonest(codes: Float[Array, " rows"], real: Bool[Array, " rows"]) -> Float[Array, " slots"]:
    """The codes that occur most, the first seen first among equals, and then -1, which none has."""
    codes = jnp.where(real, codes, -1)
    size = max(len(codes), SLOTS)  # There may be fewer rows than slots.
    distinct, first_rows, counts = jnp.unique(codes, return_index=True, return_counts=True, size=size)
    counts = jnp.where(distinct >= 0, counts, 0)
    chosen = jnp.lexsort((first_rows, -counts))[:SLOTS]
    return jnp.where(counts[chosen] > 0, distinct[chosen], -1)


class Encoder(NamedTuple):
    """A function from features to a network's inputs, and a pytree that can be part of a learner's state.

    A number x becomes (x - mean) x factor, and a missing one 0. A category becomes `SLOTS` zeros and ones;
    one that training did not see, or saw too rarely for a slot, is all zeros.

    Attributes:
        mean: of each column of numbers.
        factor: 1 over its standard deviation, or 0 for a constant column.
        slots: for each column of categories, the code that each slot stands for.
    """

    mean: Float[Array, " numbers"]
    factor: Float[Array, " numbers"]
    slots: Float[Array, "categories slots"]

    @classmethod
    def fit(
        cls, train: Float[Array, "rows columns"], categories: int, real: Bool[Array | np.ndarray, " rows"]
    ) -> Encoder:
        """From the `real` rows of a training half, whose last columns are so many categories."""
        train, real = jnp.asarray(train), jnp.asarray(real)
        numbers, codes = jnp.split(train, [train.shape[1] - categories], 1)
        present = real[:, None] & ~jnp.isnan(numbers)
        # Measuring from the first value makes the spread of a constant feature exactly zero.
        first_present = present.argmax(0)
        origin = jnp.take_along_axis(numbers, first_present[None], 0)[0]
        mean = origin + (numbers - origin).mean(0, where=present)
        spread = (numbers - origin).std(0, where=present)
        slots = jax.vmap(_commonest, (1, None))(codes, real)
        return cls(jnp.nan_to_num(mean), 1 / jnp.where(spread > 0, spread, jnp.inf), slots)

    def __call__(self, features: Float[Array, "*batch columns"]) -> Float[Array, "*batch inputs"]:
        numbers, codes = jnp.split(features, [len(self.mean)], -1)
        standard = jnp.where(jnp.isnan(numbers), 0, (numbers - self.mean) * self.factor)
        one_hot = codes[..., None] == self.slots
        side_by_side = one_hot.reshape(*codes.shape[:-1], self.slots.size)
        return jnp.concatenate([standard, side_by_side], -1)
