"""Counts and lists in messages."""

from __future__ import annotations

from collections.abc import Iterable


def counted(count: int, noun: str) -> str:
    """A count with its noun.

    >>> counted(1, "run"), counted(1200, "run")
    ('1 run', '1,200 runs')
    """
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def first_few(items: Iterable[object], most: int) -> str:
    """The first items, and how many others there are.

    >>> first_few("abc", 2), first_few("ab", 2)
    ('a, b and 1 more', 'a, b')
    """
    texts = list(map(str, items))
    return ", ".join(texts[:most]) + (f" and {len(texts) - most:,} more" if len(texts) > most else "")
