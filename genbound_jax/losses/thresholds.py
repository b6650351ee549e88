"""Thresholds on scores. Each run's balances false negatives and false positives on its training half."""

from __future__ import annotations

import bisect
import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped, UInt32

from genbound_jax import devices
from genbound_jax.counting.source import TileRows
from genbound_jax.counting.tuples import Tuples, at_most
from genbound_jax.losses.binding import Binding
from genbound_jax.losses.by_sample import each_sample
from genbound_jax.losses.halves import Halves
from genbound_jax.losses.masked_runs import OneModel
from genbound_jax.support.arrays import AnyArray, as_numbers, is_traced, namespace, round_up

# The score of each tuple of a tile, and whether the tuple is related, and so should pass the threshold.
Scored = tuple[Float[Array, "lines width"], Bool[Array, "lines width"]]
Scorer = Callable[[Halves, TileRows], Scored]
# Each run's threshold, and whether it was fitted on any related tuple.
_Fitted = tuple[Float[AnyArray, " runs"], Bool[AnyArray, " runs"]]
_BLOCK = 1024
# An eager fit has a device score so many blocks of so many runs at a time, so that problems share a program.
_BLOCKS_AT_ONCE, _RUNS_AT_ONCE = 16, 20
_ROUNDING = 1e-6
MAX_SCORES = 2**16  # Keeps the integer weights below within 32 bits.


def _ordered_bits(scores: Float[Array, " count"]) -> UInt32[Array, " count"]:
    """Integers in the order of the scores: their bits, inverted if negative and else with the top one set."""
    unsigned_zeros = jnp.where(scores == 0, 0, scores).astype(jnp.float32)
    bits = jax.lax.bitcast_convert_type(unsigned_zeros, jnp.uint32)
    return jnp.where(scores < 0, ~bits, bits | np.uint32(2**31))


def balanced_threshold(
    scores: Float[Array, " count"], related: Bool[Array, " count"], valid: Bool[Array, " count"]
) -> Float[Array, ""]:
    """The middle of the interval between scores on which the two error rates are closest.

    The false negative rate less the false positive rate is the weight below the threshold, less one, when
    each class has total weight one. So the threshold is a weighted median, found bit by bit with no sort.
    With no related tuple nothing passes, and with no unrelated one everything does.
    """
    positives = (related & valid).sum(dtype=jnp.uint32)
    negatives = (~related & valid).sum(dtype=jnp.uint32)
    # Scaled by positives x negatives, the weights are whole numbers, and each class weighs `balance`.
    weights = jnp.where(valid, jnp.where(related, negatives, positives), 0)
    balance = positives * negatives
    keys = _ordered_bits(scores)

    def weight_of(chosen: Bool[Array, " count"]) -> UInt32[Array, ""]:
        return jnp.where(chosen, weights, 0).sum(dtype=jnp.uint32)

    def set_bit(step: Array, median: UInt32[Array, ""]) -> UInt32[Array, ""]:
        trial = median | (np.uint32(2**31) >> step.astype(jnp.uint32))
        return jnp.where(weight_of(keys < trial) < balance, trial, median)

    no_bits = jnp.zeros_like(keys[0] + balance)  # Under `shard_map` it varies over devices, as they do.
    median = jax.lax.fori_loop(0, 32, set_bit, no_bits)

    # The threshold lies just below or just above the median, whichever leaves the rates closer.
    shortfall = balance - weight_of(keys < median)
    excess = weight_of(keys <= median) - balance
    above = jnp.where(shortfall < excess, keys >= median, keys > median)
    low = jnp.where(valid & ~above, scores, -jnp.inf).max()
    high = jnp.where(valid & above, scores, jnp.inf).min()
    middle = (low + high) / 2
    threshold = jnp.where(middle > low, middle, high)  # Neighbouring floats have no middle.
    return jnp.where(positives == 0, jnp.inf, jnp.where(negatives == 0, -jnp.inf, threshold))


def threshold_by_sorting(scores: Float[np.ndarray, " count"], related: Bool[np.ndarray, " count"]) -> float:
    """`balanced_threshold` in NumPy. It runs about as fast, and saves most of a second of compiling."""
    positives, negatives = np.sort(scores[related]), np.sort(scores[~related])
    if not len(positives) or not len(negatives):
        return -np.inf if len(positives) else np.inf

    def imbalance(least_passing: float) -> int:
        """The false negative rate less the false positive rate, as a whole number."""
        false_negatives = positives.searchsorted(least_passing)
        false_positives = len(negatives) - negatives.searchsorted(least_passing)
        return int(false_negatives * len(negatives) - false_positives * len(positives))

    ends = np.array([-np.inf, np.inf], scores.dtype)
    ordered = np.concatenate([ends[:1], np.sort(scores), ends[1:]])
    cut = bisect.bisect_left(ordered, 0, hi=len(ordered) - 1, key=imbalance)
    if -imbalance(ordered[cut - 1]) < imbalance(ordered[cut]):
        cut = max(int(ordered.searchsorted(ordered[cut - 1])), 1)
    low, high = ordered[cut - 1], ordered[cut]
    with np.errstate(all="ignore"):
        middle = (low + high) / 2
    return middle if middle > low else high


@dataclasses.dataclass(frozen=True)
class Thresholded:
    """The kernel whose loss is 1 where passing the threshold and being related disagree."""

    scorer: Scorer

    def __call__(self, half: Halves, tuples: TileRows) -> Bool[Array, "lines width"]:
        scores, related = self.scorer(half, tuples)
        return (scores >= half.threshold) ^ related


def _in_blocks(tuples: Tuples, multiple: int = 1) -> Int[np.ndarray, "blocks lines 1 m"]:
    """Tiles of the tuples, which are repeated to fill a multiple of so many."""
    blocks = round_up(len(tuples), multiple * _BLOCK) // _BLOCK
    return np.resize(tuples, (blocks, _BLOCK, 1, tuples.shape[1]))


def _training_scores(scorer: Scorer, halves: Halves, blocks: AnyArray, run: Int[Array, ""]) -> Scored:
    """The scores on one run's training half, and which tuples are related, with one axis of tuples."""
    half = jax.lax.stop_gradient(halves).take(run, 0)
    with jax.default_matmul_precision("highest"):
        scores, related = jax.lax.map(lambda block: scorer(half, block), blocks)
    return scores.ravel(), related.ravel()


def _fit_traced(scorer: Scorer, halves: Halves, tuples: Tuples, runs: int) -> _Fitted:
    def fit(run: Int[Array, ""]) -> tuple[Float[Array, ""], Bool[Array, ""]]:
        scores, related = _training_scores(scorer, halves, _in_blocks(tuples), run)
        return balanced_threshold(scores, related, jnp.arange(len(scores)) < len(tuples)), related.any()

    return jax.lax.map(fit, np.arange(runs), batch_size=None if devices.on_cpu() else 64)


@dataclasses.dataclass(frozen=True)
class _ScoreRuns:
    scorer: Scorer

    def __call__(self, shared: tuple[Halves, AnyArray], runs: Int[Array, " runs"]) -> Scored:
        return jax.lax.map(functools.partial(_training_scores, self.scorer, *shared), runs)


def _fit_eagerly(scorer: Scorer, halves: Halves, tuples: Tuples, runs: int) -> _Fitted:
    blocks = _in_blocks(tuples, _BLOCKS_AT_ONCE)
    parts = devices.replicate(np.split(blocks, len(blocks) // _BLOCKS_AT_ONCE))
    step = jax.device_count() * _RUNS_AT_ONCE
    thresholds, saw_related = np.zeros(runs), np.zeros(runs, bool)
    for start in range(0, runs, step):
        some = range(start, min(start + step, runs))
        by_device = np.resize(some, (jax.device_count(), _RUNS_AT_ONCE)).astype(np.int32)
        scored = devices.to_host(
            [devices.spread(_ScoreRuns(scorer), (halves, part), by_device) for part in parts]
        )
        scores, related = (
            np.dstack(each).reshape(step, -1)[:, : len(tuples)] for each in zip(*scored, strict=True)
        )
        for place, run in enumerate(some):
            thresholds[run] = threshold_by_sorting(scores[place], related[place])
            saw_related[run] = related[place].any()
    return thresholds, saw_related


def _tuples_to_fit(n: int, m: int, views: bool) -> Tuples:
    """All training tuples, or a sample that depends on nothing but n and m."""
    rng = np.random.default_rng(0)
    if views:
        matched = at_most(rng, n, 1, MAX_SCORES // 2).repeat(2, 1)
        unmatched = at_most(rng, n, 2, MAX_SCORES // 2)
        return np.vstack([matched, unmatched])
    small = n <= 128 and math.perm(n, m) > MAX_SCORES
    return at_most(rng, n, m, MAX_SCORES // 4 if small else MAX_SCORES)


def fit_thresholds(scorer: Scorer, halves: Halves, binding: Binding) -> Float[AnyArray, " runs"]:
    """Each run's balanced threshold on its training half."""
    masked, m = binding.masked, binding.m
    if isinstance(masked, OneModel):
        raise ValueError(
            "A threshold fitted on these samples would void the certificate. Fit it on other data, and give "
            "it as `thresholds`."
        )
    tuples = _tuples_to_fit(masked.n, m, views=halves.labels is None)
    runs = masked.k1 * masked.k2
    fit = _fit_traced if masked.traced else _fit_eagerly
    thresholds, saw_related = fit(scorer, halves, tuples, runs)

    cause = f"none of the {len(tuples):,} training tuples that a threshold is fitted on is related at m = {m}"
    binding.require(saw_related.any(), f"In every run, {cause}. Lower m, or give `thresholds`.")
    explained = any(note.kind == "needs" for note in binding.notes)
    if not masked.traced and not saw_related.all() and not explained:
        lacking = (~saw_related).sum()
        binding.note("needs", f"In {lacking} of {runs} runs, {cause}, so nothing passes it. Lower m.")
    return thresholds


def _one_for_each_run(binding: Binding) -> Float[AnyArray, " runs"]:
    thresholds, run_shape = as_numbers(binding.given.own_thresholds, "thresholds"), binding.masked.run_shape
    xp = namespace(thresholds)
    binding.require(
        thresholds.shape in (run_shape, ()) and xp.isfinite(thresholds).all(),
        f"thresholds must be one number for each run, of shape {run_shape} and finite, but has shape "
        f"{thresholds.shape}. Leave it out to have thresholds fitted.",
    )
    return xp.broadcast_to(thresholds, run_shape).ravel()


def _longest(vectors: Shaped[np.ndarray, "k1 k2 n 2 *views d"]) -> float:
    """The length of the longest embedding that is not broken, or infinity if they are traced."""
    if is_traced(vectors):
        return math.inf
    views = np.moveaxis(vectors, 4, 0) if vectors.ndim == 6 else [vectors]
    lengths = np.array([each_sample(lambda some: np.linalg.norm(some, axis=-1), view) for view in views])
    return float(lengths[np.isfinite(lengths)].max()) if np.isfinite(lengths).any() else math.inf


def given_thresholds(
    vectors: Shaped[np.ndarray, "k1 k2 n 2 *views d"], subtracted: int, binding: Binding
) -> Float[AnyArray, " runs"]:
    """A user's thresholds, for a score that is one similarity less so many others.

    They come on the scale of the scores. One that no score could reach is refused.
    """
    thresholds, distance = _one_for_each_run(binding), binding.given.options.distance
    size = namespace(thresholds).abs(thresholds)
    if distance == "euclidean" and not subtracted:
        binding.read_as = f"{binding.read_as}, which match up to the distance that the threshold gives"
        return -size.astype(np.float32)  # Whatever its sign, it can only mean a distance.
    if distance == "cosine":
        highest = 1.0 + subtracted
        reach = f"With cosines, this loss's scores lie between {-highest:g} and {highest:g}"
    else:
        longest = _longest(vectors)
        highest = 2 * subtracted * longest if distance == "euclidean" else (1 + subtracted) * longest**2
        reach = f"With embeddings of these lengths, no score of this loss is above {highest:.3g}"
    is_outside = (size if distance == "cosine" else thresholds) > highest * (1 + _ROUNDING)
    binding.require(
        ~is_outside.any(),
        lambda: (
            f"{reach}, so none could reach the threshold {thresholds[is_outside][0]:g}. Give a threshold "
            f"for `distance={distance!r}`, or the `distance` that it was chosen for."
        ),
    )
    return thresholds
