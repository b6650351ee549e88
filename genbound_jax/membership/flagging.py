"""Each sample's p-value and q-value, by the method that the design and the kind of loss call for."""

from __future__ import annotations

import bisect
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import betaln

from genbound_jax.core.numerics import ratio
from genbound_jax.membership import significance
from genbound_jax.membership.matching import Matching, by_role, of_runs
from genbound_jax.membership.places import BySample, Places
from genbound_jax.membership.run_losses import Block, RowLosses, blocks
from genbound_jax.membership.significance import PairedSums, PValues, SplitCounts
from genbound_jax.report.per_sample import FALSE_DISCOVERY_RATE
from genbound_jax.support.scratch import allocate

# The mask bits of so many other rows are tried on each sample.
_OTHER_ROWS = 32
_MOST_RUNS_ADVISED = 2**14


class Flags(NamedTuple):
    """The fields of `Samples` that say which are memorised beyond chance."""

    p_value: PValues
    q_value: PValues
    method: Literal["tests", "mirror"]
    runs_needed: int | None


class _Tested(NamedTuple):
    """Each sample's p-value, and the least that it could have with some multiple of its runs."""

    p_values: PValues
    least_p_values: Callable[[BySample], PValues]


class _OtherRows:
    """How far the mask bits of other rows move a sample's loss, beside its own bit.

    Holding a sample out trains the other sample of its row, which may move its loss too. That sample is no
    nearer to it than those of other rows are. So the effects of their bits show how large such effects are.
    """

    def __init__(self, places: Places, matching: Matching) -> None:
        self._masks, self._places, self._pairs = matching.masked.masks, places, matching.runs
        self._others = min(_OTHER_ROWS, matching.masked.n - 1)
        # For each sample, the effect of its own row's bit and then of each other row's.
        self._effects = allocate((1 + self._others, len(places.index)), np.float32)
        self._squares = np.zeros(len(places.index))

    def _changes_and_signs(
        self, block: Block
    ) -> tuple[Float[np.ndarray, "k1 rows 2 runs"], Float[np.ndarray, "k1 rows+others runs"]]:
        """How the losses change over the runs, and the bits of these rows and the next ones, as -1 or 1."""
        assert isinstance(block.rows, slice)
        rows = np.arange(block.rows.start, block.rows.stop + self._others)
        bits = self._masks.take(rows, 2, mode="wrap").swapaxes(1, 2)
        signs = np.where(bits, np.float32(1), np.float32(-1)).copy()
        if self._pairs is not None:
            first, second = self._pairs[..., 0], self._pairs[..., 1]
            changes = significance.differences(of_runs(block.losses, first), of_runs(block.losses, second))
            return changes, of_runs(signs, first)
        runs = (~np.isnan(block.losses)).sum(-1, keepdims=True)
        means = ratio(np.nansum(block.losses, -1, float, keepdims=True), runs).astype(np.float32)
        return significance.differences(block.losses, means), signs

    def add(self, block: Block) -> None:
        changes, signs = self._changes_and_signs(block)
        effects = changes @ sliding_window_view(signs, 1 + self._others, 1)
        effects[:, :, 1] *= -1  # Column 1 is held out where the bit is 0.
        samples = self._places.sample_at[:, block.rows].ravel()
        for totals, of_one_row in zip(self._effects, effects.reshape(len(samples), -1).T, strict=True):
            np.add.at(totals, samples, of_one_row)
        np.add.at(self._squares, samples, np.square(changes, dtype=float).sum(-1).ravel())

    def p_values(self, kept: Bool[np.ndarray, " samples"]) -> PValues:
        """The rank of each sample's own effect among those of other rows on all samples. Call it once."""
        self._effects *= ratio(kept, np.sqrt(self._squares))
        null = self._effects[1:].reshape(-1)
        np.abs(null, out=null).sort()
        of_the_kept = null[self._others * (~kept).sum() :]
        ranks = significance.rank_among(self._effects[0], of_the_kept)
        least_rank = 1 / (1 + 2 * len(of_the_kept))
        if least_rank * kept.sum() > FALSE_DISCOVERY_RATE:
            # Among so few rows no rank could pass, so an effect beyond all others goes by its test alone.
            ranks[ranks == least_rank] = 0
        return ranks


def _paired_test(sums: PairedSums, *, is_one_bit: bool) -> _Tested:
    test = significance.sign_test if is_one_bit else significance.symmetry_test

    def least_p_values(multiple: BySample) -> PValues:
        pairs = np.floor(multiple * sums.pairs + 1e-9)
        return 0.5**pairs if is_one_bit else test(PairedSums(differences=pairs, squares=pairs, pairs=pairs))

    return _Tested(test(sums), least_p_values)


def _unpaired_test(counts: SplitCounts, runs: BySample, held_out_share: BySample) -> _Tested:
    def least_p_values(multiple: BySample) -> PValues:
        """One in the number of ways to choose the held-out runs."""
        total = multiple * runs
        held_out = total * held_out_share
        return (total + 1) * np.exp(betaln(held_out + 1, total - held_out + 1))

    return _Tested(significance.fisher_test(counts), least_p_values)


def _evidence(
    losses: RowLosses, places: Places, matching: Matching, runs: BySample, *, is_one_bit: bool
) -> tuple[PairedSums, _Tested]:
    """One pass over the rows, for the sums of the mirror statistic and for the tests."""
    masked, kept = matching.masked, runs > 0
    # Without pairs, the runs of all of a sample's supersamples make one table. Fisher's test is given its
    # number of held-out runs in all of them, so only that may guide the splits.
    ones = masked.masks.mean(1)
    by_place = np.stack([ones, 1 - ones], -1)
    held_out_share = places.average(by_place, np.ones_like(by_place))
    has_other_rows = not masked.unpaired and masked.n > 1
    other_rows = _OtherRows(places, matching) if has_other_rows else None

    of_blocks = []
    for block in blocks(losses, masked):
        sums = significance.paired_sums(*by_role(block.losses, matching.pairs(block.bits)))
        counts = None
        if matching.runs is None:
            shares = held_out_share[places.sample_at[:, block.rows]]
            counts = significance.split_counts(block.losses, block.held_out, shares)
        of_blocks.append((sums, counts))
        if other_rows:
            other_rows.add(block)
    sums, counts = jax.tree.map(lambda *each: places.add_up(np.concatenate(each, 1))[kept], *of_blocks)

    if counts is None:
        tested = _paired_test(sums, is_one_bit=is_one_bit)
    else:
        all_runs = masked.k2 * places.add_up(np.ones_like(by_place))
        tested = _unpaired_test(counts, all_runs[kept], held_out_share[kept])
    if other_rows:
        tested = tested._replace(p_values=np.maximum(tested.p_values, other_rows.p_values(kept)[kept]))
    return sums, tested


def _could_pass_alone(tested: _Tested, multiple: BySample) -> Bool[np.ndarray, " samples"]:
    """Which samples a test could flag though it flagged no other, with some multiple of their runs."""
    return tested.least_p_values(multiple) * len(multiple) <= FALSE_DISCOVERY_RATE


def _runs_needed(tested: _Tested, runs: BySample) -> int | None:
    """The least even number of runs of each sample with which most could pass alone."""

    def is_enough(pairs: int) -> bool:
        return bool(_could_pass_alone(tested, 2 * pairs / runs).mean() > 0.5)

    pairs = bisect.bisect_left(range(_MOST_RUNS_ADVISED // 2), True, key=is_enough)
    return 2 * pairs if 2 * pairs < _MOST_RUNS_ADVISED else None


def flags_of(
    losses: RowLosses, places: Places, matching: Matching, runs: BySample, *, is_one_bit: bool
) -> Flags:
    """The tests if most samples have runs enough to pass one alone, and otherwise the mirror statistic.

    Args:
        losses: those in which only a sample's own role differs.
        places: where the samples stand.
        matching: how the runs are paired.
        runs: how many runs each sample has. Those without any get no entry.
        is_one_bit: whether a sample's loss in a run is 0 or 1, and no mean.
    """
    sums, tested = _evidence(losses, places, matching, runs, is_one_bit=is_one_bit)
    p_values = tested.p_values
    has_enough_runs = _could_pass_alone(tested, np.ones(len(p_values)))
    if 2 * has_enough_runs.sum() > len(p_values) or not len(p_values):
        return Flags(p_values, significance.benjamini_hochberg(p_values), "tests", None)

    mirrored = significance.mirror(ratio(sums.differences, np.sqrt(sums.pairs)))
    # A sample that is in many supersamples, as `include` makes it, need not wait for others to stand out.
    bonferroni = np.where(has_enough_runs, len(p_values) * p_values, 1)
    return Flags(p_values, np.minimum(mirrored, bonferroni), "mirror", _runs_needed(tested, runs[runs > 0]))
