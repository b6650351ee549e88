"""The eager pass over the tuples: tiles stream through the devices, and add up in float64 on the host."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from genbound_jax import devices
from genbound_jax.counting.means import Means, Recipe, Terms, Totals
from genbound_jax.counting.source import Route, Source
from genbound_jax.counting.tile import Item, RowSums, TileCounter, TileSums, mask_sides
from genbound_jax.counting.tuples import Tile

# Terms that need more than a count table, computed on the host for a batch of tiles.
HostTerms = Callable[[Tile], dict[str, Float[np.ndarray, "devices k1 lines width"]]]
Result = TypeVar("Result")
_IN_FLIGHT = 2


class Counted(NamedTuple):
    """Means over tuples. `rows` holds each first row's part of them, with shape (k1, n)."""

    means: Means
    rows: RowSums


def _pipelined(batches: Iterable[Tile], start: Callable[[Tile], Result]) -> Iterator[tuple[Tile, Result]]:
    """Each batch with its result on the host, while the devices work on the next ones."""
    in_flight: collections.deque[tuple[Tile, Result]] = collections.deque()
    for batch in batches:
        in_flight.append((batch, start(batch)))
        if len(in_flight) > _IN_FLIGHT:
            oldest, result = in_flight.popleft()
            yield oldest, devices.to_host(result)
    for batch, result in in_flight:
        yield batch, devices.to_host(result)


def _has_fraction(_: None, losses: Float[Array, "..."]) -> Bool[Array, ""]:
    return ((losses > 0) & (losses < 1)).any()


def is_binary(route: Route) -> bool:
    """Whether every loss on the route is 0 or 1, once clipped. It stops at the first that is not."""

    def start(batch: Tile) -> Bool[Array, " devices"]:
        return devices.spread(_has_fraction, None, route.losses(batch.where))

    return not any(found.any() for _, found in _pipelined(route.batches(), start))


def count(
    source: Source,
    route: Route,
    masks: Bool[np.ndarray, "k1 k2 n"],
    recipe: Recipe,
    host_terms: HostTerms | None = None,
) -> Counted:
    """The means over the tuples of a route."""
    k1, k2, n = masks.shape
    counter = devices.Spreader(TileCounter(recipe, k1, k2), users_code=bool(recipe.custom))
    sides = np.asarray(mask_sides(masks))

    def start(batch: Tile) -> TileSums:
        sides_by_device = np.moveaxis(sides[..., batch.first], 3, 0)
        return counter(None, Item(route.losses(batch.where), sides_by_device, batch.valid))

    totals: Totals | None = None
    rows = RowSums(*np.zeros((3, n, k1)))
    wide: dict[str, Float[np.ndarray, " k1"]] = {}
    tuples = 0
    for batch, sums in _pipelined(route.batches(), start):
        if sums.extremes is not None:
            source.loss_range.check(float(sums.extremes.min()), float(sums.extremes.max()))
        for whole, part in zip(rows, sums.lines.rows, strict=True):
            np.add.at(whole, batch.first, part.swapaxes(1, 2).astype(float))
        for name, values in (host_terms(batch) if host_terms else {}).items():
            wide[name] = wide.get(name, 0) + (values * batch.valid[:, None]).sum((0, 2, 3))
        added = jax.tree.map(lambda values: values.sum(0, dtype=float), sums).totals()
        totals = added if totals is None else jax.tree.map(np.add, totals, added)
        tuples += int(np.count_nonzero(batch.valid))

    assert totals is not None
    means = Means.of(totals, tuples, recipe)
    further = means.terms.further | {name: values / tuples for name, values in wide.items()}
    shares = RowSums(rows.information.T / tuples, rows.train.T / tuples / k2, rows.test.T / tuples / k2)
    return Counted(means._replace(terms=Terms(means.terms.core, further)), shares)
