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
from genbound_jax.counting.means import Recipe, Terms, Totals
from genbound_jax.support.arrays import AnyArray, namespace, power_of_two

_STRIP_TABLES = 2**15
Counts = Float[Array, "2 levels levels k1 lines width"]


class Item(NamedTuple):
    """A tile's losses, the runs with s = 0 and with s = 1 on each of its lines, and its valid entries.

    `satisfied` is for a risk over valid tuples: whether each tuple is one, in each half.
    """

    losses: Shaped[AnyArray, "runs_or_words 2 lines width"]
    sides: UInt32[AnyArray, "2 k1 words lines"]
    valid: Bool[AnyArray, "lines width"]
    satisfied: Bool[AnyArray, "runs 2 lines width"] | None = None


class ByRole(NamedTuple):
    """A sum over the runs that trained on a sample, and one over those that held it out."""

    trained: Values
    held_out: Values


class SampleSums(NamedTuple):
    """Sums over the tuples that start with one sample: of their losses, information and `satisfied`."""

    losses: ByRole
    information: Values
    satisfied: ByRole | None


class LineSums(NamedTuple):
    """Sums over each line of a tile, which is the last axis of every array. See `Totals`.

    `information` is I_difference, and `columns` are the two samples of the line's first row.
    """

    information: Values
    columns: tuple[SampleSums, SampleSums]
    terms: Terms | None
    counts: Values


class TileSums(NamedTuple):
    """What is kept of a tile. `extremes` is its least and largest loss, and NaN if any loss is."""

    lines: LineSums
    runs: Shaped[Array, "k1 k2"]
    outside: Shaped[Array, ""]
    extremes: Float[Array, " 2"] | None

    def totals(self) -> Totals:
        """The sums over the whole tile."""
        _, (first, second), terms, counts = jax.tree.map(lambda values: values.sum(-1), self.lines)
        train, test = jax.tree.map(operator.add, first.losses, second.losses)
        valid = None if first.satisfied is None else sum(first.satisfied + second.satisfied)
        return Totals(train, test, self.runs, self.outside, terms, counts, valid)


class PassSums(NamedTuple):
    """Sums over all the tiles of a pass.

    Attributes:
        totals: over all tuples.
        information: shape (k1, n); I_difference, by first row.
        columns: those of each row's two samples, with that shape.
        row_tuples: how many tuples start with each row.
        all_losses: shape (k1,); the terms of Theorem 4.1, if they were asked for.
        never_valid: how many tuples are valid in no run, for a risk over valid tuples.
    """

    totals: Totals
    information: Values
    columns: tuple[SampleSums, SampleSums]
    row_tuples: Int[np.ndarray, " n"]
    all_losses: Values
    never_valid: int | None = None


def has_fraction(_: None, losses: Float[Array, "..."]) -> Bool[Array, ""]:
    """Whether any loss lies between 0 and 1."""
    return ((losses > 0) & (losses < 1)).any()


def _by_column(tables: Tables) -> tuple[ByRole, ByRole]:
    """`minus` is the loss of the tuple that starts with column 0, which trains when s = 0."""
    minus, plus = tables.minus, tables.plus
    return ByRole(minus.sum_given(0), minus.sum_given(1)), ByRole(plus.sum_given(1), plus.sum_given(0))


def mask_sides(masks: Bool[AnyArray, "k1 k2 n"]) -> UInt32[AnyArray, "2 k1 words n"]:
    """For each row, the runs with s = 0 and those with s = 1."""
    return namespace(masks).stack([packing.pack(~masks), packing.pack(masks)])


@dataclasses.dataclass(frozen=True)
class TileCounter:
    """A hashable function from a tile's losses to their sums."""

    recipe: Recipe
    k1: int
    k2: int

    def __call__(self, _: None, item: Item) -> TileSums:
        """Large tiles of words are counted in strips that fit a CPU's cache, which is three times as fast."""
        strips = math.gcd(len(item.valid), power_of_two(self.k1 * item.valid.size / _STRIP_TABLES))
        if strips <= 2 or item.losses.dtype != jnp.uint32 or not devices.on_cpu():
            return self._count(item)
        lines = len(item.valid) // strips

        def strip(start: Array) -> TileSums:
            cut = functools.partial(jax.lax.dynamic_slice_in_dim, start_index=start, slice_size=lines)
            return self._count(Item(cut(item.losses, axis=2), cut(item.sides, axis=3), cut(item.valid)))

        sums = jax.lax.map(strip, np.arange(0, len(item.valid), lines))
        joined = jax.tree.map(lambda parts: jnp.concatenate(parts, -1), sums.lines)
        return TileSums(joined, sums.runs.sum(0), sums.outside.sum(0), None)

    def _on_grid(self, losses: Float[Array, "k1 k2 2 lines width"], item: Item) -> tuple[Counts, Array]:
        train, test = losses[:, :, 0].swapaxes(0, 1), losses[:, :, 1].swapaxes(0, 1)
        s = packing.unpack(item.sides[1], self.k2).swapaxes(0, 1)
        counts = count_levels(s[..., None], train, test, self.recipe.levels)
        trained = item.valid & ~s[..., None] if self.recipe.unpaired else item.valid
        return counts, jnp.where(trained, train, 0).sum((2, 3)).T

    def _as_bits(self, losses: Shaped[Array, "k1 runs 2 lines width"], item: Item) -> tuple[Counts, Array]:
        words = losses if losses.dtype == jnp.uint32 else packing.pack(losses != 0)
        train, test = words[:, :, 0], words[:, :, 1]
        counts = jnp.asarray(packing.count_cells(item.sides[..., None], train, test), jnp.float32)
        trained = train & item.sides[0][..., None] if self.recipe.unpaired else train
        valid_train = jnp.where(item.valid, trained, 0).reshape(*train.shape[:2], -1)
        return counts, packing.count_by_run(valid_train, self.k2)

    def _satisfied(self, item: Item) -> tuple[ByRole | None, ByRole | None]:
        if item.satisfied is None:
            return None, None
        counts, _ = self._as_bits(jnp.reshape(item.satisfied, (self.k1, -1, *item.losses.shape[1:])), item)
        return _by_column(dataclasses.replace(self.recipe, grid=None).tables(counts))

    def _count(self, item: Item) -> TileSums:
        losses = jnp.reshape(item.losses, (self.k1, -1, *item.losses.shape[1:]))
        outside, extremes = jnp.zeros((), jnp.int32), None
        if jnp.issubdtype(losses.dtype, jnp.floating):
            inside = (losses >= 0) & (losses <= 1)
            outside = (~inside & item.valid).sum()
            missing = jnp.isnan(losses).any()
            extremes = jnp.where(missing, jnp.nan, jnp.stack([losses.min(), losses.max()]))
            losses = jnp.where(inside, losses, losses > 1)
        counts, runs = self._on_grid(losses, item) if self.recipe.grid else self._as_bits(losses, item)

        tables = self.recipe.tables(counts)
        informations = (tables.minus.information, tables.plus.information)
        first, second = map(SampleSums, _by_column(tables), informations, self._satisfied(item))
        if self.recipe.pool == "all":
            terms, kept = None, tables.counts
        else:
            terms, kept = self.recipe.apply(counts), None
        per_tuple = LineSums(tables.difference.information, (first, second), terms, kept)
        lines = jax.tree.map(lambda values: jnp.where(item.valid, values, 0).sum(-1), per_tuple)
        return TileSums(lines, runs, outside, extremes)
