"""Which code is the user's own, and what one of their functions reads."""

from __future__ import annotations

import copyreg
import dis
import functools
import inspect
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

_PACKAGE = __name__.partition(".")[0]
_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), "<frozen", *sys.modules[_PACKAGE].__path__)
_LOADS_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME")
_LOADS_CLOSURE = ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
_LOADS_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_CACHED_FUNCTION = type(functools.cache(len))
_ONLY_ADD = ("append", "extend", "add")


class Read(NamedTuple):
    """A value that a function reads, under its dotted name, such as `args.depth`.

    Attributes:
        held_by: each module, and the name in it, through which the value was reached.
        is_log: whether it is a list, or the like, to which the function only adds.
    """

    name: str
    value: object
    held_by: tuple[tuple[str, str], ...]
    is_log: bool = False


def is_installed(path: str) -> bool:
    """Whether a file belongs to Python, to an installed package or to this library."""
    return path.startswith(_LIBRARY_FOLDERS) or "site-packages" in path or "dist-packages" in path


def is_this_library(module_name: str | None) -> bool:
    """Whether a module is one of this library's."""
    return str(module_name).partition(".")[0] == _PACKAGE


def is_users(module_name: str) -> bool:
    """Whether a module is in a package of the user's. A folder with no `__init__.py` has only a path."""
    package = str(module_name).partition(".")[0]
    if package == "__main__" or package not in sys.modules:
        return True
    members = own_attributes(sys.modules[package])
    places = [members["__file__"]] if members.get("__file__") else list(members.get("__path__") or ())
    return any(isinstance(place, str) and not is_installed(place) for place in places)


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


def closed_over(function: types.FunctionType) -> dict[str, object]:
    """The variables of enclosing functions that a function holds, but for those not yet assigned."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            found[name] = cell.cell_contents
        except ValueError:
            continue
    return found


def _dotted_names(function: types.FunctionType) -> Iterator[tuple[bool, list[str]]]:
    """Each outer name in the code, with the attributes that follow it, and whether it is a global."""
    for code in _nested(function.__code__):
        steps = _steps(code)
        for place, step in enumerate(steps):
            if step.opname not in (*_LOADS_GLOBAL, *_LOADS_CLOSURE):
                continue
            names = [step.argval]
            while steps[place + len(names)].opname in _LOADS_ATTRIBUTE:
                names.append(steps[place + len(names)].argval)
            yield step.opname in _LOADS_GLOBAL, names


def _followed(read: Read, attributes: list[str]) -> Read:
    """The last value along the attributes that can be had without running code."""
    for attribute in attributes:
        value = read.value
        if type(value) in (list, set, deque) and attribute in _ONLY_ADD:
            return read._replace(is_log=True)
        is_module = issubclass(type(value), types.ModuleType)
        members = own_attributes(value)
        is_computed = inspect.isdatadescriptor(inspect.getattr_static(type(value), attribute, None))
        if attribute not in members or is_computed or (is_module and not is_users(str(members["__name__"]))):
            break
        held_by = (*read.held_by, (str(members["__name__"]), attribute)) if is_module else read.held_by
        read = Read(f"{read.name}.{attribute}", members[attribute], held_by)
    return read


def values_read(function: types.FunctionType) -> list[Read]:
    """The globals and enclosing variables that a function reads or adds to, sorted by name.

    Where it only reads `args.depth`, that is the value, and the rest of `args` is not.
    """
    closure, module_name = closed_over(function), function.__globals__.get("__name__", "__main__")
    found = {}
    for is_global, (name, *attributes) in _dotted_names(function):
        scope = function.__globals__ if is_global else closure
        if name in scope:
            start = Read(name, scope[name], ((module_name, name),) if is_global else ())
            read = _followed(start, attributes)
            found[read.name, read.is_log] = read
    return [found[name] for name in sorted(found)]


def names_in(function: types.FunctionType) -> set[str]:
    """The names of globals and attributes in a function, and its texts, which `getattr` makes names of."""
    codes = list(_nested(function.__code__))
    texts = {constant for code in codes for constant in code.co_consts if type(constant) is str}
    return texts.union(*(code.co_names for code in codes))


def members_named(function: types.FunctionType, module_name: str) -> Iterator[Read]:
    """The members of a user's module, and of its submodules, whose names occur in a function."""
    names = {name for code in _nested(function.__code__) for name in code.co_names}
    family = [name for name in list(sys.modules) if f"{name}.".startswith(f"{module_name}.")]
    for each in sorted(family):
        members = own_attributes(sys.modules[each])
        for name in sorted(names & members.keys()):
            yield Read(f"{each}.{name}", members[name], ((each, name),))


def imports_in(function: types.FunctionType) -> set[str]:
    """The modules that a function imports when it runs. For `from a import b`, they are a and a.b."""
    own_package = str(function.__globals__.get("__package__"))
    names = set()
    for steps in map(_steps, _nested(function.__code__)):
        for place, step in enumerate(steps):
            if step.opname == "IMPORT_NAME":
                level, members = steps[place - 2].argval, steps[place - 1].argval
                parent = own_package.rsplit(".", level - 1)[0] if level else ""
                module = ".".join(filter(None, (parent, step.argval)))
                names |= {module, *(f"{module}.{member}" for member in members or ())}
    return names


def imported_inside(function: types.FunctionType) -> list[str]:
    """The user's own packages that a function imports when it runs, if this process has them already."""
    packages = {name.partition(".")[0] for name in imports_in(function)}
    return sorted(name for name in packages if name in sys.modules and is_users(name))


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
