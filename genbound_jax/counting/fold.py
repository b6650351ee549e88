"""The pass that stays on the devices: they make numbered tiles and add them up, many to a dispatch.

Its memory does not grow with the number of tiles.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial, PyTreeDef
from jaxtyping import Array, Float, Int, PyTree

from genbound_jax import devices
from genbound_jax.core.numerics import Compensated, Values
from genbound_jax.counting.source import ResidentRoute
from genbound_jax.support.arrays import AnyArray, namespace

# Whole numbers stay exact over this many additions.
_MOST_TILES = 2**13
# The (tuple, run) pairs of a dispatch, which nothing can interrupt.
_CPU_WORK, _ACCELERATOR_WORK = 2**28, 2**33
# A dispatch has at least so many tuples for each row whose sums it downloads.
_LEAST_A_ROW = 512


class TileSummary(NamedTuple):
    """What is kept of some tiles.

    Attributes:
        sums: any pytree that adds up.
        peaks: numbers of which the largest count.
        by_line: arrays with an entry for each line, which add up by row.
        first: the row of each line.
    """

    sums: PyTree
    peaks: Float[AnyArray, " peaks"]
    by_line: PyTree = None
    first: Values = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stacked:
    """The leaves of a pytree as one array, along its first axis.

    XLA compiles a kernel for each operation on each array, so one operation on this compiles far sooner
    than one on each leaf. It is also one download.
    """

    values: Values
    structure: PyTreeDef = dataclasses.field(metadata={"static": True})
    shapes: tuple[tuple[int, ...], ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, tree: PyTree, shared_axes: int = 0) -> Stacked:
        """Stacks leaves that agree in so many last axes, which are kept."""
        leaves, structure = jax.tree.flatten(tree)
        shapes = tuple(leaf.shape[: leaf.ndim - shared_axes] for leaf in leaves)
        parts = [leaf.reshape(-1, *leaf.shape[leaf.ndim - shared_axes :]) for leaf in leaves]
        return cls(namespace(*parts).concatenate(parts), structure, shapes)

    def holding(self, values: Values) -> Stacked:
        """The same stack with other values, which may differ in all axes but the first."""
        return dataclasses.replace(self, values=values)

    def tree(self) -> PyTree:
        """Undoes `of`."""
        leaves, start = [], 0
        for shape in self.shapes:
            stop = start + math.prod(shape)
            leaves.append(self.values[start:stop].reshape(shape + self.values.shape[1:]))
            start = stop
        return jax.tree.unflatten(self.structure, leaves)


def fold_tiles(
    summarize: Callable[[Int[Array, ""]], TileSummary],
    start: int | Int[Array, ""],
    stop: int | Int[Array, ""],
    like: TileSummary,
    rows: int = 0,
) -> TileSummary:
    """The summary of the tiles from `start` up to `stop`, with one line for each row.

    Its sums are a stack that holds a `Compensated` vector. A peak that is ever NaN stays NaN.

    Args:
        summarize: from a tile's number to its summary.
        start: the first number. With two Python integers, the loop can be differentiated.
        stop: one past the last number.
        like: a summary of the right shapes and types. Its values are not used.
        rows: how many rows there are, if the tiles have sums by line.
    """

    def add(number: Int[Array, ""], before: TileSummary) -> TileSummary:
        tile = summarize(jnp.asarray(number, jnp.int32))
        vector = before.sums.plus(Stacked.of(tile.sums).values.astype(float))
        by_row = jax.tree.map(lambda old, lines: old.at[tile.first].add(lines), before.by_line, tile.by_line)
        return TileSummary(vector, jnp.maximum(before.peaks, tile.peaks), by_row)

    zeros = jax.tree.map(jnp.zeros_like, like)
    stack = Stacked.of(zeros.sums)
    by_row = jax.tree.map(lambda lines: jnp.zeros((rows, *lines.shape[1:]), lines.dtype), like.by_line)
    nothing = TileSummary(Compensated.zero(stack.values.astype(float)), zeros.peaks - jnp.inf, by_row)
    whole = jax.lax.fori_loop(start, stop, add, nothing)
    return whole._replace(sums=stack.holding(whole.sums))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Work:
    """From a number to its `Tile`, from that to its `TileSummary`, and the number of rows."""

    tile: Partial
    summarize: Partial
    rows: int = dataclasses.field(metadata={"static": True})


@devices.with_wide_vectors
def _add_up(work: _Work, ends: Int[Array, " 2"]) -> TileSummary:
    """One device's part of a dispatch: the tiles with numbers between the two ends."""

    @jax.jit  # It is then traced once, for its shapes and for the loop.
    def summarize(work: _Work, number: Int[Array, ""]) -> TileSummary:
        return work.summarize(work.tile(number))

    start, stop = ends
    like = jax.eval_shape(summarize, work, start)
    return fold_tiles(Partial(summarize, work), start, stop, like, work.rows)


def summaries(route: ResidentRoute, summarize: Partial, runs: int, rows: int = 0) -> Iterator[TileSummary]:
    """The summary of each dispatch of a route's tiles, on the host and with its sums in float64.

    Args:
        route: the tiles.
        summarize: from a `Tile` to its `TileSummary`.
        runs: k1 x k2, which sizes the dispatches.
        rows: see `fold_tiles`.
    """
    device_count = jax.device_count()
    tuples = max((_CPU_WORK if devices.on_cpu() else _ACCELERATOR_WORK) // runs, _LEAST_A_ROW * rows)
    step = device_count * int(np.clip(tuples // route.tile_size, 1, _MOST_TILES))
    summarize = devices.replicate(summarize)
    for tiling in route.tilings():
        work = _Work(devices.replicate(tiling.tile), summarize, rows)
        for start in range(0, tiling.tiles, step):
            stop = min(start + step, tiling.tiles)
            ends = np.linspace(start, stop, device_count + 1).round().astype(np.int32)
            result = devices.spread(_add_up, work, np.stack([ends[:-1], ends[1:]], 1))
            devices.wait_for(result)
            sums, peaks, by_row, _ = devices.to_host(result)
            in_float64 = sums.holding(np.sum(sums.values, (0, 1), float))
            by_row = jax.tree.map(lambda by_device: by_device.sum(0), by_row)
            yield TileSummary(in_float64.tree(), peaks.max(0), by_row)
