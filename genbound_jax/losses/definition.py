"""What makes two losses the same loss, so that two models can be compared by it."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping

import numpy as np

# By name, all that defines a loss. A model's own outputs and thresholds are no part of it.
Definition = Mapping[str, object]

_DEEPEST = 4  # A function may hold itself.


def _content(value: object, depth: int) -> object:
    """Something that is equal for equal values, and for functions with the same code and settings."""
    if depth == _DEEPEST:
        return id(value)

    def each(*values: object) -> list[object]:
        return [_content(part, depth + 1) for part in values]

    if isinstance(value, functools.partial):
        return each(value.func, value.args, value.keywords)
    if inspect.isfunction(value):
        enclosed = [cell.cell_contents for cell in value.__closure__ or ()]
        return each(value.__code__, value.__defaults__, value.__kwdefaults__, *enclosed)
    if inspect.iscode(value):
        return value.co_code, value.co_names, [_content(constant, depth) for constant in value.co_consts]
    if isinstance(value, Mapping):
        return dict(zip(value, each(*value.values()), strict=True))
    if isinstance(value, list | tuple):
        return each(*value)
    if hasattr(value, "__array__"):
        return np.shape(value), np.asarray(value).tobytes()  # type: ignore[call-overload]
    return value


@dataclasses.dataclass(frozen=True, eq=False)
class UsersFunction:
    """A user's function, which equals one that is written the same way."""

    function: Callable[..., object]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, UsersFunction):
            return False
        return self.function is other.function or _content(self.function, 0) == _content(other.function, 0)

    def __hash__(self) -> int:
        return hash(UsersFunction)

    def __str__(self) -> str:
        return "a function"


def differences(one: Definition, other: Definition) -> list[str]:
    """In words, each thing in which two definitions differ. Of different losses it names only that.

    >>> differences({"loss": "retrieval", "k": 5}, {"loss": "retrieval", "k": 1})
    ['`k` (5 and 1)']
    """
    names = ["loss"] if one["loss"] != other["loss"] else list({**one, **other})
    found = []
    for name in names:
        first, second = one.get(name), other.get(name)
        if first != second:
            values = "two different functions" if str(first) == str(second) else f"{first} and {second}"
            found.append(f"`{name}` ({values})")
    return found
