"""Training and measuring the cells of a study. `gb.study` and the built-in tasks both end here."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from genbound_jax.exports.results import SHOWN_SAMPLES, Results, RowSamples, Sample, versions
from genbound_jax.report import Report, Setting
from genbound_jax.storage.store import FolderStore
from genbound_jax.training.chunks import Mapped
from genbound_jax.training.progress import Advance
from genbound_jax.training.trainer import Trainer


class PlannedCell(NamedTuple):
    """One learner with one setting of its hyper-parameters, at one n and m.

    Attributes:
        trainer: it is called only if the store lacks runs.
        measure: from the full store to a report for each epoch.
        describe: what the page shows of a sample, by its index. It is None unless the user asked for
            samples, since people share the results and the page.
    """

    name: str | None
    params: Mapping[str, Setting]
    m: int
    store: FolderStore
    trainer: Callable[[], Trainer]
    measure: Callable[[FolderStore], list[Report]]
    describe: Callable[[int], Sample] | None


def runs_done(cells: Sequence[PlannedCell]) -> tuple[int, int]:
    """How many runs are finished, and how many there are in all."""
    finished = [cell.store.finished() for cell in cells]
    return sum(int(each.sum()) for each in finished), sum(each.size for each in finished)


def _fill(cell: PlannedCell, trainer: Trainer, advance: Advance) -> None:
    advance(0)
    try:
        with contextlib.closing(trainer.fill(cell.store)) as chunks:
            for added in chunks:
                advance(added)
    except (RuntimeError, ValueError) as error:
        error.add_note(f"This was while training {cell.store.folder.name}.")
        raise


def _train(cells: Sequence[PlannedCell], advance: Advance) -> Generator[int, None, None]:
    """Yields the number of each cell once it may be measured.

    Measuring starts JAX, which takes most of a GPU's memory. So it waits for the end of all training, unless
    a learner has started JAX anyway.
    """
    # Hosts must agree on what is missing, so they all look before any of them writes.
    unfinished = [not cell.store.finished().all() for cell in cells]
    full: list[int] = []
    # The largest m takes longest to measure, so it goes first, while there is still training to do.
    for number, cell in sorted(enumerate(cells), key=lambda item: -item[1].m):
        full.append(number)
        if unfinished[number]:
            trainer = cell.trainer()
            _fill(cell, trainer, advance)
            if isinstance(trainer, Mapped):
                yield from full
                full.clear()
    yield from full


def _measure_each(
    numbers: Iterator[int], measure: Callable[[int], list[Report]], *, overlap: bool
) -> dict[int, list[Report]]:
    """The reports of each cell. With `overlap` a second thread measures, while this one trains."""
    if not overlap:
        return {number: measure(number) for number in numbers}
    worker, pending = ThreadPoolExecutor(1), {}
    try:
        for number in numbers:
            pending[number] = worker.submit(measure, number)
            for future in filter(Future.done, pending.values()):
                future.result()  # A cell that cannot be measured stops the training too.
        return {number: future.result() for number, future in pending.items()}
    finally:
        worker.shutdown(cancel_futures=True)


def _memorised(cell: PlannedCell, report: Report) -> list[RowSamples]:
    """The rows that hold the most memorised samples."""
    if cell.describe is None:
        return []
    indices, rows = cell.store.design.indices, []
    in_the_data = cell.store.shared["positions"][indices] if "positions" in cell.store.shared else indices
    for index in report.samples.most_memorised(SHOWN_SAMPLES).index if report.samples else []:
        supersample, row, _ = np.argwhere(in_the_data == index)[0].tolist()
        samples = [cell.describe(each) for each in indices[supersample, row].tolist()]
        rows.append(RowSamples(supersample=supersample, row=row, samples=samples))
    return rows


def carry_out(
    cells: Sequence[PlannedCell],
    config: Mapping[str, object],
    advance: Advance,
    *,
    overlap: bool,
) -> Results:
    """Trains what each cell lacks, and measures it. With `overlap`, the next ones train meanwhile."""

    def measure(number: int) -> list[Report]:
        cell = cells[number]
        reports = cell.measure(cell.store)
        return [dataclasses.replace(report, name=cell.name, params=cell.params) for report in reports]

    measured = _measure_each(_train(cells, advance), measure, overlap=overlap)
    reports: list[Report] = []
    samples: list[list[RowSamples]] = []
    for number, cell in enumerate(cells):
        *earlier, last = measured[number]
        reports += measured[number]
        samples += [[] for _ in earlier]
        samples.append(_memorised(cell, last))
    return Results(reports, config, versions(), samples)
