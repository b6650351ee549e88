"""Finding the tuples that are valid in some run, which may be a few in a thousand, before any is counted."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from genbound_jax.counting.tuples import Tile, Tuples, all_or_sample, tile

# From tuples to the share of all halves in which each is valid.
ValidShares = Callable[[Tuples], Float[np.ndarray, " count"]]
_BATCH_ENTRIES = 2**18
_ENOUGH = 200
_MOST_ENTRIES = 2**27
NONE_VALID = (
    "None of the tuples that were tried is valid in any run, so there is no risk to measure. "
    "Check `where` and the labels, or raise n or `tuples`."
)


class ValidRates(NamedTuple):
    """Of all tuples, the share that is valid in an average half, and that which is valid in any."""

    valid: float = 1.0
    ever_valid: float = 1.0


def estimate_shares(valid_shares: ValidShares, n: int, m: int, everything: int) -> ValidRates:
    """From ever larger samples, until enough valid tuples were seen. No seed of the user's moves it."""
    rng = np.random.default_rng(0)
    most = min(everything, _MOST_ENTRIES // m)
    count = min(2**12, most)
    while True:
        valid, ever_valid = 0.0, 0
        for block in all_or_sample(rng, n, m, count):
            shares = valid_shares(block)
            valid += float(shares.sum(dtype=float))
            ever_valid += int(np.count_nonzero(shares))
        if ever_valid >= _ENOUGH or count == most:
            break
        count = min(8 * count, most)
    if not ever_valid:
        raise ValueError(NONE_VALID)
    return ValidRates(valid / count, ever_valid / count)


def ever_valid(valid_shares: ValidShares, rng: np.random.Generator, n: int, m: int, count: int) -> Tuples:
    """Of `count` uniform tuples, or of all, those that are valid in some run."""
    return np.concatenate([block[valid_shares(block) > 0] for block in all_or_sample(rng, n, m, count)])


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
            if sum(part.size for part in waiting) >= _BATCH_ENTRIES:  # Few tuples would leave tiles empty.
                yield np.concatenate(waiting)
                waiting.clear()
        if waiting:
            yield np.concatenate(waiting)

    for each in tile(kept(), lines, width):
        yield each._replace(repeats=np.ones(lines, np.int64))
    for each in tile([np.concatenate(stand_ins)], lines, width):
        yield each._replace(repeats=skipped[each.first])
