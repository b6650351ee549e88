"""A cell: one learner, with one setting of its hyper-parameters, on one design. Each entrance plans some."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from genbound_jax.design import Design, Key, key_words
from genbound_jax.reading.parts import parts_of
from genbound_jax.reading.pool import Pool
from genbound_jax.runs.record import Record
from genbound_jax.storage.folder_store import stored_runs
from genbound_jax.storage.folders import FolderKind, check_kind
from genbound_jax.training.digests import digest, has_lasting_digest, pool_digest
from genbound_jax.training.trainer import Trainer


class Cell(NamedTuple):
    """The runs that are wanted of one learner, and where they are kept.

    Attributes:
        folder: None keeps them in memory.
        trainer: it is called only if something must be trained, since a task may first compute features.
        is_traced: as that trainer's.
        has_plain_data: whether the data is only arrays, whose digest is the same in every format.
    """

    folder: Path | None
    design: Design
    record: Record
    trainer: Callable[[], Trainer]
    is_traced: bool = True
    has_plain_data: bool = True


def digests_of(pool: Pool) -> tuple[str, str]:
    """That of the samples, which decides on the runs, and that of them with the labels, for the reports."""
    of_samples = pool_digest(parts_of(pool.samples))
    return of_samples, digest([of_samples, pool_digest([pool.labels])])


def learner_cell(folder: Path | None, key: Key, trainer: Trainer, design: Design, record: Record) -> Cell:
    """The cell of a user's learner. For a folder, its record gains the digests of learner and data."""
    has_plain_data = True
    if folder is not None:
        check_kind(folder, FolderKind.SWEEP)
        if (stored := stored_runs(folder)) and (names := stored.array_names()):
            trainer.give_outputs_like(names)
        record = record.identified(
            key=tuple(key_words(key).tolist()),
            learner=trainer.fingerprint,
            supersamples=tuple(digest(trainer.samples_at(used)) for used in design.used_samples),
        )
        has_plain_data = has_lasting_digest(trainer.samples_at(design.used_samples[0]))
    record = dataclasses.replace(record, method=trainer.method)
    return Cell(folder, design, record, lambda: trainer, trainer.is_traced, has_plain_data)
