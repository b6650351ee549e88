"""Counting one loss of a mixture: finding out whether it is 0/1, choosing its tuples, and the pass."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Shaped

from genbound_jax.counting import eager, wide
from genbound_jax.counting.eager import Counted, Masks
from genbound_jax.counting.means import Recipe
from genbound_jax.counting.planning import few_tuples, plan
from genbound_jax.counting.source import Source
from genbound_jax.counting.tile import NotBinary
from genbound_jax.counting.tuples import Tuples
from genbound_jax.membership.run_losses import LazyRunLosses, MeasuredLoss
from genbound_jax.uncertainty.measured import Part
from genbound_jax.uncertainty.subset import TupleSubset, subset_size


class CountedLoss(NamedTuple):
    """All that is known of one loss after the pass over its tuples.

    Attributes:
        source: the loss.
        recipe: how it was counted.
        by_levels: the result on each grid, by its number of levels.
        by_run: each row's losses in each run.
        listed: the tuples that were counted, if the user listed them.
        few_tuples: a few tuples that are held whole, for the uncertainty.
        few_losses: their training and test losses.
        tuples: how many tuples were counted.
        sampled: whether those were drawn at random.
    """

    source: Source
    recipe: Recipe
    by_levels: dict[int, Counted]
    by_run: LazyRunLosses
    listed: Tuples | None
    few_tuples: Tuples
    few_losses: Shaped[np.ndarray, "2 k1 k2 few"]
    tuples: int
    sampled: bool

    @property
    def binary(self) -> bool:
        """Whether every loss is 0 or 1."""
        return self.recipe.grid is None

    def on_grid(self, levels: int) -> Counted:
        """The result on one of the grids. 0/1 losses have the same on all."""
        return self.by_levels[2 if self.binary else levels]

    def as_measured(self, weight: float) -> MeasuredLoss:
        """What the figures of single samples need of this loss."""
        counted = self.on_grid(self.recipe.levels)
        return MeasuredLoss(weight, self.source, counted, self.by_run, self.binary, self.listed)

    def as_part(self, weight: float, levels: int, masks: Masks) -> Part:
        """What the uncertainty needs of this loss, on one grid."""
        recipe = self.recipe.on_grid(None if self.binary else levels)
        subset = TupleSubset(self.few_tuples[:, 0], self.few_losses, masks, recipe)
        validity = self.source.validity
        return Part(
            weight=weight,
            recipe=recipe,
            counted=self.on_grid(levels),
            subset=subset,
            few_tuples=self.few_tuples,
            few_valid=validity and validity.source.dense(self.few_tuples),
            tuples=self.tuples,
            sampled=self.sampled,
            binary=self.binary,
        )


def count_loss(
    source: Source, masks: Masks, recipe: Recipe, tuples: str | int | Tuples, seed: int
) -> CountedLoss:
    """Counts a loss on the tuples that were asked for. A list of them must be sorted by first row."""
    listed = None
    if isinstance(tuples, np.ndarray):
        listed = tuples = tuples[:, : source.m]
    else:
        plan(source, tuples, seed, wide=False, levels=2)  # Refuses impossible work before any is done.
    rng = np.random.default_rng([seed, 1])
    few = few_tuples(source, listed, rng, subset_size(*masks.shape))
    few_losses = source.dense(few)

    def counted(recipe: Recipe, mixed: Source | None) -> CountedLoss:
        route, size, sampled = plan(source, tuples, seed, wide=mixed is not None, levels=recipe.levels)
        by_levels, by_run = eager.count(source, route, masks, recipe, mixed)
        tested = LazyRunLosses(source, listed, size, seed, by_run)
        recipe = dataclasses.replace(recipe, ever_valid=by_levels[recipe.levels].ever_valid)
        return CountedLoss(source, recipe, by_levels, tested, listed, few, few_losses, size, sampled)

    # Numbers are 0/1 only if every one is. The few are a guess, which the pass over all may refute.
    if ((few_losses == 0) | (few_losses == 1)).all():
        wants_wide = "all_losses" in dict(recipe.further) and not recipe.unpaired and source.m <= wide.MAX_M
        with contextlib.suppress(NotBinary):
            return counted(recipe.on_grid(None), source.mixed() if wants_wide else None)
    return counted(recipe, None)
