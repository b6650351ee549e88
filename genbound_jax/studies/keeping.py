"""The folder in which a study keeps its runs: one sweep for each learner, setting and n."""

from __future__ import annotations

import contextlib
import json
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Shaped

from genbound_jax.design import Design, Key
from genbound_jax.exports.results import check_writable
from genbound_jax.storage.files import DESIGN_FILE, Arrays
from genbound_jax.storage.store import FolderStore, locked
from genbound_jax.storage.study_folder import part_name, run_parts
from genbound_jax.storage.sweep_folder import Sweep
from genbound_jax.studies.grid import Variant
from genbound_jax.training.learners import Folder, on_first_host, sweep_in
from genbound_jax.training.trainer import Trainer


class WantedCell(NamedTuple):
    """One learner, with one setting of its hyper-parameters, at one n."""

    variant: Variant
    design: Design
    trainer: Trainer


class Keeping(NamedTuple):
    """Where a study keeps its runs, and what all its cells share. `notes` are stored for measuring again."""

    out: Folder | None
    trust_runs: bool
    key: Key
    epochs: tuple[int, ...]
    labels: Shaped[np.ndarray, "samples ..."] | None
    notes: Arrays


def _sweep(folder: Path, cell: WantedCell, keeping: Keeping) -> Sweep:
    variant, n = cell.variant, cell.design.masks.shape[2]
    part = folder / part_name(variant.name, dict(sorted(variant.shown.items())) | {"n": n})
    sweep = sweep_in(part, keeping.key, cell.trainer, cell.design, keeping.epochs, keeping.labels)
    names = {"name": np.array(variant.name), "params": np.array(json.dumps(variant.shown))}
    return sweep._replace(notes=sweep.notes | keeping.notes | names)


@contextlib.contextmanager
def _claim(folder: Path, sweeps: Sequence[Sweep], trust_runs: bool) -> Iterator[None]:
    """Holds the folder. If any of its cells is refused, none is touched."""
    if folder.is_file() or (folder / DESIGN_FILE).exists() or run_parts(folder):
        raise ValueError(f"{folder} was not made by a study, and holds other work. Choose another `out`.")
    check_writable(folder)
    if len({sweep.folder.name.lower() for sweep in sweeps}) < len(sweeps):
        raise ValueError("Names and values must differ by more than case, as they name folders. Change one.")
    for sweep in sweeps:
        sweep.check(trust_runs)
    with locked(folder):
        for sweep in sweeps:
            sweep.settle(trust_runs)
        yield


def _folder(out: Folder | None, held: contextlib.ExitStack) -> Path:
    if out is not None:
        return Path(out).expanduser().absolute()
    if jax.distributed.is_initialized():
        raise ValueError("Several hosts need a folder that all of them see. Give `out`.")
    return Path(held.enter_context(tempfile.TemporaryDirectory()))


@contextlib.contextmanager
def held_study(cells: Sequence[WantedCell], keeping: Keeping) -> Iterator[tuple[Path, list[FolderStore]]]:
    """Holds a study's folder for this process, and gives it with the store of each cell."""
    with contextlib.ExitStack() as held:
        folder = _folder(keeping.out, held)
        sweeps = [_sweep(folder, cell, keeping) for cell in cells]
        claim = _claim(folder, sweeps, keeping.trust_runs)
        on_first_host(lambda: held.enter_context(claim))
        yield folder, [sweep.open() for sweep in sweeps]
