"""Filling a store with the runs of a Python learner, through joblib. Only this process writes."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Collection, Generator, Mapping, Sequence

import numpy as np
from jaxtyping import Int, PyTree

from genbound_jax.design import Design, Key, RunSamples, key_words
from genbound_jax.reading.parts import take, take_columns
from genbound_jax.runs.record import Fingerprint
from genbound_jax.storage.files import Arrays
from genbound_jax.storage.store import RunPlace, Store, check_room
from genbound_jax.training import workers
from genbound_jax.training.digests import Digester
from genbound_jax.training.estimator_methods import OneMethod, SeveralMethods
from genbound_jax.training.estimators import EstimatorFit
from genbound_jax.training.file_ledger import FileLedger
from genbound_jax.training.isolation import Isolation, Outcome, by_role, contents_of
from genbound_jax.training.python_run import Learner, PythonRun, unflattened
from genbound_jax.training.schedule import Schedule
from genbound_jax.training.trainer import Result, Trainer

# Finished runs are written together once they have taken this long, so a kill loses no more of them.
# The first is written at once, so that its outputs can be checked.
_CHUNK_SECONDS = 0.5
# Runs can change what is not copied for them, such as a logger. By its digest then, the learner as it was.
_BEFORE_ITS_RUNS: dict[str, Fingerprint] = {}


def _add(store: Store, outcomes: Sequence[Outcome]) -> None:
    if outcomes:
        runs = store.equally_wide([outcome.arrays for outcome in outcomes])
        arrays = {name: np.stack([run[name] for run in runs]) for name in runs[0]}
        store.add(np.array([outcome.place for outcome in outcomes]), arrays)


class Looped(Trainer):
    """The `Trainer` of a learner that JAX cannot trace. `chunk_size` is the most runs in one file."""

    def __init__(self, key: Key, learner: Learner, data: PyTree, *, chunk_size: int | None = None) -> None:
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

    def files_read(self) -> Mapping[str, str]:
        return self._files.digests()

    def file_digests(self, paths: Collection[str]) -> Mapping[str, str]:
        return self._files.digests_now(paths)

    def samples_at(self, positions: Int[np.ndarray, " count"]) -> PyTree:
        return take(self.data, positions)

    def restore(self, arrays: Arrays) -> Result:
        return Result._make(unflattened(name, arrays) for name in Result._fields)

    def _runs_of(self, design: Design) -> Callable[[RunPlace], PythonRun]:
        """A function that gives the run at a place of the design its samples."""
        fit, used_samples = self._learner.init, design.used_samples
        is_pairwise = isinstance(fit, EstimatorFit) and fit.pairwise
        gives_groups = isinstance(fit, EstimatorFit) and design.per_group and fit.takes_groups

        @functools.lru_cache(1)
        def supersample(number: int) -> tuple[Int[np.ndarray, " used"], PyTree]:
            used = np.unique(used_samples[number])
            return used, take(self.data, used)

        def run_at(place: RunPlace) -> PythonRun:
            used, samples = supersample(place[0])
            in_the_data = design.samples_of(*place)
            if is_pairwise:
                samples = take_columns(samples, np.asarray(in_the_data.train))
            positions = RunSamples._make(np.searchsorted(used, each) for each in in_the_data)
            groups = np.arange(len(positions.train)) // (design.per_group or 1) if gives_groups else None
            number = place[0] * design.masks.shape[1] + place[1]
            return PythonRun(self._key_words, place, number, samples, positions, groups)

        return run_at

    def _outcomes(self, design: Design, pending: dict[RunPlace, None]) -> Generator[Outcome, None, None]:
        """The pending runs, in the order in which they finish."""
        run_at, contents = self._runs_of(design), contents_of(self._learner)
        here = Isolation(self._learner, contents)
        some_samples = take(self.data, design.indices[0, 0])
        try:
            pool = workers.Workers(here, contents, some_samples, self._surroundings)
            del contents  # It holds a copy of each tensor that lies on a GPU.
            schedule = Schedule(here, pool, self._files, run_at, pending)
            for outcome in schedule.outcomes():
                self.seconds_per_run = outcome.seconds / max(1, min(schedule.runs_at_once, len(pending)))
                yield outcome
        except workers.WorkerError as error:
            raise RuntimeError(
                f"A worker died, or the learner could not be sent to it. {len(pending)} runs are "
                f"unfinished, from {run_at(next(iter(pending)))}. To train in this process, "
                f"use `with joblib.parallel_config(n_jobs=1):`. joblib says: {error}"
            ) from error
        finally:
            here.close()
            if here.has_changed_learner and "fingerprint" in vars(self):  # The runs did that, not the user.
                _BEFORE_ITS_RUNS[Digester().fingerprint(by_role(self._learner)).digest] = self.fingerprint

    def fill(self, store: Store) -> Generator[int, None, None]:
        pending = collections.OrderedDict.fromkeys((i, j) for i, j in store.missing().tolist())
        if not pending:
            return
        waiting: list[Outcome] = []
        expected, seconds = None, 0.0
        outcomes = self._outcomes(store.design, pending)
        try:
            for outcome in outcomes:
                found = store.layout(outcome.arrays, 0)
                if is_first := expected is None:
                    check_room(store.design, outcome.arrays)
                    expected = found
                if found != expected:
                    run = self._runs_of(store.design)(outcome.place)
                    raise ValueError(
                        f"Every run must give the same arrays, but {run} gave {found} and another "
                        f"{expected}. If they are class scores, give a column even to a class that a "
                        "training half lacks. If they are embeddings whose width is learned, return them as "
                        "{'embeddings': ...}, and they are padded with zeros."
                    )
                waiting.append(outcome)
                seconds += outcome.seconds
                if is_first or seconds >= _CHUNK_SECONDS or len(waiting) == self._chunk_size:
                    chunk, waiting, seconds = waiting, [], 0.0
                    _add(store, chunk)
                yield 1
        finally:
            with contextlib.closing(outcomes):
                _add(store, waiting)
