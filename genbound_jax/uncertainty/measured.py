"""The measured means of a loss or a mixture, and how they move when runs, supersamples or tuples change."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
from jaxtyping import Float

from genbound_jax.core.catalog import CoreTerms, Risks, gap_bounds
from genbound_jax.core.numerics import ratio
from genbound_jax.counting.eager import Counted
from genbound_jax.counting.means import Recipe, Tree, mix, weighted_sum
from genbound_jax.plugin.point import overall
from genbound_jax.uncertainty.runs import Partition
from genbound_jax.uncertainty.subset import Replicates, TupleSubset
from genbound_jax.uncertainty.variances import ErrorSource

# By the name of a figure, such as a core bound, its value in each replicate.
ByFigure: TypeAlias = dict[str, Float[np.ndarray, " replicates"]]


class Part(NamedTuple):
    """One measured loss of a mixture.

    Attributes:
        weight: its weight in the mixture.
        recipe: how its losses became terms.
        counted: the result of the pass over its tuples.
        subset: some of its tuples, held whole.
        tuples: the number of tuples in the pass.
        sampled: whether those were a random sample.
        binary: whether every loss is 0 or 1.
    """

    weight: float
    recipe: Recipe
    counted: Counted
    subset: TupleSubset
    tuples: int
    sampled: bool
    binary: bool


class Measured:
    """The means of a mixture, and what its risks and core bounds become when they change."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = parts
        self.weights = [part.weight for part in parts]
        self.binary = all(part.binary for part in parts)
        self.means = mix(self.weights, [part.counted.means for part in parts])
        self.risks, self.core = overall(self.means)
        self.gap = float(self.risks.test - self.risks.train)

    def mixed(self, of_parts: Sequence[Tree]) -> Tree:
        """The mixture's value of some means over each part's tuples."""
        return weighted_sum(self.weights, of_parts)

    def from_subsets(self, means: Callable[[TupleSubset], Tree]) -> Tree:
        """The mixture's value of some means over each part's subset."""
        return self.mixed([means(part.subset) for part in self.parts])

    def risks_after(self, changes: Replicates) -> Risks:
        """The risks after each change."""
        train = np.clip(self.risks.train + changes.train, 0, 1)
        test = np.maximum(self.risks.test + changes.test, 0)
        # The mean square moves with the square of the mean; its own spread is a smaller order.
        square = np.clip(self.risks.train_square + train**2 - self.risks.train**2, 0, train)
        return Risks(train, test, square)

    def core_after(self, changes: Replicates) -> CoreTerms:
        """The means of the core terms after each change."""
        return jax.tree.map(lambda mean, change: np.maximum(mean + change, 0), self.core, changes.core)

    def gaps_after(self, changes: Replicates) -> ByFigure:
        """The gap and the test risk after each change."""
        risks = self.risks_after(changes)
        return {"gap": risks.test - risks.train, "test_risk": risks.test}

    def bounds_after(self, changes: Replicates) -> ByFigure:
        """The plug-in core bounds after each change."""
        return self.bounds_at(self.risks_after(changes), self.core_after(changes))

    def bounds_at(self, risks: Risks, core: CoreTerms) -> ByFigure:
        """The core bounds of other means."""
        return gap_bounds(risks, core, binary=self.binary)

    def without_supersamples(self, groups: Partition) -> Replicates:
        """The changes of leaving out each group of supersamples."""

        def changes(values: Float[np.ndarray, " k1"]) -> Float[np.ndarray, " groups"]:
            return np.array([np.delete(values, group).mean() for group in groups]) - values.mean()

        if self.parts[0].recipe.pool == "none":
            core = jax.tree.map(changes, self.means.terms.core)
        else:  # Pooled terms have to be counted again.
            core = self.from_subsets(lambda subset: subset.without_supersamples(groups)).core
        result = Replicates(changes(self.means.train), changes(self.means.test), core)

        # A risk over valid tuples is divided by their share, which changes too.
        for part in self.parts:
            means = part.counted.means
            if means.valid is not None:
                share_changes = changes(means.valid)
                growth = ratio(-share_changes, means.valid_share + share_changes)
                risks, terms = overall(means)
                of_part = Replicates(risks.train, risks.test, terms)
                result = weighted_sum([1, part.weight * growth], [result, of_part])
        return result

    def sampling_sources(self, rng: np.random.Generator) -> list[ErrorSource[Replicates]]:
        """A jackknife over tuples, for each part whose tuples were sampled.

        It gives the variance of a mean over the subset, which falls as one over the number of tuples.
        """
        sources = []
        for part in self.parts:
            if part.sampled and part.subset.size > 1:
                changes = weighted_sum([part.weight], [part.subset.without_tuples(rng)])
                valid_tuples = part.tuples * part.counted.ever_valid
                sources.append(ErrorSource("tuples", changes, part.subset.size / valid_tuples))
        return sources
