"""Runs in a folder: `design.npz`, and files of one or more runs each in `runs/`. This needs no JAX."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import warnings
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Shaped

from genbound_jax.design import antithetic_pairs, prefix
from genbound_jax.report import FORMAT, check_format
from genbound_jax.runs.decision import Contents
from genbound_jax.runs.record import Kind, Record
from genbound_jax.storage.design_file import chunk_files, is_damaged, read_design, write_design
from genbound_jax.storage.files import DESIGN_FILE, Arrays, read_npz, write_npz
from genbound_jax.storage.own_files import (
    CHECKSUM,
    not_ours,
    remove_partial_files,
    set_aside,
    was_edited,
    with_checksum,
)
from genbound_jax.storage.store import ArrayShapes, MemoryStore, RunPlaces, Store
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


def common_labels(labels: Shaped[np.ndarray, "k1 k2 ..."]) -> Shaped[np.ndarray, "k1 ..."]:
    """Each supersample's labels, from those that its runs saved."""
    runs = enumerate(np.ndindex(labels.shape[:2]))
    if differing := [number for number, (i, j) in runs if labels[i, j].tobytes() != labels[i, 0].tobytes()]:
        raise ValueError(
            f"The labels of runs {first_few(differing, 20)} do not match those of the first run on their "
            "supersample. Save labels in the order of the supersample's indices."
        )
    return labels[:, 0]


class FolderStore(Store):
    """The runs of a design folder.

    Args:
        folder: where they are.
        contents: what it is to hold, if that is not what its design file says.

    Attributes:
        design: the whole design, or the start of it that `keep` chose.
        record: of the whole design.
        damaged: the chunks that `check_files` could not read, with the cause.
    """

    on_disk = True

    def __init__(self, folder: Path, contents: Contents | None = None) -> None:
        self._stored, self.record = contents or read_design(folder)
        self.folder, self.design, self.method = folder, self._stored, self.record.method
        self._used_samples = self._stored.used_samples
        self._is_for_jobs = self.record.kind is Kind.JOBS
        self._holders: dict[tuple[int, int], Path] | None = None
        self._damage: ValueError | None = None
        self.damaged: dict[Path, ValueError] = {}
        self._layout: ArrayShapes | None = None

    def files(self) -> list[Path]:
        """The files of finished runs. Jobs may name theirs as they like."""
        if not self._is_for_jobs:
            return [path for path in chunk_files(self.folder) if path not in self.damaged]
        return sorted(path for path in (self.folder / "runs").glob("*.npz") if not path.name.startswith("."))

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
        masks_in_a_row = self.finished().cumprod(1).sum(1)
        if self._damage:  # Its runs would otherwise pass for ones that were never trained.
            raise self._damage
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

    def _look(self) -> dict[tuple[int, int], Path]:
        """The file that holds each run. Files that cannot be read hold none; `read` names them."""
        self._holders, self._damage = {}, None
        for path in self.files():
            try:
                runs, _ = self._read_file(path, outputs=False)
            except ValueError as error:
                self._damage = self._damage or error
            else:
                self._holders |= {(i, j): path for i, j in runs.tolist()}
        return self._holders

    def finished(self) -> Bool[np.ndarray, "k1 k2"]:
        finished = np.zeros(self._stored.masks.shape[:2], bool)
        for run in self._look():
            finished[run] = True
        k1, k2, _ = self.design.masks.shape
        return finished[:k1, :k2]

    def _own_path(self, runs: RunPlaces) -> Path:
        """Jobs number their runs. Other folders can gain masks, which would change those numbers."""
        i, j = runs[0]
        name = str(i * self._stored.masks.shape[1] + j) if self._is_for_jobs else f"chunk-{i}-{j}"
        return self.folder / "runs" / f"{name}.npz"

    def holds(self, run: tuple[int, int]) -> bool:
        """Whether one run is finished. Asking for each in turn does not list the folder each time."""
        holders = self._look() if self._holders is None else self._holders
        for path in {holders.get(run), self._own_path(np.array([run]))}:
            if path and path.exists():
                with contextlib.suppress(ValueError):
                    if list(run) in self._read_file(path, outputs=False)[0].tolist():
                        return True
        return False

    def read_run(self, run: tuple[int, int]) -> Arrays:
        """The arrays of one finished run."""
        holders = self._look() if self._holders is None else self._holders
        runs, arrays = self._read_file(holders[run])
        place = runs.tolist().index(list(run))
        return {name: array[place] for name, array in arrays.items()}

    def array_names(self) -> list[str]:
        """The names of a stored run's arrays. There are none if no chunk can be read."""
        for path in self.files():
            with contextlib.suppress(ValueError):
                return list(self._read_file(path)[1])
        return []

    def _check_layout(self, arrays: Arrays) -> None:
        """Refuses runs that could not be read together with the stored ones."""
        found = self.layout(arrays, 1)
        if self._layout is None:
            files = self.files()
            self._layout = self.layout(self._read_file(files[0])[1], 1) if files else found
        if found != self._layout:
            raise ValueError(
                f"The runs in {self.folder} have {self._layout}, but new ones have {found}. Every run must "
                "give the same arrays. Choose another `out`."
            )

    def add(self, runs: RunPlaces, arrays: Arrays) -> None:
        if self.record.kind is Kind.TASK:
            arrays = _as_a_task_names_them(arrays)
        elif not self._is_for_jobs:
            self._check_layout(arrays)
        path = self._own_path(runs)
        header = {"format": np.array(FORMAT), "runs": runs, "checksums": np.array(self._checksums(runs))}
        if path.exists() or path.is_symlink():
            _make_way(path)
        # A job may be done twice, and only then is a run's file ever replaced.
        write_npz(path, with_checksum(header | arrays) if self._is_for_jobs else header | arrays)

    def check_files(self) -> None:
        """Reads every chunk. The runs of a damaged one count as missing from now on.

        A sound file that is no chunk of this design is the user's, and is refused.
        """
        for path in self.files():
            try:
                is_chunk = "runs" in read_npz(path)
            except ValueError as error:
                self.damaged[path] = error
                continue
            if not is_chunk:
                raise not_ours(path)
            self._read_file(path, outputs=False)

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
        for path, error in self.damaged.items():
            warnings.warn(f"The chunk {path} is damaged, so its runs are recomputed. {error}", stacklevel=2)
            set_aside(path)

    def read(self) -> Arrays:
        """Files are read one at a time. Labels, which all runs of a supersample share, are (k1, ...)."""
        k1, k2, _ = self.design.masks.shape
        gathered = MemoryStore(self.design, self.method)
        origins: dict[int, Path] = {}
        for path in self.files():
            runs, arrays = self._read_file(path)
            wanted = (runs < (k1, k2)).all(1)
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
            for number in self._numbers(runs):
                if number in origins:
                    raise ValueError(
                        f"Run {number} is a duplicate: it is in {origins[number]} and in {path}. Remove one."
                    )
                origins[number] = path
            gathered.add(runs, arrays)
        self._check_complete(gathered.missing())
        whole = gathered.read()
        if "labels" in whole:
            whole["labels"] = common_labels(whole["labels"])
        return whole

    def _numbers(self, runs: RunPlaces) -> list[int]:
        return (runs @ (self._stored.masks.shape[1], 1)).tolist()

    def _check_complete(self, missing: RunPlaces) -> None:
        if not len(missing):
            return
        remedy = "Train them first."
        if sizes := self.finished_prefix():
            remedy = "Train them, or measure the finished start with `k1={}` and `k2={}`.".format(*sizes)
        raise ValueError(
            f"{len(missing)} of {self.design.masks[..., 0].size} runs are missing from "
            f"{self.folder / 'runs'}: {first_few(self._numbers(missing), 20)}. {remedy}"
        )


def stored_runs(folder: Path) -> FolderStore | None:
    """The store of a folder that has chunks, and a design that can be read."""
    has_design = (folder / DESIGN_FILE).exists() and not is_damaged(folder)
    store = FolderStore(folder) if has_design else None  # A later format is refused, with runs or without.
    return store if chunk_files(folder) else None
