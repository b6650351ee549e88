"""The pass that the host leads: it sends tiles through the devices, and adds up their sums in float64."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Generic

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from genbound_jax import devices
from genbound_jax.counting.by_run import RunLineSums, RunLosses, sum_lines
from genbound_jax.counting.means import Totals, Tree
from genbound_jax.counting.source import Source, StreamedRoute, TileLosses
from genbound_jax.counting.tile import PassSums, TileCounter, TileInput, TileSums, has_fraction, mask_sides
from genbound_jax.counting.tuples import Tile
from genbound_jax.counting.wide import AllLosses

_IN_FLIGHT = 2


def _pipelined(batches: Iterable[Tile], start: Callable[[Tile], Tree]) -> Iterator[tuple[Tile, Tree]]:
    """Each batch with its result on the host, while the devices work on the next ones."""
    in_flight: collections.deque[tuple[Tile, Tree]] = collections.deque()
    for batch in batches:
        in_flight.append((batch, start(batch)))
        if len(in_flight) > _IN_FLIGHT:
            oldest, result = in_flight.popleft()
            yield oldest, devices.to_host(result)
    for batch, result in in_flight:
        yield batch, devices.to_host(result)


def is_binary(route: StreamedRoute) -> bool:
    """Whether every loss on the route is 0 or 1, once clipped. It stops at the first that is not."""

    def start(batch: Tile) -> Bool[Array, " devices"]:
        return devices.spread(has_fraction, None, route.losses(batch.where))

    return not any(found.any() for _, found in _pipelined(route.batches(), start))


@dataclasses.dataclass(frozen=True)
class _SumLines:
    clips: bool

    def __call__(self, _: None, item: tuple[TileLosses, Bool[Array, "lines width"]]) -> RunLineSums:
        losses, valid = item
        return sum_lines(losses, valid, None, clips=self.clips)


def run_losses(route: StreamedRoute, source: Source) -> RunLosses:
    """Only the losses by run, of a source whose tuples are all valid. `count` gives them too."""

    def start(batch: Tile) -> RunLineSums:
        return devices.spread(
            _SumLines(source.loss_range.clip), None, (route.losses(batch.where), batch.valid)
        )

    by_run = RunLosses(source)
    for batch, sums in _pipelined(route.batches(), start):
        by_run.add(batch, sums)
    return by_run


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


class _ByRow(Generic[Tree]):
    """Adds up a pytree of sums over lines, each with shape (devices, k1, lines), by their first rows."""

    def __init__(self, n: int) -> None:
        self._n = n
        self._sums: Float[np.ndarray, "leaves k1 n"] | None = None

    def add(self, first: Int[np.ndarray, "devices lines"], sums: Tree) -> None:
        leaves, self._structure = jax.tree.flatten(sums)
        by_line = np.concatenate(np.stack(leaves, 1), -1)
        if self._sums is None:
            self._sums = np.zeros((*by_line.shape[:2], self._n))
        order = first.ravel().argsort(kind="stable")
        rows, starts = np.unique(first.ravel()[order], return_index=True)
        self._sums[..., rows] += np.add.reduceat(by_line[..., order], starts, -1, dtype=float)

    def result(self) -> Tree:
        """The pytree, with leaves of shape (k1, n)."""
        assert self._sums is not None, "A route has at least one tile."
        return jax.tree.unflatten(self._structure, list(self._sums))


def count(
    route: StreamedRoute,
    masks: Bool[np.ndarray, "k1 k2 n"],
    counter: TileCounter,
    source: Source,
    all_losses: AllLosses | None,
    mixed: Source | None,
) -> PassSums:
    """The sums over the tuples of a route. `all_losses` takes the losses that `mixed` gives."""
    k1, _, n = masks.shape
    sides = np.asarray(mask_sides(masks))

    def start(batch: Tile) -> tuple[TileSums, RunLineSums, Float[Array, "devices k1 lines"] | None]:
        sides_by_device = np.moveaxis(sides[..., batch.first], 3, 0)
        satisfied = source.validity.source.losses(batch.where) if source.validity else None
        items = TileInput(route.losses(batch.where), sides_by_device, batch.valid, satisfied)
        sums, run_sums = devices.spread(_CountAndSum(counter, source.loss_range.clip), None, items)
        wide_lines = None
        if all_losses and mixed:
            wide_lines = devices.spread(all_losses, sides, (mixed.losses(batch.where), batch))
        return sums, run_sums, wide_lines

    totals: Totals | None = None
    by_row: _ByRow[tuple] = _ByRow(n)
    by_run = RunLosses(source)
    row_tuples = np.zeros(n, np.int64)
    wide = np.zeros(k1)
    never_valid = 0
    for batch, (sums, run_sums, wide_lines) in _pipelined(route.batches(), start):
        if sums.extremes is not None:
            source.loss_range.check(float(sums.extremes.min()), float(sums.extremes.max()))
        line_tuples = np.bitwise_count(np.packbits(batch.valid, -1)).sum(-1, dtype=np.int64)
        if batch.repeats is not None:
            sums = _repeated(sums, batch.repeats)
            line_tuples = line_tuples * batch.repeats
            never_valid += int(line_tuples[_is_never_valid(sums)].sum())
        np.add.at(row_tuples, batch.first, line_tuples)
        by_row.add(np.asarray(batch.first), (sums.lines.information, sums.lines.columns))
        by_run.add(batch, run_sums)
        if wide_lines is not None:
            repeats = 1 if batch.repeats is None else batch.repeats[:, None]
            wide += (wide_lines * repeats).sum((0, 2), float)
        added = jax.tree.map(lambda values: values.sum(0, dtype=float), sums).totals()
        totals = added if totals is None else jax.tree.map(np.add, totals, added)

    assert totals is not None, "A route has at least one tile."
    information, columns = by_row.result()
    return PassSums(totals, information, columns, row_tuples, wide, never_valid, by_run)
