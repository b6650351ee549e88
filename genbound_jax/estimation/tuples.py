"""Streams of tuples (all, a uniform sample or a list), and their arrangement into tiles."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int, PyTree

from genbound_jax.arrays import as_numbers

Tuples = Int[np.ndarray, "count m"]
_BLOCK_TUPLES, _BLOCK_ENTRIES = 2**17, 2**21


class Tile(NamedTuple):
    """A rectangle of tuples. Those on one line share their first row, and so their mask bit.

    `where` tells a route which tuples these are. Entries that are not `valid` are padding.
    """

    first: Int[np.ndarray, " lines"]
    valid: Bool[np.ndarray, "lines width"]
    where: PyTree


def _blocks(count: int, m: int) -> Iterator[Int[np.ndarray, " block"]]:
    step = min(_BLOCK_TUPLES, max(_BLOCK_ENTRIES // m, 1))
    return (np.arange(start, min(start + step, count)) for start in range(0, count, step))


def all_tuples(n: int, m: int) -> Iterator[Tuples]:
    """Every ordered tuple of m distinct rows, in lexicographic order."""
    for index in _blocks(math.perm(n, m), m):
        rows = np.empty((m, len(index)), np.int32)
        for place in reversed(range(m)):
            index, rows[place] = np.divmod(index, n - place)
            rows[place + 1 :] += rows[place + 1 :] >= rows[place]
        yield rows.T


def _distinct(rng: np.random.Generator, count: int, size: int, length: int) -> Tuples:
    """Uniform sequences of `length` distinct numbers below `size`."""
    if 4 * length > size:
        return rng.permuted(np.tile(np.arange(size, dtype=np.int32), (count, 1)), axis=1)[:, :length]
    # Redrawing repeats treats all numbers alike, so every set is equally likely.
    chosen = rng.integers(size, size=(count, length), dtype=np.int32)
    while True:
        chosen.sort(1)
        repeats = chosen[:, 1:] == chosen[:, :-1]
        if not repeats.any():
            return rng.permuted(chosen, axis=1)
        chosen[:, 1:][repeats] = rng.integers(size, size=repeats.sum())


def sample_tuples(rng: np.random.Generator, n: int, m: int, count: int) -> Iterator[Tuples]:
    """`count` uniform tuples, spread as evenly as possible over first rows."""
    each = np.full(n, count // n)
    each[rng.choice(n, count % n, replace=False)] += 1
    ends = each.cumsum()
    for index in _blocks(count, m):
        first = ends.searchsorted(index, "right").astype(np.int32)[:, None]
        others = _distinct(rng, len(index), n - 1, m - 1)
        yield np.hstack([first, others + (others >= first)])


def at_most(rng: np.random.Generator, n: int, m: int, count: int) -> Tuples:
    """All tuples if there are at most `count`, else a sample of that many."""
    blocks = all_tuples(n, m) if math.perm(n, m) <= count else sample_tuples(rng, n, m, count)
    return np.concatenate(list(blocks))


def checked_list(value: Any, n: int, m: int) -> Tuples:
    """A user's list of tuples, sorted by first row."""
    tuples = as_numbers(value, "tuples")
    if tuples.ndim != 2 or tuples.shape[1] != m or not len(tuples) or tuples.dtype.kind not in "iu":
        raise ValueError(
            f"tuples must be 'auto', 'all', a count, or integers of shape (count, {m}), but is an array "
            f"of {tuples.dtype} with shape {tuples.shape}."
        )
    ordered = np.sort(tuples, 1)
    wrong = (ordered[:, 0] < 0) | (ordered[:, -1] >= n) | (ordered[:, 1:] == ordered[:, :-1]).any(1)
    if wrong.any():
        raise ValueError(f"A tuple needs distinct rows from 0 to {n - 1}, but one is {tuples[wrong][0]}.")
    return tuples[tuples[:, 0].argsort(kind="stable")].astype(np.int32)


def tile(blocks: Iterable[Tuples], lines: int, width: int) -> Iterator[Tile]:
    """Lays out tuples that come sorted by first row, keeping their order. `where` is the tuples."""
    for tuples in blocks:
        first = tuples[:, 0]
        place = (np.arange(len(first)) - first.searchsorted(first)) % width
        line = (place == 0).cumsum() - 1
        heads = tuples[place == 0]
        # Padding repeats real tuples, so a loss is never evaluated on anything else.
        heads = np.concatenate([heads, np.repeat(heads[:1], -len(heads) % lines, 0)])
        padded = np.repeat(heads[:, None], width, 1)
        valid = np.zeros(padded.shape[:2], bool)
        padded[line, place], valid[line, place] = tuples, True
        for start in range(0, len(heads), lines):
            part = slice(start, start + lines)
            yield Tile(heads[part, 0], valid[part], padded[part])
