"""Each sample's loss in each single run, in the three forms that are needed of it.

At m > 1 that loss is a mean over tuples that start with the sample. All are on the scale on which the
declared range is [0, 1].
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from genbound_jax.counting import stream
from genbound_jax.counting.by_run import RunLosses
from genbound_jax.counting.eager import Counted
from genbound_jax.counting.planning import few_tuples, route_for_tests, tested_tuples
from genbound_jax.counting.source import Source
from genbound_jax.counting.tuples import Tuples
from genbound_jax.losses.masked_runs import MaskedRuns

Rows = slice | Int[np.ndarray, " rows"]
# From some rows to the training and held-out loss of each in each run. It is NaN without a valid tuple.
RowLosses = Callable[[Rows], Float[np.ndarray, "rows k1 k2 2"]]

# So many of the rows' losses in single runs are held at once.
_BLOCK_LOSSES = 2**18
# A further pass takes about so many losses of valid tuples, within these limits on the tuples of each row.
_FURTHER_LOSSES, _LEAST_A_ROW, _MOST_A_ROW = 2**21, 16, 256
# An infinite loss is cut to this.
_LARGEST = 1e12


class LazyRunLosses:
    """Each row's losses in each run, on the `tested_tuples`. A further pass finds them when they are needed.

    Args:
        listed: the counted tuples, if the user listed them.
        counted: how many tuples were counted.
        seed: that of the counting.
        of_counted: the losses on all counted tuples, if the counting kept them.
    """

    def __init__(
        self, source: Source, listed: Tuples | None, counted: int, seed: int, of_counted: RunLosses | None
    ) -> None:
        self._source = source
        self._route = functools.partial(route_for_tests, source, listed, counted, seed)
        self._of_all_rows = of_counted if tested_tuples(source, counted) == counted else None

    def means(self, rows: Rows) -> Float[np.ndarray, "rows k1 k2 2"]:
        """The losses behind the report's risks."""
        self._of_all_rows = self._of_all_rows or stream.run_losses(self._route(), [self._source])
        return self._of_all_rows.means(rows)

    def unclipped(self, rows: Rows) -> Float[np.ndarray, "rows k1 k2 2"]:
        """The losses as they were before any was moved into the range. A pass takes only these rows."""
        numbers = np.arange(self._source.n)[rows]
        by_run = self._of_all_rows or stream.run_losses(self._route(numbers), [self._source])
        return by_run.means(rows, clipped=False)


class MeasuredLoss(NamedTuple):
    """One loss of a mixture, after it was counted.

    Attributes:
        weight: its share of the mixture.
        source: the loss.
        counted: the result of its pass.
        by_run: each row's losses in each run.
        binary: whether every loss is 0 or 1, once clipped.
        listed: the tuples that the user listed, sorted by first row, or None.
    """

    weight: float
    source: Source
    counted: Counted
    by_run: LazyRunLosses
    binary: bool
    listed: Tuples | None


class Block(NamedTuple):
    """For some rows, each sample's loss in each run, and each row's mask bit."""

    rows: Rows
    losses: Float[np.ndarray, "k1 rows columns k2"]
    bits: Bool[np.ndarray, "k1 rows k2"]

    @property
    def held_out(self) -> Bool[np.ndarray, "k1 rows columns k2"]:
        """Which runs did not train on each sample."""
        return _held_out(self.bits, self.losses.shape[2])


def _held_out(bits: Bool[np.ndarray, "k1 rows k2"], columns: int) -> Bool[np.ndarray, "k1 rows columns k2"]:
    return np.stack([bits, ~bits][:columns], 2)


def block_of(by_role: Float[np.ndarray, "rows k1 k2 2"], masked: MaskedRuns, rows: Rows) -> Block:
    """Losses by role, rearranged by column. Without pairs a row holds one sample."""
    by_row = np.transpose(by_role, (3, 1, 0, 2))[:, :, :, None]
    train, test = by_row[0], by_row[1]
    bits = np.ascontiguousarray(masked.masks[:, :, rows].swapaxes(1, 2))
    held_out = _held_out(bits, 1 if masked.unpaired else 2)
    losses = np.where(held_out, test, train)
    return Block(rows, losses, bits)


def blocks(losses: RowLosses, masked: MaskedRuns) -> Iterator[Block]:
    """The losses of all rows, a few rows at a time."""
    step = max(_BLOCK_LOSSES // (masked.k1 * masked.k2), 1)
    for start in range(0, masked.n, step):
        rows = slice(start, min(start + step, masked.n))
        yield block_of(losses(rows), masked, rows)


def _mean_of_sources(loss: MeasuredLoss, sources: Sequence[Source], seed: int) -> RowLosses:
    """A further pass, in which all sources get the same few tuples for each row."""
    source, count = loss.source, int(loss.counted.row_tuples.sum())
    if loss.listed is None:
        a_row = np.clip(_FURTHER_LOSSES // (source.n * source.k1 * source.k2), _LEAST_A_ROW, _MOST_A_ROW)
        count = min(math.ceil(source.n * a_row / source.shares.valid), count)
    return stream.run_losses(route_for_tests(source, loss.listed, count, seed), sources).means


def without_partners(loss: MeasuredLoss, seed: int) -> RowLosses:
    """Losses in which only the sample's own role differs between training and held out.

    As counted, a training sample has training partners in its tuples, and a held-out one has held-out
    partners. A sample that the learner ignores then shows its partners' gap. So here it gets the partners of
    both halves in every run. Losses that were stored by role have no such tuples. Their held-out loss is
    lowered by the partners' share of the mean gap, which is m - 1 parts in m.
    """
    source = loss.source
    if source.m == 1:
        return loss.by_run.means
    if crossed := source.crossed():
        return _mean_of_sources(loss, [source, crossed], seed)
    means = loss.counted.means
    partners_gap = max((means.test - means.train).mean() / means.valid_share, 0) * (source.m - 1) / source.m
    by_role = np.array([0, partners_gap], np.float32)
    return lambda rows: loss.by_run.means(rows) - by_role


def single_tuples(loss: MeasuredLoss, masked: MaskedRuns) -> Block:
    """For some rows, the unclipped losses of one tuple that starts with each."""
    source = loss.source
    count = min(source.n, max(_BLOCK_LOSSES // max(masked.k1 * masked.k2, source.m), 1))
    drawn = few_tuples(source, loss.listed, np.random.default_rng(0), count)
    rows, firsts = np.unique(drawn[:, 0], return_index=True)
    by_role = source.unclipped(drawn[firsts]).astype(np.float32).clip(-_LARGEST, _LARGEST)
    return block_of(by_role.transpose(3, 1, 2, 0), masked, rows)


def mixture(losses: Sequence[MeasuredLoss], form: Callable[[MeasuredLoss], RowLosses]) -> RowLosses:
    """The weighted mean of one form of each loss, over the losses in which a row has a valid tuple."""
    parts = [(np.float32(loss.weight), form(loss)) for loss in losses]
    if len(parts) == 1:
        return parts[0][1]

    def of_all(rows: Rows) -> Float[np.ndarray, "rows k1 k2 2"]:
        total: np.ndarray = np.zeros((), np.float32)
        weights: np.ndarray = np.zeros((), np.float32)
        for weight, of_rows in parts:
            values = of_rows(rows)
            total = total + weight * np.nan_to_num(values)
            weights = weights + weight * ~np.isnan(values)
        return total / np.where(weights > 0, weights, np.nan)

    return of_all
