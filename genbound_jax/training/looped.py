"""Filling a store with the runs of a Python learner, through joblib. Only this process writes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Generator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Int, UInt32

from genbound_jax.design import Design, Key, RunSamples, key_words
from genbound_jax.reading.parts import take, take_columns
from genbound_jax.runs.record import Fingerprint
from genbound_jax.storage.files import Arrays
from genbound_jax.storage.store import Store, check_room
from genbound_jax.support.arrays import check_count
from genbound_jax.training import workers
from genbound_jax.training.digests import Digester
from genbound_jax.training.estimator_methods import OneMethod, SeveralMethods
from genbound_jax.training.estimators import EstimatorFit
from genbound_jax.training.file_ledger import FileLedger
from genbound_jax.training.isolation import Outcome, by_role
from genbound_jax.training.python_run import Learner, PythonRun, seed_of, unflattened
from genbound_jax.training.schedule import RunPlace, Schedule
from genbound_jax.training.trainer import Result, Trainer

if TYPE_CHECKING:
    from jaxtyping import PyTree

# Finished runs are written together once they have taken this long, so a kill loses no more of them.
# The first is written at once, so that its outputs can be checked.
_CHUNK_SECONDS = 0.5
# Runs can change what is not copied for them, such as a logger. By its digest then, the learner as it was.
_BEFORE_ITS_RUNS: dict[str, Fingerprint] = {}


def _add(store: Store, outcomes: Sequence[Outcome]) -> None:
    if outcomes:
        runs = store.equally_wide([outcome.arrays for outcome in outcomes])
        arrays = {name: np.stack([run[name] for run in runs]) for name in runs[0]}
        store.add(np.array([outcome.run for outcome in outcomes]), arrays)


class _Runs:
    """Gives each run of a design its samples."""

    def __init__(
        self, key_words: UInt32[np.ndarray, " 2"], learner: Learner, data: PyTree, design: Design
    ) -> None:
        self._key_words, self._data, self._design = key_words, data, design
        self._used_samples = design.used_samples
        fit = learner.init if isinstance(learner.init, EstimatorFit) else None
        self._is_pairwise = fit is not None and fit.pairwise
        self._gives_groups = fit is not None and design.per_group is not None and fit.takes_groups
        self._supersample = functools.lru_cache(1)(self._take_supersample)

    def _take_supersample(self, number: int) -> tuple[Int[np.ndarray, " used"], PyTree]:
        used = np.unique(self._used_samples[number])
        return used, take(self._data, used)

    def at(self, place: RunPlace) -> PythonRun:
        """The run with this supersample and mask."""
        used, samples = self._supersample(place[0])
        in_the_data = self._design.samples_of(*place)
        if self._is_pairwise:
            samples = take_columns(samples, np.asarray(in_the_data.train))
        positions = RunSamples._make(np.searchsorted(used, each) for each in in_the_data)
        per_group = self._design.training_samples.shape[-1]
        groups = np.arange(len(positions.train)) // per_group if self._gives_groups else None
        return PythonRun(self._key_words, place, samples, positions, groups)


class Looped(Trainer):
    """The `Trainer` of a learner that JAX cannot trace. `chunk_size` is the most runs in one file."""

    def __init__(self, key: Key, learner: Learner, data: PyTree, *, chunk_size: int | None = None) -> None:
        if chunk_size is not None:
            check_count("chunk_size", chunk_size, 1)
        self.data = data
        self._key_words, self._learner, self._chunk_size = key_words(key), learner, chunk_size
        # A study makes all its trainers before it trains, so they share one set of workers.
        self._surroundings = workers.surroundings()
        self._files = FileLedger()

    @property
    def method(self) -> str | None:
        """The method of an estimator whose output is the run's only one."""
        predict = self._learner.predict
        return predict.method if isinstance(predict, OneMethod) else None

    def give_outputs_like(self, stored_names: Collection[str]) -> None:
        """From now on an estimator gives the outputs that stored runs have. Call it before `fingerprint`."""
        if isinstance(self._learner.predict, SeveralMethods):
            self._learner = self._learner._replace(predict=self._learner.predict.like_stored(stored_names))

    @functools.cached_property
    def fingerprint(self) -> Fingerprint:
        """The digest of the learner and of its parts, before any of its runs in this process changed it."""
        found = Digester().fingerprint(by_role(self._learner))
        return _BEFORE_ITS_RUNS.get(found.digest, found)

    def _remember_fingerprint(self) -> None:
        """Notes that runs, not the user, have changed the learner since `fingerprint` was taken."""
        if "fingerprint" in vars(self):
            _BEFORE_ITS_RUNS[Digester().fingerprint(by_role(self._learner)).digest] = self.fingerprint

    def files_read(self) -> Mapping[str, str]:
        return self._files.digests()

    def file_digests(self, paths: Collection[str]) -> Mapping[str, str]:
        return self._files.digests_now(paths)

    def samples_at(self, positions: Int[np.ndarray, " count"]) -> PyTree:
        return take(self.data, positions)

    def restore(self, arrays: Arrays) -> Result:
        return Result._make(unflattened(name, arrays) for name in Result._fields)

    def _outcomes(self, store: Store) -> Generator[Outcome, None, None]:
        """The missing runs, in the order in which they finish."""
        pending = dict.fromkeys((i, j) for i, j in store.missing().tolist())
        if not pending:
            return
        runs = _Runs(self._key_words, self._learner, self.data, store.design)
        try:
            some_samples = take(self.data, store.design.indices[0, 0])
            with contextlib.closing(workers.Workers(self._learner, some_samples, self._surroundings)) as pool:
                schedule = Schedule(pool, self._files, runs.at)
                try:
                    for outcome in schedule.outcomes(list(pending)):
                        del pending[outcome.run]
                        self.seconds_per_run = outcome.seconds / max(
                            1, min(schedule.runs_at_once, len(pending))
                        )
                        yield outcome
                finally:
                    if pool.has_changed_learner:
                        self._remember_fingerprint()
        except workers.WorkerError as error:
            raise RuntimeError(
                f"A worker died, or the learner could not be sent to it. {len(pending)} runs are "
                f"unfinished, from {self._name(store, next(iter(pending)))}. To train in this process, "
                f"use `with joblib.parallel_config(n_jobs=1):`. joblib says: {error}"
            ) from error

    def _name(self, store: Store, run: tuple[int, int]) -> str:
        number = run[0] * store.design.masks.shape[1] + run[1]
        return f"run {number} (supersample {run[0]}, mask {run[1]}, seed {seed_of(self._key_words, run)})"

    def _check(self, store: Store, outcome: Outcome, first: Outcome) -> None:
        """Raises a run's failure, and refuses outputs that cannot stand beside those of the first run."""
        if outcome.failure:
            kind = ValueError if outcome.failure.is_refusal else RuntimeError
            error = kind(
                f"The learner failed in {self._name(store, outcome.run)}. With `out`, finished runs are "
                f"kept.\n{outcome.failure.message}"
            )
            error.add_note(f"\nIn that run:\n{outcome.failure.traceback}")
            raise error
        found, expected = store.layout(outcome.arrays, 0), store.layout(first.arrays, 0)
        if found != expected:
            raise ValueError(
                f"Every run must give the same arrays, but {self._name(store, outcome.run)} gave {found} and "
                f"another {expected}. If they are class scores, give a column even to a class that a "
                "training half lacks. If they are embeddings whose width is learned, return them as "
                "{'embeddings': ...}, and they are padded with zeros."
            )

    def fill(self, store: Store) -> Generator[int, None, None]:
        first: Outcome | None = None
        waiting: list[Outcome] = []
        seconds = 0.0
        with contextlib.closing(self._outcomes(store)) as outcomes:
            try:
                for outcome in outcomes:
                    first = first or outcome
                    self._check(store, outcome, first)
                    if outcome is first:
                        check_room(store.design, outcome.arrays)
                    waiting.append(outcome)
                    seconds += outcome.seconds
                    if outcome is first or seconds >= _CHUNK_SECONDS or len(waiting) == self._chunk_size:
                        chunk, waiting, seconds = waiting, [], 0.0
                        _add(store, chunk)
                    yield 1
            finally:
                _add(store, waiting)
