"""The error that equal runs hide.

With a large base, a learner that picks one of a few rules can pick the same in most runs. The runs then
cannot show what other data would have picked. Its gap and its informations are 0 on data with a clear winner,
and large where two rules all but tie, so they vary between data sets by about their own size. The choice
turns on differences as large as the test risk's standard error, so a gap of that order can stay unseen.
"""

from __future__ import annotations

import numpy as np
from jaxtyping import Bool, Float

from genbound_jax.core.catalog import CoreTerms
from genbound_jax.counting.tuples import Tuples
from genbound_jax.uncertainty.constants import Constants
from genbound_jax.uncertainty.intervals import Spread
from genbound_jax.uncertainty.measured import Part
from genbound_jax.uncertainty.runs import RunLayout

# Every two runs among so many units of a supersample are compared.
_COMPARED_UNITS = 8


def _are_equal(
    masks: Bool[np.ndarray, "runs rows"], losses: Float[np.ndarray, "2 runs tuples"], tuples: Tuples
) -> Bool[np.ndarray, " pairs"]:
    """For each two runs that can be compared, whether they have the same (minus, plus) wherever they can.

    Two runs measure the same samples on a tuple if their masks agree on all its rows, or differ on all.
    """
    first_bits = masks[:, tuples[:, 0]]
    # A gallery has thousands of rows, so a tuple's bits are packed before runs are paired.
    patterns = np.packbits(masks.take(tuples, 1) != first_bits[..., None], -1)
    by_column = np.where(first_bits, losses[::-1], losses)

    first, second = np.triu_indices(len(masks), 1)
    is_comparable = np.array(
        [(patterns[a] == patterns[b]).all(1) for a, b in zip(first, second, strict=True)]
    )
    has_moved = (by_column[:, first] != by_column[:, second]).any(0)
    is_equal = ~(is_comparable & has_moved).any(1)
    # A few tuples would agree by chance.
    has_enough = is_comparable.sum(1) >= min(masks.shape[1], len(tuples))
    return is_equal[has_enough]


def share_of_equal_runs(part: Part, layout: RunLayout) -> float:
    """The chance that two runs of a supersample are equal."""
    (compared,) = layout.runs_of([layout.unit_order[:_COMPARED_UNITS]])
    by_supersample = [
        _are_equal(layout.masks[place, runs], part.subset.losses[:, place, runs], part.few_tuples)
        for place, runs in enumerate(compared)
    ]
    are_equal = np.concatenate(by_supersample)
    return float(are_equal.mean()) if len(are_equal) else 0.0


def errors_of_choice(spread: Spread, layout: RunLayout, constants: Constants) -> dict[str, float]:
    """Further standard errors of the gap and of each core term, which grow with the share of equal runs."""
    measured, sampling = spread.measured, spread.sampling
    steadiness = 1 - sampling.rows / sampling.n
    if steadiness:
        steadiness *= measured.mixed([share_of_equal_runs(part, layout) for part in measured.parts])
    unseen = constants.choice_error * spread.error(spread.tables["test"]).standard_error
    of_gap = steadiness * float(np.hypot(unseen, measured.gap))
    leak = constants.choice_leak * of_gap
    root = constants.choice_root * of_gap
    terms = CoreTerms(difference=leak, pair=leak, minus=leak / 2, plus=leak / 2, least=leak, square_root=root)
    return {"gap": of_gap} | terms._asdict()
