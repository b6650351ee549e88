"""Streams of tuples (all, a uniform sample or a list), and their arrangement into tiles.

The host lays out any stream. A device makes tiles by itself, each from its number.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, Int, PyTree

from genbound_jax.design import Key, branch
from genbound_jax.support.arrays import AnyArray, check_count, check_m, namespace

Tuples = Int[np.ndarray, "count m"]
# From tuples to the share of all halves in which each is valid.
ValidShares = Callable[[Tuples], Float[np.ndarray, " count"]]
_BLOCK_TUPLES, _BLOCK_ENTRIES = 2**17, 2**21
_SCREENED_ENTRIES = 2**18
_MOST_NUMBERS = 2**29  # Tiles, and the tuples that start with one row, are numbered in 32 bits.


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


def _tuples_at(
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
        yield _tuples_at(first, tail, n, m)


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
    return jnp.asarray(_rows_of([first, *others]), np.int32)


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


def screened_tiles(
    valid_shares: ValidShares, blocks: Iterable[Tuples], n: int, lines: int, width: int
) -> Iterator[Tile]:
    """Tiles of the tuples that are valid in some run, and then of stand-ins for all others.

    Those others have the loss 0 in every run, so all of them that start with one row have one count table.
    One of them is counted, and its line repeated.
    """
    skipped = np.zeros(n, np.int64)
    stand_ins: list[Tuples] = []
    waiting: list[Tuples] = []

    def kept() -> Iterator[Tuples]:
        for block in blocks:
            is_kept = valid_shares(block) > 0
            waiting.append(block[is_kept])
            places = np.flatnonzero(~is_kept)
            rows, starts, counts = np.unique(block[places, 0], return_index=True, return_counts=True)
            stand_ins.append(block[places[starts[skipped[rows] == 0]]])
            skipped[rows] += counts
            if sum(part.size for part in waiting) >= _SCREENED_ENTRIES:  # Few tuples would leave tiles empty.
                yield np.concatenate(waiting)
                waiting.clear()
        if waiting:
            yield np.concatenate(waiting)

    yield from tile(kept(), lines, width)
    for each in tile([np.concatenate(stand_ins)], lines, width):
        yield each._replace(repeats=skipped[each.first])


class Tiling(NamedTuple):
    """So many tiles, and the function from a number below that to its `Tile`."""

    tiles: int
    tile: Partial


def _even_parts(total: int, most: int) -> tuple[int, int]:
    """The fewest parts of at most `most` that cover `total`, and their size."""
    parts = -(-total // most)
    return parts, -(-total // parts)


@dataclasses.dataclass(frozen=True)
class _EveryTuple:
    """A tile is some first rows, each followed by the same few of the orders of the other rows."""

    n: int
    m: int
    lines: int
    width: int

    def __call__(self, number: Int[Array, ""]) -> Tile:
        tails = math.perm(self.n - 1, self.m - 1)
        down, across = divmod(number, math.ceil(tails / self.width))
        first = down * self.lines + jnp.arange(self.lines)[:, None]
        tail = across * self.width + jnp.arange(self.width)
        valid = (first < self.n) & (tail < tails)
        # Padding repeats real tuples, so a loss is never evaluated on anything else.
        first, tail = jnp.broadcast_arrays(first.clip(max=self.n - 1), tail.clip(max=tails - 1))
        return Tile(first[:, 0], valid, _tuples_at(first, tail, self.n, self.m))


def tiling_of_all(n: int, m: int, size: int) -> Tiling | None:
    """All tuples in tiles of at most `size`, or None if they are too many to number."""
    tails = math.perm(n - 1, m - 1)
    if max(tails, n * tails // size) > _MOST_NUMBERS:
        return None
    across, width = _even_parts(tails, max(size // n, min(size, 32)))
    down, lines = _even_parts(n, size // width)
    return Tiling(down * across, Partial(_EveryTuple(n, m, lines, width)))


def tiling_of_list(tuples: Int[AnyArray, "count m"], size: int) -> Tiling:
    """Tuples in any order, one to a line."""
    count = len(tuples)
    tiles, lines = _even_parts(count, size)

    def tile(number: Int[Array, ""]) -> Tile:
        places = number * lines + jnp.arange(lines)[:, None]
        rows = jnp.asarray(tuples)[places.clip(max=count - 1)]
        return Tile(rows[:, 0, 0], places < count, rows)

    return Tiling(tiles, Partial(tile))
