"""The measured means of a loss or a mixture, and how they move when runs, supersamples or tuples change."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from genbound_jax.core.catalog import CoreTerms, Risks, gap_bounds
from genbound_jax.core.numerics import ratio
from genbound_jax.counting.eager import Counted
from genbound_jax.counting.means import Recipe, Tree, mix, weighted_sum
from genbound_jax.plugin.point import overall
from genbound_jax.uncertainty.subset import Replicates, TupleSubset

# By the name of a core bound, or "gap", its value in each replicate.
Statistics = dict[str, Float[np.ndarray, " replicates"]]
Groups = list[Int[np.ndarray, " size"]]


class Part(NamedTuple):
    """One measured loss of a mixture, over so many `tuples`, which may have been `sampled` at random."""

    weight: float
    recipe: Recipe
    counted: Counted
    subset: TupleSubset
    tuples: int
    sampled: bool
    binary: bool


class Spread(NamedTuple):
    """One source of error: a jackknife's changes of the means, and a factor on its standard error."""

    changes: Replicates
    factor: float = 1.0

    def error(self, values: Float[np.ndarray, " groups"]) -> float:
        """The standard error of a statistic that has these values after the changes."""
        return self.factor * jackknife_error(values)


def jackknife_error(values: Float[np.ndarray, " groups"]) -> float:
    """The standard error of a statistic, from its values with each of some equal groups left out."""
    return float(np.sqrt((len(values) - 1) * values.var()))


class Measured:
    """The means of a mixture, and what its gap and core bounds become when they change."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts, self.weights = parts, [part.weight for part in parts]
        self.binary = all(part.binary for part in parts)
        self.means = mix(self.weights, [part.counted.means for part in parts])
        self.risks, self.core = overall(self.means)
        self.values = {name: values.item() for name, values in self.with_terms(self.core).items()}

    def of_subsets(self, means: Sequence[Tree]) -> Tree:
        """The weighted sum of some means over the tuples of each part's subset."""
        return weighted_sum(self.weights, means)

    def from_subsets(self, replicates: Callable[[TupleSubset], Tree]) -> Tree:
        """The weighted sum of what the subsets give."""
        return self.of_subsets([replicates(part.subset) for part in self.parts])

    def risks_after(self, changes: Replicates) -> Risks:
        """The risks after each change."""
        train = np.clip(self.risks.train + changes.train, 0, 1)
        test = np.maximum(self.risks.test + changes.test, 0)
        # The mean square moves with the square of the mean; its own spread is a smaller order.
        square = np.clip(self.risks.train_square + train**2 - self.risks.train**2, 0, train)
        return Risks(train, test, square)

    def with_terms(self, core: CoreTerms) -> Statistics:
        """The statistics at other means of the terms, and the measured risks."""
        changes = jax.tree.map(np.subtract, core, self.core)
        return self.after(Replicates(np.zeros(1), np.zeros(1), changes))

    def after(self, changes: Replicates) -> Statistics:
        """The statistics after each change of the means."""
        core = jax.tree.map(lambda mean, change: np.maximum(mean + change, 0), self.core, changes.core)
        risks = self.risks_after(changes)
        return gap_bounds(risks, core, binary=self.binary) | {"gap": risks.test - risks.train}

    def without_supersamples(self, groups: Groups) -> Replicates:
        """The changes of leaving out each group of supersamples."""

        def changes(values: Float[np.ndarray, " k1"]) -> Float[np.ndarray, " groups"]:
            return np.array([np.delete(values, group).mean() for group in groups]) - values.mean()

        if self.parts[0].recipe.pool == "none":
            core = jax.tree.map(changes, self.means.terms.core)
        else:  # Pooled terms have to be counted again.
            core = self.from_subsets(lambda subset: subset.without_supersamples(groups)).core
        result = Replicates(changes(self.means.train), changes(self.means.test), core)
        for weight, part in zip(self.weights, self.parts, strict=True):
            means = part.counted.means
            if means.valid is not None:  # The share that this part is divided by changes too.
                risks, terms = overall(means)
                growth = ratio(-changes(means.valid), means.valid_share + changes(means.valid))
                result = weighted_sum(
                    [1, weight * growth], [result, Replicates(risks.train, risks.test, terms)]
                )
        return result

    def sampling(self, rng: np.random.Generator) -> list[Spread]:
        """The error from sampling tuples, for each part whose tuples were sampled."""
        spreads = []
        for part in self.parts:
            if part.sampled and part.subset.size > 1:
                changes = weighted_sum([part.weight], [part.subset.without_tuples(rng)])
                spreads.append(
                    Spread(changes, np.sqrt(part.subset.size / (part.tuples * part.counted.ever_valid)))
                )
        return spreads
