"""The pass that stays on the devices: they make tiles, count them and add them up, many to a dispatch."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, Int, UInt32

from genbound_jax import devices
from genbound_jax.counting.fold import Stacked, TileSummary, fold_tiles
from genbound_jax.counting.means import Totals
from genbound_jax.counting.source import LossRange, ResidentRoute
from genbound_jax.counting.tile import PassSums, TileCounter, TileInput, mask_sides
from genbound_jax.counting.tuples import Tile
from genbound_jax.support.arrays import round_up

# Whole numbers stay exact over this many additions.
_MOST_TILES = 2**13
# The (tuple, run) pairs of a dispatch, which nothing can interrupt.
_CPU_WORK, _ACCELERATOR_WORK = 2**28, 2**33
# The rows are padded to a multiple of this, so that nearby n share a program.
_ROWS_STEP = 128


class _TileFunctions(NamedTuple):
    """From a number to its `Tile`, and from that to its `TileSummary`."""

    tile: Partial
    summarize: Partial


@devices.with_wide_vectors
def _add_up(functions: _TileFunctions, ends: Int[Array, " 2"]) -> tuple[Stacked, Float[Array, " peaks"]]:
    """One device's part of a dispatch: the tiles with numbers between the two ends."""

    @jax.jit  # It is then traced once, for its shapes and for the loop.
    def summarize(functions: _TileFunctions, number: Int[Array, ""]) -> TileSummary:
        return functions.summarize(functions.tile(number))

    start, stop = ends
    like = jax.eval_shape(summarize, functions, start)
    return fold_tiles(Partial(summarize, functions), start, stop, like)


def summaries(route: ResidentRoute, summarize: Partial, runs: int) -> Iterator[TileSummary]:
    """The summary of each dispatch of a route's tiles, on the host and in float64.

    Args:
        route: the tiles.
        summarize: from a `Tile` to its `TileSummary`.
        runs: k1 x k2, which sizes the dispatches.
    """
    device_count = jax.device_count()
    work = _CPU_WORK if devices.on_cpu() else _ACCELERATOR_WORK
    tiles_a_device = int(np.clip(work // (route.tile_size * runs), 1, _MOST_TILES))
    step = device_count * tiles_a_device
    summarize = devices.replicate(summarize)
    for tiling in route.tilings():
        functions = _TileFunctions(devices.replicate(tiling.tile), summarize)
        for start in range(0, tiling.tiles, step):
            stop = min(start + step, tiling.tiles)
            ends = np.linspace(start, stop, device_count + 1).round().astype(np.int32)
            result = devices.spread(_add_up, functions, np.stack([ends[:-1], ends[1:]], 1))
            devices.wait_for(result)
            sums, peaks = devices.to_host(result)
            in_float64 = sums.holding(np.sum(sums.values, (0, 1), float))
            yield TileSummary(in_float64.tree(), peaks.max(0))


def _count_tile(
    counter: TileCounter, losses: Partial, sides: UInt32[Array, "2 k1 words rows"], tile: Tile
) -> TileSummary:
    """A tile's part of the `PassSums`."""
    sums = counter(TileInput(losses(tile.where), sides[..., tile.first], tile.valid))
    by_line = Stacked.of((sums.lines.information, sums.lines.columns, tile.valid.sum(1)), shared_axes=1)
    zeros = jnp.zeros_like(by_line.values, shape=(len(by_line.values), sides.shape[-1]))
    by_row = by_line.holding(zeros.at[:, tile.first].add(by_line.values))
    # Added up in float32, a thousand lines would lose the sixth digit. They stay apart until the end.
    totals = Totals(None, None, sums.runs, sums.outside, sums.lines.terms, sums.lines.counts)
    return TileSummary(PassSums(totals, *by_row.tree()), sums.peaks)


def count(
    route: ResidentRoute, masks: Bool[np.ndarray, "k1 k2 n"], counter: TileCounter, loss_range: LossRange
) -> PassSums:
    """The sums over the tuples of a route."""
    k1, k2, n = masks.shape
    padding = [(0, 0)] * 3 + [(0, round_up(n, _ROWS_STEP) - n)]
    sides = np.pad(mask_sides(masks), padding)
    summarize = Partial(_count_tile, counter, route.losses, sides)
    whole: PassSums | None = None
    for sums, peaks in summaries(route, summarize, k1 * k2):
        counter.check(peaks, loss_range)
        whole = sums if whole is None else jax.tree.map(np.add, whole, sums)

    assert whole is not None, "A route has at least one tile."
    by_row = whole.information, whole.columns, whole.row_tuples
    information, columns, row_tuples = jax.tree.map(lambda sums: sums[..., :n], by_row)
    # A whole tile can hold more losses than float32 counts exactly. A line cannot.
    train, test = np.sum([column.losses for column in columns], (0, 3))
    terms, counts = jax.tree.map(lambda lines: lines.sum(-1), (whole.totals.terms, whole.totals.counts))
    totals = whole.totals._replace(train=train, test=test, terms=terms, counts=counts)
    return PassSums(totals, information, columns, row_tuples.astype(np.int64))
