"""The outputs that a study or sweep has stored, and the one way from them to a report."""

from __future__ import annotations

import dataclasses
import json
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import PyTree, Shaped

from genbound_jax.design import Design
from genbound_jax.estimation.estimate import estimate
from genbound_jax.losses.describe import TupleLosses, tuple_losses
from genbound_jax.losses.labels import OrderedLabels
from genbound_jax.losses.outputs import ESTIMATOR_METHODS, has_class_columns
from genbound_jax.report import Note, Report, Setting
from genbound_jax.storage.files import Arrays
from genbound_jax.storage.folders import FolderKind, folder_kind, sweep_parts
from genbound_jax.storage.store import FolderStore
from genbound_jax.studies.measure_settings import Loss, Measure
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

    @property
    def n(self) -> int:
        """The size of a training set."""
        return self.design.masks.shape[2]

    def _chosen(self, output: str | None) -> PyTree:
        """The outputs, or a dict of just the one that was asked for. A lone array serves every request."""
        if output is None or not isinstance(self.outputs, Mapping):
            return self.outputs
        if output not in self.outputs:
            raise ValueError(f"There is no output {output!r}. The outputs are {', '.join(self.outputs)}.")
        return {output: self.outputs[output]}

    def losses(self, loss: Loss, *, output: str | None = None, **options: PyTree) -> TupleLosses:
        """A loss on these outputs, with their labels and classes, as their study would have measured it.

        Args:
            loss: a built-in name, or a function of one tuple.
            output: the key of the output to read, such as "predict_proba". A built-in loss chooses by itself.
            **options: any other keyword of `tuple_losses`.

        Returns:
            What `estimate` takes, with `design`.
        """
        outputs = self._chosen(output)
        names = list(outputs) if isinstance(outputs, Mapping) else []
        methods = [name for name in names if name in ESTIMATOR_METHODS]
        if any(map(has_class_columns, methods)):
            options.setdefault("classes", self.classes)
        if callable(loss) and len(methods) > 1:
            raise ValueError(f"Say with `output` which of {', '.join(methods)} your loss reads.")
        if callable(loss) and len(names) == 1 and (methods or output):
            outputs = outputs[names[0]]
        if not callable(loss) and type(outputs) is tuple:
            raise ValueError(f"The {loss} loss needs predict to return one array, or a dict of named ones.")
        labels: object = self.labels
        if self.labels is not None and self.label_order is not None:
            labels = OrderedLabels(self.labels, self.label_order)
        return tuple_losses(loss, outputs, labels, **options)


def by_epoch(store: FolderStore, runs: Arrays) -> dict[int | None, Arrays]:
    """The arrays of each stored epoch; under None if the learner has no epochs."""
    if "epochs" not in store.shared:
        return {None: runs}
    stages = enumerate(store.shared["epochs"].tolist())
    return {epoch: {name: array[:, :, stage] for name, array in runs.items()} for stage, epoch in stages}


def _labels(store: FolderStore, arrays: Arrays) -> Shaped[np.ndarray, "k1 n 2 *tags"] | None:
    """A study's own labels come first. A sweep may have its labels among the outputs."""
    is_study = "name" in store.shared
    if "outputs.labels" in arrays and not (is_study and "labels" in store.shared):
        return store.common_labels(arrays["outputs.labels"])
    return store.shared.get("labels")


def outputs_in(store: FolderStore, restore: Callable[[Arrays], Result] | None = None) -> list[StoredOutputs]:
    """The outputs of a sweep's folder or a study's cell, for each epoch.

    They come in dicts and tuples, unless their trainer can `restore` them to the learner's own structure.
    """
    shared, found = store.shared, []
    for epoch, arrays in by_epoch(store, store.read()).items():
        outputs = restore(arrays).outputs if restore else unflattened("outputs", arrays)
        if store.method and "outputs" in arrays:
            outputs = {store.method: outputs}
        stored = StoredOutputs(
            name=str(shared["name"]) if "name" in shared else None,
            params=json.loads(str(shared["params"])) if "params" in shared else {},
            epoch=epoch,
            design=store.design,
            outputs=outputs,
            labels=_labels(store, arrays),
            label_order=shared.get("label_order"),
            classes=shared.get("classes"),
            summary=unflattened("summary", arrays),
        )
        found.append(stored)
    return found


def as_in_its_study(report: Report, stored: StoredOutputs, store: FolderStore) -> Report:
    """The report with all that its cell says: the learner, the data's digest and notes, and SGLD's bounds."""
    data_notes = [Note(text, kind) for kind, text in json.loads(str(store.shared.get("data_notes", "[]")))]
    report = dataclasses.replace(
        report,
        name=stored.name,
        params=stored.params,
        epoch=stored.epoch,
        data_digest=store.data_digest,
        notes=(*data_notes, *report.notes),
    )
    if stored.summary is None or "fitted_numbers" not in store.shared:
        return report
    return with_tracked_bounds(report, stored.summary, int(store.shared["fitted_numbers"]))


def measure_cell(
    store: FolderStore, measures: Sequence[Measure], restore: Callable[[Arrays], Result] | None = None
) -> list[Report]:
    """The reports of a sweep's folder or a study's cell, by measure and then by epoch."""
    epochs, reports = outputs_in(store, restore), []
    for measure in measures:
        for stored in epochs:
            losses = stored.losses(measure.loss, output=measure.options.get("output"), **measure.of_loss)
            report = estimate(stored.design, losses, **measure.of_estimate)
            reports.append(as_in_its_study(dataclasses.replace(report, measure=measure.name), stored, store))
    return reports


def place_in_study(name: str | None, params: Mapping[str, Setting]) -> tuple[object, ...]:
    """A key that sorts by name and then by hyper-parameters, with numbers in their own order."""
    return name or "", [(key, isinstance(value, str), value) for key, value in params.items()]


def load_outputs(folder: str | os.PathLike[str]) -> list[StoredOutputs]:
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
            found += outputs_in(store)
    if not found:
        raise ValueError(f"{path} holds no runs of a study or a sweep. Give the folder that was their `out`.")
    return sorted(found, key=lambda stored: (*place_in_study(stored.name, stored.params), stored.n))
