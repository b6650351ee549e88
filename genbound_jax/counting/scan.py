"""The traced pass over the tuples: one `lax.scan` over tiles, so memory does not grow with their number."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from genbound_jax.arrays import AnyArray
from genbound_jax.counting.means import Means, Recipe, Totals
from genbound_jax.counting.source import Source, TileRows
from genbound_jax.counting.tile import Item, TileCounter, mask_sides
from genbound_jax.counting.tuples import rotations, tuples_at

_MOST_INDICES = 2**29  # Tiles, and the tuples that start with one row, are numbered in 32 bits.


class _Tiling(NamedTuple):
    """So many tuples in so many tiles, and the rows and valid entries of the tile with a given number."""

    tuples: int
    tiles: int
    tile: Callable[[Int[Array, ""]], tuple[TileRows, Bool[Array, "lines width"]]]


class Scanned(NamedTuple):
    """The means of one source. It is `sound` unless a loss was NaN, or outside its range and not clipped."""

    means: Means
    binary: bool
    sound: Bool[Array, ""]


def _even_parts(total: int, most: int) -> tuple[int, int]:
    """The fewest parts of at most `most` that cover `total`, and their size."""
    parts = math.ceil(total / most)
    return parts, math.ceil(total / parts)


def _every_tuple(n: int, m: int, size: int) -> _Tiling:
    """A tile is some first rows, each followed by the same few of the orders of the other rows."""
    tails = math.perm(n - 1, m - 1)
    if max(tails, n * tails // size) > _MOST_INDICES:
        raise ValueError(
            f"About 10^{math.log10(n * tails):.0f} tuples of m = {m} from n = {n} are too many to count. "
            "Give `tuples` a sample from gb.functional.sample_tuples."
        )
    across, width = _even_parts(tails, max(size // n, min(size, 32)))
    down, lines = _even_parts(n, size // width)

    def tile(number: Int[Array, ""]) -> tuple[TileRows, Bool[Array, "lines width"]]:
        first = number // across * lines + jnp.arange(lines)[:, None]
        tail = number % across * width + jnp.arange(width)
        valid = (first < n) & (tail < tails)
        # Padding repeats real tuples, so a loss is never evaluated on anything else.
        first, tail = jnp.broadcast_arrays(first.clip(max=n - 1), tail.clip(max=tails - 1))
        return jnp.asarray(tuples_at(first, tail, n, m)), valid

    return _Tiling(n * tails, down * across, tile)


def _listed(tuples: Int[AnyArray, "count m"], size: int) -> _Tiling:
    count = len(tuples)
    tiles, lines = _even_parts(count, size)

    def tile(number: Int[Array, ""]) -> tuple[TileRows, Bool[Array, "lines 1"]]:
        places = number * lines + jnp.arange(lines)[:, None]
        return jnp.asarray(tuples)[places.clip(max=count - 1)], places < count

    return _Tiling(count, tiles, tile)


class _Progress(NamedTuple):
    """`lost` is what rounding has dropped from `totals`. Kahan's summation gives it to the next addition."""

    tile: Int[Array, ""]
    totals: Totals
    lost: Totals
    missing: Bool[Array, ""]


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
    size = source.tile_size(recipe.levels)
    tiling = _every_tuple(source.n, source.m, size) if tuples is None else _listed(tuples, size)
    counter = TileCounter(recipe, source.k1, source.k2)
    sides = jnp.asarray(mask_sides(masks))

    @jax.checkpoint  # A gradient counts each tile again, and so keeps none of them.
    def count(number: Int[Array, ""]) -> tuple[Totals, Bool[Array, ""]]:
        rows, valid = tiling.tile(number)
        satisfied = satisfied_of(rows) if satisfied_of else None
        sums = counter(None, Item(losses_of(rows), sides[..., rows[:, 0, 0]], valid, satisfied))
        missing = jnp.array(False) if sums.extremes is None else jnp.isnan(sums.extremes).any()
        return jax.tree.map(lambda values: values.astype(float), sums.totals()), missing

    def step(before: _Progress, _: None) -> tuple[_Progress, None]:
        added, missing = count(before.tile)
        added = jax.tree.map(jnp.add, added, before.lost)
        totals = jax.tree.map(jnp.add, before.totals, added)
        lost = jax.tree.map(lambda part, new, old: part - (new - old), added, totals, before.totals)
        return _Progress(before.tile + 1, totals, lost, before.missing | missing), None

    # Zeros like a real tile's sums vary over the devices of a `shard_map` as the loop's own do.
    zeros, none_missing = jax.tree.map(jnp.zeros_like, count(jnp.int32(0)))
    start = _Progress(jnp.int32(0), zeros, zeros, none_missing)
    end, _ = jax.lax.scan(step, start, length=tiling.tiles)
    sound = ~end.missing & (source.loss_range.clip | (end.totals.outside == 0))
    return Scanned(Means.of(end.totals, tiling.tuples, recipe), binary, sound)
