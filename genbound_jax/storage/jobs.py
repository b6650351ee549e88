"""Training anywhere: one job for each run of a stored design. This module does not import JAX."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int

from genbound_jax.arrays import as_array
from genbound_jax.design import Design
from genbound_jax.storage.runs import read_design, write_runs

OUTPUT_KEYS = ("embeddings", "logits", "predictions", "scores", "losses", "train_losses")
_OTHER_KEYS = ("labels", "thresholds", "test_losses")


@dataclasses.dataclass(frozen=True, eq=False)
class Job:
    """One run. `number` counts from 0 to k1 x k2 - 1, and serves as its training seed."""

    number: int
    _folder: Path = dataclasses.field(repr=False)
    _design: Design = dataclasses.field(repr=False)

    @property
    def _run(self) -> tuple[int, int]:
        return divmod(self.number, self._design.masks.shape[1])

    @property
    def indices(self) -> Int[np.ndarray, " 2*n"]:
        """The samples to save outputs for, in this order: both columns of each row in turn."""
        return self._design.indices[self._run[0]].ravel().astype(np.int64)

    def _half(self, role: int) -> Int[np.ndarray, " n"]:
        mask = self._design.masks[self._run]
        return self.indices[2 * np.arange(len(mask)) + (mask ^ role)]

    @property
    def train_indices(self) -> Int[np.ndarray, " n"]:
        """The samples to train on."""
        return self._half(0)

    @property
    def test_indices(self) -> Int[np.ndarray, " n"]:
        """The samples held out."""
        return self._half(1)

    @property
    def _path(self) -> Path:
        return self._folder / "runs" / f"{self.number}.npz"

    @property
    def done(self) -> bool:
        """Whether this run's outputs are saved."""
        return self._path.exists()

    def save(self, **arrays: Any) -> None:
        """Saves this run atomically, under the keys of an input file, such as `embeddings` and `labels`."""
        if not set(arrays) & set(OUTPUT_KEYS) or set(arrays) - {*OUTPUT_KEYS, *_OTHER_KEYS}:
            raise ValueError(
                f"Save at least one of {', '.join(OUTPUT_KEYS)}, with any of {', '.join(_OTHER_KEYS)}; not "
                f"{sorted(arrays)}."
            )
        checked = {name: as_array(array, name) for name, array in arrays.items()}
        n = self._design.masks.shape[2]
        for name in set(checked) - {"thresholds", "train_losses", "test_losses"}:
            shape = checked[name].shape
            if shape[:1] != (2 * n,) and shape[:2] != (n, 2):
                raise ValueError(
                    f"{name} has shape {shape}, but needs an entry for each of the {2 * n} job.indices."
                )
        write_runs(
            self._path,
            self._design,
            np.array([self._run]),
            {name: array[None] for name, array in checked.items()},
        )


def load_jobs(folder: str | os.PathLike[str]) -> list[Job]:
    """The jobs of a folder that `genbound design` made, in order of their numbers."""
    design, _ = read_design(Path(folder))
    return [Job(number, Path(folder), design) for number in range(design.masks[..., 0].size)]
