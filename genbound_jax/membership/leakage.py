"""How often a row's mask is guessed, and how well a membership test does, with confidence intervals.

A test sees one sample's loss in one run, and has its losses in other runs for reference. Both runs of a pair
are scored against the same references, which include neither. So where the loss does not depend on the role,
the two scores can be exchanged, and every test reads chance.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import stdtrit

from genbound_jax.core.numerics import ratio
from genbound_jax.counting.source import LossRange
from genbound_jax.membership.matching import Matching, Pairs
from genbound_jax.membership.run_losses import Block, RowLosses, block_of
from genbound_jax.report.leakage import FALSE_POSITIVE_RATE, Leakage

ByPair = Float[np.ndarray, " pairs"]
# One number for the run of each pair that trained on the sample, and one for the run that held it out.
ByRole = Float[np.ndarray, "2 pairs"]
# A sample's own variance counts as much as the variance of all samples once it has so many references.
_POOLED_RUNS = 4
# No variance is taken to be below this share of that of all losses.
_LEAST_VARIANCE = 1e-6
# Of a large design, random rows are attacked. They hold this share of its losses, within these limits.
_ATTACKED_SHARE, _LEAST_LOSSES, _MOST_LOSSES = 1 / 8, 2**18, 2**21
_LEAST_ROWS = 64
# The membership tests score one pair of runs for so many of those losses. The rest serve as references.
_LOSSES_A_PAIR = 16
_FOLDS = 5
# The folds share their choice of a test, which the rows do not show. This was tuned on pure noise.
_CHOICE_WIDENING = 1.4
# Through a loss on tuples, a sample also moves its partners by training. This factor on the variance that
# samples bring was tuned on the pair learner of `benchmarks.membership`.
_PARTNER_WIDENING = 3.0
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


class _Targets(NamedTuple):
    """The pairs of runs to attack, their references, and what they have in common.

    Attributes:
        losses: each sample's loss in each run, with NaN where it has none.
        held_out: which runs did not train on it.
        sample: the sample of each pair.
        runs: each pair's run that trained on it, and its run that held it out.
        row: each pair's row, numbered through all supersamples.
        run: one of its runs, numbered in the same way.
        reach: what rows and supersamples share.
    """

    losses: Float[np.ndarray, "samples k2"]
    held_out: Bool[np.ndarray, "samples k2"]
    sample: Int[np.ndarray, " pairs"]
    runs: Int[np.ndarray, "2 pairs"]
    row: Int[np.ndarray, " pairs"]
    run: Int[np.ndarray, " pairs"]
    reach: Reach

    @property
    def values(self) -> ByRole:
        """The losses of the pairs."""
        return self.losses[self.sample, self.runs].astype(float)


class _References(NamedTuple):
    """For each pair and role: the other runs' number, their mean, and their sum of squares about it."""

    runs: ByRole
    mean: ByRole
    squares: ByRole


def _references(targets: _Targets) -> _References:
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


def _log_likelihood_ratio(values: ByRole, mean: ByRole, variance: Float[np.ndarray, "2 #pairs"]) -> ByRole:
    """Of a normal law for training against one for held out, with the `mean` and `variance` of each role."""
    trained, held_out = (values - mean[:, None]) ** 2 / variance[:, None] + np.log(variance[:, None])
    return (held_out - trained) / 2


def _calibrated(targets: _Targets) -> Iterator[ByRole]:
    """How far a loss lies below its references, and Carlini et al.'s (2022) ratios with two variances."""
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


def _scores(targets: _Targets) -> Iterator[ByRole]:
    """Those of each test that is tried: the higher, the likelier a member. The first is the plain loss."""
    yield -targets.values
    if targets.losses.shape[1] == 2:  # No run is left for reference.
        return
    for losses in _rescaled(targets.losses):
        yield from _calibrated(targets._replace(losses=losses))


def _variance_of_mean(values: ByPair, cluster: Int[np.ndarray, " pairs"]) -> float:
    """If the clusters are independent."""
    count = int(np.count_nonzero(np.bincount(cluster)))
    totals = np.bincount(cluster, values - values.mean())
    return float(totals @ totals / len(values) ** 2 * count / max(count - 1, 1))


def _rate(successes: ByPair, targets: _Targets, widening: float = 1) -> Rate:
    """The mean of the pairs' successes, with Wilson's interval for as many trials as its variance is worth.

    The variance adds the luck of the rows to that of the runs. A sample brings the same luck to each of its
    supersamples, and to each place of a tuple. `widening` multiplies that variance.
    """
    rate = float(np.clip(successes.mean(), 0, 1))
    of_rows = _variance_of_mean(successes, targets.row)
    of_samples = max(of_rows - successes.var() / len(successes), 0)
    repeats, places = targets.reach
    of_runs = _variance_of_mean(successes, targets.run)
    times_counted = repeats * places**2 * (_PARTNER_WIDENING if places > 1 else 1)
    variance = widening * (of_rows + (times_counted - 1) * of_samples + of_runs)

    # Where every attack ends alike there is no spread to see, and each row is taken for one trial.
    rows = int(np.count_nonzero(np.bincount(targets.row)))
    trials = rows / repeats
    if rows > 1 and variance > 0 and 0 < rate < 1:
        # A rate near 0 or 1 rests on a few rows, and its spread is no guide to how much they vary.
        unseen = ((2 * rate - 1) / trials) ** 2
        trials = max(min(rate * (1 - rate) / (variance + unseen), 2 * len(successes)), trials / places)
    spread = stdtrit(max(rows - 1, 1), 0.975) ** 2 / trials
    middle = (rate + spread / 2) / (1 + spread)
    margin = np.sqrt(spread * rate * (1 - rate) + spread**2 / 4) / (1 + spread)
    return Rate(rate, (float(np.clip(middle - margin, 0, rate)), float(np.clip(middle + margin, rate, 1))))


def _targets(block: Block, pairs: Pairs, reach: Reach, most: int | None = None) -> _Targets | None:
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
    held_out, run = block.held_out.reshape(-1, k2), row // rows * k2 + np.minimum(zero, one)
    return _Targets(losses, held_out, sample[kept], runs[:, kept], row[kept], run[kept], reach)


def guess_rate(block: Block, pairs: Pairs, reach: Reach) -> Rate | None:
    """Guesses that column 0 trained if its loss, less column 1's, is lower than in the row's other runs."""
    lean = block.losses
    if lean.shape[2] == 2:
        lean = lean[:, :, :1] - lean[:, :, 1:]
    targets = _targets(block._replace(losses=lean), pairs, reach)
    if targets is None:
        return None
    if_trained, if_held_out = np.sign(_references(targets).mean.mean(0) - targets.values)
    return _rate(1 / 2 + (if_trained - if_held_out) / 4, targets)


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
    merits: Float[np.ndarray, "tests pairs"], targets: _Targets
) -> Int[np.ndarray, " pairs"]:
    """For each pair, the test that does best on other rows than its own. So choosing adds no success."""
    fold = targets.row % _FOLDS
    by_fold = np.array([np.bincount(fold, merit, _FOLDS) for merit in merits])
    on_others = by_fold.sum(1, keepdims=True) - by_fold
    return on_others.argmax(0)[fold]


def _auc(tests: list[_Ranked], targets: _Targets) -> Rate:
    wins = np.array([test.wins() for test in tests])
    return _rate(np.choose(_best_on_other_rows(wins, targets), wins), targets, _CHOICE_WIDENING)


def _true_positive_rate(tests: list[_Ranked], targets: _Targets) -> Rate:
    """Its interval allows for the luck of the training runs, and for that of the threshold."""
    positives = np.array([test.positives(FALSE_POSITIVE_RATE) for test in tests])
    best = _best_on_other_rows(positives[:, 0] - positives[:, 1], targets)
    found, false_alarms = np.choose(best, positives)
    rate, (low, high) = _rate(found, targets)

    def found_at(false_positive_rate: float) -> float:
        return float(np.choose(best, [test.positives(false_positive_rate)[0] for test in tests]).mean())

    least, most = _rate(false_alarms, targets).interval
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
    losses: RowLosses, matching: Matching, loss_range: LossRange, reach: Reach, seed: int
) -> Leakage | None:
    """The success of the attacks, or None if no sample has a loss in both runs of any pair.

    Args:
        losses: the unclipped ones.
        matching: the runs, and how they are paired.
        loss_range: what gives the losses their units again.
        reach: how far the luck of one sample reaches.
        seed: for the rows that are attacked, if there are too many.
    """
    masked, rng = matching.masked, np.random.default_rng([seed, 6])
    attacked = int(np.clip(_ATTACKED_SHARE * masked.masks.size, _LEAST_LOSSES, _MOST_LOSSES))
    count = min(max(attacked // (masked.k1 * masked.k2), _LEAST_ROWS), masked.n)
    rows = np.sort(rng.choice(masked.n, count, replace=False))
    block = block_of(_in_own_units(losses(rows), loss_range), masked, rows)
    pairs = matching.pairs(block.bits)

    targets = _targets(block, pairs, reach, most=attacked // _LOSSES_A_PAIR)
    if targets is None:
        return None
    tests = [_Ranked(scores) for scores in _scores(targets)]
    auc, true_positives = _auc(tests, targets), _true_positive_rate(tests, targets)
    guesses = guess_rate(block, pairs, reach) or Rate(0.5, (0.0, 1.0))
    return Leakage(
        guess_rate=guesses.value,
        auc=auc.value,
        true_positive_rate=true_positives.value,
        guess_rate_interval=guesses.interval,
        auc_interval=auc.interval,
        true_positive_rate_interval=true_positives.interval,
    )
