"""Scores of membership tests: the higher a score, the likelier that the run trained on the sample.

A test sees one sample's loss in one run, and has its losses in other runs for reference. Both runs of a pair
are scored against the same references, which include neither. So where the loss does not depend on the role,
the two scores can be exchanged, and every test reads chance.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from genbound_jax.core.numerics import ratio

# One number for the run of each pair that trained on the sample, and one for the run that held it out.
ByRole = Float[np.ndarray, "2 pairs"]
# A sample's own variance counts as much as the variance of all samples once it has so many references.
_POOLED_RUNS = 4
# No variance is taken to be below this share of that of all losses.
_LEAST_VARIANCE = 1e-6


class Targets(NamedTuple):
    """The losses to attack, and their references.

    Attributes:
        losses: each sample's loss in each run, with NaN where it has none.
        held_out: which runs did not train on it.
        sample: the sample of each pair.
        runs: each pair's run that trained on it, and its run that held it out.
    """

    losses: Float[np.ndarray, "samples k2"]
    held_out: Bool[np.ndarray, "samples k2"]
    sample: Int[np.ndarray, " pairs"]
    runs: Int[np.ndarray, "2 pairs"]

    @property
    def values(self) -> ByRole:
        """The losses of the pairs."""
        return self.losses[self.sample, self.runs].astype(float)


class _References(NamedTuple):
    """For each pair and role: the other runs' number, their mean, and their sum of squares about it."""

    runs: ByRole
    mean: ByRole
    squares: ByRole


def _references(targets: Targets) -> _References:
    has_loss = ~np.isnan(targets.losses)
    in_role = np.stack([~targets.held_out, targets.held_out]) & has_loss
    losses, values = np.where(in_role, targets.losses, 0), targets.values
    count = in_role.sum(-1)[:, targets.sample] - 1
    total = losses.sum(-1, dtype=float)[:, targets.sample] - values
    squares = np.einsum("rsk,rsk->rs", losses, losses, dtype=float)[:, targets.sample] - values**2
    mean = ratio(total, count)

    # A role without references takes the median of all samples, moved as far as the other role's is.
    overall = np.median(values, 1, keepdims=True)
    offset = np.where(count > 0, mean - overall, 0)
    known_mean = np.where(count > 0, mean, overall + offset[::-1])
    return _References(count, known_mean, np.maximum(squares - total * mean, 0))


def centred(targets: Targets) -> ByRole:
    """How far each loss lies below the middle of its references in the two roles."""
    return _references(targets).mean.mean(0) - targets.values


def _log_likelihood_ratio(values: ByRole, mean: ByRole, variance: Float[np.ndarray, "2 #pairs"]) -> ByRole:
    """Of a normal law for training against one for held out, with the `mean` and `variance` of each role."""
    trained, held_out = (values - mean[:, None]) ** 2 / variance[:, None] + np.log(variance[:, None])
    return (held_out - trained) / 2


def _calibrated(targets: Targets) -> Iterator[ByRole]:
    """The centred loss, and the likelihood ratios of Carlini et al. (2022) with two kinds of variance."""
    references, values = _references(targets), targets.values
    yield references.mean.mean(0) - values

    freedom = np.maximum(references.runs - 1, 0)
    # A single reference has no spread, but its distance from the target shows one.
    errors = ((values - references.mean) ** 2).mean(1, keepdims=True)
    pooled = np.maximum(errors, _LEAST_VARIANCE * values.var() + np.finfo(np.float32).tiny)
    yield _log_likelihood_ratio(values, references.mean, pooled)
    own = (references.squares + _POOLED_RUNS * pooled) / (freedom + _POOLED_RUNS)
    yield _log_likelihood_ratio(values, references.mean, own)


def _rescaled(losses: Float[np.ndarray, "*shape"]) -> Iterator[Float[np.ndarray, "*shape"]]:
    """The losses on each scale on which they may be close to normal."""
    yield losses
    positive = losses[losses > 0]
    if (losses < 0).any() or not positive.size or positive.min() == positive.max():
        return
    above_zero = np.maximum(losses, positive.min() / 2 + np.finfo(losses.dtype).tiny)
    yield np.log(above_zero)
    yield above_zero + np.log(-np.expm1(-above_zero))  # The loss -log p becomes log((1 - p) / p).


def scores(targets: Targets) -> Iterator[ByRole]:
    """The scores of each test that is tried. The first is a plain threshold on the loss."""
    yield -targets.values
    if targets.losses.shape[1] == 2:  # No run is left for reference.
        return
    for losses in _rescaled(targets.losses):
        yield from _calibrated(targets._replace(losses=losses))
