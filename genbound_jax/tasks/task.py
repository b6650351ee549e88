"""What a task gives the runner: its data, and a learner for each n and m."""

from __future__ import annotations

import abc
import hashlib
import json
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Int, PyTree, Shaped

from genbound_jax.design import Design, draw_design, training_size
from genbound_jax.exports.results import Sample
from genbound_jax.losses.builtin import suitable
from genbound_jax.report import Note, Report
from genbound_jax.storage.files import read_json
from genbound_jax.storage.store import Store
from genbound_jax.studies.cells import Cell
from genbound_jax.support.arrays import ArrayInput
from genbound_jax.tasks.flags import ResolvedFlags
from genbound_jax.training.program import Program


class Setup(NamedTuple):
    """A cell's learner and data, and the number of rows to pad supersamples to."""

    program: Program
    data: PyTree
    rows: int | None = None


class Workspace(NamedTuple):
    """What a task needs to compute something once for all runs, and keep it.

    Attributes:
        files: the digests of the task's `files`, from which anything that is kept was computed.
    """

    folder: Path
    used: Int[np.ndarray, " samples"]
    shows_progress: bool
    files: tuple[str, ...] = ()


def fingerprint(*arrays: Shaped[np.ndarray, "..."]) -> str:
    """A short digest of arrays, so that a folder is not resumed with other data."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()[:16]


def checkpoint_digest(folder: Path, variables: PyTree) -> str:
    """A digest of a checkpoint's configuration and of its weights as they were loaded."""
    config = json.dumps(read_json(folder / "config.json"), sort_keys=True)
    return fingerprint(np.array(config), *jax.tree.leaves(variables))


class Task(abc.ABC):
    """Data and a learner. `digest` and `summary` identify the data, to the run folder and to the user.

    If the pool is only a part of the user's data, `positions` has the place there of each of its samples.
    If samples come in groups that must not be parted, `groups` has the group's number for each sample.
    `files` has the digest of whatever else the learner reads, and `notes` what reports must say of the data.
    """

    name: str
    protocol: str = "default"
    digest: str = ""
    summary: str = ""
    size: int
    positions: Int[np.ndarray, " size"] | None = None
    groups: Int[np.ndarray, " size"] | None = None
    notes: tuple[Note, ...] = ()

    def __init__(self, flags: ResolvedFlags) -> None:
        self.flags = flags
        self.files: dict[str, str] = {}

    @property
    def unit_count(self) -> int:
        """How many groups there are, or else samples."""
        return self.size if self.groups is None else int(self.groups.max()) + 1

    def sizes(self) -> tuple[int, ...]:
        """The values of n, as counts."""
        unit = "samples" if self.groups is None else "groups"
        return tuple(sorted({training_size(n, self.unit_count, unit) for n in self.flags.n}))

    def design(self, n: int) -> Design:
        """The supersamples and masks at one n, which every m shares."""
        flags = self.flags
        return draw_design(
            flags.seed,
            pool_size=self.size,
            n=n,
            k1=flags.k1,
            k2=flags.k2,
            antithetic=flags.masks == "antithetic",
            groups=self.groups,
        )

    def per_group(self, n: int) -> int:
        """How many samples train for each of the n rows of a supersample."""
        return 1 if self.groups is None else self.design(n).training_samples.shape[-1]

    def labels(self, n: int) -> Int[np.ndarray, " samples"] | None:
        """The class number of every sample, if there are classes."""
        return self.data(n)[1]

    def losses(self, m: int) -> tuple[str, ...]:
        """The evaluation losses that suit the outputs at m, the default first."""
        return tuple(record.name for record in suitable(m, "classes", "embeddings"))

    def fitted_numbers(self) -> int:
        """How many numbers training fits outside the optimizer."""
        return 0

    def reports(self, cell: Cell, store: Store) -> list[Report]:
        """The reports of a full cell."""
        return cell.reports(store)

    @abc.abstractmethod
    def data(self, n: int) -> tuple[ArrayInput, ArrayInput]:
        """What tells the samples at one n apart, and their labels."""

    @abc.abstractmethod
    def setup(self, n: int, m: int, flags: ResolvedFlags, workspace: Workspace) -> Setup:
        """The learner and data of one cell. `flags` are the task's own, with the cell's hyper-parameters."""

    def describe(self, cell: Cell, index: int) -> Sample:
        """What the report's page shows of the sample at a place in the user's data."""
        return Sample(index=index, label=str(self.data(cell.design.n)[1][index]))
