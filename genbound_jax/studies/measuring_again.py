"""Reading back what is stored: `load_outputs`, and the reports of any file or folder that holds runs."""

from __future__ import annotations

import dataclasses
import warnings
from pathlib import Path

from genbound_jax.losses.builtin import default_loss
from genbound_jax.report import Note, Report, as_params
from genbound_jax.runs.record import Kind, Record
from genbound_jax.storage.design_file import chunk_files
from genbound_jax.storage.files import DESIGN_FILE, read_npz
from genbound_jax.storage.folder_store import FolderStore
from genbound_jax.storage.folders import Folder, run_parts, sweep_parts, task_cells
from genbound_jax.storage.run_folder import TUNED, read_settings
from genbound_jax.studies.audits import read_audit
from genbound_jax.studies.measures import Measure, requested_measures
from genbound_jax.studies.named_arrays import measure_arrays
from genbound_jax.studies.stored_outputs import StoredOutputs, measure_store, outputs_in


def _own_m(record: Record) -> int:
    """The m that a task's cell was trained for. Other learners have none."""
    return record.largest_m if record.kind is Kind.TASK else 0


def _planned_cells(folder: Path) -> list[Path]:
    """The subfolders of a study or a run, with those that its settings name but that are not there yet."""
    cells = sweep_parts(folder)
    for part in (folder, *run_parts(folder)):
        settings = read_settings(part)
        cells += dict.fromkeys([*task_cells(part), *(settings.cells(part) if settings else [])])
    return cells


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


def _place_in_order(store: FolderStore) -> tuple[object, ...]:
    """A key that sorts by name, hyper-parameters, m and n, with numbers in their own order."""
    params = [(name, isinstance(value, str), value) for name, value in store.record.params.items()]
    return store.record.name or "", params, _own_m(store.record), store.design.n


def _stores_in(folder: Path) -> list[FolderStore]:
    """A design folder itself, or those of a study or a run that have runs to measure."""
    if (folder / DESIGN_FILE).is_file() or chunk_files(folder):
        return [FolderStore(folder)]
    cells = _planned_cells(folder)
    started = [FolderStore(cell) for cell in cells if any(cell.glob("*"))]
    ready = {store.folder: store for store in started if store.finished_prefix()}
    if waiting := [str(cell.relative_to(folder)) for cell in cells if cell not in ready]:
        complaint = (
            f"The runs of {', '.join(waiting)} are missing from {folder}. Run the same study or command "
            "again to finish them."
        )
        if not ready:
            raise ValueError(complaint)
        warnings.warn(complaint, stacklevel=3)
    if run_parts(folder):
        _name_tuned_cells(list(ready.values()))
    return sorted(ready.values(), key=_place_in_order)


def _keep_finished_start(store: FolderStore) -> None:
    """Of a cell that was stopped early only the start is used, and a note says so."""
    planned, finished = store.design.masks.shape[:2], store.finished_prefix()
    if finished and finished != planned:
        store.keep(*finished)
        text = "Only the first {} x {} of {} x {} runs are finished, and were used."
        store.notes = (Note(text.format(*finished, *planned), "prefix"),)


def load_outputs(folder: Folder) -> list[StoredOutputs]:
    """The outputs that a study or a sweep kept in its folder, to measure or plot in any other way.

    Nothing is trained or written. Of a learner that was stopped early you get the finished start, with a
    warning.

    Args:
        folder: the `out` of `study`, `sweep` or `sweep_epochs`, or one of a study's subfolders.

    Returns:
        An entry for each learner, setting of its hyper-parameters, n and epoch, in that order. Each has
        `name`, `params`, `n`, `epoch`, `design`, `outputs` with shape (k1, k2, n, 2, ...), `labels` with
        shape (k1, n, 2), `classes` and `summary`. Its method `losses(loss, ...)` is `tuple_losses` on those.

    >>> import tempfile, numpy as np, genbound_jax as gb
    >>> x = np.linspace(-1, 1, 40)
    >>> learner = (lambda key, train: train[0].mean(), lambda mean, samples: samples[0] - mean)
    >>> with tempfile.TemporaryDirectory() as out:
    ...     _ = gb.study(0, {"shift": learner}, (x, x > 0), loss="auc", n=10, k1=1, k2=4, out=out)
    ...     (stored,) = load_outputs(out)
    >>> stored.name, stored.outputs.shape, gb.estimate(stored.design, stored.losses("auc_error")).test_risk
    ('shift', (1, 4, 10, 2), 0.0)
    """
    found = []
    for store in _stores_in(Path(folder).expanduser()):
        if store.record.kind in (Kind.SWEEP, Kind.STUDY):
            _keep_finished_start(store)
            for note in store.notes:
                warnings.warn(f"{store.folder.name}: {note}", stacklevel=2)
            found += outputs_in(store, store.kept_record())
    if not found:
        raise ValueError(
            f"{folder} holds no runs of a study or a sweep. Give the folder that was their `out`."
        )
    return found


def _measures(record: Record, flags: Measure) -> list[Measure]:
    """A task's default loss follows m, so at another m it does not count as chosen."""
    m = _own_m(record)
    is_other_m = m and flags.options.get("m", m) != m
    if is_other_m and record.measures[0].loss == default_loss(m):
        return [flags]
    return requested_measures(record.measures, flags)


def _measure_stores(
    stores: list[FolderStore], flags: Measure, k1: int | None, k2: int | None
) -> list[Report]:
    reports = []
    for store in stores:
        all_k1, all_k2, _ = store.design.masks.shape
        if (k1, k2) != (None, None):
            store.keep(all_k1 if k1 is None else k1, all_k2 if k2 is None else k2)
        elif store.record.kind is not Kind.JOBS:
            _keep_finished_start(store)
        origin = Note(f"These runs are those of {store.folder.name}.", "origin")
        for report in measure_store(store, store.kept_record(), _measures(store.record, flags)):
            is_unclear = len(stores) > 1 and _own_m(store.record) not in (0, report.m)
            reports.append(
                dataclasses.replace(report, notes=(*report.notes, origin)) if is_unclear else report
            )
    return reports


def measure_path(path: Path, flags: Measure, k1: int | None, k2: int | None) -> list[Report]:
    """The reports of whatever `genbound estimate` is given. `k1` and `k2` choose a start of a design."""
    if stores := _stores_in(path):
        return _measure_stores(stores, flags, k1, k2)
    audit = read_audit(path) if path.is_dir() else None
    if (k1, k2) != (None, None):
        raise ValueError("`k1` and `k2` choose among a design's runs. Leave them out for a file or an audit.")
    if audit is None:
        return [measure_arrays(read_npz(path), flags)]
    report = measure_arrays(audit.arrays, flags)
    notes = (*audit.notes, *report.notes)
    return [dataclasses.replace(report, loss=audit.loss, epoch=audit.epoch, notes=notes)]
