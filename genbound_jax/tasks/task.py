"""What a task gives the runner, and the parts that tasks on labelled data share."""

from __future__ import annotations

import abc
import hashlib
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int, PyTree, Shaped

from genbound_jax.arrays import ranks
from genbound_jax.data.labelled import Labelled
from genbound_jax.data.pictures import thumbnail
from genbound_jax.design import Design, draw_design
from genbound_jax.losses.evaluation import default_loss
from genbound_jax.tasks.settings import Training
from genbound_jax.training.program import Program

# Reports the progress of a named step: its name, the amount done and the total.
Progress = Callable[[str, int, int], None]


class Setup(NamedTuple):
    """A cell's learner and data, and the number of rows to pad supersamples to."""

    program: Program
    data: PyTree
    rows: int | None = None


class Workspace(NamedTuple):
    """What a task needs to compute something once for all runs, and keep it."""

    folder: Path
    used: Int[np.ndarray, " samples"]
    progress: Progress


def fingerprint(*arrays: Shaped[np.ndarray, "..."]) -> str:
    """A short digest of arrays, so that a folder is not resumed with other data."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()[:16]


class Task(abc.ABC):
    """Data and a learner. `digest` and `summary` identify the data, to the run folder and to the user."""

    name: str
    digest: str = ""
    summary: str = ""
    size: int

    def __init__(self, flags: Training) -> None:
        self.flags: Any = flags

    def sizes(self) -> tuple[int, ...]:
        """The values of n."""
        return self.flags.n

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
        )

    def labels(self, n: int) -> Int[np.ndarray, " samples"] | None:
        """The class number of every sample, if there are classes."""
        return None

    def losses(self, m: int) -> tuple[str, ...]:
        """The evaluation losses that suit the outputs at m, the default first."""
        return (default_loss(m), *{3: ("npair",), 4: ("quadruplet",)}.get(m, ()))

    def fitted_numbers(self) -> int:
        """How many numbers training fits outside the optimizer."""
        return 0

    @abc.abstractmethod
    def work(self, n: int, m: int) -> float:
        """The floating-point operations of one run, roughly, with overheads counted as operations."""

    def shared_work(self, used: int) -> float:
        """The same for whatever is computed once for `used` samples."""
        return 0.0

    @abc.abstractmethod
    def setup(self, n: int, m: int, workspace: Workspace) -> Setup:
        """The learner and data of one cell."""

    @abc.abstractmethod
    def describe(self, n: int, index: int) -> dict[str, Any]:
        """What the report's page shows of a sample: a `label`, and perhaps a `thumbnail`."""


def flip_labels(
    labels: Int[np.ndarray, " samples"], classes: int, chance: float, seed: Any
) -> Int[np.ndarray, " samples"]:
    """Each label, with the given chance, becomes one of the other classes."""
    rng = np.random.default_rng(seed)
    shifts = np.where(rng.random(len(labels)) < chance, rng.integers(1, classes, len(labels)), 0)
    return ((labels + shifts) % classes).astype(np.int32)


class LabelledTask(Task):
    """A task on a pool of labelled samples, after `--classes` and `--label-noise`."""

    def __init__(self, flags: Training, data: Labelled, usual_classes: tuple[str, ...] = ()) -> None:
        super().__init__(flags)
        names = data.labels.astype(str)
        present = set(np.unique(names))
        wanted = flags.classes or (usual_classes if present >= set(usual_classes) else ())
        if wanted in ((), ("all",)):
            self.positions, self.samples = np.arange(len(names)), data.samples
        elif absent := sorted(set(wanted) - present):
            raise ValueError(
                f"The data has no class {', '.join(absent)}. Some that it has: "
                f"{', '.join(sorted(present)[:12])}."
            )
        else:
            self.positions = np.flatnonzero(np.isin(names, wanted))
            self.samples = data.samples[self.positions]
        labels = data.labels[self.positions]
        self.class_names, self.size = np.unique(labels).astype(str), len(labels)
        self.classes = len(self.class_names)
        if not 2 <= self.classes <= max(self.size // 2, 2):
            raise ValueError(
                f"The labels must name at least 2 classes that repeat, but {self.size} samples have "
                f"{self.classes} different ones. Check which column or key holds them."
            )
        if len(lone := self.class_names[np.bincount(ranks(labels)) == 1]):
            warnings.warn(
                f"These classes have one sample each, and may be misspelt: {lone[:10].tolist()}.",
                stacklevel=2,
            )
        shown = ", ".join(map(repr, self.class_names[:10].tolist())) + ", ..." * (self.classes > 10)
        self.summary = f"{self.size:,} samples of shape {self.samples.shape[1:]}, in classes {shown}."
        self.codes = flip_labels(ranks(labels), self.classes, flags.label_noise, [flags.seed, 1])
        self.digest = fingerprint(self.samples, ranks(labels))

    def labels(self, n: int) -> Int[np.ndarray, " samples"]:
        return self.codes

    def describe(self, n: int, index: int) -> dict[str, Any]:
        picture = {"thumbnail": thumbnail(self.samples[index])} if self.samples.ndim == 4 else {}
        return {
            "index": int(self.positions[index]),
            "label": str(self.class_names[self.codes[index]]),
        } | picture
