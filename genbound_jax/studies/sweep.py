"""`sweep`: all k1 x k2 trainings of a design at once."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jaxtyping import PyTree

from genbound_jax import devices
from genbound_jax.design import Design, Key, checked_design, key_words
from genbound_jax.design.swept import read_swept_pool, remember_sweep
from genbound_jax.runs.record import Identity, Kind, Record
from genbound_jax.storage.folders import Folder, checked_folder
from genbound_jax.studies.cells import Cell
from genbound_jax.studies.runner import Plan, trained
from genbound_jax.training import learners
from genbound_jax.training.estimator_methods import Estimator, is_estimator
from genbound_jax.training.learners import Function, checked_function
from genbound_jax.training.progress import check_progress
from genbound_jax.training.python_run import Learner


def _by_epoch(results: PyTree, epochs: Sequence[int]) -> PyTree:
    """The results in a dict by epoch, if the learner has epochs."""

    def at(stage: int) -> PyTree:
        return jax.tree.map(lambda leaf: leaf[:, :, stage], results)

    return {epoch: at(stage) for stage, epoch in enumerate(epochs)} if epochs else results


def _sweep(
    key: Key,
    learner: Learner,
    data: PyTree,
    design: Design,
    jit: bool,
    chunk_size: int | None,
    out: Folder | None,
    trust_runs: bool,
    progress: bool | None,
) -> PyTree:
    """What a sweep returns, from a plan with one cell."""
    check_progress(progress)
    given, design, folder = design, checked_design(design), checked_folder(out, Kind.SWEEP)
    try:
        pool = read_swept_pool(data, design, jit=jit)
    except ValueError:
        if jit:
            learners.jax_data(data)  # If that is the cause, this names the remedy.
        raise
    make_trainer = learners.mapped_trainer if jit else learners.looped_trainer
    trainer = make_trainer(key, learner, pool.samples, design, chunk_size)
    epochs = learner.epochs if learner.train_epoch else ()
    identity = Identity(key=tuple(key_words(key).tolist()), epochs=epochs)
    labels = None if pool.labels is None else pool.labels[design.indices]
    record = Record(kind=Kind.SWEEP, identity=identity, labels=labels, notes=pool.notes)
    cell = Cell(None, design, record, lambda: trainer).kept_in(folder)
    plan = Plan([cell], [folder] if folder else [], trust_runs=trust_runs, progress=progress)
    with trained(plan) as (stores, full):
        (number,) = full
        outputs, summary, diverged = trainer.restore(stores[number].read())

    runs = design.masks[..., 0].size
    if lost := np.reshape(diverged, (runs, -1)).any(1).sum():
        count = f"{lost} of {runs} runs"
        warnings.warn(f"{count} diverged. `estimate` gives their outputs the worst loss.", RuntimeWarning, 3)
    remember_sweep(pool, given, _by_epoch(outputs, epochs))
    return _by_epoch((outputs, summary) if learner.summarize else outputs, epochs)


def sweep(
    key: Key,
    fit: Function | Estimator,
    predict: Function | str | None,
    data: PyTree,
    design: Design,
    *,
    held_out: bool = False,
    summarize: Callable[[PyTree], PyTree] | None = None,
    chunk_size: int | None = None,
    jit: bool = True,
    out: Folder | None = None,
    trust_runs: bool = False,
    progress: bool | None = None,
) -> PyTree:
    """Trains every run of a design, and returns its outputs with shape (k1, k2, n, 2, ...).

    Each run of a Python learner gets a fresh copy of all that its code reaches. The one exception is a list
    to which the learner only appends, when it trains in this process. A value of more than 16 MB is no
    longer copied once a run has left it unchanged. What cannot be pickled, or is too large to copy, is
    shared and watched: if runs change it, and that changes their results, the learner is refused.
    Attributes that a run sets on an installed library are neither copied nor watched.

    The files that a run opens from Python are all seen. Of those that compiled code or a child process
    opens, a sweep finds what is written near the working folder, and what is read if the learner holds the
    whole path as a text. joblib's threading back end trains one run at a time, and its multiprocessing back
    end is refused.

    A later `estimate` in this process finds the sweep's notes on the data, such as on copies of samples. To
    keep them for longer, give `out`, and measure that folder.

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
        jit: False takes any Python, and runs it on all cores through joblib. `fit` then gets an integer
            seed for its key, and `data` may hold data frames, sparse matrices and lists. `fit` may also be a
            scikit-learn estimator, with `predict` None or the name of one of its methods. Each run gets its
            own copy of the samples, and seeded generators in `random`, NumPy and PyTorch. A learner that
            carries state from run to run, such as a global model that is trained in place, is refused.
        out: a folder that keeps finished runs. The same call resumes it, and a larger k1 or k2 adds to it.
            It is refused if the key, the data or the learner has changed. To find out, one stored run of a
            learner with `jit=False` is trained again. Without it, a sweep that fails after a minute or
            more saves its finished runs in a temporary folder, which the error names.
        trust_runs: keep the runs in `out` though the key, the data or the learner has changed, and train
            none of them again.
        progress: whether to show a bar. By default there is one in terminals and notebooks.

    Returns:
        What `predict` returns, with the axes (k1, k2, n, 2) in place of the samples: the supersample, the
        mask, the row and the column. Summaries have the axes (k1, k2) first.

    >>> import genbound_jax as gb
    >>> design = gb.draw_design(0, pool_size=50, n=10, k1=2, k2=4)
    >>> sweep(0, lambda key, x: x.mean(), lambda mean, x: x - mean, np.arange(50.0), design).shape
    (2, 4, 10, 2)
    """
    devices.check_untraced("sweep")
    if is_estimator(fit) and jit:
        raise ValueError(f"JAX cannot trace an estimator such as {type(fit).__name__}. Pass `jit=False`.")
    if is_estimator(fit) and held_out:
        raise ValueError("An estimator has no use for the held-out half. Leave `held_out` out.")
    fit, predict = learners.fit_and_predict(fit, predict, data)
    learner = Learner(fit, None, predict, summarize=summarize, held_out=held_out)
    return _sweep(key, learner, data, design, jit, chunk_size, out, trust_runs, progress)


def sweep_epochs(
    key: Key,
    init: Function,
    train_epoch: Function,
    predict: Callable[[PyTree, PyTree], PyTree],
    data: PyTree,
    design: Design,
    *,
    epochs: Sequence[int],
    held_out: bool = False,
    summarize: Callable[[PyTree], PyTree] | None = None,
    chunk_size: int | None = None,
    jit: bool = True,
    out: Folder | None = None,
    trust_runs: bool = False,
    progress: bool | None = None,
) -> dict[int, PyTree]:
    """Like `sweep`, with a result after each of `epochs`, from one pass of training.

    Args:
        key: a JAX key or an integer seed. Each epoch of each run gets its own key from it.
        init: `init(key, train) -> state` gives the first state.
        train_epoch: `train_epoch(key, state, train) -> state` gives the next one.
        predict: `predict(state, samples) -> outputs`, with one output for each sample.
        data: a pytree of arrays with the samples on their first axis.
        design: from `draw_design` or `sample_design`.
        epochs: the numbers of epochs after which to predict, in rising order. 0 stands for the first state.
        held_out: give `init` and `train_epoch` the held-out half as a last argument, for tracking only.
        summarize: `summarize(state)` gives further values of each run at each of `epochs`.
        chunk_size: runs a device at a time.
        jit: False takes any Python, as in `sweep`.
        out: a folder that keeps finished runs, as in `sweep`.
        trust_runs: keep the runs in `out` whatever has changed, as in `sweep`.
        progress: whether to show a bar.

    Returns:
        For each epoch, what `sweep` returns: outputs of shape (k1, k2, n, 2, ...).

    >>> import genbound_jax as gb
    >>> design = gb.draw_design(0, pool_size=50, n=10, k1=2, k2=4)
    >>> init, predict = lambda key, x: 0.0 * x[0], lambda w, x: x - w
    >>> train_epoch = lambda key, w, x: (w + x.mean()) / 2
    >>> stages = sweep_epochs(0, init, train_epoch, predict, np.arange(50.0), design, epochs=[1, 5])
    >>> list(stages), stages[5].shape
    ([1, 5], (2, 4, 10, 2))
    """
    devices.check_untraced("sweep_epochs")
    for name, function in {"init": init, "train_epoch": train_epoch, "predict": predict}.items():
        checked_function(name, function)
    learner = Learner(init, train_epoch, predict, learners.checked_epochs(epochs), summarize, held_out)
    return _sweep(key, learner, data, design, jit, chunk_size, out, trust_runs, progress)
