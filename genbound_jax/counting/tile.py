"""Counting one tile of tuples over runs. Every pass over the tuples does it with this."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped, UInt32

from genbound_jax import devices
from genbound_jax.core.numerics import Values
from genbound_jax.core.tables import Tables, count_levels
from genbound_jax.counting import packing
from genbound_jax.counting.by_run import RunLosses
from genbound_jax.counting.fold import Stacked
from genbound_jax.counting.means import Recipe, Terms, Totals
from genbound_jax.counting.source import LossRange
from genbound_jax.support.arrays import AnyArray, namespace, power_of_two

_STRIP_TABLES = 2**15
_Losses = Shaped[AnyArray, "k1 runs_or_words 2 lines width"]
_TileCounts = Float[AnyArray, "2 levels levels k1 lines width"]


class TileInput(NamedTuple):
    """What counting needs of a tile.

    Attributes:
        losses: the training and test losses of each run, or of each word of runs.
        sides: on each line, the runs with s = 0 and those with s = 1.
        valid: the entries that are no padding.
        satisfied: for a risk over valid tuples, whether each tuple is one, in each half.
    """

    losses: Shaped[AnyArray, "runs_or_words 2 lines width"]
    sides: UInt32[AnyArray, "2 k1 words lines"]
    valid: Bool[AnyArray, "lines width"]
    satisfied: Bool[AnyArray, "runs 2 lines width"] | None = None


class RoleSums(NamedTuple):
    """A sum over the runs that trained on a sample, and one over those that held it out."""

    trained: Values
    held_out: Values


class SampleSums(NamedTuple):
    """Sums over the tuples that start with one sample.

    Attributes:
        losses: of their losses.
        information: of what each one's loss reveals about the mask bit. None unless the losses are 0/1.
        satisfied: of those that are valid. None where all are.
    """

    losses: RoleSums
    information: Values
    satisfied: RoleSums | None


class LineSums(NamedTuple):
    """Sums over each line of a tile, which is the last axis of every array.

    Attributes:
        information: I_difference, by the number of levels of each grid.
        columns: the two samples of the line's first row.
        terms: see `Totals`.
        counts: see `Totals`.
    """

    information: dict[int, Values]
    columns: tuple[SampleSums, SampleSums]
    terms: dict[int, Terms] | None
    counts: Values


class TileSums(NamedTuple):
    """What is kept of a tile.

    Attributes:
        lines: the sums over each line.
        runs: the sum of each run's training losses.
        outside: how many losses were outside the range, or NaN.
        peaks: what a maximum over tiles is to find: minus the least loss, the largest loss, and 1 if a loss
            lies between 0 and 1. The first two are NaN if any loss is.
    """

    lines: LineSums
    runs: Shaped[AnyArray, "k1 k2"]
    outside: Shaped[AnyArray, ""]
    peaks: Float[AnyArray, " 3"]

    def totals(self) -> Totals:
        """The sums over the whole tile."""
        whole: LineSums = jax.tree.map(lambda values: values.sum(-1), self.lines)
        first, second = whole.columns
        train, test = jax.tree.map(operator.add, first.losses, second.losses)
        valid = None
        if first.satisfied and second.satisfied:
            valid = sum(first.satisfied) + sum(second.satisfied)
        return Totals(train, test, self.runs, self.outside, whole.terms, whole.counts, valid)


class PassSums(NamedTuple):
    """Sums over all the tiles of a pass.

    Attributes:
        totals: over all tuples.
        information: I_difference by first row, with shape (k1, n), by the number of levels of each grid.
        columns: those of each row's two samples, with that shape.
        row_tuples: how many tuples start with each row.
        never_valid: how many tuples are valid in no run, for a risk over valid tuples.
        by_run: each row's losses in each run. A pass that stays on the devices does not keep them.
    """

    totals: Totals
    information: dict[int, Values]
    columns: tuple[SampleSums, SampleSums]
    row_tuples: Int[np.ndarray, " n"]
    never_valid: int | None = None
    by_run: RunLosses | None = None


class NotBinary(Exception):
    """A pass took the losses to be 0/1, and met one in between."""


def _by_column(tables: Tables) -> tuple[RoleSums, RoleSums]:
    """`minus` is the loss of the tuple that starts with column 0, which trains when s = 0."""
    first = RoleSums(trained=tables.minus.sum_given(0), held_out=tables.minus.sum_given(1))
    second = RoleSums(trained=tables.plus.sum_given(1), held_out=tables.plus.sum_given(0))
    return first, second


def mask_sides(masks: Bool[AnyArray, "k1 k2 n"]) -> UInt32[AnyArray, "2 k1 words n"]:
    """For each row, the runs with s = 0 and those with s = 1."""
    return namespace(masks).stack([packing.pack(~masks), packing.pack(masks)])


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class TileCounter:
    """A hashable function from a tile's losses to their sums, in NumPy or in JAX."""

    recipe: Recipe
    k1: int
    k2: int

    def __call__(self, item: TileInput) -> TileSums:
        losses = self._by_supersample(item.losses)
        xp = namespace(losses)
        outside, peaks = xp.zeros((), np.int32), xp.array([0, 1, 0], np.float32)
        if jnp.issubdtype(losses.dtype, np.floating):
            inside = (losses >= 0) & (losses <= 1)
            outside = (~inside & item.valid).sum()
            has_fraction = ((losses > 0) & (losses < 1)).any()
            peaks = xp.stack([-losses.min(), losses.max(), has_fraction]).astype(np.float32)
            peaks = xp.where(xp.isnan(losses).any(), np.nan, peaks)
            losses = xp.where(inside, losses, losses > 1)
        lines, runs = self._in_strips(losses, item)
        return TileSums(lines.tree(), runs, outside, peaks)

    def check(self, peaks: Float[AnyArray, " 3"], loss_range: LossRange) -> None:
        """Stops a pass whose tiles have these `TileSums.peaks`, if it cannot go on."""
        loss_range.check(-float(peaks[0]), float(peaks[1]))
        if peaks[2] and self.recipe.grid is None:
            raise NotBinary

    def _in_strips(self, losses: _Losses, item: TileInput) -> tuple[Stacked, Shaped[AnyArray, "k1 k2"]]:
        """Large tiles of words are counted in strips that fit a CPU's cache, which is three times as fast."""
        lines = len(item.valid)
        strips = math.gcd(lines, power_of_two(self.k1 * item.valid.size / _STRIP_TABLES))
        if strips <= 2 or losses.dtype != np.uint32 or not devices.on_cpu():
            return self._count(losses, item)
        height = lines // strips

        def strip(start: Int[Array, ""]) -> tuple[Stacked, Shaped[AnyArray, "k1 k2"]]:
            cut = functools.partial(jax.lax.dynamic_slice_in_dim, start_index=start, slice_size=height)
            part = item._replace(sides=cut(item.sides, axis=3), valid=cut(item.valid))
            return self._count(cut(losses, axis=3), part)

        sums, runs = jax.lax.map(strip, np.arange(0, lines, height))
        return sums.holding(sums.values.swapaxes(0, 1).reshape(-1, lines)), runs.sum(0)

    def _on_grid(self, losses: _Losses, item: TileInput) -> tuple[_TileCounts, Float[AnyArray, "k1 k2"]]:
        """The tables of real-valued losses, and the sum of each run's training losses."""
        train = losses[:, :, 0].swapaxes(0, 1)
        test = losses[:, :, 1].swapaxes(0, 1)
        s = packing.unpack(item.sides[1], self.k2).swapaxes(0, 1)[..., None]
        counts = count_levels(s, train, test, self.recipe.levels)
        trained = item.valid & ~s if self.recipe.unpaired else item.valid
        return counts, namespace(train).where(trained, train, 0).sum((2, 3)).T

    def _as_bits(self, losses: _Losses, item: TileInput) -> tuple[_TileCounts, Int[AnyArray, "k1 k2"]]:
        """The same for 0/1 losses."""
        words = losses if losses.dtype == np.uint32 else packing.pack(losses != 0)
        train, test = words[:, :, 0], words[:, :, 1]
        sides = item.sides[..., None]
        counts = packing.count_cells(sides, train, test).astype(np.float32)
        trained = train & sides[0] if self.recipe.unpaired else train
        valid_train = namespace(train).where(item.valid, trained, 0).reshape(*train.shape[:2], -1)
        return counts, packing.count_by_run(valid_train, self.k2)

    def _by_supersample(self, values: Shaped[AnyArray, "runs *tile"]) -> Shaped[AnyArray, "k1 k2 *tile"]:
        return values.reshape(self.k1, -1, *values.shape[1:])

    def _sample_sums(self, tables: Tables, item: TileInput) -> tuple[SampleSums, SampleSums]:
        satisfied: tuple[RoleSums | None, RoleSums | None] = None, None
        if item.satisfied is not None:
            counts, _ = self._as_bits(self._by_supersample(item.satisfied), item)
            satisfied = _by_column(self.recipe.on_grid(None).tables(counts))
        informations = (
            (None, None) if self.recipe.grid else (tables.minus.information, tables.plus.information)
        )
        first, second = map(SampleSums, _by_column(tables), informations, satisfied)
        return first, second

    def _per_tuple(self, counts: _TileCounts, item: TileInput) -> LineSums:
        """All that is to be added along the lines, for each tuple."""
        tables = self.recipe.tables(counts)
        pools_tuples = self.recipe.pool == "all"
        information, terms = {}, {}
        for recipe, on_its_grid in self.recipe.on_each_grid(counts):
            information[recipe.levels] = recipe.tables(on_its_grid).difference.information
            if not pools_tuples:
                terms[recipe.levels] = recipe.apply(on_its_grid)
        columns = self._sample_sums(tables, item)
        return LineSums(information, columns, terms or None, tables.counts if pools_tuples else None)

    def _count(self, losses: _Losses, item: TileInput) -> tuple[Stacked, Shaped[AnyArray, "k1 k2"]]:
        """The `LineSums` of losses in [0, 1], and the sum of each run's training losses."""
        counts, runs = self._on_grid(losses, item) if self.recipe.grid else self._as_bits(losses, item)
        per_tuple = Stacked.of(self._per_tuple(counts, item), shared_axes=2)
        lines = namespace(counts).where(item.valid, per_tuple.values, 0).sum(-1)
        return per_tuple.holding(lines), runs
