"""A design folder: the design and its record in `design.npz`, and files of one or more runs each in `runs/`.

This module does not import JAX.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import re
import warnings
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from jaxtyping import Bool

from genbound_jax.design import antithetic_pairs, prefix
from genbound_jax.report import FORMAT, check_format
from genbound_jax.runs.decision import Contents
from genbound_jax.runs.record import Arrays, Kind, Record
from genbound_jax.storage.design_file import chunk_files, is_damaged, read_design, write_design
from genbound_jax.storage.files import (
    CHECKSUM,
    DESIGN_FILE,
    not_ours,
    read_npz,
    remove_partial_files,
    set_aside,
    was_edited,
    with_checksum,
    write_npz,
)
from genbound_jax.storage.store import ArrayShapes, MemoryStore, RunPlace, RunPlaces, Store
from genbound_jax.support.wording import first_few

# The files of a built-in task have the keys of an input file, and SGLD's information under this prefix.
_SGLD = "sgld_"


def _make_way(path: Path) -> None:
    """Refuses to replace a run's file that is the user's. A damaged one of ours is set aside."""
    if path.is_symlink() or not path.is_file():
        raise not_ours(path)
    try:
        stored = read_npz(path)
    except ValueError:
        with path.open("rb") as file:
            start = file.read(64)
        if start and b"format.npy" not in start:  # It is the first member of every file of ours.
            raise not_ours(path) from None
        set_aside(path)
    else:
        if "checksums" not in stored or was_edited(stored):
            raise not_ours(path)


def _as_a_task_names_them(arrays: Arrays) -> Arrays:
    kept = {name: array for name, array in arrays.items() if name != "diverged"}
    return {name.removeprefix("outputs.").replace("summary.", _SGLD): array for name, array in kept.items()}


def _by_path(of_a_task: Arrays) -> Arrays:
    """Undoes `_as_a_task_names_them`."""
    return {
        name.replace(_SGLD, "summary.") if name.startswith(_SGLD) else f"outputs.{name}": array
        for name, array in of_a_task.items()
    }


class FolderStore(Store):
    """The runs of a design folder. It lists them once, and then knows of those that it adds itself.

    Args:
        folder: where they are.
        contents: what it is to hold, if that is not what its design file says.

    Attributes:
        design: the whole design, or the start of it that `keep` chose.
        record: of the whole design.
    """

    on_disk = True

    def __init__(self, folder: Path, contents: Contents | None = None) -> None:
        self._stored, self.record = contents or read_design(folder)
        self.folder, self.design, self.method = folder, self._stored, self.record.method
        self._used_samples = self._stored.used_samples
        self._is_for_jobs = self.record.kind is Kind.JOBS
        self._damaged: dict[Path, ValueError] = {}
        self._layout: ArrayShapes = {}

    def _files(self) -> list[Path]:
        """The files of finished runs. Jobs may name theirs as they like."""
        if not self._is_for_jobs:
            return chunk_files(self.folder)
        return sorted((self.folder / "runs").glob("[!.]*.npz"))

    def keep(self, k1: int, k2: int) -> None:
        """From now on, speaks only of the first k2 masks of the first k1 supersamples."""
        most_k1, most_k2, _ = self.design.masks.shape
        if not (1 <= k1 <= most_k1 and 2 <= k2 <= most_k2):
            raise ValueError(
                f"{self.folder} has {most_k1} x {most_k2} runs, of which {k1} x {k2} cannot be measured. "
                f"Give `k1` from 1 to {most_k1}, and `k2` from 2 to {most_k2}."
            )
        self.design = prefix(self.design, k1, k2)

    def trusted(self) -> Bool[np.ndarray, "k1 k2"]:
        """The runs that `trust_runs` kept through a change."""
        k1, k2, _ = self.design.masks.shape
        trusted = self.record.trusted_runs
        return np.zeros((k1, k2), bool) if trusted is None else trusted[:k1, :k2]

    def kept_record(self) -> Record:
        """The record, with the labels of the supersamples that `keep` chose."""
        k1, _, rows = self._stored.masks.shape
        labels = self.record.labels
        if labels is None or labels.shape[:2] not in ((k1, rows), (k1, 2 * rows)):
            return self.record
        return dataclasses.replace(self.record, labels=labels[: len(self.design.masks)])

    def finished_prefix(self) -> tuple[int, int] | None:
        """The (k1, k2) of a finished start of the design: all its supersamples if it can, else most runs."""
        for path in self._files():  # The runs of a damaged one would pass for ones that were never trained.
            self._runs_in(path)
        masks_in_a_row = self.finished().cumprod(1).sum(1)
        k2_by_k1 = np.minimum.accumulate(masks_in_a_row)
        if antithetic_pairs(self.design.masks.astype(bool)) is not None:
            k2_by_k1 -= k2_by_k1 % 2
        usable = [(k1, int(k2)) for k1, k2 in enumerate(k2_by_k1, 1) if k2 >= 2]
        if len(usable) == len(k2_by_k1):
            return usable[-1]
        return max(usable, key=lambda sizes: sizes[0] * sizes[1], default=None)

    def _checksums(self, runs: RunPlaces) -> list[int]:
        """Ties each run's file to the samples and the mask that it was trained with."""
        samples, masks = self._used_samples, self._stored.masks
        return [zlib.crc32(samples[i].astype("<i8").tobytes() + masks[i, j].tobytes()) for i, j in runs]

    def _read_file(self, path: Path, *, outputs: bool = True) -> tuple[RunPlaces, Arrays]:
        """The runs in one file, and their arrays. A plain file holds one run, whose number is in its name."""
        arrays = read_npz(path, None if outputs else ("format", "runs", "checksums"))
        arrays.pop(CHECKSUM, None)
        k1, k2, _ = self._stored.masks.shape
        if "runs" not in arrays:
            numbers = re.findall(r"\d+", path.stem)
            if len(numbers) != 1 or int(numbers[0]) >= k1 * k2:
                raise ValueError(
                    f"The name of {path} must hold one number: its run's, from 0 to {k1 * k2 - 1}."
                )
            run = divmod(int(numbers[0]), k2)
            return np.array([run]), {name: array[None] for name, array in arrays.items()}
        check_format(arrays.pop("format", np.array(None)).tolist(), path)
        runs, checksums = arrays.pop("runs"), arrays.pop("checksums", np.empty(0))
        well_formed = runs.dtype.kind in "iu" and runs.shape[1:] == (2,)
        inside = well_formed and ((runs >= 0) & (runs < (k1, k2))).all()
        if not inside or checksums.tolist() != self._checksums(runs):
            raise ValueError(
                f"{path} does not match this design: it was trained on other samples or masks. "
                "Move it away, and train it again."
            )
        if any(array.shape[:1] != (len(runs),) for array in arrays.values()):
            raise ValueError(f"Every array of {path} must have its {len(runs)} runs on the first axis.")
        return runs, _by_path(arrays) if self.record.kind is Kind.TASK else arrays

    def _runs_in(self, path: Path) -> list[RunPlace]:
        runs, _ = self._read_file(path, outputs=False)
        return [(i, j) for i, j in runs.tolist()]

    @functools.cached_property
    def _holders(self) -> dict[RunPlace, Path]:
        """The file that holds each run. Files that cannot be read hold none; `read` names them."""
        holders: dict[RunPlace, Path] = {}
        for path in self._files():
            with contextlib.suppress(ValueError):
                holders |= {run: path for run in self._runs_in(path) if path not in self._damaged}
        return holders

    def finished(self) -> Bool[np.ndarray, "k1 k2"]:
        finished = np.zeros(self._stored.masks.shape[:2], bool)
        for run in self._holders:
            finished[run] = True
        k1, k2, _ = self.design.masks.shape
        return finished[:k1, :k2]

    def _number(self, run: RunPlace) -> int:
        return int(run[0]) * self._stored.masks.shape[1] + int(run[1])

    def _own_path(self, run: RunPlace) -> Path:
        """Jobs number their runs. Other folders can gain masks, which would change those numbers."""
        name = self._number(run) if self._is_for_jobs else "chunk-{}-{}".format(*run)
        return self.folder / "runs" / f"{name}.npz"

    def holder(self, run: RunPlace) -> Path | None:
        """The file that holds a run now, if one does. Another process may have written it."""
        for path in (self._holders.get(run), self._own_path(run)):
            with contextlib.suppress(ValueError):
                if path and run in self._runs_in(path):
                    return path
        return None

    def read_run(self, run: RunPlace) -> Arrays:
        if not (path := self.holder(run)):
            return {}
        runs, arrays = self._read_file(path)
        place = runs.tolist().index(list(run))
        return {name: array[place] for name, array in arrays.items()}

    def stored_layout(self) -> ArrayShapes:
        """That of the first file which can be read. It is empty if there is none."""
        for path in self._files():
            with contextlib.suppress(ValueError):
                return self.layout(self._read_file(path)[1], 1)
        return {}

    def add(self, runs: RunPlaces, arrays: Arrays) -> None:
        if self.record.kind is Kind.TASK:
            arrays = _as_a_task_names_them(arrays)
        elif not self._is_for_jobs:
            found = self.layout(arrays, 1)
            self._layout = self._layout or self.stored_layout() or found
            if found != self._layout:
                raise ValueError(
                    f"The runs in {self.folder} have {self._layout}, but new ones have {found}. Every run "
                    "must give the same arrays. Choose another `out`."
                )
        path = self._own_path(runs[0])
        header = {"format": np.array(FORMAT), "runs": runs, "checksums": np.array(self._checksums(runs))}
        if os.path.lexists(path):
            _make_way(path)
        # A job may be done twice, and only then is a run's file ever replaced.
        write_npz(path, with_checksum(header | arrays) if self._is_for_jobs else header | arrays)
        if "_holders" in vars(self):  # A job need not list the folder in order to save.
            self._holders.update({(i, j): path for i, j in runs.tolist()})

    def check_files(self) -> None:
        """Reads every chunk, before anything asks for the runs. Those of a damaged one count as missing.

        A sound file that is no chunk of this design is the user's, and is refused.
        """
        for path in self._files():
            try:
                is_chunk = "runs" in read_npz(path)
            except ValueError as error:
                self._damaged[path] = error
                continue
            if not is_chunk:
                raise not_ours(path)
            self._runs_in(path)

    def add_files(self, files: Mapping[str, str]) -> None:
        """Adds digests to the record. A file keeps the digest with which it was first read."""
        self.record = self.record.identified(files={**files, **self.record.identity.files})

    def keep_files(self, files: Mapping[str, str]) -> None:
        if not files.keys() <= self.record.identity.files.keys():
            self.add_files(files)
            self.write_record()

    def write_record(self) -> None:
        """Writes the design and the record, and sets damaged chunks aside. It needs the folder's lock."""
        remove_partial_files(self.folder)
        write_design(self.folder, Contents(self._stored, self.record))
        for path, error in self._damaged.items():
            warnings.warn(f"The chunk {path} is damaged, so its runs are recomputed. {error}", stacklevel=2)
            set_aside(path)
        self._damaged = {}

    def read(self) -> Arrays:
        """Files are read one at a time."""
        gathered = MemoryStore(self.design, self.method)
        origins: dict[int, Path] = {}
        for path in self._files():
            runs, arrays = self._read_file(path)
            wanted = (runs < self.design.masks.shape[:2]).all(1)
            if not wanted.any():
                continue
            if not wanted.all():
                runs, arrays = runs[wanted], {name: array[wanted] for name, array in arrays.items()}
            found, expected = self.layout(arrays, 1), self.layout(gathered.read(), 2)
            if origins and found != expected:
                raise ValueError(
                    f"{path} does not match {next(iter(origins.values()))}: it holds {found} against "
                    f"{expected}. Every run must save the same arrays."
                )
            for number in map(self._number, runs):
                if number in origins:
                    raise ValueError(
                        f"Run {number} is a duplicate: it is in {origins[number]} and in {path}. Remove one."
                    )
                origins[number] = path
            gathered.add(runs, arrays)
        if missing := list(map(self._number, gathered.missing())):
            remedy = "Train them first."
            if sizes := self.finished_prefix():
                remedy = "Train them, or measure the finished start with `k1={}` and `k2={}`.".format(*sizes)
            raise ValueError(
                f"{len(missing)} of {self.design.masks[..., 0].size} runs are missing from "
                f"{self.folder / 'runs'}: {first_few(missing, 20)}. {remedy}"
            )
        return gathered.read()


def stored_runs(folder: Path) -> FolderStore | None:
    """The store of a folder that has chunks, and a design that can be read."""
    has_design = (folder / DESIGN_FILE).exists() and not is_damaged(folder)
    store = FolderStore(folder) if has_design else None  # A later format is refused, with runs or without.
    return store if chunk_files(folder) else None
