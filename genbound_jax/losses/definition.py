"""What a user's loss is called and takes, and what makes two losses the same loss."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping

from jax.typing import ArrayLike

# A user's loss: from the outputs of one tuple, and perhaps its labels, to one number.
TupleFunction = Callable[..., ArrayLike]
# By name, all that defines a loss. A model's own outputs and thresholds are no part of it.
Definition = Mapping[str, object]


def loss_name(loss: str | TupleFunction) -> str:
    """The name of a loss for a reader. A function without a name of its own is "custom".

    >>> loss_name(functools.partial(pow, 2)), loss_name(lambda outputs: 0)
    ('pow', 'custom')
    """
    if isinstance(loss, str):
        return loss
    if isinstance(loss, functools.partial):
        return loss_name(loss.func)
    name = getattr(loss, "__name__", "")
    return name if name.isidentifier() else "custom"


def accepts(function: TupleFunction, count: int) -> bool:
    """Whether a function can be called with so many arguments, as far as its signature tells."""
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:  # Some compiled functions have no signature.
        return True
    return True


def takes_labels(function: TupleFunction) -> bool:
    """Whether a loss has a second argument for labels. One with a default such as 0.1 is a setting.

    >>> takes_labels(lambda outputs, labels=None: 0), takes_labels(lambda outputs, margin=0.1: 0)
    (True, False)
    """
    try:
        second = list(inspect.signature(function).parameters.values())[1:2]
    except ValueError:
        return True
    is_setting = any(each.default is not None and each.default is not each.empty for each in second)
    return accepts(function, 2) and not is_setting


@dataclasses.dataclass(frozen=True, eq=False)
class UsersFunction:
    """A user's function, which equals one with the same code that reads the same values.

    >>> len({UsersFunction(lambda x: x + 1), UsersFunction(lambda x: x + 1), UsersFunction(lambda x: x + 2)})
    2
    """

    function: Callable[..., object]

    def __eq__(self, other: object) -> bool:
        from genbound_jax.training.digests import digest

        if not isinstance(other, UsersFunction):
            return False
        return self.function is other.function or digest(self.function) == digest(other.function)

    def __hash__(self) -> int:
        return hash(UsersFunction)  # Two different functions can be equal.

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
