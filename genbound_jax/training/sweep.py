"""`sweep`: all k1 x k2 trainings of a design at once."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from genbound_jax.arrays import allocate, as_masks, as_numbers, check_count
from genbound_jax.design import Design
from genbound_jax.training.chunks import run_chunks
from genbound_jax.training.program import Program, Result, make_program


def _checked(data: PyTree, design: Design) -> tuple[PyTree, Design]:
    masks, indices = as_masks(design.masks), as_numbers(design.indices, "design.indices")
    if masks.ndim != 3 or indices.shape != (len(masks), masks.shape[2], 2) or indices.dtype.kind not in "iu":
        raise ValueError(
            f"A design needs integer indices (k1, n, 2) and masks (k1, k2, n), but has {indices.shape} and "
            f"{masks.shape}."
        )
    data = jax.tree.map(lambda leaf: as_numbers(leaf, "data"), data)
    sizes = {leaf.shape[:1] for leaf in jax.tree.leaves(data)}
    if len(sizes) != 1 or sizes == {()}:
        raise ValueError("Every array of data must have the samples, equally many, on its first axis.")
    ((size,),) = sizes
    if indices.min() < 0 or indices.max() >= size:
        raise ValueError(
            f"The design uses samples {indices.min()} to {indices.max()}, but data has {size}. "
            f"Draw it with pool_size={size}."
        )
    for leaf in jax.tree.leaves(data):
        if (
            leaf.dtype.kind in "iu"
            and (leaf.astype(jax.dtypes.canonicalize_dtype(leaf.dtype), copy=False) != leaf).any()
        ):
            raise ValueError("data holds integers past 32 bits, which JAX would cut short. Renumber them.")
    return data, Design(indices.astype(np.int32), masks.astype(np.uint8))


def _stages(key: Any, program: Program, data: PyTree, design: Design, chunk_size: int | None) -> list[Any]:
    data, design = _checked(data, design)
    k1, k2, _ = design.masks.shape
    whole: Any = None
    for chunk in run_chunks(key, program, data, design, chunk_size=chunk_size):
        if whole is None:
            whole = jax.tree.map(lambda leaf: allocate((k1, k2, *leaf.shape[1:]), leaf.dtype), chunk.result)
        for target, leaf in zip(jax.tree.leaves(whole), jax.tree.leaves(chunk.result), strict=True):
            target[tuple(chunk.runs.T)] = leaf
    if diverged := int(whole.diverged.any(-1).sum()):
        message = f"{diverged} of {k1 * k2} runs diverged. `estimate` gives their outputs the worst loss."
        warnings.warn(message, RuntimeWarning, 3)
    stages: list[Result] = [
        jax.tree.map(lambda leaf, stage=stage: leaf[:, :, stage], whole)
        for stage in range(len(program.stops))
    ]
    return [(stage.outputs, stage.summary) if program.summarize else stage.outputs for stage in stages]


def sweep(
    key: Any,
    fit: Callable[..., PyTree],
    predict: Callable[[PyTree, PyTree], PyTree],
    data: PyTree,
    design: Design,
    *,
    held_out: bool = False,
    summarize: Callable[[PyTree], PyTree] | None = None,
    chunk_size: int | None = None,
) -> Any:
    """Trains every run of a design, and returns its outputs with shape (k1, k2, n, 2, ...).

    Args:
        key: a JAX key or an integer seed. Each run gets its own key from it.
        fit: `fit(key, train) -> state`, a pure JAX function. `train` is `data` at the n training samples.
        predict: `predict(state, samples) -> outputs`, with one output for each sample.
        data: a pytree of arrays with the samples on their first axis.
        design: from `draw_design` or `sample_design`.
        held_out: call `fit(key, train, held_out)`. That half is for tracking; it must not affect training.
        summarize: `summarize(state)` gives further values of each run. The result is then the pair
            (outputs, summaries).
        chunk_size: runs a device at a time. By default it follows from the model and the memory.

    >>> import genbound_jax as gb
    >>> design = gb.draw_design(0, pool_size=50, n=10, k1=2, k2=4)
    >>> sweep(0, lambda key, x: x.mean(), lambda mean, x: x - mean, np.arange(50.0), design).shape
    (2, 4, 10, 2)
    """
    program = make_program(fit, None, predict, summarize=summarize, held_out=held_out)
    return _stages(key, program, data, design, chunk_size)[0]


def sweep_epochs(
    key: Any,
    init: Callable[..., PyTree],
    train_epoch: Callable[..., PyTree],
    predict: Callable[[PyTree, PyTree], PyTree],
    data: PyTree,
    design: Design,
    *,
    epochs: Sequence[int],
    held_out: bool = False,
    summarize: Callable[[PyTree], PyTree] | None = None,
    chunk_size: int | None = None,
) -> dict[int, Any]:
    """Like `sweep`, with a result after each of `epochs`, from one pass of training.

    `init(key, train)` gives the first state and `train_epoch(key, state, train)` the next. With `held_out`
    both get that half as a last argument.
    """
    for epoch in epochs:
        check_count("An epoch", epoch, 0, 2**31 - 2)
    if not len(epochs) or any(a >= b for a, b in itertools.pairwise(epochs)):
        raise ValueError(f"epochs must be one or more numbers in rising order, but is {list(epochs)}.")
    program = make_program(init, train_epoch, predict, epochs=epochs, summarize=summarize, held_out=held_out)
    return dict(zip(map(int, epochs), _stages(key, program, data, design, chunk_size), strict=True))
