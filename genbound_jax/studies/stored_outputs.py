"""The outputs that a study or sweep has stored, and the one way from them to a report."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import PyTree, Shaped

from genbound_jax.design import Design, design_arrays
from genbound_jax.estimation.estimate import estimate
from genbound_jax.losses.describe import tuple_losses
from genbound_jax.losses.outputs import ESTIMATOR_METHODS, OUTPUT_KINDS, has_class_columns
from genbound_jax.losses.recipe import TupleLosses
from genbound_jax.reading.labels import with_order
from genbound_jax.report import Note, Report, Setting
from genbound_jax.runs.record import Kind, Record
from genbound_jax.storage.files import Arrays
from genbound_jax.storage.folder_store import FolderStore, common_labels
from genbound_jax.storage.folders import Folder, FolderKind, folder_kind, sweep_parts
from genbound_jax.storage.store import Store
from genbound_jax.studies.inputs import measure_arrays
from genbound_jax.studies.measures import STORED, Loss, Measure
from genbound_jax.studies.tracking import with_tracked_bounds
from genbound_jax.training.python_run import unflattened

if TYPE_CHECKING:
    from genbound_jax.training.trainer import Result


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class StoredOutputs:
    """The runs of one learner, with one setting of its hyper-parameters, at one n and one epoch.

    Attributes:
        name: the learner's name in its study; None for a sweep.
        params: its hyper-parameters, as its reports have them.
        epoch: None for a learner without epochs.
        design: the supersamples and masks of the runs.
        outputs: what `predict` returned, with shape (k1, k2, n, 2, ...). An estimator's are a dict by the
            name of each method that was kept.
        labels: shape (k1, n, 2) or (k1, n, 2, tags), if the data has labels.
        label_order: the categories of ordered labels, lowest first.
        classes: the label of each column of an estimator's probabilities and scores.
        summary: what `summarize` returned, such as SGLD's information, with shape (k1, k2, ...).
        notes: what each report on them says of the data.
    """

    name: str | None = None
    params: Mapping[str, Setting] = dataclasses.field(default_factory=dict)
    epoch: int | None = None
    design: Design = dataclasses.field(repr=False)
    outputs: PyTree[Shaped[np.ndarray, "k1 k2 n 2 ..."]] = dataclasses.field(repr=False)
    labels: Shaped[np.ndarray, "k1 n 2 *tags"] | None = dataclasses.field(default=None, repr=False)
    label_order: Shaped[np.ndarray, " categories"] | None = dataclasses.field(default=None, repr=False)
    classes: Shaped[np.ndarray, " classes"] | None = dataclasses.field(default=None, repr=False)
    summary: PyTree[Shaped[np.ndarray, "k1 k2 ..."]] = dataclasses.field(default=None, repr=False)
    notes: Sequence[Note] = dataclasses.field(default=(), repr=False)

    @property
    def n(self) -> int:
        """The size of a training set."""
        return self.design.n

    def losses(self, loss: Loss, *, output: str | None = None, **options: PyTree) -> TupleLosses:
        """A loss on these outputs, with their labels and classes, as their study would have measured it.

        Args:
            loss: a built-in name, or a function of one tuple.
            output: the key of the output to read, such as "predict_proba". A built-in loss chooses by itself.
            **options: any other keyword of `tuple_losses`.

        Returns:
            What `estimate` takes, with `design`.
        """
        outputs = self.outputs
        names = list(outputs) if isinstance(outputs, Mapping) else []
        methods = [name for name in names if name in ESTIMATOR_METHODS]
        if not names and output not in OUTPUT_KINDS:  # It is the key of another learner's output.
            output = None
        if callable(loss) and methods and output is None:
            if len(methods) > 1:
                raise ValueError(f"Say with `output` which of {', '.join(methods)} your loss reads.")
            output = methods[0] if len(names) == 1 else None
        if any(map(has_class_columns, [output] if output and methods else methods)):
            options.setdefault("classes", self.classes)
        if not callable(loss) and type(outputs) is tuple:
            raise ValueError(f"The {loss} loss needs predict to return one array, or a dict of named ones.")
        losses = tuple_losses(
            loss, outputs, with_order(self.labels, self.label_order), output=output, **options
        )
        return dataclasses.replace(losses, notes=tuple(self.notes))


def outputs_in(
    store: Store, record: Record, restore: Callable[[Arrays], Result] | None = None
) -> list[StoredOutputs]:
    """The outputs of a full store, for each epoch.

    They come in dicts and tuples, unless their trainer can `restore` them to the learner's own structure.
    """
    runs, found = store.read(), []
    for stage, epoch in enumerate(record.identity.epochs or [None]):
        arrays = runs if epoch is None else {name: array[:, :, stage] for name, array in runs.items()}
        outputs = restore(arrays).outputs if restore else unflattened("outputs", arrays)
        if record.method and "outputs" in arrays:
            outputs = {record.method: outputs}
        # A study's own labels come first. A sweep may have its labels among the outputs.
        labels = record.labels
        if "outputs.labels" in arrays and (labels is None or record.kind is Kind.SWEEP):
            labels = common_labels(arrays["outputs.labels"])
        stored = StoredOutputs(
            name=record.name,
            params=record.params,
            epoch=epoch,
            design=store.design,
            outputs=outputs,
            labels=labels,
            label_order=record.label_order,
            classes=record.classes,
            summary=unflattened("summary", arrays),
            notes=(*record.notes, *store.notes),
        )
        found.append(stored)
    return found


def _as_input_file(stored: StoredOutputs, measure: Measure) -> Arrays:
    """Outputs that have no built-in loss named for them, under the keys of an input file."""
    if measure.loss == STORED and not isinstance(stored.outputs, dict):
        outputs = {"losses": stored.outputs}
    elif isinstance(stored.outputs, dict) and not stored.outputs.keys() & ESTIMATOR_METHODS.keys():
        outputs = stored.outputs
    else:
        raise ValueError("The stored outputs do not say what they are for. Say which `loss` to measure.")
    labels = {} if stored.labels is None else {"labels": stored.labels}
    return outputs | labels | design_arrays(stored.design)


def _report(stored: StoredOutputs, record: Record, measure: Measure) -> Report:
    """The report, with all that the record says of the learner and the data, and with SGLD's bounds."""
    if measure.loss is None or measure.loss == STORED:
        report = measure_arrays(_as_input_file(stored, measure), measure)
    else:
        report = estimate(
            stored.design, stored.losses(measure.loss, **measure.of_loss), **measure.of_estimate
        )
    samples = report.samples
    if samples and record.positions is not None:
        samples = dataclasses.replace(samples, index=record.positions[samples.index])
    report = dataclasses.replace(
        report,
        name=record.name,
        params=record.params,
        measure=measure.name,
        epoch=stored.epoch,
        data_digest=record.data_digest,
        notes=tuple(dict.fromkeys((*stored.notes, *report.notes))),
        samples=samples,
    )
    if stored.summary is None or record.fitted_numbers is None:
        return report
    return with_tracked_bounds(report, stored.summary, record.fitted_numbers)


def measure_store(
    store: Store,
    record: Record,
    measures: Sequence[Measure],
    restore: Callable[[Arrays], Result] | None = None,
) -> list[Report]:
    """The reports of a full store, by measure and then by epoch."""
    if record.kind is Kind.JOBS:
        arrays = record.to_arrays() | design_arrays(store.design) | store.read()
        return [measure_arrays(arrays, measure) for measure in measures]
    epochs = outputs_in(store, record, restore)
    return [_report(stored, record, measure) for measure in measures for stored in epochs]


def place_in_study(name: str | None, params: Mapping[str, Setting]) -> tuple[object, ...]:
    """A key that sorts by name and then by hyper-parameters, with numbers in their own order."""
    return name or "", [(key, isinstance(value, str), value) for key, value in params.items()]


def load_outputs(folder: Folder) -> list[StoredOutputs]:
    """The outputs that a study or a sweep kept in its folder, to measure or plot in any other way.

    Nothing is trained or written. Of a learner that was stopped early you get the finished start, with a
    warning.

    Args:
        folder: the `out` of `study`, `sweep` or `sweep_epochs`, or one of a study's subfolders.

    Returns:
        An entry for each learner, setting of its hyper-parameters, n and epoch, in that order. Each has
        `name`, `params`, `n`, `epoch`, `design`, `outputs` with shape (k1, k2, n, 2, ...), `labels` with
        shape (k1, n, 2), `classes` and `summary`. Its method `losses(loss, ...)` is `tuple_losses` on those.

    >>> import tempfile, genbound_jax as gb
    >>> x = np.linspace(-1, 1, 40)
    >>> learner = (lambda key, train: train[0].mean(), lambda mean, samples: samples[0] - mean)
    >>> with tempfile.TemporaryDirectory() as out:
    ...     _ = gb.study(0, {"shift": learner}, (x, x > 0), loss="auc", n=10, k1=1, k2=4, out=out)
    ...     (stored,) = load_outputs(out)
    >>> stored.name, stored.outputs.shape, gb.estimate(stored.design, stored.losses("auc_error")).test_risk
    ('shift', (1, 4, 10, 2), 0.0)
    """
    path = Path(folder).expanduser()
    parts = [path] if folder_kind(path) is FolderKind.SWEEP else sweep_parts(path)
    found = []
    for store in map(FolderStore, parts):
        finished, planned = store.finished_prefix(), store.design.masks.shape[:2]
        if finished != planned:
            kept = "{} x {} of them".format(*finished) if finished else "none of them"
            warnings.warn(
                f"The runs of {store.folder.name} are not finished, so {kept} were loaded.", stacklevel=2
            )
        if finished:
            store.keep(*finished)
            found += outputs_in(store, store.kept_record())
    if not found:
        raise ValueError(f"{path} holds no runs of a study or a sweep. Give the folder that was their `out`.")
    return sorted(found, key=lambda stored: (*place_in_study(stored.name, stored.params), stored.n))
