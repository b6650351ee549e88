"""Each sample's mean losses, from the sums of the counting pass.

A place is one column of one row of one supersample. A sample has a place in each supersample that holds it.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, Shaped
from scipy.special import stdtrit

from genbound_jax.core.numerics import ratio
from genbound_jax.counting.means import RowSums
from genbound_jax.losses.masked_runs import MaskedRuns
from genbound_jax.membership.matching import FALSE_ALARMS, Matching
from genbound_jax.membership.run_losses import RowLosses, blocks

ByPlace = Float[np.ndarray, "k1 n columns"]
BySample = Float[np.ndarray, " samples"]
# As a share of the loss's range.
_ROUNDING = 1e-6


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


def scores_of(rows: RowSums, masked: MaskedRuns) -> PlaceScores:
    """The scores of one pass."""
    k2, tuples = masked.k2, rows.tuples[:, None]
    train, test = np.moveaxis(rows.losses, 1, -1)
    if rows.satisfied is not None:
        trained, held_out = np.moveaxis(rows.satisfied, 1, -1)
    else:
        # Unpaired tables are balanced as they are counted.
        ones = np.full((masked.k1, masked.n), k2 / 2) if masked.unpaired else masked.masks.sum(1)
        trained = np.stack([k2 - ones, ones], -1) * tuples
        held_out = trained[..., ::-1]
    valid_tuples = (trained + held_out) / k2
    has_both_roles = (trained > 0) & (held_out > 0)
    return PlaceScores(
        train=ratio(train, trained),
        test=ratio(test, held_out),
        information=None if rows.revealed is None else ratio(np.moveaxis(rows.revealed, 0, -1), valid_tuples),
        weight=np.where(has_both_roles, ratio(valid_tuples, tuples), 0),
    )


def at_equal_size(scores: PlaceScores, losses: RowLosses, matching: Matching) -> PlaceScores | None:
    """Scores without the effect of a run's size, or None if it has no clear effect on their mean.

    In each run a member weighs as much as the share that is held out, and the reverse. The members of a run
    then weigh as much as its other samples, so whatever moves all of its losses cancels.
    """
    shares = matching.shares
    if shares is None:
        return None
    train, test = scores.train.copy(), scores.test.copy()
    for block in blocks(losses, matching.masked):
        has_loss = ~np.isnan(block.losses)
        values = np.where(has_loss, block.losses, 0)
        for means, weights in ((train, ~block.held_out * shares), (test, block.held_out * (1 - shares))):
            total = (has_loss * weights).sum(-1)
            weighted = ratio((values * weights).sum(-1), total)
            means[:, block.rows] = np.where(total > 0, weighted, means[:, block.rows])

    shifts = ((scores.test - scores.train) - (test - train))[..., 0][scores.weight[..., 0] > 0]
    if len(shifts) < 2:
        return None
    margin = stdtrit(len(shifts) - 1, 1 - FALSE_ALARMS / 2) * shifts.std(ddof=1) / np.sqrt(len(shifts))
    return scores._replace(train=train, test=test) if abs(shifts.mean()) > margin + _ROUNDING else None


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
