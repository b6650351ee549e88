"""All that one estimate finds about single samples: memorisation (Feldman and Zhang, 2020) and leakage."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int
from scipy.special import entr

from genbound_jax.core.numerics import Values, ratio
from genbound_jax.losses.masked_runs import MaskedRuns
from genbound_jax.membership import run_losses, significance
from genbound_jax.membership.flagging import flags_of
from genbound_jax.membership.leakage import Reach, guess_rate, leakage_of
from genbound_jax.membership.matching import Matching
from genbound_jax.membership.places import BySample, Places, PlaceScores, scores_of
from genbound_jax.membership.run_losses import MeasuredLoss
from genbound_jax.membership.sizes import at_equal_size
from genbound_jax.report import Note
from genbound_jax.report.leakage import Leakage
from genbound_jax.report.per_sample import Samples

Indices = Int[np.ndarray, "k1 n 2"]
# In a long tuple each partner matters little, so all of them are taken to count as much as two.
_MOST_PLACES = 3


class Findings(NamedTuple):
    """A report's `samples` and `leakage`, with notes on them and the `scores` of the mixture's first loss."""

    samples: Samples
    leakage: Leakage | None
    notes: list[Note]
    scores: PlaceScores


def _mixed(
    losses: Sequence[MeasuredLoss],
    scores: Sequence[PlaceScores],
    places: Places,
    figure: Callable[[PlaceScores], Values],
) -> BySample:
    """Each sample's weighted mean of one figure, over the losses in which it has a valid tuple."""
    means = np.array([places.average(figure(each), each.weight) for each in scores])
    weights = np.array(
        [loss.weight * (places.add_up(each.weight) > 0) for loss, each in zip(losses, scores, strict=True)]
    )
    return ratio((weights * means).sum(0), weights.sum(0))


def _information(
    losses: Sequence[MeasuredLoss], scores: Sequence[PlaceScores], masked: MaskedRuns, places: Places
) -> BySample:
    """0/1 losses have it from their count tables. Others are split at a quantile of the sample's own."""
    if all(each.information is not None for each in scores):
        return _mixed(losses, scores, places, lambda each: each.information)
    information, runs = np.zeros((2, *places.sample_at.shape))
    for block in run_losses.blocks(run_losses.mixture(losses, lambda loss: loss.by_run.means), masked):
        counts = significance.split_counts(block.losses, block.held_out)
        information[:, block.rows] = significance.split_information(counts)
        runs[:, block.rows] = (~np.isnan(block.losses)).sum(-1)
    has_figures = np.any([each.weight[..., : places.columns] > 0 for each in scores], 0)
    return places.average(information, runs * has_figures)


def _samples(
    losses: Sequence[MeasuredLoss],
    scores: Sequence[PlaceScores],
    masked: MaskedRuns,
    places: Places,
    matching: Matching,
    seed: int,
) -> Samples:
    """The samples for which some loss of a mixture has figures, in the units of the loss."""
    runs = masked.k2 * places.add_up(np.any([each.weight > 0 for each in scores], 0))
    kept = runs > 0
    train = _mixed(losses, scores, places, lambda each: each.train)
    test = _mixed(losses, scores, places, lambda each: each.test)

    own_losses = run_losses.mixture(losses, functools.partial(run_losses.without_partners, seed=seed))
    is_one_bit = len(losses) == 1 and losses[0].binary and losses[0].source.m == 1
    flags = flags_of(own_losses, masked, places, matching, runs, is_one_bit=is_one_bit)
    loss_range = losses[0].source.loss_range
    return Samples(
        index=places.index[kept].astype(np.int64),
        memorisation=loss_range.span * (test - train)[kept],
        information=_information(losses, scores, masked, places)[kept],
        runs=runs[kept].astype(int),
        train_loss=loss_range.low + loss_range.span * train[kept],
        test_loss=loss_range.low + loss_range.span * test[kept],
        **flags._asdict(),
    )


def _run_sizes(masked: MaskedRuns, samples: Samples) -> Note:
    kept = 1 - masked.masks[0].mean(1)
    return Note(
        f"The runs trained on {kept.min():.0%} to {kept.max():.0%} of the samples, and a run's losses move "
        "with its size. The samples' figures and the leakage allow for that, and give a mean memorisation of "
        f"{samples.memorisation.mean():.3g}. The gap and the bounds count it as an effect of membership. To "
        "quote those, give runs of one size.",
        "run_sizes",
    )


def _reach(losses: Sequence[MeasuredLoss], masked: MaskedRuns, units: Indices | None) -> Reach:
    """If the samples or groups are not known, all supersamples may hold the same ones."""
    supersamples = masked.k1 if units is None else units.size / len(np.unique(units))
    return Reach(supersamples, places=min(max(loss.source.m for loss in losses), _MOST_PLACES))


def _least_guess_rate_of_tuples(
    loss: MeasuredLoss, masked: MaskedRuns, matching: Matching, reach: Reach
) -> float:
    """The information is that of single tuples, and a mean over many of them reveals more."""
    block = run_losses.single_tuples(loss, masked)
    rate = guess_rate(block, matching.pairs(block.bits), reach)
    return rate.interval[0] if rate else 0.5


def _coarse_grid(least_rate: float, information: float) -> Note | None:
    """By Fano's inequality, a rate of right guesses shows at least log 2 less its entropy."""
    shown = np.log(2) - entr(least_rate) - entr(1 - least_rate)
    if least_rate <= 0.5 or shown <= 2 * information:
        return None
    return Note(
        f"The grid hides most of what this loss reveals. On it the information reads {information:.2g} nats, "
        f"but the losses themselves give away at least {shown:.2g}, since {least_rate:.0%} or more of the "
        "mask bits can be guessed from them. The bounds still hold. For privacy go by the leakage, and not "
        "by the information.",
        "coarse_grid",
    )


def examine(
    losses: Sequence[MeasuredLoss],
    masked: MaskedRuns,
    *,
    indices: Indices | None,
    units: Indices | None,
    information: float,
    seed: int,
) -> Findings:
    """Scores and tests each sample, and attacks the runs.

    Args:
        losses: the parts of a mixture, or one loss.
        masked: the runs.
        indices: the position in the data of each sample, if that is known.
        units: the same for what was drawn independently, which is the groups if there are any.
        information: what a tuple's pair of losses reveals on the report's grid, in nats.
        seed: for the tuples, rows and pairs of runs that are drawn.
    """
    places, matching = Places(masked, indices), Matching(masked, seed)
    scores = [scores_of(loss.counted, masked) for loss in losses]
    evened = [
        at_equal_size(each, loss.by_run.means, masked, matching.shares)
        for loss, each in zip(losses, scores, strict=True)
    ]
    best_scores = [even or plain for even, plain in zip(evened, scores, strict=True)]
    samples = _samples(losses, best_scores, masked, places, matching, seed)
    notes = [_run_sizes(masked, samples) if any(evened) else None]

    reach = _reach(losses, masked, units)
    raw_losses = run_losses.mixture(losses, lambda loss: loss.by_run.unclipped)
    leakage = leakage_of(raw_losses, masked, matching, losses[0].source.loss_range, reach, seed)
    on_a_grid = [loss for loss in losses if not loss.binary or loss.counted.means.clipped]
    if leakage and on_a_grid:
        least_rate = leakage.guess_rate_interval[0]
        if len(losses) > 1 or losses[0].source.m > 1:
            least_rate = min(_least_guess_rate_of_tuples(loss, masked, matching, reach) for loss in losses)
        notes.append(_coarse_grid(least_rate, information))
    return Findings(samples, leakage, [note for note in notes if note], scores[0])
