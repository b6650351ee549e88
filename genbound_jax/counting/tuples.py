"""Streams of tuples (all, a uniform sample or a list), and their arrangement into tiles."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Int, PyTree

from genbound_jax.design import Key, branch
from genbound_jax.support.arrays import AnyArray, ArrayInput, as_numbers, check_count, check_m, namespace

Tuples = Int[np.ndarray, "count m"]
_BLOCK_TUPLES, _BLOCK_ENTRIES = 2**17, 2**21


class Tile(NamedTuple):
    """A rectangle of tuples. Those on one line share their first row, and so their mask bit.

    `where` tells a route which tuples these are. Entries that are not `valid` are padding. With `repeats`,
    each line counts that many times.
    """

    first: Int[AnyArray, " lines"]
    valid: Bool[AnyArray, "lines width"]
    where: PyTree
    repeats: Int[np.ndarray, " lines"] | None = None


def _blocks(count: int, m: int) -> Iterator[Int[np.ndarray, " block"]]:
    step = min(_BLOCK_TUPLES, max(_BLOCK_ENTRIES // m, 1))
    return (np.arange(start, min(start + step, count)) for start in range(0, count, step))


def _rows_of(digits: Sequence[Int[AnyArray, "*batch"]]) -> Int[np.ndarray, "*batch m"]:
    """The tuples whose j-th row is the digits[j]-th of the rows that are still unused."""
    xp = namespace(*digits)
    rows = digits[-1][None]
    for digit in reversed(digits[:-1]):
        rows = xp.concatenate([digit[None], rows + (rows >= digit)])
    return xp.moveaxis(rows, 0, -1)


def tuples_at(
    first: Int[AnyArray, "*batch"], tail: Int[AnyArray, "*batch"], n: int, m: int
) -> Int[np.ndarray, "*batch m"]:
    """Of the tuples that start with the row `first`, the one at place `tail` in lexicographic order."""
    digits = []
    for place in range(m - 1, 0, -1):
        tail, digit = divmod(tail, n - place)
        digits.append(digit.astype(np.int32))
    return _rows_of([first.astype(np.int32), *reversed(digits)])


def all_tuples(n: int, m: int) -> Iterator[Tuples]:
    """Every ordered tuple of m distinct rows, in lexicographic order."""
    for index in _blocks(math.perm(n, m), m):
        first, tail = np.divmod(index, math.perm(n - 1, m - 1))
        yield tuples_at(first, tail, n, m)


def rotations(n: int) -> Iterator[Tuples]:
    """For each row, one tuple of all n rows that starts with it."""
    for first in _blocks(n, n):
        yield ((first[:, None] + np.arange(n)) % n).astype(np.int32)


def sample_traced_tuples(key: Key, *, n: int, m: int, count: int) -> Int[Array, "count m"]:
    """Draws tuples of distinct rows, for the `tuples` of `gb.functional.estimate`.

    Each is uniform over all tuples, and their first rows are spread as evenly as possible.

    Args:
        key: a JAX key or an integer seed. It may be traced.
        n: the number of rows of a supersample.
        m: the number of rows in a tuple.
        count: the number of tuples.

    Returns:
        Rows from 0 to n - 1, with shape (count, m).

    >>> sample_traced_tuples(0, n=100, m=3, count=1000).shape
    (1000, 3)
    """
    for name, value in (("n", n), ("m", m), ("count", count)):
        check_count(name, value, 1)
    check_m(m, n)
    first_key, other_key = jax.random.split(branch(key, "tuples"))
    first = jax.random.permutation(first_key, n)[np.arange(count) % n]
    unused = n - np.arange(1, m)[:, None]
    others = jax.random.randint(other_key, (m - 1, count), 0, unused)
    return jax.numpy.asarray(_rows_of([first, *others]), np.int32)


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


def all_or_sample(rng: np.random.Generator, n: int, m: int, count: int) -> Iterator[Tuples]:
    """All tuples if there are at most `count`, else a sample of that many."""
    return all_tuples(n, m) if math.perm(n, m) <= count else sample_tuples(rng, n, m, count)


def at_most(rng: np.random.Generator, n: int, m: int, count: int) -> Tuples:
    """The same as one array."""
    return np.concatenate(list(all_or_sample(rng, n, m, count)))


def as_tuples(value: ArrayInput, m: int) -> Tuples:
    """A user's list of tuples, of the right shape and type."""
    tuples = as_numbers(value, "tuples")
    if tuples.ndim != 2 or tuples.shape[1] != m or not len(tuples) or tuples.dtype.kind not in "iu":
        raise ValueError(
            f"tuples must be 'auto', 'all', a count, or integers of shape (count, {m}), but is an array "
            f"of {tuples.dtype} with shape {tuples.shape}."
        )
    return tuples


def are_tuples(tuples: Tuples, n: int) -> Bool[np.ndarray, " count"]:
    """Which lines hold distinct rows from 0 to n - 1."""
    ordered = namespace(tuples).sort(tuples, 1)
    distinct = (ordered[:, 1:] != ordered[:, :-1]).all(1)
    return distinct & (ordered[:, 0] >= 0) & (ordered[:, -1] < n)


def tile(blocks: Iterable[Tuples], lines: int, width: int) -> Iterator[Tile]:
    """Lays out tuples that come sorted by first row, keeping their order. `where` is the tuples."""
    for tuples in blocks:
        first = tuples[:, 0]
        place_in_row = np.arange(len(first)) - first.searchsorted(first)
        place = place_in_row % width
        line = (place == 0).cumsum() - 1
        heads = tuples[place == 0]
        # Padding repeats real tuples, so a loss is never evaluated on anything else.
        heads = np.concatenate([heads, np.repeat(heads[:1], -len(heads) % lines, 0)])
        padded = np.repeat(heads[:, None], width, 1)
        valid = np.zeros(padded.shape[:2], bool)
        padded[line, place] = tuples
        valid[line, place] = True
        for start in range(0, len(heads), lines):
            part = slice(start, start + lines)
            yield Tile(heads[part, 0], valid[part], padded[part])
