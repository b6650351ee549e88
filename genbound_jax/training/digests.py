"""Digests of data and of Python learners, so that a folder is never resumed with other ones.

A digest depends on content alone: not on addresses, line numbers, this library's layout or the process. It
cannot see everything, such as a file that the learner opens, so a stored run is also trained again.
Taking one changes nothing, and runs no code of the user's. This module does not import JAX.
"""

from __future__ import annotations

import functools
import gc
import hashlib
import inspect
import io
import pathlib
import sys
import types
import warnings
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from genbound_jax.reading.parts import parts_of
from genbound_jax.runs.record import Fingerprint
from genbound_jax.support.arrays import as_array, is_tensor
from genbound_jax.training import global_state, own_code
from genbound_jax.training.own_code import own_attributes

ATOMS = frozenset({type(None), type(...), bool, int, float, complex, str, bytes})
_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))
_METHODS = (types.FunctionType, staticmethod, classmethod, property)
_PICKLING = ("__getstate__", "__reduce__", "__reduce_ex__")
# What Python itself keeps in a class, some of it only once the class has been used.
_BOOKKEEPING = ("__", "_abc_")
# What scikit-learn keeps in an estimator that is an address, a duration or its own version.
_INCIDENTAL = ("_stop_words_id", "_sklearn_version", "cv_results_", "refit_time_")
_DEEPEST = 100
_MOST_NAMED_PARTS = 500
_MOST_NAMED_ITEMS = 64
_POOL_BLOCK = 4096


class _Parts(NamedTuple):
    """What a value's digest is made of, and the names by which a message can point to some of it."""

    content: list[object]
    named: Mapping[str, object] = {}

    @classmethod
    def of(cls, named: Mapping[str, object], *more: object) -> _Parts:
        """Parts whose names count as well."""
        return cls([*more, *named.items()], named)


class Digester:
    """Follows a value through everything that it holds, and a function through everything that it reads.

    Args:
        in_this_process: also follow what another process would not have: the content of the user's cached
            functions, and their modules that a function imports when it runs.

    Attributes:
        functions: the user's own functions that it has met.
        texts: the texts that it has met, in that order, if `in_this_process`.
    """

    def __init__(self, *, in_this_process: bool = False) -> None:
        self._in_this_process = in_this_process
        self.functions: list[types.FunctionType] = []
        self.texts: list[str] = []
        self._added_to: list[object] = []
        # Each value is kept beside its digest, or another could take its address.
        self._seen: dict[int, tuple[object, bytes, Mapping[str, object]]] = {}

    def __call__(self, value: Any, depth: int = 0) -> bytes:
        if depth > _DEEPEST:
            return b"a value too deep for Python's stack"
        if self._in_this_process and (type(value) is str or issubclass(type(value), pathlib.PurePath)):
            self.texts.append(str(value))
        if type(value) in ATOMS:
            return hashlib.sha256(repr(value).encode()).digest()
        if id(value) not in self._seen:
            self._seen[id(value)] = value, b"a value that holds itself", {}
            if _is_plain_array(value):
                hashed, named = hashlib.sha256(f"{value.dtype}{value.shape}".encode()), _Parts([]).named
                hashed.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
            else:
                content, named = self._parts(value, depth)
                hashed = hashlib.sha256(b"".join([self(part, depth + 1) for part in content]))
            self._seen[id(value)] = value, hashed.digest(), named
        return self._seen[id(value)][1]

    def objects(self) -> list[Any]:
        """All that it has met but numbers and texts, in that order."""
        return [value for value, _, _ in self._seen.values()]

    def logs(self) -> list[object]:
        """The lists, sets and deques to which functions add, and which nothing reads."""
        return [each for each in self._added_to if id(each) not in self._seen]

    def fingerprint(self, roots: Mapping[str, object]) -> Fingerprint:
        """The digest of some named values, with a short one for each of their first named parts."""
        whole = self(dict(roots)).hex()[:32]
        parts: dict[str, str] = {}
        waiting, opened = deque(roots.items()), set()
        while waiting and len(parts) < _MOST_NAMED_PARTS:
            path, value = waiting.popleft()
            parts[path] = self(value).hex()[:8]
            if id(value) in self._seen and id(value) not in opened:
                opened.add(id(value))
                waiting.extend((path + name, part) for name, part in self._seen[id(value)][2].items())
        return Fingerprint(whole, parts)

    def _parts(self, value: Any, depth: int) -> _Parts:
        kind = type(value)
        if kind in (list, tuple):
            return _Parts([kind.__name__, *value], _named_items(enumerate(value), len(value)))
        if kind in (set, frozenset):
            return _Parts(["set", *sorted(self(item, depth + 1) for item in value)])
        if kind is dict:
            return self._dict_parts(value, depth)
        if kind is functools.partial and not value.args and not value.keywords:
            return self._parts(value.func, depth)
        if kind is types.FunctionType:
            return self._function_parts(value)
        if issubclass(kind, type):
            return _class_parts(value)
        if issubclass(kind, types.ModuleType):
            return _module_parts(value)
        if global_state.is_generator(value):  # Its state does not count, since each run seeds it.
            return _Parts([kind])
        if self._in_this_process and own_code.is_users_cache(value):
            return _Parts(gc.get_referents(value))
        try:
            with warnings.catch_warnings(action="ignore"):
                return _code_parts(value) or _data_parts(value) or _object_parts(value)
        except Exception:  # A lock or a connection has no content to go by.
            return _Parts([kind])

    def _dict_parts(self, value: dict[object, object], depth: int) -> _Parts:
        """The order counts among functions, which may be steps. That of words may come from a set's."""
        items = [self(item, depth + 1) for item in value.items()]
        in_order = items if all(map(callable, value.values())) else sorted(items)
        return _Parts(["dict", *in_order], _named_items(value.items(), len(value)))

    def _function_parts(self, function: types.FunctionType) -> _Parts:
        defaults = function.__defaults__, function.__kwdefaults__
        if own_code.is_installed(function.__code__.co_filename):
            # One that a library made on the spot, as `optax.adam(0.1)` does, holds its settings.
            is_made_here = "<locals>" in function.__code__.co_qualname
            enclosed = [cell.cell_contents for cell in own_code.cells_of(function).values()]
            settings = [defaults, *enclosed] if is_made_here else []
            wrapped = own_attributes(function).get("__wrapped__")
            return _Parts([_library_name(function), wrapped, *settings], {" -> wrapped": wrapped})

        reads, added_to = own_code.values_used(function)
        self.functions.append(function)
        self._added_to += added_to
        whole_modules = [value.__name__ for value in reads.values() if isinstance(value, types.ModuleType)]
        packages = own_code.imported_inside(function) if self._in_this_process else []
        for module_name in (*filter(own_code.is_users, whole_modules), *packages):
            reads.update(own_code.members_named(function, module_name))
        named = {f" -> {name}": value for name, value in reads.items()}
        return _Parts.of({" -> its code": function.__code__, " -> its defaults": defaults} | named)


def _module_parts(module: types.ModuleType) -> _Parts:
    """A module that is handed on whole is known by its name, and a user's also by its constants."""
    name = module.__name__
    if not own_code.is_users(name):
        return _Parts(["this library" if own_code.is_this_library(name) else name])
    public = sorted(item for item in vars(module).items() if not item[0].startswith("_"))
    return _Parts.of({f".{key}": value for key, value in public if type(value) in ATOMS}, name)


def _class_parts(kind: type) -> _Parts:
    if not own_code.is_users(kind.__module__):
        return _Parts([_library_name(kind)])
    members = {
        f".{name}": vars(kind)[name]
        for name in sorted(vars(kind))
        if type(vars(kind)[name]) in _METHODS or not name.startswith(_BOOKKEEPING)
    }
    return _Parts.of(members, kind.__name__, kind.__bases__)


def _is_plain_array(value: object) -> bool:
    kind = type(value)
    if not issubclass(kind, np.ndarray) or issubclass(kind, np.ma.MaskedArray):
        return False
    return not value.dtype.hasobject and not value.dtype.names  # type: ignore[attr-defined]


def _named_items(items: Iterable[tuple[object, object]], count: int) -> dict[str, object]:
    if count > _MOST_NAMED_ITEMS:
        return {}
    return {f"[{key!r:.40}]": item for key, item in items if type(key) in ATOMS}


def _library_name(member: type | types.FunctionType) -> str:
    """A name that outlasts a move between a library's modules. Of ours, only public functions have one."""
    if not own_code.is_this_library(member.__module__):
        return f"{own_code.package_of(member.__module__)}.{member.__qualname__}"
    is_public = not isinstance(member, type) and member.__qualname__.isidentifier()
    return member.__name__ if is_public and not member.__name__.startswith("_") else "this library"


def _code_parts(value: Any) -> _Parts | None:
    """The parts of compiled code, and of what wraps a function."""
    kind = type(value)
    if kind is types.CodeType:
        arguments = value.co_varnames[: value.co_argcount + value.co_kwonlyargcount]
        return _Parts([arguments, *own_code.operations(value)])
    if kind is types.MethodType:
        return _Parts.of({".__func__": value.__func__, ".__self__": value.__self__})
    if kind in (staticmethod, classmethod):
        return _Parts([value.__func__])
    if kind in (property, functools.cached_property):
        return _Parts([value.fget if kind is property else value.func])
    if kind is functools.partial:
        keywords = {f" -> {name}": value.keywords[name] for name in sorted(value.keywords)}
        return _Parts.of({" -> function": value.func, " -> arguments": value.args} | keywords)
    wrapped = own_attributes(value).get("__wrapped__")
    if wrapped is not None and not own_code.is_users(kind.__module__):  # Such as a `jit` or a `cache`.
        return _Parts.of({" -> wrapped": wrapped})
    return None


def _is_from(value: object, module_name: str, *class_names: str) -> bool:
    """Whether a value is of one of a library's classes, without importing the library."""
    module = sys.modules.get(module_name)
    return any(issubclass(type(value), getattr(module, name, ())) for name in class_names)


def _column_parts(column: Any) -> list[object]:
    """A column's values, and what its type adds to them. pandas lays out equal content in many ways."""
    values = np.asarray(column)
    if column.dtype.name == "category":
        return [values, np.asarray(column.dtype.categories), bool(column.dtype.ordered)]
    return [values, None if values.dtype.hasobject else column.dtype.name]


def _data_parts(value: Any) -> _Parts | None:
    """The parts of an array or a table of any library."""
    kind = type(value)
    if issubclass(kind, np.ma.MaskedArray):
        return _Parts([value.filled(), np.ma.getmaskarray(value)])
    if issubclass(kind, np.ndarray) and value.dtype.names:  # The bytes between fields are arbitrary.
        return _Parts([(name, value[name]) for name in value.dtype.names])
    if issubclass(kind, np.ndarray):
        return _Parts([value.shape, *value.ravel().tolist()])
    if is_tensor(value):
        return _Parts([as_array(value, "A tensor"), *(["trainable"] if value.requires_grad else [])])
    if hasattr(kind, "addressable_shards"):
        is_key = str(value.dtype).startswith("key<")
        return _Parts([as_array(sys.modules["jax"].random.key_data(value) if is_key else value, "An array")])
    if _is_from(value, "pandas", "Index"):
        return _Parts(["index", list(value.names), *_column_parts(value)])
    if _is_from(value, "pandas", "DataFrame", "Series"):
        columns = [(value.name, value)] if value.ndim == 1 else value.items()
        return _Parts(["frame", value.index, *([name, *_column_parts(column)] for name, column in columns)])
    if _is_from(value, "scipy.sparse", "sparray", "spmatrix"):
        rows = value.tocsr(copy=True)
        rows.sum_duplicates()
        return _Parts([rows.shape, rows.data, rows.indices.astype(np.int64), rows.indptr.astype(np.int64)])
    return None


def _recipe(value: Any) -> str | tuple[Any, ...]:
    """A name, or pickle's (constructor, arguments, state, list items, dict items), the last ones optional."""
    kind: Any = type(value)
    # A class of the user's may say how it is pickled, and that code may close files or drop attributes.
    owners = (base for base in kind.__mro__ if vars(base).keys() & _PICKLING)
    if any(own_code.is_users(base.__module__) for base in owners):
        items = dict.items(value) if issubclass(kind, dict) else ()
        return kind, (), object.__getstate__(value), None, iter(items)
    return own_code.pickle_recipe(value, 4)


def _object_parts(value: Any) -> _Parts:
    """What any other object holds: by default, what a copy of it would be made from."""
    kind = type(value)
    if issubclass(kind, io.IOBase):
        return _Parts([kind])
    if kind in _VIEWS or kind is types.MappingProxyType:
        return _Parts([list(value) if kind in _VIEWS else dict(value)])
    recipe = _recipe(value)
    if isinstance(recipe, str):
        return _Parts([kind, recipe])

    arguments, state = recipe[1], recipe[2] if len(recipe) > 2 else None
    contents = [list(items) for items in recipe[3:5] if items is not None]
    if type(state) is not dict or not all(type(name) is str for name in state):
        return _Parts([kind, arguments, state, *contents], {".__class__": kind})
    attributes = {f".{name}": state[name] for name in sorted(state) if name not in _INCIDENTAL}
    is_estimator = inspect.getattr_static(kind, "get_params", None) is not None
    if is_estimator and global_state.is_generator(attributes.get(".random_state")):
        # Every clone starts from this very state, so it is a fixed seed.
        attributes[".random_state"] = global_state.state_of(attributes[".random_state"])
    return _Parts.of({".__class__": kind} | attributes, arguments, *contents)


def digest(value: object) -> str:
    """A short digest of any value.

    >>> digest(lambda x: x + 1) == digest(lambda x: x + 1), digest(lambda x: x + 1) == digest(lambda x: x + 2)
    (True, False)
    """
    return Digester()(value).hex()[:32]


def has_lasting_digest(data: Any) -> bool:
    """Whether data is only arrays, numbers and text in tuples, lists and dicts.

    The digest of such data is part of the stored format, and the same in every format.
    """
    if type(data) in (tuple, list, dict):
        return all(map(has_lasting_digest, data.values() if type(data) is dict else data))
    return type(data) in ATOMS or _is_plain_array(data) or is_tensor(data)


def _values_of(part: Any) -> object:
    """The digests of a part's rows, a block at a time, with its numbers in the types that JAX would give."""
    is_dense = hasattr(part, "shape") and not hasattr(part, "tocsr")
    if not is_dense or not len(part.shape):
        return part
    blocks = []
    for start in range(0, part.shape[0], _POOL_BLOCK):
        rows = getattr(part, "iloc", part)[start : start + _POOL_BLOCK]
        array = as_array(rows, "data") if is_tensor(rows) else np.asarray(rows)
        if array.dtype.kind in "fi" and array.dtype.itemsize >= 4:
            with np.errstate(over="ignore"):
                array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64, copy=False)
        blocks.append(digest(array.tolist() if array.dtype.kind in "OU" else array))
    return blocks


def pool_digest(parts: Iterable[object]) -> str:
    """A digest of the values in the parts of a pool. It is the same for a frame, an array and a tensor.

    >>> x = np.linspace(0, 1, 7)
    >>> pool_digest([x]) == pool_digest([x.astype(np.float32)]), pool_digest([x]) == pool_digest([x[::-1]])
    (True, False)
    """
    return digest(list(map(_values_of, parts)))


def data_digests(samples: object, labels: object) -> tuple[str, str]:
    """That of a pool's samples, which decides on the runs, and that of them with the labels, for reports."""
    of_samples = pool_digest(parts_of(samples))
    return of_samples, digest([of_samples, pool_digest([labels])])
