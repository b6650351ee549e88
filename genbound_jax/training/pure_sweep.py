"""`sweep` as a pure function."""

from __future__ import annotations

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree, Shaped

from genbound_jax.design import Design, Key, key_words
from genbound_jax.support.arrays import check_count, diverged_mark, is_traced
from genbound_jax.training.program import Place, Shared, checked_inputs, make_program, one_run


def sweep(
    key: Key,
    fit: Callable[..., PyTree],
    predict: Callable[[PyTree, PyTree], PyTree],
    data: PyTree,
    design: Design,
    *,
    held_out: bool = False,
    summarize: Callable[[PyTree], PyTree] | None = None,
    chunk_size: int | None = None,
) -> PyTree:
    """`gb.sweep` in one `vmap`: the outputs of every run, with shape (k1, k2, n, 2, ...).

    The arguments are those of `gb.sweep`. `fit` may close over traced values, such as a learning rate.
    `chunk_size` trains that many runs at a time, to save memory; by default all train at once. If a traced
    design has an index outside the data, every output is marked as that of a run that diverged.

    >>> import genbound_jax as gb
    >>> design = gb.functional.draw_design(0, pool_size=50, n=10, k1=2, k2=4)
    >>> def outputs(shrink):
    ...     fit = lambda key, x: shrink * x.mean()
    ...     return sweep(0, fit, lambda mean, x: x - mean, np.arange(50.0), design)
    >>> jax.vmap(outputs)(jnp.array([0.5, 0.9, 1.0])).shape
    (3, 2, 4, 10, 2)
    """
    program = make_program(fit, None, predict, summarize=summarize, held_out=held_out)
    data, design, pool_size = checked_inputs(program, data, design)
    k1, k2, n = design.masks.shape
    runs = np.argwhere(np.ones((k1, k2))).astype(np.int32)
    places = Place(runs, design.indices[runs[:, 0]], design.masks.reshape(-1, n))
    run = functools.partial(one_run, Shared(key_words(key), program, data))
    if chunk_size is None:
        result = jax.vmap(run)(places)
    else:
        check_count("chunk_size", chunk_size, 1)
        result = jax.lax.map(run, places, batch_size=chunk_size)
    outputs, summary, _ = jax.tree.map(lambda leaf: leaf.reshape(k1, k2, *leaf.shape[2:]), result)

    if is_traced(design.indices):  # JAX would quietly take the nearest sample that there is.
        outside = ((design.indices < 0) | (design.indices >= pool_size)).any()

        def spoiled(leaf: Shaped[Array, "..."]) -> Shaped[Array, "..."]:
            return jnp.where(outside, diverged_mark(leaf.dtype) if leaf.dtype.kind in "iu" else np.nan, leaf)

        outputs = jax.tree.map(spoiled, outputs)
    return (outputs, summary) if summarize else outputs
