"""Counting one tile of tuples over runs. Every pass over the tuples does it with this."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree, Shaped, UInt32

from genbound_jax import devices
from genbound_jax.core.catalog import NamedMeans
from genbound_jax.core.tables import Tables, count_levels
from genbound_jax.counting import packing
from genbound_jax.counting.fold import Stacked, TileSummary
from genbound_jax.counting.means import Recipe, RowSums, Sums
from genbound_jax.support.arrays import AnyArray, namespace, power_of_two

# An infinite loss is cut to this, so that sums and their squares still fit in 32 bits.
LARGEST = 1e12
_STRIP_TABLES = 2**15
# For each row or line, the runs with s = 0 and those with s = 1.
Sides = UInt32[AnyArray, "2 k1 words rows"]
_Losses = Shaped[AnyArray, "runs_or_words 2 lines width"]
_BySupersample = Shaped[AnyArray, "k1 runs_or_words 2 lines width"]
_TileCounts = Float[AnyArray, "2 levels levels k1 lines width"]
_ByRun = Float[AnyArray, "lines runs 2"]


class TileInput(NamedTuple):
    """What counting needs of a tile.

    Attributes:
        losses: the training and test losses of each run, or of each word of runs.
        sides: those of its lines.
        valid: the entries that are no padding.
        satisfied: for a risk over valid tuples, whether each tuple is one, in each half.
    """

    losses: _Losses
    sides: Sides
    valid: Bool[AnyArray, "lines width"]
    satisfied: Bool[AnyArray, "runs 2 lines width"] | None = None


class RunSums(NamedTuple):
    """Sums along each line, or each row, in every single run and role. Count tables do not keep those.

    Attributes:
        losses: of the losses, moved into [0, 1].
        counts: of the tuples that are valid. Where all are, it has one number for each line.
        unclipped: of the losses as they are, if the range clips them.
    """

    losses: _ByRun
    counts: Float[AnyArray, "lines #runs #2"]
    unclipped: _ByRun | None = None


def mask_sides(masks: Bool[AnyArray, "k1 k2 n"]) -> Sides:
    """Those of all rows."""
    return namespace(masks).stack([packing.pack(~masks), packing.pack(masks)])


def _as_words(losses: _BySupersample) -> UInt32[AnyArray, "k1 words 2 lines width"]:
    return losses if losses.dtype == np.uint32 else packing.pack(losses != 0)


def _along_lines(values: _BySupersample, valid: Bool[AnyArray, "lines width"], k2: int) -> _ByRun:
    """The sums of numbers, of booleans, or of the bits of words."""
    xp = namespace(values)
    if values.dtype in (bool, np.uint32):
        sums = packing.count_by_run(xp.where(valid, _as_words(values), 0), k2).astype(np.float32)
    elif xp is np:  # NumPy is slow to add up short lines in any other way.
        sums = np.einsum("...lw,lw->...l", values, valid.astype(values.dtype))
    else:
        sums = xp.where(valid, values, 0).sum(-1)
    return xp.moveaxis(sums.reshape(-1, 2, len(valid)), -1, 0)


def _run_sums(
    losses: _BySupersample, satisfied: _BySupersample | None, valid: Bool[AnyArray, "lines width"], k2: int
) -> RunSums:
    every_tuple = valid.sum(-1, np.float32)[:, None, None]
    counts = every_tuple if satisfied is None else _along_lines(satisfied, valid, k2)
    return RunSums(_along_lines(losses, valid, k2), counts)


def sum_by_run(_: None, item: tuple[PyTree, Bool[AnyArray, "lines width"]]) -> RunSums:
    """For a tile whose tables are not wanted, the `RunSums` of some sources' `losses_and_validity`, added."""
    of_sources, valid = item
    sums = []
    for losses, satisfied in jax.tree.map(lambda values: values[None], of_sources):
        clipped = losses if losses.dtype == bool else losses.clip(0, 1)
        sums.append(_run_sums(clipped, satisfied, valid, losses.shape[1]))
    return jax.tree.map(lambda *each: sum(each), *sums)


def _count_bits(words: UInt32[AnyArray, "k1 words 2 lines width"], item: TileInput) -> _TileCounts:
    return packing.count_cells(item.sides[..., None], words[:, :, 0], words[:, :, 1]).astype(np.float32)


def _by_sample(tables: Tables) -> Float[AnyArray, "2 2 k1 lines width"]:
    """The sums of the losses by role and column. `minus` is that of column 0, which trains when s = 0."""
    trained = [tables.minus.sum_given(0), tables.plus.sum_given(1)]
    held_out = [tables.minus.sum_given(1), tables.plus.sum_given(0)]
    return namespace(tables.counts).array([trained, held_out])


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class TileCounter:
    """Turns a tile's losses into their sums, in NumPy or in JAX. `clips` keeps the unclipped sums too."""

    recipe: Recipe
    k1: int
    k2: int
    clips: bool = False

    def count(self, item: TileInput) -> TileSummary:
        """A tile's `Sums`, and its `RunSums` by line.

        The peaks are minus the least loss, the largest loss, and 1 if a loss lies between 0 and 1. All are
        NaN if any loss is.
        """
        losses = self._by_supersample(item.losses)
        xp = namespace(losses)
        outside, peaks, unclipped = xp.zeros((), np.int32), xp.array([0, 1, 0], np.float32), None
        if jnp.issubdtype(losses.dtype, np.floating):
            inside = (losses >= 0) & (losses <= 1)
            outside = (~inside & item.valid).sum()
            has_fraction = ((losses > 0) & (losses < 1)).any()
            peaks = xp.stack([-losses.min(), losses.max(), has_fraction]).astype(np.float32)
            peaks = xp.where(xp.isnan(losses).any(), np.nan, peaks)
            if self.clips:
                unclipped = _along_lines(losses.clip(-LARGEST, LARGEST), item.valid, self.k2)
            losses = xp.where(inside, losses, losses > 1)

        by_line, by_run = self._in_strips(losses, item)
        rows, terms = (Stacked.of(part, shared_axes=1) for part in by_line.tree())
        train = by_run.losses[:, :, 0].T.reshape(self.k1, self.k2, -1)
        if self.recipe.unpaired:  # A run's training risk is over its members.
            train = xp.where(packing.unpack(item.sides[0], self.k2), train, 0)
        sums = Sums(rows, terms, train.sum(-1), outside)
        return TileSummary(sums, peaks, by_run._replace(unclipped=unclipped))

    def _by_supersample(self, values: _Losses) -> _BySupersample:
        return values.reshape(self.k1, -1, *values.shape[1:])

    def _in_strips(self, losses: _BySupersample, item: TileInput) -> tuple[Stacked, RunSums]:
        """Large tiles of words are counted in strips that fit a CPU's cache, which is three times as fast."""
        lines = len(item.valid)
        strips = math.gcd(lines, power_of_two(self.k1 * item.valid.size / _STRIP_TABLES))
        if strips <= 2 or losses.dtype != np.uint32 or not devices.on_cpu():
            return self._by_line(losses, item)
        height = lines // strips

        def strip(start: Int[Array, ""]) -> tuple[Stacked, RunSums]:
            cut = functools.partial(jax.lax.dynamic_slice_in_dim, start_index=start, slice_size=height)
            part = item._replace(sides=cut(item.sides, axis=3), valid=cut(item.valid))
            return self._by_line(cut(losses, axis=3), part)

        sums, by_run = jax.lax.map(strip, np.arange(0, lines, height))
        by_line = sums.holding(sums.values.swapaxes(0, 1).reshape(-1, lines))
        return by_line, jax.tree.map(lambda by_strip: jax.lax.collapse(by_strip, 0, 2), by_run)

    def _by_line(self, losses: _BySupersample, item: TileInput) -> tuple[Stacked, RunSums]:
        """Of losses in [0, 1], the `RowSums` and the terms as one stack, and the sums in each run."""
        if self.recipe.grid:
            s = packing.unpack(item.sides[1], self.k2).swapaxes(0, 1)[..., None]
            train, test = losses[:, :, 0].swapaxes(0, 1), losses[:, :, 1].swapaxes(0, 1)
            counts = count_levels(s, train, test, self.recipe.levels)
        else:
            losses = _as_words(losses)
            counts = _count_bits(losses, item)
        satisfied = None if item.satisfied is None else _as_words(self._by_supersample(item.satisfied))
        per_tuple = Stacked.of(self._per_tuple(counts, satisfied, item), shared_axes=2)
        by_line = namespace(counts).where(item.valid, per_tuple.values, 0).sum(-1)
        return per_tuple.holding(by_line), _run_sums(losses, satisfied, item.valid, self.k2)

    def _per_tuple(
        self, counts: _TileCounts, satisfied: _BySupersample | None, item: TileInput
    ) -> tuple[RowSums, dict[int, NamedMeans] | _TileCounts]:
        """Each single tuple's part of `Sums.rows` and of `Sums.terms`."""
        tables = self.recipe.tables(counts)
        information, terms = {}, {}
        for recipe, on_its_grid in self.recipe.on_each_grid(counts):
            information[recipe.levels] = recipe.tables(on_its_grid).difference.information
            if recipe.pool != "all":
                terms[recipe.levels] = recipe.apply(on_its_grid)
        sums = RowSums(item.valid.astype(np.float32), information, _by_sample(tables))
        if not self.recipe.grid:
            revealed = namespace(counts).stack([tables.minus.information, tables.plus.information])
            sums = sums._replace(revealed=revealed)
        if satisfied is not None:
            of_validity = self.recipe.on_grid(None).tables(_count_bits(satisfied, item))
            ever_valid = satisfied.any((0, 1, 2)).astype(np.float32)
            sums = sums._replace(satisfied=_by_sample(of_validity), ever_valid=ever_valid)
        return sums, terms or tables.counts
