"""Finding what would make a measure fail in the end: before anything is trained, and from the first run."""

from __future__ import annotations

import dataclasses
import inspect

from genbound_jax.counting.planning import check_exhaustive
from genbound_jax.design import Design, check_tuples_fit, prefix
from genbound_jax.estimation.estimate import estimate
from genbound_jax.losses.describe import tuple_losses
from genbound_jax.losses.masked_runs import MaskedRuns
from genbound_jax.losses.sources import check_labels, check_shape
from genbound_jax.plugin.point import recipe_of
from genbound_jax.reading.labels import with_order
from genbound_jax.runs.record import Record
from genbound_jax.storage.files import Arrays
from genbound_jax.storage.store import MemoryStore
from genbound_jax.studies.cells import Cell
from genbound_jax.studies.measures import Measure
from genbound_jax.studies.stored_outputs import outputs_in

_RECIPE_DEFAULTS = {
    name: inspect.signature(estimate).parameters[name].default
    for name in inspect.signature(recipe_of).parameters
}


def check_measure(measure: Measure, design: Design, record: Record) -> None:
    """Refuses options, sizes and labels with which a measure cannot be taken, whatever the outputs."""
    assert measure.loss, "Runs are trained for a loss that has been chosen."
    needs_labels = measure.record and (measure.record.needs_labels or "where" in measure.options)
    if needs_labels and record.labels is None:
        raise ValueError(
            f"The {measure.loss} loss needs labels: a number or text for each sample, with none missing. "
            "Give `data` as (x, y) with y of shape (samples,), or give `labels`."
        )
    recipe_of(**{name: measure.options.get(name, default) for name, default in _RECIPE_DEFAULTS.items()})
    labels = with_order(record.labels, record.label_order)
    losses = tuple_losses(measure.loss, None, labels, **measure.with_options({"output": None}).of_loss)
    if measure.m:
        check_tuples_fit(design, measure.m)
        if str(measure.options.get("tuples")) == "all":
            check_exhaustive(design.row_count, measure.m, design.masks[..., 0].size)
    check_labels(losses.builtin, losses.binding(MaskedRuns(design.masks, traced=False)))


def check_first_run(measure: Measure, cell: Cell, arrays: Arrays) -> None:
    """Refuses outputs that a built-in loss cannot read. It must not start JAX, which would take the GPU."""
    loss = measure.record
    if loss is None or "where" in measure.options:
        return
    # A loss is right only beside the labels of its own supersample. A prediction may be any of the labels.
    k1 = 1 if loss.takes_range else len(cell.design.masks)
    store = MemoryStore(prefix(cell.design, k1, 2), cell.record.method)
    store.add(store.missing(), {name: array[None] for name, array in arrays.items()})
    labels = None if cell.record.labels is None else cell.record.labels[:k1]
    *_, stored = outputs_in(store, dataclasses.replace(cell.record, labels=labels))
    losses = stored.losses(loss.name, **measure.of_loss)
    masked = MaskedRuns(store.design.masks, traced=False)
    if loss.most_m == 1:
        losses.bound_to(masked)
    else:
        check_shape(loss, losses.binding(masked))
