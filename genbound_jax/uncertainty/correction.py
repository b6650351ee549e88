"""The bias of one loss's plug-in informations, and an estimate of its tuples' laws.

`_of_many_tables` is the chain:

1. Measure each table's noise, which is its bias to second order (`noise`).
2. Cluster the tables (`clustering`).
3. Compute the mean bias and the mean noise that the clusters' laws would give (`expectation`).
4. Take bias = measured noise x mean bias / mean noise. The clusters give only this ratio, which changes
   little where they fit badly.
5. Estimate each table's law, for the terms that are not sums over cells.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
from jaxtyping import Float

from genbound_jax.core import formulas
from genbound_jax.core.catalog import RISKS, CoreTerms
from genbound_jax.core.numerics import ratio
from genbound_jax.core.tables import KINDS
from genbound_jax.counting.means import Recipe, weighted_sum
from genbound_jax.uncertainty.clustering import Responsibilities, cluster, draw_clusters
from genbound_jax.uncertainty.constants import CONSTANTS, Constants
from genbound_jax.uncertainty.expectation import expected_bias_and_noise, weakened
from genbound_jax.uncertainty.linking import Fitted
from genbound_jax.uncertainty.measured import Part
from genbound_jax.uncertainty.noise import (
    CellLayout,
    CellSums,
    by_information,
    cell_layout,
    cell_noise,
    cell_sums,
)
from genbound_jax.uncertainty.runs import RunLayout
from genbound_jax.uncertainty.subset import Replicates
from genbound_jax.uncertainty.units import CountTables, UnitLosses, balanced, by_unit

# One value for each of I_difference, I_pair, I_minus and I_plus, along the first axis.
ByInformation: TypeAlias = Float[np.ndarray, "4 *batch"]
# These bound the time and the memory of a fit.
_MOST_TABLES, _MOST_SHARES = 2**13, 2**23


class Correction(NamedTuple):
    """What one loss's tables say of its limits. All are means over tuples, so a mixture's parts add up.

    Attributes:
        bias: each information's plug-in value less its limit.
        modelled_bias: the part of the bias that rests on the clusters.
        read: the plug-in terms of the tables that were fitted.
        laws: the terms of their estimated laws.
    """

    bias: ByInformation
    modelled_bias: ByInformation
    read: CoreTerms
    laws: CoreTerms


def enough_to_fit(k1: int, k2: int, tuples: int) -> bool:
    """Whether there are the masks and the tables that a limit needs."""
    return k2 >= CONSTANTS.least_masks and k1 * tuples >= CONSTANTS.least_tables


def fitted_tuples(k1: int, k2: int, levels: int) -> int:
    """How many tuples a fit takes at most."""
    cells = len(cell_layout(levels).mirror)
    tables = min(_MOST_TABLES, _MOST_SHARES // (cells * k2))
    return -(-max(tables, CONSTANTS.least_tables) // k1)


def correct(
    rng: np.random.Generator, part: Part, without_units: Replicates, layout: RunLayout, constants: Constants
) -> tuple[Correction, Fitted]:
    """The correction of one loss. `without_units` is how its means move without each group of units."""
    if part.recipe.pool == "all":
        return _of_one_table(part, without_units)
    of_valid_tuples, fitted = _of_many_tables(rng, part, layout, constants)
    return weighted_sum([part.recipe.ever_valid], [of_valid_tuples]), fitted


def _of_many_tables(
    rng: np.random.Generator, part: Part, layout: RunLayout, constants: Constants
) -> tuple[Correction, Fitted]:
    recipe = dataclasses.replace(part.recipe, ever_valid=1.0)
    pooled, cells = recipe.pool != "none", cell_layout(recipe.levels)
    units = _some_units(rng, part, layout)

    # 1. The tables, and their noise.
    sums = cell_sums(units, cells)
    of_tables = jax.tree.map(lambda each: each.sum(2, keepdims=True), sums) if pooled else sums
    counts = of_tables.tables(cells)
    read = _core_terms(counts, recipe)
    of_cells = cell_noise(sums, paired=units.paired, pooled=pooled)
    noise = _reported(by_information(of_cells, cells), recipe)
    # The noise is that of balanced tables. What unbalanced masks add to them is simply measured.
    own_laws = balanced(counts)
    own_terms = read if units.paired else _core_terms(own_laws, recipe)
    imbalance = np.subtract(read[:4], own_terms[:4])

    # 2. The clusters.
    responsibilities = cluster(rng, units, recipe.levels, constants, pooled=pooled)
    clusters, weights = _average_tables(of_tables, responsibilities, cells)
    cluster_laws = balanced(clusters.tables(cells))[:, :, :, None]
    of_clusters = _core_terms(cluster_laws, recipe).difference @ weights

    # 3. Their mean bias over their mean noise.
    def bias_per_noise(dependence: float) -> ByInformation:
        expected = expected_bias_and_noise(clusters, dependence, paired=units.paired)
        bias, noise = (_reported(by_information(each, cells), recipe) @ weights for each in expected)
        return np.maximum(bias, 0) / np.maximum(noise, 1e-9)

    def corrected_information(ratios: ByInformation) -> float:
        return max(_mean(own_terms.difference) - ratios[0] * _mean(noise[0]), 0.0)

    ratios = bias_per_noise(1.0)
    if (dependence := _dependence_kept(corrected_information(ratios), of_clusters)) < 1:
        # The clusters hold more information than the tables do, so they took some noise for a leak.
        ratios = bias_per_noise(dependence)
    information = corrected_information(ratios)

    # 4. The bias.
    bias = _over_all_tuples(ratios[:, None] * noise + imbalance, counts, read, part)

    # 5. The laws.
    drawn_laws = cluster_laws[:, :, :, 0].take(draw_clusters(rng, responsibilities), -1).reshape(counts.shape)
    own_weight = _own_weight(information, of_clusters, _mean(own_terms.difference))
    laws = drawn_laws + own_weight * (own_laws - drawn_laws)
    law_terms = _core_terms(laws, recipe)
    runs = _mean(counts.sum((0, 1, 2))) / _odd_share(sums, cells)
    roots = _concentrated_roots(law_terms.square_root, drawn_laws, runs, constants)
    correction = Correction(
        bias=bias,
        modelled_bias=ratios * noise.mean(1, float),
        read=jax.tree.map(_mean, read),
        laws=jax.tree.map(_mean, law_terms._replace(square_root=roots)),
    )
    return correction, Fitted(counts, weakened(laws, _dependence_kept(information, of_clusters)))


def _of_one_table(part: Part, without_units: Replicates) -> tuple[Correction, Fitted]:
    """With `pool="all"` there is one table. It is large, so a jackknife over units finds its small bias."""
    changes = np.array([without_units[kind] for kind in KINDS])
    bias = (changes.shape[1] - 1) * changes.mean(1)
    counts = part.subset.tables()
    read = jax.tree.map(_mean, _core_terms(counts, part.recipe))
    laws = balanced(counts)
    of_laws = _mean(_core_terms(laws, part.recipe).difference)
    dependence = _dependence_kept(max(read.difference - bias[0], 0.0), of_laws)
    return Correction(bias, np.zeros(4), read, read), Fitted(counts, weakened(laws, dependence))


def _mean(values: Float[np.ndarray, "*tables"]) -> float:
    return float(np.mean(values, dtype=float))


def _core_terms(counts: CountTables, recipe: Recipe) -> CoreTerms:
    """The core terms of each table, along one axis."""
    terms = dataclasses.replace(recipe, further=()).apply(counts)
    return CoreTerms(**jax.tree.map(np.ravel, terms))


def _reported(values: ByInformation, recipe: Recipe) -> ByInformation:
    """An unpaired design reports 2 I_minus in place of I_difference and I_pair. See `CoreTerms`."""
    return np.multiply.outer([2, 2, 1, 1], values[2]) if recipe.unpaired else values


def _some_units(rng: np.random.Generator, part: Part, layout: RunLayout) -> UnitLosses:
    """The losses of as many of the subset's tuples as a fit takes."""
    subset = part.subset
    most = fitted_tuples(layout.k1, layout.k2, part.recipe.levels)
    tuples = np.sort(rng.permutation(subset.size)[:most])
    units = by_unit(subset.first_rows[tuples], subset.losses.take(tuples, -1), layout)
    return units._replace(has_columns=not part.recipe.unpaired)


def _average_tables(
    sums: CellSums, responsibilities: Responsibilities, cells: CellLayout
) -> tuple[CellSums, Float[np.ndarray, " clusters"]]:
    """The sums of each cluster's average table, and its share of the tables. Mirror images come last."""

    def added(chances: Float[np.ndarray, "components tables"]) -> CellSums:
        return jax.tree.map(lambda each: each.reshape(*each.shape[:2], -1) @ chances.T, sums)

    sizes = responsibilities.sum(2)
    totals = added(responsibilities[0])
    has_mirror = len(responsibilities) == 2
    if has_mirror:
        totals = jax.tree.map(np.add, totals, added(responsibilities[1]).mirrored(cells))
    averages = jax.tree.map(lambda each: each / sizes.sum(0), totals)
    if has_mirror:
        averages = jax.tree.map(lambda *both: np.concatenate(both, -1), averages, averages.mirrored(cells))
    return averages, sizes.ravel() / sizes.sum(dtype=float)


def _dependence_kept(information: float, of_laws: float) -> float:
    """The factor on some laws' dependence on s that lowers their information to `information`.

    Information grows as the square of that dependence.
    """
    return float(np.sqrt(information / of_laws)) if information < of_laws else 1.0


def _own_weight(information: float, of_clusters: float, of_own_tables: float) -> float:
    """How far each law moves from its cluster's to its own table, to hold the information that clusters miss.

    At the weight w the laws hold about of_clusters + w^2 (of_own_tables - of_clusters). So w tends to 1
    as the masks grow, and the laws tend to the true ones however the tables were clustered.
    """
    missed = max(information - of_clusters, 0.0)
    return float(np.sqrt(ratio(missed, of_own_tables - of_clusters)))


def _odd_share(sums: CellSums, cells: CellLayout) -> float:
    """The usual share of a run that lies outside its table's commonest cell, where any does.

    It is 1 for 0/1 losses. Losses that lie low in a wide range put a small share there in every run, so their
    tables are as steady as those of that many more runs.
    """
    counts, squares = (each[:, cells.pair].sum(0) for each in (sums.counts, sums.squares))
    is_odd = np.arange(len(counts))[:, None, None] != counts.argmax(0)
    return float(ratio(squares[is_odd].sum(dtype=float), counts[is_odd].sum(dtype=float))) or 1.0


def _concentrated_roots(
    roots: Float[np.ndarray, " tables"], laws: CountTables, runs: float, constants: Constants
) -> Float[np.ndarray, " tables"]:
    """Each table's sqrt(2 I_difference), if the leak of quiet tables lies in a few of them.

    A quiet table has no run outside its commonest cell. The runs show how much such tables leak together,
    but not how many share in it, and an even spread would give the largest mean root. So a table whose
    root r is below a least leak r0 is taken to have r0 with probability r^2 / r0^2, and else no leak.
    """
    commonest = laws.sum(0).max((0, 1)).ravel()
    chance_of_quiet = np.exp(-runs * (1 - commonest))
    of_one_odd_run = np.log(2) / runs
    least_root = formulas.square_root(constants.quiet_leak * of_one_odd_run * chance_of_quiet)
    return ratio(roots**2, np.maximum(roots, least_root))


def _over_all_tuples(
    values: Float[np.ndarray, "4 tables"], counts: CountTables, read: CoreTerms, part: Part
) -> ByInformation:
    """The mean over all tuples of values that are known for the fitted tables: a regression estimator.

    The risks and the plug-in terms are known for both. With x those, and beta the least-squares slope of
    the values on x, the estimate is mean(values) + beta (x's mean over all tuples - its mean here).
    """
    tables = part.recipe.tables(counts)
    risks = [np.ravel(tables.loss_sum(role) / tables.runs) for role in (0, 1)]
    known = np.array([*risks, *read], float)
    overall = part.means.overall()
    over_all = np.array([overall[name] for name in (*RISKS, *CoreTerms._fields)]) / part.recipe.ever_valid

    centred = known - known.mean(1, keepdims=True)
    slopes, *_ = np.linalg.lstsq(centred @ centred.T + 1e-6 * np.eye(len(known)), centred @ values.T, 1e-6)
    return values.mean(1, float) + (over_all - known.mean(1)) @ slopes
