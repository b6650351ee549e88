"""Sending a learner to joblib's workers as it is now, and keeping those workers from going stale.

Workers import this module, so it does not import JAX.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import io
import os
import sys
import threading
import time
import types
import uuid
import warnings
from collections.abc import Callable, Collection, Generator, Iterable
from typing import TYPE_CHECKING, Any

import cloudpickle
import joblib
from joblib.externals import loky
from joblib.parallel import BACKENDS

from genbound_jax.training import global_state, own_code, resources
from genbound_jax.training.copies import Globals, Reach, Variable
from genbound_jax.training.digests import ATOMS, Digester, digest
from genbound_jax.training.isolation import ONE_RUN_AT_A_TIME, Isolation, Outcome
from genbound_jax.training.python_run import PythonRun

if TYPE_CHECKING:
    from jaxtyping import PyTree

_PARENT_POLL_SECONDS = 0.5
_KNOWN_LIBRARIES = {"sklearn", "scipy", "numpy", "builtins"}
# It grows whenever the present workers must serve no further sweep or study.
_generation = 0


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


def _global_generator(library: str, place: int) -> global_state.RandomSource:
    importlib.import_module(library)
    return global_state.global_generators()[place]


def _marker(places: list[tuple[str, str]]) -> object:
    """The worker's own `object()` under one of these names, since its functions' defaults hold that one."""
    members = (vars(importlib.import_module(module)).get(name) for module, name in places)
    return next((member for member in members if type(member) is object), object())


class _Pickler(cloudpickle.Pickler):
    """Where the learner holds a global generator, as SciPy's distributions do, it gets the worker's own.

    It also takes two things that cloudpickle does not: a cached function of the user's, and a module of a
    class of its own, such as `torch.backends.cudnn`. `Globals` arrive as their module.

    Args:
        imported: the user's modules that the worker imports. Their markers arrive as its own.
    """

    def __init__(self, file: io.BytesIO, imported: Collection[str]) -> None:
        super().__init__(file)
        self._members = {
            (module, name): member
            for module in imported
            for name, member in vars(sys.modules[module]).items()
        }
        self._places = {id(each): place for place, each in enumerate(global_state.global_generators())}

    def reducer_override(self, value: object) -> object:
        if id(value) in self._places:
            return _global_generator, (own_code.package_of(type(value).__module__), self._places[id(value)])
        if type(value) is object:
            return _marker, ([place for place, member in self._members.items() if member is value],)
        if type(value) is Globals:
            return importlib.import_module, (vars(value)["__name__"],)
        if own_code.is_users_cache(value):
            return own_code.empty_cache_of(value)
        if issubclass(type(value), types.ModuleType) and type(value) is not types.ModuleType:
            for name, module in list(sys.modules.items()):
                if module is value:
                    return importlib.import_module, (name,)
        return super().reducer_override(value)


def _pickled(value: object, imported: Collection[str] = ()) -> bytes:
    file = io.BytesIO()
    _Pickler(file, imported).dump(value)
    return file.getvalue()


def _is_to_be_sent(variable: Variable, modules: set[str]) -> bool:
    """Whether a worker that imports the user's modules needs a value, which may have been set since."""
    _, owner, _, value = variable
    if isinstance(owner, Globals):
        is_wanted = vars(owner).get("__name__") in modules
    elif isinstance(owner, types.FunctionType):
        is_wanted = not owner.__code__.co_filename.startswith("<")  # A dataclass needs its own defaults.
    else:
        is_descriptor = hasattr(type(value), "__get__") and type(value) is not types.FunctionType
        is_wanted = isinstance(owner, type) and not is_descriptor
    with contextlib.suppress(Exception):
        return is_wanted and bool(_pickled(value))
    return False


def _assign(variables: list[Variable]) -> None:
    """Gives a worker's modules their values, and then its classes and functions those that differ.

    Libraries keep things of their own in classes, and may ask for them by `is`, so equal values stay. But one
    that is also a global, as in `config=CONFIG`, must remain that global.
    """
    of_globals = set()
    for _, owner, name, value in sorted(variables, key=lambda each: not inspect.ismodule(each.owner)):
        if inspect.ismodule(owner):
            setattr(owner, name, value)
            of_globals |= set() if type(value) in ATOMS else {id(value)}
        elif (own := getattr(owner, name, None)) is not value:
            parts = value.values() if type(value) is dict else value if type(value) is tuple else ()
            if not of_globals.isdisjoint(map(id, [value, *parts])) or digest(own) != digest(value):
                setattr(owner, name, value)


def _packed(isolation: Isolation, contents: Digester, samples: PyTree) -> bytes:
    """The user's modules travel whole if they can. If not, workers import them and get their values."""
    reach = Reach(isolation.learner._asdict(), {})
    importable = (reach.modules & sys.modules.keys()) - {"__main__"}
    modules = set(filter(own_code.is_users, importable))
    # The classes in the data travel by name, and must stay the ones that the learner knows.
    shares_classes = modules & Reach({"samples": samples}, {}).modules
    if not shares_classes and not any(map(own_code.imported_inside, contents.functions)):
        with contextlib.suppress(Exception), contextlib.ExitStack() as registered:
            for name in modules - cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(sys.modules[name])
                registered.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
            return _pickled((isolation, []))
    variables = [each for each in reach.variables.values() if _is_to_be_sent(each, modules)]
    return _pickled((isolation, variables), imported=modules)


# By its token, the learner that this worker trained last.
_unpacked: dict[str, Isolation] = {}


@functools.lru_cache(1)
def _has_a_module_of_the_user(module_count: int) -> bool:
    """Its main script does not count. The answer stands for as long as the number of modules does."""
    return any(own_code.is_users(name) for name in list(sys.modules) if not name.startswith("__"))


def _train_in_worker(token: str, packed: bytes, run: PythonRun, *, is_probe: bool) -> Outcome:
    with ONE_RUN_AT_A_TIME:
        if token not in _unpacked:
            while _unpacked:
                _unpacked.popitem()[1].close()
            isolation, variables = cloudpickle.loads(packed)
            _assign(variables)
            _unpacked[token] = isolation
        outcome = _unpacked[token].outcome(run, is_probe=is_probe)
    return outcome._replace(taints_worker=_has_a_module_of_the_user(len(sys.modules)))


def _is_known(contents: Digester) -> bool:
    """Whether a learner holds no code but scikit-learn's, which leaves no GPU in use."""
    code = [each for each in contents.objects() if issubclass(type(each), type | types.FunctionType)]
    return {own_code.package_of(each.__module__) for each in code} <= _KNOWN_LIBRARIES


class WorkerError(RuntimeError):
    """A worker died, or the learner could not be sent to it."""


class Workers:
    """joblib's workers, as the caller has configured them, for one learner.

    Args:
        isolation: the learner, before any run.
        contents: what it holds.
        samples: some of the data.
        surroundings: as the function of that name gives them.

    Attributes:
        most: how many runs there can be at a time. By default it is the number of cores.
        count_was_chosen: whether that is the caller's own number.
        packed: the learner as a pickle. It is empty if the runs must be trained in this process.
        are_optional: whether this process may as well train the runs, as long as they are quick.
    """

    def __init__(self, isolation: Isolation, contents: Digester, samples: PyTree, surroundings: str) -> None:
        backend, chosen = joblib.parallel.get_active_backend()
        if not backend.supports_return_generator:
            raise ValueError(
                f"joblib's {type(backend).__name__} hands over no run until all have finished, so none could "
                "be kept on the way. Use its default back end, 'loky', or 'dask'."
            )
        self._is_local = isinstance(backend, BACKENDS["loky"])
        self._options: dict[str, Any] = {"return_as": "generator_unordered", "max_nbytes": None}
        if self._is_local:
            given = backend.backend_kwargs
            users_start = given.get("initializer")
            users_start = users_start and functools.partial(users_start, *given.get("initargs", ()))
            self._options.update(initializer=_start_worker, initargs=(os.getpid(), surroundings, users_start))
        self.count_was_chosen = chosen is not None or not self._is_local
        self.most = joblib.effective_n_jobs(chosen or -1)

        uses_threads = getattr(backend, "uses_threads", False)  # Their runs would have to take turns anyway.
        is_of_use = self.most > 1 if self._is_local else not uses_threads
        self._token, self.packed = uuid.uuid4().hex, b""
        if is_of_use and (self.count_was_chosen or resources.can_be_sent(contents.objects())):
            try:
                self.packed = _packed(isolation, contents, samples)
            except Exception as error:
                if self.count_was_chosen:
                    raise WorkerError(str(error)) from error
        self.are_optional = bool(self.packed) and not self.count_was_chosen and _is_known(contents)

    def outcomes(
        self, runs: Iterable[PythonRun], count: int, *, is_probe: bool
    ) -> Generator[Outcome, None, None]:
        """Trains `count` runs at a time, and gives them as they finish."""
        global _generation
        train = joblib.delayed(functools.partial(_train_in_worker, self._token, self.packed))
        outcomes = joblib.Parallel(count, **self._options)(train(run, is_probe=is_probe) for run in runs)
        try:
            for outcome in outcomes:
                # A worker that has had a GPU or much memory would seem to need it for any later learner.
                is_heavy = outcome.usage and resources.worker_count(outcome.usage, count) < count
                if outcome.taints_worker or outcome.failure or is_heavy:
                    _generation += 1
                yield outcome
        except Exception as error:
            raise WorkerError(str(error)) from error
        finally:
            with warnings.catch_warnings(action="ignore"):  # joblib warns that it cancels the others.
                outcomes.close()

    def leave_to_this_process(self) -> None:
        """Ends the workers on this machine, so that this process has their memory, cores and GPU."""
        if self.packed and self._is_local:
            self.packed = b""
            loky.get_reusable_executor(reuse=True).shutdown(wait=True)
