"""Models of one loss's count tables, which say how far each term's mean is from its limit."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple, Protocol

import jax
import numpy as np
from jaxtyping import Float, Int

from genbound_jax.core import formulas
from genbound_jax.core.catalog import CoreTerms
from genbound_jax.counting.means import Recipe, Terms, weighted_sum
from genbound_jax.uncertainty.population import Population
from genbound_jax.uncertainty.subset import stack
from genbound_jax.uncertainty.units import Counts, Noise, Sums, Units, balanced

LEAST_MASKS, LEAST_TABLES = 16, 32
_MOST_TABLES, _SIMULATED_TABLES, _MOST_SHARES = 2**12, 2**11, 2**21
# Laws are handed to terms as the counts of this many runs, in case a term reads their number.
_MANY_RUNS = 2**16
_STRENGTHS = (0.0, 0.5, 1.0, 1.25, 1.5, 2.0)
_STEP, _QUIET_LEAK = 1e-4, 1 / 8
# A fit's standard error, as a share of its bias. A lone error can be a leak or chance, and adds more.
_FIT_ERROR, _LONE_ERROR = 0.08, 0.15
# That of its mean square root, as shares of the bias's root and of the quiet tables' part.
_ROOT_ERROR, _QUIET_ERROR = 0.06, 0.3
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
        error: the standard error of that bias, as far as a jackknife with fixed clusters misses it.
        read: the plug-in terms of the tuples that were fitted.
        laws: the terms of their fitted laws. They say how evenly the information is spread over tuples.
    """

    bias: CoreTerms
    error: CoreTerms
    read: CoreTerms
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


def _means(counts: Counts, recipe: Recipe) -> Terms:
    return jax.tree.map(lambda values: np.asarray(values).mean(dtype=float), recipe.apply(counts))


def _with_strength(fitted: Counts, observed: Counts, strength: float) -> Counts:
    """Laws with no dependence on s at strength 0, the clusters' at 1, and the tables' own at 2."""
    if strength > 1:
        return fitted + np.float32(strength - 1) * (observed - fitted)
    return fitted + np.float32(1 - strength) / 2 * (fitted[::-1] - fitted)


def _mean_root(roots: Float[np.ndarray, "groups tuples"], laws: Counts, runs: float) -> tuple[float, float]:
    """What the other tables, and what the quiet ones, add to the mean of sqrt(2 I_difference).

    Quiet tables expect at most about one run outside their commonest cell. The runs show how much they leak
    together, but not how many of them share in it, and an even spread would give the largest mean root. So
    their information goes to as few of them as can hold it, at a fraction of what one odd run would read.
    """
    odd_runs = runs * (1 - laws.sum(0).max((0, 1)))
    quiet = np.clip(1.5 - odd_runs, 0, 1)
    information = (quiet * roots**2 / 2).mean(dtype=float)
    each = _QUIET_LEAK * np.log(2) / runs
    share = min(information / each, quiet.mean(dtype=float))
    return ((1 - quiet) * roots).mean(dtype=float), np.sqrt(2 * information * share)


class PopulationFit:
    """Clusters the tables, and measures the plug-in's bias on runs that are simulated from the clusters.

    That bias is carried over to the real runs in proportion to their `Units.noise`. So the clusters need
    only give the ratio of the two, which changes little where they fit badly.
    """

    def __init__(self, rng: np.random.Generator, units: Units, recipe: Recipe) -> None:
        self._units, self._recipe, self._sums = units, recipe, units.sums()
        self._plain = dataclasses.replace(recipe, further=(), custom=(), ever_valid=1.0)
        self._population = Population.fit(rng, units)
        self._fitted, self._observed = self._population.laws(self._sums.counts), balanced(self._sums.counts)
        informations = np.array([self._core(self._laws(each)).difference for each in _STRENGTHS])
        # The root of an information is nearly linear in the strength.
        roots = np.sqrt(np.maximum.accumulate(informations))

        def matching_strength(rates: CoreTerms) -> float:
            information = informations[-1] - rates.difference * self._noise(self._sums).total
            return float(np.interp(np.sqrt(max(information, 0)), roots, _STRENGTHS))

        self._rates = self._bias_rates(rng, 1.0)
        if (strength := matching_strength(self._rates)) < 1:
            # The clusters took some noise for signal, so simulate again without it.
            self._rates = self._bias_rates(rng, strength)
        self._strength = matching_strength(self._rates)
        self.whole = self._of(self._sums, self._population)

    def _core(self, counts: Counts) -> CoreTerms:
        return _means(counts, self._plain).core

    def _laws(self, strength: float) -> Counts:
        return _with_strength(self._fitted, self._observed, strength)

    def _noise(self, sums: Sums) -> Noise:
        return self._units.noise(sums, pooled=self._recipe.pool != "none")

    def _bias_rates(self, rng: np.random.Generator, strength: float) -> CoreTerms:
        """Each information's bias over the noise, in simulated runs whose true laws are known."""
        k1, count = self._population.cluster.shape
        most = fitted_tuples(k1, 2 * self._units.losses.shape[2], self._units.levels)
        tuples = np.resize(rng.permutation(count), min(32 * count, -(-_SIMULATED_TABLES // k1), most))
        sums = self._population.simulate(rng, self._units, tuples, strength).sums()
        laws = self._laws(strength).take(tuples, -1).astype(float)
        observed = balanced(sums.counts.astype(float))
        true, nearby, read = np.array([self._core(laws + step * (observed - laws)) for step in (0, _STEP, 1)])
        # The part of the error that is linear in the counts has mean 0, and holds most of the variance.
        bias = read - true - (nearby - true) / _STEP
        noise = self._noise(sums).total
        return CoreTerms._make(bias / noise if noise > 1e-7 else 0 * bias)

    def _of(self, sums: Sums, population: Population) -> Fitted:
        observed, fitted = balanced(sums.counts), population.laws(sums.counts)
        terms = self._plain.apply(_with_strength(fitted, observed, max(self._strength, 1))).core
        runs = sums.counts[..., 0].sum((0, 1, 2))
        if self._recipe.pool == "none":
            loud, quiet = _mean_root(terms.square_root, fitted, runs.mean())
        else:
            loud, quiet = _mean_root(terms.square_root, fitted.mean(3, keepdims=True), runs.sum())
        laws = CoreTerms._make(each.mean(dtype=float) for each in terms)._replace(square_root=loud + quiet)

        noise, read = self._noise(sums), self._core(sums.counts)
        bias = np.multiply(self._rates, noise.total)
        if not self._units.paired:  # The simulation leaves out what unbalanced masks add.
            bias += np.subtract(read, self._core(observed))
        error = CoreTerms._make(np.abs(self._rates) * (_FIT_ERROR * noise.total + _LONE_ERROR * noise.lone))
        root_of_bias = formulas.square_root(abs(self._rates.difference) * noise.total)
        root_error = np.hypot(_ROOT_ERROR * root_of_bias, _QUIET_ERROR * quiet)
        found = Fitted(CoreTerms._make(bias), error._replace(square_root=root_error), read, laws)
        return weighted_sum([self._recipe.ever_valid], [found])

    def without_units(self, group: Group) -> Fitted:
        return self._of(self._sums.without(self._units.sums(group)), self._population)

    def without_supersamples(self, group: Group) -> Fitted:
        sums = Sums._make(np.delete(each, group, -2) for each in self._sums)
        return self._of(sums, Population._make(np.delete(each, group, 0) for each in self._population))

    def further_biases(self) -> dict[str, float]:
        read = _means(self._sums.counts, self._recipe).further
        true = _means(_MANY_RUNS * self._laws(self._strength), self._recipe).further
        return {name: read[name] - true[name] for name in read}


class OneTableFit:
    """With `pool="all"` there is one table. It is large, so a jackknife over units finds its small bias."""

    def __init__(self, units: Units, recipe: Recipe) -> None:
        groups = np.array_split(np.arange(units.losses.shape[2]), min(units.losses.shape[2], 20))
        parts = np.array([units.sums(group).counts.mean(4, float, keepdims=True) for group in groups])
        counts = parts.sum(0)
        read, plain = _means(counts, recipe), _means(_MANY_RUNS * balanced(counts), recipe)
        rests = stack(_means(_MANY_RUNS * balanced(np.maximum(counts - part, 0)), recipe) for part in parts)

        def bias(read: float, plain: float, rests: Float[np.ndarray, " groups"]) -> float:
            return read - plain + (len(rests) - 1) * (rests.mean() - plain)

        self._biases = jax.tree.map(bias, read, plain, rests)
        no_error = CoreTerms._make(np.zeros(len(read.core)))
        self.whole = Fitted(self._biases.core, no_error, read.core, plain.core)

    def without_units(self, group: Group) -> Fitted:
        return self.whole

    def without_supersamples(self, group: Group) -> Fitted:
        return self.whole

    def further_biases(self) -> dict[str, float]:
        return self._biases.further


def fit_tables(rng: np.random.Generator, units: Units, recipe: Recipe) -> Fit:
    """The model that suits the recipe's pooling."""
    return OneTableFit(units, recipe) if recipe.pool == "all" else PopulationFit(rng, units, recipe)
