"""Finding, before a study trains, what would make one of its measures fail afterwards."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Sequence

from genbound_jax.counting.planning import check_exhaustive
from genbound_jax.design import Design, prefix
from genbound_jax.estimation.estimate import estimate
from genbound_jax.losses.builtin import builtin
from genbound_jax.losses.describe import takes_labels, tuple_losses
from genbound_jax.losses.labels import Labelling, OrderedLabels, check_needs
from genbound_jax.losses.masked_runs import MaskedRuns
from genbound_jax.losses.where import users_condition
from genbound_jax.plugin.point import recipe_of
from genbound_jax.storage.store import MemoryStore
from genbound_jax.studies.keeping import WantedCell
from genbound_jax.studies.measure_settings import Measure
from genbound_jax.studies.stored_outputs import StoredOutputs
from genbound_jax.studies.study_data import StudyData
from genbound_jax.support.arrays import ranks

_RECIPE_DEFAULTS = {
    name: inspect.signature(estimate).parameters[name].default
    for name in inspect.signature(recipe_of).parameters
}
_TRIAL_RUNS = 2


def _uses_labels(measure: Measure) -> bool:
    if "where" in measure.options:
        return True
    if callable(measure.loss):
        return takes_labels(measure.loss)
    return builtin(measure.loss).reads != "views"


def _check_options(measure: Measure, data: StudyData) -> None:
    if measure.record and _uses_labels(measure) and data.labels is None:
        raise ValueError(
            f"The {measure.loss} loss needs labels: a number or text for each sample, with none missing. "
            "Give `data` as (x, y) with y of shape (samples,), or give `labels`."
        )
    recipe_of(**{name: measure.options.get(name, default) for name, default in _RECIPE_DEFAULTS.items()})
    tuple_losses(measure.loss, None, data.labels, **measure.of_loss)


def _check_labels(measure: Measure, data: StudyData, design: Design, masked: MaskedRuns, m: int) -> None:
    if data.labels is None or not _uses_labels(measure):
        return
    labels, where, record = data.labels[design.indices], measure.options.get("where"), measure.record
    ordered = labels if data.label_order is None else OrderedLabels(labels, data.label_order)
    labelling = Labelling(ordered, masked, m, where=where)
    if where:
        users_condition(where, labelling, m, masked)
    if record is None or record.reads in ("views", "values"):
        return
    single = labelling.single(record.name)
    if record.needs and "thresholds" not in measure.options:
        check_needs(record.name, record.needs, m, ranks(single), masked)


def check_measures(measures: Sequence[Measure], data: StudyData, designs: Iterable[Design]) -> None:
    """Refuses options, sizes and labels with which a measure cannot be taken, whatever the outputs."""
    for measure in measures:
        _check_options(measure, data)
    for design in designs:
        masked = MaskedRuns(design.masks, traced=False)
        for measure in measures:
            m = measure.m or masked.n
            masked.check_m(m)
            if measure.m and str(measure.options.get("tuples")) == "all":
                check_exhaustive(masked.n, m, masked.k1 * masked.k2)
            _check_labels(measure, data, design, masked, m)


def check_ranges(measures: Sequence[Measure], data: StudyData, cell: WantedCell) -> None:
    """Asks for the range that a loss lacks. To show what the losses span, it tries two runs of one cell."""
    lacking = next((measure for measure in measures if measure.lacks_range), None)
    if lacking is None:
        return
    store = MemoryStore(prefix(cell.design, 1, _TRIAL_RUNS))
    for _ in cell.trainer.fill(store):
        pass
    arrays = store.read()
    if len(cell.variant.parts) == 3:
        arrays = {name: array[:, :, -1] for name, array in arrays.items()}
    assert data.labels is not None, "Every loss that needs a range needs labels."
    trial = StoredOutputs(
        design=store.design,
        outputs=cell.trainer.restore(arrays).outputs,
        labels=data.labels[store.design.indices],
        classes=data.classes,
    )
    losses = trial.losses(lacking.loss, output=lacking.options.get("output"), **lacking.of_loss)
    try:
        losses.bind(MaskedRuns(store.design.masks, traced=False))
    except ValueError as error:
        raise ValueError(f"{error} This was in {_TRIAL_RUNS} trial runs of {cell.variant.name}.") from None
