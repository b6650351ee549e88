"""Which code is the user's own, and what one of their functions reads and imports."""

from __future__ import annotations

import copyreg
import dis
import functools
import gc
import importlib.machinery
import importlib.util
import inspect
import itertools
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Callable, Collection, Iterator
from typing import Any

_PACKAGE = __name__.partition(".")[0]
_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), "<frozen", *sys.modules[_PACKAGE].__path__)
_COMPILED = tuple(importlib.machinery.EXTENSION_SUFFIXES)
_LOADS_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME")
_LOADS_CLOSURE = ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
_LOADS_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_CACHED_FUNCTION = type(functools.cache(len))
_ONLY_ADD = ("append", "extend", "add")


def package_of(module_name: str | None) -> str:
    """The first part of a module's name."""
    return str(module_name).partition(".")[0]


def is_installed(path: str) -> bool:
    """Whether a file belongs to Python, to an installed package or to this library."""
    return path.startswith(_LIBRARY_FOLDERS) or "site-packages" in path or "dist-packages" in path


def is_this_library(module_name: str | None) -> bool:
    """Whether a module is one of this library's."""
    return package_of(module_name) == _PACKAGE


def is_users(module_name: str) -> bool:
    """Whether a module is in a package of the user's. A folder with no `__init__.py` has only a path."""
    package = package_of(module_name)
    if package == "__main__" or package not in sys.modules:
        return True
    members = own_attributes(sys.modules[package])
    places = [members["__file__"]] if members.get("__file__") else list(members.get("__path__") or ())
    return any(isinstance(place, str) and not is_installed(place) for place in places)


def would_be_users(package: str) -> bool:
    """Like `is_users`, for a package that need not have been imported."""
    if package in sys.modules:
        return is_users(package)
    spec = importlib.util.find_spec(package)
    if spec is None:
        return False
    places = [spec.origin] if spec.has_location else spec.submodule_search_locations or []
    return any(not is_installed(str(place)) for place in places)


def file_of(module_name: str) -> str:
    """The file of an imported module. It is empty if there is none."""
    return str(own_attributes(sys.modules.get(module_name)).get("__file__") or "")


def new_modules(before: Collection[str]) -> list[str]:
    """The modules of the user's packages that are wholly new. Compiled ones cannot be loaded twice."""
    new = [name for name in sys.modules.keys() - before if package_of(name) not in before]
    compiled = {package_of(name) for name in new if file_of(name).endswith(_COMPILED)}
    importable = {name for name in new if file_of(name) or hasattr(sys.modules[name], "__path__")}
    packages = {name for name in importable - compiled if "." not in name and is_users(name)}
    return [name for name in new if package_of(name) in packages and not name.startswith("__")]


def own_attributes(value: object) -> dict[str, Any]:
    """An object's `__dict__`, got without its `__getattr__`, which could create what it is asked for."""
    try:
        found = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return found if isinstance(found, dict) else {}


@functools.lru_cache(1024)
def _steps(code: types.CodeType) -> tuple[dis.Instruction, ...]:
    return tuple(step for step in dis.get_instructions(code) if step.opname not in ("EXTENDED_ARG", "NOP"))


def operations(code: types.CodeType) -> list[tuple[str, object]]:
    """What compiled code does, without its docstring, its line numbers and the names of its variables."""

    def operand(step: dis.Instruction) -> object:
        if step.opcode in dis.hasconst:
            return code.co_consts[step.arg or 0]
        return step.argval if step.opcode in dis.hasname else step.arg

    return [(step.opname, operand(step)) for step in _steps(code)]


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def cells_of(function: types.FunctionType) -> dict[str, types.CellType]:
    """The variables of enclosing functions that a function holds, but for those not yet assigned."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell for name, cell in cells if gc.get_referents(cell)}


def _all_steps(function: types.FunctionType) -> list[dis.Instruction]:
    return [step for code in _nested(function.__code__) for step in _steps(code)]


def _followed(name: str, value: object, attributes: list[str]) -> tuple[str | None, object]:
    """The last value along the attributes that can be had without running code, with its dotted name.

    A list, or the like, that is only added to has no name.
    """
    for attribute in attributes:
        if type(value) in (list, set, deque) and attribute in _ONLY_ADD:
            return None, value
        members = own_attributes(value)
        is_library = issubclass(type(value), types.ModuleType) and not is_users(str(members.get("__name__")))
        is_computed = inspect.isdatadescriptor(inspect.getattr_static(type(value), attribute, None))
        if attribute not in members or is_computed or is_library:
            break
        name, value = f"{name}.{attribute}", members[attribute]
    return name, value


def values_used(function: types.FunctionType) -> tuple[dict[str, object], list[object]]:
    """The globals and enclosing variables that a function reads, sorted by name, and those it adds to.

    Where it only reads `args.depth`, that is the value, and the rest of `args` is not.
    """
    closure = {name: cell.cell_contents for name, cell in cells_of(function).items()}
    scopes = dict.fromkeys(_LOADS_GLOBAL, function.__globals__) | dict.fromkeys(_LOADS_CLOSURE, closure)
    steps, reads, added_to = _all_steps(function), {}, []
    for place, step in enumerate(steps):
        if step.opname in scopes and step.argval in scopes[step.opname]:
            loads = itertools.takewhile(lambda later: later.opname in _LOADS_ATTRIBUTE, steps[place + 1 :])
            attributes = [load.argval for load in loads]
            name, value = _followed(step.argval, scopes[step.opname][step.argval], attributes)
            if name is None:
                added_to.append(value)
            else:
                reads[name] = value
    return {name: reads[name] for name in sorted(reads)}, added_to


def names_in(function: types.FunctionType) -> set[str]:
    """The names of globals and attributes in a function, and its texts, which `getattr` makes names of."""
    codes = list(_nested(function.__code__))
    texts = {constant for code in codes for constant in code.co_consts if type(constant) is str}
    return texts.union(*(code.co_names for code in codes))


def members_named(function: types.FunctionType, module_name: str) -> Iterator[tuple[str, object]]:
    """The members of a user's module, and of its submodules, whose names occur in a function."""
    names = {name for code in _nested(function.__code__) for name in code.co_names}
    family = [name for name in list(sys.modules) if f"{name}.".startswith(f"{module_name}.")]
    for each in sorted(family):
        members = own_attributes(sys.modules[each])
        for name in sorted(names & members.keys()):
            yield f"{each}.{name}", members[name]


def imports_in(function: types.FunctionType) -> Iterator[str]:
    """The modules that a function imports when it runs. For `from a import b`, they are a and a.b."""
    own_package, steps = str(function.__globals__.get("__package__")), _all_steps(function)
    for place, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            level, members = steps[place - 2].argval, steps[place - 1].argval
            parent = own_package.rsplit(".", level - 1)[0] if level else ""
            module = ".".join(filter(None, (parent, step.argval)))
            yield from (module, *(f"{module}.{member}" for member in members or ()))


def imported_inside(function: types.FunctionType) -> list[str]:
    """The user's own packages that a function imports when it runs, if this process has them already."""
    packages = set(map(package_of, imports_in(function)))
    return sorted(filter(is_users, packages & sys.modules.keys()))


def pickle_recipe(value: object, protocol: int) -> str | tuple[Any, ...]:
    """What pickle would make a copy from, asked for without the value's `__getattr__`."""
    kind: Any = type(value)
    reduce = copyreg.dispatch_table.get(kind)
    return reduce(value) if reduce else kind.__reduce_ex__(value, protocol)


def is_users_cache(value: Any) -> bool:
    """Whether a value is a function of the user's under `functools.cache` or `lru_cache`."""
    return type(value) is _CACHED_FUNCTION and is_users(value.__module__)


def _cached(function: Callable[..., object], settings: dict[str, Any]) -> object:
    return functools.lru_cache(**settings)(function)


def empty_cache_of(cached: Any) -> tuple[object, ...]:
    """For pickle, how to make a cached function anew. What the original has remembered cannot be read."""
    return _cached, (cached.__wrapped__, cached.cache_parameters())
