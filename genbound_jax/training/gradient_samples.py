"""The gradient samples that `sgld` tracks, from a batch of m-tuples."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import Array, Float, PyTree

from genbound_jax.arrays import check_count


def _groups(name: str, batch: PyTree, group_size: int) -> tuple[PyTree, int]:
    sizes = {leaf.shape[:1] for leaf in jax.tree.leaves(batch)}
    if len(sizes) != 1 or sizes == {()}:
        raise ValueError(f"Every array of {name} must have the tuples, equally many, on its first axis.")
    count = sizes.pop()[0] // group_size
    if count < 2:
        raise ValueError(
            f"A covariance needs at least 2 samples, but {name} gives {count}. Use a larger batch."
        )
    return jax.tree.map(
        lambda leaf: leaf[: count * group_size].reshape(count, group_size, *leaf.shape[1:]), batch
    ), count


def gradient_samples(
    loss: Callable[[PyTree, PyTree], Float[Array, ""]],
    params: PyTree,
    batch: PyTree,
    held_out: PyTree = None,
    *,
    group_size: int = 1,
    population: int | None = None,
) -> dict[str, Any]:
    """Keyword arguments for the `update` of `sgld`. The gradients are computed only on tracked steps.

    Args:
        loss: `loss(params, batch)`, the mean over a batch of tuples.
        params: the parameters before the step.
        batch: this step's tuples, on the first axis of every array. They give the printed form.
        held_out: tuples of samples that training never sees. They give the valid form.
        group_size: tuples for each gradient sample. Larger groups mean fewer samples, and less memory.
        population: the number of tuples that the batch was drawn from, if drawn without replacement.
    """
    check_count("group_size", group_size, 1)
    gradients = jax.vmap(jax.grad(loss), (None, 0))
    groups, count = _groups("batch", batch, group_size)
    size = len(jax.tree.leaves(batch)[0])
    if population is not None:
        check_count("population", population, size)
    extras = {
        "samples": lambda: gradients(params, groups),
        "sample_scale": (1 - size / population if population else 1) / count,
    }
    if held_out is None:
        return extras
    others, other_count = _groups("held_out", held_out, group_size)
    # The gradient less the held-out mean varies with both batches.
    return extras | {
        "held_out_samples": lambda: gradients(params, others),
        "held_out_scale": 1 / count + 1 / other_count,
    }
