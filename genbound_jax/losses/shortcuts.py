"""Faster routes over all tuples for the thresholded losses. Each uses a symmetry and fetches no tuple."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, UInt32

from genbound_jax import devices
from genbound_jax.arrays import round_up
from genbound_jax.counting.packing import pack_runs, word_shape
from genbound_jax.counting.source import Route, Shortcut, Source
from genbound_jax.counting.tuples import Tile
from genbound_jax.losses.halves import Halves
from genbound_jax.losses.similarity import all_similarities, similarity


def _words(source: Source) -> int:
    return source.k1 * word_shape(source.k2)[0]


@dataclasses.dataclass(frozen=True)
class _PairBlock:
    """One block of the similarity matrix, followed by its transpose."""

    k1: int
    k2: int
    size: int

    def _rows(self, half: Halves, start: Int[Array, ""]) -> Halves:
        return jax.tree.map(lambda leaf: jax.lax.dynamic_slice_in_dim(leaf, start, self.size), half)

    def __call__(self, halves: Halves, starts: Int[Array, " 2"]) -> UInt32[Array, "words 2 2*size size"]:
        def losses(role: int, run: Int[Array, ""]) -> Bool[Array, "size size"]:
            half = halves._replace(threshold=None).take(run, role)
            a, b = self._rows(half, starts[0]), self._rows(half, starts[1])
            scores = all_similarities(a.outputs, b.outputs, halves.options.distance)
            wrong = (scores >= halves.threshold[run, role]) ^ (a.labels[:, None] == b.labels)
            return wrong if a.broken is None else wrong | a.broken[:, None] | b.broken

        words = jnp.stack(
            [pack_runs(functools.partial(losses, role), self.k1, self.k2) for role in (0, 1)], 1
        )
        return jnp.concatenate([words, words.swapaxes(2, 3)], 2)


def all_pairs(source: Source, halves: Halves) -> Shortcut:
    """Blocks on and above the diagonal only: (i, j) and (j, i) have one loss, though different mask bits."""
    n = source.n
    rows, d = halves.outputs.shape[2:]
    size = 512 if rows % 512 == 0 and _words(source) <= 8 else 128

    def tiles() -> Iterator[Tile]:
        for starts in itertools.combinations_with_replacement(range(0, n, size), 2):
            a, b = (start + np.arange(size) for start in starts)
            upper = (a[:, None] < b) & (b < n)
            first = np.minimum(np.concatenate([a, b]), n - 1)
            yield Tile(first, np.vstack([upper, upper.T]), np.array(starts))

    kernel = _PairBlock(source.k1, source.k2, size)
    return Shortcut(Route(tiles, functools.partial(devices.spread, kernel, halves)), 0.5 + d / 60)


@dataclasses.dataclass(frozen=True)
class _TailBlock:
    """One first row, some second rows and some tails (rows 3 to m). The score is an outer difference."""

    k1: int
    k2: int
    quadruplet: bool

    def __call__(
        self, halves: Halves, where: tuple[Array, Array, Array]
    ) -> UInt32[Array, "words 2 seconds tails"]:
        first, seconds, tails = where

        def losses(role: int, run: Int[Array, ""]) -> Bool[Array, "seconds tails"]:
            vectors, labels, broken, threshold, options = halves.take(run, role)
            near = all_similarities(vectors, vectors[first], options.distance)
            same = labels == labels[first]
            far = near[tails].sum(0)
            apart = ~same[tails].any(0)
            if self.quadruplet:
                far = similarity(vectors[tails[0]], vectors[tails[1]], options.distance)
                apart &= labels[tails[0]] != labels[tails[1]]
            passes = near[seconds, None] - far >= threshold
            wrong = passes ^ (same[seconds, None] & apart)
            if broken is None:
                return wrong
            return wrong | broken[first] | broken[seconds, None] | broken[tails].any(0)

        return jnp.stack([pack_runs(functools.partial(losses, role), self.k1, self.k2) for role in (0, 1)], 1)


def _even_part(total: int, most: int, multiple: int) -> int:
    return round_up(math.ceil(total / math.ceil(total / most)), multiple)


def all_tails(source: Source, halves: Halves, *, quadruplet: bool = False) -> Shortcut:
    """Each set of tail rows once: its (m - 2)! orders have one loss and one mask bit."""
    n, length = source.n, source.m - 2
    count = math.comb(n, length)
    most = max(2**14 // max(_words(source), 8), 32)
    # A small problem takes longer to compile than to count, so it is padded to a shape that others share.
    small = n <= 128 and n * count <= 2**17 and most >= 128
    lines = _even_part(n, 128, 64 if small else 8)
    width = _even_part(count, most, 128 if small else 32)

    def tiles() -> Iterator[Tile]:
        sets = itertools.combinations(range(n), length)
        while block := list(itertools.islice(sets, width)):
            tails = np.resize(np.array(block, np.int32), (width, length)).T
            unused = np.zeros((n + lines, width), bool)
            unused[:n, : len(block)] = True
            unused[tails, np.arange(width)] = False
            for first, start in itertools.product(range(n), range(0, n, lines)):
                seconds = start + np.arange(lines)
                valid = unused[seconds] & unused[first] & (seconds != first)[:, None]
                if valid.any():
                    yield Tile(np.full(lines, first), valid, (first, np.minimum(seconds, n - 1), tails))

    kernel = _TailBlock(source.k1, source.k2, quadruplet)
    route = Route(tiles, functools.partial(devices.spread, kernel, halves))
    nanoseconds = 0.6 + (halves.outputs.shape[-1] / lines if quadruplet else 0)
    return Shortcut(route, nanoseconds, math.factorial(length))
