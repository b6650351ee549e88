"""Faster routes over all tuples for the thresholded losses. Each uses a symmetry and fetches no tuple."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Int, UInt32

from genbound_jax import devices
from genbound_jax.counting.packing import pack_runs, word_shape
from genbound_jax.counting.source import ResidentRoute, Shortcut, Source
from genbound_jax.counting.tuples import Tile, Tiling
from genbound_jax.losses.halves import Halves
from genbound_jax.losses.similarity import all_similarities, similarity
from genbound_jax.support.arrays import power_of_two, round_up

# The sets of tail rows in one upload.
_MOST_SETS = 2**18
# The lines and width of the tiles that all small problems share.
_SMALL_TILE = 64, 128


def _words(source: Source) -> int:
    """How many words of 32 bits hold one tuple's losses in all runs."""
    return source.k1 * word_shape(source.k2)[0]


def _packed(
    losses: Callable[[Array, Array], Array], halves: Halves, k1: int
) -> UInt32[Array, "words roles ..."]:
    """`losses(run, role)` of all runs as words. One model has only one half."""
    runs, roles = halves.threshold.shape
    if roles == 1:
        return losses(jnp.int32(0), jnp.int32(0)).astype(np.uint32)[None, None]
    return pack_runs(losses, k1, runs // k1)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _PairBlock:
    """One block of the similarity matrix, followed by its transpose."""

    k1: int
    size: int

    def _rows(self, halves: Halves, run: Array, role: Array, start: Array) -> Halves:
        """`size` rows of one half of one run."""

        def cut(leaf: Array) -> Array:
            corner = jnp.array([run, role, start, *[0] * (leaf.ndim - 3)], jnp.int32)
            return jax.lax.dynamic_slice(leaf, corner, (1, 1, self.size, *leaf.shape[3:]))[0, 0]

        return jax.tree.map(cut, halves._replace(threshold=None))

    def __call__(self, halves: Halves, starts: Int[Array, " 2"]) -> UInt32[Array, "words 2 2*size size"]:
        def losses(run: Int[Array, ""], role: Int[Array, ""]) -> Bool[Array, "size size"]:
            a, b = (self._rows(halves, run, role, start) for start in starts)
            scores = all_similarities(a.outputs, b.outputs, halves.options)
            passes = scores >= halves.threshold[run, role]
            related = a.labels[:, None] == b.labels
            wrong = passes ^ related
            return wrong if a.broken is None else wrong | a.broken[:, None] | b.broken

        words = _packed(losses, halves, self.k1)
        return jnp.concatenate([words, words.swapaxes(2, 3)], 2)

    def tile(self, n: Int[Array, ""], corners: Int[Array, "blocks 2"], number: Int[Array, ""]) -> Tile:
        """The pairs (a, b) of one block with a < b, followed by the pairs (b, a)."""
        a, b = corners[number, :, None] + np.arange(self.size)
        upper = (a[:, None] < b) & (b < n)
        lower = (a < b[:, None]) & (b[:, None] < n)
        first_rows = jnp.concatenate([a, b]).clip(max=n - 1)
        return Tile(first_rows, jnp.vstack([upper, lower]), corners[number])


def all_pairs(source: Source, halves: Halves) -> Shortcut:
    """Blocks on and above the diagonal only: (i, j) and (j, i) have one loss, though different mask bits."""
    n = source.n
    rows, d = halves.outputs.shape[2:]
    has_few_runs = _words(source) <= (8 if devices.on_cpu() else 64)
    size = 512 if rows % 512 == 0 and has_few_runs else 128
    block = _PairBlock(source.k1, size)
    corners = size * np.transpose(np.triu_indices(math.ceil(n / size))).astype(np.int32)
    tiling = Tiling(len(corners), Partial(_PairBlock.tile, block, np.int32(n), corners))
    route = ResidentRoute(lambda: [tiling], Partial(block, halves), 2 * size**2)
    return Shortcut(route, nanoseconds=0.5 + d / 60)


def _divide(top: Int[Array, ""], bottom: Int[Array, ""]) -> tuple[Int[Array, ""], Int[Array, ""]]:
    """`divmod` of positive numbers, without the kernels that it compiles for signs."""
    return jax.lax.div(top, bottom), jax.lax.rem(top, bottom)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _TailBlock:
    """One first row, some second rows and some tails (rows 3 to m). The score is an outer difference."""

    k1: int
    lines: int
    quadruplet: bool

    def __call__(
        self, halves: Halves, where: tuple[Array, Array, Array, Array]
    ) -> UInt32[Array, "words 2 seconds tails"]:
        first, seconds, tails, copies = where

        def losses(run: Int[Array, ""], role: Int[Array, ""]) -> Bool[Array, "seconds tails"]:
            vectors, labels, broken, threshold, options = halves.take(run, role)
            near = all_similarities(vectors, vectors[first], options)
            same = labels == labels[first]
            far = near[tails].sum(0) / copies
            apart = ~same[tails].any(0)
            if self.quadruplet:
                far = similarity(vectors[tails[0]], vectors[tails[1]], options)
                apart &= labels[tails[0]] != labels[tails[1]]
            passes = near[seconds, None] - far >= threshold
            wrong = passes ^ (same[seconds, None] & apart)
            if broken is None:
                return wrong
            return wrong | broken[first] | broken[seconds, None] | broken[tails].any(0)

        return _packed(losses, halves, self.k1)

    def tile(
        self, sizes: Int[Array, " 3"], sets: Int[Array, "blocks width length"], number: Int[Array, ""]
    ) -> Tile:
        """The `sizes` are n, the number of sets that are real, and how often a set lists each of its rows."""
        n, count, copies = sizes
        width = sets.shape[1]
        rest, part = _divide(number, jax.lax.div(n + self.lines - 1, np.int32(self.lines)))
        block, first = _divide(rest, n)
        seconds, tails = part * self.lines + jnp.arange(self.lines), sets[block].T
        good_tails = (block * width + np.arange(width) < count) & (tails != first).all(0)
        good_seconds = (seconds < n) & (seconds != first)
        apart = (tails[:, None] != seconds[:, None]).all(0)
        valid = good_seconds[:, None] & good_tails & apart
        return Tile(jnp.full(self.lines, first), valid, (first, seconds.clip(max=n - 1), tails, copies))


def _even_part(total: int, most: int, multiple: int) -> int:
    """The size of the fewest equal parts of about `most` or less, rounded up to a multiple."""
    parts = math.ceil(total / most)
    return round_up(math.ceil(total / parts), multiple)


def all_tails(source: Source, halves: Halves, *, quadruplet: bool = False) -> Shortcut:
    """Each set of tail rows once: its (m - 2)! orders have one loss and one mask bit."""
    n, length = source.n, source.m - 2
    count = math.comb(n, length)
    most = max(2**14 // max(_words(source), 8), 32)
    # A small problem takes longer to compile than to count, so it is padded to a shape that others share.
    small = n <= 128 and n * count <= 2**17 and most >= 128
    lines, width = _SMALL_TILE if small else (_even_part(n, 128, 8), _even_part(count, most, 32))
    copies = 2 if small and length == 1 else 1  # Triplets then have the program of m = 4.

    block = _TailBlock(source.k1, lines, quadruplet)
    blocks = min(max(power_of_two(count / width), 16), _MOST_SETS // width)

    def tilings() -> Iterator[Tiling]:
        remaining = itertools.combinations(range(n), length)
        while some := list(itertools.islice(remaining, blocks * width)):
            sets = np.resize(np.array(some, np.int32), (blocks, width, length)).repeat(copies, -1)
            tiles = math.ceil(len(some) / width) * n * math.ceil(n / lines)
            sizes = np.array([n, len(some), copies], np.int32)
            yield Tiling(tiles, Partial(_TailBlock.tile, block, sizes, sets))

    route = ResidentRoute(tilings, Partial(block, halves), lines * width)
    nanoseconds = 0.6 + (halves.outputs.shape[-1] / lines if quadruplet else 0)
    return Shortcut(route, nanoseconds, math.factorial(length))
