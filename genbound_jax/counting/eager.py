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
from genbound_jax.counting.source import Route, Source, StreamedRoute
from genbound_jax.counting.tile import SampleSums, TileCounter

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


def _wide_terms(
    route: StreamedRoute, mixed: Source, masks: Masks, recipe: Recipe, row_tuples: Int[np.ndarray, " n"]
) -> dict[str, Float[np.ndarray, " k1"]]:
    """The means over tuples of the terms that no count table gives."""
    sums = {"all_losses": stream.all_losses(route, mixed, masks, recipe.reference)}
    if mixed.predictions is not None:
        sums["f_cmi"] = wide.f_cmi(mixed.predictions, masks, recipe.reference) @ row_tuples
    return {name: values / row_tuples.sum() for name, values in sums.items()}


def count(
    source: Source, route: Route, masks: Masks, recipe: Recipe, mixed: Source | None
) -> tuple[dict[int, Counted], RunLosses | None]:
    """One pass over the tuples of a route. With the source's `mixed` losses, it has the wide terms too.

    Returns:
        The result on each of the recipe's grids, by its number of levels; and each row's losses in each run,
        unless the pass stayed on the devices.

    Raises:
        NotBinary: if the recipe is for 0/1 losses, and one lies in between.
    """
    counter = TileCounter(recipe, source.k1, source.k2)
    if isinstance(route, StreamedRoute):
        sums = stream.count(route, masks, counter, source)
    else:
        sums = resident.count(route, masks, counter, source.loss_range)
    tuples = int(sums.row_tuples.sum())
    if sums.never_valid == tuples:
        raise ValueError(NONE_VALID)
    ever_valid = 1 - (sums.never_valid or 0) / tuples
    wide_terms = {}
    if mixed:
        assert isinstance(route, StreamedRoute), "No other route is planned for wide terms."
        wide_terms = _wide_terms(route, mixed, masks, recipe, sums.row_tuples)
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
