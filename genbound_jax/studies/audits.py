"""The folders that membership audits leave, as the arrays of an unpaired design. No pickle is opened."""

from __future__ import annotations

import re
import tokenize
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Shaped

from genbound_jax.losses.pointwise import predicted_classes
from genbound_jax.report import Note
from genbound_jax.storage.files import Arrays, read_json
from genbound_jax.support.arrays import as_numbers
from genbound_jax.support.wording import first_few

_LIRA_LABELS, _LIRA_KEEP, _LIRA_SETTINGS = "y_train.npy", "keep.npy", "hparams.json"
# LiRA names a file of logits by its epoch. The code of the RMIA paper adds the number of queries.
_LIRA_LOGITS = re.compile(r"([0-9]+)(?:_([0-9]+))?\.npy")
# Ports of LiRA to PyTorch keep one file of logits beside each run's keep.npy.
_SINGLE_LOGITS = "logits.npy"
_USUAL_SHAPES = "(samples, classes) or (samples, queries, classes)"
_LOGITS_SHAPES = ("samples, classes", "samples, queries, classes", "samples, 1, queries, classes")
_ARRAY_SUFFIXES = (".npy", ".npz", ".pt", ".pth", ".pkl")
_NO_LOGITS = (_LIRA_KEEP, "ckpt", "scores", "scores.npy", "model.pt")
_OF_EACH_RUN = ("seed", "expid", "num_experiments", "save_steps")
_METER_MEMBERS = ("models/memberships.npy", "memberships.npy")
# Whichever attack they are named for, both hold the probability of the true class.
_METER_SIGNALS = ("signals/rmia_signals.npy", "signals/loss_signals.npy")


class Audit(NamedTuple):
    """What an audit's folder holds.

    Attributes:
        arrays: under the keys of an input file.
        loss: what the report calls the loss.
        epoch: that of every run, if they have one in common.
        notes: for the report.
    """

    arrays: Arrays
    loss: str
    epoch: int | None = None
    notes: tuple[Note, ...] = ()


class _LogitsFile(NamedTuple):
    """A LiRA run's logits, with the epoch and number of queries in its name, or else None and 0."""

    path: Path
    epoch: int | None
    queries: int


def _mapped(path: Path, *shapes: str) -> Shaped[np.ndarray, "..."]:
    """An `.npy` file of numbers, mapped and not read, so that its header cannot claim more than it holds."""
    if not path.is_file():
        raise ValueError(f"There is no file {path}. Give the whole folder that the audit wrote.")
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, OverflowError, SyntaxError, tokenize.TokenError) as error:
        raise ValueError(f"{path} is truncated, a pickle or no array ({error}). Write it again.") from error
    if array.ndim not in [len(shape.split(",")) for shape in shapes] or not array.size:
        wanted = " or ".join(f"({shape})" for shape in shapes)
        raise ValueError(f"{path} must have shape {wanted}, but has {array.shape}. Save it in that shape.")
    return as_numbers(array, str(path))


def _by_number(path: Path) -> list[str]:
    """A key by which run 9 comes before run 10."""
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", path.name)]


def _logits_files(run: Path) -> list[_LogitsFile]:
    """The one to read comes first: that of the last epoch with the fewest queries, and so least augmented."""
    names = {path: _LIRA_LOGITS.fullmatch(path.name) for path in sorted(run.glob("logits/*"))}
    by_epoch = [_LogitsFile(path, int(name[1]), int(name[2] or 0)) for path, name in names.items() if name]
    by_epoch.sort(key=lambda file: (file.epoch, -file.queries), reverse=True)
    return by_epoch or [_LogitsFile(path, None, 0) for path in run.glob(_SINGLE_LOGITS)]


def _passed_over(folder: Path, runs: list[Path]) -> str:
    """A sentence on the files of these runs that may hold logits but are not named so. It may be empty."""
    paths = []
    for run in runs:
        named_so = [file.path for file in _logits_files(run)]
        for path in sorted(run.rglob("[!.]*")):
            place = path.relative_to(run).parts[0]
            may_hold_logits = place == "logits" or path.suffix in _ARRAY_SUFFIXES
            if path.is_file() and may_hold_logits and place not in _NO_LOGITS and path not in named_so:
                paths.append(str(path.relative_to(folder)))
    if not paths:
        return ""
    return (
        f"These files were passed over: {first_few(paths, 3)}. If they hold logits, save each run's "
        f"with numpy.save as {_SINGLE_LOGITS}, or by epoch as logits/EPOCH.npy or logits/EPOCH_QUERIES.npy, "
        f"in the shape {_USUAL_SHAPES}."
    )


def _differing_settings(runs: list[Path]) -> list[str]:
    """The names of the hyper-parameters in which the runs differ, but for those that every run varies."""
    files = [run / _LIRA_SETTINGS for run in runs]
    stored = [read_json(file) for file in files if file.is_file()]
    settings = [each for each in stored if isinstance(each, dict)]
    names = {name for each in settings for name in each} - set(_OF_EACH_RUN)
    return sorted(name for name in names if any(each.get(name) != settings[0].get(name) for each in settings))


def _by_query(path: Path) -> Shaped[np.ndarray, "samples queries classes"]:
    """The logits in a file of any of the usual shapes."""
    logits = _mapped(path, *_LOGITS_SHAPES)
    if logits.ndim == 2:
        return logits[:, None]
    return logits[:, 0] if logits.ndim == 4 else logits


def _lira_notes(folder: Path, runs: list[Path], finished: dict[Path, _LogitsFile]) -> tuple[Note, ...]:
    texts = {"passed_over": _passed_over(folder, runs)}
    if waiting := [run for run in runs if run not in finished]:
        texts["no_logits"] = (
            f"{len(waiting)} of {len(runs)} runs, such as {waiting[0].name}, have no logits and were left "
            "out. To measure them, run LiRA's inference.py."
        )
    epochs = {file.epoch for file in finished.values() if file.epoch is not None}
    if len(epochs) > 1:
        texts["epochs"] = (
            f"Each run's last logits were read, and they are of epochs {min(epochs)} to {max(epochs)}. "
            "Unless the runs stopped early by design, let them finish."
        )
    # Two queries are the image and its mirror image. More are shifted too, perhaps from the first on.
    queries = max(file.queries or _by_query(file.path).shape[1] for file in finished.values())
    if queries > 2:
        texts["queries"] = (
            f"The logits are of up to {queries} queries for each sample, and the first was read. If that one "
            "is an augmented copy, so are the samples that this report is about."
        )
    if differing := _differing_settings(list(finished)):
        texts["settings"] = (
            f"The runs differ in {', '.join(differing)}, and were measured as one learner. "
            "Give each learner a folder of its own."
        )
    return tuple(Note(text, kind) for kind, text in texts.items() if text)


def _read_run(
    run: Path, file: Path
) -> tuple[Shaped[np.ndarray, "samples classes"], Shaped[np.ndarray, " all"]]:
    """A run's logits for query 0, which in LiRA is the image itself, and the samples that it trained on."""
    logits, keep = _by_query(file), _mapped(run / _LIRA_KEEP, "samples")
    if not np.isin(keep, (0, 1)).all():
        raise ValueError(
            f"Each {_LIRA_KEEP} must have a boolean for every sample, but that for {file} holds other "
            "numbers. If they are the positions that trained, save np.isin(np.arange(samples), keep)."
        )
    if len(logits) != len(keep) and len(keep) in logits.shape[1:]:
        raise ValueError(
            f"{file} must have the {len(keep):,} samples on its first axis, but has them on another. "
            f"Save it in the shape {_USUAL_SHAPES}."
        )
    return logits[:, 0], keep


def _lira_arrays(folder: Path, finished: dict[Path, _LogitsFile]) -> Arrays:
    """Of the logits, only each run's predicted classes are kept."""
    labels = _mapped(folder / _LIRA_LABELS, "samples")
    members, predictions, shapes = [], [], set()
    for run, file in finished.items():
        logits, keep = _read_run(run, file.path)
        # LiRA can be told to query only the first so many samples.
        samples, classes = logits.shape
        shapes.add(logits.shape)
        if len(shapes) > 1 or samples > min(len(keep), len(labels)):
            raise ValueError(
                f"{file.path} has {samples:,} samples and {classes} classes. Every run needs the same, with "
                f"an entry for each in {_LIRA_KEEP} ({len(keep):,}) and {_LIRA_LABELS} ({len(labels):,})."
            )
        members.append(np.array(keep[:samples]))
        predictions.append(predicted_classes(logits))
    labels = np.array(labels[:samples])
    if not np.isin(labels, np.arange(classes)).all():
        raise ValueError(
            f"The logits have {classes} classes, but {folder / _LIRA_LABELS} runs from {labels.min()} to "
            f"{labels.max()}. Give the labels of these runs."
        )
    return {"members": np.stack(members), "predictions": np.stack(predictions), "labels": labels}


def _read_lira(folder: Path, runs: list[Path]) -> Audit:
    finished = {run: files[0] for run in runs if (files := _logits_files(run))}
    complaints = []
    if len(finished) < 2:
        complaints.append(f"Information needs at least 2 runs, but {len(finished)} in {folder} have logits.")
        complaints.append(_passed_over(folder, runs) or "Run LiRA's inference.py.")
    if not (folder / _LIRA_LABELS).is_file():
        complaints.append(
            f"There is no file {folder / _LIRA_LABELS}, and the loss needs the labels. Save each sample's "
            f"class number there with numpy.save, in the order of {_LIRA_KEEP}."
        )
    if complaints:
        raise ValueError(" ".join(complaints))
    epochs = {file.epoch for file in finished.values()}
    epoch = epochs.pop() if len(epochs) == 1 else None
    return Audit(_lira_arrays(folder, finished), "zero_one", epoch, _lira_notes(folder, runs, finished))


def _read_privacy_meter(folder: Path, members_file: Path) -> Audit:
    """It stores no labels or classes, so the loss is 1 less the probability of the true class."""
    members = _mapped(members_file, "models, samples")
    file = _first_file(folder, _METER_SIGNALS) or folder / _METER_SIGNALS[0]
    signals = _mapped(file, "samples, models")
    if signals.shape[::-1] != members.shape:
        raise ValueError(
            f"{file} has {signals.shape} samples and models, but {members_file} has {members.shape[::-1]}. "
            "An audit of some of the samples does not record which. Delete the signals, and run it again "
            "without audit.data_size; it reuses its models."
        )
    losses = np.empty(members.shape, np.float32)
    for model, run in enumerate(losses):
        run[:] = 1 - signals[:, model]
        if not ((run >= 0) & (run <= 1)).all():
            raise ValueError(
                f"{file} must hold probabilities, but those of model {model} run from "
                f"{signals[:, model].min():g} to {signals[:, model].max():g}. Compute the signals again."
            )
    return Audit({"members": members, "losses": losses}, "one_minus_probability")


def _first_file(folder: Path, names: tuple[str, ...]) -> Path | None:
    return next((folder / name for name in names if (folder / name).is_file()), None)


def read_audit(folder: Path) -> Audit:
    """The runs of a folder that LiRA or Privacy Meter wrote. Call it for one that holds no runs of ours."""
    if runs := [file.parent for file in folder.glob(f"*/{_LIRA_KEEP}")]:
        return _read_lira(folder, sorted(runs, key=_by_number))
    if (folder / _LIRA_KEEP).is_file():
        raise ValueError(f"{folder} holds one run. Give {folder.absolute().parent}, which holds all runs.")
    if members_file := _first_file(folder, _METER_MEMBERS):
        return _read_privacy_meter(folder, members_file)
    raise ValueError(
        f"{folder} holds no design and no runs. Give an .npz file, a design's or run's folder, "
        "or the folder in which LiRA has y_train.npy or Privacy Meter has signals."
    )
