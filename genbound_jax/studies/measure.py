"""Reports from stored arrays: an input file, a design with its runs, a run folder or a study."""

from __future__ import annotations

import dataclasses
import json
import warnings
from pathlib import Path

from genbound_jax.estimation.estimate import estimate
from genbound_jax.langevin.bounds import with_sgld_bounds
from genbound_jax.langevin.information import SGLDInformation
from genbound_jax.losses.builtin import builtin
from genbound_jax.report import Note, Report, as_params
from genbound_jax.storage.files import DESIGN_FILE, Arrays, read_npz
from genbound_jax.storage.run_folder import Cell, read_settings, stored_cells
from genbound_jax.storage.store import FolderStore
from genbound_jax.storage.study_folder import run_parts, sweep_parts
from genbound_jax.studies.audits import read_audit
from genbound_jax.studies.inputs import STORED, requested_design, requested_losses
from genbound_jax.studies.settings import TUNED, Request


def measure_arrays(arrays: Arrays, request: Request) -> Report:
    """The report of the arrays of an input file."""
    design, members = requested_design(arrays)
    return estimate(
        design,
        requested_losses(arrays, request),
        members=members,
        tuples=request.parsed_tuples(),
        pool=request.pool,
        estimator=request.estimator,
        bounds=request.bounds,
        grid=request.grid,
        seed=request.seed,
    )


def _with_cell_defaults(request: Request, loss: str, m: int) -> Request:
    """Unless told otherwise, a run's cell is measured with the loss and m that it was trained for."""
    if request.loss is None and request.m in (None, m):
        return dataclasses.replace(request, loss=loss, m=m or None)
    if request.loss not in (None, STORED) and request.m is None and builtin(str(request.loss)).allows(m):
        return dataclasses.replace(request, m=m)
    return request


def _input_arrays(store: FolderStore, runs: Arrays, request: Request) -> Arrays:
    """A sweep's outputs under the keys of an input file. A lone array is what the loss reads."""
    arrays = {name.removeprefix("outputs."): runs[name] for name in runs if name.startswith("outputs.")}
    if "outputs" in runs:
        if request.loss is None:
            raise ValueError(
                f"{store.folder} has one array of outputs, with shape {runs['outputs'].shape[4:]} for each "
                "sample. Say which `loss` to measure on it."
            )
        is_label = runs["outputs"].ndim == 4
        keys = {"classes": "predictions" if is_label else "logits", "scores": "scores"}
        key = "losses" if request.loss == STORED else keys.get(builtin(request.loss).reads, "embeddings")
        arrays = {key: runs["outputs"]}
    if "labels" in arrays:
        arrays["labels"] = store.common_labels(arrays["labels"])
    elif "labels" in store.shared:
        arrays["labels"] = store.shared["labels"]
    elif request.loss and request.loss != STORED and builtin(request.loss).reads != "views":
        raise ValueError(
            f"{store.folder} has no labels, which the {request.loss} loss needs. Sweep with data (x, y), or "
            "let predict return a dict that also has labels."
        )
    return arrays | store.design._asdict()


def by_epoch(store: FolderStore, runs: Arrays) -> dict[int | None, Arrays]:
    """The arrays of each stored epoch; under None if the learner has no epochs."""
    if "epochs" not in store.shared:
        return {None: runs}
    stages = enumerate(store.shared["epochs"].tolist())
    return {epoch: {name: array[:, :, stage] for name, array in runs.items()} for stage, epoch in stages}


def _measure_sweep(store: FolderStore, runs: Arrays, request: Request) -> list[Report]:
    """A study's cell has a name, hyper-parameters and a default loss. A plain sweep has none."""
    shared = store.shared
    if "loss" in shared:
        asked, request = request, _with_cell_defaults(request, str(shared["loss"]), int(shared["m"]))
        options = json.loads(str(shared["loss_options"])) if asked.loss is None and request.loss else {}
        unset = {name: value for name, value in options.items() if getattr(asked, name, False) is None}
        request = dataclasses.replace(request, **unset)
    name, params = (
        (str(shared["name"]), json.loads(str(shared["params"]))) if "name" in shared else (None, {})
    )
    reports = []
    for epoch, arrays in by_epoch(store, runs).items():
        report = measure_arrays(_input_arrays(store, arrays, request), request)
        reports.append(dataclasses.replace(report, name=name, params=params, epoch=epoch))
    return reports


def measure_store(store: FolderStore, request: Request) -> list[Report]:
    """The reports of a design's runs: one, or for a run's cell one for each stored epoch."""
    runs, shared = store.read(), store.shared | store.design._asdict()
    if store.is_for_jobs:
        return [measure_arrays(shared | runs, request)]
    if "learner_digest" in shared:
        return _measure_sweep(store, runs, request)
    if lacking := {"loss", "m", "fitted_numbers"} - shared.keys():
        raise ValueError(f"{store.folder / DESIGN_FILE} lacks {', '.join(lacking)}. Run its command again.")
    request = _with_cell_defaults(request, str(shared["loss"]), int(shared["m"]))
    reports = []
    for epoch, outputs in by_epoch(store, runs).items():
        arrays = shared | outputs
        report = measure_arrays(arrays, request)
        if "sgld_valid" in arrays:
            information = SGLDInformation._make(arrays[f"sgld_{name}"] for name in SGLDInformation._fields)
            report = with_sgld_bounds(report, information, fitted_numbers=int(shared["fitted_numbers"]))
        if report.samples and "positions" in shared:
            in_the_data = dataclasses.replace(report.samples, index=shared["positions"][report.samples.index])
            report = dataclasses.replace(report, samples=in_the_data)
        reports.append(dataclasses.replace(report, epoch=epoch))
    return reports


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


def _in_order(reports: list[Report]) -> list[Report]:
    """By name, hyper-parameters, m and n, with numbers in their own order."""

    def place(report: Report) -> tuple[object, ...]:
        params = [(name, isinstance(value, str), value) for name, value in report.params.items()]
        return report.name or "", params, report.m, report.n

    return sorted(reports, key=place)


def _measure_tuned_runs(folder: Path, request: Request) -> list[Report]:
    """The run folders of several values of hyper-parameters. `folder` may be one of them."""
    parts = _started(folder, [*([folder] if stored_cells(folder) else []), *run_parts(folder)])
    fixed = {}
    for part in parts:
        if not (settings := read_settings(part)):
            raise ValueError(f"The settings of {part} are damaged. Run the same command again to mend them.")
        fixed[part] = settings.fixed
    varied = [name for name in TUNED if len({str(each.get(name)) for each in fixed.values()}) > 1]
    reports = []
    for part, each in fixed.items():
        params = as_params({name: each.get(name) for name in varied})
        for report in _measure_run(part, request):
            reports.append(dataclasses.replace(report, name=str(each.get("task")), params=params))
    return _in_order(reports)


def measure_path(path: Path, request: Request) -> list[Report]:
    """The reports of whatever `genbound estimate` is given."""
    if (path / DESIGN_FILE).is_file():
        return _measure_folder(FolderStore(path), request)
    if parts := sweep_parts(path):
        stores = map(FolderStore, _started(path, parts))
        return _in_order([report for store in stores for report in _measure_folder(store, request)])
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
