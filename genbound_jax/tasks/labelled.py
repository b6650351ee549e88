"""What the tasks on a pool of labelled samples share."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from jaxtyping import Int, Shaped

from genbound_jax.data.labelled import Labelled
from genbound_jax.data.pictures import thumbnail
from genbound_jax.exports.results import Sample
from genbound_jax.report import Note
from genbound_jax.studies.cells import Cell
from genbound_jax.support.arrays import ArrayInput, ranks
from genbound_jax.support.wording import first_few
from genbound_jax.tasks.flags import ResolvedFlags
from genbound_jax.tasks.task import Task, fingerprint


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
        self._check_classes(np.bincount(clean))
        shown = first_few(map(repr, self.class_names.tolist()), 10)
        self.summary = f"{self.size:,} samples of shape {self.samples.shape[1:]}, in classes {shown}."
        self.codes = flip_labels(clean, self.classes, flags.label_noise, [flags.seed, 1])
        self.digest = fingerprint(self.samples, clean)

    def _check_classes(self, sizes: Int[np.ndarray, " classes"]) -> None:
        if not 2 <= self.classes <= max(self.size // 2, 2):
            raise ValueError(
                f"The labels must name at least 2 classes that repeat, but {self.size} samples have "
                f"{self.classes} different ones. Check which column or key holds them, or group a"
                " regression target into classes."
            )
        if lone := int((sizes == 1).sum()):
            text = f"{lone:,} of {self.classes:,} classes have one sample each, and may be misspelt."
            self.notes += (Note(text, "lone_classes"),)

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
