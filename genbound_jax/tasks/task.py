"""What a task gives the runner: its data, and a learner for each n and m."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, PyTree, Shaped

from genbound_jax.data.labelled import Labelled
from genbound_jax.data.pictures import thumbnail
from genbound_jax.design import Design, draw_design, training_size
from genbound_jax.exports.results import Sample
from genbound_jax.losses.builtin import suitable
from genbound_jax.report import Note, Report
from genbound_jax.storage.store import Store
from genbound_jax.studies.cells import Cell
from genbound_jax.support.arrays import ArrayInput, ranks
from genbound_jax.support.wording import first_few
from genbound_jax.tasks.features import Workspace, fingerprint
from genbound_jax.tasks.flags import ResolvedFlags
from genbound_jax.training.program import Program


class Setup(NamedTuple):
    """A cell's learner and data, and the number of rows to pad supersamples to."""

    program: Program
    data: PyTree
    rows: int | None = None


class Task(abc.ABC):
    """Data and a learner. `digest` and `summary` identify the data, to the run folder and to the user.

    If the pool is only a part of the user's data, `positions` has the place there of each of its samples.
    If samples come in groups that must not be parted, `groups` has the group's number for each sample.
    `files` has the digest of whatever else the learner reads, and `notes` what reports must say of the data.
    `fitted_numbers` counts those that training fits outside the optimizer.
    """

    name: str
    protocol: str = "default"
    digest: str = ""
    summary: str = ""
    size: int
    positions: Int[np.ndarray, " size"] | None = None
    groups: Int[np.ndarray, " size"] | None = None
    notes: tuple[Note, ...] = ()
    fitted_numbers: int = 0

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
        return draw_design(self.flags.seed, pool_size=self.size, n=n, groups=self.groups, **self.flags.runs)

    def labels(self, n: int) -> Int[np.ndarray, " samples"] | None:
        """The class number of every sample, if there are classes."""
        return self.data(n)[1]

    def losses(self, m: int) -> tuple[str, ...]:
        """The evaluation losses that suit the outputs at m, the default first."""
        return tuple(record.name for record in suitable(m, "classes", "embeddings"))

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


def flip_labels(
    labels: Int[np.ndarray, " samples"], classes: int, chance: float, seed: int | Sequence[int]
) -> Int[np.ndarray, " samples"]:
    """Each label, with the given chance, becomes one of the other classes."""
    rng = np.random.default_rng(seed)
    is_flipped = rng.random(len(labels)) < chance
    shifts = np.where(is_flipped, rng.integers(1, classes, len(labels)), 0)
    return ((labels + shifts) % classes).astype(np.int32)


def _kept_positions(
    labels: Shaped[np.ndarray, " samples"], asked: tuple[str, ...], usual: tuple[str, ...]
) -> Int[np.ndarray, " kept"]:
    """The samples of the classes asked for; by default, of the usual ones if the data has them."""
    names = labels.astype(str)
    present = set(np.unique(names))
    default = usual if present >= set(usual) else ()
    wanted = asked or default
    if wanted in ((), ("all",)):
        return np.arange(len(names))
    if absent := sorted(set(wanted) - present):
        raise ValueError(
            f"The data has no class {', '.join(absent)}. Some that it has: {', '.join(sorted(present)[:12])}."
        )
    return np.flatnonzero(np.isin(names, wanted))


class LabelledTask(Task):
    """A task on a pool of labelled samples, after `classes` and `label_noise`.

    Attributes:
        samples: those of the classes that are kept.
        positions: their places in the user's data.
        class_names: the labels as they were written, in sorted order.
        codes: each sample's place among those, after label noise.
    """

    positions: Int[np.ndarray, " size"]

    def __init__(self, flags: ResolvedFlags, data: Labelled, usual_classes: tuple[str, ...] = ()) -> None:
        super().__init__(flags)
        self.positions = _kept_positions(data.labels, flags.classes, usual_classes)
        self.size = len(self.positions)
        self.samples = data.samples if self.size == len(data.samples) else data.samples[self.positions]
        labels = data.labels[self.positions]
        self.class_names = np.unique(labels).astype(str)
        self.classes = len(self.class_names)
        clean = ranks(labels)
        self.notes, self._names = data.notes, data.names
        if not 2 <= self.classes <= max(self.size // 2, 2):
            raise ValueError(
                f"The labels must name at least 2 classes that repeat, but {self.size} samples have "
                f"{self.classes} different ones. Check which column or key holds them, or group a"
                " regression target into classes."
            )
        if lone := int((np.bincount(clean) == 1).sum()):
            text = f"{lone:,} of {self.classes:,} classes have one sample each, and may be misspelt."
            self.notes += (Note(text, "lone_classes"),)
        shown = first_few(map(repr, self.class_names.tolist()), 10)
        self.summary = f"{self.size:,} samples of shape {self.samples.shape[1:]}, in classes {shown}."
        self.codes = flip_labels(clean, self.classes, flags.label_noise, [flags.seed, 1])
        self.digest = fingerprint(self.samples, clean)

    def data(self, n: int) -> tuple[ArrayInput, ArrayInput]:
        return self.samples, self.codes

    def describe(self, cell: Cell, index: int) -> Sample:
        kept = self.positions.searchsorted(index)
        sample = Sample(index=index, label=str(self.class_names[self.codes[kept]]))
        if self._names:
            sample["name"] = self._names[index]
        if self.samples.ndim == 4:
            sample["thumbnail"] = thumbnail(self.samples[kept])
        return sample
