"""The pass that the host leads: it makes the tiles, has them counted, and adds up their sums by row.

The devices give the losses. They also count them, unless NumPy is done before that program would be compiled.
The benchmark `routes` compares the two.
"""

from __future__ import annotations

import collections
import operator
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
from jaxtyping import Float, Int, PyTree

from genbound_jax import devices
from genbound_jax.core.catalog import BUILT_IN
from genbound_jax.counting.fold import TileSummary
from genbound_jax.counting.means import Recipe, Tree
from genbound_jax.counting.source import Source, StreamedRoute
from genbound_jax.counting.tile import RunSums, Sides, TileCounter, TileInput, sum_by_run
from genbound_jax.counting.tuples import Tile
from genbound_jax.support.arrays import AnyArray
from genbound_jax.support.scratch import allocate, release

_IN_FLIGHT = 2
# In nanoseconds of one core, a pass in NumPy may take this long. Compiling one takes two to four times that.
ON_HOST_UP_TO = 1e9
# In the same unit, NumPy's cost for a 0/1 loss of one run, and that for one cell of a count table.
_PER_LOSS, _PER_CELL = 10.0, 30.0


def _by_tile(tiles: Sequence[Tile], by_device: PyTree) -> Iterator[tuple[Tile, PyTree]]:
    on_host = devices.to_host(by_device)
    for device, tile in enumerate(tiles):
        yield tile, jax.tree.map(operator.itemgetter(device), on_host)


def results(
    route: StreamedRoute,
    function: Callable[[PyTree, PyTree], Tree],
    shared: PyTree,
    inputs: Callable[[Tile], PyTree],
    *,
    on_host: bool = False,
) -> Iterator[tuple[Tile, Tree]]:
    """Each tile with `function(shared, its inputs)`, on the host. `inputs` takes one tile for each device."""
    if on_host:
        for tiles, batch in route.batches():
            for tile, item in _by_tile(tiles, inputs(batch)):
                yield tile, function(shared, item)
        return

    # The devices work on the next batches meanwhile.
    in_flight: collections.deque[Iterator[tuple[Tile, Tree]]] = collections.deque()
    for tiles, batch in route.batches():
        in_flight.append(_by_tile(tiles, devices.spread(function, shared, inputs(batch))))
        if len(in_flight) > _IN_FLIGHT:
            yield from in_flight.popleft()
    for of_batch in in_flight:
        yield from of_batch


def _is_short(route: StreamedRoute, source: Source, recipe: Recipe | None = None) -> bool:
    """Whether NumPy should take a pass, which with a `recipe` counts tables too."""
    cells = 2 * recipe.levels**2 if recipe else 0
    each_run = _PER_LOSS + (2 * cells if recipe and recipe.grid else 0)
    return route.size * source.k1 * (source.k2 * each_run + cells * _PER_CELL) <= ON_HOST_UP_TO


def add_to_rows(totals: Tree | None, n: int, rows: Int[AnyArray, " lines"], by_line: Tree) -> Tree:
    """Adds each line of each array to its row, in place. Without `totals`, they start at 0."""

    def add(total: Float[np.ndarray, "n *rest"], values: Float[np.ndarray, "lines *rest"]) -> None:
        # `np.add.at` is quick only on flat arrays of one type.
        row_size = total[0].size
        places = row_size * np.asarray(rows, np.int64)[:, None] + np.arange(row_size)
        np.add.at(total.reshape(-1), places.ravel(), values.ravel())
        release(total)

    if totals is None:
        totals = jax.tree.map(lambda values: allocate((n, *values.shape[1:]), values.dtype), by_line)
    jax.tree.map(add, totals, by_line)
    return totals


def run_sums(route: StreamedRoute, sources: Sequence[Source]) -> RunSums:
    """Only the sums in each run, added over some arrangements of one loss."""

    def inputs(batch: Tile) -> PyTree:
        return [each.losses_and_validity(batch.where) for each in sources], batch.valid

    totals = None
    for tile, sums in results(route, sum_by_run, None, inputs, on_host=_is_short(route, sources[0])):
        totals = add_to_rows(totals, sources[0].n, tile.first, sums)
    assert totals, "A route has at least one tile."
    return totals


def summaries(
    route: StreamedRoute, source: Source, sides: Sides, counter: TileCounter
) -> Iterator[TileSummary]:
    """The summary of each tile of a route, with its sums in float64."""

    def inputs(batch: Tile) -> TileInput:
        sides_by_device = sides[..., batch.first].transpose(3, 0, 1, 2, 4)
        losses, satisfied = source.losses_and_validity(batch.where)
        return TileInput(losses, sides_by_device, batch.valid, satisfied)

    # A user's bound is always traced, so that one which works on a small problem works on a large one.
    has_users_bounds = any(name not in BUILT_IN for name, _ in counter.recipe.further)
    on_host = not has_users_bounds and _is_short(route, source, counter.recipe)
    for tile, summary in results(route, TileCounter.count, counter, inputs, on_host=on_host):
        sums = jax.tree.map(lambda values: values.astype(float), summary.sums)
        if tile.repeats is not None:  # Such a line has no loss but 0, so only the stacks change.
            sums.rows.values[:] *= tile.repeats
            sums.terms.values[:] *= tile.repeats
        yield summary._replace(sums=sums, first=tile.first)
