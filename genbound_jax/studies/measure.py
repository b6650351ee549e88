"""Reports from stored arrays: an input file, a design with its runs, or a whole run folder."""

from __future__ import annotations

import dataclasses
import warnings
from pathlib import Path

from genbound_jax.design import Design
from genbound_jax.estimation.estimate import estimate
from genbound_jax.langevin.bounds import with_sgld_bounds
from genbound_jax.langevin.information import SGLDInformation
from genbound_jax.losses.builtin import builtin
from genbound_jax.report import Note, Report
from genbound_jax.storage.files import DESIGN_FILE, Arrays, read_npz
from genbound_jax.storage.run_folder import Cell, read_settings, stored_cells
from genbound_jax.storage.store import FolderStore
from genbound_jax.studies.inputs import requested_losses
from genbound_jax.studies.settings import Request


def measure_arrays(arrays: Arrays, request: Request) -> Report:
    """The report of the arrays of an input file."""
    losses = requested_losses(arrays, request)
    masks = arrays["masks"]
    return estimate(
        Design(arrays["indices"], masks) if "indices" in arrays and masks.ndim == 3 else masks,
        losses,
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
        return dataclasses.replace(request, loss=loss, m=m)
    if request.loss is not None and request.m is None and builtin(request.loss).allows(m):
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
        arrays = {keys.get(builtin(request.loss).reads, "embeddings"): runs["outputs"]}
    if "labels" in arrays:
        arrays["labels"] = store.common_labels(arrays["labels"])
    elif "labels" in store.shared:
        arrays["labels"] = store.shared["labels"]
    elif request.loss and builtin(request.loss).reads != "views":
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
    if "loss" in store.shared:
        request = _with_cell_defaults(request, str(store.shared["loss"]), int(store.shared["m"]))
    return [
        dataclasses.replace(measure_arrays(_input_arrays(store, arrays, request), request), epoch=epoch)
        for epoch, arrays in by_epoch(store, runs).items()
    ]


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
            f"{folder} holds no design and no runs. Give an .npz file, or a design's or run's folder."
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


def measure_path(path: Path, request: Request) -> list[Report]:
    """The reports of whatever `genbound estimate` is given."""
    if (path / DESIGN_FILE).is_file():
        return _measure_folder(FolderStore(path), request)
    if path.is_dir():
        return _measure_run(path, request)
    if (request.k1, request.k2) != (None, None):
        raise ValueError("`k1` and `k2` choose among the runs of a folder. Leave them out for a file.")
    return [measure_arrays(read_npz(path), request)]
