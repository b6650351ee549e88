"""A design's runs as independent units, and the groups of runs and blocks of rows that intervals rest on."""

from __future__ import annotations

from typing import TypeAlias

import numpy as np
import scipy.sparse
from jaxtyping import Bool, Int

from genbound_jax.design import antithetic_pairs

# The positions of the units in each of some groups.
Partition: TypeAlias = list[Int[np.ndarray, " size"]]
# The positions of some runs in each supersample.
ChosenRuns: TypeAlias = Int[np.ndarray, "k1 size"]
# A report stores a number for each group and block, so `compare` needs these to stay as they are.
_MOST_GROUPS = 20
_BLOCKS_IN_ALL, _LEAST_BLOCKS, _MOST_BLOCKS = 160, 8, 64


def overlap(identifiers: Int[np.ndarray, "k1 *places"]) -> float | None:
    """The mean share of their members that two supersamples have in common. It is None with k1 = 1.

    Args:
        identifiers: for each supersample, those of the independent things in its rows, such as the positions
            of its samples in the data.

    >>> overlap(np.array([[[0, 1], [2, 3]], [[3, 4], [5, 6]]]))
    0.25
    """
    k1 = len(identifiers)
    if k1 == 1:
        return None
    members = np.concatenate([np.unique(supersample) for supersample in identifiers])
    _, uses = np.unique(members, return_counts=True)
    shared = (uses * (uses - 1)).sum()
    return float(shared / ((k1 - 1) * len(members)))


class RunLayout:
    """How the runs depend on each other.

    Given its supersample, each *unit* is independent of the others. A unit is an antithetic pair where
    every run has a partner, and else one run.

    Attributes:
        masks: the masks, with shape (k1, k2, rows).
        pairs: the two runs of each pair, with shape (k1, k2 / 2, 2). It is None for single runs.
        is_balanced: whether each row trains on both of its columns equally often.
        unit_count: the number of units in a supersample.
        unit_size: the number of runs in a unit.
        unit_order: the units in a random order that depends on their number alone.
        unit_groups: that order, cut into groups.
        table_groups: the same, cut into the groups of a `RowTable`. They are fewer where k1 is larger.
        row_blocks: shape (rows, blocks); 1 where a row is in a block of that table.
    """

    def __init__(self, masks: Bool[np.ndarray, "k1 k2 rows"]) -> None:
        self.masks = masks
        self.k1, self.k2, self.rows = masks.shape
        self.pairs = antithetic_pairs(masks)
        self.is_balanced = bool((masks.mean(1) == 0.5).all())
        singles = np.broadcast_to(np.arange(self.k2)[:, None], (self.k1, self.k2, 1))
        self._units = singles if self.pairs is None else self.pairs
        self.unit_count, self.unit_size = self._units.shape[1:]

        # Runs and rows may come in a meaningful order. Two reports of one design need the same groups.
        rng = np.random.default_rng(0)
        self.unit_order = rng.permutation(self.unit_count)
        self.unit_groups: Partition = np.array_split(self.unit_order, min(self.unit_count, _MOST_GROUPS))
        groups = min(self.unit_count, max(_MOST_GROUPS // self.k1, 2))
        self.table_groups: Partition = np.array_split(self.unit_order, groups)
        blocks = min(self.rows, np.clip(_BLOCKS_IN_ALL // self.k1, _LEAST_BLOCKS, _MOST_BLOCKS))
        places = np.arange(self.rows), rng.permutation(self.rows) % blocks
        self.row_blocks = scipy.sparse.csr_array((np.ones(self.rows), places))

    def runs_of(self, groups: Partition) -> list[ChosenRuns]:
        """The runs of each group of units."""
        return [self._units[:, group].reshape(self.k1, -1) for group in groups]

    def shuffled(self, rng: np.random.Generator) -> Bool[np.ndarray, "k1 k2 n"]:
        """Masks that are independent of the losses, with the same pairing or the same balance."""
        if self.pairs is None:
            return rng.permuted(self.masks, axis=1)
        bits = rng.integers(2, size=(self.k1, self.unit_count, self.rows), dtype=bool)
        supersamples = np.arange(self.k1)[:, None, None]
        masks = np.empty_like(self.masks)
        masks[supersamples, self.pairs] = np.stack([bits, ~bits], 2)
        return masks
