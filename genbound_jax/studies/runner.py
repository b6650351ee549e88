"""Running a task's cells into a run folder, chunk by chunk, and measuring them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np

from genbound_jax import devices
from genbound_jax.arrays import check_choice, check_m
from genbound_jax.counting.planning import check_exhaustive
from genbound_jax.design import Design
from genbound_jax.losses.binding import Binding
from genbound_jax.losses.builtin import builtin
from genbound_jax.losses.labels import check_needs
from genbound_jax.report import Report
from genbound_jax.reports.results import SHOWN_ROWS, Results, RowSamples, versions, write_results
from genbound_jax.storage import run_folder
from genbound_jax.storage.files import Arrays
from genbound_jax.storage.run_folder import Cell, Settings
from genbound_jax.storage.store import FolderStore
from genbound_jax.studies.measure import measure_store
from genbound_jax.studies.settings import Measuring, Request, Training, values
from genbound_jax.studies.task import Progress, Task, Workspace
from genbound_jax.training.chunks import Mapped
from genbound_jax.training.trainer import Result

_PATHS = ("data", "images")
_QUICK_ROWS = 1000


def _named(result: Result) -> Arrays:
    summary = {} if result.summary is None else result.summary._asdict()
    return result.outputs | {f"sgld_{name}": value for name, value in summary.items()}


def _memorised(task: Task, design: Design, report: Report) -> list[RowSamples]:
    rows = []
    for supersample, row in report.rows.most_memorised(SHOWN_ROWS) if report.rows else []:
        samples = [task.describe(report.n, index) for index in design.indices[supersample, row].tolist()]
        rows.append(RowSamples(supersample=supersample, row=row, samples=samples))
    return rows


def _check_measurable(task: Task, cell: Cell, design: Design) -> None:
    """Finds what would otherwise fail only after the training."""
    flags = task.flags
    check_m(cell.m, cell.n)
    usable = task.losses(cell.m)
    check_choice(f"loss for {task.name} at m = {cell.m}:", flags.loss or usable[0], usable)
    if flags.tuples == "all":
        check_exhaustive(cell.n, cell.m, flags.k1 * flags.k2)
    loss, labels = builtin(flags.loss or usable[0]), task.labels(cell.n)
    if loss.needs and labels is not None:
        check_needs(
            loss.name, loss.needs, cell.m, labels[design.indices], Binding(design.masks, traced=False)
        )


def _open_cell(task: Task, folder: Path, cell: Cell, design: Design, settings: Settings) -> FolderStore:
    """The cell's store, narrowed to the runs that were asked for."""
    shared = {
        "loss": np.array(task.losses(cell.m)[0]),
        "m": np.array(cell.m),
        "epochs": np.array(task.flags.stops),
        "fitted_numbers": np.array(task.fitted_numbers()),
    }
    path = cell.within(folder)
    devices.on_first_host(lambda: run_folder.settle_cell(path, design, settings, task.labels(cell.n), shared))
    store = FolderStore(path)
    store.keep(task.flags.k1, task.flags.k2)
    return store


def _announcement(task: Task, cells: int, to_train: int) -> str:
    def counted(count: int, noun: str) -> str:
        return f"{count} {noun}" if count == 1 else f"{count} {noun}s"

    flags = task.flags
    reused = cells * flags.k1 * flags.k2 - to_train
    return (
        f"{task.name} at the {flags.scale} scale: {counted(cells, 'cell')} of {flags.k1} x {flags.k2} runs, "
        f"{to_train:,} to train and {reused:,} reused, "
        f"on {counted(jax.device_count(), f'{jax.default_backend()} device')}."
    )


def _train(
    task: Task, stores: dict[Cell, FolderStore], missing: dict[Cell, int], workspace: Workspace
) -> Iterator[Cell]:
    """Yields each cell once its store is full."""
    flags = task.flags
    total = len(stores) * flags.k1 * flags.k2
    done = total - sum(missing.values())
    # The largest m takes longest to measure, so it goes first, while there is still training to do.
    for cell in sorted(stores, key=lambda cell: -cell.m):
        if missing[cell]:
            program, data, rows = task.setup(cell.n, cell.m, workspace)
            workspace.progress("Runs", done, total)
            trainer = Mapped(
                flags.seed, program, data, cell.n, chunk_size=flags.chunk_size, rows=rows, named=_named
            )
            for added in trainer.fill(stores[cell]):
                done += added
                workspace.progress("Runs", done, total)
        yield cell


def _measure_each(
    cells: Iterator[Cell], measure: Callable[[Cell], list[Report]], *, quick: bool
) -> dict[Cell, list[Report]]:
    """Quick measuring is mostly compiling and NumPy on one core, so it goes on while the next cells train.

    Slow measuring does not, as Ctrl-C would wait for it. Nor does it on accelerators, whose memory the runs
    fill, or on several hosts, which must call their programs in one order.
    """
    if not (quick and devices.on_cpu() and jax.process_count() == 1):
        return {cell: measure(cell) for cell in cells}
    worker, pending = ThreadPoolExecutor(1), {}
    try:
        for cell in cells:
            pending[cell] = worker.submit(measure, cell)
            for future in filter(Future.done, pending.values()):
                future.result()  # A cell that cannot be measured stops the training too.
        return {cell: future.result() for cell, future in pending.items()}
    finally:
        worker.shutdown(cancel_futures=True)


def run_task(
    task: Task,
    say: Callable[[str], None],
    progress: Progress,
    *,
    measure: Callable[[FolderStore, Request], list[Report]] = measure_store,
    protocol: str = "default",
) -> tuple[Path, Results]:
    """Trains whatever the run folder lacks, measures every cell, and writes `results.json`."""
    flags = task.flags
    designs = {n: task.design(n) for n in task.sizes()}
    cells = [Cell(n, m) for m in flags.m for n in designs]
    for cell in cells:
        _check_measurable(task, cell, designs[cell.n])
    config = {"task": task.name, "protocol": protocol} | values(flags, Training) | {"n": list(designs)}
    # The data is known by its content, so it may move.
    placeless = {name: value for name, value in config.items() if name not in _PATHS}
    settings = Settings.of(placeless | {"data_digest": task.digest})
    folder = flags.out or run_folder.default_folder(task.name, settings)

    with contextlib.ExitStack() as held:
        claim = run_folder.claim(folder, settings, trust_runs=flags.trust_runs)
        devices.on_first_host(lambda: held.enter_context(claim))
        stores = {cell: _open_cell(task, folder, cell, designs[cell.n], settings) for cell in cells}
        missing = {cell: len(store.missing()) for cell, store in stores.items()}
        used = np.unique(np.concatenate([store.design.indices for store in stores.values()], None))
        if task.summary:
            say(f"Data: {task.summary}")
        say(_announcement(task, len(cells), sum(missing.values())))

        request = Request(**values(flags, Measuring), seed=flags.seed)
        trained = _train(task, stores, missing, Workspace(folder, used, progress))
        quick = flags.tuples == "auto" and max(designs) <= _QUICK_ROWS
        measured = _measure_each(trained, lambda cell: measure(stores[cell], request), quick=quick)

        reports: list[Report] = []
        samples: list[list[RowSamples]] = []
        for cell in cells:
            *earlier, last = measured[cell]
            reports += measured[cell]
            samples += [[] for _ in earlier]
            samples.append(_memorised(task, stores[cell].design, last))
        results = Results(reports, config | values(flags, Measuring), versions(), samples)
        devices.on_first_host(lambda: write_results(folder, results))
    return folder, results
