"""A cell: one learner, with one setting of its hyper-parameters, on one design. Each entrance plans some.

Opening a cell applies `runs.decision` to its folder: it looks, it retrains, and it writes nothing.
"""

from __future__ import annotations

import dataclasses
import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from genbound_jax.design import Design
from genbound_jax.report import Note, Report
from genbound_jax.runs import decision
from genbound_jax.runs.decision import Contents, Finding, Retraining, Stored, Verdict, decide
from genbound_jax.runs.record import UNKNOWN, Arrays, Identity, Kind, Record
from genbound_jax.storage.design_file import chunk_files
from genbound_jax.storage.folder_store import FolderStore, stored_runs
from genbound_jax.storage.folders import check_kind, part_name
from genbound_jax.storage.run_folder import read_settings
from genbound_jax.storage.store import MemoryStore, RunPlace, RunPlaces, Store
from genbound_jax.studies.measures import Measure
from genbound_jax.studies.stored_outputs import Restore, check_first_run, measure_store
from genbound_jax.training.agreement import output_distance
from genbound_jax.training.digests import digest, has_lasting_digest
from genbound_jax.training.trainer import Trainer

_RUNS_WITHOUT_DIGESTS = 5
_UNVERIFIED = Note(
    "Stored runs were kept with `trust_runs=True`, but the learner gives other outputs now. These figures "
    "may be those of an earlier learner.",
    "unverified",
)


class Cell(NamedTuple):
    """The runs that are wanted of one learner, where they are kept, and how they are measured.

    Attributes:
        folder: None keeps them in memory.
        trainer: it is called only if something must be trained, since a task may first compute features.
        is_traced: as that trainer's.
    """

    folder: Path | None
    design: Design
    record: Record
    trainer: Callable[[], Trainer]
    measures: Sequence[Measure] = ()
    is_traced: bool = True

    @property
    def _restore(self) -> Restore:
        return None if self.record.kind is Kind.TASK else self.trainer().restore

    @property
    def part(self) -> str:
        """Its subfolder in a study's `out`. A sweep's cell has `out` to itself."""
        values = dict(sorted(self.record.params.items())) | {"n": self.design.n}
        return "" if self.record.kind is Kind.SWEEP else part_name(self.record.name, values)

    def kept_in(self, out: Path | None) -> Cell:
        """The cell of a user's learner with that `out`. A folder keeps digests of learner and data."""
        trainer, cell = self.trainer(), self
        if out is not None:
            folder = out / self.part
            check_kind(folder, Kind.SWEEP)
            if (stored := stored_runs(folder)) and (names := stored.stored_layout()):
                trainer.give_outputs_like(names)
            supersamples = tuple(digest(trainer.samples_at(used)) for used in self.design.used_samples)
            record = self.record.identified(learner=trainer.fingerprint, supersamples=supersamples)
            cell = self._replace(folder=folder, record=record)
        record = dataclasses.replace(cell.record, method=trainer.method)
        return cell._replace(record=record, is_traced=trainer.is_traced)

    def check_first_run(self, arrays: Arrays) -> None:
        """Refuses outputs that a measure cannot read, before the other runs are spent on them."""
        for measure in self.measures:
            check_first_run(arrays, self.design, self.record, measure, self._restore)

    def reports(self, store: Store) -> list[Report]:
        """The reports of its full store, by measure and then by epoch."""
        return measure_store(store, self.record, self.measures, self._restore)


def _stored(cell: Cell, folder: Path) -> Stored | None:
    """What a cell's folder holds, if it has runs."""
    store, wanted = stored_runs(folder), cell.record.identity
    if store is None and not chunk_files(folder):
        return None
    if store is None:  # The design is lost. Each chunk's checksums will show whether it was the wanted one.
        nothing_known = Record(kind=cell.record.kind, identity=Identity(epochs=wanted.epochs))
        store = FolderStore(folder, Contents(cell.design, nothing_known))
    record, identity = store.record, store.record.identity
    if wanted.settings and not identity.settings:
        of_folder = read_settings(folder.parent)
        if of_folder and of_folder.fixed.keys() == wanted.settings.keys():
            record = record.identified(settings=of_folder.fixed)
    if wanted.learner and not identity.learner:  # In format 1, only plain data had today's digest.
        some_samples = cell.trainer().samples_at(cell.design.used_samples[0])
        if not has_lasting_digest(some_samples):
            record = record.identified(supersamples=(UNKNOWN,) * len(identity.supersamples))
    return Stored(store.design, record, store.finished())


def _refuse_or_warn(cell: Cell, finding: Finding) -> None:
    if finding.refusal:
        raise ValueError(f"The runs in {cell.folder} {finding.refusal}")
    if finding.doubt:
        warnings.warn(f"The runs in {cell.folder} {finding.doubt}", stacklevel=2)


class OpenCell(NamedTuple):
    """A cell whose folder has not been refused, and the store as it will be. Nothing is written yet."""

    cell: Cell
    verdict: Verdict
    store: FolderStore

    @property
    def learner(self) -> tuple[object, ...]:
        """What the cells of one learner and setting share, whatever their n."""
        return self.cell.record.name, *sorted(self.cell.record.params.items())


def open_cell(cell: Cell, *, trust_runs: bool) -> OpenCell:
    """Refuses a folder whose record is not the cell's."""
    assert cell.folder, "A cell in memory has nothing to open."
    stored, record = _stored(cell, cell.folder), cell.record
    if stored and not cell.is_traced:
        # A file that is gone may be a cache, which retraining fills again. So `confirm` decides on those.
        paths = [path for path in stored.record.identity.files if trust_runs or os.path.exists(path)]
        record = record.identified(files=cell.trainer().file_digests(paths))
    verdict, contents, reason = decide(Contents(cell.design, record), stored, trust_runs=trust_runs)
    _refuse_or_warn(cell, Finding(reason))
    store = FolderStore(cell.folder, contents)
    store.check_files()
    store.keep(*cell.design.masks.shape[:2])
    return OpenCell(cell, verdict, store)


def _first_runs(among: Bool[np.ndarray, "k1 k2"], count: int) -> list[RunPlace]:
    """Up to `count` runs, from as many supersamples as there are."""
    return [(supersample, mask) for mask, supersample in np.argwhere(among.T)[:count].tolist()]


def repeats(cells: Sequence[OpenCell]) -> list[tuple[OpenCell, list[RunPlace]]]:
    """The runs to train again: a few of each cell that lacks digests, and one of each Python learner."""
    chosen, checked = [], set()
    for opened in cells:
        finished = opened.store.finished()
        if opened.verdict is Verdict.KEEP or not finished.any():
            continue
        if opened.verdict is Verdict.NO_DIGESTS:
            # A task lacks only the digest of its checkpoint, and other weights change every run.
            count = 1 if opened.cell.record.kind is Kind.TASK else _RUNS_WITHOUT_DIGESTS
            chosen.append((opened, _first_runs(finished, count)))
        elif not opened.cell.is_traced and opened.learner not in checked:
            untrusted = _first_runs(finished & ~opened.store.trusted(), 1)
            chosen.append((opened, untrusted or _first_runs(finished, 1)))
            checked.add(opened.learner)
    return chosen


class _ChosenRuns(MemoryStore):
    """A store that lacks only a few runs, and keeps each by itself."""

    def __init__(self, design: Design, method: str | None, runs: Sequence[RunPlace]) -> None:
        super().__init__(design, method)
        self._finished[:] = True
        self._finished[tuple(np.transpose(runs))] = False
        self.by_run: dict[RunPlace, Arrays] = {}

    def add(self, runs: RunPlaces, arrays: Arrays) -> None:
        for place, (i, j) in enumerate(runs.tolist()):
            self.by_run[i, j] = {name: np.asarray(array[place]) for name, array in arrays.items()}


def _retrain(trainer: Trainer, store: FolderStore, runs: Sequence[RunPlace]) -> Retraining:
    """Trains runs again, and once more, with other rounding, if they differ."""

    def trained(trainer: Trainer) -> dict[RunPlace, Arrays]:
        chosen = _ChosenRuns(store.design, trainer.method, runs)
        for _ in trainer.fill(chosen):
            pass
        return chosen.by_run

    def distance(first: dict[RunPlace, Arrays], second: dict[RunPlace, Arrays]) -> float:
        return max(output_distance(*store.equally_wide([first[run], second[run]])) for run in runs)

    stored, again = {run: store.read_run(run) for run in runs}, trained(trainer)
    if not distance(stored, again):
        return Retraining(0.0)
    once_more = trained(trainer.with_other_rounding())
    return Retraining(min(distance(stored, again), distance(stored, once_more)), distance(again, once_more))


def confirm(opened: OpenCell, runs: Sequence[RunPlace], cells: Sequence[OpenCell]) -> None:
    """Refuses runs that retraining contradicts. Those that it reproduces are no longer merely trusted."""
    cell, verdict, store = opened
    trainer, same_learner = cell.trainer(), [each for each in cells if each.learner == opened.learner]
    found = _retrain(trainer, store, runs)
    for each in (opened, *same_learner):
        files = each.store.record.identity.files
        changes = decision.changed_files(files, trainer.file_digests(files))
        _refuse_or_warn(each.cell, Finding(decision.made_with(changes)))
        each.store.add_files(trainer.files_read())

    if verdict is Verdict.NO_DIGESTS:
        _refuse_or_warn(cell, decision.without_digests(found, is_traced=cell.is_traced))
        store.record = dataclasses.replace(store.record, trusted_runs=None)
        return
    was_trusted = bool(store.trusted()[runs[0]])
    _refuse_or_warn(cell, decision.with_same_digests(found, was_trusted=was_trusted))
    for each in same_learner:
        if not found.from_stored and (was_trusted or not store.trusted().any()):
            each.store.record = dataclasses.replace(each.store.record, trusted_runs=None)
        elif found.from_stored and not found.from_itself:
            each.store.notes = (_UNVERIFIED,)
