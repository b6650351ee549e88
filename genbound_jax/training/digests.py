"""Digests of data and of Python learners, so that a folder is never resumed with other ones.

They depend on content alone: not on addresses, line numbers, the names of a user's functions or the process.
This module does not import JAX.
"""

from __future__ import annotations

import dis
import hashlib
import sys
import sysconfig
import types
import warnings
from collections.abc import Iterator

import numpy as np

from genbound_jax.support.arrays import as_array

_ATOMS = (type(None), type(...), bool, int, float, complex, str, bytes)
_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), "<frozen", *sys.modules["genbound_jax"].__path__)
_DEEPEST = 150
_METHODS = (types.FunctionType, staticmethod, classmethod, property)
# What Python itself keeps in a class, some of it only once the class has been used.
_BOOKKEEPING = ("__", "_abc_")


def _is_installed(path: str) -> bool:
    return path.startswith(_LIBRARY_FOLDERS) or "site-packages" in path or "dist-packages" in path


def _is_users(module_name: str) -> bool:
    """Whether a module is the user's own. Installed ones are known by their names alone."""
    if module_name == "__main__" or module_name not in sys.modules:
        return True
    path = vars(sys.modules[module_name]).get("__file__")
    return path is not None and not _is_installed(path)


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _closed_over(function: types.FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # It is not assigned yet.
            yield None


class Digester:
    """Follows a value through everything that it holds, and a function through everything that it reads.

    Attributes:
        modules: the user's own modules whose functions or classes it has met.
    """

    def __init__(self) -> None:
        self.modules: set[str] = set()
        # Each value is kept beside its digest, or another could take its address.
        self._seen: dict[int, tuple[object, bytes]] = {}

    def __call__(self, value: object, depth: int = 0) -> bytes:
        if depth > _DEEPEST:
            return b"a value too deep for Python's stack"
        if type(value) in _ATOMS:
            return hashlib.sha256(repr(value).encode()).digest()
        if id(value) not in self._seen:
            self._seen[id(value)] = value, b"a value that holds itself"
            if isinstance(value, np.ndarray) and not value.dtype.hasobject:
                hashed = hashlib.sha256(f"{value.dtype}{value.shape}".encode())
                hashed.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
            else:
                hashed = hashlib.sha256(b"".join([self(part, depth + 1) for part in self._parts(value)]))
            self._seen[id(value)] = value, hashed.digest()
        return self._seen[id(value)][1]

    def _parts(self, value: object) -> list[object]:
        kind = type(value)
        if isinstance(value, list | tuple) and kind in (list, tuple):
            return [kind.__name__, *value]
        if isinstance(value, set | frozenset):
            return ["set", *sorted(map(self, value))]
        if isinstance(value, dict) and kind is dict:
            return ["dict", *sorted(self(item) for item in value.items())]
        if isinstance(value, np.ndarray):
            return [value.shape, *value.ravel().tolist()]
        if isinstance(value, types.CodeType):
            arguments = value.co_varnames[: value.co_argcount + value.co_kwonlyargcount]
            return [value.co_code, value.co_consts, value.co_names, arguments]
        if isinstance(value, types.FunctionType):
            return self._function_parts(value)
        if isinstance(value, type):
            return self._class_parts(value)
        if isinstance(value, types.ModuleType):
            return [value.__name__]
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, property):
            return [value.fget]
        try:
            with warnings.catch_warnings(action="ignore"):
                return _object_parts(value)
        except Exception:  # A lock or an open file has no content to go by.
            return [kind]

    def _function_parts(self, function: types.FunctionType) -> list[object]:
        code = function.__code__
        bound = [function.__defaults__, function.__kwdefaults__, *_closed_over(function)]
        if _is_installed(code.co_filename):
            # One that a library made on the spot, as `optax.adam(0.1)` does, holds its settings.
            made_here = "<locals>" in function.__qualname__
            wrapped = getattr(function, "__wrapped__", None)
            return [function.__module__, function.__qualname__, wrapped, *(bound if made_here else ())]
        self.modules.add(function.__module__)
        steps = [step for each in _nested(code) for step in dis.get_instructions(each)]
        names = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        read = {name: value for name, value in function.__globals__.items() if name in names}
        attributes = {name for each in _nested(code) for name in each.co_names}
        of_modules = [
            {name: vars(value)[name] for name in attributes & vars(value).keys()}
            for value in (*bound, *(read[name] for name in sorted(read)))
            if isinstance(value, types.ModuleType) and self._note(value.__name__)
        ]
        return [code, bound, read, of_modules]

    def _note(self, module_name: str) -> bool:
        """Whether a module is the user's own, in which case it is remembered."""
        if _is_users(module_name):
            self.modules.add(module_name)
        return module_name in self.modules

    def _class_parts(self, kind: type) -> list[object]:
        if not self._note(kind.__module__):
            return [kind.__module__, kind.__qualname__]
        members = {
            name: member
            for name, member in vars(kind).items()
            if isinstance(member, _METHODS) or not name.startswith(_BOOKKEEPING)
        }
        return [kind.__name__, kind.__bases__, members]


def _object_parts(value: object) -> list[object]:
    """What any other object holds: by default, what a copy of it would be made from."""
    kind = type(value)
    if hasattr(kind, "iloc"):  # pandas lays out equal content in many ways.
        columns = sys.modules["pandas"].DataFrame(value).items()
        return ["frame", *((name, np.asarray(column)) for name, column in columns)]
    if hasattr(kind, "detach") or hasattr(kind, "addressable_shards"):
        is_key = str(getattr(value, "dtype", "")).startswith("key<")
        return [as_array(sys.modules["jax"].random.key_data(value) if is_key else value, "An array")]
    if hasattr(kind, "tocsr"):
        rows = kind.tocsr(value)
        return [rows.shape, rows.data, rows.indices.astype(np.int64), rows.indptr.astype(np.int64)]
    if wrapped := getattr(value, "__wrapped__", None):
        return [wrapped]
    recipe = value.__reduce_ex__(4)
    if isinstance(recipe, str):
        return [recipe]
    return [kind, *(list(part) if isinstance(part, Iterator) else part for part in recipe[1:5])]


def digest(value: object) -> str:
    """A short digest of any value.

    >>> digest(lambda x: x + 1) == digest(lambda x: x + 1), digest(lambda x: x + 1) == digest(lambda x: x + 2)
    (True, False)
    """
    return Digester()(value).hex()[:32]


def users_modules(value: object) -> set[str]:
    """The names of the user's own modules that a value depends on."""
    digester = Digester()
    digester(value)
    return digester.modules
