"""The pass that stays on the devices: they make tiles, count them and add them up, many to a dispatch."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, Int, PyTree, UInt32

from genbound_jax import devices
from genbound_jax.core.numerics import Compensated
from genbound_jax.counting.source import LossRange, ResidentRoute
from genbound_jax.counting.tile import Item, PassSums, TileCounter, has_fraction, mask_sides
from genbound_jax.counting.tuples import Tile
from genbound_jax.counting.wide import AllLosses
from genbound_jax.support.arrays import round_up

# Whole numbers stay exact over this many additions.
_MOST_TILES = 2**13
# The (tuple, run) pairs of a dispatch, which nothing can interrupt.
_CPU_WORK, _ACCELERATOR_WORK = 2**28, 2**33


class _Summary(NamedTuple):
    """What is kept of some tiles: a pytree that adds up, and numbers of which the largest count."""

    sums: PyTree
    peaks: Float[Array, " peaks"]


class _Shared(NamedTuple):
    tile: Partial
    summarize: Partial


def _add_up(shared: _Shared, numbers: Int[Array, " 2"]) -> _Summary:
    """The summary of a range of tiles. Its sums are one `Compensated` vector, to be one download."""

    @jax.jit  # It is then traced once, for its shapes and for the loop.
    def summary(shared: _Shared, number: Int[Array, ""]) -> _Summary:
        return shared.summarize(shared.tile(number))

    def flat(sums: PyTree) -> Float[Array, " size"]:
        return jnp.concatenate([jnp.ravel(leaf).astype(jnp.float32) for leaf in jax.tree.leaves(sums)])

    def add(number: Int[Array, ""], before: tuple[Compensated, Array]) -> tuple[Compensated, Array]:
        sums, peaks = summary(shared, number)
        return before[0].plus(flat(sums)), jnp.maximum(before[1], peaks)

    like = jax.tree.map(jnp.zeros_like, jax.eval_shape(summary, shared, numbers[0]))
    start = Compensated.zero(flat(like.sums)), like.peaks - jnp.inf
    vector, peaks = jax.lax.fori_loop(numbers[0], numbers[1], add, start)
    return _Summary(_Flattened(vector, *_layout(like.sums)), peaks)


def _layout(tree: PyTree) -> tuple[jax.tree_util.PyTreeDef, tuple[tuple[int, ...], ...]]:
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple(leaf.shape for leaf in leaves)


@functools.partial(jax.tree_util.register_dataclass, data_fields=["vector"], meta_fields=["tree", "shapes"])
@dataclasses.dataclass(frozen=True)
class _Flattened:
    """Each device's sums, laid end to end."""

    vector: Compensated
    tree: jax.tree_util.PyTreeDef
    shapes: tuple[tuple[int, ...], ...]

    def total(self) -> PyTree:
        """The pytree of sums over all devices, in float64."""
        numbers = np.sum(self.vector, (0, 1), float)
        parts = np.split(numbers, np.cumsum([math.prod(shape) for shape in self.shapes[:-1]], dtype=int))
        return jax.tree.unflatten(self.tree, map(np.reshape, parts, self.shapes))


def _summaries(route: ResidentRoute, summarize: Partial, runs: int) -> Iterator[_Summary]:
    """The summary of each dispatch, on the host."""
    count = jax.device_count()
    work = _CPU_WORK if devices.on_cpu() else _ACCELERATOR_WORK
    step = count * int(np.clip(work // (route.tile_size * runs), 1, _MOST_TILES))
    summarize = devices.replicate(summarize)
    for tiling in route.tilings():
        shared = _Shared(devices.replicate(tiling.tile), summarize)
        for start in range(0, tiling.tiles, step):
            ends = np.linspace(start, min(start + step, tiling.tiles), count + 1).round().astype(np.int32)
            result = devices.spread(_add_up, shared, np.stack([ends[:-1], ends[1:]], 1))
            devices.wait_for(result)
            sums, peaks = devices.to_host(result)
            yield _Summary(sums.total(), peaks.max(0))


def _fractions(losses: Callable[[PyTree], Array], tile: Tile) -> _Summary:
    return _Summary(has_fraction(None, losses(tile.where)), jnp.zeros(1, jnp.float32))


def is_binary(route: ResidentRoute, runs: int) -> bool:
    """Whether every loss on the route is 0 or 1, once clipped. It stops soon after the first that is not."""
    return not any(found.sums for found in _summaries(route, Partial(_fractions, route.losses), runs))


@dataclasses.dataclass(frozen=True)
class _Counting:
    counter: TileCounter
    all_losses: AllLosses | None

    def __call__(
        self, losses: Partial, mixed: Partial | None, sides: UInt32[Array, "2 k1 words rows"], tile: Tile
    ) -> _Summary:
        def by_row(values: Float[Array, "*batch lines"]) -> Float[Array, "*batch rows"]:
            zeros = jnp.zeros((*values.shape[:-1], sides.shape[-1]), jnp.float32)
            return zeros.at[..., tile.first].add(values.astype(jnp.float32))

        sums = self.counter(None, Item(losses(tile.where), sides[..., tile.first], tile.valid))
        by_line = sums.lines.information, sums.lines.columns, tile.valid.sum(1)
        information, columns, row_tuples = jax.tree.map(by_row, by_line)
        wide = None
        if self.all_losses and mixed:
            wide = self.all_losses(sides, (mixed(tile.where), tile)).sum(-1)
        least, most = (0, 1) if sums.extremes is None else sums.extremes
        # Added up in float32, a thousand lines would lose the sixth digit. They stay apart until the end.
        totals = sums.totals()._replace(terms=sums.lines.terms, counts=sums.lines.counts)
        kept = PassSums(totals, information, columns, row_tuples, wide)
        return _Summary(kept, jnp.array([-least, most], jnp.float32))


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
    sides = np.pad(mask_sides(masks), [(0, 0)] * 3 + [(0, round_up(n, 128) - n)])  # Nearby n share a program.
    summarize = Partial(_Counting(counter, all_losses), route.losses, mixed, sides)
    whole: PassSums | None = None
    for sums, peaks in _summaries(route, summarize, k1 * k2):
        loss_range.check(-float(peaks[0]), float(peaks[1]))
        whole = sums if whole is None else jax.tree.map(np.add, whole, sums)

    assert whole is not None
    by_row = whole.information, whole.columns, whole.row_tuples
    information, columns, row_tuples = jax.tree.map(lambda sums: sums[..., :n], by_row)
    # A whole tile can hold more losses than float32 counts exactly. A line cannot.
    train, test = np.sum([column.losses for column in columns], (0, 3))
    terms, counts = jax.tree.map(lambda lines: lines.sum(-1), (whole.totals.terms, whole.totals.counts))
    totals = whole.totals._replace(train=train, test=test, terms=terms, counts=counts)
    return PassSums(totals, information, columns, row_tuples.astype(np.int64), whole.all_losses)
