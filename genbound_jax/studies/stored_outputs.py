"""The outputs that a study or sweep has stored, and the one way from them to a report."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np
from jaxtyping import PyTree, Shaped

from genbound_jax.design import Design, design_arrays, prefix
from genbound_jax.estimation.estimate import estimate
from genbound_jax.losses.describe import tuple_losses
from genbound_jax.losses.masked_runs import MaskedRuns
from genbound_jax.losses.outputs import ESTIMATOR_METHODS, OUTPUT_KINDS, has_class_columns
from genbound_jax.losses.recipe import TupleLosses
from genbound_jax.losses.sources import check_shape
from genbound_jax.reading.labels import with_order
from genbound_jax.report import Note, Report, Setting
from genbound_jax.runs.record import Arrays, Kind, Record
from genbound_jax.storage.store import MemoryStore, Store
from genbound_jax.studies.measures import STORED, Loss, Measure
from genbound_jax.studies.named_arrays import measure_arrays
from genbound_jax.support.wording import first_few
from genbound_jax.training.python_run import unflattened
from genbound_jax.training.trainer import Result

# From stored arrays to the learner's own structure. Without one, outputs come in dicts and tuples.
Restore = Callable[[Arrays], Result] | None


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
        labels = with_order(self.labels, self.label_order)
        losses = tuple_losses(loss, outputs, labels, output=output, **options)
        return dataclasses.replace(losses, notes=tuple(self.notes))


def _common_labels(labels: Shaped[np.ndarray, "k1 k2 ..."]) -> Shaped[np.ndarray, "k1 ..."]:
    """Each supersample's labels, from those that its runs saved."""
    runs = enumerate(np.ndindex(labels.shape[:2]))
    if differing := [number for number, (i, j) in runs if labels[i, j].tobytes() != labels[i, 0].tobytes()]:
        raise ValueError(
            f"The labels of runs {first_few(differing, 20)} do not match those of the first run on their "
            "supersample. Save labels in the order of the supersample's indices."
        )
    return labels[:, 0]


def outputs_in(store: Store, record: Record, restore: Restore = None) -> list[StoredOutputs]:
    """The outputs of a full store, for each epoch."""
    runs, found = store.read(), []
    for stage, epoch in enumerate(record.identity.epochs or [None]):
        arrays = runs if epoch is None else {name: array[:, :, stage] for name, array in runs.items()}
        outputs = restore(arrays).outputs if restore else unflattened("outputs", arrays)
        if record.method and "outputs" in arrays:
            outputs = {record.method: outputs}
        # A study's own labels come first. A sweep may have its labels among the outputs.
        labels = record.labels
        if "outputs.labels" in arrays and (labels is None or record.kind is Kind.SWEEP):
            labels = _common_labels(arrays["outputs.labels"])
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


def _is_constant(outputs: PyTree) -> bool:
    """A run that always gives one value, as a dead model does, does not show how others code their labels."""
    return all((leaf == leaf.flat[:1]).all() for leaf in jax.tree.leaves(outputs))


def check_first_run(
    arrays: Arrays, design: Design, record: Record, measure: Measure, restore: Restore
) -> None:
    """Refuses outputs that a built-in loss cannot read, from those of a design's first run.

    It must not start JAX, which would take the GPU from a learner in Python. A `where` would, so such a
    measure is tried only if it lacks its range, and is sure to be refused.
    """
    loss = measure.record
    lacks_range = loss and loss.unbounded and "loss_range" not in measure.options
    if loss is None or ("where" in measure.options and not lacks_range):
        return
    # A loss is right only beside the labels of its own supersample. A prediction may be any of the labels.
    k1 = len(design.masks) if loss.most_m == 1 and not loss.takes_range else 1
    store = MemoryStore(prefix(design, k1, 2), record.method)
    store.add(store.missing(), {name: array[None] for name, array in arrays.items()})
    labels = None if record.labels is None else record.labels[:k1]
    *_, stored = outputs_in(store, dataclasses.replace(record, labels=labels), restore)
    losses = stored.losses(loss.name, **measure.of_loss)
    masked = MaskedRuns(store.design.masks, traced=False)
    if loss.most_m != 1:
        check_shape(loss, losses.binding(masked))
    elif loss.takes_range or not _is_constant(stored.outputs):
        losses.bound_to(masked)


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
        losses = stored.losses(measure.loss, **measure.of_loss)
        report = estimate(stored.design, losses, **measure.of_estimate)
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
    from genbound_jax.langevin.bounds import with_sgld_bounds  # Other learners need not wait for optax.
    from genbound_jax.langevin.information import SGLDInformation

    information = SGLDInformation._make(stored.summary[name] for name in SGLDInformation._fields)
    return with_sgld_bounds(report, information, fitted_numbers=record.fitted_numbers)


def measure_store(
    store: Store, record: Record, measures: Sequence[Measure], restore: Restore = None
) -> list[Report]:
    """The reports of a full store, by measure and then by epoch."""
    if record.kind is Kind.JOBS:
        runs = store.read()
        labels = {"labels": _common_labels(runs["labels"])} if "labels" in runs else {}
        arrays = record.to_arrays() | design_arrays(store.design) | runs | labels
        return [measure_arrays(arrays, measure) for measure in measures]
    epochs = outputs_in(store, record, restore)
    return [_report(stored, record, measure) for measure in measures for stored in epochs]
