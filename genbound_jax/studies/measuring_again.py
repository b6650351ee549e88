"""Reports from stored arrays: an input file, a design with its runs, a run folder or a study."""

from __future__ import annotations

import dataclasses
import warnings
from pathlib import Path

from genbound_jax.losses.builtin import default_loss
from genbound_jax.report import Note, Report, as_params
from genbound_jax.runs.record import Kind, Record
from genbound_jax.storage.files import DESIGN_FILE, read_npz
from genbound_jax.storage.folder_store import FolderStore
from genbound_jax.storage.folders import run_parts, sweep_parts, task_cells
from genbound_jax.storage.run_folder import TUNED, read_settings
from genbound_jax.studies.audits import read_audit
from genbound_jax.studies.inputs import measure_arrays
from genbound_jax.studies.measures import Measure, requested_measures
from genbound_jax.studies.stored_outputs import measure_store, place_in_study

# How many supersamples and masks to measure. None stands for all.
Sizes = tuple[int | None, int | None]


def _own_m(record: Record) -> int:
    """The m that a task's cell was trained for. Other learners have none."""
    return record.largest_m if record.kind is Kind.TASK else 0


def _measures(record: Record, flags: Measure) -> list[Measure]:
    """A task's default loss follows m, so at another m it does not count as chosen."""
    m = _own_m(record)
    is_other_m = m and flags.options.get("m", m) != m
    if is_other_m and record.measures[0].loss == default_loss(m):
        return [flags]
    return requested_measures(record.measures, flags)


def _noted(reports: list[Report], note: Note) -> list[Report]:
    return [dataclasses.replace(report, notes=(*report.notes, note)) for report in reports]


def _measure_folder(store: FolderStore, flags: Measure, sizes: Sizes) -> list[Report]:
    """The runs asked for. By default all, or the finished start of a cell that was stopped early."""
    k1, k2, _ = store.design.masks.shape
    finished = None
    if sizes != (None, None):
        store.keep(k1 if sizes[0] is None else sizes[0], k2 if sizes[1] is None else sizes[1])
    elif store.record.kind is not Kind.JOBS and (finished := store.finished_prefix()):
        store.keep(*finished)
    reports = measure_store(store, store.kept_record(), _measures(store.record, flags))
    if finished is None or finished == (k1, k2):
        return reports
    text = (
        f"Only the first {finished[0]} x {finished[1]} of {k1} x {k2} runs are finished, and were measured."
    )
    return _noted(reports, Note(text, "prefix"))


def _planned_cells(folder: Path) -> list[Path]:
    """The subfolders of a study or a run, with those that its settings name but that are not there yet."""
    cells = sweep_parts(folder)
    for part in (folder, *run_parts(folder)):
        settings = read_settings(part)
        cells += dict.fromkeys([*task_cells(part), *(settings.cells(part) if settings else [])])
    return cells


def _started(folder: Path, cells: list[Path]) -> list[FolderStore]:
    """The cells that have runs to measure."""
    stores = {cell: FolderStore(cell) for cell in cells if cell.is_dir() and any(cell.iterdir())}
    ready = {cell: store for cell, store in stores.items() if store.finished_prefix()}
    if waiting := [str(cell.relative_to(folder)) for cell in cells if cell not in ready]:
        complaint = (
            f"The runs of {', '.join(waiting)} are missing from {folder}. Run the same study or command "
            "again to finish them."
        )
        if not ready:
            raise ValueError(complaint)
        warnings.warn(complaint, stacklevel=2)
    return list(ready.values())


def _name_tuned_cells(stores: list[FolderStore]) -> None:
    """Names each cell of a run with several values of hyper-parameters by its task and those values."""
    settings = []
    for store in stores:
        of_folder = read_settings(store.folder.parent)
        settings.append(store.record.identity.settings or (of_folder.fixed if of_folder else {}))
    varied = [name for name in TUNED if len({str(each.get(name)) for each in settings}) > 1]
    for store, each in zip(stores, settings, strict=True):
        params = as_params({name: each.get(name) for name in varied})
        store.record = dataclasses.replace(store.record, name=str(each.get("task")), params=params)


def _measure_cells(folder: Path, cells: list[Path], flags: Measure, sizes: Sizes) -> list[Report]:
    stores = _started(folder, cells)
    if run_parts(folder):
        _name_tuned_cells(stores)

    def place(store: FolderStore) -> tuple[object, ...]:
        return *place_in_study(store.record.name, store.record.params), _own_m(store.record), store.design.n

    reports = []
    for store in sorted(stores, key=place):
        own = _measure_folder(store, flags, sizes)
        is_unclear = len(stores) > 1 and _own_m(store.record) not in (0, own[0].m)
        origin = Note(f"These runs are those of {store.folder.name}.", "origin")
        reports += _noted(own, origin) if is_unclear else own
    return reports


def measure_path(path: Path, flags: Measure, sizes: Sizes = (None, None)) -> list[Report]:
    """The reports of whatever `genbound estimate` is given."""
    if (path / DESIGN_FILE).is_file():
        return _measure_folder(FolderStore(path), flags, sizes)
    if path.is_dir() and (cells := _planned_cells(path)):
        return _measure_cells(path, cells, flags, sizes)
    audit = read_audit(path) if path.is_dir() else None
    if path.is_dir() and audit is None:
        raise ValueError(
            f"{path} holds no design and no runs. Give an .npz file, a design's or run's folder, "
            "or the folder in which LiRA has y_train.npy or Privacy Meter has signals."
        )
    if sizes != (None, None):
        raise ValueError(
            "`k1` and `k2` choose among the runs of a design. Leave them out for a file or an audit."
        )
    if audit is None:
        return [measure_arrays(read_npz(path), flags)]
    report = measure_arrays(audit.arrays, flags)
    return [
        dataclasses.replace(report, loss=audit.loss, epoch=audit.epoch, notes=(*audit.notes, *report.notes))
    ]
