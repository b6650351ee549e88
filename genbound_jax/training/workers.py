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
import uuid
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import cloudpickle
import joblib
from joblib.parallel import BACKENDS

from genbound_jax.training import generators, library_settings
from genbound_jax.training.digests import Digester, digest
from genbound_jax.training.generators import RandomSource
from genbound_jax.training.isolation import Isolation, Outcome, Snapshot, imported_modules_of_the_user
from genbound_jax.training.library_settings import LibrarySettings
from genbound_jax.training.python_run import Learner, PythonRun

if TYPE_CHECKING:
    from jaxtyping import PyTree

_PARENT_POLL_SECONDS = 0.5
# It grows whenever the present workers must serve no further sweep or study.
_generation = 0


def retire_workers() -> None:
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


def parallel(surroundings: str) -> joblib.Parallel:
    """joblib as the caller has configured it, by default on all cores. It gives results as they finish."""
    backend, workers = joblib.parallel.get_active_backend()
    options: dict[str, Any] = {}
    if isinstance(backend, BACKENDS["loky"]):
        given = backend.backend_kwargs
        users_start = given.get("initializer")
        users_start = users_start and functools.partial(users_start, *given.get("initargs", ()))
        options = {"initializer": _start_worker, "initargs": (os.getpid(), surroundings, users_start)}
    return joblib.Parallel(workers or -1, return_as="generator_unordered", max_nbytes=None, **options)


def _global_generator(library: str, place: int) -> RandomSource:
    importlib.import_module(library)
    return generators.global_generators()[place]


class _Pickler(cloudpickle.Pickler):
    """Where the learner holds a global generator, as SciPy's distributions do, it gets the worker's own."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._places = {id(each): place for place, each in enumerate(generators.global_generators())}

    def reducer_override(self, value: object) -> object:
        if id(value) in self._places:
            return _global_generator, (type(value).__module__.partition(".")[0], self._places[id(value)])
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
    """A value that a module or class of the user's has in the calling process."""

    owner: object
    name: str
    value: object


def _assignments(digester: Digester) -> list[_Assignment]:
    """The globals that a learner reads and its classes' constants, which may have been set since import."""
    found = []
    for module_name, name in sorted(digester.members):
        members = vars(sys.modules[module_name]) if module_name in sys.modules else {}
        if module_name != "__main__" and name in members and _can_be_pickled(members[name]):
            found.append(_Assignment(sys.modules[module_name], name, members[name]))
    for kind in digester.classes:
        for name, value in vars(kind).items():
            if not name.startswith("_") and type(value) in (type(None), bool, int, float, str):
                found.append(_Assignment(kind, name, value))
    return found


class _Contents(NamedTuple):
    """What is pickled as one, so that `generators` are the very objects that the learner holds."""

    learner: Learner
    generators: list[RandomSource]
    assignments: list[_Assignment]


class _ThisWorker(threading.local):
    """The sweep that a worker served last, with its isolation."""

    token: str | None = None
    isolation: Isolation


_this_worker = _ThisWorker()


def _train_in_worker(token: str, settings: LibrarySettings, packed: bytes, run: PythonRun) -> Outcome:
    """Each run unpacks a learner of its own, so that what another did to theirs cannot reach it."""
    learner, own_generators, assignments = cloudpickle.loads(packed)
    for owner, name, value in assignments:
        setattr(owner, name, value)
    if _this_worker.token != token:
        _this_worker.token, _this_worker.isolation = token, Isolation(settings)
    outcome = _this_worker.isolation.outcome(run, learner, own_generators)
    return outcome._replace(taints_worker=imported_modules_of_the_user())


class Parcel:
    """A learner that trains the run it is called with: in this process, or once pickled in a worker.

    Attributes:
        generators: the generator objects that the learner reads.
        isolation: that of the runs in this process.
    """

    def __init__(self, learner: Learner, samples: PyTree) -> None:
        self._learner, self._samples = learner, samples
        self._snapshot, self._settings = Snapshot.of(learner), library_settings.current()
        self._token = uuid.uuid4().hex
        self.generators = self._snapshot.own_generators()
        self.isolation = Isolation(self._settings)

    def __call__(self, run: PythonRun) -> Outcome:
        return self.isolation.outcome(run, self._learner, self.generators)

    @functools.cached_property
    def _packed(self) -> bytes:
        """The user's modules travel whole if they can. If not, workers import them and get their values."""
        digester, of_samples = self._snapshot.digester, Digester()
        of_samples(self._samples)
        # The classes in the data travel by name, and must stay the ones that the learner knows.
        shares_classes = (digester.modules & of_samples.modules) - {"__main__"}
        if not shares_classes and not digester.imports_late:
            with contextlib.suppress(Exception), _by_value(digester.modules):
                return _pickled(_Contents(self._learner, self.generators, []))
        return _pickled(_Contents(self._learner, self.generators, _assignments(digester)))

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return functools.partial, (_train_in_worker, self._token, self._settings, self._packed)
