"""The pass that stays on the devices: they make tiles, count them and add them up, many to a dispatch."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, Int, UInt32

from genbound_jax import devices
from genbound_jax.counting.fold import FlatSums, TileSummary, fold_tiles
from genbound_jax.counting.source import LossRange, ResidentRoute
from genbound_jax.counting.tile import PassSums, TileCounter, TileInput, has_fraction, mask_sides
from genbound_jax.counting.tuples import Tile
from genbound_jax.counting.wide import AllLosses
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


def _add_up(functions: _TileFunctions, ends: Int[Array, " 2"]) -> tuple[FlatSums, Float[Array, " peaks"]]:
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
            yield TileSummary(sums.total_over_devices(), peaks.max(0))


def _fractions(losses: Partial, tile: Tile) -> TileSummary:
    return TileSummary(has_fraction(None, losses(tile.where)), jnp.zeros(1, jnp.float32))


def is_binary(route: ResidentRoute, runs: int) -> bool:
    """Whether every loss on the route is 0 or 1, once clipped. It stops soon after the first that is not."""
    return not any(found.sums for found in summaries(route, Partial(_fractions, route.losses), runs))


@dataclasses.dataclass(frozen=True)
class _Counting:
    """From a tile to its part of the `PassSums`. The peaks are minus the least loss, and the largest."""

    counter: TileCounter
    all_losses: AllLosses | None

    def __call__(
        self, losses: Partial, mixed: Partial | None, sides: UInt32[Array, "2 k1 words rows"], tile: Tile
    ) -> TileSummary:
        def by_row(values: Float[Array, "*batch lines"]) -> Float[Array, "*batch rows"]:
            zeros = jnp.zeros((*values.shape[:-1], sides.shape[-1]), jnp.float32)
            return zeros.at[..., tile.first].add(values.astype(jnp.float32))

        sums = self.counter(TileInput(losses(tile.where), sides[..., tile.first], tile.valid))
        by_line = sums.lines.information, sums.lines.columns, tile.valid.sum(1)
        information, columns, row_tuples = jax.tree.map(by_row, by_line)
        wide = None
        if self.all_losses and mixed:
            wide = self.all_losses(sides, (mixed(tile.where), tile)).sum(-1)
        # Added up in float32, a thousand lines would lose the sixth digit. They stay apart until the end.
        totals = sums.totals()._replace(terms=sums.lines.terms, counts=sums.lines.counts)
        return TileSummary(PassSums(totals, information, columns, row_tuples, wide), sums.peaks())


def count(
    route: ResidentRoute,
    masks: Bool[np.ndarray, "k1 k2 n"],
    counter: TileCounter,
    loss_range: LossRange,
    all_losses: AllLosses | None,
    mixed: Partial | None,
) -> PassSums:
    """The sums over the tuples of a route. `all_losses` takes the losses that `mixed` gives."""
    k1, k2, n = masks.shape
    padding = [(0, 0)] * 3 + [(0, round_up(n, _ROWS_STEP) - n)]
    sides = np.pad(mask_sides(masks), padding)
    summarize = Partial(_Counting(counter, all_losses), route.losses, mixed, sides)
    whole: PassSums | None = None
    for sums, peaks in summaries(route, summarize, k1 * k2):
        loss_range.check(-float(peaks[0]), float(peaks[1]))
        whole = sums if whole is None else jax.tree.map(np.add, whole, sums)

    assert whole is not None, "A route has at least one tile."
    by_row = whole.information, whole.columns, whole.row_tuples
    information, columns, row_tuples = jax.tree.map(lambda sums: sums[..., :n], by_row)
    # A whole tile can hold more losses than float32 counts exactly. A line cannot.
    train, test = np.sum([column.losses for column in columns], (0, 3))
    terms, counts = jax.tree.map(lambda lines: lines.sum(-1), (whole.totals.terms, whole.totals.counts))
    totals = whole.totals._replace(train=train, test=test, terms=terms, counts=counts)
    return PassSums(totals, information, columns, row_tuples.astype(np.int64), whole.all_losses)
