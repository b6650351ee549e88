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
from genbound_jax.counting.means import Recipe, Terms, Totals
from genbound_jax.support.arrays import AnyArray, namespace, power_of_two

_STRIP_TABLES = 2**15
_TileCounts = Float[Array, "2 levels levels k1 lines width"]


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
        extremes: the least and largest loss, and NaN if any loss is. None for booleans and words.
    """

    lines: LineSums
    runs: Shaped[Array, "k1 k2"]
    outside: Shaped[Array, ""]
    extremes: Float[Array, " 2"] | None

    def totals(self) -> Totals:
        """The sums over the whole tile."""
        whole: LineSums = jax.tree.map(lambda values: values.sum(-1), self.lines)
        first, second = whole.columns
        train, test = jax.tree.map(operator.add, first.losses, second.losses)
        valid = None
        if first.satisfied and second.satisfied:
            valid = sum(first.satisfied) + sum(second.satisfied)
        return Totals(train, test, self.runs, self.outside, whole.terms, whole.counts, valid)

    def peaks(self) -> Float[Array, " 2"]:
        """Minus the least loss, and the largest loss, so that a maximum over tiles finds both extremes."""
        least, most = (0, 1) if self.extremes is None else self.extremes
        return jnp.array([-least, most], jnp.float32)


class PassSums(NamedTuple):
    """Sums over all the tiles of a pass.

    Attributes:
        totals: over all tuples.
        information: I_difference by first row, with shape (k1, n), by the number of levels of each grid.
        columns: those of each row's two samples, with that shape.
        row_tuples: how many tuples start with each row.
        all_losses: shape (k1,); the terms of Theorem 4.1, if they were asked for.
        never_valid: how many tuples are valid in no run, for a risk over valid tuples.
        by_run: each row's losses in each run. A pass that stays on the devices does not keep them.
    """

    totals: Totals
    information: dict[int, Values]
    columns: tuple[SampleSums, SampleSums]
    row_tuples: Int[np.ndarray, " n"]
    all_losses: Values
    never_valid: int | None = None
    by_run: RunLosses | None = None


def has_fraction(_: None, losses: Float[Array, "..."]) -> Bool[Array, ""]:
    """Whether any loss lies between 0 and 1."""
    return ((losses > 0) & (losses < 1)).any()


def _by_column(tables: Tables) -> tuple[RoleSums, RoleSums]:
    """`minus` is the loss of the tuple that starts with column 0, which trains when s = 0."""
    first = RoleSums(trained=tables.minus.sum_given(0), held_out=tables.minus.sum_given(1))
    second = RoleSums(trained=tables.plus.sum_given(1), held_out=tables.plus.sum_given(0))
    return first, second


def mask_sides(masks: Bool[AnyArray, "k1 k2 n"]) -> UInt32[AnyArray, "2 k1 words n"]:
    """For each row, the runs with s = 0 and those with s = 1."""
    return namespace(masks).stack([packing.pack(~masks), packing.pack(masks)])


@dataclasses.dataclass(frozen=True)
class TileCounter:
    """A hashable function from a tile's losses to their sums."""

    recipe: Recipe
    k1: int
    k2: int

    def __call__(self, item: TileInput) -> TileSums:
        """Large tiles of words are counted in strips that fit a CPU's cache, which is three times as fast."""
        lines = len(item.valid)
        strips = math.gcd(lines, power_of_two(self.k1 * item.valid.size / _STRIP_TABLES))
        if strips <= 2 or item.losses.dtype != jnp.uint32 or not devices.on_cpu():
            return self._count(item)
        height = lines // strips

        def strip(start: Int[Array, ""]) -> TileSums:
            cut = functools.partial(jax.lax.dynamic_slice_in_dim, start_index=start, slice_size=height)
            return self._count(TileInput(cut(item.losses, axis=2), cut(item.sides, axis=3), cut(item.valid)))

        sums = jax.lax.map(strip, np.arange(0, lines, height))
        joined = jax.tree.map(lambda parts: jnp.concatenate(parts, -1), sums.lines)
        return TileSums(joined, sums.runs.sum(0), sums.outside.sum(0), None)

    def _on_grid(
        self, losses: Float[Array, "k1 k2 2 lines width"], item: TileInput
    ) -> tuple[_TileCounts, Float[Array, "k1 k2"]]:
        """The tables of real-valued losses, and the sum of each run's training losses."""
        train = losses[:, :, 0].swapaxes(0, 1)
        test = losses[:, :, 1].swapaxes(0, 1)
        s = packing.unpack(item.sides[1], self.k2).swapaxes(0, 1)[..., None]
        counts = count_levels(s, train, test, self.recipe.levels)
        trained = item.valid & ~s if self.recipe.unpaired else item.valid
        return counts, jnp.where(trained, train, 0).sum((2, 3)).T

    def _as_bits(
        self, losses: Shaped[Array, "k1 runs_or_words 2 lines width"], item: TileInput
    ) -> tuple[_TileCounts, Int[Array, "k1 k2"]]:
        """The same for 0/1 losses."""
        words = losses if losses.dtype == jnp.uint32 else packing.pack(losses != 0)
        train, test = words[:, :, 0], words[:, :, 1]
        sides = item.sides[..., None]
        counts = jnp.asarray(packing.count_cells(sides, train, test), jnp.float32)
        trained = train & sides[0] if self.recipe.unpaired else train
        valid_train = jnp.where(item.valid, trained, 0).reshape(*train.shape[:2], -1)
        return counts, packing.count_by_run(valid_train, self.k2)

    def _by_supersample(self, values: Shaped[AnyArray, "runs *tile"]) -> Shaped[Array, "k1 k2 *tile"]:
        return jnp.reshape(values, (self.k1, -1, *values.shape[1:]))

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

    def _count(self, item: TileInput) -> TileSums:
        losses = self._by_supersample(item.losses)
        outside, extremes = jnp.zeros((), jnp.int32), None
        if jnp.issubdtype(losses.dtype, jnp.floating):
            inside = (losses >= 0) & (losses <= 1)
            outside = (~inside & item.valid).sum()
            missing = jnp.isnan(losses).any()
            extremes = jnp.where(missing, jnp.nan, jnp.stack([losses.min(), losses.max()]))
            losses = jnp.where(inside, losses, losses > 1)
        counts, runs = self._on_grid(losses, item) if self.recipe.grid else self._as_bits(losses, item)
        per_tuple = self._per_tuple(counts, item)
        lines = jax.tree.map(lambda values: jnp.where(item.valid, values, 0).sum(-1), per_tuple)
        return TileSums(lines, runs, outside, extremes)
