"""The eager pass over the tuples: tiles stream through the devices, and add up in float64 on the host."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from genbound_jax import devices
from genbound_jax.core.numerics import ratio
from genbound_jax.counting.means import Means, Recipe, Terms, Totals
from genbound_jax.counting.screening import NONE_VALID
from genbound_jax.counting.source import Route, Source
from genbound_jax.counting.tile import Item, SampleSums, TileCounter, TileSums, mask_sides
from genbound_jax.counting.tuples import Tile

# Terms that need more than a count table, computed on the host for a batch of tiles.
HostTerms = Callable[[Tile], dict[str, Float[np.ndarray, "devices k1 lines width"]]]
Result = TypeVar("Result")
_IN_FLIGHT = 2


class RowSums(NamedTuple):
    """Each first row's part of the means of I_difference and of both losses."""

    information: Float[np.ndarray, "k1 n"]
    train: Float[np.ndarray, "k1 n"]
    test: Float[np.ndarray, "k1 n"]


class Counted(NamedTuple):
    """The result of a pass.

    Attributes:
        means: the means over tuples.
        rows: each first row's part of them.
        samples: the sums of each sample, with shape (k1, n, 2).
        row_tuples: shape (n,); how many tuples start with each row.
        ever_valid: the share of the tuples that are valid in some run.
    """

    means: Means
    rows: RowSums
    samples: SampleSums
    row_tuples: Int[np.ndarray, " n"]
    ever_valid: float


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


def _repeated(sums: TileSums, repeats: Int[np.ndarray, "devices lines"]) -> TileSums:
    """The sums with each line counted so many times. A line that repeats has no loss but 0."""

    def repeated(values: Float[np.ndarray, "devices ... lines"]) -> Float[np.ndarray, "devices ... lines"]:
        return values * repeats.reshape(len(repeats), *[1] * (values.ndim - 2), -1)

    return sums._replace(lines=jax.tree.map(repeated, sums.lines))


class _ByRow:
    """Adds up a pytree of sums over lines, each with shape (devices, k1, lines), by their first rows."""

    def __init__(self, n: int) -> None:
        self._n = n
        self._sums: Float[np.ndarray, "leaves k1 n"] | None = None

    def add(self, first: Int[np.ndarray, "devices lines"], sums: PyTree) -> None:
        leaves, self._structure = jax.tree.flatten(sums)
        by_line = np.concatenate(np.stack(leaves, 1), -1)
        if self._sums is None:
            self._sums = np.zeros((*by_line.shape[:2], self._n))
        order = first.ravel().argsort(kind="stable")
        rows, starts = np.unique(first.ravel()[order], return_index=True)
        self._sums[..., rows] += np.add.reduceat(by_line[..., order], starts, -1, dtype=float)

    def result(self) -> PyTree:
        """The pytree, with leaves of shape (k1, n)."""
        assert self._sums is not None
        return jax.tree.unflatten(self._structure, list(self._sums))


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
        satisfied = source.validity.source.losses(batch.where) if source.validity else None
        return counter(None, Item(route.losses(batch.where), sides_by_device, batch.valid, satisfied))

    totals: Totals | None = None
    by_row, row_tuples = _ByRow(n), np.zeros(n, np.int64)
    wide: dict[str, Float[np.ndarray, " k1"]] = {}
    never_valid = 0
    for batch, sums in _pipelined(route.batches(), start):
        if sums.extremes is not None:
            source.loss_range.check(float(sums.extremes.min()), float(sums.extremes.max()))
        line_tuples = np.bitwise_count(np.packbits(batch.valid, -1)).sum(-1, dtype=np.int64)
        if batch.repeats is not None:
            sums, line_tuples = _repeated(sums, batch.repeats), line_tuples * batch.repeats
            satisfied = sum(jax.tree.leaves([column.satisfied for column in sums.lines.columns]))
            never_valid += int(line_tuples[~np.any(satisfied, 1)].sum())
        np.add.at(row_tuples, batch.first, line_tuples)
        by_row.add(batch.first, (sums.lines.information, sums.lines.columns))
        for name, values in (host_terms(batch) if host_terms else {}).items():
            by_line = (values * batch.valid[:, None]).sum(3)
            repeats = 1 if batch.repeats is None else batch.repeats[:, None]
            wide[name] = wide.get(name, 0) + (by_line * repeats).sum((0, 2))
        added = jax.tree.map(lambda values: values.sum(0, dtype=float), sums).totals()
        totals = added if totals is None else jax.tree.map(np.add, totals, added)

    assert totals is not None
    tuples = int(row_tuples.sum())
    if never_valid == tuples:
        raise ValueError(NONE_VALID)
    means = Means.of(totals, tuples, recipe)
    if recipe.unpaired:  # A run's training risk is over its members, and cannot pass the largest loss.
        means = means._replace(run_risks=ratio(means.run_risks, 1 - masks.mean(2)).clip(max=1))
    further = means.terms.further | {name: values / tuples for name, values in wide.items()}
    means = means._replace(terms=Terms(means.terms.core, further))

    information, columns = by_row.result()
    samples = jax.tree.map(lambda *sums: np.stack(sums, -1), *columns)
    train, test = (sums.sum(-1) / tuples / k2 for sums in samples.losses)
    rows = RowSums(information / tuples, train, test)
    return Counted(means, rows, samples, row_tuples, 1 - never_valid / tuples)
