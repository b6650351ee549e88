"""Choosing the tuples and the route. Costs are fixed figures, so the choice never depends on the machine."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from genbound_jax import devices
from genbound_jax.counting import tuples as streams
from genbound_jax.counting.source import NONE_VALID, Route, Shortcut, Source
from genbound_jax.support.arrays import check_choice, check_count, power_of_two

# In nanoseconds of one core: work for which "auto" takes all tuples, the most that it spends on a sample,
# and the most that anyone is allowed to ask for.
_QUICK, _PATIENT, _LIMIT = 2e9, 4e10, 2e13
# In the same unit, the cost of one count table's terms, and that of drawing one row of a tuple.
_PER_TABLE, _PER_ROW_DRAWN = 40.0, 40.0
# An accelerator's memory is at most about this many times as fast as a core's: 3,000 GB/s against 10.
_CORES_IN_AN_ACCELERATOR = 300
# On less work than this a shortcut saves less than it takes to compile.
SHORTCUT_FROM = 1e9
# For a few tuples, the most rows that are looked through, and that are kept.
_PROBED_ROWS, _HELD_ROWS = 2**27, 2**23


class Plan(NamedTuple):
    """The route over `size` tuples, which may be `sampled` at random, or `listed` by the user."""

    route: Route
    size: int
    sampled: bool = False
    listed: streams.Tuples | None = None


def _to_draw(source: Source, valid: int) -> int:
    """How many tuples hold about so many valid ones, in an average half."""
    return math.ceil(valid / source.shares.valid) if source.validity else valid


def _sample_size(source: Source, nanoseconds: float) -> int:
    """Enough for an error near 0.001 and for 16 tuples a row, unless that takes too long."""
    per_row = max(16, power_of_two(2**16 / source.n))
    wanted = source.n * per_row
    # A tuple that is valid in a few of the runs says nearly as much as one that is valid in all.
    wanted = max(wanted, _to_draw(source, wanted // 2))
    affordable = max(2**13, int(_PATIENT / nanoseconds))
    return min(wanted, affordable)


def _check_work(amount: int, nanoseconds: float, n: int, m: int, runs: int) -> None:
    cores = 1 if devices.on_cpu() else _CORES_IN_AN_ACCELERATOR
    if amount > _LIMIT * cores / nanoseconds:
        raise ValueError(
            f"About 10^{math.log10(amount):.0f} tuples of m = {m} from n = {n} in {runs} runs are too many "
            "to count. Sample instead: `tuples='auto'`, or a count such as `tuples=1000000`."
        )


def check_exhaustive(n: int, m: int, runs: int) -> None:
    """Refuses, before any training, all tuples where even the fastest route could not finish."""
    orders = math.factorial(min(max(m - 2, 0), 20))
    _check_work(math.perm(n, m), (0.5 * runs + _PER_TABLE) / orders, n, m, runs)


def _nanoseconds(source: Source, each_run: float) -> float:
    """The cost of one tuple, in all runs."""
    counting = source.k1 * source.k2 * each_run + source.k1 * _PER_TABLE
    if source.validity is None:
        return counting
    screening = source.m * (_PER_ROW_DRAWN + source.k1 * source.k2)
    return screening + source.shares.ever_valid * counting


def _shortcut(source: Source, general: float) -> Shortcut | None:
    worthwhile = SHORTCUT_FROM / general < math.perm(source.n, source.m) < 2**62
    return source.shortcut() if worthwhile else None


def few_tuples(
    source: Source, listed: streams.Tuples | None, rng: np.random.Generator, size: int
) -> streams.Tuples:
    """At most `size` tuples that are valid in some run, sorted by first row.

    They are a uniform sample of the `listed` ones, or of all.
    """
    n, m, validity = source.n, source.m, source.validity
    if source.by_first_row:  # Each tuple holds all n rows.
        size = min(size, max(_HELD_ROWS // n, 256))
    if listed is None and source.by_first_row and n <= size:
        listed = np.concatenate(list(streams.rotations(n)))
    if listed is not None:
        found = listed if validity is None else listed[validity.shares(listed) > 0]
    elif validity is None:
        return streams.at_most(rng, n, m, size)
    else:
        drawn = min(math.ceil(size / source.shares.ever_valid), max(_PROBED_ROWS // m, size))
        blocks = streams.all_or_sample(rng, n, m, drawn)
        found = np.concatenate([block[validity.shares(block) > 0] for block in blocks])
    if not len(found):
        raise ValueError(NONE_VALID)
    kept = np.sort(rng.permutation(len(found))[:size])
    return found[kept]


def plan(source: Source, tuples: str | int | streams.Tuples, seed: int, *, wide: bool, levels: int) -> Plan:
    """The tuples to count, and the fastest route over them.

    Args:
        source: the loss.
        tuples: "auto", "all", a number of valid tuples to sample, or a list that is sorted by first row.
        seed: for a sample.
        wide: whether terms of all 2^m losses are wanted, which only a streamed route gives.
        levels: the number of levels that the losses are counted on.
    """
    if isinstance(tuples, np.ndarray):
        listed = tuples[:, : source.m]  # A part of a mixture with a smaller m takes their start.
        return Plan(source.route(lambda: [listed], len(listed), levels), len(listed), listed=listed)
    if isinstance(tuples, str):
        check_choice("tuples", tuples, ("auto", "all"))
    else:
        check_count("The number of tuples", tuples, 1)
    n, m, runs = source.n, source.m, source.k1 * source.k2
    everything = source.distinct_tuples

    # The cost of one tuple, on the general route and on the fastest.
    each_run = source.cost.nanoseconds * (1 + 2**m) + 100 if wide else source.cost.nanoseconds
    general = _nanoseconds(source, each_run)
    shortcut = None if wide else _shortcut(source, general)
    fastest = _nanoseconds(source, shortcut.nanoseconds) / shortcut.multiplicity if shortcut else general

    if not isinstance(tuples, str):
        count = _to_draw(source, int(tuples))
    elif tuples == "all" or source.by_first_row or everything <= _QUICK / fastest:
        count = everything
    else:
        count = _sample_size(source, general)

    if count >= everything:
        _check_work(everything, fastest, n, m, runs)
        if shortcut:
            return Plan(shortcut.route, everything)
        resident = None if wide else source.resident_route(levels)
        return Plan(resident or source.route(source.every_tuple, everything, levels), everything)
    _check_work(count, general, n, m, runs)

    def sample() -> Iterator[streams.Tuples]:
        return streams.sample_tuples(np.random.default_rng([seed, 0]), n, m, count)

    return Plan(source.route(sample, count, levels), count, sampled=True)
