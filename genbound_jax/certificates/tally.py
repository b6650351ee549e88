"""One pass over the tuples, which leaves a histogram of their losses and says how far they overlap.

With two models A and B, the loss that is counted is (1 + A - B) / 2, which lies in [0, 1] too.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Float, Int

from genbound_jax.certificates.confidence import Histogram, Influence, influence_of
from genbound_jax.counting.fold import TileSummary, summaries
from genbound_jax.counting.source import ResidentRoute, Source
from genbound_jax.counting.tuples import Tile, Tuples

# The steps between the histogram's levels. It is even, so that 1/2 is a level.
_STEPS = 1024


class Tally(NamedTuple):
    """What a bound needs of some tuples.

    Attributes:
        losses: their histogram.
        tuples: T, their number.
        most_shared: D, the most of them that hold any one sample or group.
        is_boolean: the losses were 0/1 by their type, and not merely in the values that were seen.
        clipped: the share of the losses that lay outside their range, over both models if there are two.
        influence: for the approximate interval.
        sampled: they were some random rounds, and not all tuples.
    """

    losses: Histogram
    tuples: int
    most_shared: int
    is_boolean: bool
    clipped: float = 0.0
    influence: Influence | None = None
    sampled: bool = False


def _split(losses: Float[np.ndarray, " count"]) -> Float[np.ndarray, " levels"]:
    """Shares each loss linearly between its two nearest levels, which keeps the mean."""
    places = losses * _STEPS
    below = np.minimum(places.astype(int), _STEPS - 1)
    upper_share = places - below
    return np.bincount(below, 1 - upper_share, _STEPS + 1) + np.bincount(below + 1, upper_share, _STEPS + 1)


def _valid(models: Sequence[Source], tuples: Tuples) -> Tuples:
    first, *others = (
        model.validity.shares(tuples) > 0 if model.validity else np.ones(len(tuples), bool)
        for model in models
    )
    if any((first != other).any() for other in others):
        raise ValueError("Two models must be compared on the same tuples. Give both the same `where`.")
    return tuples[first]


def units_in(
    members: Int[np.ndarray, "count m"],
) -> tuple[Int[np.ndarray, " held"], Int[np.ndarray, " held"]]:
    """Each tuple's number beside each different unit, a sample or group, that it holds.

    >>> [each.tolist() for each in units_in(np.array([[4, 4], [4, 5]]))]
    [[0, 1, 1], [4, 4, 5]]
    """
    ordered = np.sort(members, axis=1)
    is_new = np.diff(ordered, axis=1, prepend=-1) != 0
    return is_new.nonzero()[0], ordered[is_new]


def tally_listed(
    models: Sequence[Source],
    blocks: Iterable[Tuples],
    units: Int[np.ndarray, " n"],
    *,
    sampled: bool,
    enough: float = math.inf,
) -> Tally:
    """Counts whole blocks of tuples until `enough` were valid. `units` numbers each sample's group."""
    counts = np.zeros(_STEPS + 1)
    shared = np.zeros(units.max() + 1, np.int64)
    totals = np.zeros(len(shared))
    total, outside, is_boolean = 0, 0, False
    for block in blocks:
        tuples = _valid(models, block)
        if not len(tuples):
            continue
        of_models = np.stack([model.unclipped(tuples)[0, 0, 0] for model in models])
        is_boolean = of_models.dtype == bool and len(models) == 1
        outside += int(np.count_nonzero((of_models < 0) | (of_models > 1)))
        first, *others = of_models.astype(float).clip(0, 1)
        losses = (1 + first - others[0]) / 2 if others else first
        counts += _split(losses)
        holders, held = units_in(units[tuples])
        shared += np.bincount(held, minlength=len(shared))
        totals += np.bincount(held, losses[holders], len(shared))
        total += len(tuples)
        if total >= enough:
            break
    if not total:
        raise ValueError("No tuple of these samples is valid. Check the labels and `where`.")
    clipped = outside / (total * len(models))
    influence = influence_of(Histogram(counts), totals, shared, in_rounds=sampled)
    return Tally(Histogram(counts), total, int(shared.max()), is_boolean, clipped, influence, sampled)


def _count_tile(losses_of_models: tuple[Partial, ...], tile: Tile) -> TileSummary:
    """The tuples of a tile, those that only the first model gets wrong, and those that only the second."""
    first, *others = (losses(tile.where)[0, 0] & 1 == 1 for losses in losses_of_models)
    second = others[0] if others else jnp.zeros_like(first)
    kinds = tile.valid, tile.valid & first & ~second, tile.valid & second & ~first
    return TileSummary(jnp.stack([kind.sum() for kind in kinds]), peaks=jnp.zeros(1, jnp.float32))


def tally_all(routes: Sequence[ResidentRoute], units: Int[np.ndarray, " n"], m: int) -> Tally:
    """Counts all tuples of a loss with a threshold, by the route that takes blocks of similarities."""
    count_tile = Partial(_count_tile, tuple(route.losses for route in routes))
    sums = np.sum([found.sums for found in summaries(routes[0], count_tile, len(routes))], 0)
    counted, only_first, only_second = sums
    if len(routes) == 1:
        counts = np.array([counted - only_first, only_first], float)
    else:
        counts = np.array([only_second, counted - only_first - only_second, only_first], float)
    n, largest_group = len(units), int(np.bincount(units).max())
    most_shared = math.perm(n, m) - math.perm(n - largest_group, m)
    return Tally(Histogram(counts), math.perm(n, m), most_shared, is_boolean=len(routes) == 1)
