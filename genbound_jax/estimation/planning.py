"""Choosing the tuples and the route. Costs are fixed figures, so the choice never depends on the machine."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from genbound_jax import devices
from genbound_jax.arrays import check_choice, check_count, power_of_two
from genbound_jax.estimation import tuples as streams
from genbound_jax.estimation.source import Route, Source

# In nanoseconds of one core.
_QUICK, _PATIENT, _LIMIT, _PER_TABLE = 2e9, 4e10, 2e13, 40.0
# On less work than this a shortcut saves less than it takes to compile.
SHORTCUT_FROM = 1e9


class Plan(NamedTuple):
    """The route over `size` tuples. `sampled` says that they were drawn at random."""

    route: Route
    size: int
    sampled: bool = False


def _sample_size(source: Source, nanoseconds: float) -> int:
    """Enough for an error near 0.001 and for 16 tuples a row, unless that takes too long."""
    wanted = source.n * max(16, power_of_two(2**16 / source.n))
    return min(wanted, max(2**13, int(_PATIENT / nanoseconds)))


def _check_work(amount: int, nanoseconds: float, n: int, m: int, runs: int) -> None:
    if amount > _LIMIT * (1 if devices.on_cpu() else 30) / nanoseconds:
        raise ValueError(
            f"About 10^{math.log10(amount):.0f} tuples of m = {m} from n = {n} in {runs} runs are too many "
            "to count. Sample instead: --tuples auto, or a count such as --tuples 1000000."
        )


def check_exhaustive(n: int, m: int, runs: int) -> None:
    """Refuses, before any training, all tuples where even the fastest route could not finish."""
    _check_work(
        math.perm(n, m), (0.5 * runs + _PER_TABLE) / math.factorial(min(max(m - 2, 0), 20)), n, m, runs
    )


def plan(source: Source, tuples: Any, seed: int, *, wide: bool) -> Plan:
    """Resolves "auto", "all", a count or a checked list. `wide` terms need the general route."""
    n, m, runs = source.n, source.m, source.k1 * source.k2
    if isinstance(tuples, np.ndarray):
        return Plan(source.route([tuples], len(tuples)), len(tuples))
    if isinstance(tuples, str):
        check_choice("tuples", tuples, ("auto", "all"))
    else:
        check_count("The number of tuples", tuples, 1)
    everything, counting = math.perm(n, m), source.k1 * _PER_TABLE
    general = runs * (source.nanoseconds * (1 + 2**m) + 100 if wide else source.nanoseconds) + counting
    shortcut = source.shortcut() if SHORTCUT_FROM / general < everything < 2**62 and not wide else None
    each = (runs * shortcut.nanoseconds + counting) / shortcut.multiplicity if shortcut else general
    if tuples == "auto":
        tuples = "all" if everything <= _QUICK / each else _sample_size(source, general)
    exhaustive = tuples == "all" or tuples >= everything
    amount, cost = (everything, each) if exhaustive else (tuples, general)
    _check_work(amount, cost, n, m, runs)
    if exhaustive:
        return Plan(
            shortcut.route if shortcut else source.route(streams.all_tuples(n, m), everything), everything
        )
    sample = streams.sample_tuples(np.random.default_rng([seed, 0]), n, m, tuples)
    return Plan(source.route(sample, tuples), int(tuples), sampled=True)
