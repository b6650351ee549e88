"""A few thousand tuples held whole on the host, to see how the means move when runs or masks change."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import TypeAlias

import jax
import numpy as np
from jaxtyping import Float, Int

from genbound_jax.core.catalog import RISKS, NamedMeans
from genbound_jax.core.numerics import Values, ratio
from genbound_jax.core.tables import KINDS, count_levels
from genbound_jax.counting import packing
from genbound_jax.counting.eager import Masks
from genbound_jax.counting.means import Recipe
from genbound_jax.uncertainty.runs import ChosenRuns
from genbound_jax.uncertainty.units import CountTables

# The training and the test loss of each tuple in each run.
SubsetLosses: TypeAlias = Float[np.ndarray, "2 k1 k2 tuples"]
# Both risks and the mean of each term, or changes of them, by name. All have the same axes.
Replicates: TypeAlias = dict[str, Float[np.ndarray, "*replicates"]]
_TUPLE_GROUPS = 32


def _stacked(replicates: Iterable[NamedMeans]) -> Replicates:
    return jax.tree.map(lambda *values: np.array(values), *replicates)


def subset_size(k1: int, k2: int, n: int) -> int:
    """Some 8,000 tables, or one for each row, within a fixed amount of memory."""
    wanted = max(2**13 // k1, min(n, 2**15))
    return max(min(wanted, 2**21 // (k1 * k2)), 64)


class _LevelCounter:
    """The tables of a group of runs, each with its own (minus, plus), under any masks."""

    def __init__(
        self, first_rows: Int[np.ndarray, " tuples"], losses: SubsetLosses, masks: Masks, grid: int
    ) -> None:
        self._first_rows, self._grid = first_rows, grid
        self._train, self._test = losses
        self._s = masks[:, :, first_rows]

    def __call__(self, masks: Masks, group: ChosenRuns) -> CountTables:
        runs = (np.arange(len(group)), group.T)
        s = masks[runs][:, :, self._first_rows]
        train, test = self._train[runs], self._test[runs]
        kept = s == self._s[runs]
        roles = np.where(kept, train, test), np.where(kept, test, train)
        return count_levels(s, *roles, self._grid).astype(float)


class _BitCounter:
    """The same for 0/1 losses, from words of runs."""

    def __init__(self, first_rows: Int[np.ndarray, " tuples"], losses: SubsetLosses, masks: Masks) -> None:
        self._rows, self._places = np.unique(first_rows, return_inverse=True)
        self._s = packing.pack(masks[:, :, first_rows])
        self._train, self._test = map(packing.pack, losses != 0)

    def __call__(self, masks: Masks, group: ChosenRuns) -> CountTables:
        chosen = np.zeros((*masks.shape[:2], 1), bool)
        chosen[np.arange(len(group)), group.T] = True
        s = packing.pack(masks[:, :, self._rows])[:, :, self._places]
        swap = (s ^ self._s) & (self._train ^ self._test)
        sides = np.stack([~s, s]) & packing.pack(chosen)
        return np.asarray(packing.count_cells(sides, self._train ^ swap, self._test ^ swap), float)


class TupleSubset:
    """Some tuples with all their losses, sorted by first row.

    The methods that leave something out return *changes* from this subset's own means. Added to the means
    of all tuples, they give replicates of those without a second pass.

    Attributes:
        means: both risks and the mean of each term, over the subset.
        signed: the terms that are negative for some tuple.
    """

    def __init__(
        self, first_rows: Int[np.ndarray, " tuples"], losses: SubsetLosses, masks: Masks, recipe: Recipe
    ) -> None:
        self.size = len(first_rows)
        self.first_rows, self.losses = first_rows, losses
        self._masks = masks
        self._recipe = recipe
        self._count = (
            _LevelCounter(first_rows, losses, masks, recipe.grid)
            if recipe.grid
            else _BitCounter(first_rows, losses, masks)
        )
        self._every_run = np.indices(masks.shape[:2])[1]
        self._counts = self._count(masks, self._every_run)
        self.means = self._means(self._counts)
        terms = recipe.apply(self.tables()) if recipe.further else {}
        self.signed = {name for name, values in terms.items() if (values < 0).any()}

    def _reweighted(self, counts: CountTables) -> CountTables:
        counts = np.maximum(counts, 0)  # Leaving out fractional counts can round below zero.
        # Without pairs each sample is reweighted by itself, before any are added.
        return self._recipe.tables(counts).counts if self._recipe.unpaired else counts

    def _pooled(self, counts: CountTables) -> CountTables:
        return counts.mean(4, keepdims=True) if self._recipe.pool == "all" else counts

    def tables(self) -> CountTables:
        """The tables of all the runs, pooled as the recipe says."""
        counts = self._pooled(self._reweighted(self._counts))
        return counts if self._recipe.pool == "none" else counts.sum(3, keepdims=True)

    def _means(self, counts: CountTables) -> NamedMeans:
        counts = self._reweighted(counts)
        # Unpooled tables are many and small. Like the full pass, take their logarithms in float32.
        tables = counts.astype(np.float32) if self._recipe.pool == "none" else self._pooled(counts)
        terms = {name: each.mean(dtype=float) for name, each in self._recipe.apply(tables).items()}
        whole = self._recipe.tables(counts.sum((3, 4)))
        runs = whole.runs / self._recipe.ever_valid
        return terms | {"train": ratio(whole.loss_sum(0), runs), "test": ratio(whole.loss_sum(1), runs)}

    def _changes(self, counts: Iterable[CountTables]) -> Replicates:
        return jax.tree.map(np.subtract, _stacked(map(self._means, counts)), self.means)

    def without_runs(self, groups: list[ChosenRuns]) -> Replicates:
        """Leaves out each group of runs in turn, in every supersample at once."""
        return self._changes(self._counts - self._count(self._masks, group) for group in groups)

    def only_runs(self, groups: list[ChosenRuns]) -> Replicates:
        """The change of keeping only each group of runs."""
        return self._changes(self._count(self._masks, group) for group in groups)

    def _without(self, group: ChosenRuns) -> CountTables:
        rest = self._counts - self._count(self._masks, group)
        if self._recipe.unpaired:
            # A sample keeps the runs in, or out, if they are the only ones that it has.
            rest = np.where(rest.sum((1, 2), keepdims=True) > 0.5, rest, self._counts)
        return self._reweighted(rest)

    def _of_each_table(self, own: CountTables, pooled: CountTables) -> Replicates:
        """For each supersample and tuple, the risks of its `own` table and the terms of its `pooled` one."""
        recipe = self._recipe
        tables = recipe.tables(own)
        train, test = (recipe.ever_valid * ratio(tables.loss_sum(role), tables.runs) for role in (0, 1))
        if recipe.pool == "all":
            pooled, recipe = recipe.with_never_valid(pooled), dataclasses.replace(recipe, ever_valid=1.0)
        elif recipe.pool == "none":
            pooled = pooled.astype(np.float32)
        terms = dataclasses.replace(recipe, pool="none").apply(pooled)
        return terms | {"train": train, "test": test}

    def pseudo_values(self, groups: list[ChosenRuns]) -> Replicates:
        """The jackknife's value of each supersample, group of runs and tuple, along those three axes.

        A risk's is the mean loss of those runs. A term's mean over all that goes into one table is that
        table's plug-in term, and they vary as the means of independent values would.
        """
        counts = self._reweighted(self._counts)
        pooled_axes = {"none": (), "supersamples": (3,), "all": (3, 4)}[self._recipe.pool]
        pooled = counts.sum(pooled_axes, keepdims=True)
        whole = self._of_each_table(counts, pooled)
        rests = (self._without(group) for group in groups)
        left = _stacked(self._of_each_table(rest, np.maximum(pooled - counts + rest, 0)) for rest in rests)

        def jackknife(whole: Values, left: Values, axes: tuple[int, ...]) -> Values:
            items = np.prod([left.shape[axis] for axis in axes])
            deviations = left - left.mean(axes, float, keepdims=True)
            return (whole - (items - 1) * deviations).swapaxes(0, 1)

        of_terms = (0, *(axis - 2 for axis in pooled_axes))
        axes = dict.fromkeys(whole, of_terms) | dict.fromkeys(RISKS, (0,))
        return {name: jackknife(whole[name], left[name], axes[name]) for name in whole}

    def without_tuples(self, rng: np.random.Generator) -> Replicates:
        """The change of leaving out each of some equal, random groups of tuples."""
        groups = np.array_split(rng.permutation(self.size), min(_TUPLE_GROUPS, self.size))
        if self._recipe.pool == "all":
            return self._changes(np.delete(self._counts, group, 4) for group in groups)
        # For a mean over tuples that follows from the group alone, which is far cheaper.
        changes = self._changes(self._counts[..., group] for group in groups)
        return jax.tree.map(lambda values: -values / max(len(groups) - 1, 1), changes)

    def shuffled(self, masks: list[Masks]) -> Replicates:
        """The means with each run's (minus, plus) kept, and its mask bits replaced."""
        return _stacked(self._means(self._count(each, self._every_run)) for each in masks)

    def miller_madow(self) -> dict[str, float]:
        """The change that Miller and Madow's correction makes to each information."""
        tables = self._recipe.tables(self.tables())
        joints = {kind: getattr(tables, kind) for kind in KINDS}
        share = self._recipe.ever_valid
        return {
            kind: share * (joint.miller_madow - joint.information).mean() for kind, joint in joints.items()
        }
