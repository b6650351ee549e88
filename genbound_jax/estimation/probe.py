"""A few thousand tuples held whole on the host, to see how the means move when runs or masks change."""

from __future__ import annotations

from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from genbound_jax.bounds._tables import KINDS, count_tables
from genbound_jax.estimation.counting import Recipe

Counts = Float[np.ndarray, "2 levels levels k1 tuples"]
Replicates = dict[str, Float[np.ndarray, " replicates"]]
_TUPLE_GROUPS = 32


def probe_size(k1: int, k2: int, n: int) -> int:
    """Some 8,000 tables, or one for each row, within a fixed amount of memory."""
    return max(min(max(2**13 // k1, min(n, 2**15)), 2**21 // (k1 * k2)), 64)


def _stack(replicates: list[dict[str, Any]]) -> Replicates:
    return {name: np.array([each[name] for each in replicates]) for name in replicates[0]}


class Probe:
    """Methods named `without_...` return changes from this probe's own means, to add to the full ones."""

    def __init__(
        self,
        first: Int[np.ndarray, " tuples"],
        losses: Float[np.ndarray, "2 k1 k2 tuples"],
        masks: Bool[np.ndarray, "k1 k2 n"],
        recipe: Recipe,
    ) -> None:
        self._first, self._recipe, self.size = first, recipe, len(first)
        self._s = self._bits(masks)
        self._train, self._test = (np.ascontiguousarray(role.swapaxes(0, 1)) for role in losses)
        self._counts = self._count(self._s, self._train, self._test)
        self._own = self._means(self._counts)

    def _bits(self, masks: Bool[np.ndarray, "k1 k2 n"]) -> Bool[np.ndarray, "k2 k1 tuples"]:
        return np.ascontiguousarray(masks[:, :, self._first].swapaxes(0, 1))

    def _count(self, s: np.ndarray, train: np.ndarray, test: np.ndarray) -> Counts:
        return count_tables(s, train, test, grid=self._recipe.grid or 2).counts.astype(float)

    def _pooled(self, counts: Counts) -> Counts:
        counts = np.maximum(counts, 0)  # Leaving out fractional counts can round below zero.
        return counts.mean(4, keepdims=True) if self._recipe.pool == "all" else counts

    def _means(self, counts: Counts) -> dict[str, float]:
        means = {name: values.mean() for name, values in self._recipe.apply(self._pooled(counts)).items()}
        whole = self._recipe.tables(counts.sum((3, 4)))
        return means | {"train": whole.loss_sum(0) / whole.runs, "test": whole.loss_sum(1) / whole.runs}

    def _changes(self, counts: Any) -> Replicates:
        means = _stack([self._means(each) for each in counts])
        return {name: values - self._own[name] for name, values in means.items()}

    def without_runs(self, groups: list[Int[np.ndarray, "k1 size"]]) -> Replicates:
        """Leaves out each group of runs in turn, in every supersample at once."""
        picks = ((group.T, np.arange(len(group))) for group in groups)
        return self._changes(
            self._counts - self._count(self._s[runs], self._train[runs], self._test[runs]) for runs in picks
        )

    def without_supersamples(self, groups: list[Int[np.ndarray, " size"]]) -> Replicates:
        """Leaves out each group of supersamples in turn."""
        return self._changes(np.delete(self._counts, group, 3) for group in groups)

    def without_tuples(self, rng: np.random.Generator) -> Replicates:
        """The change of leaving out each of some equal, random groups of tuples."""
        groups = np.array_split(rng.permutation(self.size), min(_TUPLE_GROUPS, self.size))
        if self._recipe.pool == "all":
            return self._changes(np.delete(self._counts, group, 4) for group in groups)
        # For a mean over tuples that follows from the group alone, which is far cheaper.
        changes = self._changes(self._counts[..., group] for group in groups)
        return {name: -values / max(len(groups) - 1, 1) for name, values in changes.items()}

    def shuffled(self, masks: list[Bool[np.ndarray, "k1 k2 n"]]) -> Replicates:
        """The means with each run's (minus, plus) kept, and its mask bits replaced."""
        replicates = []
        for each in masks:
            s = self._bits(each)
            kept = s == self._s
            train, test = np.where(kept, self._train, self._test), np.where(kept, self._test, self._train)
            replicates.append(self._means(self._count(s, train, test)))
        return _stack(replicates)

    def miller_madow(self) -> dict[str, float]:
        """The change that Miller and Madow's correction makes to each information."""
        counts = self._pooled(self._counts)
        tables = self._recipe.tables(counts if self._recipe.pool == "none" else counts.sum(3))
        return {kind: getattr(tables, kind).miller_madow.mean() - self._own[kind] for kind in KINDS}
