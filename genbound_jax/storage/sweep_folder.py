"""The folder of a sweep: a design folder that also says which key, data and learner made its runs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Shaped, UInt32

from genbound_jax.design import Design
from genbound_jax.report import check_format
from genbound_jax.storage.files import DESIGN_FILE, PARTIAL_SUFFIX, SETTINGS_FILE, Arrays, read_npz
from genbound_jax.storage.store import FolderStore, RunPlaces, layout, locked, run_files, write_design
from genbound_jax.storage.study_folder import run_parts, sweep_parts

_ORIGIN = ("key", "learner_digest", "data_digests")


class SweepStore(FolderStore):
    """A store that refuses runs which could not be read together with those that it has."""

    _layout: object = None

    def add(self, runs: RunPlaces, arrays: Arrays) -> None:
        if self._layout is None:
            files = run_files(self.folder)
            self._layout = layout(self._read_file(files[0])[1] if files else arrays, 1)
        if layout(arrays, 1) != self._layout:
            raise ValueError(
                f"The runs in {self.folder} have {self._layout}, but new ones have {layout(arrays, 1)}. "
                "Every run must give the same arrays. Choose another `out`."
            )
        super().add(runs, arrays)


class Sweep(NamedTuple):
    """What a folder is asked to hold.

    Attributes:
        data_digests: one for each supersample, so that data may grow with k1.
        notes: what only measuring reads: `labels` (k1, n, 2), and a study's names and default loss.
    """

    folder: Path
    design: Design
    key: UInt32[np.ndarray, " 2"]
    learner_digest: str
    data_digests: Shaped[np.ndarray, " k1"]
    epochs: tuple[int, ...]
    notes: Arrays

    def _shared(self) -> Arrays:
        origin = {name: np.asarray(getattr(self, name)) for name in _ORIGIN}
        return origin | self.notes | ({"epochs": np.array(self.epochs)} if self.epochs else {})

    def _stored(self, trust_runs: bool) -> FolderStore | None:
        """The folder's store, if it has runs and can say where they came from."""
        folder, path = self.folder, self.folder / DESIGN_FILE
        if folder.exists() and not folder.is_dir():
            raise ValueError(f"`out` must be a folder, but {folder} is a file. Choose another.")
        try:
            header = read_npz(path)
        except ValueError:
            header = None
        if header and "format" in header:
            check_format(header["format"].tolist(), path)
        is_foreign = header is not None and not header.keys() >= set(_ORIGIN)
        if is_foreign or (folder / SETTINGS_FILE).exists() or sweep_parts(folder) or run_parts(folder):
            raise ValueError(f"{folder} was not made by a sweep, and holds other work. Choose another `out`.")
        if not run_files(folder):
            return None
        if header is None and not trust_runs:
            raise ValueError(
                f"{path} is missing or damaged, so nothing says how the runs beside it were trained. If it "
                "was by this very sweep, add `trust_runs=True`. If not, choose another `out`."
            )
        return None if header is None else FolderStore(folder)

    def _check_fits(self, stored: FolderStore, used: Bool[np.ndarray, "k1 k2"]) -> None:
        """The stored runs, `used` within this design, must have its samples, masks and epochs."""
        k1, k2 = used.shape
        (old_indices, old_masks), (indices, masks) = stored.design, self.design
        same = old_masks.shape[2] == masks.shape[2]
        same = same and np.array_equal(old_indices[:k1][used.any(1)], indices[:k1][used.any(1)])
        if not (same and np.array_equal(old_masks[:k1, :k2][used], masks[:k1, :k2][used])):
            raise ValueError(
                f"{self.folder} holds the runs of another design. Only k1 and k2 may differ: draw it with "
                "the same key, pool_size and n, or choose another `out`."
            )
        epochs = stored.shared.get("epochs", np.empty(0)).tolist()
        if epochs != list(self.epochs):
            raise ValueError(
                f"{self.folder} holds outputs at epochs {epochs}, not {list(self.epochs)}. "
                "Choose another `out`."
            )

    def _check_origin(self, stored: FolderStore, used: Bool[np.ndarray, " k1"]) -> None:
        old_data, new_data = stored.shared["data_digests"][: len(used)], self.data_digests[: len(used)]
        differs = {
            "another key": not np.array_equal(stored.shared["key"], self.key),
            "other data": (old_data != new_data)[used].any(),
            "another learner": str(stored.shared["learner_digest"]) != self.learner_digest,
        }
        if changes := [what for what, found in differs.items() if found]:
            seen = " (its code, a value that it reads, or a library has changed)" * differs["another learner"]
            raise ValueError(
                f"The runs in {self.folder} were made with {' and '.join(changes)}{seen}. Choose another "
                "`out`, or delete the folder to start again. If the change cannot affect those runs, keep "
                "them with `trust_runs=True`."
            )

    def check(self, trust_runs: bool) -> FolderStore | None:
        """Refuses a folder whose runs are not this sweep's. It writes nothing, and returns any that are."""
        stored = self._stored(trust_runs)
        if stored:
            k1, k2, _ = self.design.masks.shape
            used = stored.finished()[:k1, :k2]
            self._check_fits(stored, used)
            if not trust_runs:
                self._check_origin(stored, np.asarray(used.any(1)))
        return stored

    def _covering(self, stored: FolderStore) -> tuple[Design, Arrays]:
        """A design that has both the stored runs and these. Masks that neither has are placeholders."""
        k1, k2, n = self.design.masks.shape
        old_k1, old_k2, _ = stored.design.masks.shape
        masks = np.zeros((max(k1, old_k1), max(k2, old_k2), n), np.uint8)
        masks[:, 1::2] = 1
        masks[:old_k1, :old_k2] = stored.design.masks
        masks[:k1, :k2] = self.design.masks
        indices = np.concatenate([self.design.indices, stored.design.indices[k1:]])
        shared = self._shared()
        for name in ("data_digests", "labels") if old_k1 > k1 else ():
            new = shared.pop(name, None)
            if new is not None and name in stored.shared:
                shared[name] = np.concatenate([new, stored.shared[name][k1:]])
        return Design(indices, masks), shared

    def settle(self, trust_runs: bool) -> None:
        """Writes the design, and sets aside damaged files so that they are redone. It needs the lock."""
        stored = self.check(trust_runs)
        for folder in (self.folder, self.folder / "runs"):
            for partial in folder.glob(f".*{PARTIAL_SUFFIX}"):
                partial.unlink()
        write_design(self.folder, *(self._covering(stored) if stored else (self.design, self._shared())))
        if run_files(self.folder):
            FolderStore(self.folder).set_aside_damaged()

    @contextlib.contextmanager
    def claim(self, trust_runs: bool) -> Iterator[None]:
        """Holds the folder for this process. One that is in use or has other runs is left untouched."""
        self.check(trust_runs)
        with locked(self.folder):
            self.settle(trust_runs)
            yield

    def open(self) -> SweepStore:
        """The store of a settled folder, narrowed to the runs that were asked for."""
        store = SweepStore(self.folder)
        store.keep(*self.design.masks.shape[:2])
        return store
