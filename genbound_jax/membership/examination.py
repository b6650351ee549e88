"""All that one estimate finds about single samples: memorisation (Feldman and Zhang, 2020) and leakage."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int
from scipy.special import entr

from genbound_jax.core.numerics import ratio
from genbound_jax.counting.eager import CountedLoss
from genbound_jax.losses.masked_runs import MaskedRuns
from genbound_jax.membership import run_losses, significance
from genbound_jax.membership.flagging import flags_of
from genbound_jax.membership.leakage import Reach, guess_rate, leakage_of
from genbound_jax.membership.matching import Matching
from genbound_jax.membership.places import ByPlace, BySample, Places, PlaceScores, at_equal_size, scores_of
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


def _split_information(
    losses: run_losses.RowLosses, masked: MaskedRuns, places: Places, has_figures: ByPlace
) -> BySample:
    """What losses that are not 0/1 reveal, once they are split at a quantile of the sample's own."""
    information, runs = np.zeros((2, *places.sample_at.shape))
    for block in run_losses.blocks(losses, masked):
        counts = significance.split_counts(block.losses, block.held_out)
        information[:, block.rows] = significance.split_information(counts)
        runs[:, block.rows] = (~np.isnan(block.losses)).sum(-1)
    return places.average(information, runs * has_figures[..., : places.columns])


def _samples(
    weights: Sequence[float],
    losses: Sequence[CountedLoss],
    scores: Sequence[PlaceScores],
    places: Places,
    matching: Matching,
    seed: int,
) -> Samples:
    """The samples for which some loss of a mixture has figures, in the units of the loss."""
    has_figures = np.any([each.weight > 0 for each in scores], 0)
    runs = matching.masked.k2 * places.add_up(has_figures)
    kept = runs > 0
    shares = np.array(weights)[:, None] * [places.add_up(each.weight) > 0 for each in scores]

    def mixed(figure: str) -> BySample:
        """Each sample's weighted mean of one figure, over the losses in which it has a valid tuple."""
        means = [places.average(getattr(each, figure), each.weight) for each in scores]
        return ratio((shares * means).sum(0), shares.sum(0))

    train, test = mixed("train"), mixed("test")
    if all(loss.binary for loss in losses):
        information = mixed("information")
    else:
        as_counted = run_losses.mixture(weights, [run_losses.as_counted(loss) for loss in losses])
        information = _split_information(as_counted, matching.masked, places, has_figures)

    own_losses = run_losses.mixture(weights, [run_losses.without_partners(loss, seed) for loss in losses])
    is_one_bit = len(losses) == 1 and losses[0].binary and losses[0].source.m == 1
    flags = flags_of(own_losses, places, matching, runs, is_one_bit=is_one_bit)
    loss_range = losses[0].source.loss_range
    return Samples(
        index=places.index[kept].astype(np.int64),
        memorisation=loss_range.span * (test - train)[kept],
        information=information[kept],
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


def _least_guess_rate_of_tuples(loss: CountedLoss, matching: Matching, reach: Reach) -> float:
    """The information is that of single tuples, and a mean over many of them reveals more."""
    block = run_losses.single_tuples(loss, matching.masked)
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
    weights: Sequence[float],
    losses: Sequence[CountedLoss],
    masked: MaskedRuns,
    indices: Indices | None,
    units: Indices | None,
    *,
    information: float,
    seed: int,
) -> Findings:
    """Scores and tests each sample, and attacks the runs.

    Args:
        weights: those of the parts of a mixture.
        losses: those parts, or one loss.
        masked: the runs.
        indices: the position in the data of each sample, if that is known.
        units: the same for what was drawn independently, which is the groups if there are any.
        information: what a tuple's pair of losses reveals on the report's grid, in nats.
        seed: for the tuples, rows and pairs of runs that are drawn.
    """
    places, matching = Places(masked, indices), Matching(masked, seed)
    scores = [scores_of(loss.rows, masked) for loss in losses]
    evened = [
        at_equal_size(each, run_losses.as_counted(loss), matching)
        for loss, each in zip(losses, scores, strict=True)
    ]
    best_scores = [even or plain for even, plain in zip(evened, scores, strict=True)]
    samples = _samples(weights, losses, best_scores, places, matching, seed)
    notes = [_run_sizes(masked, samples) if any(evened) else None]

    # If the samples or groups are not known, all supersamples may hold the same ones.
    supersamples = masked.k1 if units is None else units.size / len(np.unique(units))
    reach = Reach(supersamples, places=min(max(loss.source.m for loss in losses), _MOST_PLACES))
    raw_losses = run_losses.mixture(weights, [run_losses.unclipped(loss) for loss in losses])
    leakage = leakage_of(raw_losses, matching, losses[0].source.loss_range, reach, seed)
    on_a_grid = [loss for loss in losses if not loss.binary or loss.means[2].clipped]
    if leakage and on_a_grid:
        least_rate = leakage.guess_rate_interval[0]
        if len(losses) > 1 or losses[0].source.m > 1:
            least_rate = min(_least_guess_rate_of_tuples(loss, matching, reach) for loss in losses)
        notes.append(_coarse_grid(least_rate, information))
    return Findings(samples, leakage, [note for note in notes if note], scores[0])
