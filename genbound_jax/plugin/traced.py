"""`estimate` as a pure function."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from genbound_jax.core.custom import CustomBounds
from genbound_jax.counting.means import mix, over_valid
from genbound_jax.counting.scan import scan
from genbound_jax.counting.screening import NONE_VALID
from genbound_jax.design import Design
from genbound_jax.losses.findings import Findings
from genbound_jax.losses.masked_runs import MaskedRuns
from genbound_jax.losses.recipe import TupleLosses
from genbound_jax.plugin.point import (
    Extent,
    PlugInEstimate,
    checked_losses,
    listed_tuples,
    point_estimate,
    recipe_of,
    tightest,
)
from genbound_jax.reading.alignment import aligned_runs
from genbound_jax.support.arrays import ArrayInput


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

    parts = []
    for _, source in sources:
        parts.append(scan(source, masked.masks, recipe, None if listed is None else listed[:, : source.m]))
    weights = [weight for weight, _ in sources]
    loss_range = sources[0].source.loss_range
    binary = all(part.binary for part in parts)

    estimates = {}
    for levels in (2,) if binary else recipe.grids:
        of_parts = [part.on_grid(levels) for part in parts]
        for each in of_parts:
            findings.require(each.valid_share > 0, lambda: NONE_VALID)
        means = mix(over_valid(weights, of_parts), of_parts)
        estimates[levels] = point_estimate(means, recipe, loss_range, binary=binary)
    result, _ = tightest(estimates, loss_range)
    n = masks.n if isinstance(masks, Design) else masked.n
    m = max(source.m for _, source in sources)
    result = result._replace(extent=Extent(n, m, losses.thresholds, (loss_range.low, loss_range.high)))

    sound = bound_loss.sound & findings.sound & jnp.stack([part.sound for part in parts]).all()
    # A product, unlike a choice, makes the gradients NaN too.
    return jax.tree.map(lambda value: value * jnp.where(sound, 1.0, jnp.nan), result)
