"""Which tuples to count for one loss, how many independent samples they are worth, and which bound holds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from genbound_jax.certificates import confidence, selection
from genbound_jax.certificates.approximate import Influence, influence_of
from genbound_jax.certificates.confidence import UpperBound
from genbound_jax.certificates.tally import Tally, tally_all, tally_listed
from genbound_jax.counting.source import ResidentRoute, Source

# Fixed figures in nanoseconds of one core, so that the choice of tuples is the same on every machine.
_BUDGET, _LISTING = 4e9, 100.0
# A mean over this many tuples is within 0.001 of the mean over all.
_ENOUGH_TUPLES = 2**21
# The most rows that are shuffled in search of valid tuples.
_MOST_ROWS = 2**27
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
        influence: for the approximate interval.
    """

    tally: Tally
    effective_samples: float
    upper_bound: UpperBound
    sampled: bool
    at_these_labels: bool
    influence: Influence | None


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


def _tally(models: Sequence[Source], held_out: HeldOut, seed: int) -> tuple[Tally, bool]:
    """The tally of all tuples if that is quick, else of some rounds, and whether it was of rounds."""
    n, m, units = models[0].n, models[0].m, held_out.units
    rng = np.random.default_rng(seed)
    affordable = int(_BUDGET / (models[0].cost.nanoseconds + _LISTING))
    if held_out.is_positive is not None:
        smaller, larger = np.sort(np.bincount(held_out.is_positive)).tolist()
        count = min(larger, math.ceil(affordable / smaller))
        pairs = selection.matchings(rng, held_out.is_positive, count)
        return tally_listed(models, pairs, units, math.inf), count < larger
    if math.perm(n, m) > _ENOUGH_TUPLES and (routes := _routes_over_all(models)):
        return tally_all(routes, units, m), False
    if m == 1 or math.perm(n, m) <= affordable:
        return tally_listed(models, selection.every_tuple(n, m), units, math.inf), False
    rounds = selection.rounds(rng, n, m, math.ceil(_MOST_ROWS / n))
    return tally_listed(models, rounds, units, min(_ENOUGH_TUPLES, affordable)), True


def _influence(
    models: Sequence[Source], held_out: HeldOut, seed: int, tally: Tally, *, sampled: bool
) -> Influence | None:
    """The quick route over all tuples keeps no sums by sample, so some rounds stand in for it."""
    if tally.by_unit is not None:
        return influence_of(tally, in_rounds=sampled)
    n, m = models[0].n, models[0].m
    count = min(math.ceil(_TUPLES_FOR_A_VARIANCE * m / n), _MOST_ROUNDS_FOR_A_VARIANCE)
    rounds = selection.rounds(np.random.default_rng(seed), n, m, count)
    return influence_of(tally_listed(models, rounds, held_out.units, math.inf), in_rounds=True)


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
    tally, sampled = _tally(models, held_out, seed)
    disjoint = _disjoint_tuples(model, held_out, tally)
    is_auc = held_out.is_positive is not None and len(models) == 1
    upper_bound: UpperBound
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
    influence = _influence(models, held_out, seed, tally, sampled=sampled)
    return Evidence(tally, effective_samples, upper_bound, sampled, at_these_labels, influence)
