"""A built-in task as a study: the plan of its cells, in a run folder."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import numpy as np

from genbound_jax import devices
from genbound_jax.design import Design
from genbound_jax.exports.results import Results, check_replaceable
from genbound_jax.reading.pool import read_pool
from genbound_jax.runs.record import Identity, Kind, Record
from genbound_jax.storage import run_folder
from genbound_jax.storage.design_file import is_damaged, read_design
from genbound_jax.storage.files import DESIGN_FILE, remove_partial_files
from genbound_jax.storage.folder_store import stored_runs
from genbound_jax.storage.folders import task_cell, task_cells
from genbound_jax.storage.run_folder import Settings
from genbound_jax.studies.cells import Cell, open_cell
from genbound_jax.studies.measures import Measure, check_measure
from genbound_jax.studies.runner import Plan, carry_out
from genbound_jax.support.arrays import check_choice
from genbound_jax.support.wording import counted
from genbound_jax.tasks.features import Workspace
from genbound_jax.tasks.flags import Measuring, ResolvedFlags, Training, Tuning, values
from genbound_jax.tasks.task import Task
from genbound_jax.training.chunks import Mapped
from genbound_jax.training.digests import data_digests
from genbound_jax.training.progress import Workload

_PATHS = ("data", "images")
_QUICK_ROWS = 1000


def _config(task: Task, flags: ResolvedFlags) -> dict[str, object]:
    trained = values(flags, Training) | values(flags, Tuning) | {"n": list(task.sizes())}
    return {"task": task.name, "protocol": task.protocol} | trained


def _settings(task: Task, flags: ResolvedFlags) -> Settings:
    # The data is known by its content, so it may move.
    placeless = {name: value for name, value in _config(task, flags).items() if name not in _PATHS}
    return Settings.of(placeless | {"data_digest": task.digest})


def _measure(task: Task, m: int) -> Measure:
    """The measure that the flags spell, at one m."""
    flags, usable = task.flags, task.losses(m)
    loss = flags.loss or usable[0]
    check_choice(f"loss for {task.name} at m = {m}:", loss, usable)
    return Measure.of_flags(values(flags, Measuring) | {"loss": loss, "m": m, "seed": flags.seed})


def _with_stored_draws(design: Design, folder: Path) -> Design:
    """The stored samples and masks rule, since another NumPy release may draw differently from one seed."""
    if is_damaged(folder):
        warnings.warn(f"{folder / DESIGN_FILE} is damaged. It is drawn again from the seed.", stacklevel=2)
    elif (folder / DESIGN_FILE).exists():
        stored = read_design(folder).design
        if stored.used_samples.shape == design.used_samples.shape:
            masks = np.concatenate([stored.masks, design.masks[:, stored.masks.shape[1] :]], 1)
            return design._replace(**stored._asdict() | {"masks": masks[:, : design.masks.shape[1]]})
    return design


def _shared_records(task: Task) -> dict[int, Record]:
    """At each n, what the records of all cells share. Most tasks have one pool, which is read once."""
    is_part = task.positions is not None and task.positions[-1] >= task.size
    record = Record(kind=Kind.TASK, positions=task.positions if is_part else None)
    records, last_samples = {}, None
    for n in task.sizes():
        samples, labels = task.data(n)
        if samples is not last_samples:
            pool = read_pool((samples, labels), groups=False if task.groups is None else task.groups)
            _, digest = data_digests(pool.samples, pool.labels)
            record = dataclasses.replace(record, data_digest=digest, notes=task.notes + pool.notes)
        records[n], last_samples = record, samples
    return records


def _check_other_cells(cells: Sequence[Cell], *, trust_runs: bool) -> None:
    """The cells that a run folder has beside the wanted ones must be of the same learner."""
    wanted = {cell.folder for cell in cells}
    for folder, cell in {cell.folder.parent: cell for cell in cells if cell.folder}.items():
        for path in task_cells(folder):
            if path not in wanted and (stored := stored_runs(path)):
                record = dataclasses.replace(stored.record, identity=cell.record.identity)
                other = cell._replace(folder=path, design=stored.design, record=record)
                open_cell(other, trust_runs=trust_runs)


def _announce(task: Task, say: Callable[[str], None], workload: Workload) -> None:
    flags = task.flags
    cells = counted(len(flags.variants()) * len(flags.m) * len(task.sizes()), "cell")
    repeated = f" ({workload.repeated:,} trained again, to check them)" if workload.repeated else ""
    if task.summary:
        say(f"Data: {task.summary}")
    say(
        f"{task.name} at the {flags.scale} scale: {cells} of {flags.k1} x {flags.k2} runs, "
        f"{workload.new:,} to train and {workload.stored:,} reused{repeated}, "
        f"on {counted(jax.device_count(), f'{jax.default_backend()} device')}."
    )


def _is_quick(flags: ResolvedFlags, largest_n: int) -> bool:
    """Quick measuring is mostly compiling and NumPy on one core, so it goes on while the next cells train.

    Slow measuring does not, as Ctrl-C would wait for it. Nor does it on accelerators, whose memory the runs
    fill, or on several hosts, which must call their programs in one order.
    """
    small = flags.tuples == "auto" and largest_n <= _QUICK_ROWS
    return small and devices.on_cpu() and jax.process_count() == 1


def _plan(task: Task) -> Plan:
    """A cell for each combination of the hyper-parameters, each m and each n."""
    flags, variants = task.flags, task.flags.variants()
    designs = {n: task.design(n) for n in task.sizes()}
    measures = {(n, m): _measure(task, m) for m in flags.m for n in designs}
    settings = [_settings(task, variant) for variant in variants]
    folder = flags.out or run_folder.default_folder(task.name, settings)
    check_replaceable(folder)
    parts = run_folder.folders_of(folder, settings)
    is_first_host = jax.process_index() == 0

    def trainer(variant: ResolvedFlags, m: int, design: Design) -> Mapped:
        program, data, rows = task.setup(design.n, m, variant, workspace)
        return Mapped(flags.seed, program, data, design, chunk_size=flags.chunk_size, rows=rows)

    def write_settings() -> None:
        remove_partial_files(folder / "features")
        for part, own_settings in zip(parts, settings, strict=True):
            run_folder.write_settings(part, own_settings)

    cells: list[Cell] = []
    shared = _shared_records(task)
    for variant, part, own_settings in zip(variants, parts, settings, strict=True):
        for (n, m), measure in measures.items():
            path = task_cell(part, n, m)
            design = _with_stored_draws(designs[n], path)
            labels = task.labels(n)
            record = dataclasses.replace(
                shared[n],
                identity=Identity(settings=own_settings.fixed, files=task.files, epochs=tuple(flags.stops)),
                labels=None if labels is None else labels[design.indices],
                name=task.name if flags.varied else None,
                params={name: getattr(variant, name) for name in flags.varied},
                measures=[measure.stored()],
                fitted_numbers=task.fitted_numbers,
            )
            check_measure(measure, design, record)
            make_trainer = functools.partial(trainer, variant, m, design)
            cells.append(Cell(path, design, record, make_trainer, [measure]))
    used = np.unique(np.concatenate([cell.design.used_samples for cell in cells], None))
    workspace = Workspace(folder, used, tuple(task.files.values()))
    _check_other_cells(cells, trust_runs=flags.trust_runs)
    return Plan(cells, [folder, *parts], (), flags.trust_runs, write_settings, is_first_host)


def run_task(task: Task, say: Callable[[str], None]) -> tuple[Path, Results]:
    """Trains whatever the run folder lacks, measures every cell, and writes `results.json`."""
    flags = task.flags
    plan = dataclasses.replace(_plan(task), announce=functools.partial(_announce, task, say))
    config = _config(task, flags) | dict(flags.varied) | values(flags, Measuring)
    describe, overlap = task.describe if flags.show_samples else None, _is_quick(flags, max(task.sizes()))
    return plan.folders[0], carry_out(plan, task.reports, config, describe=describe, overlap=overlap)
