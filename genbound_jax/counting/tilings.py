"""Tiles that a device makes by itself, each from its number."""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Int

from genbound_jax.counting.tuples import Tile, tuples_at
from genbound_jax.support.arrays import AnyArray

_MOST_NUMBERS = 2**29  # Tiles, and the tuples that start with one row, are numbered in 32 bits.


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
        return Tile(first[:, 0], valid, tuples_at(first, tail, self.n, self.m))


def every_tuple(n: int, m: int, size: int) -> Tiling | None:
    """All tuples in tiles of at most `size`, or None if they are too many to number."""
    tails = math.perm(n - 1, m - 1)
    if max(tails, n * tails // size) > _MOST_NUMBERS:
        return None
    across, width = _even_parts(tails, max(size // n, min(size, 32)))
    down, lines = _even_parts(n, size // width)
    return Tiling(down * across, Partial(_EveryTuple(n, m, lines, width)))


def listed(tuples: Int[AnyArray, "count m"], size: int) -> Tiling:
    """Tuples in any order, one to a line."""
    count = len(tuples)
    tiles, lines = _even_parts(count, size)

    def tile(number: Int[Array, ""]) -> Tile:
        places = number * lines + jnp.arange(lines)[:, None]
        rows = jnp.asarray(tuples)[places.clip(max=count - 1)]
        return Tile(rows[:, 0, 0], places < count, rows)

    return Tiling(tiles, Partial(tile))
