"""From the functions or the estimator that a user gives a sweep, to its trainer."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import jax
from jaxtyping import PyTree

from genbound_jax.design import Design, Key
from genbound_jax.reading.parts import as_jax_data, as_parts, check_positions, count_samples
from genbound_jax.support.arrays import check_count
from genbound_jax.training.chunks import Mapped
from genbound_jax.training.estimator_methods import Estimator, MethodChoices, is_estimator
from genbound_jax.training.estimators import functions_of
from genbound_jax.training.program import check_precision, make_program
from genbound_jax.training.python_run import Learner
from genbound_jax.training.tracing import JIT_FALSE
from genbound_jax.training.trainer import Trainer

Function = Callable[..., PyTree]


def checked_epochs(epochs: Sequence[int]) -> tuple[int, ...]:
    """The epochs after which a learner gives outputs."""
    for epoch in epochs:
        check_count("An epoch", epoch, 0, 2**31 - 2)
    if not len(epochs) or any(a >= b for a, b in itertools.pairwise(epochs)):
        raise ValueError(f"epochs must be one or more numbers in rising order, but is {list(epochs)}.")
    return tuple(map(int, epochs))


def checked_function(name: str, function: object) -> Function:
    """Refuses what cannot be called."""
    if not callable(function):
        raise ValueError(f"`{name}` must be a function, but is {function!r:.60}.")
    return function


def fit_and_predict(
    fit: Function | Estimator,
    predict: Function | str | None,
    data: PyTree,
    reads: MethodChoices | None = None,
) -> tuple[Function, Function]:
    """The two functions of a learner, which an estimator does not need written."""
    if is_estimator(fit):
        return functions_of(fit, predict, as_parts(data), reads)
    return checked_function("fit", fit), checked_function("predict", predict)


def jax_data(data: PyTree) -> PyTree:
    """The data as arrays of numbers. Any other data needs a learner in Python."""
    try:
        return as_jax_data(data)
    except ValueError as error:
        raise ValueError(f"{error} {JIT_FALSE}") from None


def mapped_trainer(
    key: Key, learner: Learner, data: PyTree, design: Design, chunk_size: int | None
) -> Mapped:
    """The trainer of a JAX learner, once it is sure that JAX can trace it."""
    if chunk_size is not None:
        check_count("chunk_size", chunk_size, 1)
    program, data = make_program(learner), jax_data(data)
    check_positions(count_samples(tuple(jax.tree.leaves(data))), design.used_samples)
    check_precision(program, data)
    trainer = Mapped(key, program, data, design, chunk_size=chunk_size)
    trainer.check_room()
    return trainer


def looped_trainer(key: Key, learner: Learner, data: PyTree, _: Design, chunk_size: int | None) -> Trainer:
    """The trainer of any Python learner."""
    from genbound_jax.training.looped import Looped  # A sweep in JAX need not wait for joblib.

    if chunk_size is not None:
        check_count("chunk_size", chunk_size, 1)
    if jax.distributed.is_initialized() and jax.process_count() > 1:
        raise ValueError(
            "With `jit=False`, one process hands out the runs, but JAX has joined several. "
            "Start one, and spread the runs with joblib's Dask back end."
        )
    return Looped(key, learner, data, chunk_size=chunk_size)
