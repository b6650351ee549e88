"""The pass that the host leads: it makes the tiles, has them counted, and adds up their sums in float64.

The devices give the losses. They also count them, unless NumPy is done before that program would be compiled.
The benchmark `routes` compares the two.
"""

from __future__ import annotations

import collections
import dataclasses
import operator
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
from jaxtyping import Bool, Float, Int, PyTree

from genbound_jax import devices
from genbound_jax.core.catalog import BUILT_IN
from genbound_jax.counting.by_run import RunLineSums, RunLosses, add_to_rows, sum_lines
from genbound_jax.counting.fold import Stacked
from genbound_jax.counting.means import Recipe, Totals, Tree
from genbound_jax.counting.source import Source, StreamedRoute
from genbound_jax.counting.tile import PassSums, TileCounter, TileInput, TileSums, mask_sides
from genbound_jax.counting.tuples import Tile
from genbound_jax.counting.wide import AllLosses
from genbound_jax.support.arrays import AnyArray

_IN_FLIGHT = 2
# In nanoseconds of one core, a pass in NumPy may take this long. Compiling one takes two to four times that.
ON_HOST_UP_TO = 1e9
# In the same unit, NumPy's cost for a 0/1 loss of one run, and that for one cell of a count table.
_PER_LOSS, _PER_CELL = 10.0, 30.0


def _results(
    route: StreamedRoute,
    function: Callable[[None, PyTree], Tree],
    inputs: Callable[[Tile], PyTree],
    *,
    on_host: bool = False,
) -> Iterator[tuple[Tile, Tree]]:
    """Each batch of tiles with the `function` of its `inputs`, on the host and with an axis of devices."""
    if on_host:
        for batch in route.batches():
            given = batch, devices.to_host(inputs(batch))
            for device in np.flatnonzero(batch.valid.any((1, 2))):
                tile, item = jax.tree.map(operator.itemgetter(device), given)
                yield jax.tree.map(operator.itemgetter(None), (tile, function(None, item)))
        return

    # The devices work on the next batches meanwhile.
    in_flight: collections.deque[tuple[Tile, Tree]] = collections.deque()
    for batch in route.batches():
        in_flight.append((batch, devices.spread(function, None, inputs(batch))))
        if len(in_flight) > _IN_FLIGHT:
            yield devices.to_host(in_flight.popleft())
    yield from map(devices.to_host, in_flight)


def _is_short(route: StreamedRoute, source: Source, recipe: Recipe | None = None) -> bool:
    """Whether NumPy should take a pass, which with a `recipe` counts tables too."""
    cells = 2 * recipe.levels**2 if recipe else 0
    each_run = _PER_LOSS + (2 * cells if recipe and recipe.grid else 0)
    return route.size * source.k1 * (source.k2 * each_run + cells * _PER_CELL) <= ON_HOST_UP_TO


@dataclasses.dataclass(frozen=True)
class _MeanOfSums:
    """The sums along the lines of a tile, averaged over some losses."""

    clips: bool

    def __call__(self, _: None, item: tuple[PyTree, Bool[AnyArray, "lines width"]]) -> RunLineSums:
        of_sources, valid = item
        sums = [sum_lines(losses, valid, satisfied, clips=self.clips) for losses, satisfied in of_sources]
        return jax.tree.map(lambda *each: sum(each) / len(each), *sums)


def run_losses(route: StreamedRoute, sources: Sequence[Source]) -> RunLosses:
    """Only the losses by run, averaged over some arrangements of one loss. `count` gives them too."""
    first = sources[0]

    def inputs(batch: Tile) -> PyTree:
        return [each.losses_and_validity(batch.where) for each in sources], batch.valid

    by_run = RunLosses(first)
    add_up = _MeanOfSums(first.loss_range.clip)
    for batch, sums in _results(route, add_up, inputs, on_host=_is_short(route, first)):
        by_run.add(batch, sums)
    return by_run


def all_losses(
    route: StreamedRoute, mixed: Source, masks: Bool[np.ndarray, "k1 k2 n"], reference: bool
) -> Float[np.ndarray, " k1"]:
    """The sum over tuples of the terms of Theorem 4.1, from the losses of all mixtures of the halves."""
    held_out = np.asarray(mask_sides(masks))[1]

    def inputs(batch: Tile) -> PyTree:
        return mixed.losses(batch.where), np.moveaxis(held_out[:, :, batch.where], 2, 0), batch.valid

    total = np.zeros(len(masks))
    for batch, lines in _results(route, AllLosses(mixed.k2, reference), inputs):
        repeats = 1 if batch.repeats is None else batch.repeats[:, None]
        total += (lines * repeats).sum((0, 2), float)
    return total


@dataclasses.dataclass(frozen=True)
class _CountAndSum:
    """Both things that a device does with a tile, as one program."""

    counter: TileCounter
    clips: bool

    def __call__(self, _: None, item: TileInput) -> tuple[TileSums, RunLineSums]:
        return self.counter(item), sum_lines(item.losses, item.valid, item.satisfied, clips=self.clips)


def _repeated(sums: TileSums, repeats: Int[np.ndarray, "devices lines"]) -> TileSums:
    """The sums with each line counted so many times. A line that repeats has no loss but 0."""

    def repeated(values: Float[np.ndarray, "devices ... lines"]) -> Float[np.ndarray, "devices ... lines"]:
        return values * repeats.reshape(len(repeats), *[1] * (values.ndim - 2), -1)

    return sums._replace(lines=jax.tree.map(repeated, sums.lines))


def _is_never_valid(sums: TileSums) -> Bool[np.ndarray, "devices lines"]:
    """Which lines hold no tuple that is valid in any run."""
    satisfied = jax.tree.leaves([column.satisfied for column in sums.lines.columns])
    return ~np.any(sum(satisfied), 1)


def count(
    route: StreamedRoute, masks: Bool[np.ndarray, "k1 k2 n"], counter: TileCounter, source: Source
) -> PassSums:
    """The sums over the tuples of a route."""
    n, sides = source.n, np.asarray(mask_sides(masks))

    def inputs(batch: Tile) -> TileInput:
        sides_by_device = np.moveaxis(sides[..., batch.first], 3, 0)
        losses, satisfied = source.losses_and_validity(batch.where)
        return TileInput(losses, sides_by_device, batch.valid, satisfied)

    # A user's bound is always traced, so that one which works on a small problem works on a large one.
    has_users_bounds = any(name not in BUILT_IN for name, _ in counter.recipe.further)
    on_host = not has_users_bounds and _is_short(route, source, counter.recipe)
    count_and_sum = _CountAndSum(counter, source.loss_range.clip)
    totals: Totals | None = None
    by_row: Stacked | None = None
    by_run = RunLosses(source)
    row_tuples = np.zeros(n, np.int64)
    never_valid = 0
    for batch, (sums, run_sums) in _results(route, count_and_sum, inputs, on_host=on_host):
        counter.check(sums.peaks.max(0), source.loss_range)
        line_tuples = batch.valid.sum(-1)
        if batch.repeats is not None:
            sums = _repeated(sums, batch.repeats)
            line_tuples = line_tuples * batch.repeats
            never_valid += int(line_tuples[_is_never_valid(sums)].sum())
        np.add.at(row_tuples, batch.first, line_tuples)
        by_line = Stacked.of(jax.tree.map(np.hstack, (sums.lines.information, sums.lines.columns)), 1)
        by_row = by_row or by_line.holding(np.zeros((n, len(by_line.values))).T)
        add_to_rows(by_row.values.T, batch.first.ravel(), by_line.values.T)
        by_run.add(batch, run_sums)
        added = jax.tree.map(lambda values: values.sum(0, dtype=float), sums).totals()
        totals = added if totals is None else jax.tree.map(np.add, totals, added)

    assert totals and by_row, "A route has at least one tile."
    information, columns = by_row.tree()
    return PassSums(totals, information, columns, row_tuples, never_valid, by_run)
