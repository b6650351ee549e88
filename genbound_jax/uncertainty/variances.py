"""The sources of a figure's error, and the one formula that turns their variances into a margin."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Generic, Literal, NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import Float
from scipy.special import stdtrit

Before = TypeVar("Before")
After = TypeVar("After")


class Variances(NamedTuple):
    """The independent parts of a figure's squared standard error.

    Attributes:
        design: from drawing the supersamples and their masks, or with k1 = 1 the masks alone.
        overlap: from drawing the data set, which supersamples that overlap have in common.
        tuples: from measuring a sample of the tuples.
        fit: from the model behind a limit.
    """

    design: float = 0.0
    overlap: float = 0.0
    tuples: float = 0.0
    fit: float = 0.0


def quantile(groups: int, level: float = 0.975) -> float:
    """Student's quantile for a jackknife with so many groups."""
    return float(stdtrit(groups - 1, level))


def margin(variances: Variances, groups: int, level: float = 0.975) -> float:
    """Half of a confidence interval: t sqrt(design + overlap + tuples + fit).

    >>> round(margin(Variances(design=9.0, tuples=16.0), groups=1000), 1)
    9.8
    """
    return quantile(groups, level) * float(np.sqrt(sum(variances)))


def jackknife_variance(values: Float[np.ndarray, " groups"]) -> float:
    """The variance of a figure, from its values with each of g equal groups left out: (g - 1) Var(values)."""
    return float((len(values) - 1) * np.var(values))


class ErrorSource(NamedTuple, Generic[Before]):
    """A jackknife, which adds to one field of `Variances`.

    Attributes:
        name: that field.
        replicates: a pytree whose leaves have one entry for each group that is left out.
        weight: the factor on the jackknife's variance.
    """

    name: Literal["design", "overlap", "tuples", "fit"]
    replicates: Before
    weight: float = 1.0


def mapped(
    function: Callable[[Before], After], sources: Sequence[ErrorSource[Before]]
) -> list[ErrorSource[After]]:
    """Applies an elementwise function to every replicate. One call does for all, since bounds are slow."""
    if not sources:
        return []
    replicates = [source.replicates for source in sources]
    results = function(jax.tree.map(lambda *leaves: np.concatenate(leaves), *replicates))
    found, start = [], 0
    for source in sources:
        own = slice(start, start + len(jax.tree.leaves(source.replicates)[0]))
        of_source = jax.tree.map(lambda leaf, own=own: leaf[own], results)
        found.append(ErrorSource(source.name, of_source, source.weight))
        start = own.stop
    return found


def variances_of(
    sources: Sequence[ErrorSource[Before]], figure: Callable[[Before], Float[np.ndarray, " groups"]]
) -> Variances:
    """The variances of the figure that `figure` picks from the replicates."""
    totals = Variances()._asdict()
    for source in sources:
        totals[source.name] += source.weight * jackknife_variance(figure(source.replicates))
    return Variances(**totals)
