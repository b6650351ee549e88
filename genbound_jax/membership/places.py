"""Each sample's mean losses, from the sums of the counting pass.

A place is one column of one row of one supersample. A sample has a place in each supersample that holds it.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, Shaped

from genbound_jax.core.numerics import ratio
from genbound_jax.counting.eager import Counted
from genbound_jax.losses.masked_runs import MaskedRuns

ByPlace = Float[np.ndarray, "k1 n columns"]
BySample = Float[np.ndarray, " samples"]


class PlaceScores(NamedTuple):
    """One loss's figures at each place, on the scale of [0, 1].

    Attributes:
        train: the mean loss of the tuples that start there, in the runs that train on it.
        test: the same in the runs that hold it out.
        information: the mean over those tuples of what a 0/1 loss reveals. None for other losses.
        weight: the share of those tuples that are valid, and 0 where there is no figure.
    """

    train: ByPlace
    test: ByPlace
    information: ByPlace | None
    weight: ByPlace


def scores_of(counted: Counted, masked: MaskedRuns) -> PlaceScores:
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
    valid_tuples = (trained + held_out) / k2
    has_both_roles = (trained > 0) & (held_out > 0)
    return PlaceScores(
        train=ratio(sums.losses.trained, trained),
        test=ratio(sums.losses.held_out, held_out),
        information=None if sums.information is None else ratio(sums.information, valid_tuples),
        weight=np.where(has_both_roles, ratio(valid_tuples, tuples), 0),
    )


class Places:
    """Which sample stands at each place. Without pairs, a row holds one sample and column 0 stands for it.

    Attributes:
        index: each distinct sample's position in the data, in rising order.
        sample_at: for each place, the number of its sample in `index`.
        columns: 2, or 1 without pairs.
    """

    def __init__(self, masked: MaskedRuns, indices: Int[np.ndarray, "k1 n 2"] | None) -> None:
        if masked.unpaired:
            positions = masked.positions.reshape(1, -1, 1)
        elif indices is None:
            positions = np.arange(2 * masked.k1 * masked.n).reshape(masked.k1, -1, 2)
        else:
            positions = indices
        self.index, numbers = np.unique(positions, return_inverse=True)
        self.sample_at = numbers.reshape(positions.shape)
        self.columns = positions.shape[-1]

    def add_up(self, values: Shaped[np.ndarray, "k1 n columns"]) -> BySample:
        """Each sample's sum over its places."""
        return np.bincount(self.sample_at.ravel(), values[..., : self.columns].ravel())

    def average(self, values: ByPlace, weights: ByPlace) -> BySample:
        """Each sample's weighted mean over its places."""
        own_weights = weights[..., : self.columns]
        return ratio(self.add_up(own_weights * values[..., : self.columns]), self.add_up(own_weights))
