"""Runs without pairs whose training sets differ in size.

A large run holds most samples, and has a lower loss on all. So every sample would look memorised.
"""

from __future__ import annotations

import numpy as np
from jaxtyping import Float
from scipy.special import chdtrc, stdtrit

from genbound_jax.core.numerics import ratio
from genbound_jax.losses.masked_runs import MaskedRuns
from genbound_jax.membership.places import PlaceScores
from genbound_jax.membership.run_losses import RowLosses, blocks

# The chance of finding a difference in size, or an effect of it, where there is none.
_FALSE_ALARMS = 1e-3
# As a share of the loss's range.
_ROUNDING = 1e-6


def unequal_shares(masked: MaskedRuns) -> Float[np.ndarray, " k2"] | None:
    """The share of the samples that each run held out, if those differ more than by independent draws."""
    if not masked.unpaired:
        return None
    held_out = masked.masks[0]
    sizes = held_out.sum(1)
    variance_by_chance = held_out.mean(0) @ (1 - held_out.mean(0))
    statistic = (masked.k2 - 1) * sizes.var() / variance_by_chance
    return sizes / masked.n if chdtrc(masked.k2 - 1, statistic) < _FALSE_ALARMS else None


def at_equal_size(
    scores: PlaceScores, losses: RowLosses, masked: MaskedRuns, shares: Float[np.ndarray, " k2"] | None
) -> PlaceScores | None:
    """Scores without the effect of a run's size, or None if it has no clear effect on their mean.

    In each run a member weighs as much as the share that is held out, and the reverse. The members of a run
    then weigh as much as its other samples, so whatever moves all of its losses cancels.
    """
    if shares is None:
        return None
    train, test = scores.train.copy(), scores.test.copy()
    for block in blocks(losses, masked):
        has_loss = ~np.isnan(block.losses)
        values = np.where(has_loss, block.losses, 0)
        for means, weights in ((train, ~block.held_out * shares), (test, block.held_out * (1 - shares))):
            total = (has_loss * weights).sum(-1)
            weighted = ratio((values * weights).sum(-1), total)
            means[:, block.rows] = np.where(total > 0, weighted, means[:, block.rows])

    shifts = ((scores.test - scores.train) - (test - train))[..., 0][scores.weight[..., 0] > 0]
    if len(shifts) < 2:
        return None
    margin = stdtrit(len(shifts) - 1, 1 - _FALSE_ALARMS / 2) * shifts.std(ddof=1) / np.sqrt(len(shifts))
    return scores._replace(train=train, test=test) if abs(shifts.mean()) > margin + _ROUNDING else None
