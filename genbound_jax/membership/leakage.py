"""How often a row's mask is guessed, and how well a membership test does, with confidence intervals."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.special import stdtrit

from genbound_jax.counting.source import LossRange
from genbound_jax.losses.masked_runs import MaskedRuns
from genbound_jax.membership import attacks
from genbound_jax.membership.attacks import ByRole, Targets
from genbound_jax.membership.matching import Matching, Pairs
from genbound_jax.membership.run_losses import Block, RowLosses, block_of
from genbound_jax.report.leakage import FALSE_POSITIVE_RATE, Leakage

ByPair = Float[np.ndarray, " pairs"]
# Of a large design, random rows are attacked. They hold this share of its losses, within these limits.
_ATTACKED_SHARE, _LEAST_LOSSES, _MOST_LOSSES = 1 / 8, 2**18, 2**21
_LEAST_ROWS = 64
# The membership tests score one pair of runs for so many of those losses. The rest serve as references.
_LOSSES_A_PAIR = 16
_FOLDS = 5
# The folds share their choice of a test, which the rows do not show. This was tuned on pure noise.
_CHOICE_WIDENING = 1.4
# A loss that is so many times its range stands for an infinite one.
_INFINITE = 1e8


class Rate(NamedTuple):
    """A share, with its 95% confidence interval."""

    value: float
    interval: tuple[float, float]


class Reach(NamedTuple):
    """How far the luck of drawing one sample reaches.

    Attributes:
        supersamples: in how many it stands, on average.
        places: in how many places of a tuple it counts, since it is a partner in other samples' losses too.
    """

    supersamples: float
    places: int = 1


class _Clusters(NamedTuple):
    """What the attacked pairs have in common.

    Attributes:
        row: each pair's row, numbered through all supersamples.
        run: one of its runs, numbered in the same way.
        reach: what rows and supersamples share.
    """

    row: Int[np.ndarray, " pairs"]
    run: Int[np.ndarray, " pairs"]
    reach: Reach


def _variance_of_mean(values: ByPair, cluster: Int[np.ndarray, " pairs"]) -> float:
    """If the clusters are independent."""
    count = int(np.count_nonzero(np.bincount(cluster)))
    totals = np.bincount(cluster, values - values.mean())
    return float(totals @ totals / len(values) ** 2 * count / max(count - 1, 1))


def _rate(successes: ByPair, clusters: _Clusters, widening: float = 1) -> Rate:
    """The mean of the pairs' successes, with Wilson's interval for as many trials as its variance is worth.

    The variance adds the luck of the rows to that of the runs. A sample brings the same luck to each of its
    supersamples, and to each place of a tuple. `widening` multiplies that variance.
    """
    rate = float(np.clip(successes.mean(), 0, 1))
    of_rows = _variance_of_mean(successes, clusters.row)
    of_samples = max(of_rows - successes.var() / len(successes), 0)
    repeats, places = clusters.reach
    of_runs = _variance_of_mean(successes, clusters.run)
    variance = widening * (of_rows + (repeats * places**2 - 1) * of_samples + of_runs)

    # Where every attack ends alike there is no spread to see, and each row is taken for one trial.
    rows = int(np.count_nonzero(np.bincount(clusters.row)))
    trials = rows / repeats
    if rows > 1 and variance > 0 and 0 < rate < 1:
        # A rate near 0 or 1 rests on a few rows, and its spread is no guide to how much they vary.
        unseen = ((2 * rate - 1) / trials) ** 2
        trials = max(min(rate * (1 - rate) / (variance + unseen), 2 * len(successes)), trials / places)
    spread = stdtrit(max(rows - 1, 1), 0.975) ** 2 / trials
    middle = (rate + spread / 2) / (1 + spread)
    margin = np.sqrt(spread * rate * (1 - rate) + spread**2 / 4) / (1 + spread)
    return Rate(rate, (float(np.clip(middle - margin, 0, rate)), float(np.clip(middle + margin, rate, 1))))


def _targets(
    block: Block, pairs: Pairs, reach: Reach, most: int | None = None
) -> tuple[Targets, _Clusters] | None:
    """The pairs of a block that have a loss in both runs. If there are too many, a random choice."""
    _, rows, columns, k2 = block.losses.shape
    valid = np.broadcast_to(pairs.valid[:, :, None], (*block.losses.shape[:3], pairs.valid.shape[-1]))
    chosen = np.flatnonzero(valid)
    if most and len(chosen) > most:
        chosen = np.sort(np.random.default_rng(0).choice(chosen, most, replace=False, shuffle=False))
    sample, pair = np.divmod(chosen, valid.shape[-1])
    row, column = np.divmod(sample, columns)
    zero, one = (each.reshape(-1, valid.shape[-1])[row, pair] for each in (pairs.zero, pairs.one))
    runs = np.where(column == 0, [zero, one], [one, zero])

    losses = block.losses.reshape(-1, k2)
    kept = ~np.isnan(losses[sample, runs]).any(0)
    if not kept.any():
        return None
    targets = Targets(losses, block.held_out.reshape(-1, k2), sample[kept], runs[:, kept])
    run = row // rows * k2 + np.minimum(zero, one)
    return targets, _Clusters(row[kept], run[kept], reach)


def guess_rate(block: Block, pairs: Pairs, reach: Reach) -> Rate | None:
    """Guesses that column 0 trained if its loss, less column 1's, is lower than in the row's other runs."""
    lean = block.losses
    if lean.shape[2] == 2:
        lean = lean[:, :, :1] - lean[:, :, 1:]
    found = _targets(block._replace(losses=lean), pairs, reach)
    if found is None:
        return None
    targets, clusters = found
    if_trained, if_held_out = np.sign(attacks.centred(targets))
    return _rate(1 / 2 + (if_trained - if_held_out) / 4, clusters)


class _Ranked:
    """One test's scores, as their places among the scores of the held-out runs and among all scores."""

    def __init__(self, scores: ByRole) -> None:
        _, level = np.unique(scores, return_inverse=True)
        self._level = level.reshape(scores.shape)
        self._counts = np.bincount(level.ravel())
        self._held_out = np.bincount(self._level[1], minlength=len(self._counts))

    def wins(self) -> ByPair:
        """Each pair's part in the AUC, which is their mean: one half, plus the difference of its ranks."""
        ranks = (self._counts.cumsum() - self._counts / 2) / self._level.size
        trained, held_out = ranks[self._level]
        return 1 / 2 + trained - held_out

    def positives(self, false_positive_rate: float) -> ByRole:
        """The chance that each run is called a member, if ties are broken at random.

        A new held-out run would take any place among the held-out runs with equal chance.
        """
        count = self._held_out.sum()
        above = count - self._held_out.cumsum()
        chance = (false_positive_rate * (count + 1) - above) / (self._held_out + 1)
        return chance.clip(0, 1)[self._level]


def _best_on_other_rows(
    merits: Float[np.ndarray, "tests pairs"], clusters: _Clusters
) -> Int[np.ndarray, " pairs"]:
    """For each pair, the test that does best on other rows than its own. So choosing adds no success."""
    fold = clusters.row % _FOLDS
    by_fold = np.array([np.bincount(fold, merit, _FOLDS) for merit in merits])
    on_others = by_fold.sum(1, keepdims=True) - by_fold
    return on_others.argmax(0)[fold]


def _auc(tests: list[_Ranked], clusters: _Clusters) -> Rate:
    wins = np.array([test.wins() for test in tests])
    return _rate(np.choose(_best_on_other_rows(wins, clusters), wins), clusters, _CHOICE_WIDENING)


def _true_positive_rate(tests: list[_Ranked], clusters: _Clusters) -> Rate:
    """Its interval allows for the luck of the training runs, and for that of the threshold."""
    positives = np.array([test.positives(FALSE_POSITIVE_RATE) for test in tests])
    best = _best_on_other_rows(positives[:, 0] - positives[:, 1], clusters)
    found, false_alarms = np.choose(best, positives)
    rate, (low, high) = _rate(found, clusters)

    def found_at(false_positive_rate: float) -> float:
        return float(np.choose(best, [test.positives(false_positive_rate)[0] for test in tests]).mean())

    least, most = _rate(false_alarms, clusters).interval
    below = np.hypot(rate - low, rate - found_at(min(least, FALSE_POSITIVE_RATE)))
    above = np.hypot(high - rate, found_at(max(most, FALSE_POSITIVE_RATE)) - rate)
    return Rate(rate, (max(float(rate - below), 0.0), min(float(rate + above), 1.0)))


def _in_own_units(losses: Float[np.ndarray, "*shape"], loss_range: LossRange) -> Float[np.ndarray, "*shape"]:
    """An infinite loss would drown its sample's other losses, so it becomes the most extreme finite one."""
    is_finite = abs(losses) < _INFINITE
    within = losses.clip(losses.min(initial=0, where=is_finite), losses.max(initial=1, where=is_finite))
    # Sums of 32-bit numbers are exact in 64 bits, so rounding breaks no tie in favour of one role.
    return (loss_range.low + loss_range.span * within.astype(float)).clip(-1e30, 1e30).astype(np.float32)


def leakage_of(
    losses: RowLosses,
    masked: MaskedRuns,
    matching: Matching,
    loss_range: LossRange,
    reach: Reach,
    seed: int,
) -> Leakage | None:
    """The success of the attacks, or None if no sample has a loss in both runs of any pair.

    Args:
        losses: the unclipped ones.
        masked: the runs.
        matching: how they are paired.
        loss_range: what gives the losses their units again.
        reach: how far the luck of one sample reaches.
        seed: for the rows that are attacked, if there are too many.
    """
    rng = np.random.default_rng([seed, 6])
    attacked = int(np.clip(_ATTACKED_SHARE * masked.masks.size, _LEAST_LOSSES, _MOST_LOSSES))
    count = min(max(attacked // (masked.k1 * masked.k2), _LEAST_ROWS), masked.n)
    rows = np.sort(rng.choice(masked.n, count, replace=False))
    block = block_of(_in_own_units(losses(rows), loss_range), masked, rows)
    pairs = matching.pairs(block.bits)

    found = _targets(block, pairs, reach, most=attacked // _LOSSES_A_PAIR)
    if found is None:
        return None
    targets, clusters = found
    tests = [_Ranked(scores) for scores in attacks.scores(targets)]
    auc, true_positives = _auc(tests, clusters), _true_positive_rate(tests, clusters)
    guesses = guess_rate(block, pairs, reach) or Rate(0.5, (0.0, 1.0))
    return Leakage(
        guess_rate=guesses.value,
        auc=auc.value,
        true_positive_rate=true_positives.value,
        guess_rate_interval=guesses.interval,
        auc_interval=auc.interval,
        true_positive_rate_interval=true_positives.interval,
    )
