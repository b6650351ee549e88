"""How any term follows the core terms, whose bias is known best.

Across the tables and their estimated laws, a term is regressed on the risks and the core terms:

    term = sum of slope x (risk or core term) + residual.

The sum takes its limit and its error from theirs, and only the residual's rest on the laws alone. So a term
that is a sum of core terms, however it was written, gets just what they get.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Float
from scipy.optimize import nnls

from genbound_jax.core.catalog import RISKS, CoreTerms, NamedMeans
from genbound_jax.counting.means import Recipe, weighted_sum
from genbound_jax.uncertainty.measured import Part
from genbound_jax.uncertainty.units import CountTables, balanced

BASE = (*RISKS, *CoreTerms._fields)
ByTable: TypeAlias = dict[str, Float[np.ndarray, " tables"]]
# Laws are handed to terms as the counts of this many runs, in case a term reads their number.
_MANY_RUNS = 2**16
# Where core terms are equal in all tables, so many random laws tell them apart, with this little weight.
_PROBES, _PROBE_WEIGHT = 64, 0.01


class Fitted(NamedTuple):
    """Some count tables of one loss, and an estimate of the law of each."""

    counts: CountTables
    laws: CountTables


class Links(NamedTuple):
    """The regressions of all terms that are not core terms.

    Attributes:
        slopes: for each such term, its slope on each of `BASE`.
        residual_bias: the mean of its residual over the tables, less that over their laws.
    """

    slopes: dict[str, dict[str, float]]
    residual_bias: dict[str, float]

    def following(self, means: NamedMeans, moved: NamedMeans) -> NamedMeans:
        """The means after some of `BASE` have `moved` to other values, and the other terms with them."""
        followed = means | moved
        for name, slopes in self.slopes.items():
            followed[name] = means[name] + sum(slopes[key] * (moved[key] - means[key]) for key in moved)
        return followed

    def residuals(self, values: NamedMeans) -> NamedMeans:
        """What is left of each term's value, or change, without its share in those of `BASE`."""
        at_zero = self.following(values, dict.fromkeys(BASE, 0.0))
        return {name: at_zero[name] for name in self.slopes}


def _of_tables(counts: CountTables, recipe: Recipe) -> ByTable:
    """The risks and the terms of each table, in the share of all tuples that the tables stand for."""
    counts, share = counts.astype(float), recipe.ever_valid
    if recipe.pool == "all":
        counts, share = recipe.with_never_valid(counts), 1.0
    tables = recipe.tables(counts)
    risks = {role: tables.loss_sum(place) / tables.runs for place, role in enumerate(RISKS)}
    terms = dataclasses.replace(recipe, pool="none", ever_valid=1.0).apply(counts)
    return {name: share * np.ravel(values).astype(float) for name, values in (risks | terms).items()}


def _columns(name: str, groups: Sequence[ByTable]) -> Float[np.ndarray, "tables 1+base"]:
    """A term and then `BASE`, in the tables where the term is finite."""
    columns = np.concatenate([np.column_stack([group[key] for key in (name, *BASE)]) for group in groups])
    return columns[np.isfinite(columns).all(1)]


def _slopes(name: str, seen: Sequence[ByTable], probes: ByTable) -> dict[str, float]:
    """Least squares. Core terms are so alike that their slopes must be kept from going negative."""
    real, random = _columns(name, seen), _columns(name, [probes])
    if not (len(real) and len(random)):
        return dict.fromkeys(BASE, 0.0)
    size, random_size = (np.sqrt(np.mean(each[:, 0] ** 2)) or 1.0 for each in (real, random))
    weighted = [(real, 1 / size), (random, _PROBE_WEIGHT / random_size)]
    rows = np.concatenate([weight * (each - each.mean(0)) / np.sqrt(len(each)) for each, weight in weighted])

    # A risk's slope can have either sign, so the risks are given again with theirs reversed.
    term, base = rows[:, 0], rows[:, 1:]
    found, _ = nnls(np.column_stack([base, -base[:, : len(RISKS)]]), term, maxiter=1000)
    slopes, of_reversed = np.split(found, [len(BASE)])
    slopes[: len(RISKS)] -= of_reversed
    return dict(zip(BASE, slopes.tolist(), strict=True))


def link(parts: Sequence[Part], fitted: Sequence[Fitted] = ()) -> Links:
    """The links of a mixture's terms. Where no laws were `fitted`, they rest on the tables alone."""
    names = [name for name in parts[0].subset.means if name not in BASE]
    if not names:
        return Links({}, {})
    counts = [each.counts for each in fitted] or [part.subset.tables() for part in parts]
    read = [_of_tables(each, part.recipe) for each, part in zip(counts, parts, strict=True)]
    laws = [_of_tables(_MANY_RUNS * each.laws, parts[place].recipe) for place, each in enumerate(fitted)]
    recipe = parts[0].recipe
    random = np.random.default_rng(0).random((2, recipe.levels, recipe.levels, 1, _PROBES)) ** 3
    probes = _of_tables(_MANY_RUNS * balanced(random), recipe)
    links = Links({name: _slopes(name, read + laws, probes) for name in names}, {})
    if not fitted:
        return links

    def bias(of_tables: ByTable, of_laws: ByTable) -> NamedMeans:
        return {name: np.mean(values - of_laws[name]) for name, values in of_tables.items()}

    of_mixture = weighted_sum([part.weight for part in parts], list(map(bias, read, laws)))
    return links._replace(residual_bias=links.residuals(of_mixture))
