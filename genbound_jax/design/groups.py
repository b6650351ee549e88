"""Grouped data, such as several samples from each patient. Only the groups are independent."""

from __future__ import annotations

import numpy as np
from jaxtyping import Int

from genbound_jax.reading.labels import group_numbers
from genbound_jax.support.arrays import MAX_MASK_BITS, ArrayInput, check_count


class GroupedPool:
    """The samples of a pool, by group.

    Attributes:
        group_of: each sample's group, as a number from 0.
        sizes: the number of samples in each group.
    """

    def __init__(self, groups: ArrayInput, pool_size: int) -> None:
        self.group_of = group_numbers(groups, pool_size)
        self.sizes = np.bincount(self.group_of)
        self._by_group = self.group_of.argsort(kind="stable")
        self._starts = self.sizes.cumsum() - self.sizes

    def checked_per_group(self, per_group: int | None, k1: int, rows: int) -> int:
        """How many samples each group gives. By default it is the median size of the groups."""
        per_group = int(np.median(self.sizes)) if per_group is None else per_group
        check_count("per_group", per_group, 1, MAX_MASK_BITS // (2 * k1 * rows))
        return int(per_group)

    def groups_of_included(self, included: Int[np.ndarray, " included"]) -> Int[np.ndarray, " included"]:
        """The groups that included samples stand for."""
        groups, counts = np.unique(self.group_of[included], return_counts=True)
        if (counts > 1).any():
            first, second, *_ = included[self.group_of[included] == groups[counts.argmax()]]
            raise ValueError(
                f"`include` has the samples {first} and {second} of one group, but only one sample stands "
                "for a group in a supersample. Include at most one of each group."
            )
        return groups

    def draw_samples(
        self,
        groups: Int[np.ndarray, "n 2"],
        per_group: int,
        included: Int[np.ndarray, " included"],
        rng: np.random.Generator,
    ) -> Int[np.ndarray, "n 2 per_group"]:
        """The first samples of each group in a random order, which starts again if the group is too small.

        The very first stands for the group. An included sample takes that place.
        """
        places = groups.ravel()
        sizes = self.sizes[places]
        starts = sizes.cumsum() - sizes

        # All samples of these groups, one group after another.
        place_of = np.repeat(np.arange(len(places)), sizes)
        number_in_group = np.arange(len(place_of)) - starts[place_of]
        samples = self._by_group[self._starts[places][place_of] + number_in_group]

        priorities = np.where(np.isin(samples, included), -1, rng.random(len(samples)))
        shuffled = samples[np.lexsort((priorities, place_of))]
        taken = starts[:, None] + np.arange(per_group) % sizes[:, None]
        return shuffled[taken].reshape(*groups.shape, per_group)
