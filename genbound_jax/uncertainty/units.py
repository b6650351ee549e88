"""The losses of some tuples, arranged by independent unit: an antithetic pair, or a single run.

A *table* is the counts of (s, minus, plus) of one tuple in one supersample. Its *law* is what those counts
would be, as probabilities, with unlimited masks.
"""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Float, Int

from genbound_jax.uncertainty.runs import RunLayout

CountTables: TypeAlias = Float[np.ndarray, "2 levels levels *batch"]


class UnitLosses(NamedTuple):
    """The losses of some tuples, unit by unit.

    Attributes:
        losses: indexed by s, and then by (minus, plus). A pair has one run at each s. A single run has NaN
            at the other s.
        paired: whether a unit is an antithetic pair.
        has_columns: whether rows have two columns. Their order is arbitrary, so a table is then as likely
            as its mirror image, in which (s, minus, plus) becomes (1 - s, plus, minus).
    """

    losses: Float[np.ndarray, "2 2 units k1 tuples"]
    paired: bool
    has_columns: bool = True

    def shares(self, levels: int) -> Float[np.ndarray, "2 levels*levels units k1 tuples"]:
        """Each run's share of each (minus, plus) cell. A loss is split between the two levels next to it."""
        steps = np.arange(levels, dtype=np.float32).reshape(-1, 1, 1, 1)
        distances = abs(self.losses[:, :, None] * np.float32(levels - 1) - steps)
        # Unlike `maximum`, `fmax` turns NaN into 0.
        minus, plus = np.fmax(1 - distances, 0).swapaxes(0, 1)
        cells = minus[:, :, None] * plus[:, None]
        return cells.reshape(2, levels**2, *self.losses.shape[2:])


def by_unit(
    first_rows: Int[np.ndarray, " tuples"], losses: Float[np.ndarray, "2 k1 k2 tuples"], layout: RunLayout
) -> UnitLosses:
    """Arranges the training and test losses of tuples that start with these rows."""
    bits = layout.masks.take(first_rows, 2)
    if layout.pairs is None:
        s = bits.swapaxes(0, 1)
        leading = losses.swapaxes(1, 2).astype(np.float32)
        partner = np.full_like(leading, np.nan)
    else:
        supersamples = np.arange(layout.k1)
        leading_runs, partner_runs = layout.pairs.T
        s = bits[supersamples, leading_runs]
        leading = losses[:, supersamples, leading_runs]
        partner = losses[:, supersamples, partner_runs]
    at_zero = np.where(s, partner, leading)
    at_one = np.where(s, leading, partner)
    # (minus, plus) is (train, test) where s = 0, and (test, train) where s = 1.
    arranged = np.array([at_zero, at_one[::-1]], np.float32, order="C")
    return UnitLosses(arranged, paired=layout.pairs is not None)


def balanced(counts: CountTables) -> CountTables:
    """Tables as probabilities, with s a fair coin. A value of s that no run had takes the other's law."""
    seen = np.where(counts.any((1, 2), keepdims=True), counts, counts[::-1])
    runs = seen.sum((1, 2), keepdims=True)
    return seen / np.maximum(2 * runs, 1e-30)
