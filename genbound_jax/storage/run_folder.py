"""The folder of a `genbound run`: its settings, its lock, and which of its runs are still to do."""

from __future__ import annotations

import contextlib
import json
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from jaxtyping import Int

from genbound_jax.design import Design
from genbound_jax.report import FORMAT, check_format
from genbound_jax.storage.files import (
    DESIGN_FILE,
    PARTIAL_SUFFIX,
    RESULTS_FILE,
    SETTINGS_FILE,
    read_json,
    write_json,
)
from genbound_jax.storage.runs import Runs, read_design, read_run_file, run_files, write_design


def cell_folder(folder: Path, n: int, m: int) -> Path:
    """Where the design and runs of one n and m are kept."""
    return folder / f"n{n}_m{m}"


def read_settings(folder: Path) -> dict[str, Any]:
    """The settings that a run folder was made with."""
    stored = read_json(folder / SETTINGS_FILE)
    if not isinstance(stored, dict) or not isinstance(stored.get("settings"), dict):
        raise ValueError(f"{folder / SETTINGS_FILE} is not a genbound settings file. Use another folder.")
    check_format(stored.get("format"), folder)
    return stored["settings"]


def _extends(name: str, old: Any, new: Any) -> bool:
    if name in ("n", "m"):
        return set(old) <= set(new)
    return old <= new if name == "k2" else old == new


def _check_settings(folder: Path, settings: Mapping[str, Any]) -> None:
    if not (folder / SETTINGS_FILE).exists():
        if (folder / RESULTS_FILE).exists() or (folder / DESIGN_FILE).exists():
            raise ValueError(f"{folder} holds other results, which a run would overwrite. Use another --out.")
        return
    stored, wanted = read_settings(folder), json.loads(json.dumps(settings))
    if changes := [
        f"{name} {old}, not {wanted.get(name)}"
        for name, old in stored.items()
        if not _extends(name, old, wanted.get(name))
    ]:
        raise ValueError(
            f"{folder} was made with other settings ({'; '.join(changes)}). Use another --out. "
            "Only k2 and the lists of n and m may grow."
        )


@contextlib.contextmanager
def claim(folder: Path, settings: Mapping[str, Any]) -> Iterator[None]:
    """Holds the folder for this process. One that is in use or has other settings is left untouched."""
    _check_settings(folder, settings)
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / ".lock", blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout as error:
        raise ValueError(
            f"{folder} is in use by another process. Wait for it, or use another --out."
        ) from error
    try:
        _check_settings(folder, settings)  # Another process may have finished with it since the first look.
        for partial in folder.rglob(f".*{PARTIAL_SUFFIX}"):
            partial.unlink()
        write_json(folder / SETTINGS_FILE, {"format": FORMAT, "settings": settings})
        yield
    finally:
        lock.release()


def settle_cell(
    folder: Path, design: Design, labels: Int[np.ndarray, " samples"] | None, extras: Mapping[str, Any]
) -> None:
    """Writes a cell's design, keeping stored masks, and sets aside damaged files so that they are redone."""
    if (folder / DESIGN_FILE).exists():
        try:
            stored, _ = read_design(folder)
        except ValueError as error:
            warnings.warn(f"{error} It is drawn again from the seed.", stacklevel=2)
        else:
            # The stored design rules: another NumPy release may draw differently from the same seed.
            masks = np.concatenate([stored.masks, design.masks[:, stored.masks.shape[1] :]], 1)
            design = Design(stored.indices, masks)
    write_design(folder, design, **extras, **({} if labels is None else {"labels": labels[design.indices]}))
    for path in run_files(folder):
        try:
            if not read_run_file(path, design)[1]:
                raise ValueError("It holds no outputs.")
        except ValueError as error:
            warnings.warn(f"The chunk {path} is damaged, so its runs are recomputed. {error}", stacklevel=2)
            path.replace(path.with_suffix(".damaged"))


def missing_runs(folder: Path, design: Design) -> Runs:
    """The (supersample, mask) of every run with no stored outputs."""
    missing = np.ones(design.masks.shape[:2], bool)
    for path in run_files(folder):
        with np.load(path, allow_pickle=False) as chunk:
            missing[tuple(chunk["runs"].T)] = False
    return np.argwhere(missing)
