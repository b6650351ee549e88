"""`study`: learners x hyper-parameters x n, on shared designs, into one folder.

That folder holds one key and one data set, and one learner under each name. So a call that adds cells to it
is also checked against the cells that it does not ask for.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence, Set, Sized
from pathlib import Path
from typing import Literal

import jax
import numpy as np
from jaxtyping import PyTree

from genbound_jax import devices
from genbound_jax.design import Design, Key, draw_design, key_words
from genbound_jax.exports.collection import Reports
from genbound_jax.exports.results import Sample, check_writable
from genbound_jax.reading.alignment import in_order_of, index_of
from genbound_jax.reading.parts import count_samples, take
from genbound_jax.reading.pool import Pool, read_pool
from genbound_jax.report import as_params
from genbound_jax.runs.decision import REMEDY
from genbound_jax.runs.record import Identity, Kind, Record
from genbound_jax.storage.design_file import chunk_files
from genbound_jax.storage.folder_store import FolderStore, stored_runs
from genbound_jax.storage.folders import Folder, checked_folder, sweep_parts
from genbound_jax.studies.cells import Cell
from genbound_jax.studies.measures import GivenMeasure, Loss, check_measure, given_measures
from genbound_jax.studies.runner import Describe, Plan, carry_out
from genbound_jax.studies.trainers import Trainers
from genbound_jax.studies.variants import GivenLearner, Variant, variant_shown_as, variants
from genbound_jax.support.arrays import ArrayInput, check_count
from genbound_jax.training.digests import data_digests, digest, has_lasting_digest
from genbound_jax.training.estimator_methods import MethodChoices
from genbound_jax.training.learners import checked_epochs
from genbound_jax.training.progress import Forecast, check_progress

_NO_SEQUENCES = str | bytes | Mapping | Set


def _has_runs(cell: Cell) -> bool:
    return bool(cell.folder and chunk_files(cell.folder))


def _other_cells(folder: Path, cells: Sequence[Cell]) -> list[FolderStore]:
    """The cells with runs that are not among these, the smallest n first."""
    wanted, others = {cell.folder for cell in cells}, []
    for part in sweep_parts(folder):
        with contextlib.suppress(ValueError):  # One that cannot be read says nothing.
            if part not in wanted and (stored := stored_runs(part)) and stored.record.kind is Kind.STUDY:
                others.append(stored)
    return sorted(others, key=lambda stored: stored.design.n)


def _has_other_data(stored: FolderStore, cell: Cell, data: PyTree) -> bool:
    """In format 1 only a cell's own samples have a digest, as Python or as JAX was given them."""
    identity, indices = stored.record.identity, stored.design.indices[0].ravel()
    if identity.pool:
        return identity.pool != cell.record.identity.pool
    if not has_lasting_digest(data):
        return False
    if indices.max() >= count_samples(data):
        return True
    samples = take(data, indices)
    leaves = [np.asarray(leaf) for leaf in jax.tree.leaves(samples)]
    return identity.supersamples[0] not in (digest(samples), digest(leaves))


def _check_same_origin(others: Sequence[FolderStore], cells: Sequence[Cell], data: PyTree) -> None:
    """Refuses a key, data or groups that none of the others has. Cells that have runs decide alone."""
    if not others or any(map(_has_runs, cells)):
        return
    first, start = cells[0], f"The runs in {others[0].folder} were made with"
    same_key = [each for each in others if each.record.identity.key == first.record.identity.key]
    if all(_has_other_data(stored, first, data) for stored in same_key):
        change = "other data" if same_key else "another key"
        raise ValueError(f"{start} {change}, and a study's folder holds one key and one data set. {REMEDY}")
    # Gaps on new groups and on new samples of known groups must not stand under the same names.
    if all(stored.design.per_group != first.design.per_group for stored in others):
        raise ValueError(f"{start} other `groups` or `per_group`. Give those, or choose another `out`.")


def _namesakes(
    others: Sequence[FolderStore], cells: Sequence[Cell], variants: Sequence[Variant]
) -> Iterator[tuple[Variant, Design]]:
    """The stored cells at other n or values that show whether each name still has its learner."""
    for name, group in itertools.groupby(variants, lambda variant: variant.name):
        of_name = list(group)
        asked_for = [variant.shown for variant in of_name]
        checked = [cell.record.params for cell in cells if cell.record.name == name and _has_runs(cell)]
        stored_cells = [each for each in others if each.record.name == name]
        for stored in sorted(stored_cells, key=lambda each: each.record.params not in asked_for):
            shown = stored.record.params
            if shown in checked or (checked and shown not in asked_for):
                continue
            if variant := variant_shown_as(shown, of_name, stored.folder):
                checked.append(shown)
                yield variant, stored.design


def _describer(show_samples: bool | Sequence[str], pool: Pool) -> Describe | None:
    """What the results show of a sample: nothing, its label, or the user's text."""
    row_labels = index_of(pool.samples)
    is_sequence = isinstance(show_samples, Sized) and not isinstance(show_samples, _NO_SEQUENCES)
    if show_samples is None or isinstance(show_samples, int | np.bool_):
        if not show_samples:
            return None
        texts = [""] * pool.size if pool.labels is None else list(pool.labels)
    elif is_sequence and len(show_samples) == pool.size and getattr(show_samples, "ndim", 1) == 1:
        texts = list(in_order_of(row_labels, show_samples, "show_samples"))
    else:
        raise ValueError(
            f"`show_samples` must be True, False, or a text for each of the {pool.size:,} samples."
        )

    def describe(cell: Cell, index: int) -> Sample:
        sample = Sample(index=index, label=str(texts[index]))
        if row_labels is not None and str(row_labels[index]) != str(index):
            sample["name"] = str(row_labels[index])
        return sample

    return describe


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
            values, n, k1 or k2 add to it, and a further measure uses the runs that it has. Without it,
            a study that fails after a minute or more saves its finished runs in a temporary folder, which
            the error names.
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
    folder = checked_folder(out, Kind.STUDY)
    pool = read_pool(data, labels=labels, groups=groups, include=include)
    describe = _describer(show_samples, pool)
    chosen = given_measures(loss, measures, {"m": m, **options})

    draw = functools.partial(
        draw_design, key, pool_size=pool.size, k1=k1, k2=k2, antithetic=antithetic, per_group=per_group
    )
    sizes = np.ravel(np.array(n, object))  # As objects, counts stay whole beside shares.
    drawn = [draw(n=size, include=pool.include, groups=pool.groups) for size in sizes]
    check_count("The number of values of `n`", len(drawn), 1)
    designs = dict(sorted({design.n: design for design in drawn}.items()))

    class_count, ordered = None if pool.classes is None else len(pool.classes), pool.label_order is not None
    methods = tuple(measure.methods(class_count, ordered=ordered) for measure in chosen)
    reads = MethodChoices(methods, keep_all=out is not None)
    trainers = Trainers(key, pool.samples, epochs=stops, jit=jit, reads=reads, chunk_size=chunk_size)
    of_samples, with_labels = data_digests(pool.samples, pool.labels)
    words = key_words(key).tolist()
    shared = Record(
        kind=Kind.STUDY,
        identity=Identity(key=tuple(words), pool=of_samples, epochs=stops),
        label_order=pool.label_order,
        classes=None if class_count == pool.size else pool.classes,  # Those are a regression's targets.
        data_digest=with_labels,
        notes=pool.notes,
        measures=[measure.stored() for measure in chosen],
        fitted_numbers=fitted_numbers,
    )

    def record_on(design: Design) -> Record:
        arranged = None if pool.labels is None else pool.labels[design.indices]
        return dataclasses.replace(shared, labels=arranged)

    def cell_of(variant: Variant, design: Design) -> Cell:
        record = dataclasses.replace(record_on(design), name=variant.name, params=variant.shown)
        trainer, own = trainers.of(variant, design), chosen
        if isinstance(method := variant.parts[-1], str):  # A loss reads the method that was named.
            own = [each.with_options({"output": each.options.get("output", method)}) for each in chosen]
        return Cell(None, design, record, lambda: trainer, own).kept_in(folder)

    every = variants(learners, params)
    for measure, design in itertools.product(chosen, designs.values()):
        check_measure(measure, design, record_on(design))
    cells = [cell_of(variant, design) for variant in every for design in designs.values()]
    plan = Plan(cells, [], progress=progress, announce=functools.partial(Forecast, progress))
    if folder:
        if len({cell.part.lower() for cell in cells}) < len(cells):
            raise ValueError("Names and values name folders, so must differ by more than case. Change one.")
        check_writable(folder)
        others = [] if trust_runs else _other_cells(folder, cells)
        _check_same_origin(others, cells, pool.samples)
        neighbours = [cell_of(variant, design) for variant, design in _namesakes(others, cells, every)]
        plan = dataclasses.replace(plan, folders=[folder], neighbours=neighbours, trust_runs=trust_runs)

    config = {"key": words, "pool_size": pool.size, "n": list(designs)}
    config |= as_params({"k1": k1, "k2": k2, "antithetic": antithetic})
    config |= {"measures": {each.name: each.shown() for each in chosen}} if measures else chosen[0].shown()
    return Reports(carry_out(plan, Cell.reports, config, describe=describe).reports)
