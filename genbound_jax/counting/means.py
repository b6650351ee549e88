"""How count tables become terms, and sums of those become means over tuples."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import Float

from genbound_jax.core.bound import NamedBounds, own_terms
from genbound_jax.core.catalog import RISKS, CoreTerms, NamedMeans
from genbound_jax.core.numerics import Values, ratio, total
from genbound_jax.core.tables import Tables, on_two_levels, paired_with_itself
from genbound_jax.counting.fold import Stacked
from genbound_jax.support.arrays import namespace

Tree = TypeVar("Tree")


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How losses become terms.

    Attributes:
        pool: what count tables are added over.
        reference: see `Joint`.
        grid: the number of levels, or None for 0/1 losses.
        further: the bounds besides the core ones, whether the library's or a user's.
        unpaired: s says whether a sample was left out, at any rate, and `minus` is its loss.
        ever_valid: the share of all tuples that the tables stand for. The loss of the others is always 0.
        also_two_levels: the losses are counted on `grid`, and give terms on two levels as well.
    """

    pool: str
    reference: bool
    grid: int | None
    further: NamedBounds = ()
    unpaired: bool = False
    ever_valid: float = 1.0
    also_two_levels: bool = False

    @property
    def levels(self) -> int:
        """The number of values that a loss is counted on."""
        return self.grid or 2

    @property
    def grids(self) -> tuple[int, ...]:
        """The number of levels of each grid that gives terms, the coarsest first."""
        return (2, self.levels) if self.also_two_levels else (self.levels,)

    def on_grid(self, grid: int | None) -> Recipe:
        """The same on one grid alone, or with None for 0/1 losses."""
        return dataclasses.replace(self, grid=grid, also_two_levels=False)

    def on_each_grid(self, counts: Values) -> list[tuple[Recipe, Values]]:
        """The recipe of each of `grids`, with these counts on it."""
        own = (self.on_grid(self.grid), counts)
        return [(self.on_grid(2), on_two_levels(counts)), own] if self.also_two_levels else [own]

    def tables(self, counts: Values) -> Tables:
        """Counts of shape (2, levels, levels, *batch) on this recipe's grid."""
        tables = Tables(counts, np.linspace(0, 1, self.levels), self.reference)
        return paired_with_itself(tables) if self.unpaired else tables

    def apply(self, counts: Values) -> NamedMeans:
        """The terms of counts (2, levels, levels, k1, *tuples), each with shape (groups, *tuples).

        A group is one supersample, or all of them pooled. The terms are the core ones, and the `own_terms` of
        the further bounds.
        """
        if self.pool != "none":
            by_supersample = namespace(counts).moveaxis(counts, 3, 0)
            counts = total(by_supersample)[:, :, :, None]
        if self.pool == "all" and self.ever_valid < 1:
            counts = self.with_never_valid(counts)
        tables = self.tables(counts)
        core = CoreTerms.of_unpaired(tables) if self.unpaired else CoreTerms.of(tables)
        terms = core._asdict() | own_terms(self.further, tables)
        if self.pool != "all" and self.ever_valid < 1:
            terms = jax.tree.map(lambda values: self.ever_valid * values, terms)
        return terms

    def with_never_valid(self, counts: Float[np.ndarray, "2 ..."]) -> Float[np.ndarray, "2 ..."]:
        """The pooled table of all tuples."""
        whole = self.ever_valid * counts
        whole[:, 0, 0] += (1 - self.ever_valid) * counts.sum((1, 2))
        return whole


class RowSums(NamedTuple):
    """Sums over the tuples that start with one row. The last axis of each array has the rows, or the lines.

    Attributes:
        tuples: how many tuples there are.
        information: shape (k1,); I_difference, by the number of levels of each grid.
        losses: shape (2, 2, k1); by role and by the column of the first sample, the losses of all runs.
        revealed: shape (2, k1); by that column, what a loss reveals about the mask bit, if losses are 0/1.
        satisfied: the valid tuples, in the shape of `losses`. None where all are valid.
        ever_valid: how many tuples are valid in some run. None where all are.
    """

    tuples: Values
    information: dict[int, Values]
    losses: Values
    revealed: Values = None
    satisfied: Values = None
    ever_valid: Values = None


class Sums(NamedTuple):
    """Sums over tuples. In those of a tile, both stacks have a further axis of lines.

    Attributes:
        rows: the `RowSums`.
        terms: by name, with shape (groups,), for the number of levels of each grid. Where the tuples are
            pooled, counts of shape (2, levels, levels, k1).
        runs: shape (k1, k2); the training losses of each run.
        outside: how many losses were outside the range, or NaN.
    """

    rows: Stacked
    terms: Stacked
    runs: Values
    outside: Values

    def over_lines(self) -> Sums:
        """Those of a whole tile."""
        rows, terms = jax.tree.map(lambda by_line: by_line.sum(-1), (self.rows, self.terms))
        return self._replace(rows=rows, terms=terms)


class Means(NamedTuple):
    """Means over tuples, for each supersample or run. A tuple that is not valid counts with the loss 0.

    `clipped` is the share of losses outside the range. `valid` is the share of valid tuples in each
    supersample, or None where all are.
    """

    train: Values
    test: Values
    run_risks: Values
    clipped: Values
    terms: NamedMeans
    valid: Values = None

    @property
    def valid_share(self) -> Values:
        """What risks, gaps and bounds are divided by, to be over valid tuples."""
        return 1.0 if self.valid is None else self.valid.mean()

    def overall(self) -> NamedMeans:
        """The risks and the terms, averaged over supersamples."""
        xp = namespace(self.train)
        means = {"train": self.train, "test": self.test, "train_square": self.run_risks**2}
        means = {name: values.mean() for name, values in (means | self.terms).items()}
        # Rounding can put a mean of ones just above 1.
        return means | {role: xp.where(means[role] > 1, 1.0, means[role])[()] for role in RISKS}


def means_by_levels(sums: Sums, tuples: int, recipe: Recipe) -> dict[int, Means]:
    """The means of sums over so many tuples, by the number of levels of each of the recipe's grids."""
    k1, k2 = sums.runs.shape
    terms = sums.terms.holding(sums.terms.values / float(tuples)).tree()
    if recipe.pool == "all":
        terms = {each.levels: each.apply(counts) for each, counts in recipe.on_each_grid(terms)}

    # Whole counts are added before they are divided, so the risks of 0/1 losses are exact.
    whole: RowSums = sums.rows.tree()
    losses_a_role = float(tuples * k2)
    train, test = whole.losses.sum(1) / losses_a_role
    run_risks = sums.runs / float(tuples)
    if whole.satisfied is None:
        valid = None
        clipped = sums.outside / (2 * k1 * losses_a_role)
    else:
        valid = whole.satisfied.sum((0, 1)) / (2 * losses_a_role)
        clipped = ratio(sums.outside, whole.satisfied.sum())
    return {levels: Means(train, test, run_risks, clipped, terms[levels], valid) for levels in recipe.grids}


def weighted_sum(weights: Sequence[float], trees: Sequence[Tree]) -> Tree:
    """The weighted sum, leaf by leaf, of pytrees with one structure."""

    def add(*leaves: Values) -> Values:
        return sum(weight * leaf for weight, leaf in zip(weights, leaves, strict=True))

    return jax.tree.map(add, *trees)


def over_valid(weights: Sequence[float], parts: Sequence[Means]) -> list[Values]:
    """The weights that make one `valid_share` right for a mixture, each of whose parts has its own.

    A part with weight w and valid share p gets a weight in proportion to w / p.
    """
    if all(part.valid is None for part in parts):
        return list(weights)
    raised = [weight / part.valid_share for weight, part in zip(weights, parts, strict=True)]
    return [weight / sum(raised) for weight in raised]


def mix(weights: Sequence[float], parts: Sequence[Means]) -> Means:
    """The means of a mixture of losses. It has the terms that all of its parts have."""
    common = set.intersection(*(set(part.terms) for part in parts))
    restricted = any(part.valid is not None for part in parts)
    alike = []
    for part in parts:
        terms = {name: part.terms[name] for name in common}
        valid = np.ones(len(part.train)) if restricted and part.valid is None else part.valid
        alike.append(part._replace(terms=terms, valid=valid))
    return weighted_sum(weights, alike)
