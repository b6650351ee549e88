"""Running a task's cells into a run folder, chunk by chunk, and measuring them."""

from __future__ import annotations

import contextlib
import functools
import importlib
import json
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

from genbound_jax import devices
from genbound_jax.arrays import check_choice, check_count, check_m
from genbound_jax.design import Design
from genbound_jax.estimation.planning import check_exhaustive
from genbound_jax.report import Report
from genbound_jax.storage import run_folder
from genbound_jax.storage.files import RESULTS_FILE, write_json
from genbound_jax.storage.results import SHOWN_ROWS, Results, versions
from genbound_jax.storage.runs import Runs, read_design, write_runs
from genbound_jax.tasks.descent import stops
from genbound_jax.tasks.measure import Request, measure_design, parse_tuples
from genbound_jax.tasks.settings import Measuring, RunFlags, Training, values, with_defaults
from genbound_jax.tasks.task import Progress, Setup, Task, Workspace
from genbound_jax.tasks.timing import estimated_time
from genbound_jax.training.chunks import Chunk, run_chunks

Cell = tuple[int, int]
_PATHS = ("data", "images")
_QUICK_ROWS = 1000


def checked_flags(name: str, flags: RunFlags) -> Any:
    """The flags with the task's defaults, checked before any data is read."""
    filled: Any = with_defaults(name, flags)
    check_count("--seed", filled.seed, 0, 2**32 - 1)
    check_count("--grid", filled.grid, 2, 17)
    for m in filled.m:
        check_count("--m", m, 1)
    for flag in ("epochs", "report_every", "batch_size", "track_every", "chunk_size"):
        if getattr(filled, flag) is not None:
            check_count(
                f"--{flag.replace('_', '-')}", getattr(filled, flag), 1 + (flag == "batch_size"), 10**6
            )
    for flag in ("learning_rate", "noise_std"):
        if getattr(filled, flag) is not None and not 0 < getattr(filled, flag) < math.inf:
            raise ValueError(f"--{flag.replace('_', '-')} must be positive, but is {getattr(filled, flag)}.")
    if not 0 <= filled.label_noise <= 1:
        raise ValueError(f"--label-noise is a chance from 0 to 1, but is {filled.label_noise}.")
    parse_tuples(filled.tuples)
    return filled


def load_task(name: str, flags: RunFlags) -> Task:
    """A built-in task with its data."""
    filled = checked_flags(name, flags)
    return getattr(importlib.import_module(f"genbound_jax.tasks.{name}"), name.capitalize())(filled)


def _arrays(chunk: Chunk) -> dict[str, Any]:
    summary = {} if chunk.result.summary is None else chunk.result.summary._asdict()
    return chunk.result.outputs | {f"sgld_{name}": value for name, value in summary.items()}


def _memorised(task: Task, design: Design, report: Report) -> list[dict[str, Any]]:
    return [
        {
            "supersample": i,
            "row": row,
            "samples": [task.describe(report.n, index) for index in design.indices[i, row].tolist()],
        }
        for i, row in (report.rows.most_memorised(SHOWN_ROWS) if report.rows else [])
    ]


def _check_measurable(task: Task, sizes: Sequence[int]) -> None:
    """Finds what would otherwise fail only after the training."""
    flags = task.flags
    for m in flags.m:
        check_m(m, min(sizes))
        usable = task.losses(m)
        check_choice(f"loss for {task.name} at m = {m}:", flags.loss or usable[0], usable)
        if flags.tuples == "all":
            check_exhaustive(max(sizes), m, flags.k1 * flags.k2)


def _settle(task: Task, folder: Path, designs: dict[int, Design]) -> None:
    for m in task.flags.m:
        for n, design in designs.items():
            extras: dict[str, Any] = {
                "loss": task.losses(m)[0],
                "m": m,
                "epochs": stops(task.flags),
                "fitted_numbers": task.fitted_numbers(),
            }
            run_folder.settle_cell(run_folder.cell_folder(folder, n, m), design, task.labels(n), extras)


def _default_folder(name: str, settings: dict[str, Any]) -> Path:
    """A larger k2 finds the same folder."""
    fixed = json.dumps({key: value for key, value in settings.items() if key != "k2"})
    return Path("runs") / f"{name}-{zlib.crc32(fixed.encode()):08x}"


def _announcement(task: Task, missing: dict[Cell, Runs], workspace: Workspace) -> str:
    flags, cells, count = task.flags, len(missing), jax.device_count()
    todo = sum(map(len, missing.values()))
    work = sum(len(runs) * task.work(*cell) for cell, runs in missing.items())
    work += task.shared_work(len(workspace.used)) if todo else 0
    return (
        f"{task.name} at the {flags.scale} scale: {cells} cell{'s' * (cells > 1)} of "
        f"{flags.k1} x {flags.k2} runs, {todo:,} to train and {cells * flags.k1 * flags.k2 - todo:,} reused, "
        f"on {count} {jax.default_backend()} device{'s' * (count > 1)}. "
        f"Estimated time: about {estimated_time(work, cells)}."
    )


def _train(task: Task, setup: Setup, folder: Path, design: Design, runs: Runs) -> Iterator[int]:
    """Stores each chunk, and yields its number of runs."""
    seed, size = task.flags.seed, task.flags.chunk_size
    for chunk in run_chunks(
        seed, setup.program, setup.data, design, runs=runs, chunk_size=size, rows=setup.rows
    ):
        file = folder / "runs" / "chunk-{}-{}.npz".format(*chunk.runs[0])
        devices.on_first_host(functools.partial(write_runs, file, design, chunk.runs, _arrays(chunk)))
        yield len(chunk.runs)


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
    measure: Callable[[Path, Request], list[Report]] = measure_design,
    protocol: str = "default",
) -> tuple[Path, Results]:
    """Trains whatever the run folder lacks, measures every cell, and writes `results.json`."""
    flags = task.flags
    request = Request(**values(flags, Measuring), seed=flags.seed)
    designs = {n: task.design(n) for n in task.sizes()}
    _check_measurable(task, list(designs))
    config = {"task": task.name, "protocol": protocol} | values(flags, Training) | {"n": list(designs)}
    # The data is known by its content, so it may move.
    settings = {name: value for name, value in config.items() if name not in _PATHS}
    settings["data_digest"] = task.digest
    folder = flags.out or _default_folder(task.name, settings)
    cells = {(n, m): run_folder.cell_folder(folder, n, m) for m in flags.m for n in designs}

    with contextlib.ExitStack() as held:
        devices.on_first_host(lambda: held.enter_context(run_folder.claim(folder, settings)))
        devices.on_first_host(lambda: _settle(task, folder, designs))
        stored = {cell: read_design(path)[0] for cell, path in cells.items()}
        missing = {cell: run_folder.missing_runs(path, stored[cell]) for cell, path in cells.items()}
        used = np.unique(np.concatenate([each.indices for each in stored.values()], None))
        workspace = Workspace(folder, used, progress)
        if task.summary:
            say(f"Data: {task.summary}")
        say(_announcement(task, missing, workspace))

        total = len(cells) * flags.k1 * flags.k2

        def trained() -> Iterator[Cell]:
            done = total - sum(map(len, missing.values()))
            # The largest m takes longest to measure, so it goes first, while there is still training to do.
            for cell in sorted(cells, key=lambda cell: -cell[1]):
                if len(missing[cell]):
                    setup = task.setup(*cell, workspace)
                    progress("Runs", done, total)
                    for count in _train(task, setup, cells[cell], stored[cell], missing[cell]):
                        progress("Runs", done := done + count, total)
                yield cell

        quick = flags.tuples == "auto" and max(designs) <= _QUICK_ROWS
        measured = _measure_each(trained(), lambda cell: measure(cells[cell], request), quick=quick)
        reports = [report for cell in cells for report in measured[cell]]
        samples = [
            _memorised(task, stored[cell], report) if report is measured[cell][-1] else []
            for cell in cells
            for report in measured[cell]
        ]
        results = Results(reports, config | values(flags, Measuring), versions(), samples)
        devices.on_first_host(lambda: write_json(folder / RESULTS_FILE, results.to_dict()))
    return folder, results
