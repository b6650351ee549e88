"""What makes a dataclass an immutable record that JSON can hold."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, get_type_hints

import numpy as np
import typeguard


class _ReadOnly(Mapping[str, object]):
    """Unlike a mapping proxy, this can be copied and sent to another process."""

    def __init__(self, items: Mapping[str, object]) -> None:
        self._items = {name: _frozen(value) for name, value in items.items()}

    def __getitem__(self, name: str) -> object:
        return self._items[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return repr(self._items)


def _frozen(value: object) -> object:
    if isinstance(value, Mapping):
        return _ReadOnly(value)
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def check_type(name: str, value: object, hint: object) -> None:
    """Raises a TypeError unless a value from a file, and all that it holds, is of the type `hint`."""
    every_item = typeguard.CollectionCheckStrategy.ALL_ITEMS
    try:
        typeguard.check_type(value, hint, collection_check_strategy=every_item)
    except typeguard.TypeCheckError as error:
        raise TypeError(f"its {name} is {value!r:.60}") from error


class Record:
    """A base for frozen dataclasses, which freezes the lists and dicts that they are given."""

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            object.__setattr__(self, name, _frozen(value))

    def check_types(self) -> None:
        """Refuses fields, here or in records within, that a damaged file left without their type."""
        for name, hint in get_type_hints(type(self)).items():
            value = getattr(self, name)
            check_type(name, value, hint)
            for inner in value.values() if isinstance(value, Mapping) else [value]:
                if isinstance(inner, Record):
                    inner.check_types()


def plain(value: object) -> Any:
    """Records, arrays and frozen containers as dicts and lists. A field that is None is left out."""
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {name: plain(item) for name, item in value.items() if item is not None}
    if isinstance(value, tuple):
        return [plain(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value
