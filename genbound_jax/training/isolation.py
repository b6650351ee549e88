"""Starting every run of a Python learner clean, and refusing one that carries state from run to run.

A model that lives in a global and is trained in place has seen, in each run, the held-out samples that
earlier runs trained on. Its gap is then too small, and its bounds mean nothing. Workers import this module,
so it does not import JAX.
"""

from __future__ import annotations

import functools
import sys
import time
import traceback
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Float

from genbound_jax.training import generators, library_settings, own_code
from genbound_jax.training.agreement import array_distance, output_distance
from genbound_jax.training.digests import Digester
from genbound_jax.training.estimator_methods import OneMethod, SeveralMethods
from genbound_jax.training.estimators import EstimatorFit
from genbound_jax.training.generators import RandomSource
from genbound_jax.training.library_settings import LibrarySettings
from genbound_jax.training.python_run import Learner, PythonRun, Refusal, Trained
from genbound_jax.training.python_state import weights_of

if TYPE_CHECKING:
    from genbound_jax.storage.files import Arrays
    from genbound_jax.storage.fingerprint import Fingerprint


class Failure(NamedTuple):
    """An exception as text, since not every one can leave a worker."""

    message: str
    traceback: str
    is_refusal: bool


class Outcome(NamedTuple):
    """A run's arrays, or else its failure.

    Attributes:
        taints_worker: whether a worker has imported a module of the user's, which it would keep.
    """

    run: tuple[int, int]
    seconds: float
    arrays: Arrays
    failure: Failure | None = None
    taints_worker: bool = False


def by_role(learner: Learner) -> dict[str, object]:
    """What a learner consists of, under the names that the user knows, and with no class of ours."""
    roles: dict[str, object] = {"predict": learner.predict}
    if isinstance(learner.predict, OneMethod | SeveralMethods):
        roles["predict"] = learner.predict.named
    if isinstance(learner.init, EstimatorFit):
        roles["estimator"] = learner.init.estimator
    elif learner.train_epoch is None:
        roles["fit"] = learner.init
    else:
        roles |= {"init": learner.init, "train_epoch": learner.train_epoch}
    return roles | {"summarize": learner.summarize, "held_out": learner.held_out}


class Snapshot(NamedTuple):
    """A learner as this process has it now: its digest, and the digester that knows what it holds."""

    fingerprint: Fingerprint
    digester: Digester

    @classmethod
    def of(cls, learner: Learner) -> Snapshot:
        digester = Digester(in_this_process=True)
        return cls(digester.fingerprint(by_role(learner)), digester)

    def own_generators(self, known: Sequence[RandomSource] = ()) -> list[RandomSource]:
        """The generator objects that the learner reads, but for the global and the `known` ones."""
        left_out = set(map(id, (*generators.global_generators(), *known)))
        return [each for each in self.digester.generators if id(each) not in left_out]


class _Trial(NamedTuple):
    """A run's arrays, a copy of its weights, and the learner afterwards."""

    arrays: Arrays
    weights: list[Float[np.ndarray, "..."]]
    snapshot: Snapshot

    def agrees_with(self, other: _Trial) -> bool:
        same_weights = not any(map(array_distance, self.weights, other.weights))
        return same_weights and not output_distance(self.arrays, other.arrays)


def imported_modules_of_the_user() -> bool:
    """Whether this process holds a module of the user's, other than its main script."""
    return _any_is_users(len(sys.modules))


@functools.lru_cache(1)
def _any_is_users(module_count: int) -> bool:
    """The answer stands for as long as the number of modules does."""
    return any(own_code.is_users(name) for name in list(sys.modules) if not name.startswith("__"))


class Isolation:
    """Trains the runs of one sweep in one process. It watches the first for changes to the learner.

    Attributes:
        changes_itself: whether a run changed the learner harmlessly, as by filling a cache.
    """

    def __init__(self, settings: LibrarySettings) -> None:
        self._settings = settings
        self._is_cleared = False
        # Generators that came into being during a run, such as one in a module that `fit` imports.
        self._late_generators: list[RandomSource] = []
        self.changes_itself = False

    def _train(self, run: PythonRun, learner: Learner, own: Sequence[RandomSource]) -> Trained:
        with library_settings.applied(self._settings):
            generators.seed_all([*own, *self._late_generators], run.entropy())
            return run.train(learner)

    def _trial(self, run: PythonRun, learner: Learner, own: Sequence[RandomSource]) -> _Trial:
        arrays, state = self._train(run, learner, own)
        return _Trial(arrays, [np.array(each) for each in weights_of(state)], Snapshot.of(learner))

    def _first_trial(self, run: PythonRun, learner: Learner, own: Sequence[RandomSource]) -> _Trial:
        """What a run itself imports or creates was neither seeded nor set up, so that run is done again."""
        libraries = library_settings.imported()
        try:
            trial = self._trial(run, learner, own)
        except Exception:
            if library_settings.imported() == libraries:
                raise
            trial = None
        self._late_generators = (trial.snapshot if trial else Snapshot.of(learner)).own_generators(own)
        new_libraries = (library_settings.imported() - libraries) & {"torch", *self._settings}
        if trial is None or new_libraries or self._late_generators:
            return self._trial(run, learner, own)
        return trial

    def _watched(self, run: PythonRun, learner: Learner, own: Sequence[RandomSource]) -> Arrays:
        """Trains a run. If that changes the learner, trains on the other half, and then the run again."""
        before = Snapshot.of(learner).fingerprint
        first = self._first_trial(run, learner, own)
        after = first.snapshot.fingerprint
        if after.digest == before.digest:
            return first.arrays

        other_half = self._trial(run.opposite(), learner, own)
        keeps_changing = other_half.snapshot.fingerprint.digest != after.digest
        if keeps_changing and not self._trial(run, learner, own).agrees_with(first):
            changed = after.changes_from(other_half.snapshot.fingerprint)
            raise Refusal(
                f"Training changes {changed}, which outlives the run, and the same run then gave another "
                "result. So each run would inherit from those before it, which trained on its held-out "
                "samples. Build the model inside `fit`, or train a `copy.deepcopy` of it, and take all "
                "randomness from the seed that `fit` is given."
            )
        self.changes_itself = True
        return first.arrays

    def outcome(self, run: PythonRun, learner: Learner, own: Sequence[RandomSource]) -> Outcome:
        """Trains a run. A failure is returned, so that the runs sent along with this one are kept."""
        start = time.perf_counter()
        try:
            arrays = (
                self._train(run, learner, own).arrays
                if self._is_cleared
                else self._watched(run, learner, own)
            )
        except Exception as error:
            is_refusal = isinstance(error, Refusal)
            message = str(error) if is_refusal else f"{type(error).__name__}: {error}"
            return Outcome(run.run, 0.0, {}, Failure(message, traceback.format_exc(), is_refusal))
        self._is_cleared = True
        return Outcome(run.run, time.perf_counter() - start, arrays)
