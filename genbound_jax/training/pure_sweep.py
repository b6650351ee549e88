"""`sweep` as a pure function."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PyTree, Shaped

from genbound_jax import devices, rewriting
from genbound_jax.design import Design, Key, checked_design, key_words
from genbound_jax.design.swept import read_swept_pool, remember_sweep
from genbound_jax.support.arrays import check_count, diverged_mark, is_traced
from genbound_jax.training import sizing
from genbound_jax.training.digests import data_digests
from genbound_jax.training.program import Place, Shared, check_precision, make_program, places_of, run_inputs
from genbound_jax.training.python_run import Learner
from genbound_jax.training.trainer import Result


def _all_runs(shared: Shared, places: Place, chunk_size: int | None) -> Result:
    """The result of the run at each place. On a CPU, one run is traced and then rewritten."""

    @jax.jit  # The learner is then traced once, though its program is read twice.
    def one_run(place: Place) -> Result:
        return shared.program.run(*run_inputs(shared, place))

    run: Callable[[Place], Result] = one_run
    if devices.on_cpu():
        first_place = jax.tree.map(lambda leaf: leaf[0], places)
        if chunk_size is None and sizing.has_convolutions(jax.make_jaxpr(one_run)(first_place).jaxpr):
            chunk_size = 1
        run = rewriting.rewritten(one_run, rewriting.faster_on_cpu, rewriting.one_matrix_at_a_time)

    if chunk_size is None:
        return jax.vmap(run)(places)
    return jax.lax.map(run, places, batch_size=chunk_size)


def _marked(output: Shaped[Array, "..."], where: Bool[Array, ""]) -> Shaped[Array, "..."]:
    """An output, or else the mark of a run that diverged."""
    mark = diverged_mark(output.dtype) if output.dtype.kind in "iu" else np.nan
    return jnp.where(where, mark, output)


def _read(data: PyTree, given: Design) -> tuple[PyTree, Design]:
    """The aligned data and the checked design. What is amiss in the data is kept for their reports."""
    design = checked_design(given)
    pool = read_swept_pool(data, design, jit=True)
    if is_traced(*jax.tree.leaves(design)):  # Then nothing will link a report to this sweep.
        for note in pool.notes:
            if note.is_serious:
                warnings.warn(note, stacklevel=3)
    elif not is_traced(*jax.tree.leaves(pool.samples)):
        _, data_digest = data_digests(pool.samples, pool.labels)
        remember_sweep(pool, given, outputs=(), data_digest=data_digest)
    was_a_list = isinstance(data, list) and isinstance(pool.samples, tuple)
    return list(pool.samples) if was_a_list else pool.samples, design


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
    """Trains every run of a design, as a pure function that works inside `jit`, `vmap` and `grad`.

    On a CPU, convolutions and pooling are made fast as in `gb.sweep`. That covers the gradients which `fit`
    takes itself, but not a `grad` that you put around the whole sweep.

    Args:
        key: A JAX key or an integer seed. Each run gets its own key from it and from its place in the design.
        fit: `fit(key, train) -> state`, where `train` is `data` at the training samples: n of them, or
            n x per_group with groups. It may close over traced values, such as a learning rate.
        predict: `predict(state, samples) -> outputs`, with one output for each sample.
        data: A pytree of arrays with the samples on their first axis.
        design: The supersamples and masks. If a traced design has an index outside the data, every output is
            marked as that of a run that diverged.
        held_out: Whether to call `fit(key, train, held_out)`. That half must not affect training.
        summarize: `summarize(state)` gives further values of each run.
        chunk_size: How many runs train at a time. By default all do, except that on a CPU the runs of a
            convolutional network train one after another, which is faster there.

    Returns:
        The outputs, with shape (k1, k2, n, 2, ...). With `summarize`, the pair (outputs, summaries).

    Example:
        >>> import genbound_jax as gb
        >>> design = gb.functional.draw_design(0, pool_size=50, n=10, k1=2, k2=4)
        >>> def outputs(shrink):
        ...     fit = lambda key, x: shrink * x.mean()
        ...     return sweep(0, fit, lambda mean, x: x - mean, np.arange(50.0), design)
        >>> jax.vmap(outputs)(jnp.array([0.5, 0.9, 1.0])).shape
        (3, 2, 4, 10, 2)
    """
    if chunk_size is not None:
        check_count("chunk_size", chunk_size, 1)
    program = make_program(Learner(fit, None, predict, summarize=summarize, held_out=held_out))
    data, design = _read(data, design)
    check_precision(program, data)
    k1, k2, _ = design.masks.shape
    places = places_of(design, np.argwhere(np.ones((k1, k2))))
    # Where data and design are constants, XLA would take each run's samples while it compiles, and slowly.
    places = jax.lax.optimization_barrier(places)

    result = _all_runs(Shared(key_words(key), program, data), places, chunk_size)
    # The axis of the one stage goes, and that of the runs becomes (k1, k2).
    outputs, summary, _ = jax.tree.map(lambda leaf: leaf.reshape(k1, k2, *leaf.shape[2:]), result)

    samples = design.used_samples
    if is_traced(samples):  # JAX would quietly take the nearest sample that there is.
        pool_size = len(jax.tree.leaves(data)[0])
        is_outside = (samples < 0) | (samples >= pool_size)
        outputs = jax.tree.map(functools.partial(_marked, where=jnp.any(is_outside)), outputs)
    return (outputs, summary) if summarize else outputs
