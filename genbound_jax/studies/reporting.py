"""From a plan to its results: each cell is measured once it is full. `study` and `genbound run` end here."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from genbound_jax import devices
from genbound_jax.exports.results import (
    Results,
    Sample,
    shown_samples,
    versions,
    with_descriptions,
    write_results,
)
from genbound_jax.report import Report
from genbound_jax.storage.store import Store
from genbound_jax.studies.cells import Cell
from genbound_jax.studies.runner import Plan, trained

# From a cell and its full store to its reports, by measure and then by epoch.
MeasureCell = Callable[[Cell, Store], list[Report]]
# What the page shows of a sample, from a cell and the sample's place in the user's data.
Describe = Callable[[Cell, int], Sample]
_Full = TypeVar("_Full")


def _measure_each(
    full: Iterator[tuple[int, _Full]], measure: Callable[[int, _Full], list[Report]], *, overlap: bool
) -> dict[int, list[Report]]:
    """The reports of each cell. With `overlap` a second thread measures, while this one trains."""
    if not overlap:
        return {number: measure(number, store) for number, store in full}
    worker, pending = ThreadPoolExecutor(1), {}
    try:
        for number, store in full:
            pending[number] = worker.submit(measure, number, store)
            for future in filter(Future.done, pending.values()):
                future.result()  # A cell that cannot be measured stops the training too.
        return {number: future.result() for number, future in pending.items()}
    finally:
        worker.shutdown(cancel_futures=True)


def carry_out(
    plan: Plan,
    measure: MeasureCell,
    config: Mapping[str, object],
    *,
    describe: Describe | None = None,
    overlap: bool = False,
) -> Results:
    """Trains what each cell lacks, measures it, and writes `results.json` if there is a folder.

    Args:
        config: the settings, for the results.
        describe: None unless the user asked for samples, since people share the results and the page.
        overlap: whether the next cells train while one is measured.
    """
    cells = plan.cells
    with trained(plan) as full:
        measured = _measure_each(full, lambda number, store: measure(cells[number], store), overlap=overlap)
        reports: list[Report] = []
        samples: list[list[Sample]] = []
        for number, cell in enumerate(cells):
            *earlier, last = measured[number]
            shown = shown_samples(last, functools.partial(describe, cell)) if describe else []
            reports += [*earlier, with_descriptions(last, shown) if shown else last]
            samples += [*([] for _ in earlier), shown]
        results = Results(reports, config, versions(), samples)
        if plan.folders:
            devices.on_first_host(lambda: write_results(plan.folders[0], results))
    return results
