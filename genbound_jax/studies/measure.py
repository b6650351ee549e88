"""Reports from stored arrays: an input file, a design with its runs, a run folder or a study."""

from __future__ import annotations

import dataclasses
import warnings
from pathlib import Path

from genbound_jax.design import design_arrays
from genbound_jax.estimation.estimate import estimate
from genbound_jax.losses.builtin import builtin
from genbound_jax.losses.outputs import ESTIMATOR_METHODS
from genbound_jax.report import Note, Report, as_params
from genbound_jax.storage.files import DESIGN_FILE, Arrays, read_npz
from genbound_jax.storage.folders import run_parts, sweep_parts
from genbound_jax.storage.run_folder import Cell, read_settings, stored_cells
from genbound_jax.storage.store import FolderStore
from genbound_jax.studies.audits import read_audit
from genbound_jax.studies.inputs import STORED, requested_design, requested_losses
from genbound_jax.studies.measure_settings import Measure, requested_measures, stored_measures
from genbound_jax.studies.settings import TUNED, Request, given_values
from genbound_jax.studies.stored_outputs import (
    StoredOutputs,
    as_in_its_study,
    by_epoch,
    measure_cell,
    outputs_in,
    place_in_study,
)
from genbound_jax.studies.tracking import with_tracked_bounds


def measure_arrays(arrays: Arrays, request: Request) -> Report:
    """The report of the arrays of an input file."""
    design, members = requested_design(arrays)
    losses = requested_losses(arrays, request)
    options = Measure(None, losses.name, given_values(request)).of_estimate
    return estimate(design, losses, members=members, **options)


def _as_input_file(stored: StoredOutputs, folder: Path, request: Request) -> Arrays:
    """Outputs that have no built-in loss named for them, under the keys of an input file."""
    if request.loss == STORED and not isinstance(stored.outputs, dict):
        outputs = {"losses": stored.outputs}
    elif isinstance(stored.outputs, dict) and not stored.outputs.keys() & ESTIMATOR_METHODS.keys():
        outputs = stored.outputs
    else:
        raise ValueError(
            f"The outputs in {folder} do not say what they are for. Say which `loss` to measure."
        )
    labels = {} if stored.labels is None else {"labels": stored.labels}
    return outputs | labels | design_arrays(stored.design)


def _measure_sweep(store: FolderStore, request: Request) -> list[Report]:
    """A study's cell knows its measures. A plain sweep needs a loss, unless its outputs have names."""
    if request.loss != STORED:
        of_the_study = stored_measures(store.shared, warn=request.loss is None)
        if measures := requested_measures(of_the_study, request):
            return measure_cell(store, measures)
    reports = []
    for stored in outputs_in(store):
        report = measure_arrays(_as_input_file(stored, store.folder, request), request)
        reports.append(as_in_its_study(report, stored, store))
    return reports


def _with_cell_defaults(request: Request, loss: str, m: int) -> Request:
    """Unless told otherwise, a run's cell is measured with the loss and m that it was trained for."""
    if request.loss is None and request.m in (None, m):
        return dataclasses.replace(request, loss=loss, m=m)
    if request.loss not in (None, STORED) and request.m is None and builtin(str(request.loss)).allows(m):
        return dataclasses.replace(request, m=m)
    return request


def _measure_task_cell(store: FolderStore, request: Request) -> list[Report]:
    """The reports of one cell of `genbound run`, for each stored epoch."""
    shared = store.shared | design_arrays(store.design)
    if lacking := {"loss", "m", "fitted_numbers"} - shared.keys():
        raise ValueError(f"{store.folder / DESIGN_FILE} lacks {', '.join(lacking)}. Run its command again.")
    request = _with_cell_defaults(request, str(shared["loss"]), int(shared["m"]))
    reports = []
    for epoch, outputs in by_epoch(store, store.read()).items():
        report = measure_arrays(shared | outputs, request)
        if "sgld_valid" in outputs:
            tracked = {name.removeprefix("sgld_"): array for name, array in outputs.items()}
            report = with_tracked_bounds(report, tracked, int(shared["fitted_numbers"]))
        if report.samples and "positions" in shared:
            in_the_data = dataclasses.replace(report.samples, index=shared["positions"][report.samples.index])
            report = dataclasses.replace(report, samples=in_the_data)
        reports.append(dataclasses.replace(report, epoch=epoch))
    return reports


def measure_store(store: FolderStore, request: Request) -> list[Report]:
    """The reports of a design's runs, for each measure and stored epoch."""
    if store.is_for_jobs:
        return [measure_arrays(store.shared | design_arrays(store.design) | store.read(), request)]
    if "learner_digest" in store.shared:
        return _measure_sweep(store, request)
    return _measure_task_cell(store, request)


def _noted(report: Report, note: Note) -> Report:
    return dataclasses.replace(report, notes=(*report.notes, note))


def _measure_folder(store: FolderStore, request: Request) -> list[Report]:
    """The runs asked for. By default all, or the finished start of a run's cell that was stopped early."""
    k1, k2, _ = store.design.masks.shape
    if (request.k1, request.k2) != (None, None):
        store.keep(k1 if request.k1 is None else request.k1, k2 if request.k2 is None else request.k2)
        return measure_store(store, request)
    finished = None if store.is_for_jobs else store.finished_prefix()
    if finished is None or finished == (k1, k2):
        return measure_store(store, request)
    store.keep(*finished)
    text = (
        f"Only the first {finished[0]} x {finished[1]} of {k1} x {k2} runs are finished, and were measured."
    )
    return [_noted(report, Note(text, "prefix")) for report in measure_store(store, request)]


def _measure_run(folder: Path, request: Request) -> list[Report]:
    settings, cells = read_settings(folder), stored_cells(folder)
    if not cells and not settings:
        raise ValueError(
            f"{folder} holds no design and no runs. Give an .npz file, a design's or run's folder, "
            "or the folder in which LiRA has y_train.npy or Privacy Meter has signals."
        )
    planned = {Cell(n, m) for n in settings.n for m in settings.m} if settings else set()
    stores = {cell: FolderStore(cell.within(folder)) for cell in cells if any(cell.within(folder).iterdir())}
    ready = [cell for cell, store in stores.items() if store.finished_prefix()]
    if waiting := sorted({*planned, *cells} - {*ready}):
        names = ", ".join(cell.within(folder).name for cell in waiting)
        complaint = (
            f"The runs of {names} are missing from {folder}. Run the same command again to finish them."
        )
        if not ready:
            raise ValueError(complaint)
        warnings.warn(complaint, stacklevel=2)
    reports = []
    for cell in ready:
        origin = Note(f"These runs are those of {cell.within(folder).name}.", "origin")
        for report in _measure_folder(stores[cell], request):
            is_unclear = len(ready) > 1 and report.m != cell.m
            reports.append(_noted(report, origin) if is_unclear else report)
    return reports


def _has_runs(folder: Path) -> bool:
    cells = [folder, *(cell.within(folder) for cell in stored_cells(folder))]
    return any(FolderStore(cell).finished_prefix() for cell in cells if (cell / DESIGN_FILE).is_file())


def _started(folder: Path, parts: list[Path]) -> list[Path]:
    """The parts of a study that have runs to measure."""
    ready = list(filter(_has_runs, parts))
    if waiting := [part.name for part in parts if part not in ready]:
        complaint = f"The runs of {', '.join(waiting)} are missing from {folder}. Run the study again."
        if not ready:
            raise ValueError(complaint)
        warnings.warn(complaint, stacklevel=2)
    return ready


def _measure_tuned_runs(folder: Path, request: Request) -> list[Report]:
    """The run folders of several values of hyper-parameters. `folder` may be one of them."""
    parts = _started(folder, [*([folder] if stored_cells(folder) else []), *run_parts(folder)])
    fixed = {}
    for part in parts:
        if not (settings := read_settings(part)):
            raise ValueError(
                f"The settings of {part} are damaged. Remove its settings.json, and run the command again."
            )
        fixed[part] = settings.fixed
    varied = [name for name in TUNED if len({str(each.get(name)) for each in fixed.values()}) > 1]
    reports = []
    for part, each in fixed.items():
        params = as_params({name: each.get(name) for name in varied})
        for report in _measure_run(part, request):
            reports.append(dataclasses.replace(report, name=str(each.get("task")), params=params))
    return sorted(reports, key=lambda each: (*place_in_study(each.name, each.params), each.m, each.n))


def measure_path(path: Path, request: Request) -> list[Report]:
    """The reports of whatever `genbound estimate` is given."""
    if (path / DESIGN_FILE).is_file():
        return _measure_folder(FolderStore(path), request)
    if parts := sweep_parts(path):
        stores = map(FolderStore, _started(path, parts))
        reports = [report for store in stores for report in _measure_folder(store, request)]
        return sorted(reports, key=lambda each: (*place_in_study(each.name, each.params), each.n))
    if run_parts(path):
        return _measure_tuned_runs(path, request)
    audit = read_audit(path) if path.is_dir() else None
    if path.is_dir() and audit is None:
        return _measure_run(path, request)
    if (request.k1, request.k2) != (None, None):
        raise ValueError(
            "`k1` and `k2` choose among the runs of a design. Leave them out for a file or an audit."
        )
    if audit is None:
        return [measure_arrays(read_npz(path), request)]
    report = measure_arrays(audit.arrays, request)
    return [
        dataclasses.replace(report, loss=audit.loss, epoch=audit.epoch, notes=(*audit.notes, *report.notes))
    ]
