"""`study`: learners x hyper-parameters x n, on shared designs, into one folder."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np
from jaxtyping import PyTree, Shaped

from genbound_jax import devices
from genbound_jax.design import Key, draw_design, key_words
from genbound_jax.exports.collection import Reports
from genbound_jax.exports.results import Sample, write_results
from genbound_jax.report import as_params
from genbound_jax.storage.store import FolderStore
from genbound_jax.studies.cells import PlannedCell, carry_out, runs_done
from genbound_jax.studies.grid import GivenLearner, variants
from genbound_jax.studies.keeping import Keeping, WantedCell, held_study
from genbound_jax.studies.measure_settings import GivenMeasure, Loss, Measure, given_measures, measure_notes
from genbound_jax.studies.preflight import check_measures, check_ranges
from genbound_jax.studies.stored_outputs import measure_cell
from genbound_jax.studies.study_data import study_data
from genbound_jax.studies.tuning import Trainers
from genbound_jax.support.arrays import ArrayInput, check_count
from genbound_jax.training.estimators import Wanted
from genbound_jax.training.learners import Folder, checked_epochs
from genbound_jax.training.progress import check_progress, progress_bar


def _planned(
    cell: WantedCell,
    store: FolderStore,
    measures: Sequence[Measure],
    shown_labels: Shaped[np.ndarray, "samples ..."] | None,
) -> PlannedCell:
    def describe(index: int) -> Sample:
        return Sample(index=index, label="" if shown_labels is None else str(shown_labels[index]))

    if isinstance(method := cell.variant.parts[-1], str):  # A user's loss reads the method that was named.
        measures = [each.with_options({"output": each.options.get("output", method)}) for each in measures]
    return PlannedCell(
        name=cell.variant.name,
        params=cell.variant.shown,
        m=max(measure.m or 0 for measure in measures),
        store=store,
        trainer=lambda: cell.trainer,
        measure=functools.partial(measure_cell, measures=measures, restore=cell.trainer.restore),
        describe=None if shown_labels is None else describe,
    )


def _shown(measures: Sequence[Measure]) -> dict[str, object]:
    """The measures for the config of a results file."""
    if measures[0].name is None:
        return measures[0].shown()
    return {"measures": {measure.name: measure.shown() for measure in measures}}


def study(
    key: Key,
    learners: GivenLearner | Mapping[str, GivenLearner],
    data: PyTree,
    *,
    n: int | Sequence[int],
    loss: Loss | None = None,
    measures: Mapping[str, GivenMeasure] | None = None,
    params: Mapping[str, object] | None = None,
    m: int | None = None,
    labels: ArrayInput | None = None,
    k1: int = 5,
    k2: int = 40,
    antithetic: bool = True,
    include: ArrayInput | None = None,
    groups: ArrayInput | Literal[False] | None = None,
    per_group: int | None = None,
    epochs: Sequence[int] | None = None,
    fitted_numbers: int = 0,
    jit: bool = True,
    chunk_size: int | None = None,
    out: Folder | None = None,
    trust_runs: bool = False,
    progress: bool | None = None,
    show_samples: bool = False,
    **options: object,
) -> Reports:
    """Trains and measures every learner, with each of its hyper-parameters, at each n.

    All learners share the design of each n, so their reports can be compared in pairs.

    A learner that trains with `sgld` asks for the held-out half by an argument named `held_out`, as in
    `fit(key, train, held_out)`, and returns a state that holds its optimizer's. Its reports then have SGLD's
    information and bounds. That half is for tracking only, and must not affect the training.

    Args:
        key: a JAX key or an integer seed, for the designs and the training.
        learners: one learner, or a dict of them by name. Each is a scikit-learn estimator, a pair
            (fit, predict) as `sweep` takes them, or with `epochs` a triple (init, train_epoch, predict).
        data: the pool, with the samples on the first axis of each array.
        n: the size of the training set, or several sizes. With `groups`, it counts groups.
        loss: a built-in name, or a function of one tuple, as in `tuple_losses`.
        measures: in place of `loss`, several losses by name, all on the same trained runs. Each is a loss,
            or a dict with `loss` and its options, such as `dict(loss="retrieval", k=1, m=25)`.
        params: a list of values for each hyper-parameter, or a dict of values by name. A learner gets
            every combination of those that it takes, as keyword arguments or through `set_params`.
        m: the size of a tuple, where the loss does not fix it.
        labels: shape (samples,), or (samples, tags) for a loss of your own. By default they are the y of
            data (x, y), or a dict's "labels". A pandas Series is aligned with the index of the data.
        k1: the number of supersamples for each n.
        k2: the number of masks, and so of runs, for each supersample.
        antithetic: whether masks come in complementary pairs.
        include: the positions of samples that every supersample must hold, as in `draw_design`.
        groups: shape (samples,); the patient, speaker or other source of each sample. A group then trains
            or is held out whole, and the held-out risk is that on new groups. A DataFrame with a repeated
            identifier, such as `patient_id`, is refused without it. False says that its rows are independent.
        per_group: how many of a group's samples train. By default it is the size of the median group.
        epochs: for triples, the epochs after which there is a report.
        fitted_numbers: for SGLD's bounds, how many numbers a learner fits to its training half outside
            the optimizer, as in `with_sgld_bounds`.
        jit: False for functions that are not pure JAX. Estimators never need it.
        chunk_size: how many runs a device trains at a time. By default it follows from the memory.
        out: a folder that keeps the runs and `results.json`. The same call resumes it, more learners,
            values, n, k1 or k2 add to it, and a further measure uses the runs that it has.
        trust_runs: keep the runs in `out` though the key, the data or a learner has changed.
        progress: whether to show a bar. By default there is one in terminals and notebooks.
        show_samples: copy the labels of the most memorised samples into `results.json` and the page.
        **options: any other keyword of `tuple_losses` or `estimate`, and `output`: the method of an
            estimator, or the key in a dict of outputs, that the loss reads. They hold for every measure
            that does not set its own.

    Returns:
        The reports, by learner, hyper-parameters, n, measure and epoch, each with its `name`, `params`
        and `measure`.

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
    check_count("`fitted_numbers`", fitted_numbers, 0)
    stops = () if epochs is None else checked_epochs(epochs)
    pool = study_data(data, labels, groups)
    chosen = given_measures(loss, measures, {"m": m, **options})

    sizes = sorted(set(np.ravel(n).tolist()))
    check_count("The number of values of `n`", len(sizes), 1)
    draw = functools.partial(draw_design, key, pool_size=pool.size, k1=k1, k2=k2, antithetic=antithetic)
    designs = [draw(n=size, include=include, groups=pool.groups, per_group=per_group) for size in sizes]
    check_measures(chosen, pool, designs)

    class_count = None if pool.classes is None else len(pool.classes)
    reads = Wanted(tuple(measure.methods(class_count) for measure in chosen), keep_all=out is not None)
    trainers = Trainers(key, pool.samples, epochs=stops, jit=jit, reads=reads, chunk_size=chunk_size)
    wanted = [
        WantedCell(variant, design, trainers.of(variant, design))
        for variant in variants(learners, params)
        for design in designs
    ]
    check_ranges(chosen, pool, wanted[0])

    config = {"key": key_words(key).tolist(), "pool_size": pool.size, "n": sizes}
    config |= as_params({"k1": k1, "k2": k2, "antithetic": antithetic}) | _shown(chosen)
    notes = pool.notes() | measure_notes(chosen) | {"fitted_numbers": np.array(fitted_numbers)}
    keeping = Keeping(
        out, trust_runs, key, stops, pool.labels, notes, data=pool.samples, trainer_of=trainers.of
    )
    with held_study(wanted, keeping) as (folder, stores):
        shown_labels = pool.labels if show_samples else None
        cells = [_planned(*each, chosen, shown_labels) for each in zip(wanted, stores, strict=True)]
        with progress_bar(progress, *runs_done(cells)) as advance:
            results = carry_out(cells, config, advance, overlap=False)
        devices.on_first_host(lambda: write_results(folder, results))
    return Reports(results.reports)
