"""The measured means of a loss or a mixture, and how they move when runs or tuples change."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
from jaxtyping import Bool, Float

from genbound_jax.core.catalog import CoreTerms, Risks, gap_bounds
from genbound_jax.counting.eager import Counted
from genbound_jax.counting.means import Recipe, Tree, mix, weighted_sum
from genbound_jax.counting.tuples import Tuples
from genbound_jax.plugin.point import overall
from genbound_jax.uncertainty.subset import Replicates, TupleSubset

# By the name of a figure, such as a core bound, its value in each replicate.
ByFigure: TypeAlias = dict[str, Float[np.ndarray, " replicates"]]


class Part(NamedTuple):
    """One measured loss of a mixture.

    Attributes:
        weight: its weight in the mixture.
        recipe: how its losses became terms.
        counted: the result of the pass over its tuples.
        subset: some of its tuples, held whole.
        few_tuples: the rows of those.
        few_valid: for a risk over valid tuples, whether each of those is one, in each half of each run.
        tuples: the number of tuples in the pass.
        sampled: whether those were a random sample.
        binary: whether every loss is 0 or 1.
    """

    weight: float
    recipe: Recipe
    counted: Counted
    subset: TupleSubset
    few_tuples: Tuples
    few_valid: Bool[np.ndarray, "2 k1 k2 few"] | None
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

    def bounds_after(self, changes: Replicates) -> ByFigure:
        """The plug-in core bounds after each change."""
        return self.bounds_at(self.risks_after(changes), self.core_after(changes))

    def bounds_at(self, risks: Risks, core: CoreTerms) -> ByFigure:
        """The core bounds of other means."""
        return gap_bounds(risks, core, binary=self.binary)

    def sampling_errors(self, rng: np.random.Generator) -> dict[str, float]:
        """The standard errors of the gap and the plug-in bounds from sampling tuples, if any were sampled.

        A jackknife gives the variance of a mean over the subset, which falls as one over its size.
        """
        variances: dict[str, float] = {}
        for part in self.parts:
            if part.sampled and part.subset.size > 1:
                changes = weighted_sum([part.weight], [part.subset.without_tuples(rng)])
                risks = self.risks_after(changes)
                share = part.subset.size / (part.tuples * part.counted.ever_valid)
                for name, values in (self.bounds_after(changes) | {"gap": risks.test - risks.train}).items():
                    variances[name] = variances.get(name, 0.0) + share * (len(values) - 1) * values.var()
        return {name: float(np.sqrt(variance)) for name, variance in variances.items()}
