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
from genbound_jax.training.digests import ATOMS, Digester
from genbound_jax.training.own_code import own_attributes
from genbound_jax.training.python_run import Learner

# A value of this size is no longer copied once a run has left it as it was.
_LARGE_BYTES = 2**24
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
    is_marker = kind is object or any(value is each for each in _singletons(kind))
    return is_marker or hasattr(kind, "addressable_shards") or issubclass(kind, np.memmap)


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
        if type(value) in ATOMS:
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


class Globals:
    """The globals of a module or of some functions, as the attributes of an object."""

    def __init__(self, members: dict[str, object]) -> None:
        self.__dict__ = members


class Variable(NamedTuple):
    """An attribute that a run can reach, with the value that it has before any run."""

    label: str
    owner: object
    name: str
    value: object


def _reset(owner: object, before: dict[str, object]) -> None:
    """A package keeps the submodules that it has imported, and Python its record of the warnings shown."""
    members = vars(owner)
    for name in members.keys() - before.keys() - {"__warningregistry__"}:
        if not issubclass(type(members[name]), types.ModuleType):
            delattr(owner, name)
    for name, value in before.items():
        if members.get(name, _ABSENT) is not value:
            setattr(owner, name, value)


def _unbound(part: object) -> object:
    """Hyper-parameters are bound with `partial`, which hides where the function comes from."""
    return _unbound(part.func) if isinstance(part, functools.partial) else part


class Reach:
    """The variables of all the user's code that can be reached from some named values.

    Attributes:
        roots: holds those values as its attributes.
        variables: by the address of their owner, and their name.
        originals: the variables that hold more than code, a number or a text, each with that.
        resets: each puts some of the variables back as they are now.
        modules: the names of the modules whose code or values were reached.
    """

    def __init__(self, roots: Mapping[str, object], shared: Mapping[int, object]) -> None:
        self.roots = types.SimpleNamespace(**roots)
        self.variables: dict[tuple[int, str], Variable] = {}
        self.originals: list[tuple[Variable, _Original]] = []
        self.resets: dict[object, Callable[[], None]] = {}
        self.modules: set[str] = set()
        self._shared = shared
        self._waiting: list[Any] = []
        self._globals: dict[int, Globals] = {}
        # A module may be handed around, so a member counts if any function that was reached has its name.
        self._whole_modules: list[types.ModuleType] = []
        self._names: set[str] = set()
        # A learner that was installed as a package is still the user's.
        functions = [part for part in map(_unbound, roots.values()) if type(part) is types.FunctionType]
        self._homes = {each.__module__ for each in functions if not own_code.is_this_library(each.__module__)}

        self._add_members(self.roots, roots, "")
        opened = set()
        while self._waiting:
            code = self._waiting.pop()
            if id(code) not in opened:
                opened.add(id(code))
                self._open(code)
            if not self._waiting:
                for module in self._whole_modules:
                    self._add_globals(vars(module), self._names, f"{module.__name__}.")

    def _is_own(self, module_name: str) -> bool:
        return module_name in self._homes or own_code.is_users(module_name)

    def _add(self, variable: Variable, *, only_with_own_code: bool = False) -> None:
        is_new = self.variables.setdefault((id(variable.owner), variable.name), variable) is variable
        if not is_new or type(variable.value) in ATOMS:
            return
        if (code := _code_within(variable.value)) is not None:
            self._waiting += code
            return
        original = _Original(variable.value, self._shared)
        homes = (str(getattr(code, "__module__", "builtins")) for code in original.code)
        if not only_with_own_code or any(map(self._is_own, homes)):
            self.originals.append((variable, original))
        self._waiting += original.code

    def _add_members(self, owner: object, names: Iterable[str], prefix: str) -> None:
        members = vars(owner)
        if id(owner) not in self.resets:
            self.resets[id(owner)] = functools.partial(_reset, owner, dict(members))
        for name in sorted(members.keys() & names):
            if name == "__wrapped__" or not name.startswith(("__", "_abc_impl")):
                self._add(Variable(prefix + name, owner, name, members[name]))

    def _add_globals(self, members: dict[str, Any], names: Iterable[str], prefix: str) -> None:
        self.modules.add(str(members.get("__name__")))
        self._add_members(self._globals.setdefault(id(members), Globals(members)), names, prefix)

    def _add_slot(self, label: str, owner: object, name: str, *, only_with_own_code: bool = False) -> None:
        """A variable that is not in its owner's `__dict__`."""
        value = getattr(owner, name)
        self.resets[id(owner), name] = functools.partial(setattr, owner, name, value)
        self._add(Variable(label, owner, name, value), only_with_own_code=only_with_own_code)

    def _open(self, code: Any) -> None:
        kind = type(code)
        if kind is types.FunctionType:
            self._open_function(code)
        elif issubclass(kind, type) and self._is_own(code.__module__):
            self.modules.add(code.__module__)
            self._add_members(code, vars(code), f"{code.__name__}.")
            methods = (method for value in vars(code).values() for method in _code_within(value) or ())
            self._waiting += [*code.__bases__, *methods]
        elif issubclass(kind, types.ModuleType) and self._is_own(code.__name__):
            self._whole_modules.append(code)
        elif callable(code) and not issubclass(kind, _CODE):  # A wrapper may wrap another.
            self._waiting += _code_within(code) or [own_attributes(code).get("__wrapped__")]

    def _open_function(self, function: types.FunctionType) -> None:
        is_at_home = function.__globals__.get("__name__") in self._homes and self._is_own(function.__module__)
        is_own = is_at_home or not own_code.is_installed(function.__code__.co_filename)
        # One that a library made on the spot, as a decorator does, may enclose something of the user's.
        if is_own or "<locals>" in function.__code__.co_qualname:
            for name, cell in own_code.cells_of(function).items():
                self._add_slot(name, cell, "cell_contents", only_with_own_code=not is_own)
        if not is_own:
            return
        names = own_code.names_in(function)
        self._names |= names
        self._add_globals(function.__globals__, names, "")
        self._add_members(function, vars(function), f"{function.__name__}.")
        for name in ("__defaults__", "__kwdefaults__"):
            self._add_slot(f"a default of {function.__name__}", function, name)
        packages = own_code.imported_inside(function)
        self._waiting += [each for name, each in sys.modules.items() if own_code.package_of(name) in packages]


def _moves_on_when_read(value: object) -> bool:
    if isinstance(value, io.IOBase):
        return not value.closed and value.readable() and not value.writable()
    return hasattr(type(value), "__next__")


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
        roles = ("init" if learner.train_epoch else "fit", *learner._fields[1:])
        reach = Reach(dict(zip(roles, learner, strict=True)), self._shared)
        self._parts, self._resets = vars(reach.roots), reach.resets.values()
        self._copied: list[Variable] = []
        self.uncopied: dict[str, object] = {}
        for variable, original in reach.originals:
            if original.can_be_copied():
                self._copied.append(variable)
            else:
                self._share(variable)
        self._large = {id(variable.value) for variable, each in reach.originals if each.size >= _LARGE_BYTES}
        obstacles = (each for _, original in reach.originals for each in original.obstacles)
        self.has_hidden_state = any(map(_moves_on_when_read, obstacles))
        self._original = self._gathered()

    def _share(self, variable: Variable) -> None:
        number = f" ({len(self.uncopied)})" if variable.label in self.uncopied else ""
        self._shared[id(variable.value)] = self.uncopied[variable.label + number] = variable.value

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
                    setattr(variable.owner, variable.name, value)
            yield Learner._make(self._parts.values())
        if self._large:
            self._share_unchanged(copies)
