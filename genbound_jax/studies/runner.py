"""A built-in task as a study: its cells, and the run folder that holds them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from genbound_jax import devices
from genbound_jax.counting.planning import check_exhaustive
from genbound_jax.design import Design
from genbound_jax.exports.results import Results, check_replaceable, write_results
from genbound_jax.losses.builtin import builtin
from genbound_jax.losses.labels import check_needs
from genbound_jax.losses.masked_runs import MaskedRuns
from genbound_jax.report import Report
from genbound_jax.storage import run_folder
from genbound_jax.storage.files import Arrays
from genbound_jax.storage.run_folder import Cell, Settings
from genbound_jax.storage.store import FolderStore
from genbound_jax.studies.cells import PlannedCell, carry_out, runs_done
from genbound_jax.studies.inputs import check_options
from genbound_jax.studies.measure import measure_store
from genbound_jax.studies.settings import TUNED, Measuring, Request, ResolvedFlags, Training, Tuning, values
from genbound_jax.studies.task import Progress, Task, Workspace
from genbound_jax.support.arrays import check_choice, check_m
from genbound_jax.training.chunks import Mapped
from genbound_jax.training.trainer import Result

_PATHS = ("data", "images")
_QUICK_ROWS = 1000


def _named(result: Result) -> Arrays:
    summary = {} if result.summary is None else result.summary._asdict()
    return result.outputs | {f"sgld_{name}": value for name, value in summary.items()}


def _check_measurable(task: Task, cell: Cell, design: Design) -> None:
    """Finds what would otherwise fail only after the training."""
    flags = task.flags
    check_m(cell.m, cell.n)
    usable = task.losses(cell.m)
    check_choice(f"loss for {task.name} at m = {cell.m}:", flags.loss or usable[0], usable)
    if flags.tuples == "all":
        check_exhaustive(cell.n, cell.m, flags.k1 * flags.k2)
    loss, labels = builtin(flags.loss or usable[0]), task.labels(cell.n)
    check_options(loss, flags, cell.m)
    if loss.needs and labels is not None:
        check_needs(
            loss.name, loss.needs, cell.m, labels[design.indices], MaskedRuns(design.masks, traced=False)
        )


def _open_cell(task: Task, folder: Path, cell: Cell, design: Design, settings: Settings) -> FolderStore:
    """The cell's store, narrowed to the runs that were asked for."""
    shared = {
        "loss": np.array(task.losses(cell.m)[0]),
        "m": np.array(cell.m),
        "epochs": np.array(task.flags.stops),
        "fitted_numbers": np.array(task.fitted_numbers()),
    }
    if task.positions is not None and task.positions[-1] >= task.size:
        shared["positions"] = task.positions
    path = cell.within(folder)
    devices.on_first_host(lambda: run_folder.settle_cell(path, design, settings, task.labels(cell.n), shared))
    store = FolderStore(path)
    store.keep(task.flags.k1, task.flags.k2)
    return store


def _announcement(task: Task, cells: int, done: int, total: int) -> str:
    def counted(count: int, noun: str) -> str:
        return f"{count} {noun}" if count == 1 else f"{count} {noun}s"

    flags = task.flags
    return (
        f"{task.name} at the {flags.scale} scale: {counted(cells, 'cell')} of {flags.k1} x {flags.k2} runs, "
        f"{total - done:,} to train and {done:,} reused, "
        f"on {counted(jax.device_count(), f'{jax.default_backend()} device')}."
    )


def _trainer(task: Task, flags: ResolvedFlags, cell: Cell, workspace: Workspace) -> Mapped:
    program, data, rows = task.setup(cell.n, cell.m, flags, workspace)
    design = task.design(cell.n)
    return Mapped(flags.seed, program, data, design, chunk_size=flags.chunk_size, rows=rows, named=_named)


def _is_quick(flags: ResolvedFlags, largest_n: int) -> bool:
    """Quick measuring is mostly compiling and NumPy on one core, so it goes on while the next cells train.

    Slow measuring does not, as Ctrl-C would wait for it. Nor does it on accelerators, whose memory the runs
    fill, or on several hosts, which must call their programs in one order.
    """
    small = flags.tuples == "auto" and largest_n <= _QUICK_ROWS
    return small and devices.on_cpu() and jax.process_count() == 1


def _config(task: Task, flags: ResolvedFlags, protocol: str) -> dict[str, object]:
    trained = values(flags, Training) | values(flags, Tuning) | {"n": list(task.sizes())}
    return {"task": task.name, "protocol": protocol} | trained


def _settings(task: Task, flags: ResolvedFlags, protocol: str) -> Settings:
    # The data is known by its content, so it may move.
    placeless = {name: value for name, value in _config(task, flags, protocol).items() if name not in _PATHS}
    return Settings.of(placeless | {"data_digest": task.digest})


def _folder(task: Task, settings: Settings) -> Path:
    if task.flags.out:
        return task.flags.out
    if task.flags.varied:
        return run_folder.default_study_folder(task.name, settings, TUNED)
    return run_folder.default_folder(task.name, settings)


def run_task(
    task: Task,
    say: Callable[[str], None],
    progress: Progress,
    *,
    measure: Callable[[FolderStore, Request], list[Report]] = measure_store,
    protocol: str = "default",
) -> tuple[Path, Results]:
    """Trains whatever the run folder lacks, measures every cell, and writes `results.json`."""
    flags, variants = task.flags, task.flags.variants()
    designs = {n: task.design(n) for n in task.sizes()}
    cells = [Cell(n, m) for m in flags.m for n in designs]
    for cell in cells:
        _check_measurable(task, cell, designs[cell.n])
    settings = [_settings(task, variant, protocol) for variant in variants]
    folder = _folder(task, settings[0])
    wanted = dict(zip(run_folder.folders_of(folder, settings, TUNED), settings, strict=True))
    request = Request(**values(flags, Measuring), seed=flags.seed)

    def work(variant: ResolvedFlags, cell: Cell, store: FolderStore, workspace: Workspace) -> PlannedCell:
        return PlannedCell(
            name=task.name if flags.varied else None,
            params={name: getattr(variant, name) for name in flags.varied},
            m=cell.m,
            store=store,
            trainer=functools.partial(_trainer, task, variant, cell, workspace),
            measure=lambda store: measure(store, request),
            describe=functools.partial(task.describe, cell.n) if flags.show_samples else None,
        )

    with contextlib.ExitStack() as held:
        devices.on_first_host(lambda: check_replaceable(folder))
        claim = run_folder.claim(folder, wanted, trust_runs=flags.trust_runs)
        devices.on_first_host(lambda: held.enter_context(claim))
        opened = [
            (variant, cell, _open_cell(task, path, cell, designs[cell.n], wanted[path]))
            for variant, path in zip(variants, wanted, strict=True)
            for cell in cells
        ]
        used = np.unique(np.concatenate([store.design.training_samples for *_, store in opened], None))
        works = [work(*each, Workspace(folder, used, progress)) for each in opened]
        done, total = runs_done(works)
        if task.summary:
            say(f"Data: {task.summary}")
        say(_announcement(task, len(works), done, total))

        def advance(added: int) -> None:
            nonlocal done
            done += added
            progress("Runs", done, total)

        config = _config(task, flags, protocol) | dict(flags.varied) | values(flags, Measuring)
        results = carry_out(works, config, advance, overlap=_is_quick(flags, max(designs)))
        devices.on_first_host(lambda: write_results(folder, results))
    return folder, results
