"""The eager pass over the tuples, by either kind of route, and the means that it gives."""

from __future__ import annotations

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from genbound_jax.core.numerics import ratio
from genbound_jax.counting import resident, stream, wide
from genbound_jax.counting.by_run import RunLosses
from genbound_jax.counting.means import Means, Recipe, Terms, means_by_levels
from genbound_jax.counting.screening import NONE_VALID
from genbound_jax.counting.source import ResidentRoute, Route, Source
from genbound_jax.counting.tile import PassSums, SampleSums, TileCounter

Masks = Bool[np.ndarray, "k1 k2 n"]


class RowSums(NamedTuple):
    """Each first row's part of the means of I_difference and of both losses."""

    information: Float[np.ndarray, "k1 n"]
    train: Float[np.ndarray, "k1 n"]
    test: Float[np.ndarray, "k1 n"]


class Counted(NamedTuple):
    """The result of a pass, on one grid.

    Attributes:
        means: the means over tuples.
        rows: each first row's part of them.
        samples: the sums of each sample, with shape (k1, n, 2).
        row_tuples: shape (n,); how many tuples start with each row.
        ever_valid: the share of the tuples that are valid in some run.
    """

    means: Means
    rows: RowSums
    samples: SampleSums
    row_tuples: Int[np.ndarray, " n"]
    ever_valid: float


def is_binary(source: Source, route: Route) -> bool:
    """Whether every loss on the route is 0 or 1, once clipped."""
    if isinstance(route, ResidentRoute):
        return resident.is_binary(route, source.k1 * source.k2)
    return stream.is_binary(route)


def _sums(source: Source, route: Route, masks: Masks, recipe: Recipe, mixed: Source | None) -> PassSums:
    counter = TileCounter(recipe, source.k1, source.k2)
    all_losses = wide.AllLosses(source.k2, recipe.reference) if mixed else None
    if isinstance(route, ResidentRoute):
        traced = mixed.traced() if mixed else None
        return resident.count(route, masks, counter, source.loss_range, all_losses, traced)
    return stream.count(route, masks, counter, source, all_losses, mixed)


def _wide_terms(
    sums: PassSums, source: Source, masks: Masks, recipe: Recipe
) -> dict[str, Float[np.ndarray, " k1"]]:
    """The means over tuples of the terms that no count table gives."""
    tuples = sums.row_tuples.sum()
    terms = {"all_losses": sums.all_losses / tuples}
    if source.predictions is not None:
        by_row = wide.f_cmi(source.predictions, masks, recipe.reference)
        terms["f_cmi"] = by_row @ sums.row_tuples / tuples
    return terms


def count(
    source: Source, route: Route, masks: Masks, recipe: Recipe, mixed: Source | None
) -> tuple[dict[int, Counted], RunLosses | None]:
    """One pass over the tuples of a route. With the source's `mixed` losses, it has the wide terms too.

    Returns:
        The result on each of the recipe's grids, by its number of levels; and each row's losses in each run,
        unless the pass stayed on the devices.
    """
    sums = _sums(source, route, masks, recipe, mixed)
    tuples = int(sums.row_tuples.sum())
    if sums.never_valid == tuples:
        raise ValueError(NONE_VALID)
    ever_valid = 1 - (sums.never_valid or 0) / tuples
    wide_terms = _wide_terms(sums, source, masks, recipe) if mixed else {}
    samples = jax.tree.map(lambda *each: np.stack(each, -1), *sums.columns)
    train, test = (each.sum(-1) / tuples / source.k2 for each in samples.losses)

    counted = {}
    for levels, means in means_by_levels(sums.totals, tuples, recipe).items():
        means = means._replace(terms=Terms(means.terms.core, means.terms.further | wide_terms))
        if recipe.unpaired:  # A run's training risk is over its members, and cannot pass the largest loss.
            keep_ratios = 1 - masks.mean(2)
            means = means._replace(run_risks=ratio(means.run_risks, keep_ratios).clip(max=1))
        rows = RowSums(sums.information[levels] / tuples, train, test)
        counted[levels] = Counted(means, rows, samples, sums.row_tuples, ever_valid)
    return counted, sums.by_run
