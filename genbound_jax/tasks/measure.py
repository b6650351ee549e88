"""Reports from stored arrays: an input file, a design with its runs, or a whole run folder."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from genbound_jax.estimation.describe import TupleLosses, builtin_m, stored_losses, tuple_losses
from genbound_jax.estimation.estimate import estimate
from genbound_jax.losses.evaluation import BUILTINS, default_loss
from genbound_jax.report import Report
from genbound_jax.storage.files import DESIGN_FILE, SETTINGS_FILE, Arrays, read_npz
from genbound_jax.storage.jobs import OUTPUT_KEYS
from genbound_jax.storage.run_folder import cell_folder, read_settings
from genbound_jax.storage.runs import read_design, read_runs
from genbound_jax.tasks.settings import Measuring
from genbound_jax.training.sgld import SGLDInformation
from genbound_jax.training.sgld_bounds import with_sgld_bounds


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request(Measuring):
    """What to measure on stored arrays."""

    m: int | None = None
    seed: int = 0
    loss_range: tuple[float, float] = (0.0, 1.0)
    clip: bool = False


def parse_tuples(flag: str) -> str | int:
    """`--tuples` as `estimate` takes it."""
    if flag in ("auto", "all"):
        return flag
    if not flag.isdecimal() or not int(flag):
        raise ValueError(f"--tuples must be auto, all or a count of at least 1, but is {flag!r}.")
    return int(flag)


def _need(arrays: Arrays, key: str, purpose: str) -> np.ndarray:
    if key not in arrays:
        raise ValueError(f"The key {key} is missing, and {purpose} needs it. The keys are {sorted(arrays)}.")
    return arrays[key]


def _given_losses(arrays: Arrays, request: Request) -> TupleLosses:
    options: dict[str, Any] = {"loss_range": request.loss_range, "clip": request.clip}
    if "losses" in arrays:
        m, losses = 1, stored_losses(arrays["losses"], **options)
    else:
        train, test = (_need(arrays, key, "a loss by role") for key in ("train_losses", "test_losses"))
        m, losses = train.ndim - arrays["masks"].ndim + 1, stored_losses(train=train, test=test, **options)
    if request.m not in (None, m):
        raise ValueError(
            f"The stored losses have m = {m}, not {request.m}. Another m needs outputs, such as embeddings."
        )
    return losses


def _outputs(arrays: Arrays, loss: str) -> np.ndarray:
    reads = BUILTINS[loss].reads
    if reads == "logits" and "logits" not in arrays:
        predictions = _need(arrays, "predictions", "without logits the zero_one loss")
        if predictions.size != 2 * arrays["masks"].size:
            raise ValueError(
                f"predictions has shape {predictions.shape}, not one label for each sample of each run. "
                "Save class scores as logits."
            )
        return predictions
    if reads == "logits" and arrays["logits"].size == 2 * arrays["masks"].size:
        raise ValueError(
            f"logits has shape {arrays['logits'].shape}, with no axis of 2 or more classes. "
            "Add it, or save predictions."
        )
    if reads == "scores" and "scores" not in arrays and arrays.get("logits", np.empty(0)).shape[-1:] == (2,):
        return arrays["logits"][..., 1].astype(float) - arrays["logits"][..., 0]
    return _need(arrays, reads, f"the {loss} loss")


def _losses(arrays: Arrays, request: Request) -> TupleLosses:
    _need(arrays, "masks", "every estimate")
    loss, m = request.loss, request.m
    if loss is None:
        present = [key for key in OUTPUT_KEYS if key in arrays] or ["train_losses"] * (
            "test_losses" in arrays
        )
        if "logits" in present and "predictions" in present:
            present.remove("predictions")
        if not present:
            raise ValueError(
                f"Nothing to measure: none of the keys {', '.join(OUTPUT_KEYS)} is among {sorted(arrays)}."
            )
        if len(present) > 1 and (m is None or {"losses", "train_losses"} & set(present)):
            raise ValueError(
                f"Both {present[0]} and {present[1]} are given. Choose with --loss, or store only one."
            )
        if present[0] in ("losses", "train_losses"):
            return _given_losses(arrays, request)
        if present == ["scores"]:
            loss = "auc" if m in (None, 2) else "listwise"
        else:
            loss = default_loss((2 if present == ["embeddings"] else 1) if m is None else m)
    m = builtin_m(loss, m)
    labels = None if loss in ("retrieval", "clip") else _need(arrays, "labels", f"the {loss} loss")
    thresholds = (
        arrays.get("thresholds") if BUILTINS[loss].reads == "embeddings" and loss != "retrieval" else None
    )
    return tuple_losses(
        loss, _outputs(arrays, loss), labels, m=m, thresholds=thresholds, loss_range=request.loss_range
    )


def measure_arrays(arrays: Arrays, request: Request) -> Report:
    """The report of the arrays of an input file."""
    losses = _losses(arrays, request)
    options: dict[str, Any] = {
        name: getattr(request, name) for name in ("pool", "estimator", "bounds", "grid", "seed")
    }
    return estimate(arrays["masks"], losses, tuples=parse_tuples(request.tuples), **options)


def _with_cell_defaults(request: Request, shared: Mapping[str, np.ndarray]) -> Request:
    """Unless told otherwise, a run's cell is measured with the loss and m that it was trained for."""
    if request.loss is None and request.m in (None, int(shared["m"])):
        return dataclasses.replace(request, loss=str(shared["loss"]), m=int(shared["m"]))
    builtin = BUILTINS.get(request.loss or "")
    if builtin and request.m is None and builtin.least_m <= shared["m"] <= builtin.most_m:
        return dataclasses.replace(request, m=int(shared["m"]))
    return request


def measure_design(folder: Path, request: Request) -> list[Report]:
    """The reports of a design's runs: one, or one for each stored epoch."""
    design, shared = read_design(folder)
    runs = read_runs(folder, design)
    if "epochs" not in shared:
        return [measure_arrays({"masks": design.masks} | shared | runs, request)]
    reports = []
    for stage, epoch in enumerate(shared["epochs"].tolist()):
        arrays = {"masks": design.masks} | shared | {name: array[:, :, stage] for name, array in runs.items()}
        report = measure_arrays(arrays, _with_cell_defaults(request, shared))
        if "sgld_valid" in arrays:
            information = SGLDInformation(*(arrays[f"sgld_{name}"] for name in SGLDInformation._fields))
            report = with_sgld_bounds(report, information, fitted_numbers=int(shared["fitted_numbers"]))
        reports.append(dataclasses.replace(report, epoch=epoch))
    return reports


def measure_path(path: Path, request: Request) -> list[Report]:
    """The reports of whatever `genbound estimate` is given."""
    if not path.is_dir():
        return [measure_arrays(read_npz(path), request)]
    if (path / DESIGN_FILE).exists():
        return measure_design(path, request)
    if not (path / SETTINGS_FILE).exists():
        raise ValueError(
            f"{path} has no {DESIGN_FILE} or {SETTINGS_FILE}. "
            "Give an .npz file, or a folder from `design` or `run`."
        )
    settings = read_settings(path)
    cells = [cell_folder(path, n, m) for m in settings["m"] for n in settings["n"]]
    if unstarted := [cell.name for cell in cells if not cell.exists()]:
        raise ValueError(
            f"The runs of {', '.join(unstarted)} are missing from {path}. "
            "Run the same command again to finish them."
        )
    reports = []
    for cell in cells:
        for report in measure_design(cell, request):
            note = f"These runs are those of {cell.name}."
            reports.append(
                dataclasses.replace(report, notes=(*report.notes, note))
                if len(cells) > 1 and cell.name != cell_folder(path, report.n, report.m).name
                else report
            )
    return reports
