"""The tuples on which a model is certified. They depend on sizes, labels and a seed, and never on losses."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from genbound_jax.counting.tuples import Tuples, all_tuples

# The rows of all tuples in one block.
_BLOCK_ROWS = 2**21


def _by_first_row(tuples: Tuples) -> Tuples:
    return tuples[tuples[:, 0].argsort(kind="stable")].astype(np.int32)


def every_tuple(n: int, m: int) -> Iterator[Tuples]:
    """All ordered tuples of m distinct samples, in blocks."""
    waiting: list[Tuples] = []
    for tuples in all_tuples(n, m):
        waiting.append(tuples)
        if len(waiting) * tuples.size >= _BLOCK_ROWS:
            yield np.concatenate(waiting)
            waiting = []
    if waiting:
        yield np.concatenate(waiting)


def rounds(rng: np.random.Generator, n: int, m: int, count: int) -> Iterator[Tuples]:
    """So many rounds, in blocks. A round shuffles the samples and cuts them into floor(n / m) tuples."""
    in_a_block = math.ceil(_BLOCK_ROWS / n)
    used = n - n % m
    for start in range(0, count, in_a_block):
        orders = np.tile(np.arange(n, dtype=np.int32), (min(in_a_block, count - start), 1))
        shuffled = rng.permuted(orders, axis=1)
        yield _by_first_row(shuffled[:, :used].reshape(-1, m))


def matchings(rng: np.random.Generator, is_positive: Bool[np.ndarray, " n"], count: int) -> Iterator[Tuples]:
    """So many rounds, in each of which every sample of the smaller class meets another one of the larger.

    No pair comes twice, so as many rounds as the larger class has samples give every pair of the two classes.
    """
    smaller, larger = sorted((np.flatnonzero(is_positive), np.flatnonzero(~is_positive)), key=len)
    shifts = rng.permutation(len(larger))[:count]
    in_a_block = math.ceil(_BLOCK_ROWS / (2 * len(smaller)))
    for start in range(0, len(shifts), in_a_block):
        places = np.arange(len(smaller))[:, None] + shifts[start : start + in_a_block]
        partners = larger[places % len(larger)]
        firsts = np.broadcast_to(smaller[:, None], partners.shape)
        yield np.stack([firsts.ravel(), partners.ravel()], 1).astype(np.int32)


def tuples_with_each(
    units: Int[np.ndarray, "count m"], size: int, weights: Float[np.ndarray, " count"] | None = None
) -> Shaped[np.ndarray, " size"]:
    """How many of the tuples hold each of `size` units, which are samples or groups, or their total weight.

    >>> tuples_with_each(np.array([[0, 0], [0, 1]]), 3).tolist()
    [2, 1, 0]
    """
    ordered = np.sort(units, axis=1)
    is_new = np.diff(ordered, axis=1, prepend=-1) != 0
    of_members = None if weights is None else np.repeat(weights, is_new.sum(1))
    return np.bincount(ordered[is_new], of_members, size)
