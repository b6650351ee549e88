"""What the eager and the traced estimate share: their options, and the way from means to bounds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax

from genbound_jax.core import catalog
from genbound_jax.core.catalog import LEADING_BOUND
from genbound_jax.core.custom import CustomBounds, checked_bounds
from genbound_jax.core.numerics import Values
from genbound_jax.core.tables import KINDS, MAX_GRID
from genbound_jax.counting.means import Means, Recipe, Tree, mix, over_valid
from genbound_jax.counting.source import LossRange
from genbound_jax.counting.tuples import Tuples
from genbound_jax.losses.findings import Findings
from genbound_jax.losses.masked_runs import MaskedRuns
from genbound_jax.losses.recipe import TupleLosses, Weighted
from genbound_jax.support.arrays import ArrayInput, as_numbers, check_choice, check_count, namespace

# A bound that is tight can land a float32 rounding error below the gap.
ROUNDING = 2e-6
# By default, real-valued losses are counted on so many levels, and on two.
_FINE_GRID = 5


class BoundValue(NamedTuple):
    """One bound: on the gap, and on the test risk, where it is at most the largest loss."""

    gap: Values
    risk: Values


class Extent(NamedTuple):
    """What a bound from the weights needs to know of the losses, named as in a `Report`."""

    n: Values
    m: Values
    thresholds: Values
    loss_range: tuple[Values, Values]


class PlugInEstimate(NamedTuple):
    """A pytree of scalars, named as in a `Report`. Informations are in nats."""

    train_risk: Values
    test_risk: Values
    gap: Values
    information: dict[str, Values]
    bounds: dict[str, BoundValue]
    extent: Extent | None = None


def recipe_of(
    pool: str, estimator: str, bounds: str, custom_bounds: CustomBounds | None, grid: int | None
) -> Recipe:
    """The checked options of an estimate."""
    check_choice("pool", pool, ("none", "supersamples", "all"))
    check_choice("estimator", estimator, ("plugin", "reference"))
    check_choice("bounds", bounds, ("core", "all"))
    if grid is not None:
        check_count("grid", grid, 2, MAX_GRID)
    further = (catalog.FURTHER if bounds == "all" else ()) + checked_bounds(custom_bounds)
    return Recipe(pool, estimator == "reference", grid or _FINE_GRID, further, also_two_levels=grid is None)


def checked_losses(losses: object) -> TupleLosses:
    """Refuses bare arrays, and anything else that is no description of a loss."""
    if not isinstance(losses, TupleLosses):
        raise ValueError(
            f"The losses must come from gb.tuple_losses, gb.stored_losses or gb.mixture, but are a "
            f"{type(losses).__name__}. For a classifier, give "
            'gb.tuple_losses("zero_one", predictions, labels).'
        )
    return losses


def listed_tuples(
    value: ArrayInput, sources: Sequence[Weighted], masked: MaskedRuns, findings: Findings | None = None
) -> Tuples:
    """A user's tuples, as long as the largest m. A part of a mixture with a smaller m takes their start.

    Traced tuples cannot be refused, so `findings` records whether they are right.
    """
    tuples, m = as_numbers(value, "tuples"), max(source.m for _, source in sources)
    if tuples.ndim != 2 or tuples.shape[1] != m or not len(tuples) or tuples.dtype.kind not in "iu":
        raise ValueError(
            f"tuples must be 'auto', 'all', a count, or integers of shape (count, {m}), but is an array "
            f"of {tuples.dtype} with shape {tuples.shape}."
        )
    ordered = namespace(tuples).sort(tuples, 1)
    distinct = (ordered[:, 1:] != ordered[:, :-1]).all(1)
    right = distinct & (ordered[:, 0] >= 0) & (ordered[:, -1] < masked.n)
    (findings or Findings()).require(
        right.all(),
        lambda: f"A tuple needs distinct rows from 0 to {masked.n - 1}, but one is {tuples[~right][0]}.",
    )
    return tuples.astype("int32")


def _point_estimate(means: Means, recipe: Recipe, loss_range: LossRange, *, binary: bool) -> PlugInEstimate:
    """The risks and bounds that follow from means over tuples, in the units of the loss.

    Over valid tuples, they are those of the loss that is 0 on all others, divided by the valid share.
    """
    read = means.overall()
    xp = namespace(read["train"])
    share = means.valid_share
    gap = read["test"] - read["train"]
    train = read["train"] / share
    test = read["test"] / share

    def in_units(risk: Values) -> Values:
        return loss_range.low + loss_range.span * risk

    gaps = catalog.gap_bounds(catalog.applicable(recipe.further, read, binary=binary), read)
    bounds = {}
    for name, value in gaps.items():
        is_rounded_down = (value < gap) & (value > gap - ROUNDING)
        on_gap = xp.where(is_rounded_down, gap, value) / share
        on_risk = xp.minimum(train + on_gap, 1.0)
        bounds[name] = BoundValue(loss_range.span * on_gap, in_units(on_risk))
    gap_in_units = loss_range.span * (gap / share)
    information = {kind: read[kind] for kind in KINDS}
    return PlugInEstimate(in_units(train), in_units(test), gap_in_units, information, bounds)


def _prefers_fine(coarse: Values, fine: Values, gap: Values, rounding: float) -> Values:
    """Whether the fine grid's bound is the one to give: the least that is not below the gap, or the larger.

    With unbalanced masks a plug-in value can fall below the gap. It is then no bound, and is not tighter.
    """
    is_tighter = (gap <= fine) & (fine < coarse - rounding)
    return namespace(coarse, fine).where(coarse < gap, fine > coarse, is_tighter)


def plug_ins(
    sources: Sequence[Weighted], parts: Sequence[Mapping[int, Means]], recipe: Recipe, *, binary: bool
) -> tuple[PlugInEstimate, dict[str, Values]]:
    """Each bound of a mixture on the better of two grids. Every grid gives a valid bound, as does the choice.

    Two levels never reveal more than a finer grid, by data processing, so they win wherever a bound rises
    with I_pair, I_minus and I_plus alone. A fine grid can win for those of the difference of the losses.

    Args:
        sources: the losses, each with its weight over its own valid tuples.
        parts: the means of each, by the number of levels. Those of 0/1 losses, on two, hold on every grid.
        recipe: it has one grid or two.
        binary: whether all the losses are 0/1.

    Returns:
        The estimate, with the informations of the leading bound's grid; and the levels of each bound.
    """
    weights, loss_range = [weight for weight, _ in sources], sources[0].source.loss_range

    def on_grid(levels: int) -> PlugInEstimate:
        of_parts = [part.get(levels) or part[2] for part in parts]
        means = mix(over_valid(weights, of_parts), of_parts)
        return _point_estimate(means, recipe, loss_range, binary=binary)

    most = 2 if binary else recipe.levels
    fine = on_grid(most)
    if binary or not recipe.also_two_levels:
        return fine, dict.fromkeys(fine.bounds, most)
    coarse = on_grid(2)
    xp = namespace(coarse.gap)

    def choose(is_fine: Values, if_fine: Tree, if_coarse: Tree) -> Tree:
        return jax.tree.map(lambda one, other: xp.where(is_fine, one, other), if_fine, if_coarse)

    bounds, levels = {}, {}
    for name, bound in coarse.bounds.items():
        is_fine = _prefers_fine(bound.gap, fine.bounds[name].gap, coarse.gap, ROUNDING * loss_range.span)
        bounds[name], levels[name] = choose(is_fine, (fine.bounds[name], most), (bound, 2))
    information = {
        kind: choose(levels[LEADING_BOUND] == most, fine.information[kind], value)
        for kind, value in coarse.information.items()
    }
    return coarse._replace(information=information, bounds=bounds), levels
