"""The store of a design's runs: it says which are missing, takes finished ones, and reads them back.

A sweep keeps its runs in memory. Run folders and jobs keep them on disk, as `design.npz` and files of one
or more runs each in `runs/`. This module does not import JAX.
"""

from __future__ import annotations

import abc
import contextlib
import errno
import re
import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import filelock
import numpy as np
from jaxtyping import Bool, Int, Shaped
from numpy.typing import ArrayLike

from genbound_jax.design import Design, antithetic_pairs, checked_design, prefix
from genbound_jax.report import FORMAT, check_format
from genbound_jax.storage.files import DESIGN_FILE, Arrays, read_npz, write_npz
from genbound_jax.support.arrays import is_text
from genbound_jax.support.scratch import allocate, release

# The supersample and the mask of each of some runs.
RunPlaces = Int[np.ndarray, "runs 2"]


class Store(abc.ABC):
    """The outputs of the runs of `design`. If it is `on_disk`, all hosts see what one of them adds."""

    design: Design
    on_disk: bool

    @abc.abstractmethod
    def finished(self) -> Bool[np.ndarray, "k1 k2"]:
        """Which runs it holds."""

    @abc.abstractmethod
    def add(self, runs: RunPlaces, arrays: Arrays) -> None:
        """Takes arrays that have these runs on their first axis."""

    @abc.abstractmethod
    def read(self) -> Arrays:
        """Every array, with shape (k1, k2, ...). Large ones lie in temporary files."""

    def missing(self) -> RunPlaces:
        """The runs that are still to train."""
        return np.argwhere(~self.finished())


class MemoryStore(Store):
    """Runs that last as long as the process."""

    on_disk = False

    def __init__(self, design: Design) -> None:
        self.design = design
        self._finished = np.zeros(design.masks.shape[:2], bool)
        self._arrays: Arrays = {}

    def finished(self) -> Bool[np.ndarray, "k1 k2"]:
        return self._finished

    def add(self, runs: RunPlaces, arrays: Arrays) -> None:
        places = tuple(runs.T)
        for name, array in arrays.items():
            if name not in self._arrays:
                self._arrays[name] = allocate((*self._finished.shape, *array.shape[1:]), array.dtype)
            wide_enough = np.promote_types(self._arrays[name].dtype, array.dtype)
            whole = self._arrays[name] = self._arrays[name].astype(wide_enough, copy=False)
            whole[places] = array
            release(whole)
        self._finished[places] = True

    def read(self) -> Arrays:
        return self._arrays


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Holds a folder for this process. The system lets go of it if the process is killed."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / ".lock", blocking=False, fallback_to_soft=False)
    try:
        lock.acquire()
    except filelock.Timeout as error:
        raise ValueError(
            f"{folder} is in use by another process. Wait for it, or choose another `out`."
        ) from error
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        # A marker file would outlive a killed job, and shut out the same job when it is requeued.
        warnings.warn(f"{folder} is on a file system with no locks. Let only one job use it.", stacklevel=3)
    try:
        yield
    finally:
        lock.release()


def write_design(folder: Path, design: Design, shared: Mapping[str, ArrayLike]) -> None:
    """Writes a design with anything else that its runs share, such as labels."""
    write_npz(folder / DESIGN_FILE, {"format": FORMAT, **design._asdict(), **shared})


def run_files(folder: Path) -> list[Path]:
    """The files of finished runs."""
    return sorted(path for path in (folder / "runs").glob("*.npz") if not path.name.startswith("."))


def _listed(numbers: Iterable[int]) -> str:
    texts = list(map(str, numbers))
    return ", ".join(texts[:20]) + (f" and {len(texts) - 20} more" if len(texts) > 20 else "")


def layout(arrays: Arrays, lead: int) -> dict[str, tuple[tuple[int, ...], str]]:
    """What all runs must have in common: each array's shape after its `lead` axes, and its kind."""
    return {
        name: (array.shape[lead:], "text" if is_text(array) else "numbers") for name, array in arrays.items()
    }


class FolderStore(Store):
    """The runs of a design folder.

    Attributes:
        design: the stored design, or the start of it that `keep` chose.
        shared: whatever else was written with it.
    """

    on_disk = True

    def __init__(self, folder: Path) -> None:
        path = folder / DESIGN_FILE
        arrays = read_npz(path)
        if missing := [key for key in ("format", "indices", "masks") if key not in arrays]:
            raise ValueError(f"{path} lacks {', '.join(missing)}. Make it with `genbound design`.")
        check_format(arrays.pop("format").tolist(), path)
        try:
            self._stored = checked_design(Design(arrays.pop("indices"), arrays.pop("masks")))
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from error
        self.folder, self.design, self.shared = folder, self._stored, arrays
        self._holders: dict[tuple[int, int], Path] | None = None
        self._damage: ValueError | None = None

    def keep(self, k1: int, k2: int) -> None:
        """From now on, speaks only of the first k2 masks of the first k1 supersamples."""
        most_k1, most_k2, n = self.design.masks.shape
        if not (1 <= k1 <= most_k1 and 2 <= k2 <= most_k2):
            raise ValueError(
                f"{self.folder} has {most_k1} x {most_k2} runs, of which {k1} x {k2} cannot be measured. "
                f"Give `k1` from 1 to {most_k1}, and `k2` from 2 to {most_k2}."
            )
        self.design = prefix(self.design, k1, k2)
        if "labels" in self.shared and self.shared["labels"].shape[:2] in ((most_k1, n), (most_k1, 2 * n)):
            self.shared["labels"] = self.shared["labels"][:k1]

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
        indices, masks = self._stored
        return [zlib.crc32(indices[i].astype("<i8").tobytes() + masks[i, j].tobytes()) for i, j in runs]

    def _read_file(self, path: Path, *, outputs: bool = True) -> tuple[RunPlaces, Arrays]:
        """The runs in one file, and their arrays. A plain file holds one run, whose number is in its name."""
        arrays = read_npz(path, None if outputs else ("format", "runs", "checksums"))
        k1, k2, _ = self._stored.masks.shape
        if "runs" not in arrays:
            numbers = re.findall(r"\d+", path.stem)
            if len(numbers) != 1 or int(numbers[0]) >= k1 * k2:
                raise ValueError(
                    f"The name of {path} must hold one number: its run's, from 0 to {k1 * k2 - 1}."
                )
            return np.array([divmod(int(numbers[0]), k2)]), {
                name: array[None] for name, array in arrays.items()
            }
        check_format(arrays.pop("format", np.array(None)).tolist(), path)
        runs, checksums = arrays.pop("runs"), arrays.pop("checksums", np.empty(0))
        well_formed = runs.dtype.kind in "iu" and runs.shape[1:] == (2,)
        inside = well_formed and ((runs >= 0) & (runs < (k1, k2))).all()
        if not inside or checksums.tolist() != self._checksums(runs):
            raise ValueError(
                f"{path} does not match this design: it was trained on other samples or masks. "
                "Train it again."
            )
        if any(array.shape[:1] != (len(runs),) for array in arrays.values()):
            raise ValueError(f"Every array of {path} must have its {len(runs)} runs on the first axis.")
        return runs, arrays

    def _look(self) -> dict[tuple[int, int], Path]:
        """The file that holds each run. Files that cannot be read hold none; `read` names them."""
        self._holders, self._damage = {}, None
        for path in run_files(self.folder):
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
        i, j = runs[0]
        name = str(i * self._stored.masks.shape[1] + j) if self.is_for_jobs else f"chunk-{i}-{j}"
        return self.folder / "runs" / f"{name}.npz"

    @property
    def is_for_jobs(self) -> bool:
        """Whether `genbound design` made it. Other folders can gain masks, which renumbers their runs."""
        return not self.shared.keys() & {"epochs", "learner_digest"}

    def holds(self, run: tuple[int, int]) -> bool:
        """Whether one run is finished. Asking for each in turn does not list the folder each time."""
        holders = self._look() if self._holders is None else self._holders
        for path in {holders.get(run), self._own_path(np.array([run]))}:
            if path and path.exists():
                with contextlib.suppress(ValueError):
                    if list(run) in self._read_file(path, outputs=False)[0].tolist():
                        return True
        return False

    def add(self, runs: RunPlaces, arrays: Arrays) -> None:
        header = {"format": np.array(FORMAT), "runs": runs, "checksums": np.array(self._checksums(runs))}
        write_npz(self._own_path(runs), header | arrays)

    def set_aside_damaged(self) -> None:
        """Renames each file that cannot be read, so that its runs are missing again."""
        for path in run_files(self.folder):
            try:
                if not self._read_file(path)[1]:
                    raise ValueError("It holds no outputs.")
            except ValueError as error:
                warnings.warn(
                    f"The chunk {path} is damaged, so its runs are recomputed. {error}", stacklevel=2
                )
                path.replace(path.with_suffix(".damaged"))

    def read(self) -> Arrays:
        """Files are read one at a time. Labels, which all runs of a supersample share, are (k1, ...)."""
        k1, k2, _ = self.design.masks.shape
        gathered = MemoryStore(self.design)
        origins: dict[int, Path] = {}
        for path in run_files(self.folder):
            runs, arrays = self._read_file(path)
            wanted = (runs < (k1, k2)).all(1)
            if not wanted.any():
                continue
            if not wanted.all():
                runs, arrays = runs[wanted], {name: array[wanted] for name, array in arrays.items()}
            if origins and layout(arrays, 1) != layout(gathered.read(), 2):
                raise ValueError(
                    f"{path} does not match {next(iter(origins.values()))}: it holds {layout(arrays, 1)} "
                    f"against {layout(gathered.read(), 2)}. Every run must save the same arrays."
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
            whole["labels"] = self.common_labels(whole["labels"])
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
            f"{self.folder / 'runs'}: {_listed(self._numbers(missing))}. {remedy}"
        )

    def common_labels(self, labels: Shaped[np.ndarray, "k1 k2 ..."]) -> Shaped[np.ndarray, "k1 ..."]:
        """Each supersample's labels, from those that its runs saved."""
        runs = np.ndindex(labels.shape[:2])
        differing = [(i, j) for i, j in runs if labels[i, j].tobytes() != labels[i, 0].tobytes()]
        if differing:
            raise ValueError(
                f"The labels of runs {_listed(self._numbers(np.array(differing)))} do not match those of the "
                "first run on their supersample. Save labels in the order of the supersample's indices."
            )
        return labels[:, 0]
