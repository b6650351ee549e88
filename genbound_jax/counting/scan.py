"""The traced pass over the tuples, which can go inside `jit`, `vmap` and `grad`."""

from __future__ import annotations

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from genbound_jax import devices, rewriting
from genbound_jax.counting import tilings
from genbound_jax.counting.fold import TileSummary, fold_tiles
from genbound_jax.counting.means import Means, Recipe, means_by_levels
from genbound_jax.counting.source import Source
from genbound_jax.counting.tile import TileCounter, TileInput, mask_sides
from genbound_jax.counting.tuples import rotations
from genbound_jax.support.arrays import AnyArray


class Scanned(NamedTuple):
    """What the traced pass gives for one source.

    Attributes:
        means: by the number of levels of each grid that was counted.
        binary: whether the losses are booleans.
        sound: false if a loss was NaN, or outside its range and not clipped.
    """

    means: dict[int, Means]
    binary: bool
    sound: Bool[Array, ""]

    def on_grid(self, levels: int) -> Means:
        """The means on one of the grids. 0/1 losses have the same on all."""
        return self.means[2 if self.binary else levels]


def _tiling(n: int, m: int, tuples: Int[AnyArray, "count m"] | None, size: int) -> tilings.Tiling:
    tiling = tilings.every_tuple(n, m, size) if tuples is None else tilings.listed(tuples, size)
    if tiling is None:
        raise ValueError(
            f"About 10^{math.log10(math.perm(n, m)):.0f} tuples of m = {m} from n = {n} are too many to "
            "count. Give `tuples` a sample from gb.functional.sample_tuples."
        )
    return tiling


def scan(
    source: Source, masks: Bool[AnyArray, "k1 k2 n"], recipe: Recipe, tuples: Int[AnyArray, "count m"] | None
) -> Scanned:
    """The means over `tuples`, or over all. Losses are taken to be 0/1 where they are booleans."""
    losses_of = source.traced()
    satisfied_of = source.validity.source.traced() if source.validity else None
    if tuples is None and source.by_first_row:
        tuples = np.concatenate(list(rotations(source.n)))
    one_tuple = jnp.arange(source.m).reshape(1, 1, -1)
    binary = jax.eval_shape(lambda rows: losses_of(rows), one_tuple).dtype == bool
    if binary:
        recipe = recipe.on_grid(None)
    tiling = _tiling(source.n, source.m, tuples, source.tile_size(recipe.levels))
    counter = TileCounter(recipe, source.k1, source.k2)
    sides = jnp.asarray(mask_sides(masks))

    @jax.checkpoint  # A gradient counts each tile again, and so keeps none of them.
    def summarize(number: Int[Array, ""]) -> TileSummary:
        tile = tiling.tile(number)
        satisfied = satisfied_of(tile.where) if satisfied_of else None
        sums = counter(TileInput(losses_of(tile.where), sides[..., tile.first], tile.valid, satisfied))
        return TileSummary(sums.totals(), jax.lax.stop_gradient(sums.peaks))

    if devices.on_cpu():  # A user's loss or bound can factorize matrices.
        summarize = rewriting.rewritten(summarize, rewriting.one_matrix_at_a_time)
    # Zeros like a real tile's sums vary over the devices of a `shard_map` as the loop's own do.
    sums, peaks = fold_tiles(summarize, 0, tiling.tiles, like=summarize(jnp.int32(0)))
    totals = sums.holding(sums.values.rounded + sums.values.lost).tree()
    in_range = source.loss_range.clip | (totals.outside == 0)
    sound = in_range & ~jnp.isnan(peaks).any()
    counted = source.distinct_tuples if tuples is None else len(tuples)
    return Scanned(means_by_levels(totals, counted, recipe), binary, sound)
