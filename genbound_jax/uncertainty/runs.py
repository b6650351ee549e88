"""A design's runs as independent units, and the groups of them that a jackknife leaves out."""

from __future__ import annotations

import hashlib
from typing import TypeAlias

import numpy as np
from jaxtyping import Bool, Int, Shaped

from genbound_jax.design import antithetic_pairs
from genbound_jax.uncertainty.overlap import overlap

# The positions of the units, or of the supersamples, in each of some groups.
Partition: TypeAlias = list[Int[np.ndarray, " size"]]
# The positions of some runs in each supersample.
ChosenRuns: TypeAlias = Int[np.ndarray, "k1 size"]
# Stored reports hold one number for each group, so `compare` needs this to stay as it is.
_MOST_GROUPS = 20


def _digest(array: Shaped[np.ndarray, "..."]) -> str:
    return hashlib.sha256(str(array.shape).encode() + array.tobytes()).hexdigest()[:16]


class RunLayout:
    """How the runs depend on each other.

    Given its supersample, each *unit* is independent of the others. A unit is an antithetic pair where
    every run has a partner, and else one run.

    Attributes:
        masks: the masks, with shape (k1, k2, n).
        pairs: the two runs of each pair, with shape (k1, k2 / 2, 2). It is None for single runs.
        unit_count: the number of units in a supersample.
        unit_size: the number of runs in a unit.
        unit_order: the units in a random order that depends on their number alone.
        unit_groups: that order, cut into groups.
        supersample_groups: the supersamples, cut into groups.
        overlap: the share of samples that two supersamples have in common, where that is known.
    """

    def __init__(
        self, masks: Bool[np.ndarray, "k1 k2 n"], indices: Int[np.ndarray, "k1 n 2"] | None = None
    ) -> None:
        self.masks = masks
        self.k1, self.k2, self.n = masks.shape
        self.pairs = antithetic_pairs(masks)
        singles = np.broadcast_to(np.arange(self.k2)[:, None], (self.k1, self.k2, 1))
        self._units = singles if self.pairs is None else self.pairs
        self.unit_count, self.unit_size = self._units.shape[1:]

        # Runs may come in a meaningful order. Two reports of one design need the same groups, at any seed.
        self.unit_order = np.random.default_rng(0).permutation(self.unit_count)
        self.unit_groups: Partition = np.array_split(self.unit_order, min(self.unit_count, _MOST_GROUPS))
        self.supersample_groups: Partition = np.array_split(np.arange(self.k1), min(self.k1, _MOST_GROUPS))

        self.overlap = None if indices is None else overlap(indices)
        self.masks_digest = _digest(np.packbits(masks, axis=2))
        self.indices_digest = None if indices is None else _digest(indices.astype("<i8"))

    @property
    def design_groups(self) -> Partition:
        """What the main jackknife leaves out: groups of supersamples, or with k1 = 1 groups of units."""
        return self.unit_groups if self.k1 == 1 else self.supersample_groups

    def runs_of(self, groups: Partition) -> list[ChosenRuns]:
        """The runs of each group of units."""
        return [self._units[:, group].reshape(self.k1, -1) for group in groups]

    def shuffled(self, rng: np.random.Generator) -> Bool[np.ndarray, "k1 k2 n"]:
        """Masks that are independent of the losses, with the same pairing or the same balance."""
        if self.pairs is None:
            return rng.permuted(self.masks, axis=1)
        bits = rng.integers(2, size=(self.k1, self.unit_count, self.n), dtype=bool)
        supersamples = np.arange(self.k1)[:, None, None]
        masks = np.empty_like(self.masks)
        masks[supersamples, self.pairs] = np.stack([bits, ~bits], 2)
        return masks
