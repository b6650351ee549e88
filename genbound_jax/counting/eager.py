"""Counting one loss: finding out whether it is 0/1, the pass over its tuples, and what is kept of it."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Bool, Float, Shaped

from genbound_jax.core.numerics import ratio
from genbound_jax.counting import fold, stream, wide
from genbound_jax.counting.means import Means, Recipe, RowSums, Sums, means_by_levels
from genbound_jax.counting.planning import Plan, few_tuples, plan
from genbound_jax.counting.source import NONE_VALID, ResidentRoute, Route, Source, StreamedRoute
from genbound_jax.counting.tile import RunSums, Sides, TileCounter, TileInput, mask_sides
from genbound_jax.counting.tuples import Tile, Tuples
from genbound_jax.support.arrays import round_up

Masks = Bool[np.ndarray, "k1 k2 n"]
# On the devices the rows are padded to a multiple of this, so that nearby n share a program.
_ROWS_STEP = 128


class CountedLoss(NamedTuple):
    """All that is known of one loss after the pass over its tuples.

    Attributes:
        source: the loss.
        recipe: how it was counted.
        plan: on which tuples.
        means: the means over them, by the number of levels of each grid.
        rows: the sums of each row over all runs.
        by_run: those in each single run.
        few_tuples: a few tuples that are held whole, for the uncertainty.
        few_losses: their training and test losses.
    """

    source: Source
    recipe: Recipe
    plan: Plan
    means: dict[int, Means]
    rows: RowSums
    by_run: RunSums
    few_tuples: Tuples
    few_losses: Shaped[np.ndarray, "2 k1 k2 few"]

    @property
    def binary(self) -> bool:
        """Whether every loss is 0 or 1, once clipped."""
        return self.recipe.grid is None

    def row_shares(self, levels: int) -> Float[np.ndarray, "2 k1 n"]:
        """Each first row's part of the means of I_difference and of the gap. 0/1 losses have one grid."""
        information = self.rows.information[2 if self.binary else levels]
        train, test = self.rows.losses.sum(1) / self.source.k2
        return np.stack([information, test - train]) / (self.source.k1 * self.rows.tuples.sum())


class _NotBinary(Exception):
    """A pass took the losses to be 0/1, and met one in between."""


def _summary_by_row(counter: TileCounter, losses: Partial, sides: Sides, tile: Tile) -> fold.TileSummary:
    """On a device, a tile's summary with its `RowSums` in their rows."""
    summary = counter.count(TileInput(losses(tile.where), sides[..., tile.first], tile.valid))
    by_line = summary.sums.rows
    zeros = jnp.zeros_like(by_line.values, shape=(len(by_line.values), sides.shape[-1]))
    by_row = by_line.holding(zeros.at[:, tile.first].add(by_line.values))
    # Added up in float32, a thousand lines would lose the sixth digit. Their terms stay apart until the end.
    return summary._replace(sums=summary.sums._replace(rows=by_row), first=tile.first)


def _on_devices(route: ResidentRoute, sides: Sides, counter: TileCounter) -> Iterator[fold.TileSummary]:
    """The summary of each dispatch, with one line for each row."""
    n = sides.shape[-1]
    rows = round_up(n, _ROWS_STEP)
    padded = np.pad(sides, [(0, 0)] * 3 + [(0, rows - n)])
    summarize = Partial(_summary_by_row, counter, route.losses, padded)
    for summary in fold.summaries(route, summarize, counter.k1 * counter.k2, rows):
        yield summary._replace(first=np.arange(rows).clip(max=n - 1))  # The further rows hold zeros.


def count(source: Source, route: Route, sides: Sides, counter: TileCounter) -> tuple[Sums, RowSums, RunSums]:
    """One pass over the tuples of a route: the sums over all, those of each row, and those in each run."""
    if isinstance(route, StreamedRoute):
        summaries = stream.summaries(route, source, sides, counter)
    else:
        summaries = _on_devices(route, sides, counter)
    totals = by_row = None
    for sums, (minus_least, most, has_fraction), by_run, first in summaries:
        source.loss_range.check(-float(minus_least), float(most))
        if has_fraction and counter.recipe.grid is None:
            raise _NotBinary
        totals = sums.over_lines() if totals is None else jax.tree.map(np.add, totals, sums.over_lines())
        by_row = stream.add_to_rows(by_row, source.n, first, (sums.rows.values.T, by_run))
    assert totals and by_row, "A route has at least one tile."
    stacked, by_run = by_row
    return totals, totals.rows.holding(stacked.T).tree(), by_run


def count_loss(
    source: Source, masks: Masks, recipe: Recipe, tuples: str | int | Tuples, seed: int, few: int
) -> CountedLoss:
    """Counts a loss on the tuples that were asked for, and holds a `few`. A list is sorted by first row."""
    listed = plan(source, tuples, seed, wide=False, levels=2).listed  # Refuses impossible work first.
    held = few_tuples(source, listed, np.random.default_rng([seed, 1]), few)
    held_losses = source.dense(held)
    sides = mask_sides(masks)

    def counted(recipe: Recipe, mixed: Source | None) -> CountedLoss:
        chosen = plan(source, tuples, seed, wide=mixed is not None, levels=recipe.levels)
        counter = TileCounter(recipe, source.k1, source.k2, source.loss_range.clip)
        totals, rows, by_run = count(source, chosen.route, sides, counter)
        size = int(rows.tuples.sum())
        ever_valid = 1.0 if rows.ever_valid is None else float(rows.ever_valid.sum()) / size
        if not ever_valid:
            raise ValueError(NONE_VALID)
        if recipe.unpaired:  # A run's training risk is over its members, and cannot pass the largest loss.
            totals = totals._replace(runs=ratio(totals.runs, 1 - masks.mean(2)).clip(max=size))
        means = means_by_levels(totals, size, recipe)
        if mixed:
            means[2].terms.update(wide.terms(chosen.route, mixed, masks, counter, rows.tuples))
        recipe = dataclasses.replace(recipe, ever_valid=ever_valid)
        return CountedLoss(source, recipe, chosen, means, rows, by_run, held, held_losses)

    # Numbers are 0/1 only if every one is. The few are a guess, which the pass over all may refute.
    if ((held_losses == 0) | (held_losses == 1)).all():
        wants_wide = "all_losses" in dict(recipe.further) and not recipe.unpaired and source.m <= wide.MAX_M
        with contextlib.suppress(_NotBinary):
            return counted(recipe.on_grid(None), source.mixed() if wants_wide else None)
    return counted(recipe, None)
