"""Starting every run of a Python learner clean, in whichever process it is trained.

A model that lives in a global and is trained in place would have seen, in each run, the held-out samples that
earlier runs trained on. Its gap would be too small, and its bounds would mean nothing. So each run gets a
fresh copy of the learner, its own seeds, and the caller's settings. Workers import this module, so it does
not import JAX.
"""

from __future__ import annotations

import contextlib
import importlib
import sys
import threading
import time
import traceback
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from genbound_jax.training import global_state, own_code, resources
from genbound_jax.training.agreement import output_distance
from genbound_jax.training.copies import Copies
from genbound_jax.training.digests import Digester
from genbound_jax.training.divergence import weights_of
from genbound_jax.training.estimator_methods import OneMethod, SeveralMethods
from genbound_jax.training.estimators import EstimatorFit
from genbound_jax.training.file_watch import FileUse, FileWatch, Input, like_paths, stamp_of
from genbound_jax.training.python_run import Learner, PythonRun, Refusal

if TYPE_CHECKING:
    from jaxtyping import PyTree

    from genbound_jax.runs.record import Fingerprint
    from genbound_jax.storage.files import Arrays
    from genbound_jax.storage.store import RunPlace

# Globals and generators belong to the whole process, so the runs in its threads take turns.
ONE_RUN_AT_A_TIME = threading.RLock()
# What the runs share is looked at again once they have trained for this many times as long as a look takes.
_TRAINING_PER_LOOK = 20


class Outcome(NamedTuple):
    """A run's arrays, or else its failure.

    Attributes:
        usage: what its process needed, if it was trained alone.
        taints_worker: whether a worker has imported a module of the user's, which it would keep.
    """

    place: RunPlace
    seconds: float
    arrays: Arrays
    files: FileUse
    failure: Exception | None = None
    usage: resources.Usage | None = None
    taints_worker: bool = False


def _failure(run: PythonRun, error: Exception) -> Exception:
    """An error that names the run. It holds the original as text, since not every one can leave a worker."""
    start = f"The learner failed in {run}. With `out`, finished runs are kept.\n"
    if isinstance(error, Refusal):
        failure: Exception = ValueError(f"{start}{error}")
    else:
        failure = RuntimeError(f"{start}{type(error).__name__}: {error}")
    failure.add_note(f"\nIn that run:\n{traceback.format_exc()}")
    return failure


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


def _import_ahead(learner: Learner) -> tuple[Digester, list[str]]:
    """Imports the user's modules, and the libraries with settings, that a learner's functions import.

    What a run imported itself could not be seeded, set up or copied before it starts.

    Returns:
        What the learner then holds, and the files of those modules of the user's, which its digest omits.
    """
    imports: set[str] = set()
    while True:
        contents, count = contents_of(learner), len(sys.modules)
        found = {name for function in contents.functions for name in own_code.imports_in(function)}
        for name in sorted(found - imports - sys.modules.keys()):
            with contextlib.suppress(Exception):  # The run will show the error, if it gets that far.
                package = own_code.package_of(name)
                if package in global_state.LIBRARIES:
                    importlib.import_module(package)
                elif own_code.would_be_users(package):
                    importlib.import_module(name)
        imports |= found
        if len(sys.modules) == count:  # A module that was imported may show further imports.
            own = filter(own_code.is_users, imports - {"__main__"})
            return contents, list(filter(None, map(own_code.file_of, own)))


def _forget(module_names: list[str]) -> None:
    """The next import of these modules loads them anew."""
    for name in module_names:
        sys.modules.pop(name, None)


def _with_weights(arrays: Arrays, state: PyTree) -> Arrays:
    """A run's arrays and a copy of its weights, under names that `output_distance` takes for outputs."""
    weights = enumerate(weights_of(state))
    return arrays | {f"outputs and weights {number}": np.array(array) for number, array in weights}


class Isolation:
    """Trains the runs of one learner in one process. Until the first run, it can be sent to another.

    Attributes:
        has_changed_learner: whether runs have harmlessly changed something that could not be copied.
    """

    def __init__(self, learner: Learner, contents: Digester) -> None:
        self.learner, self._settings = learner, global_state.current_settings()
        # The generators that the learner reads, in the order in which they get their seeds.
        self._generators: list[global_state.RandomSource] = []
        self._add_generators(contents)
        self._copies: Copies | None = None
        self._imported: list[str] = []
        self._uncopied_before: Fingerprint | None = None
        self._seconds_until_look = 0.0
        self.has_changed_learner = False

    def _add_generators(self, contents: Digester) -> None:
        known = set(map(id, (*global_state.global_generators(), *self._generators)))
        met = filter(global_state.is_generator, contents.objects())
        self._generators += [each for each in met if id(each) not in known]

    def close(self) -> None:
        """Forgets the user's modules that only the runs imported, so that an edit reaches the next sweep."""
        _forget(self._imported)

    def _prepare(self) -> Copies:
        before = set(sys.modules)
        contents, sources = _import_ahead(self.learner)
        self._imported = own_code.new_modules(before)
        self._add_generators(contents)
        self._paths = like_paths(contents.texts)
        self._sources = {path: Input(path, stamp_of(path)) for path in sources}
        # A list to which the learner only appends is how it reports to its caller.
        return Copies(self.learner, [*global_state.global_generators(), *self._generators, *contents.logs()])

    def _train_once(self, copies: Copies, run: PythonRun) -> tuple[Arrays, PyTree]:
        """A module of the user's that the run imports is forgotten afterwards, with all that it holds."""
        modules = sys.modules.copy()
        try:
            with global_state.settings_applied(self._settings), copies.fresh() as learner:
                global_state.seed_all(self._generators, run.entropy())
                return run.train(learner)
        finally:
            if len(sys.modules) != len(modules):
                _forget(own_code.new_modules(modules))

    def _train(self, copies: Copies, run: PythonRun) -> tuple[Arrays, PyTree]:
        """A library that the run itself imports was neither seeded nor set up, so that run is done again."""
        libraries = global_state.imported_libraries()
        try:
            trained = self._train_once(copies, run)
        except Exception:
            if global_state.imported_libraries() == libraries:
                raise
        else:
            if not (global_state.imported_libraries() - libraries) & {"torch", *self._settings}:
                return trained
        return self._train_once(copies, run)

    def _look(self, copies: Copies) -> Fingerprint:
        """The fingerprint of what the runs share."""
        return Digester(in_this_process=True).fingerprint(copies.uncopied)

    def _check_repeats(self, copies: Copies, run: PythonRun, first: Arrays, after: Fingerprint) -> None:
        """Trains on the held-out samples, and refuses the learner if that changes the run's result."""
        self._train(copies, run.opposite())
        later = self._look(copies)
        keeps_changing = later.digest != after.digest
        if not keeps_changing and not copies.has_hidden_state:
            return
        if output_distance(_with_weights(*self._train(copies, run)), first):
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
            return self._train(copies, run)[0]

        before = self._uncopied_before = self._uncopied_before or self._look(copies)
        start = time.perf_counter()
        arrays, state = self._train(copies, run)
        end = time.perf_counter()
        self._seconds_until_look -= end - start
        if self._seconds_until_look > 0:
            return arrays

        after = self._uncopied_before = self._look(copies)
        self._seconds_until_look = _TRAINING_PER_LOOK * (time.perf_counter() - end)
        has_changed = any(after.parts.get(name) != digest for name, digest in before.parts.items())
        if has_changed or copies.has_hidden_state:
            self._check_repeats(copies, run, _with_weights(arrays, state), after)
            self.has_changed_learner = True
        return arrays

    def outcome(self, run: PythonRun, *, is_probe: bool) -> Outcome:
        """Trains a run. A failure is returned, so that the runs sent along with this one are kept.

        Args:
            is_probe: whether to find out all that it uses, which takes a little longer.
        """
        with ONE_RUN_AT_A_TIME, global_state.generators_restored(self._generators):
            watch = None
            try:
                copies = self._copies = self._copies or self._prepare()
                watch = FileWatch(run.seed(), self._paths, scans=is_probe)
                start = time.perf_counter()
                with watch:
                    arrays = self._watched(copies, run)
            except Exception as error:
                files = watch.use() if watch else FileUse({}, frozenset())
                return Outcome(run.place, 0.0, {}, files, _failure(run, error))
            files = watch.use()
        seconds = time.perf_counter() - start
        files.inputs.update(self._sources)
        return Outcome(run.place, seconds, arrays, files, usage=resources.usage() if is_probe else None)
