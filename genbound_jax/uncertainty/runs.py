"""A design's runs as independent units, and the groups of them that a jackknife leaves out."""

from __future__ import annotations

import hashlib

import numpy as np
from jaxtyping import Int, Shaped

from genbound_jax.design import antithetic_pairs
from genbound_jax.uncertainty.measured import Groups
from genbound_jax.uncertainty.overlap import overlap
from genbound_jax.uncertainty.subset import Masks, TupleSubset
from genbound_jax.uncertainty.units import Units, as_units

_GROUPS = 20


def _digest(array: Shaped[np.ndarray, "..."]) -> str:
    return hashlib.sha256(str(array.shape).encode() + array.tobytes()).hexdigest()[:16]


class Runs:
    """A unit is an antithetic pair where every run has a partner, and else one run.

    Attributes:
        count: the number of units in a supersample.
        unit_size: the number of runs in a unit.
        order: the units in a random order that depends on their number alone.
        groups: that order, cut into groups.
        supersample_groups: the supersamples, cut into groups.
        overlap: the share of samples that two supersamples have in common, where that is known.
    """

    def __init__(self, masks: Masks, indices: Int[np.ndarray, "k1 n 2"] | None = None) -> None:
        self.masks, self._pairs = masks, antithetic_pairs(masks)
        self.k1, self.k2, self.n = masks.shape
        singles = np.broadcast_to(np.arange(self.k2)[:, None], (self.k1, self.k2, 1))
        self._units = singles if self._pairs is None else self._pairs
        self.count, self.unit_size = self._units.shape[1:]
        # Runs may come in a meaningful order. Two reports of one design need the same groups, at any seed.
        self.order = np.random.default_rng(0).permutation(self.count)
        self.groups: Groups = np.array_split(self.order, min(self.count, _GROUPS))
        self.supersample_groups: Groups = np.array_split(np.arange(self.k1), min(self.k1, _GROUPS))
        self.overlap = None if indices is None else overlap(indices)
        self.masks_digest = _digest(np.packbits(masks, axis=2))
        self.indices_digest = None if indices is None else _digest(indices.astype("<i8"))

    def of(self, groups: Groups) -> list[Int[np.ndarray, "k1 size"]]:
        """The runs of each group of units."""
        return [self._units[:, group].reshape(self.k1, -1) for group in groups]

    def units(self, subset: TupleSubset, tuples: Int[np.ndarray, " count"], levels: int) -> Units:
        """The losses of some of a subset's tuples."""
        units = as_units(subset.first[tuples], subset.losses[..., tuples], self.masks, self._pairs, levels)
        return units._replace(has_columns=not subset.unpaired)

    def shuffled(self, rng: np.random.Generator) -> Masks:
        """Masks that are independent of the losses, with the same pairing or the same balance."""
        if self._pairs is None:
            return rng.permuted(self.masks, axis=1)
        bits = rng.integers(2, size=(self.k1, self.count, self.n), dtype=bool)
        result = np.empty_like(self.masks)
        result[np.arange(self.k1)[:, None, None], self._pairs] = np.stack([bits, ~bits], 2)
        return result


RunLayout = Runs
