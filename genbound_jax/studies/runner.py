"""The one runner. `sweep`, `study` and `genbound run` each make a `Plan`, and it is carried out here."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from tempfile import mkdtemp

import numpy as np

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
from genbound_jax.runs.decision import Contents
from genbound_jax.storage.folder_store import FolderStore
from genbound_jax.storage.folders import claim
from genbound_jax.storage.store import MemoryStore, Store
from genbound_jax.studies.cells import Cell, confirm, open_cell, repeats
from genbound_jax.training.progress import Forecast, Workload, progress_bar
from genbound_jax.training.trainer import Trainer

# What the page shows of a sample, from a cell and the sample's place in the user's data.
Describe = Callable[[Cell, int], Sample]
# Quicker runs are easily made again, so a failure leaves none of their labels or outputs on disk.
_SECONDS_WORTH_SAVING = 60


@dataclasses.dataclass(frozen=True)
class Plan:
    """Some cells, and the folders that keep them.

    Attributes:
        cells: those of each learner come with the smallest n first.
        folders: those to hold, the outermost first. There are none if the runs stay in memory.
        neighbours: stored cells that must pass the same checks, but are not written to.
        trust_runs: keep the stored runs whatever has changed, and train none of them again.
        on_acceptance: writes whatever the folders keep beside their cells.
        progress: whether to show a bar.
        announce: is told the workload before anything trains. It may return what tells the time left.
    """

    cells: Sequence[Cell]
    folders: Sequence[Path]
    neighbours: Sequence[Cell] = ()
    trust_runs: bool = False
    on_acceptance: Callable[[], object] = lambda: None
    progress: bool | None = None
    announce: Callable[[Workload], Forecast | None] = lambda workload: None


def _fill(cell: Cell, trainer: Trainer, store: Store, advance: Callable[[int, Trainer], None]) -> None:
    """Trains what a store lacks. As soon as it holds the first run, that is held against the measures."""
    is_checked = not cell.measures
    try:
        with contextlib.closing(trainer.fill(store)) as chunks:
            for added in itertools.chain([0], chunks):
                store.keep_files(trainer.files_read())
                if not is_checked and (first_run := store.read_run((0, 0))):
                    cell.check_first_run(first_run)
                    is_checked = True
                advance(added, trainer)
    except (RuntimeError, ValueError) as error:
        if cell.measures:
            error.add_note(f"This was while training {cell.folder.name if cell.folder else cell.part}.")
        raise
    finally:
        store.keep_files(trainer.files_read())


def _train(
    plan: Plan, stores: Sequence[Store], workload: Workload, forecast: Forecast | None
) -> Generator[int, None, None]:
    """Yields the number of each cell once it may be measured.

    Measuring starts JAX, which takes most of a GPU's memory. So it waits for the end of all training, unless
    a learner has started JAX anyway.
    """
    full: list[int] = []
    with contextlib.ExitStack() as shown:
        bar = progress_bar(plan.progress, workload.stored, workload.stored + workload.new)
        start_bar = functools.cache(lambda: shown.enter_context(bar))  # A task's features come first.

        def advance(added: int, trainer: Trainer) -> None:
            start_bar()(added)
            if forecast:
                forecast.note(added, trainer.seconds_per_run)

        # The largest m takes longest to measure, so it goes first, while there is still training to do.
        for number, cell in sorted(enumerate(plan.cells), key=lambda item: -item[1].record.largest_m):
            full.append(number)
            if not stores[number].finished().all():
                _fill(cell, cell.trainer(), stores[number], advance)
                while full and cell.is_traced:
                    yield full.pop(0)
    yield from full


def _save_finished_runs(cells: Sequence[Cell], stores: Sequence[Store]) -> Path:
    """Writes runs that were in memory as `out` would have kept them, and returns that folder."""
    out = Path(mkdtemp(prefix="genbound-")) / "out"
    for cell, store in zip(cells, stores, strict=True):
        runs = np.argwhere(store.finished())
        # A file system that ignores case must not mix the runs of two learners.
        if len(runs) and not (out / cell.part).exists():
            record = cell.kept_in(out).record.identified(files=cell.trainer().files_read())
            saved = FolderStore(out / cell.part, Contents(cell.design, record))
            saved.write_record()
            for supersample in np.unique(runs[:, 0]):
                own = runs[runs[:, 0] == supersample]
                saved.add(own, {name: array[tuple(own.T)] for name, array in store.read().items()})
    return out


@contextlib.contextmanager
def trained(plan: Plan) -> Iterator[tuple[Sequence[Store], Iterator[int]]]:
    """Holds a plan's folders. It gives each cell's store, and the cells' numbers as training fills them.

    If any folder is refused, none is touched. If a long plan without folders fails, its runs get one.
    """
    with contextlib.ExitStack() as held:
        opened, neighbours = [], []
        stores: list[Store]
        if plan.folders:
            devices.on_first_host(lambda: held.enter_context(claim(plan.folders, plan.cells[0].record.kind)))
            opened = [open_cell(cell, trust_runs=plan.trust_runs) for cell in plan.cells]
            neighbours = [open_cell(cell, trust_runs=plan.trust_runs) for cell in plan.neighbours]
            stores = [each.store for each in opened]
        else:
            stores = [MemoryStore(cell.design, cell.record.method, len(plan.cells)) for cell in plan.cells]

        again = repeats([*opened, *neighbours])
        new = sum(len(store.missing()) for store in stores)
        total = sum(store.finished().size for store in stores)
        workload = Workload(new, total - new, sum(len(runs) for _, runs in again))
        forecast = plan.announce(workload)
        for each, runs in again:
            confirm(each, runs, opened)

        def write() -> None:
            plan.on_acceptance()
            for each in opened:
                each.store.write_record()

        if plan.folders:
            devices.on_first_host(lambda: None)  # Hosts must agree on what is missing, so all look first.
            devices.on_first_host(write)
        start = time.monotonic()
        try:
            with contextlib.closing(_train(plan, stores, workload, forecast)) as full:
                yield stores, full
        except Exception as error:
            took_long = time.monotonic() - start >= _SECONDS_WORTH_SAVING
            if took_long and not plan.folders and any(store.finished().any() for store in stores):
                with contextlib.suppress(OSError):  # A full disk must not hide the cause.
                    out = str(_save_finished_runs(plan.cells, stores))
                    error.add_note(f"The finished runs are saved. To use them, call again with `{out=}`.")
            raise


def _measure_each(
    full: Iterator[int], measure: Callable[[int], list[Report]], *, overlap: bool
) -> dict[int, list[Report]]:
    """The reports of each cell. With `overlap` a second thread measures, while this one trains."""
    if not overlap:
        return {number: measure(number) for number in full}
    worker, pending = ThreadPoolExecutor(1), {}
    try:
        for number in full:
            pending[number] = worker.submit(measure, number)
            for future in filter(Future.done, pending.values()):
                future.result()  # A cell that cannot be measured stops the training too.
        return {number: future.result() for number, future in pending.items()}
    finally:
        worker.shutdown(cancel_futures=True)


def carry_out(
    plan: Plan,
    measure: Callable[[Cell, Store], list[Report]],
    config: Mapping[str, object],
    *,
    describe: Describe | None = None,
    overlap: bool = False,
) -> Results:
    """Trains what each cell lacks, measures it, and writes `results.json` if there is a folder.

    Args:
        measure: gives the reports of a full cell, by measure and then by epoch.
        config: the settings, for the results.
        describe: None unless the user asked for samples, since people share the results and the page.
        overlap: whether the next cells train while one is measured.
    """
    cells = plan.cells
    with trained(plan) as (stores, full):
        measured = _measure_each(full, lambda number: measure(cells[number], stores[number]), overlap=overlap)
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
