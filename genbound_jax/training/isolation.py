"""Starting every run of a Python learner clean, in whichever process it is trained.

A model that lives in a global and is trained in place would have seen, in each run, the held-out samples that
earlier runs trained on. Its gap would be too small, and its bounds would mean nothing. So each run gets a
fresh copy of the learner, its own seeds, and the caller's settings. Workers import this module, so it does
not import JAX.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Float

from genbound_jax.training import generators, late_imports, library_settings, resources
from genbound_jax.training.agreement import array_distance, output_distance
from genbound_jax.training.copies import Copies
from genbound_jax.training.digests import Digester
from genbound_jax.training.divergence import weights_of
from genbound_jax.training.estimator_methods import OneMethod, SeveralMethods
from genbound_jax.training.estimators import EstimatorFit
from genbound_jax.training.file_watch import FileUse, FileWatch, Input, stamp_of
from genbound_jax.training.generators import RandomSource
from genbound_jax.training.library_settings import LibrarySettings
from genbound_jax.training.python_run import Learner, PythonRun, Refusal, Trained, seed_of
from genbound_jax.training.resources import Usage

if TYPE_CHECKING:
    from genbound_jax.runs.record import Fingerprint
    from genbound_jax.storage.files import Arrays

# Globals and generators belong to the whole process, so the runs in its threads take turns.
ONE_RUN_AT_A_TIME = threading.RLock()
# What the runs share is looked at again once they have trained for this many times as long as a look takes.
_TRAINING_PER_LOOK = 20


class Failure(NamedTuple):
    """An exception as text, since not every one can leave a worker."""

    message: str
    traceback: str
    is_refusal: bool


class Outcome(NamedTuple):
    """A run's arrays, or else its failure.

    Attributes:
        usage: what its process needed, if it was trained alone.
        taints_worker: whether a worker has imported a module of the user's, which it would keep.
    """

    run: tuple[int, int]
    seconds: float
    arrays: Arrays
    files: FileUse
    failure: Failure | None = None
    usage: Usage | None = None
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


def contents_of(learner: Learner) -> Digester:
    """A digester that knows what a learner holds in this process."""
    digester = Digester(in_this_process=True)
    digester(by_role(learner))
    return digester


def own_generators(contents: Digester, known: Sequence[RandomSource] = ()) -> list[RandomSource]:
    """The generator objects that a learner reads, but for the global and the `known` ones."""
    left_out = set(map(id, (*generators.global_generators(), *known)))
    return [each for each in contents.generators if id(each) not in left_out]


@contextlib.contextmanager
def _environment_restored() -> Iterator[None]:
    variables, folder = dict(os.environ), os.getcwd()
    try:
        yield
    finally:
        os.chdir(folder)
        for name in os.environ.keys() - variables.keys():
            del os.environ[name]
        os.environ.update(variables.items() - os.environ.items())


class _Result(NamedTuple):
    """A run's arrays, and a copy of its weights."""

    arrays: Arrays
    weights: list[Float[np.ndarray, "..."]]

    @classmethod
    def of(cls, trained: Trained) -> _Result:
        return cls(trained.arrays, [np.array(each) for each in weights_of(trained.state)])

    def agrees_with(self, other: _Result) -> bool:
        same_weights = not any(map(array_distance, self.weights, other.weights))
        return same_weights and not output_distance(self.arrays, other.arrays)


class Isolation:
    """Trains the runs of one learner in one process.

    Args:
        own: the generators that the learner reads, in the order in which they get their seeds.

    Attributes:
        has_changed_learner: whether runs have harmlessly changed something that could not be copied.
    """

    def __init__(self, learner: Learner, own: Sequence[RandomSource], settings: LibrarySettings) -> None:
        self._learner, self._own, self._settings = learner, list(own), settings
        self._copies: Copies | None = None
        self._paths: list[str] = []
        self._sources: dict[str, Input] = {}
        self._imported: list[str] = []
        self._uncopied_before: Fingerprint | None = None
        self._seconds_until_look = 0.0
        self.has_changed_learner = False

    def close(self) -> None:
        """Forgets the user's modules that only the runs imported, so that an edit reaches the next sweep."""
        late_imports.forget(self._imported)

    def _prepare(self) -> Copies:
        contents, self._imported = late_imports.import_ahead(lambda: contents_of(self._learner))
        self._own += own_generators(contents, self._own)
        self._paths = contents.paths
        self._sources = {path: Input(path, stamp_of(path)) for path in late_imports.sources(contents)}
        # A list to which the learner only appends is how it reports to its caller.
        return Copies(self._learner, [*generators.global_generators(), *self._own, *contents.logs()])

    def _train_once(self, copies: Copies, run: PythonRun) -> Trained:
        with (
            late_imports.forgotten_afterwards(),
            _environment_restored(),
            library_settings.applied(self._settings),
            copies.fresh() as learner,
        ):
            generators.seed_all(self._own, run.entropy())
            return run.train(learner)

    def _train(self, copies: Copies, run: PythonRun) -> Trained:
        """A library that the run itself imports was neither seeded nor set up, so that run is done again."""
        libraries = library_settings.imported()
        try:
            trained = self._train_once(copies, run)
        except Exception:
            if library_settings.imported() == libraries:
                raise
        else:
            if not (library_settings.imported() - libraries) & {"torch", *self._settings}:
                return trained
        return self._train_once(copies, run)

    def _look(self, copies: Copies) -> Fingerprint:
        """The fingerprint of what the runs share."""
        return Digester(in_this_process=True).fingerprint(copies.uncopied)

    def _check_repeats(self, copies: Copies, run: PythonRun, first: _Result, after: Fingerprint) -> None:
        """Trains on the held-out samples, and refuses the learner if that changes the run's result."""
        self._train(copies, run.opposite())
        later = self._look(copies)
        keeps_changing = later.digest != after.digest
        if not keeps_changing and not copies.has_hidden_state:
            return
        if not _Result.of(self._train(copies, run)).agrees_with(first):
            changed = later.changes_from(after) if keeps_changing else "an iterator or an open file"
            raise Refusal(
                f"Training changes {changed}, which outlives the run, and the same run then gave another "
                "result. It is not copied for each run, because it is too large or cannot be pickled. So "
                "each run would inherit from those before it, which trained on its held-out samples. Build "
                "or load it inside `fit`, and take all randomness from the seed that `fit` is given."
            )

    def _watched(self, copies: Copies, run: PythonRun) -> Arrays:
        """Trains a run, and sees to it that what is not copied carries nothing to the next."""
        if not copies.uncopied or self.has_changed_learner:
            return self._train(copies, run).arrays

        before = self._uncopied_before = self._uncopied_before or self._look(copies)
        start = time.perf_counter()
        trained = self._train(copies, run)
        end = time.perf_counter()
        self._seconds_until_look -= end - start
        if self._seconds_until_look > 0:
            return trained.arrays

        after = self._uncopied_before = self._look(copies)
        self._seconds_until_look = _TRAINING_PER_LOOK * (time.perf_counter() - end)
        has_changed = any(after.parts.get(name) != digest for name, digest in before.parts.items())
        if has_changed or copies.has_hidden_state:
            self._check_repeats(copies, run, _Result.of(trained), after)
            self.has_changed_learner = True
        return trained.arrays

    def outcome(self, run: PythonRun, *, is_probe: bool) -> Outcome:
        """Trains a run. A failure is returned, so that the runs sent along with this one are kept.

        Args:
            is_probe: whether to find out all that it uses, which takes a little longer.
        """
        with ONE_RUN_AT_A_TIME, generators.restored(self._own):
            files = FileUse({}, frozenset())
            try:
                copies = self._copies = self._copies or self._prepare()
                watch = FileWatch(seed_of(run.key_words, run.run), self._paths, scans=is_probe)
                start = time.perf_counter()
                try:
                    with watch:
                        arrays = self._watched(copies, run)
                finally:
                    files = watch.use()
            except Exception as error:
                is_refusal = isinstance(error, Refusal)
                message = str(error) if is_refusal else f"{type(error).__name__}: {error}"
                return Outcome(run.run, 0.0, {}, files, Failure(message, traceback.format_exc(), is_refusal))
        seconds = time.perf_counter() - start
        files.inputs.update(self._sources)
        return Outcome(run.run, seconds, arrays, files, usage=resources.usage() if is_probe else None)
