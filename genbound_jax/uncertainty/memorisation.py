"""From the sums of the counting pass to each sample's memorisation (Feldman and Zhang, 2020)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import stdtrit

from genbound_jax.core.numerics import ratio
from genbound_jax.counting.eager import Counted
from genbound_jax.losses.masked_runs import MaskedRuns
from genbound_jax.report import Note
from genbound_jax.report.per_sample import Samples

ByPlace = Float[np.ndarray, "k1 n 2"]
_FALSE_ALARMS = 1e-3


class Scores(NamedTuple):
    """One loss's figures at each place of the supersamples.

    `weight` is the share of the tuples that start there which are valid, and 0 where there is no figure.
    """

    memorisation: ByPlace
    information: ByPlace
    weight: ByPlace


def scores_of(counted: Counted, masked: MaskedRuns) -> Scores:
    """The scores of one pass."""
    sums, k2 = counted.samples, masked.k2
    tuples = counted.row_tuples[:, None]
    if sums.satisfied is not None:
        trained, held_out = sums.satisfied
    else:
        # Unpaired tables are balanced as they are counted.
        ones = np.full((masked.k1, masked.n), k2 / 2) if masked.unpaired else masked.masks.sum(1)
        trained = np.stack([k2 - ones, ones], -1) * tuples
        held_out = trained[..., ::-1]
    memorisation = ratio(sums.losses.held_out, held_out) - ratio(sums.losses.trained, trained)
    valid_tuples = (trained + held_out) / k2
    weight = np.where((trained > 0) & (held_out > 0), ratio(valid_tuples, tuples), 0)
    return Scores(memorisation, ratio(sums.information, valid_tuples), weight)


def _positions(
    masked: MaskedRuns, indices: Int[np.ndarray, "k1 n 2"] | None
) -> Int[np.ndarray, "k1 n columns"]:
    if masked.unpaired:
        return masked.positions.reshape(1, -1, 1)
    return np.arange(2 * masked.k1 * masked.n).reshape(masked.k1, -1, 2) if indices is None else indices


def samples_of(
    weights: Sequence[float],
    parts: Sequence[Scores],
    masked: MaskedRuns,
    indices: Int[np.ndarray, "k1 n 2"] | None,
    span: float,
) -> Samples:
    """The samples of a mixture, for a loss whose range has the length `span`."""
    positions = _positions(masked, indices)
    index, places = np.unique(positions, return_inverse=True)

    def added(values: ByPlace | Bool[np.ndarray, "k1 n 2"]) -> Float[np.ndarray, " samples"]:
        return np.bincount(places.ravel(), values[..., : positions.shape[-1]].ravel())

    memorisation, information = np.zeros((2, len(index)))
    supersamples = np.full(len(index), np.inf)
    for weight, part in zip(weights, parts, strict=True):
        total = added(part.weight)
        memorisation += weight * ratio(added(part.weight * part.memorisation), total)
        information += weight * ratio(added(part.weight * part.information), total)
        supersamples = np.minimum(supersamples, added(part.weight > 0))
    kept = supersamples > 0
    runs = masked.k2 * supersamples[kept].astype(int)
    return Samples(index[kept].astype(np.int64), span * memorisation[kept], information[kept], runs)


def membership_note(scores: Scores) -> list[Note]:
    """Says so if the losses of both columns move one way with the mask bit, as those of one sample do.

    In a paired design the bit that trains on one column holds the other out, so both are memorised alike.
    """
    rows = scores.memorisation[(scores.weight > 0).all(-1)]
    if len(rows) < 4:
        return []
    first, second = means = rows.mean(0)
    margins = stdtrit(len(rows) - 1, 1 - _FALSE_ALARMS) * rows.std(0, ddof=1) / np.sqrt(len(rows))
    cancel = abs(first + second) < abs(first - second) / 2
    if not (cancel and (abs(means) > margins + 1e-6).all()):
        return []
    return [
        Note(
            "The losses of both columns move the same way with the mask bit, so the masks look like "
            "membership masks, and the gap cancels. If they say which samples each run trained on, give "
            "them as `members`, with one output a sample.",
            "membership",
        )
    ]
