"""The gradient samples that `sgld` tracks, from a batch of m-tuples."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypedDict

import jax
from jaxtyping import Array, Float, PyTree, Shaped

from genbound_jax.support.arrays import check_count


class Tracking(TypedDict, total=False):
    """Keyword arguments for the `update` of `sgld`. Functions pass through optax's wrappers untouched."""

    samples: Callable[[], PyTree]
    sample_scale: float
    held_out_samples: Callable[[], PyTree]
    held_out_scale: float
    all_params: Callable[[], PyTree]


def _size(name: str, batch: PyTree) -> int:
    """The number of tuples in a batch."""
    sizes = {leaf.shape[:1] for leaf in jax.tree.leaves(batch)}
    if len(sizes) != 1 or sizes == {()}:
        raise ValueError(f"Every array of {name} must have the tuples, equally many, on its first axis.")
    return sizes.pop()[0]


def _groups(name: str, batch: PyTree, group_size: int) -> tuple[PyTree, int]:
    """The batch in whole groups, and their number."""
    count = _size(name, batch) // group_size
    if count < 2:
        raise ValueError(
            f"A covariance needs at least 2 samples, but {name} gives {count}. Use a larger batch."
        )

    def grouped(leaf: Shaped[Array, "tuples ..."]) -> Shaped[Array, "count group_size ..."]:
        return leaf[: count * group_size].reshape(count, group_size, *leaf.shape[1:])

    return jax.tree.map(grouped, batch), count


def gradient_samples(
    loss: Callable[[PyTree, PyTree], Float[Array, ""]],
    params: PyTree,
    batch: PyTree,
    held_out: PyTree = None,
    *,
    group_size: int = 1,
    population: int | None = None,
) -> Tracking:
    """Keyword arguments for the `update` of `sgld`. The gradients are computed only on tracked steps.

    Args:
        loss: `loss(params, batch)`, the mean over a batch of tuples.
        params: the parameters before the step, with any that a mask hides from `sgld`.
        batch: this step's tuples, as arrays of shape (tuples, ...). They give the printed form.
        held_out: tuples of samples that training never sees, in the same layout. They give the valid form.
        group_size: tuples for each gradient sample. Larger groups mean fewer samples, and less memory.
        population: the number of tuples that the batch was drawn from, if drawn without replacement.

    Returns:
        A dict. Its samples are functions that return a pytree like `params`, with shape
        (tuples // group_size, ...) for a leaf of shape (...).

    >>> import jax.numpy as jnp
    >>> tracking = gradient_samples(lambda w, x: (w * x).mean(), 1.0, jnp.arange(4.0), group_size=2)
    >>> tracking["samples"]().tolist(), tracking["sample_scale"]
    ([0.5, 2.5], 0.5)
    """
    check_count("group_size", group_size, 1)
    gradients = jax.vmap(jax.grad(loss), (None, 0))
    groups, count = _groups("batch", batch, group_size)
    undrawn_share = 1.0
    if population is not None:
        size = _size("batch", batch)
        check_count("population", population, size)
        undrawn_share = 1 - size / population
    tracking = Tracking(samples=lambda: gradients(params, groups), sample_scale=undrawn_share / count)
    if held_out is None:
        return tracking

    held_out_groups, held_out_count = _groups("held_out", held_out, group_size)
    tracking["held_out_samples"] = lambda: gradients(params, held_out_groups)
    # The gradient less the held-out mean varies with both batches.
    tracking["held_out_scale"] = 1 / count + 1 / held_out_count
    # A mask hides some parameters from `update`, which must see that they stay frozen.
    tracking["all_params"] = lambda: params
    return tracking
