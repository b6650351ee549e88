"""The traced pass over the tuples: one `lax.scan` over tiles, so memory does not grow with their number."""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from genbound_jax.core.numerics import Compensated
from genbound_jax.counting import tilings
from genbound_jax.counting.means import Means, Recipe, Totals
from genbound_jax.counting.source import Source
from genbound_jax.counting.tile import Item, TileCounter, mask_sides
from genbound_jax.counting.tuples import rotations
from genbound_jax.support.arrays import AnyArray


class Scanned(NamedTuple):
    """The means of one source. It is `sound` unless a loss was NaN, or outside its range and not clipped."""

    means: Means
    binary: bool
    sound: Bool[Array, ""]


class _Progress(NamedTuple):
    """Each leaf of `totals` is `Compensated`."""

    tile: Int[Array, ""]
    totals: Totals
    missing: Bool[Array, ""]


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
    recipe = dataclasses.replace(recipe, grid=None) if binary else recipe
    tiling = _tiling(source.n, source.m, tuples, source.tile_size(recipe.levels))
    counter = TileCounter(recipe, source.k1, source.k2)
    sides = jnp.asarray(mask_sides(masks))

    @jax.checkpoint  # A gradient counts each tile again, and so keeps none of them.
    def count(number: Int[Array, ""]) -> tuple[Totals, Bool[Array, ""]]:
        first, valid, rows, _ = tiling.tile(number)
        satisfied = satisfied_of(rows) if satisfied_of else None
        sums = counter(None, Item(losses_of(rows), sides[..., first], valid, satisfied))
        missing = jnp.array(False) if sums.extremes is None else jnp.isnan(sums.extremes).any()
        return jax.tree.map(lambda values: values.astype(float), sums.totals()), missing

    def step(before: _Progress, _: None) -> tuple[_Progress, None]:
        added, missing = count(before.tile)
        totals = jax.tree.map(lambda values, sums: sums.plus(values), added, before.totals)
        return _Progress(before.tile + 1, totals, before.missing | missing), None

    # Zeros like a real tile's sums vary over the devices of a `shard_map` as the loop's own do.
    like, missing = count(jnp.int32(0))
    start = _Progress(jnp.int32(0), jax.tree.map(Compensated.zero, like), jnp.zeros_like(missing))
    end, _ = jax.lax.scan(step, start, length=tiling.tiles)
    totals = jax.tree.map(lambda _, sums: sums.rounded + sums.lost, like, end.totals)
    sound = ~end.missing & (source.loss_range.clip | (totals.outside == 0))
    counted = source.distinct_tuples if tuples is None else len(tuples)
    return Scanned(Means.of(totals, counted, recipe), binary, sound)
