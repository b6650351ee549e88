"""Which tuples to count for one loss, how many independent samples they are worth, and which bound holds.

The tuples depend on sizes, labels and a seed, and never on losses.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from genbound_jax.certificates import confidence
from genbound_jax.certificates.tally import Tally, tally_all, tally_listed
from genbound_jax.counting.source import ResidentRoute, Source
from genbound_jax.counting.tuples import Tuples, all_tuples

# Fixed figures in nanoseconds of one core, so that the choice of tuples is the same on every machine.
_BUDGET, _LISTING = 4e9, 100.0
# A mean over this many tuples is within 0.001 of the mean over all.
_ENOUGH_TUPLES = 2**21
# The rows of all tuples in one block, and the most that are shuffled in search of valid tuples.
_BLOCK_ROWS, _MOST_ROWS = 2**21, 2**27
_TUPLES_FOR_A_VARIANCE, _MOST_ROUNDS_FOR_A_VARIANCE = 2**19, 1000


class HeldOut(NamedTuple):
    """What is known of the samples before any loss is seen.

    Attributes:
        units: the number of each sample's group, or of the sample itself if there are no groups.
        is_positive: for 1 - AUC with two classes, each sample's class.
        has_only_two_classes: whether the labels' type, or the user, rules out a third class that is rare.
    """

    units: Int[np.ndarray, " n"]
    is_positive: Bool[np.ndarray, " n"] | None
    has_only_two_classes: bool = False

    @property
    def is_grouped(self) -> bool:
        """Whether any two samples share a group."""
        return bool(self.units.max() + 1 < len(self.units))


class Evidence(NamedTuple):
    """The losses of one part of a mixture, and the bound that holds for them.

    Attributes:
        effective_samples: N, the number of independent samples that the tuples are worth.
        at_these_labels: the bound is on the risk at the tuples' own mix of labels.
    """

    tally: Tally
    effective_samples: float
    upper_bound: confidence.UpperBound
    at_these_labels: bool


def _every_tuple(n: int, m: int) -> Iterator[Tuples]:
    """All ordered tuples of m distinct samples, in blocks that are large enough to fill their tiles."""
    parts = all_tuples(n, m)
    for first in parts:
        yield np.concatenate([first, *itertools.islice(parts, (_BLOCK_ROWS - 1) // first.size)])


def _rounds(rng: np.random.Generator, n: int, m: int, count: int) -> Iterator[Tuples]:
    """So many rounds, in blocks. A round shuffles the samples and cuts them into floor(n / m) tuples."""
    in_a_block = math.ceil(_BLOCK_ROWS / n)
    used = n - n % m
    for start in range(0, count, in_a_block):
        orders = np.tile(np.arange(n, dtype=np.int32), (min(in_a_block, count - start), 1))
        tuples = rng.permuted(orders, axis=1)[:, :used].reshape(-1, m)
        yield tuples[tuples[:, 0].argsort(kind="stable")]


def _matchings(rng: np.random.Generator, is_positive: Bool[np.ndarray, " n"], count: int) -> Iterator[Tuples]:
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


def _routes_over_all(models: Sequence[Source]) -> list[ResidentRoute] | None:
    """Each model's quick route over all tuples, if they all have one that ends in time."""
    routes = []
    for model in models:
        shortcut = model.shortcut()
        if shortcut is None:
            return None
        if math.perm(model.n, model.m) > _BUDGET * shortcut.multiplicity / shortcut.nanoseconds:
            return None
        routes.append(shortcut.route)
    return routes if len({route.tile_size for route in routes}) == 1 else None


def _tally(models: Sequence[Source], held_out: HeldOut, seed: int) -> Tally:
    """The tally of all tuples if that is quick, and else of some rounds."""
    n, m, units = models[0].n, models[0].m, held_out.units
    rng = np.random.default_rng(seed)
    affordable = int(_BUDGET / (models[0].cost.nanoseconds + _LISTING))
    if held_out.is_positive is not None:
        smaller, larger = np.sort(np.bincount(held_out.is_positive)).tolist()
        count = min(larger, math.ceil(affordable / smaller))
        return tally_listed(
            models, _matchings(rng, held_out.is_positive, count), units, sampled=count < larger
        )
    if math.perm(n, m) > _ENOUGH_TUPLES and (routes := _routes_over_all(models)):
        # The quick route keeps no sums by sample, so some rounds give the variance.
        count = min(math.ceil(_TUPLES_FOR_A_VARIANCE * m / n), _MOST_ROUNDS_FOR_A_VARIANCE)
        of_rounds = tally_listed(models, _rounds(rng, n, m, count), units, sampled=True)
        return tally_all(routes, units, m)._replace(influence=of_rounds.influence)
    if m == 1 or math.perm(n, m) <= affordable:
        return tally_listed(models, _every_tuple(n, m), units, sampled=False)
    rounds = _rounds(rng, n, m, math.ceil(_MOST_ROWS / n))
    return tally_listed(models, rounds, units, sampled=True, enough=min(_ENOUGH_TUPLES, affordable))


def _disjoint_tuples(model: Source, held_out: HeldOut, tally: Tally) -> int | None:
    """If the tuples are an average over rounds of independent, alike tuples, the number in a round."""
    if held_out.is_grouped:
        return None
    if held_out.is_positive is not None:
        return int(np.bincount(held_out.is_positive).min())
    if model.m == 1:
        return tally.tuples
    return None if model.validity else model.n // model.m


def gather(models: Sequence[Source], held_out: HeldOut, seed: int) -> Evidence:
    """The evidence on one model, or on the first of two less the second.

    The bound follows from the kind of loss. Choosing it by the losses that were seen would void it.
    """
    model = models[0]
    tally = _tally(models, held_out, seed)
    disjoint = _disjoint_tuples(model, held_out, tally)
    is_auc = held_out.is_positive is not None and len(models) == 1
    upper_bound: confidence.UpperBound
    if not (tally.is_boolean or is_auc):
        upper_bound = confidence.betting
    elif disjoint is None:
        upper_bound = confidence.chernoff
    elif model.m == 1:
        upper_bound = confidence.clopper_pearson
    else:
        upper_bound = confidence.binomial_shortfall
    effective_samples = tally.tuples / tally.most_shared if disjoint is None else disjoint
    may_lack_a_class = held_out.is_positive is not None and not held_out.has_only_two_classes
    at_these_labels = may_lack_a_class or (disjoint is None and model.validity is not None)
    return Evidence(tally, effective_samples, upper_bound, at_these_labels)
