"""How far each term's mean over tuples is from its value at unlimited masks. docs/runs.md has the method."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple, Protocol

import jax
import numpy as np
from jaxtyping import Float, Int

from genbound_jax.core.catalog import CoreTerms
from genbound_jax.counting.means import Recipe, Terms
from genbound_jax.estimation.population import Population, balanced, fit_population
from genbound_jax.estimation.probe import stack
from genbound_jax.estimation.units import Counts, Sums, Units

LEAST_MASKS, LEAST_TABLES = 16, 32
_MOST_TABLES, _SIMULATED_TABLES, _MOST_SHARES = 2**12, 2**11, 2**21
# Laws are handed to terms as the counts of this many runs, in case a term reads their number.
_MANY_RUNS = 2**16
_STRENGTHS = (0.0, 0.5, 1.0, 1.25, 1.5, 2.0)
Group = Int[np.ndarray, " size"]


def enough_to_fit(k1: int, k2: int, tuples: int) -> bool:
    """Whether there are the masks and the tables that a limit needs."""
    return k2 >= LEAST_MASKS and k1 * tuples >= LEAST_TABLES


def fitted_tuples(k1: int, k2: int, levels: int) -> int:
    """How many tuples a fit takes at most, which bounds its time and memory."""
    tables = min(_MOST_TABLES, _MOST_SHARES // (levels * max(k2, 4 * levels)))
    return -(-max(tables, LEAST_TABLES) // k1)


class Fitted(NamedTuple):
    """Means over tuples, so that those of a mixture's parts add up.

    Attributes:
        bias: each information's plug-in value less its limit.
        laws: the terms of the fitted laws. They say how evenly the information is spread over tuples.
    """

    bias: CoreTerms
    laws: CoreTerms


class Fit(Protocol):
    """What a model of one loss's tables says of all the runs, and of all but some."""

    whole: Fitted

    def without_units(self, group: Group) -> Fitted:
        """With these units of every supersample left out."""

    def without_supersamples(self, group: Group) -> Fitted:
        """With these supersamples left out."""

    def further_biases(self) -> dict[str, float]:
        """The plug-in value of each further term less their limit."""


def _means(counts: Counts, recipe: Recipe, *, reference: bool = False) -> Terms:
    terms = dataclasses.replace(recipe, reference=reference).apply(counts)
    return jax.tree.map(lambda values: np.asarray(values).mean(dtype=float), terms)


def _core(counts: Counts, recipe: Recipe, *, reference: bool = False) -> CoreTerms:
    return _means(counts, dataclasses.replace(recipe, further=(), custom=()), reference=reference).core


def _with_strength(fitted: Counts, observed: Counts, strength: float) -> Counts:
    if strength > 1:
        return fitted + np.float32(strength - 1) * (observed - fitted)
    return fitted + np.float32(1 - strength) / 2 * (fitted[::-1] - fitted)


class PopulationFit:
    """Clusters the tables, and measures the plug-in's bias on runs that are simulated from the clusters."""

    def __init__(self, rng: np.random.Generator, units: Units, recipe: Recipe) -> None:
        self._units, self._recipe, self._sums = units, recipe, units.sums()
        self._pooled = recipe.pool != "none"
        self._population = fit_population(rng, self._sums, paired=units.paired)
        counts = self._sums.counts
        self._fitted, self._observed = self._population.laws(counts), balanced(counts)
        informations = [_core(self._laws(each), recipe).difference for each in _STRENGTHS]
        # The root of an information is nearly linear in the strength.
        self._roots = np.sqrt(np.maximum.accumulate(informations))
        self._rates = self._bias_rates(rng, 1.0)
        if self._strength() < 1:
            # The clusters took some noise for signal, so simulate again without it.
            self._rates = self._bias_rates(rng, self._strength())
        self._matched = self._strength()
        self.whole = self._of(self._sums, self._population)

    def _laws(self, strength: float) -> Counts:
        return _with_strength(self._fitted, self._observed, strength)

    def _noise(self, sums: Sums) -> float:
        return float(self._units.noise(sums, pooled=self._pooled).mean())

    def _strength(self) -> float:
        read = _core(self._sums.counts, self._recipe).difference
        information = read - self._rates.difference * self._noise(self._sums)
        return float(np.interp(np.sqrt(max(information, 0)), self._roots, _STRENGTHS))

    def _bias_rates(self, rng: np.random.Generator, strength: float) -> CoreTerms:
        k1, count = self._population.cluster.shape
        tuples = np.resize(rng.permutation(count), min(32 * count, -(-_SIMULATED_TABLES // k1)))
        tuples = tuples[: fitted_tuples(k1, 2 * self._units.losses.shape[2], self._units.levels)]
        sums = self._population.simulate(rng, self._units, tuples, strength).sums()
        noise = self._noise(sums)
        read = _core(sums.counts, self._recipe)
        true = _core(self._laws(strength).take(tuples, -1), self._recipe)
        return CoreTerms._make(np.subtract(read, true) / noise if noise > 1e-7 else np.zeros(len(read)))

    def _of(self, sums: Sums, population: Population) -> Fitted:
        bias = np.multiply(self._rates, self._noise(sums))
        if self._recipe.reference:
            bias += np.subtract(
                _core(sums.counts, self._recipe, reference=True), _core(sums.counts, self._recipe)
            )
        laws = _with_strength(population.laws(sums.counts), balanced(sums.counts), max(self._matched, 1))
        return Fitted(CoreTerms._make(bias), _core(laws, self._recipe))

    def without_units(self, group: Group) -> Fitted:
        return self._of(self._sums.without(self._units.sums(group)), self._population)

    def without_supersamples(self, group: Group) -> Fitted:
        sums = Sums._make(np.delete(each, group, -2) for each in self._sums)
        return self._of(sums, Population._make(np.delete(each, group, 0) for each in self._population))

    def further_biases(self) -> dict[str, float]:
        read = _means(self._sums.counts, self._recipe, reference=self._recipe.reference).further
        true = _means(_MANY_RUNS * self._laws(self._matched), self._recipe).further
        return {name: read[name] - true[name] for name in read}


class OneTableFit:
    """With `pool="all"` there is one table. It is large, so a jackknife over units finds its small bias."""

    def __init__(self, units: Units, recipe: Recipe) -> None:
        groups = np.array_split(np.arange(units.losses.shape[2]), min(units.losses.shape[2], 20))
        parts = np.array([units.sums(group).counts.sum(4, float, keepdims=True) for group in groups])
        counts = parts.sum(0)
        read, plain = _means(counts, recipe, reference=recipe.reference), _means(counts, recipe)
        rests = stack(_means(np.maximum(counts - part, 0), recipe) for part in parts)

        def bias(read: float, plain: float, rests: Float[np.ndarray, " groups"]) -> float:
            return read - plain + (len(rests) - 1) * (rests.mean() - plain)

        self._biases = jax.tree.map(bias, read, plain, rests)
        self.whole = Fitted(self._biases.core, plain.core)

    def without_units(self, group: Group) -> Fitted:
        return self.whole

    def without_supersamples(self, group: Group) -> Fitted:
        return self.whole

    def further_biases(self) -> dict[str, float]:
        return self._biases.further


def fit_limits(rng: np.random.Generator, units: Units, recipe: Recipe) -> Fit:
    """The model that suits the recipe's pooling."""
    return OneTableFit(units, recipe) if recipe.pool == "all" else PopulationFit(rng, units, recipe)
