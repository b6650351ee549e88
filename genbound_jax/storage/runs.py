"""A design and its finished runs on disk: `design.npz`, and files of one or more runs each in `runs/`."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int

from genbound_jax.arrays import allocate, as_masks, release
from genbound_jax.design import Design
from genbound_jax.report import FORMAT, check_format
from genbound_jax.storage.files import DESIGN_FILE, SETTINGS_FILE, Arrays, read_npz, write_npz

Runs = Int[np.ndarray, "runs 2"]


def write_design(folder: Path, design: Design, **extras: Any) -> None:
    """Writes a design with anything else that its runs share, such as labels."""
    write_npz(folder / DESIGN_FILE, {"format": FORMAT, **design._asdict(), **extras})


def read_design(folder: Path) -> tuple[Design, Arrays]:
    """A design, and whatever else was written with it."""
    path = folder / DESIGN_FILE
    arrays = read_npz(path)
    if missing := [key for key in ("format", "indices", "masks") if key not in arrays]:
        raise ValueError(f"{path} lacks {', '.join(missing)}. Make it with `genbound design`.")
    check_format(arrays.pop("format").tolist(), path)
    indices, masks = arrays.pop("indices"), as_masks(arrays.pop("masks")).astype(np.uint8)
    if masks.ndim != 3 or indices.shape != (len(masks), masks.shape[2], 2):
        raise ValueError(f"{path} has indices {indices.shape} and masks {masks.shape}, which disagree.")
    return Design(indices, masks), arrays


def create_design(folder: Path, design: Design) -> None:
    """Writes a design for jobs to train. One that is there already may only gain supersamples."""
    if (folder / SETTINGS_FILE).exists():
        raise ValueError(f"{folder} is a run folder. Use another --out.")
    if (folder / DESIGN_FILE).exists():
        stored, _ = read_design(folder)
        if not all(np.array_equal(old, new[: len(old)]) for old, new in zip(stored, design, strict=True)):
            raise ValueError(f"{folder} holds another design, whose runs would be lost. Use another --out.")
    write_design(folder, design, train_indices=design.train_indices)
    (folder / "runs").mkdir(exist_ok=True)


def _checksums(design: Design, runs: Runs) -> list[int]:
    """Ties each run's file to the samples and the mask that it was trained with."""
    return [
        zlib.crc32(design.indices[i].astype("<i8").tobytes() + design.masks[i, j].tobytes()) for i, j in runs
    ]


def write_runs(path: Path, design: Design, runs: Runs, arrays: Mapping[str, Any]) -> None:
    """Writes arrays that have the runs on their first axis."""
    write_npz(path, {"format": FORMAT, "runs": runs, "checksums": _checksums(design, runs), **arrays})


def run_files(folder: Path) -> list[Path]:
    """The files of finished runs."""
    return sorted(path for path in (folder / "runs").glob("*.npz") if not path.name.startswith("."))


def read_run_file(path: Path, design: Design) -> tuple[Runs, Arrays]:
    """The runs in one file, and their arrays. A plain file holds one run, whose number ends its name."""
    arrays = read_npz(path)
    k1, k2, _ = design.masks.shape
    if "runs" not in arrays:
        numbers = re.findall(r"\d+", path.stem)
        if len(numbers) != 1 or int(numbers[0]) >= k1 * k2:
            raise ValueError(f"The name of {path} must hold one number: its run's, from 0 to {k1 * k2 - 1}.")
        return np.array([divmod(int(numbers[0]), k2)]), {name: array[None] for name, array in arrays.items()}
    check_format(arrays.pop("format", np.array(None)).tolist(), path)
    runs, checksums = arrays.pop("runs"), arrays.pop("checksums", np.empty(0))
    inside = runs.dtype.kind in "iu" and runs.shape[1:] == (2,) and ((runs >= 0) & (runs < (k1, k2))).all()
    if not inside or checksums.tolist() != _checksums(design, runs):
        raise ValueError(
            f"{path} does not match this design: it was trained on other samples or masks. Train it again."
        )
    if any(array.shape[:1] != (len(runs),) for array in arrays.values()):
        raise ValueError(f"Every array of {path} must have its {len(runs)} runs on the first axis.")
    return runs, arrays


def _listed(numbers: Iterable[int]) -> str:
    texts = list(map(str, numbers))
    return ", ".join(texts[:20]) + (f" and {len(texts) - 20} more" if len(texts) > 20 else "")


def _layout(arrays: Arrays, lead: int) -> dict[str, tuple[Any, ...]]:
    return {
        name: (array.shape[lead:], "text" if array.dtype.kind in "SU" else "numbers")
        for name, array in arrays.items()
    }


def read_runs(folder: Path, design: Design) -> Arrays:
    """Every array with shape (k1, k2, ...). Files are read one at a time, and large arrays stay on disk."""
    k1, k2, _ = design.masks.shape
    whole: Arrays = {}
    origins: dict[int, Path] = {}
    for path in run_files(folder):
        runs, arrays = read_run_file(path, design)
        if not origins:
            whole = {
                name: allocate((k1, k2, *array.shape[1:]), array.dtype) for name, array in arrays.items()
            }
        elif _layout(arrays, 1) != _layout(whole, 2):
            raise ValueError(
                f"{path} does not match {next(iter(origins.values()))}: "
                f"it holds {_layout(arrays, 1)} against "
                f"{_layout(whole, 2)}. Every run must save the same arrays."
            )
        for number in (runs @ (k2, 1)).tolist():
            if number in origins:
                raise ValueError(
                    f"Run {number} is a duplicate: it is in {origins[number]} and in {path}. Remove one."
                )
            origins[number] = path
        for name, array in arrays.items():
            whole[name] = whole[name].astype(np.promote_types(whole[name].dtype, array.dtype), copy=False)
            whole[name][tuple(runs.T)] = array
            release(whole[name])
    if missing := [number for number in range(k1 * k2) if number not in origins]:
        raise ValueError(
            f"{len(missing)} of {k1 * k2} runs are missing from {folder / 'runs'}: {_listed(missing)}. "
            "Train them first."
        )
    if (labels := whole.get("labels")) is not None:
        if differing := [
            i * k2 + j for i, j in np.ndindex(k1, k2) if labels[i, j].tobytes() != labels[i, 0].tobytes()
        ]:
            raise ValueError(
                f"The labels of runs {_listed(differing)} do not match those of the first run on their "
                "supersample. Save labels in the order of the supersample's indices."
            )
        whole["labels"] = labels[:, 0]
    return whole
