"""`sweep`: all k1 x k2 trainings of a design at once."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jaxtyping import PyTree

from genbound_jax import devices
from genbound_jax.arrays import check_count
from genbound_jax.design import Design, Key
from genbound_jax.training.chunks import train_in_memory
from genbound_jax.training.program import Program, checked_inputs, make_program


def _stages(key: Key, program: Program, data: PyTree, design: Design, chunk_size: int | None) -> list[PyTree]:
    """What a sweep returns, for each of the program's stops."""
    data, design, _ = checked_inputs(program, data, design)
    whole = train_in_memory(key, program, data, design, chunk_size=chunk_size)
    diverged = np.any(whole.diverged, -1)
    if diverged.any():
        count = f"{diverged.sum()} of {diverged.size} runs"
        warnings.warn(f"{count} diverged. `estimate` gives their outputs the worst loss.", RuntimeWarning, 3)

    def at(stage: int) -> PyTree:
        outputs, summary, _ = jax.tree.map(lambda leaf: leaf[:, :, stage], whole)
        return (outputs, summary) if program.summarize else outputs

    return [at(stage) for stage in range(len(program.stops))]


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
    """Trains every run of a design, and returns its outputs with shape (k1, k2, n, 2, ...).

    Args:
        key: a JAX key or an integer seed. Each run gets its own key from it and from its place in the
            design, so a slice of later masks needs another key than the first ones had.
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
    devices.check_untraced("sweep")
    program = make_program(fit, None, predict, summarize=summarize, held_out=held_out)
    return _stages(key, program, data, design, chunk_size)[0]


def sweep_epochs(
    key: Key,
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
) -> dict[int, PyTree]:
    """Like `sweep`, with a result after each of `epochs`, from one pass of training.

    `init(key, train)` gives the first state and `train_epoch(key, state, train)` the next. With `held_out`
    both get that half as a last argument. Each epoch's outputs have shape (k1, k2, n, 2, ...).

    >>> import genbound_jax as gb
    >>> design = gb.draw_design(0, pool_size=50, n=10, k1=2, k2=4)
    >>> init, predict = lambda key, x: 0.0 * x[0], lambda w, x: x - w
    >>> train_epoch = lambda key, w, x: (w + x.mean()) / 2
    >>> stages = sweep_epochs(0, init, train_epoch, predict, np.arange(50.0), design, epochs=[1, 5])
    >>> list(stages), stages[5].shape
    ([1, 5], (2, 4, 10, 2))
    """
    devices.check_untraced("sweep_epochs")
    for epoch in epochs:
        check_count("An epoch", epoch, 0, 2**31 - 2)
    if not len(epochs) or any(a >= b for a, b in itertools.pairwise(epochs)):
        raise ValueError(f"epochs must be one or more numbers in rising order, but is {list(epochs)}.")
    program = make_program(init, train_epoch, predict, epochs=epochs, summarize=summarize, held_out=held_out)
    return dict(zip(map(int, epochs), _stages(key, program, data, design, chunk_size), strict=True))
