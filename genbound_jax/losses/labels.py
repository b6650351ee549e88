"""Labels and classes as arrays: their places, their ranks, and their names in a message or a header."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float, Int, Shaped

from genbound_jax.reading.parts import as_pandas, is_table
from genbound_jax.support.arrays import ArrayInput, as_array, is_text, is_traced, namespace, ranks


def listed(values: Shaped[np.ndarray, "..."]) -> str:
    """The first few distinct values, for a message."""
    if is_traced(values):
        return "traced"
    distinct = np.unique(values).tolist()
    shown = ", ".join(map(repr, distinct[:6]))
    return shown if len(distinct) <= 6 else f"{shown}, ..."


def as_written_numbers(labels: Shaped[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"] | None:
    """The numbers that text labels spell, if all of them do."""
    try:
        numbers = labels.astype(float)
    except ValueError:
        return None
    return numbers if np.isfinite(numbers).all() else None


def ranks_of_text(labels: Shaped[np.ndarray, "*shape"]) -> Int[np.ndarray, "*shape"]:
    """Ranks by the numbers that the labels spell, or else by the alphabet. "1" and "1.0" stay different."""
    numbers, spellings = as_written_numbers(labels), ranks(labels)
    if numbers is None:
        return spellings
    return ranks(ranks(numbers).astype(np.int64) * labels.size + spellings)


def places_among(
    values: Shaped[np.ndarray, "*shape"], known: Shaped[np.ndarray, " count"]
) -> Int[np.ndarray, "*shape"]:
    """The place of each value among the `known` ones, or -1.

    >>> places_among(np.array(["b", "z", "c"]), np.array(["c", "b"])).tolist()
    [1, -1, 0]
    """
    if is_text(values) != is_text(known):
        return np.full(values.shape, -1, np.int32)
    if is_text(values):
        values, known = values.astype(str), known.astype(str)
    xp = namespace(values)
    order = np.argsort(known)
    nearest = xp.searchsorted(known[order], values).clip(max=len(known) - 1)
    places = xp.asarray(order)[nearest]
    return xp.where(xp.asarray(known)[places] == values, places, -1).astype(np.int32)


def checked_classes(classes: ArrayInput | None) -> Shaped[np.ndarray, " classes"] | None:
    """The label of each column of an output, if the user named them."""
    if classes is None:
        return None
    array = as_array(classes, "classes")
    if is_traced(array) or array.ndim != 1 or not 0 < len(array) == len(np.unique(array)):
        raise ValueError(f"`classes` must list the label of each column once, but is {classes!r:.60}.")
    return array


def classes_in_header(
    outputs: ArrayInput, labels: Shaped[np.ndarray, "..."]
) -> Shaped[np.ndarray, " classes"] | None:
    """The classes after which the columns of a table, or of each run's table, are named, if they are."""
    tables = outputs if isinstance(outputs, list) else [outputs]
    if is_traced(labels) or not tables or not all(map(is_table, tables)):
        return None
    headers = [np.array(list(map(str, as_pandas(table).columns))) for table in tables]
    names = headers[0] if is_text(labels) else as_written_numbers(headers[0])
    if names is None or np.isin(names, labels).sum() < 2:
        return None
    if not all(np.array_equal(header, headers[0]) for header in headers):
        raise ValueError("The runs' tables have different columns. Give each the same classes in one order.")
    return None if np.array_equal(names, np.arange(len(names))) else checked_classes(names)
