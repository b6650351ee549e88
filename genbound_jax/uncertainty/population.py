"""The population of the tuples' laws. Each table is small, but those that look alike can share their runs."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from genbound_jax.uncertainty.clustering import COMPONENTS, draw_components
from genbound_jax.uncertainty.units import Counts, Units, balanced, mirrored


def _draw_alike(
    rng: np.random.Generator, kinds: Int[np.ndarray, "*items"], wanted: Int[np.ndarray, "*batch"]
) -> Int[np.ndarray, "*batch"]:
    """For each wanted kind, the flat index of a random item of that kind."""
    sizes = np.bincount(kinds.ravel())
    by_kind = kinds.astype(np.uint8).argsort(axis=None, kind="stable")
    starts = sizes.cumsum() - sizes
    return by_kind[starts[wanted] + (rng.random(wanted.shape) * sizes[wanted]).astype(int)]


class Population(NamedTuple):
    """Each table's cluster, and whether the table is like the cluster's law or like its mirror image."""

    cluster: Int[np.ndarray, "k1 tuples"]
    flipped: Bool[np.ndarray, "k1 tuples"]

    @classmethod
    def fit(cls, rng: np.random.Generator, units: Units) -> Population:
        """Clusters the tables of these units."""
        image, component = draw_components(rng, units)
        return cls(component, image == 1)

    def laws(self, counts: Counts) -> Counts:
        """For each table, the law of all the runs of its cluster."""
        aligned = np.where(self.flipped, mirrored(counts), counts)
        cells = aligned.reshape(-1, self.cluster.size)
        totals = np.array([np.bincount(self.cluster.ravel(), cell) for cell in cells], np.float32)
        laws = balanced(totals.reshape(*counts.shape[:3], -1)).take(self.cluster, -1)
        return np.where(self.flipped, mirrored(laws), laws)

    def simulate(
        self, rng: np.random.Generator, units: Units, tuples: Int[np.ndarray, " count"], strength: float
    ) -> Units:
        """New runs for `tuples`: each unit is drawn from all those of the table's cluster.

        The two values of s are exchanged at random, so that the laws keep only `strength` of their
        dependence on s.
        """
        # Indexed by s and by (minus, plus), a mirror image is both axes reversed.
        aligned = np.where(self.flipped, units.losses[::-1, ::-1], units.losses)
        own, cluster = aligned[..., tuples], self.cluster[:, tuples]
        exchanged = rng.random(own.shape[2:]) < (1 - strength) / 2
        donors = aligned.reshape(2, 2, -1)
        if units.paired:
            kinds, wanted = np.broadcast_to(self.cluster, aligned.shape[2:]), cluster + 0 * exchanged
            drawn = donors.take(_draw_alike(rng, kinds, wanted), -1)
            losses = np.where(exchanged, drawn[::-1], drawn)
        else:  # A single run keeps its s, so that each table keeps its balance.
            kinds = 2 * self.cluster + np.isnan(aligned[0, 0])
            wanted = 2 * cluster + (np.isnan(own[0, 0]) ^ exchanged)
            wanted ^= np.bincount(kinds.ravel(), minlength=2 * COMPONENTS)[wanted] == 0
            drawn = np.fmax(*donors).take(_draw_alike(rng, kinds, wanted), -1)
            losses = np.where(np.isnan(own), own, drawn)
        return units._replace(losses=np.where(self.flipped[:, tuples], losses[::-1, ::-1], losses))
