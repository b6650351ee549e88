"""Each sample's loss in each single run, in the three forms that are needed of it.

At m > 1 that loss is a mean over tuples that start with the sample. All are on the scale on which the
declared range is [0, 1].
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from genbound_jax.counting import stream
from genbound_jax.counting.eager import CountedLoss
from genbound_jax.counting.planning import few_tuples
from genbound_jax.counting.source import Source, StreamedRoute
from genbound_jax.counting.tile import LARGEST, RunSums
from genbound_jax.counting.tuples import Tuples, all_or_sample
from genbound_jax.losses.masked_runs import MaskedRuns
from genbound_jax.support.scratch import release

Rows = slice | Int[np.ndarray, " rows"]
_ByRole = Float[np.ndarray, "rows runs 2"]
# From some rows to the training and held-out loss of each in each run. It is NaN without a valid tuple.
RowLosses = Callable[[Rows], _ByRole]

# So many of the rows' losses in single runs are held at once.
_BLOCK_LOSSES = 2**18
# A further pass takes about so many losses of valid tuples, within these limits on the tuples of each row.
_FURTHER_LOSSES, _LEAST_A_ROW, _MOST_A_ROW = 2**21, 16, 256
# A user's list is taken whole up to this length, since it may give some rows only a tuple or two.
_WHOLE_LIST = 2**18


class Block(NamedTuple):
    """For some rows, each sample's loss in each run, and each row's mask bit."""

    rows: Rows
    losses: Float[np.ndarray, "k1 rows columns k2"]
    bits: Bool[np.ndarray, "k1 rows k2"]

    @property
    def held_out(self) -> Bool[np.ndarray, "k1 rows columns k2"]:
        """Which runs did not train on each sample."""
        return np.stack([self.bits, ~self.bits][: self.losses.shape[2]], 2)


def block_of(by_role: _ByRole, masked: MaskedRuns, rows: Rows) -> Block:
    """Losses by role, rearranged by column. Without pairs a row holds one sample."""
    by_row = by_role.reshape(-1, masked.k1, 1, masked.k2, 2).swapaxes(0, 1)
    train, test = by_row[..., 0], by_row[..., 1]
    bits = np.ascontiguousarray(masked.masks[:, :, rows].swapaxes(1, 2))
    held_out = np.stack([bits] if masked.unpaired else [bits, ~bits], 2)
    return Block(rows, np.where(held_out, test, train), bits)


def blocks(losses: RowLosses, masked: MaskedRuns) -> Iterator[Block]:
    """The losses of all rows, a few rows at a time."""
    step = max(_BLOCK_LOSSES // (masked.k1 * masked.k2), 1)
    for start in range(0, masked.n, step):
        rows = slice(start, min(start + step, masked.n))
        yield block_of(losses(rows), masked, rows)


def _means(*passes: RunSums) -> RowLosses:
    """Over the valid tuples of some passes together."""

    def of_rows(rows: Rows) -> _ByRole:
        counts = sum(each.counts[rows] for each in passes)
        means = sum(each.losses[rows] for each in passes) / np.where(counts > 0, counts, np.nan)
        jax.tree.map(release, passes)
        return np.asarray(means)

    return of_rows


def as_counted(loss: CountedLoss) -> RowLosses:
    """The losses behind the report's risks."""
    return _means(loss.by_run)


def unclipped(loss: CountedLoss) -> RowLosses:
    """The losses as they were before any was moved into the range."""
    losses, counts, before = loss.by_run
    return _means(RunSums(losses if before is None else before, counts))


def _with_crossed(loss: CountedLoss, crossed: Source, seed: int) -> RowLosses:
    """The mean of a loss and its crossed form, on the same few tuples for each row, from a further pass.

    Any tuples that were chosen without a look at the runs give valid tests. More give more power. Which they
    are depends on neither the route nor the device.
    """
    source, (route, counted, _, listed) = loss.source, loss.plan
    n = source.n
    a_row = np.clip(_FURTHER_LOSSES // (n * source.k1 * source.k2), _LEAST_A_ROW, _MOST_A_ROW)
    count = math.ceil(n * a_row / source.shares.valid)
    if listed is not None:
        count = max(count, math.ceil(_WHOLE_LIST / source.shares.ever_valid))
    if counted <= 2 * count:  # The crossed form alone on all of them is then no more work.
        if isinstance(route, StreamedRoute):
            return _means(loss.by_run, stream.run_sums(route, [crossed]))
        count = counted

    def blocks() -> Iterable[Tuples]:
        rng = np.random.default_rng([seed, 0])
        if listed is not None:
            return [listed[np.sort(rng.choice(counted, count, replace=False))]]
        return all_or_sample(rng, n, source.m, count)

    return _means(stream.run_sums(source.route(blocks, count, 2), [source, crossed]))


def without_partners(loss: CountedLoss, seed: int) -> RowLosses:
    """Losses in which only the sample's own role differs between training and held out.

    As counted, a training sample has training partners in its tuples, and a held-out one has held-out
    partners. A sample that the learner ignores then shows its partners' gap. So here it gets the partners of
    both halves in every run. Losses that were stored by role have no such tuples. Their held-out loss is
    lowered by the partners' share of the mean gap, which is m - 1 parts in m.
    """
    m, losses = loss.source.m, as_counted(loss)
    if m == 1:
        return losses
    if crossed := loss.source.crossed():
        return _with_crossed(loss, crossed, seed)
    means = loss.means[loss.recipe.levels]
    partners_gap = max((means.test - means.train).mean() / means.valid_share, 0) * (m - 1) / m
    by_role = np.array([0, partners_gap], np.float32)
    return lambda rows: losses(rows) - by_role


def single_tuples(loss: CountedLoss, masked: MaskedRuns) -> Block:
    """For some rows, the unclipped losses of one tuple that starts with each."""
    source = loss.source
    count = min(source.n, max(_BLOCK_LOSSES // max(masked.k1 * masked.k2, source.m), 1))
    drawn = few_tuples(source, loss.plan.listed, np.random.default_rng(0), count)
    rows, firsts = np.unique(drawn[:, 0], return_index=True)
    by_role = source.unclipped(drawn[firsts]).astype(np.float32).clip(-LARGEST, LARGEST)
    return block_of(by_role.transpose(3, 1, 2, 0), masked, rows)


def mixture(weights: Sequence[float], parts: Sequence[RowLosses]) -> RowLosses:
    """The weighted mean of some losses, over those in which a row has a valid tuple."""
    if len(parts) == 1:
        return parts[0]

    def of_all(rows: Rows) -> _ByRole:
        total = in_all = np.zeros((), np.float32)
        for weight, of_rows in zip(np.array(weights, np.float32), parts, strict=True):
            values = of_rows(rows)
            total = total + weight * np.nan_to_num(values)
            in_all = in_all + weight * ~np.isnan(values)
        return total / np.where(in_all > 0, in_all, np.nan)

    return of_all
