"""Sending a learner to joblib's workers as it is now, and keeping those workers from going stale.

Workers import this module, so it does not import JAX.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import io
import os
import sys
import threading
import time
import types
import uuid
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import cloudpickle
import joblib
from joblib.externals import loky
from joblib.parallel import BACKENDS

from genbound_jax.training import generators, late_imports, library_settings, own_code, resources
from genbound_jax.training.digests import Digester, digest
from genbound_jax.training.generators import RandomSource
from genbound_jax.training.isolation import ONE_RUN_AT_A_TIME, Isolation, Outcome, contents_of, own_generators
from genbound_jax.training.library_settings import LibrarySettings
from genbound_jax.training.python_run import Learner, PythonRun
from genbound_jax.training.quick_fits import QuickFits

if TYPE_CHECKING:
    from jaxtyping import PyTree

_PARENT_POLL_SECONDS = 0.5
# Sending a learner takes its size this many times: as a pickle here, in the pipe and there, and unpacked.
_COPIES_IN_TRANSIT = 4
_PLAIN_VALUES = (type(None), bool, int, float, str, list, dict, set)
# It grows whenever the present workers must serve no further sweep or study.
_generation = 0


def _retire_workers() -> None:
    """The next sweep or study gets new workers."""
    global _generation
    _generation += 1


def surroundings() -> str:
    """A digest of all that a worker takes from this process when it starts. Equal ones can share workers."""
    return digest([_generation, os.getcwd(), dict(os.environ), sys.path, sys.argv])


def _start_worker(parent: int, surroundings: str, users_start: Callable[[], object] | None) -> None:
    """joblib starts new workers whenever these arguments change, which is all that `surroundings` is for."""

    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(_PARENT_POLL_SECONDS)
        os._exit(1)

    if os.getppid() == parent:  # A launcher may stand between the two, as on Windows.
        threading.Thread(target=end_with_parent, daemon=True).start()
    elif os.name == "posix":
        os._exit(1)
    if users_start:
        users_start()


def _parallel(surroundings: str, count: int) -> joblib.Parallel:
    """joblib as the caller has configured it. It gives results as they finish."""
    backend, _ = joblib.parallel.get_active_backend()
    options: dict[str, Any] = {}
    if isinstance(backend, BACKENDS["loky"]):
        given = backend.backend_kwargs
        users_start = given.get("initializer")
        users_start = users_start and functools.partial(users_start, *given.get("initargs", ()))
        options = {"initializer": _start_worker, "initargs": (os.getpid(), surroundings, users_start)}
    return joblib.Parallel(count, return_as="generator_unordered", max_nbytes=None, **options)


def _global_generator(library: str, place: int) -> RandomSource:
    importlib.import_module(library)
    return generators.global_generators()[place]


class _Pickler(cloudpickle.Pickler):
    """Where the learner holds a global generator, as SciPy's distributions do, it gets the worker's own.

    It also takes two things that cloudpickle does not: a cached function of the user's, and a module of a
    class of its own, such as `torch.backends.cudnn`.
    """

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._places = {id(each): place for place, each in enumerate(generators.global_generators())}

    def reducer_override(self, value: object) -> object:
        if id(value) in self._places:
            return _global_generator, (type(value).__module__.partition(".")[0], self._places[id(value)])
        if own_code.is_users_cache(value):
            return own_code.empty_cache_of(value)
        if issubclass(type(value), types.ModuleType) and type(value) is not types.ModuleType:
            for name, module in list(sys.modules.items()):
                if module is value:
                    return importlib.import_module, (name,)
        return super().reducer_override(value)


def _pickled(value: object) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()


def _can_be_pickled(value: object) -> bool:
    with contextlib.suppress(Exception):
        return bool(_pickled(value))
    return False


@contextlib.contextmanager
def _by_value(module_names: set[str]) -> Iterator[None]:
    """Within it, these modules' functions and classes are pickled with their code and their globals."""
    names = (module_names & sys.modules.keys()) - cloudpickle.list_registry_pickle_by_value()
    with contextlib.ExitStack() as registered:
        for name in names:
            cloudpickle.register_pickle_by_value(sys.modules[name])
            registered.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        yield


class _Assignment(NamedTuple):
    """A value that a module, class or function of the user's has in the calling process."""

    owner: object
    name: str
    value: object


def _assignments(digester: Digester) -> list[_Assignment]:
    """The globals that a learner reads, and its code's attributes, which may have been set since import."""
    found = []
    for module_name, name in sorted(digester.members):
        members = vars(sys.modules[module_name]) if module_name in sys.modules else {}
        if module_name != "__main__" and name in members and _can_be_pickled(members[name]):
            found.append(_Assignment(sys.modules[module_name], name, members[name]))
    for owner in (*digester.classes, *digester.functions):
        for name, value in vars(owner).items():
            if not name.startswith("_") and type(value) in _PLAIN_VALUES and _can_be_pickled(value):
                found.append(_Assignment(owner, name, value))
    return found


class _Contents(NamedTuple):
    """What is pickled as one, so that `generators` are the very objects that the learner holds."""

    learner: Learner
    generators: list[RandomSource]
    assignments: list[_Assignment]


def _packed(learner: Learner, own: list[RandomSource], contents: Digester, samples: PyTree) -> bytes:
    """The user's modules travel whole if they can. If not, workers import them and get their values."""
    of_samples = Digester()
    of_samples(samples)
    # The classes in the data travel by name, and must stay the ones that the learner knows.
    shares_classes = (contents.modules & of_samples.modules) - {"__main__"}
    if not shares_classes and not contents.imports_late:
        with contextlib.suppress(Exception), _by_value(contents.modules):
            return _pickled(_Contents(learner, own, []))
    return _pickled(_Contents(learner, own, _assignments(contents)))


# By its token, the learner that this worker trained last.
_unpacked: dict[str, Isolation] = {}


class _PackedLearner(NamedTuple):
    """A learner on its way to a worker, which unpacks it once."""

    token: str
    settings: LibrarySettings
    pickled: bytes

    def _unpack(self) -> Isolation:
        learner, own, assignments = cloudpickle.loads(self.pickled)
        for owner, name, value in assignments:
            setattr(owner, name, value)
        return Isolation(learner, own, self.settings)

    def train(self, run: PythonRun, *, is_probe: bool) -> Outcome:
        with ONE_RUN_AT_A_TIME:
            if self.token not in _unpacked:
                while _unpacked:
                    _unpacked.popitem()[1].close()
                _unpacked[self.token] = self._unpack()
            outcome = _unpacked[self.token].outcome(run, is_probe=is_probe)
        return outcome._replace(taints_worker=late_imports.holds_a_module_of_the_user())


class WorkerError(RuntimeError):
    """A worker died, or the learner could not be sent to it."""


class Workers:
    """The processes that train one learner's runs: joblib's, as the caller has configured it, or this one.

    Args:
        samples: some of the data.
        surroundings: as the function of that name gives them.

    Attributes:
        most: how many runs there can be at a time. By default it is the number of cores.
        count_was_chosen: whether that is the caller's own number.
        quick_fits: while it is set, runs stay in this process, and no worker is started.
    """

    def __init__(self, learner: Learner, samples: PyTree, surroundings: str) -> None:
        backend, chosen = joblib.parallel.get_active_backend()
        self._surroundings, self._is_local = surroundings, isinstance(backend, BACKENDS["loky"])
        self.count_was_chosen = chosen is not None or not self._is_local
        uses_threads = getattr(backend, "uses_threads", False)  # Their runs would have to take turns anyway.
        self.most = 1 if uses_threads else joblib.effective_n_jobs(chosen or -1)
        if not backend.supports_return_generator:
            raise ValueError(
                f"joblib's {type(backend).__name__} hands over no run until all have finished, so none could "
                "be kept on the way. Use its default back end, 'loky', or 'dask'."
            )

        contents, settings = contents_of(learner), library_settings.current()
        own = own_generators(contents)
        self._here = Isolation(learner, own, settings)
        self._packed: _PackedLearner | None = None
        is_remote = not self._is_local and not uses_threads
        if (self.most > 1 or is_remote) and (self.count_was_chosen or self._is_light(contents)):
            try:
                pickled = _packed(learner, own, contents, samples)
                self._packed = _PackedLearner(uuid.uuid4().hex, settings, pickled)
            except Exception as error:
                if self.count_was_chosen:
                    raise WorkerError(str(error)) from error
        if self._packed is None:
            self.most = 1
        self.quick_fits = QuickFits.of(learner) if self.most > 1 and not self.count_was_chosen else None

    @staticmethod
    def _is_light(contents: Digester) -> bool:
        """Whether a worker can have a copy of what the learner holds."""
        return not contents.is_on_gpu and _COPIES_IN_TRANSIT * contents.array_bytes < resources.free_bytes()

    def _in_workers(
        self, runs: Iterable[PythonRun], count: int, *, is_probe: bool
    ) -> Generator[Outcome, None, None]:
        assert self._packed, "Without it, `most` is 1."
        train = joblib.delayed(self._packed.train)
        outcomes = _parallel(self._surroundings, count)(train(run, is_probe=is_probe) for run in runs)
        try:
            for outcome in outcomes:
                # A worker that has had a GPU or much memory would seem to need it for any later learner.
                is_heavy = outcome.usage and resources.worker_count(outcome.usage, count) < count
                if outcome.taints_worker or outcome.failure or is_heavy:
                    _retire_workers()
                yield outcome
        except Exception as error:
            raise WorkerError(str(error)) from error
        finally:
            with warnings.catch_warnings(action="ignore"):  # joblib warns that it cancels the others.
                outcomes.close()

    def train_together(self, runs: Iterable[PythonRun], count: int) -> Generator[Outcome, None, None]:
        """Trains `count` runs at a time, and gives them as they finish."""
        return self._in_workers(runs, count, is_probe=False)

    def train_alone(self, run: PythonRun, *, is_probe: bool) -> Outcome:
        """Trains one run while no other trains."""
        if self.quick_fits:
            with self.quick_fits.one_run():
                return self._here.outcome(run, is_probe=is_probe)
        if self._packed is None:
            return self._here.outcome(run, is_probe=is_probe)
        (outcome,) = self._in_workers([run], max(self.most, 2), is_probe=is_probe)
        return outcome

    @property
    def has_changed_learner(self) -> bool:
        """Whether runs in this process have harmlessly changed something that could not be copied."""
        return self._here.has_changed_learner

    def close(self) -> None:
        """Call it after the last run. The workers stay for the next learner."""
        self._here.close()

    def leave_to_this_process(self) -> None:
        """Ends the workers on this machine, so that this process has their memory, cores and GPU."""
        if self._packed and self._is_local:
            self._packed = None
            loky.get_reusable_executor(reuse=True).shutdown(wait=True)
