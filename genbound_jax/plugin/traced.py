"""`estimate` as a pure function, whose pass over the tuples can go inside `jit`, `vmap` and `grad`."""

from __future__ import annotations

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from genbound_jax import devices, rewriting
from genbound_jax.core.custom import CustomBounds
from genbound_jax.counting.fold import TileSummary, fold_tiles
from genbound_jax.counting.means import Means, Recipe, means_by_levels
from genbound_jax.counting.source import NONE_VALID, Source
from genbound_jax.counting.tile import TileCounter, TileInput, mask_sides
from genbound_jax.counting.tuples import Tuples, rotations, tiling_of_all, tiling_of_list
from genbound_jax.design import Design
from genbound_jax.losses.findings import Findings
from genbound_jax.losses.masked_runs import MaskedRuns
from genbound_jax.losses.recipe import TupleLosses
from genbound_jax.plugin.point import (
    Extent,
    PlugInEstimate,
    checked_losses,
    listed_tuples,
    plug_ins,
    recipe_of,
)
from genbound_jax.reading.alignment import aligned_runs
from genbound_jax.support.arrays import ArrayInput


class _Scanned(NamedTuple):
    """What the traced pass gives for one source.

    Attributes:
        means: by the number of levels of each grid that was counted.
        binary: whether the losses are booleans.
        sound: false if a loss was NaN, or outside its range and not clipped.
    """

    means: dict[int, Means]
    binary: bool
    sound: Bool[Array, ""]


def _scan(source: Source, masked: MaskedRuns, recipe: Recipe, tuples: Tuples | None) -> _Scanned:
    """The means over `tuples`, or over all. Losses are taken to be 0/1 where they are booleans."""
    losses_of = source.traced()
    satisfied_of = source.validity.source.traced() if source.validity else None
    one_tuple = jnp.arange(source.m).reshape(1, 1, -1)
    binary = jax.eval_shape(lambda rows: losses_of(rows), one_tuple).dtype == bool
    if binary:
        recipe = recipe.on_grid(None)
    n, m, size = source.n, source.m, source.tile_size(recipe.levels)
    if tuples is None and source.by_first_row:
        tuples = np.concatenate(list(rotations(n)))
    tiling = tiling_of_all(n, m, size) if tuples is None else tiling_of_list(tuples[:, :m], size)
    if tiling is None:
        raise ValueError(
            f"About 10^{math.log10(math.perm(n, m)):.0f} tuples of m = {m} from n = {n} are too many to "
            "count. Give `tuples` a sample from gb.functional.sample_tuples."
        )
    counter = TileCounter(recipe, source.k1, source.k2)
    sides = jnp.asarray(mask_sides(masked.masks))

    @jax.checkpoint  # A gradient counts each tile again, and so keeps none of them.
    def summarize(number: Int[Array, ""]) -> TileSummary:
        tile = tiling.tile(number)
        satisfied = satisfied_of(tile.where) if satisfied_of else None
        found = counter.count(TileInput(losses_of(tile.where), sides[..., tile.first], tile.valid, satisfied))
        return TileSummary(found.sums.over_lines(), jax.lax.stop_gradient(found.peaks))

    if devices.on_cpu():  # A user's loss or bound can factorize matrices.
        summarize = rewriting.rewritten(summarize, rewriting.one_matrix_at_a_time)
    # Zeros like a real tile's sums vary over the devices of a `shard_map` as the loop's own do.
    sums, peaks, *_ = fold_tiles(summarize, 0, tiling.tiles, like=summarize(jnp.int32(0)))
    totals = sums.holding(sums.values.rounded + sums.values.lost).tree()
    in_range = source.loss_range.clip | (totals.outside == 0)
    counted = source.distinct_tuples if tuples is None else len(tuples)
    return _Scanned(means_by_levels(totals, counted, recipe), binary, in_range & ~jnp.isnan(peaks).any())


def estimate(
    masks: Design | ArrayInput,
    losses: TupleLosses,
    *,
    tuples: str | ArrayInput = "all",
    pool: str = "none",
    estimator: str = "plugin",
    bounds: str = "core",
    custom_bounds: CustomBounds | None = None,
    grid: int | None = None,
) -> PlugInEstimate:
    """The risks, informations and plug-in bounds of `gb.estimate`, as a pytree of scalars.

    Where `gb.estimate` would refuse a value, such as a loss outside its range, and that value is traced,
    every number of the result is NaN. Only losses that are booleans count as 0/1, and so have `variance`.

    Args:
        masks: the design, or its masks, with shape (k2, n) or (k1, k2, n).
        losses: from `gb.tuple_losses`, `gb.stored_losses` or `gb.mixture`.
        tuples: "all", or an array (count, m) such as `sample_tuples` gives.
        pool: add count tables over "supersamples", over "all" tuples too, or over "none".
        estimator: "plugin", or "reference", which stays above the gap even with unbalanced masks.
        bounds: "core" for four bounds, or "all" for every one that count tables give.
        custom_bounds: by name, each a `bounds.Bound`, or a function of `bounds.Tables` whose mean is one.
        grid: the number of levels for losses that are not booleans. By default each bound is the
            tighter of those on 2 and on 5 levels.

    >>> import genbound_jax as gb
    >>> masks = np.array([[0, 1], [1, 0]])
    >>> def gap(test_loss):
    ...     losses = gb.stored_losses(train=jnp.zeros((2, 2)), test=jnp.full((2, 2), test_loss))
    ...     return estimate(masks, losses).gap
    >>> jax.jit(jax.vmap(gap))(jnp.array([0.25, 0.5])).tolist()
    [0.25, 0.5]
    """
    recipe = recipe_of(pool, estimator, bounds, custom_bounds, grid)
    losses = checked_losses(losses)
    bits = masks.masks if isinstance(masks, Design) else aligned_runs(masks, losses.outputs)
    masked = MaskedRuns(bits, traced=True)
    bound_loss = losses.bound_to(masked)
    sources, findings = bound_loss.parts, Findings()
    if isinstance(tuples, str) and tuples == "all":
        listed = None
    elif np.isscalar(tuples):
        raise ValueError(
            f"Here tuples must be 'all' or an array, but is {tuples!r}. Draw a sample with "
            "gb.functional.sample_tuples."
        )
    else:
        listed = listed_tuples(tuples, sources, masked, findings)

    parts = [_scan(source, masked, recipe, listed) for _, source in sources]
    for part in parts:
        findings.require(part.means[min(part.means)].valid_share > 0, lambda: NONE_VALID)
    binary = all(part.binary for part in parts)
    result, _ = plug_ins(sources, [part.means for part in parts], recipe, binary=binary)
    loss_range = sources[0].source.loss_range
    n = masks.n if isinstance(masks, Design) else masked.n
    m = max(source.m for _, source in sources)
    result = result._replace(extent=Extent(n, m, losses.thresholds, (loss_range.low, loss_range.high)))

    sound = bound_loss.sound & findings.sound & jnp.stack([part.sound for part in parts]).all()
    # A product, unlike a choice, makes the gradients NaN too.
    return jax.tree.map(lambda value: value * jnp.where(sound, 1.0, jnp.nan), result)
