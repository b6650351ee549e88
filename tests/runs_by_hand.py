"""Tests and attacks on given losses by column, without the counting pass, so that simulations are quick."""

import numpy as np

from genbound_jax.counting.source import LossRange
from genbound_jax.losses.masked_runs import MaskedRuns, Memberships
from genbound_jax.membership.flagging import flags_of
from genbound_jax.membership.leakage import Reach, leakage_of
from genbound_jax.membership.matching import Matching
from genbound_jax.membership.places import Places

DESIGNS = ("antithetic", "independent", "members", "unequal members")


def drawn(design, rng, k2, n):
    """Masks of shape (1, k2, n) or members of shape (k2, n), and which samples are held out, by column."""
    if "members" in design:
        members = rng.random((k2, n)) < (0.7 if design == "members" else rng.uniform(0.1, 0.9, (k2, 1)))
        return members, ~members[None, :, :, None]
    masks = rng.random((1, k2, n)) < 0.5
    if design == "antithetic":
        masks[:, 1::2] = ~masks[:, ::2]
    return masks, masks[..., None] != np.arange(2)


def _bound(masks, losses):
    if masks.ndim == 2:
        masked = Memberships(masks)
        by_role = losses[:, :, masked.positions].repeat(2, -1)
    else:
        masked = MaskedRuns(masks, traced=False)
        by_role = np.where(masks[..., None], losses[..., ::-1], losses)
    return masked, by_role.transpose(2, 0, 1, 3).astype(np.float32).__getitem__


def flags(masks, losses):
    masked, row_losses = _bound(masks, losses)
    places = Places(masked, None)
    runs = np.full(len(places.index), masked.k2)
    return flags_of(row_losses, places, Matching(masked, 0), runs, is_one_bit=False)


def leakage(masks, losses, m=1):
    masked, row_losses = _bound(masks, losses)
    return leakage_of(row_losses, Matching(masked, 0), LossRange(), Reach(masked.k1, m), 0)
