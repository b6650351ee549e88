"""The measured means of a loss or a mixture, and how they move when runs or tuples change."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from jaxtyping import Float

from genbound_jax.core.catalog import NamedMeans, applicable, gap_bounds
from genbound_jax.counting.eager import CountedLoss, Masks
from genbound_jax.counting.means import Tree, mix, weighted_sum
from genbound_jax.uncertainty.subset import Replicates, TupleSubset

# By the name of a figure, such as a bound, its value in each replicate.
ByFigure: TypeAlias = dict[str, Float[np.ndarray, " replicates"]]


class Part:
    """One measured loss of a mixture, on one grid.

    Attributes:
        weight: its weight in the mixture.
        recipe: how its losses became terms.
        means: those over its tuples.
        subset: some of its tuples, held whole.
        few_tuples: the rows of those.
        few_valid: for a risk over valid tuples, whether each of those is one, in each half of each run.
        tuples: the number of tuples in the pass.
        sampled: whether those were a random sample.
        binary: whether every loss is 0 or 1.
    """

    def __init__(self, loss: CountedLoss, weight: float, levels: int, masks: Masks) -> None:
        self.weight, self.binary = weight, loss.binary
        self.recipe = loss.recipe.on_grid(None if loss.binary else levels)
        self.means = loss.means[self.recipe.levels]
        self.subset = TupleSubset(loss.few_tuples[:, 0], loss.few_losses, masks, self.recipe)
        self.few_tuples, validity = loss.few_tuples, loss.source.validity
        self.few_valid = validity.source.dense(loss.few_tuples) if validity else None
        self.tuples, self.sampled = loss.plan.size, loss.plan.sampled


class Measured:
    """The means of a mixture, and what its bounds become when they change.

    Attributes:
        read: the plug-in means of the risks, and of every term that count tables give.
        bounds: the bounds of those means.
        valid_share: the share of the tuples that are valid.
        gap: the test risk less the training risk.
    """

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = parts
        self.weights = [part.weight for part in parts]
        means = mix(self.weights, [part.means for part in parts])
        overall = means.overall()
        self.read = {name: np.float64(overall[name]) for name in (*parts[0].subset.means, "train_square")}
        binary = all(part.binary for part in parts)
        self.bounds = applicable(parts[0].recipe.further, self.read, binary=binary)
        self.valid_share = float(means.valid_share)
        self.gap = float(self.read["test"] - self.read["train"])
        self._signed = set().union(*(part.subset.signed for part in parts))

    def mixed(self, of_parts: Sequence[Tree]) -> Tree:
        """The mixture's value of some means over each part's tuples."""
        return weighted_sum(self.weights, of_parts)

    def from_subsets(self, means: Callable[[TupleSubset], Tree]) -> Tree:
        """The mixture's value of some means over each part's subset."""
        return self.mixed([means(part.subset) for part in self.parts])

    def bounds_at(self, means: NamedMeans) -> ByFigure:
        """The bounds if some means had other values, each of which is first brought into its range."""
        means = self.read | means
        shape = np.broadcast_shapes(*map(np.shape, means.values()))
        means = {name: values + np.zeros(shape) for name, values in means.items()}
        means |= {name: np.maximum(means[name], 0) for name in means.keys() - self._signed}
        train = means["train"] = np.minimum(means["train"], 1)
        # The mean square moves with the square of the mean; its own spread is a smaller order.
        square = self.read["train_square"] + train**2 - self.read["train"] ** 2
        return gap_bounds(self.bounds, means | {"train_square": np.clip(square, 0, train)})

    def bounds_after(self, changes: Replicates) -> ByFigure:
        """The plug-in bounds after each change."""
        return self.bounds_at({name: self.read[name] + change for name, change in changes.items()})

    @property
    def hidden_sampling(self) -> float:
        """The share of a sampling error that a subset hides, by having more tuples than were counted."""
        shown = [
            part.tuples * part.recipe.ever_valid / part.subset.size for part in self.parts if part.sampled
        ]
        return float(np.sqrt(1 - min([1.0, *shown])))

    def sampling_errors(self, rng: np.random.Generator) -> dict[str, float]:
        """The standard errors of the test risk, the gap and the plug-in bounds, if tuples were sampled.

        A jackknife gives the variance of a mean over the subset, which falls as one over its size.
        """
        variances: dict[str, float] = {}
        for part in self.parts:
            if part.sampled and part.subset.size > 1:
                changes = weighted_sum([part.weight], [part.subset.without_tuples(rng)])
                share = part.subset.size / (part.tuples * part.recipe.ever_valid)
                risks = {"test_risk": changes["test"], "gap": changes["test"] - changes["train"]}
                for name, values in (self.bounds_after(changes) | risks).items():
                    variances[name] = variances.get(name, 0.0) + share * (len(values) - 1) * values.var()
        return {name: float(np.sqrt(variance)) for name, variance in variances.items()}
