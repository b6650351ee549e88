"""Giving each run of a Python learner a fresh copy of everything that the learner can change.

Functions, classes and modules stay what they are, so `isinstance`, `pickle` and a debugger work as usual.
What is copied are their variables: globals, enclosing variables, default arguments and attributes. During a
run these hold the copies, and afterwards the originals again. This module does not import JAX.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import io
import pickle
import sys
import types
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from genbound_jax.support.arrays import is_tensor
from genbound_jax.training import own_code, resources
from genbound_jax.training.digests import Digester
from genbound_jax.training.own_code import own_attributes
from genbound_jax.training.python_run import Learner

# A value of this size is no longer copied once a run has left it as it was.
_LARGE_BYTES = 2**24
_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_CODE = (types.FunctionType, type, types.ModuleType)
_METHODS = (staticmethod, classmethod, property, functools.cached_property)
_ABSENT = object()


def _code_within(value: Any) -> list[object] | None:
    """If a value is code or only wraps some, as a `property` or a `jit` does, that code. Otherwise None."""
    kind = type(value)
    if issubclass(kind, _CODE):
        return [value]
    if issubclass(kind, _METHODS):
        return [getattr(value, name, None) for name in ("__func__", "func", "fget", "fset")]
    wrapped = own_attributes(value).get("__wrapped__")
    if wrapped is None or own_code.is_users(kind.__module__) or issubclass(kind, functools.partial):
        return None
    return None if own_code.is_users_cache(value) else [wrapped]


def _needs_no_copy(value: Any) -> bool:
    """Whether a value is a marker, an array of JAX, which is immutable, or an array that lies in a file."""
    kind: Any = type(value)
    if any(value is each for each in _singletons(kind)):
        return True
    return kind is object or issubclass(kind, np.memmap) or hasattr(kind, "addressable_shards")


@functools.lru_cache(1024)
def _singletons(kind: type) -> tuple[object, ...]:
    """The instances of a library's class that its own module holds. The library may ask for them by `is`."""
    if kind.__module__ == "builtins" or own_code.is_users(kind.__module__):
        return ()
    members = own_attributes(sys.modules.get(kind.__module__))
    return tuple(value for value in list(members.values()) if type(value) is kind)


class _Original(pickle.Pickler):
    """A value from which copies are made. Arrays and code stay out of the pickle, so they take no memory.

    Attributes:
        code: the functions, classes and modules that it holds.
        size: the bytes that a copy takes.
        obstacles: what it holds that cannot be copied, such as a lock or an open file.
    """

    def __init__(self, value: object, shared: Mapping[int, object]) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, pickle.HIGHEST_PROTOCOL)
        self._shared = shared
        self._as_they_are: dict[int, object] = {}
        self._arrays: dict[int, Any] = {}
        self.code: list[object] = []
        self.obstacles: list[object] = []
        try:
            with warnings.catch_warnings(action="ignore"):
                self.dump(value)
        except Exception:
            self.obstacles.append(value)
        self.size = self._file.tell() + sum(map(resources.bytes_of, self._arrays.values()))

    def persistent_id(self, value: Any) -> int | None:
        if type(value) in _ATOMS:
            return None
        code = _code_within(value)
        if code is not None or id(value) in self._shared or _needs_no_copy(value):
            self.code += code or []
            self._as_they_are[id(value)] = value
        elif is_tensor(value) or (type(value) is np.ndarray and not value.dtype.hasobject):
            self._arrays[id(value)] = value
        else:
            return None
        return id(value)

    def reducer_override(self, value: Any) -> Any:
        if own_code.is_users_cache(value):
            return own_code.empty_cache_of(value)
        try:
            return own_code.pickle_recipe(value, pickle.HIGHEST_PROTOCOL)
        except Exception:  # The rest may still hold code, whose variables must be found.
            self.obstacles.append(value)
            return tuple, ()

    def copy(self, *, with_arrays: bool = True) -> Any:
        """A new copy, which without `with_arrays` holds the original arrays."""
        copies: dict[int, object] = {}

        def load(address: int) -> object:
            if address not in self._arrays:
                return self._as_they_are[address]
            array = self._arrays[address]
            if not with_arrays or (is_tensor(array) and not array.is_leaf):  # PyTorch copies only leaves.
                return array
            return copy.deepcopy(array, copies)

        class Loader(pickle.Unpickler):
            persistent_load = staticmethod(load)

        return Loader(io.BytesIO(self._file.getvalue())).load()

    def can_be_copied(self) -> bool:
        """Whether a copy can be made, and has room in the memory."""
        if self.obstacles or not resources.has_room_to_copy(self._arrays.values()):
            return False
        try:
            self.copy(with_arrays=False)
        except Exception:
            return False
        return True


def _reset_dict(members: dict[str, object], before: dict[str, object]) -> None:
    """A package keeps the submodules that it has imported, and Python its record of the warnings shown."""
    for name in members.keys() - before.keys():
        if not name.startswith("__") and not issubclass(type(members[name]), types.ModuleType):
            del members[name]
    members.update(before)


def _reset_class(kind: type, before: dict[str, object]) -> None:
    for name in vars(kind).keys() - before.keys():
        delattr(kind, name)
    for name, value in before.items():
        if vars(kind).get(name, _ABSENT) is not value:
            setattr(kind, name, value)


class _Variable(NamedTuple):
    """A place that a run can reach, with the value that it has before any run."""

    name: str
    value: object
    assign: Callable[[object], None]


class _Search:
    """Finds the variables of all the user's code that can be reached from some values.

    Attributes:
        variables: each with the survey of its value. Those that hold a number or a text are left out.
        resets: each puts the names of a module, class or function back as they are now.
    """

    def __init__(self, roots: list[_Variable], shared: Mapping[int, object]) -> None:
        self.variables: list[tuple[_Variable, _Original]] = []
        self.resets: list[Callable[[], None]] = []
        self._shared = shared
        self._waiting: list[object] = []
        self._met: set[object] = set()
        # A module may be handed around, so a member counts if any function that was reached has its name.
        self._modules: list[dict[str, object]] = []
        self._names: set[str] = set()
        # A learner that was installed as a package is still the user's.
        self._homes = {root.value.__module__ for root in roots if type(root.value) is types.FunctionType}
        for root in roots:
            self._add(root)
        while self._waiting:
            while self._waiting:
                self._open(self._waiting.pop())
            for members in self._modules:
                self._add_members(members, self._names, f"{members['__name__']}.")

    def _is_new(self, token: object) -> bool:
        is_new = token not in self._met
        self._met.add(token)
        return is_new

    def _is_own(self, module_name: str) -> bool:
        is_home = module_name in self._homes and not own_code.is_this_library(module_name)
        return is_home or own_code.is_users(module_name)

    def _add(self, variable: _Variable, *, only_with_own_code: bool = False) -> None:
        if type(variable.value) in _ATOMS:
            return
        if (code := _code_within(variable.value)) is not None:
            self._waiting += code
            return
        survey = _Original(variable.value, self._shared)
        homes = (str(getattr(code, "__module__", "builtins")) for code in survey.code)
        if not only_with_own_code or any(map(self._is_own, homes)):
            self.variables.append((variable, survey))
        self._waiting += survey.code

    def _add_members(self, members: dict[str, Any], names: Iterable[str], prefix: str) -> None:
        if self._is_new(("members", id(members))):
            self.resets.append(functools.partial(_reset_dict, members, dict(members)))
        for name in sorted(members.keys() & names):
            if (name == "__wrapped__" or not name.startswith("__")) and self._is_new((id(members), name)):
                assign = functools.partial(members.__setitem__, name)
                self._add(_Variable(prefix + name, members[name], assign))

    def _open(self, code: Any) -> None:
        if not self._is_new(id(code)):
            return
        if type(code) is types.FunctionType:
            self._open_function(code)
        elif issubclass(type(code), type) and self._is_own(code.__module__):
            self._open_class(code)
        elif issubclass(type(code), types.ModuleType) and self._is_own(code.__name__):
            self._modules.append(vars(code))
        elif callable(code) and not issubclass(type(code), _CODE):  # A wrapper may wrap another.
            self._waiting += _code_within(code) or [own_attributes(code).get("__wrapped__")]

    def _open_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        is_own = not own_code.is_installed(code.co_filename) or (
            function.__globals__.get("__name__") in self._homes and self._is_own(function.__module__)
        )
        # One that a library made on the spot, as a decorator does, may enclose something of the user's.
        if is_own or "<locals>" in code.co_qualname:
            self._add_cells(function, only_with_own_code=not is_own)
        if not is_own:
            return
        names = own_code.names_in(function)
        self._names |= names
        self._add_members(function.__globals__, names, "")
        self._add_members(vars(function), vars(function), f"{function.__name__}.")
        for kind in ("__defaults__", "__kwdefaults__"):
            assign = functools.partial(setattr, function, kind)
            self._add(_Variable(f"a default of {function.__name__}", getattr(function, kind), assign))
        packages = own_code.imported_inside(function)
        self._waiting += [each for name, each in sys.modules.items() if name.partition(".")[0] in packages]

    def _add_cells(self, function: types.FunctionType, *, only_with_own_code: bool) -> None:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        for name, value in own_code.closed_over(function).items():
            if self._is_new(id(cells[name])):
                assign = functools.partial(setattr, cells[name], "cell_contents")
                self.resets.append(functools.partial(assign, value))
                self._add(_Variable(name, value, assign), only_with_own_code=only_with_own_code)

    def _open_class(self, kind: type) -> None:
        self.resets.append(functools.partial(_reset_class, kind, dict(vars(kind))))
        self._waiting += kind.__bases__
        for name, value in vars(kind).copy().items():
            if name.startswith(("__", "_abc_")):
                self._waiting += _code_within(value) or []
            else:
                self._add(_Variable(f"{kind.__name__}.{name}", value, functools.partial(setattr, kind, name)))


def _role(learner: Learner, field: str) -> str:
    return "fit" if field == "init" and learner.train_epoch is None else field


def _unbound(part: object) -> object:
    while isinstance(part, functools.partial):
        part = part.func
    return part


class Copies:
    """The source of a fresh copy of a learner for each run.

    Args:
        shared: objects that all runs are meant to share.

    Attributes:
        uncopied: by name, the values that runs share although they could change them. At first these are
            what cannot be copied or is too large for the memory. Large values that a run has left as they
            were join them.
        has_hidden_state: whether one of them is an iterator or a file that is being read. Its position
            cannot be seen.
    """

    def __init__(self, learner: Learner, shared: Iterable[object]) -> None:
        self._shared = {id(each): each for each in shared}
        self._parts: dict[str, Any] = learner._asdict()
        roots = [
            _Variable(_role(learner, name), part, functools.partial(self._parts.__setitem__, name))
            for name, part in self._parts.items()
            if callable(part)
        ]
        # Hyper-parameters are bound with `partial`, which hides where the function comes from.
        functions = [_unbound(root.value) for root in roots]
        homes = [
            _Variable("", each, lambda _: None) for each in functions if type(each) is types.FunctionType
        ]
        search = _Search([*roots, *homes], self._shared)
        self._resets = search.resets
        self._copied: list[_Variable] = []
        self._large: set[int] = set()
        self.uncopied: dict[str, object] = {}
        for variable, survey in search.variables:
            if not survey.can_be_copied():
                self._share(variable)
                continue
            self._copied.append(variable)
            if survey.size >= _LARGE_BYTES:
                self._large.add(id(variable.value))
        obstacles = (each for _, survey in search.variables for each in survey.obstacles)
        self.has_hidden_state = any(map(_moves_on_when_read, obstacles))
        self._original = self._gathered()

    def _share(self, variable: _Variable) -> None:
        self._shared[id(variable.value)] = variable.value
        is_taken = variable.name in self.uncopied
        self.uncopied[f"{variable.name} ({len(self.uncopied)})" if is_taken else variable.name] = (
            variable.value
        )

    def _gathered(self) -> _Original:
        """The values are copied together, so that two names for one object stay names for one object."""
        return _Original([variable.value for variable in self._copied], self._shared)

    def _share_unchanged(self, copies: list[object]) -> None:
        """Copying a data set or a frozen model could take longer than the run that only reads it."""
        digest, large, self._large = Digester(in_this_process=True), self._large, set()
        for variable, used in zip(self._copied, copies, strict=True):
            if id(variable.value) in large and digest(used) == digest(variable.value):
                self._share(variable)
        self._original = self._gathered()

    @contextlib.contextmanager
    def fresh(self) -> Iterator[Learner]:
        """The learner as it was before any run. Whatever is done to it is undone afterwards."""
        copies = self._original.copy()
        with contextlib.ExitStack() as undo:
            for reset in self._resets:
                undo.callback(reset)
            for variable, value in zip(self._copied, copies, strict=True):
                if value is not variable.value:
                    undo.callback(variable.assign, variable.value)
                    variable.assign(value)
            yield Learner(**self._parts)
        if self._large:
            self._share_unchanged(copies)


def _moves_on_when_read(value: object) -> bool:
    if isinstance(value, io.IOBase):
        return not value.closed and value.readable() and not value.writable()
    return hasattr(type(value), "__next__")
