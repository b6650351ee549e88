"""1 - AUC of more than two classes, one against one (Hand and Till, 2001).

Each pair of classes is one part of an even mixture, so large classes weigh no more than small ones.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from genbound_jax.counting.source import Cost, LossRange, Source
from genbound_jax.losses.computed import Computed, OfOneTuple
from genbound_jax.losses.halves import arrange, codes_by_role
from genbound_jax.losses.labels import Labelling
from genbound_jax.losses.masked_runs import MaskedRuns
from genbound_jax.losses.ranking import comparable
from genbound_jax.losses.where import Condition
from genbound_jax.support.arrays import is_traced, namespace

MOST_CLASSES = 10  # Each of their 45 pairs takes a pass over the tuples.
_NEITHER = -1  # Within one part, the two classes are 0 and 1, and all others have this code.


def _one_of_each(sides: Int[Array, " 2"]) -> Bool[Array, ""]:
    return (sides[0] + sides[1] == 1) & (sides[0] * sides[1] == 0)


def _pair_error(scores: Float[Array, "2 2"], sides: Int[Array, " 2"]) -> Float[Array, ""]:
    """Each sample should beat the other in the column of its own class. A tie is half of an error."""
    is_in_order = sides[0] == 0
    own = jnp.diagonal(jnp.where(is_in_order, scores, scores[::-1]))
    rival = jnp.diagonal(jnp.where(is_in_order, scores[::-1], scores))
    return jnp.where(own == rival, 0.5, own < rival).mean()


def _pairs_that_meet(
    columns: Int[np.ndarray, "k1 n 2"], count: int, labelling: Labelling, masked: MaskedRuns
) -> list[tuple[int, int]]:
    """The pairs of classes that share a half of some run. Of traced labels or masks, all are taken."""
    pairs = list(itertools.combinations(range(count), 2))
    if is_traced(columns, masked.masks):
        return pairs
    counted = np.where(labelling.among_counted(columns >= 0), columns, _NEITHER)
    halves = codes_by_role(counted, masked)
    has_class = [(halves == column).any(-1) for column in range(count)]
    meeting = [(one, other) for one, other in pairs if (has_class[one] & has_class[other]).any()]
    if not meeting:
        raise ValueError("No two samples that count have different labels, so there is nothing to rank.")
    if len(meeting) < len(pairs):
        labelling.findings.note(
            "needs",
            f"The samples hold only {len(meeting)} of the {len(pairs)} pairs of classes, so the AUC is the "
            "mean over those, and says nothing of the others.",
        )
    return meeting


def one_against_one(
    scores: Shaped[np.ndarray, "k1 k2 n 2 classes"],
    columns: Int[np.ndarray, "k1 n 2"],
    labelling: Labelling,
    masked: MaskedRuns,
) -> Iterator[tuple[Source, Condition]]:
    """For each pair of classes, its error and the condition that a tuple has one sample of each."""
    xp = namespace(columns)
    for one, other in _pairs_that_meet(columns, scores.shape[-1], labelling, masked):
        sides = xp.select([columns == one, columns == other], [0, 1], _NEITHER).astype(np.int32)
        halves = arrange(comparable(scores[..., [one, other]]), sides, masked)
        source = Computed(OfOneTuple(_pair_error), halves, masked, 2, LossRange(), cost=Cost(8, 24.0))
        yield source, Condition(_one_of_each, sides)
