"""`study`: learners x hyper-parameters x n, on shared designs, into one folder."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence, Set
from pathlib import Path
from typing import Literal

import numpy as np
from jaxtyping import PyTree

from genbound_jax import devices
from genbound_jax.design import Design, Key, draw_design, key_words, prefix
from genbound_jax.exports.collection import Reports
from genbound_jax.exports.results import Sample, check_writable
from genbound_jax.reading.alignment import in_order_of, index_of
from genbound_jax.reading.pool import Pool, read_pool
from genbound_jax.report import Report, as_params
from genbound_jax.runs.record import Identity, Kind, Record
from genbound_jax.storage.files import Arrays
from genbound_jax.storage.folders import Folder, FolderKind, checked_folder, part_name
from genbound_jax.storage.store import Store
from genbound_jax.studies import neighbours, preflight
from genbound_jax.studies.cells import Cell, digests_of, learner_cell
from genbound_jax.studies.grid import GivenLearner, Variant, variants
from genbound_jax.studies.measures import GivenMeasure, Loss, Measure, given_measures
from genbound_jax.studies.reporting import Describe, carry_out
from genbound_jax.studies.runner import Plan, trained
from genbound_jax.studies.stored_outputs import measure_store
from genbound_jax.studies.tuning import Trainers
from genbound_jax.support.arrays import ArrayInput, check_count
from genbound_jax.training.estimator_methods import MethodChoices
from genbound_jax.training.learners import checked_epochs
from genbound_jax.training.progress import Forecast, check_progress

_TRIAL_RUNS = 2


@dataclasses.dataclass(frozen=True)
class _Study:
    """What all the cells of one call share."""

    key: Key
    pool: Pool
    variants: Sequence[Variant]
    trainers: Trainers
    measures: Sequence[Measure]
    record: Record
    folder: Path | None
    trust_runs: bool

    def record_of(self, design: Design) -> Record:
        """The record of any learner on a design."""
        labels = self.pool.labels
        return dataclasses.replace(self.record, labels=None if labels is None else labels[design.indices])

    def cell(self, variant: Variant, design: Design) -> Cell:
        """One learner with one setting, on a design."""
        name = part_name(variant.name, dict(sorted(variant.shown.items())) | {"n": design.n})
        record = dataclasses.replace(self.record_of(design), name=variant.name, params=variant.shown)
        trainer = self.trainers.of(variant, design)
        return learner_cell(self.folder / name if self.folder else None, self.key, trainer, design, record)

    def plan(self, designs: Sequence[Design]) -> Plan:
        """The cells by learner, then by hyper-parameters, then by n."""
        cells = [self.cell(variant, design) for variant in self.variants for design in designs]
        if self.folder is None:
            return Plan(cells, [], FolderKind.STUDY)
        if len({str(cell.folder).lower() for cell in cells}) < len(cells):
            raise ValueError(
                "Names and values must differ by more than case, as they name folders. Change one."
            )
        check_writable(self.folder)
        others = [] if self.trust_runs else neighbours.other_cells(self.folder, cells)
        neighbours.check_same_origin(others, cells, self.pool.samples)
        namesakes = [self.cell(*each) for each in neighbours.namesakes(others, cells, self.variants)]
        return Plan(cells, [self.folder], FolderKind.STUDY, namesakes, self.trust_runs)

    def _measures_of(self, cell: Cell) -> Sequence[Measure]:
        """A loss reads the method of an estimator that was named with it."""
        method = next(each.parts[-1] for each in self.variants if each.name == cell.record.name)
        if not isinstance(method, str):
            return self.measures
        return [each.with_options({"output": each.options.get("output", method)}) for each in self.measures]

    def check_first_run(self, cell: Cell, arrays: Arrays) -> None:
        """Refuses outputs that a measure cannot read, before the other runs are spent on them."""
        for measure in self._measures_of(cell):
            preflight.check_first_run(measure, cell, arrays)

    def reports(self, cell: Cell, store: Store) -> list[Report]:
        """The reports of a full cell."""
        return measure_store(store, cell.record, self._measures_of(cell), cell.trainer().restore)

    def check_ranges(self, plan: Plan) -> None:
        """Asks for the range that a loss lacks. To show what the losses span, it takes the first runs."""
        first = plan.cells[0]
        lacking = [measure for measure in self._measures_of(first) if measure.lacks_range]
        if not lacking:
            return
        trial = self.cell(self.variants[0], prefix(first.design, 1, _TRIAL_RUNS))
        trial = trial._replace(record=dataclasses.replace(trial.record, measures=()))
        with trained(dataclasses.replace(plan, cells=[trial])) as full:
            ((_, store),) = full
            try:
                measure_store(store, trial.record, lacking, trial.trainer().restore)
            except ValueError as error:
                kept = " They stay in `out`, and count as runs of the study." if self.folder else ""
                raise ValueError(
                    f"{error} This was in {_TRIAL_RUNS} trial runs of {first.record.name}.{kept}"
                ) from None


def _describer(show_samples: bool | Sequence[str], pool: Pool) -> Describe | None:
    """What the results show of a sample: nothing, its label, or the user's text."""
    if show_samples is None or isinstance(show_samples, int | np.bool_):
        if not show_samples:
            return None
        texts = [""] * pool.size if pool.labels is None else list(pool.labels)
    else:
        is_sequence = hasattr(show_samples, "__len__") and not isinstance(
            show_samples, str | bytes | Mapping | Set
        )
        if not is_sequence or len(show_samples) != pool.size or getattr(show_samples, "ndim", 1) != 1:
            raise ValueError(
                f"`show_samples` must be True, False, or a text for each of the {pool.size:,} samples."
            )
        texts = list(in_order_of(index_of(pool.samples), show_samples, "show_samples"))
    row_labels = index_of(pool.samples)

    def describe(cell: Cell, index: int) -> Sample:
        sample = Sample(index=index, label=str(texts[index]))
        if row_labels is not None and str(row_labels[index]) != str(index):
            sample["name"] = str(row_labels[index])
        return sample

    return describe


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
    n: float | Sequence[float] = 0.9,
    loss: Loss | None = None,
    measures: Mapping[str, GivenMeasure] | None = None,
    params: Mapping[str, object] | None = None,
    m: int | None = None,
    labels: ArrayInput | None = None,
    k1: int = 5,
    k2: int = 40,
    antithetic: bool = True,
    include: ArrayInput | None = None,
    groups: ArrayInput | str | Literal[False] | None = None,
    per_group: int | None = None,
    epochs: Sequence[int] | None = None,
    fitted_numbers: int = 0,
    jit: bool = True,
    chunk_size: int | None = None,
    out: Folder | None = None,
    trust_runs: bool = False,
    progress: bool | None = None,
    show_samples: bool | Sequence[str] = False,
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
        n: the size of the training set, or several sizes. Each is any number below the pool's size, or a
            share of the pool. With `groups`, it counts groups.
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
        groups: shape (samples,); the patient, speaker or other source of each sample, or the name of the
            column that has it, which is then no feature. A group trains or is held out whole,
            and the held-out risk is that on new groups. A DataFrame with a repeated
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
        progress: whether to show a bar. By default there is one in terminals and notebooks. Unless it is
            False, the study also says how many trainings it will do, and how long they will take.
        show_samples: copy the labels of the memorised samples, and those of their rows in a DataFrame, into
            `results.json` and the page. Or give a text for each sample, to show in place of its label.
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
    folder = checked_folder(out, FolderKind.STUDY)
    pool = read_pool(data, labels=labels, groups=groups, include=include)
    describe = _describer(show_samples, pool)
    chosen = given_measures(loss, measures, {"m": m, **options})

    draw = functools.partial(
        draw_design, key, pool_size=pool.size, k1=k1, k2=k2, antithetic=antithetic, per_group=per_group
    )
    sizes = np.ravel(np.array(n, object))  # As objects, counts stay whole beside shares.
    drawn = [draw(n=size, include=pool.include, groups=pool.groups) for size in sizes]
    check_count("The number of values of `n`", len(drawn), 1)
    by_size = dict(sorted({design.n: design for design in drawn}.items()))
    designs = list(by_size.values())

    class_count, ordered = None if pool.classes is None else len(pool.classes), pool.label_order is not None
    methods = tuple(measure.methods(class_count, ordered=ordered) for measure in chosen)
    reads = MethodChoices(methods, keep_all=out is not None)
    trainers = Trainers(key, pool.samples, epochs=stops, jit=jit, reads=reads, chunk_size=chunk_size)
    of_samples, with_labels = digests_of(pool)
    record = Record(
        kind=Kind.STUDY,
        identity=Identity(pool=of_samples, epochs=stops),
        label_order=pool.label_order,
        classes=None if class_count == pool.size else pool.classes,  # Those are a regression's targets.
        data_digest=with_labels,
        notes=pool.notes,
        measures=[measure.stored() for measure in chosen],
        fitted_numbers=fitted_numbers,
    )
    whole = _Study(key, pool, variants(learners, params), trainers, chosen, record, folder, trust_runs)
    for measure in chosen:
        for design in designs:
            preflight.check_measure(measure, design, whole.record_of(design))

    announce = functools.partial(Forecast, progress)
    plan = dataclasses.replace(whole.plan(designs), progress=progress, announce=announce)
    whole.check_ranges(plan)
    plan = dataclasses.replace(plan, check_first_run=whole.check_first_run)
    config = {"key": key_words(key).tolist(), "pool_size": pool.size, "n": list(by_size)}
    config |= as_params({"k1": k1, "k2": k2, "antithetic": antithetic}) | _shown(chosen)
    results = carry_out(plan, whole.reports, config, describe=describe)
    return Reports(results.reports)
