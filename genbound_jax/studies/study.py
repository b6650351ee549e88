"""`study`: learners x hyper-parameters x n, on shared designs, into one folder."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import json
from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import PyTree, Shaped

from genbound_jax import devices
from genbound_jax.design import Design, Key, draw_design, key_words
from genbound_jax.estimation.estimate import estimate
from genbound_jax.exports.collection import Reports
from genbound_jax.exports.results import Sample, write_results
from genbound_jax.losses.builtin import builtin
from genbound_jax.losses.describe import tuple_losses
from genbound_jax.plugin.point import recipe_of
from genbound_jax.report import Report, as_params
from genbound_jax.storage.files import Arrays
from genbound_jax.storage.store import FolderStore
from genbound_jax.studies.cells import PlannedCell, carry_out, runs_done
from genbound_jax.studies.grid import GivenLearner, variants
from genbound_jax.studies.keeping import Keeping, WantedCell, held_study
from genbound_jax.studies.measure import by_epoch
from genbound_jax.studies.tuning import Trainers
from genbound_jax.support.arrays import ArrayInput, check_count, check_m
from genbound_jax.training import python_data
from genbound_jax.training.learners import Folder, checked_epochs, on_first_host
from genbound_jax.training.progress import check_progress, progress_bar
from genbound_jax.training.trainer import Trainer

Labels = Shaped[np.ndarray, " samples"]
_RECIPE = {
    name: inspect.signature(estimate).parameters[name].default
    for name in inspect.signature(recipe_of).parameters
}
Loss = str | Callable[..., ArrayLike]


def _keywords(function: Callable[..., object]) -> set[str]:
    parameters = inspect.signature(function).parameters.values()
    keywords = {each.name for each in parameters if each.kind == each.KEYWORD_ONLY}
    return keywords - {"m", "members", "name", "params"}


class _Measure:
    """A loss, with the options of `tuple_losses` and `estimate`, checked as far as can be before training."""

    def __init__(
        self, loss: Loss, m: int | None, labels: Labels | None, options: Mapping[str, PyTree]
    ) -> None:
        of_loss, of_estimate = _keywords(tuple_losses), _keywords(estimate)
        if unknown := sorted(options.keys() - of_loss - of_estimate):
            raise ValueError(
                f"study has no argument {', '.join(unknown)}. Hyper-parameters go in `params`, and the "
                f"options of measuring are {', '.join(sorted(of_loss | of_estimate))}."
            )
        if isinstance(options.get("grid"), Mapping):
            raise ValueError(
                "`grid` is a number of loss levels. Give a grid of hyper-parameters as `params`."
            )
        self.reads = None if callable(loss) else builtin(loss).reads
        if labels is None and self.reads not in (None, "views"):
            raise ValueError(
                f"The {loss} loss needs labels: a number or text for each sample, with none missing. "
                "Give `data` as (x, y) with y of shape (samples,), or give `labels`."
            )
        self._loss, self._labels = loss, labels
        self._of_loss = {name: options[name] for name in options.keys() & of_loss}
        self._of_estimate = {name: options[name] for name in options.keys() & of_estimate}
        recipe_of(**{name: options.get(name, default) for name, default in _RECIPE.items()})
        self.m = int(m or 0) if callable(loss) else builtin(loss).checked_m(m)
        tuple_losses(loss, None, labels, m=m, **self._of_loss)

    def notes(self) -> Arrays:
        """What `genbound estimate` should measure unless told otherwise."""
        given = {name: value for name, value in self._of_loss.items() if value is not None}
        if callable(self._loss) or not all(map(np.isscalar, given.values())):
            return {}
        return {
            "loss": np.array(self._loss),
            "m": np.array(self.m or 0),  # 0 stands for n.
            "loss_options": np.array(json.dumps(as_params(given))),
        }

    def _needs_labels(self) -> bool:
        if not callable(self._loss):
            return True
        try:
            inspect.signature(self._loss).bind(None, None)
        except TypeError:
            return "where" in self._of_loss
        return True

    def __call__(self, trainer: Trainer, store: FolderStore) -> list[Report]:
        has_labels = self._labels is not None and self._needs_labels()
        labels = self._labels[store.design.indices] if self._labels is not None and has_labels else None
        reports = []
        for epoch, arrays in by_epoch(store, store.read()).items():
            outputs = trainer.restore(arrays).outputs
            if self.reads and isinstance(outputs, Mapping | tuple | list):
                outputs = _only_output(outputs, self.reads)
            losses = tuple_losses(self._loss, outputs, labels, m=self.m, **self._of_loss)
            reports.append(
                dataclasses.replace(estimate(store.design, losses, **self._of_estimate), epoch=epoch)
            )
        return reports


def _only_output(outputs: PyTree, reads: str) -> ArrayInput:
    """The array that a built-in loss reads, by its key in an input file."""
    keys = {"classes": ("logits", "predictions"), "scores": ("scores",)}.get(reads, ("embeddings",))
    for key in keys if isinstance(outputs, Mapping) else ():
        if key in outputs:
            return outputs[key]
    raise ValueError(f"This loss needs predict to return one array, or a dict with {' or '.join(keys)}.")


def _pool_size(data: PyTree) -> int:
    sizes = python_data.sizes(data)
    if sizes == {()}:  # It may be a pytree that only JAX knows.
        sizes = python_data.sizes(tuple(jax.tree.leaves(data)))
    return python_data.check_pool(sizes, None)


def _checked_labels(labels: ArrayInput | None, data: PyTree, pool_size: int) -> Labels | None:
    if labels is None:
        return python_data.labels_in(data)
    array = python_data.plain_array(labels, "labels")
    if array.shape != (pool_size,):
        raise ValueError(
            f"`labels` needs one for each of the {pool_size} samples, but has shape {array.shape}."
        )
    return array


def _planned(
    cell: WantedCell, store: FolderStore, measure: _Measure, shown_labels: Labels | None
) -> PlannedCell:
    def describe(index: int) -> Sample:
        return Sample(index=index, label="" if shown_labels is None else str(shown_labels[index]))

    return PlannedCell(
        name=cell.variant.name,
        params=cell.variant.shown,
        m=measure.m or 0,
        store=store,
        trainer=lambda: cell.trainer,
        measure=functools.partial(measure, cell.trainer),
        describe=None if shown_labels is None else describe,
    )


def study(
    key: Key,
    learners: GivenLearner | Mapping[str, GivenLearner],
    data: PyTree,
    *,
    loss: Loss,
    n: int | Sequence[int],
    params: Mapping[str, object] | None = None,
    m: int | None = None,
    labels: ArrayInput | None = None,
    k1: int = 5,
    k2: int = 40,
    antithetic: bool = True,
    epochs: Sequence[int] | None = None,
    jit: bool = True,
    chunk_size: int | None = None,
    out: Folder | None = None,
    trust_runs: bool = False,
    progress: bool | None = None,
    show_samples: bool = False,
    **options: object,
) -> Reports:
    """Sweeps and measures every learner, with each of its hyper-parameters, at each n.

    All share the design of each n, so their reports can be compared in pairs.

    Args:
        key: a JAX key or an integer seed, for the designs and the training.
        learners: one learner, or a dict of them by name. Each is a scikit-learn estimator, a pair
            (fit, predict) as `sweep` takes them, or with `epochs` a triple (init, train_epoch, predict).
        data: the pool, with the samples on the first axis of each array.
        loss: a built-in name, or a function of one tuple, as in `tuple_losses`.
        n: the sizes of the training set.
        params: a list of values for each hyper-parameter, or a dict of values by name. A learner gets
            every combination of those that it takes, as keyword arguments or through `set_params`.
        m: the size of a tuple, where the loss does not fix it.
        labels: shape (samples,). By default the y of data (x, y), or a dict's "labels".
        k1, k2, antithetic: as in `draw_design`.
        epochs: as in `sweep_epochs`. There is a report for each.
        jit: False for functions that are not pure JAX. Estimators never need it.
        out: a folder that keeps the runs and `results.json`. The same call resumes it, and more learners,
            values, n, k1 or k2 add to it.
        chunk_size, trust_runs, progress: as in `sweep`.
        show_samples: copy the labels of the most memorised samples into `results.json` and the page.
        options: any other keyword of `tuple_losses` or `estimate`.

    Returns:
        The reports, by learner, then by hyper-parameters, then by n, each with its `name` and `params`.

    >>> x = np.random.default_rng(0).normal(size=100)
    >>> fit = lambda key, train, shrink: shrink * train[0].mean()
    >>> learner = (fit, lambda mean, samples: samples[0] > mean)
    >>> params = {"shrink": [0.0, 1.0]}
    >>> reports = study(0, {"mean": learner}, (x, x > 0), loss="zero_one", n=10, params=params)
    >>> [(report.name, report.params["shrink"], report.test_risk > 0) for report in reports]
    [('mean', 0.0, False), ('mean', 1.0, True)]
    """
    devices.check_untraced("study")
    check_progress(progress)
    data = python_data.as_parts(data)
    pool_size = _pool_size(data)
    labels = _checked_labels(labels, data, pool_size)
    measure = _Measure(loss, m, labels, options)
    sizes = sorted(set(np.ravel(n).tolist()))
    check_count("The number of values of `n`", len(sizes), 1)
    designs: dict[int, Design] = {
        size: draw_design(key, pool_size=pool_size, n=size, k1=k1, k2=k2, antithetic=antithetic)
        for size in sizes
    }
    check_m(measure.m or 1, sizes[0])
    stops = () if epochs is None else checked_epochs(epochs)
    every = variants(learners, params)
    trainers = Trainers(key, data, every, epochs=stops, jit=jit, reads=measure.reads, chunk_size=chunk_size)

    config = {"key": key_words(key).tolist(), "pool_size": pool_size, "n": sizes}
    config |= as_params({"k1": k1, "k2": k2, "antithetic": antithetic, "loss": loss} | options)
    wanted = [
        WantedCell(variant, designs[size], trainers.of(variant, designs[size]))
        for variant in every
        for size in sizes
    ]
    keeping = Keeping(out, trust_runs, key, stops, labels, measure.notes())
    with held_study(wanted, keeping) as (folder, stores):
        shown_labels = labels if show_samples else None
        cells = [_planned(*each, measure, shown_labels) for each in zip(wanted, stores, strict=True)]
        with progress_bar(progress, *runs_done(cells)) as advance:
            results = carry_out(cells, config, advance, overlap=False)
        on_first_host(lambda: write_results(folder, results))
    return Reports(results.reports)
