"""Filling a store with the runs of a Python learner, through joblib. Only this process writes."""

from __future__ import annotations

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import TYPE_CHECKING

import cloudpickle
import joblib
import numpy as np

from genbound_jax.design import Key, key_words
from genbound_jax.storage.files import Arrays
from genbound_jax.storage.store import Store, layout
from genbound_jax.support.arrays import check_count
from genbound_jax.training.digests import digest, users_modules
from genbound_jax.training.python_data import take
from genbound_jax.training.python_run import Learner, Outcome, PythonRun, seed_of, unflattened
from genbound_jax.training.trainer import Result

if TYPE_CHECKING:
    from jaxtyping import PyTree

# Finished runs are written together once they have taken this long, so a kill loses no more of them.
_CHUNK_SECONDS = 0.5


class _Parcel:
    """A learner on its way to workers, with the code and globals of the user's modules as they are now.

    Sent by name, a module would be imported once by each worker, which would miss any later change to it.
    """

    def __init__(self, learner: Learner, samples: PyTree) -> None:
        self._learner, self._samples = learner, samples

    def __call__(self, run: PythonRun) -> Outcome:
        return run.outcome(self._learner)

    @functools.cached_property
    def _packed(self) -> bytes:
        function = functools.partial(PythonRun.outcome, learner=self._learner)
        # The classes in the data travel by name, and must stay the ones that the learner knows.
        names = users_modules(self._learner) - users_modules(self._samples)
        names -= cloudpickle.list_registry_pickle_by_value()
        with contextlib.suppress(Exception), contextlib.ExitStack() as registered:
            for name in names & sys.modules.keys():
                cloudpickle.register_pickle_by_value(sys.modules[name])
                registered.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
            return cloudpickle.dumps(function)
        return cloudpickle.dumps(function)  # A module holds something that only importing it can make.

    def __reduce__(self) -> tuple[Callable[[bytes], object], tuple[bytes]]:
        return cloudpickle.loads, (self._packed,)


def _add(store: Store, outcomes: Sequence[Outcome]) -> None:
    if outcomes:
        names = outcomes[0].arrays
        arrays = {name: np.stack([outcome.arrays[name] for outcome in outcomes]) for name in names}
        store.add(np.array([outcome.run for outcome in outcomes]), arrays)


class Looped:
    """The `Trainer` of a learner that JAX cannot trace. `chunk_size` is the most runs in one file."""

    def __init__(self, key: Key, learner: Learner, data: PyTree, *, chunk_size: int | None = None) -> None:
        if chunk_size is not None:
            check_count("chunk_size", chunk_size, 1)
        self.data = data
        self._key_words, self._learner, self._chunk_size = key_words(key), learner, chunk_size

    def digest(self) -> str:
        return digest(tuple(self._learner))

    def restore(self, arrays: Arrays) -> Result:
        return Result._make(unflattened(name, arrays) for name in Result._fields)

    def _runs(self, store: Store, pending: Sequence[tuple[int, int]]) -> Iterator[PythonRun]:
        indices, masks = store.design
        supersample = functools.lru_cache(1)(lambda number: take(self.data, indices[number].ravel()))
        for run in pending:
            yield PythonRun(self._key_words, run, masks[run], supersample(run[0]))

    def _outcomes(self, store: Store) -> Generator[Outcome, None, None]:
        """The missing runs, in the order in which they finish."""
        pending = dict.fromkeys((i, j) for i, j in store.missing().tolist())
        if not pending:
            return
        _, workers = joblib.parallel.get_active_backend()
        parallel = joblib.Parallel(workers or -1, return_as="generator_unordered", max_nbytes=None)
        parcel = _Parcel(self._learner, take(self.data, store.design.indices[0, 0]))
        outcomes = parallel(joblib.delayed(parcel)(run) for run in self._runs(store, list(pending)))
        try:
            for outcome in outcomes:
                del pending[outcome.run]
                yield outcome
        except Exception as error:
            raise RuntimeError(
                f"A worker died, or the learner could not be sent to it. {len(pending)} runs are unfinished, "
                f"from {self._name(store, next(iter(pending)))}. To train in this process, use "
                f"`with joblib.parallel_config(n_jobs=1):`. joblib says: {error}"
            ) from error
        finally:
            with warnings.catch_warnings(action="ignore"):  # joblib warns that it cancels the others.
                outcomes.close()

    def _name(self, store: Store, run: tuple[int, int]) -> str:
        number = run[0] * store.design.masks.shape[1] + run[1]
        return f"run {number} (supersample {run[0]}, mask {run[1]}, seed {seed_of(self._key_words, run)})"

    def _check(self, store: Store, outcome: Outcome, first: Outcome) -> None:
        if outcome.failure:
            kind = ValueError if outcome.failure.is_refusal else RuntimeError
            error = kind(
                f"The learner failed in {self._name(store, outcome.run)}. With `out`, finished runs are "
                f"kept.\n{outcome.failure.message}"
            )
            error.add_note(f"\nIn that run:\n{outcome.failure.traceback}")
            raise error
        if layout(outcome.arrays, 0) != layout(first.arrays, 0):
            raise ValueError(
                f"Every run must give the same arrays, but {self._name(store, outcome.run)} gave "
                f"{layout(outcome.arrays, 0)} and another {layout(first.arrays, 0)}. If a class was missing "
                "from a training half, give it a column all the same."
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
                    waiting.append(outcome)
                    seconds += outcome.seconds
                    if seconds >= _CHUNK_SECONDS or len(waiting) == self._chunk_size:
                        chunk, waiting, seconds = waiting, [], 0.0
                        _add(store, chunk)
                    yield 1
            finally:
                _add(store, waiting)
