"""Finding, before anything is trained, what would make a measure fail afterwards."""

from __future__ import annotations

import contextlib
import inspect

from genbound_jax.counting.planning import check_exhaustive
from genbound_jax.design import Design, check_tuples_fit
from genbound_jax.estimation.estimate import estimate
from genbound_jax.losses.describe import check_labels, tuple_losses
from genbound_jax.losses.masked_runs import MaskedRuns
from genbound_jax.losses.sources import check_class_count
from genbound_jax.plugin.point import recipe_of
from genbound_jax.reading.labels import with_order
from genbound_jax.reading.pool import Pool
from genbound_jax.runs.record import Record
from genbound_jax.studies.grid import Variant
from genbound_jax.studies.measures import Measure
from genbound_jax.training.estimator_methods import is_estimator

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
    check_labels(losses, MaskedRuns(design.masks, traced=False))


def check_ranking(measure: Measure, variant: Variant, pool: Pool) -> None:
    """Refuses a ranking loss that cannot take a classifier's score for each class."""
    estimator, method, *_ = variant.parts
    record, chooses_output = measure.record, method is None and "output" not in measure.options
    if not (record and record.reads == "scores" and chooses_output and is_estimator(estimator)):
        return
    from sklearn.base import is_classifier

    with contextlib.suppress(AttributeError):  # It merely has scikit-learn's interface.
        if is_classifier(estimator) and pool.classes is not None and pool.label_order is None:
            check_class_count(record, len(pool.classes))
