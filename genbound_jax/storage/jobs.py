"""Training anywhere: one job for each run of a stored design. This module does not import JAX."""

from __future__ import annotations

import dataclasses
from pathlib import Path

import numpy as np
from jaxtyping import Int

from genbound_jax.design import Design
from genbound_jax.runs.decision import Contents
from genbound_jax.runs.record import Kind, Record
from genbound_jax.storage.design_file import write_design
from genbound_jax.storage.files import DESIGN_FILE
from genbound_jax.storage.folder_store import FolderStore
from genbound_jax.storage.folders import Folder, check_kind
from genbound_jax.support.arrays import ArrayInput, as_array

_OUTPUT_KEYS = ("embeddings", "logits", "probabilities", "predictions", "scores", "losses", "train_losses")
_OTHER_KEYS = ("labels", "thresholds", "test_losses")


@dataclasses.dataclass(frozen=True, eq=False)
class Job:
    """One run. `number` counts from 0 to k1 x k2 - 1, and serves as its training seed."""

    number: int
    _store: FolderStore = dataclasses.field(repr=False)

    @property
    def _run(self) -> tuple[int, int]:
        return divmod(self.number, self._store.design.masks.shape[1])

    @property
    def indices(self) -> Int[np.ndarray, " 2*n"]:
        """The samples to save outputs for, in this order: both columns of each row in turn."""
        return self._store.design.indices[self._run[0]].ravel().astype(np.int64)

    @property
    def train_indices(self) -> Int[np.ndarray, " size"]:
        """The samples to train on: n of them, or n x per_group in a design of groups."""
        return np.asarray(self._store.design.samples_of(*self._run).train, np.int64)

    @property
    def test_indices(self) -> Int[np.ndarray, " size"]:
        """The samples of the rows that are held out. With a base, they are fewer than those that train."""
        return np.asarray(self._store.design.samples_of(*self._run).held_out, np.int64)

    @property
    def done(self) -> bool:
        """Whether this run's outputs are saved."""
        return self._store.holder(self._run) is not None

    def save(self, **arrays: ArrayInput) -> None:
        """Saves this run atomically. It may be saved again, unless you wrote or edited its file yourself.

        Args:
            arrays: by the keys of an input file, such as `embeddings` and `labels`. Each has an entry for
                each of `indices`, so shape (2 x rows, ...) or (rows, 2, ...).
        """
        if not set(arrays) & set(_OUTPUT_KEYS) or set(arrays) - {*_OUTPUT_KEYS, *_OTHER_KEYS}:
            raise ValueError(
                f"Save at least one of {', '.join(_OUTPUT_KEYS)}, with any of {', '.join(_OTHER_KEYS)}; not "
                f"{sorted(arrays)}."
            )
        checked = {name: as_array(array, name) for name, array in arrays.items()}
        n = self._store.design.masks.shape[2]
        for name in set(checked) - {"thresholds", "train_losses", "test_losses"}:
            shape = checked[name].shape
            if shape[:1] != (2 * n,) and shape[:2] != (n, 2):
                raise ValueError(
                    f"{name} has shape {shape}, but needs an entry for each of the {2 * n} job.indices."
                )
        self._store.add(np.array([self._run]), {name: array[None] for name, array in checked.items()})


def create_jobs(folder: Path, design: Design) -> None:
    """Writes a design for jobs to train. One that is there already may only gain supersamples."""
    check_kind(folder, Kind.JOBS)
    if (folder / DESIGN_FILE).exists():
        old, new = FolderStore(folder).design._asdict(), design._asdict()
        extends = old.keys() == new.keys() and all(
            np.array_equal(array, new[name][: len(array)]) for name, array in old.items()
        )
        if not extends:
            raise ValueError(
                f"{folder} holds another design, whose runs would be lost. Choose another `out`."
            )
    further = {"train_indices": design.train_indices}
    write_design(folder, Contents(design, Record(kind=Kind.JOBS, further=further)))
    (folder / "runs").mkdir(exist_ok=True)


def load_jobs(folder: Folder) -> list[Job]:
    """The k1 x k2 jobs of a folder that `genbound design` made, in order of their numbers.

    Args:
        folder: the `--out` of that command.

    >>> import tempfile, genbound_jax as gb
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     create_jobs(Path(folder), gb.draw_design(0, pool_size=100, n=10, k1=1, k2=2))
    ...     first, second = load_jobs(folder)
    ...     first.save(scores=np.zeros(20))
    ...     first.done, second.done
    (True, False)
    """
    store = FolderStore(Path(folder))
    return [Job(number, store) for number in range(store.design.masks[..., 0].size)]
