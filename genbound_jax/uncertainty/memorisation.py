"""From the sums of the counting pass to each sample's memorisation (Feldman and Zhang, 2020) and its test.

A place is one column of one row of one supersample. A sample has a place in each supersample that holds it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from genbound_jax.core.numerics import ratio
from genbound_jax.counting.by_run import RunLosses
from genbound_jax.counting.eager import Counted
from genbound_jax.counting.means import Tree
from genbound_jax.counting.source import LossRange
from genbound_jax.losses.masked_runs import MaskedRuns
from genbound_jax.report.per_sample import Samples
from genbound_jax.uncertainty import significance
from genbound_jax.uncertainty.significance import PValues

ByPlace = Float[np.ndarray, "k1 n columns"]
# So many of the rows' losses in single runs are held at once.
_BLOCK_LOSSES = 2**19


class PlaceScores(NamedTuple):
    """One loss's figures at each place, on the scale of [0, 1].

    Attributes:
        train: the mean loss of the tuples that start there, in the runs that train on it.
        test: the same in the runs that hold it out.
        information: the mean over those tuples of what a 0/1 loss reveals. None for other losses.
        weight: the share of those tuples that are valid, and 0 where there is no figure.
    """

    train: ByPlace
    test: ByPlace
    information: ByPlace | None
    weight: ByPlace


def scores_of(counted: Counted, masked: MaskedRuns) -> PlaceScores:
    """The scores of one pass."""
    sums, k2 = counted.samples, masked.k2
    tuples = counted.row_tuples[:, None]
    if sums.satisfied is not None:
        trained, held_out = sums.satisfied
    else:
        # Unpaired tables are balanced as they are counted.
        ones = np.full((masked.k1, masked.n), k2 / 2) if masked.unpaired else masked.masks.sum(1)
        trained = np.stack([k2 - ones, ones], -1) * tuples
        held_out = trained[..., ::-1]
    valid_tuples = (trained + held_out) / k2
    has_both_roles = (trained > 0) & (held_out > 0)
    return PlaceScores(
        train=ratio(sums.losses.trained, trained),
        test=ratio(sums.losses.held_out, held_out),
        information=None if sums.information is None else ratio(sums.information, valid_tuples),
        weight=np.where(has_both_roles, ratio(valid_tuples, tuples), 0),
    )


class ScoredLoss(NamedTuple):
    """One loss of a mixture. `is_one_bit` says that a sample's loss in a run is 0 or 1, and no mean."""

    weight: float
    scores: PlaceScores
    by_run: RunLosses
    is_one_bit: bool


class _Places:
    """Which sample stands at each place. Without pairs, a row holds one sample and column 0 stands for it.

    Attributes:
        index: each distinct sample's position in the data, in rising order.
        sample_at: for each place, the number of its sample in `index`.
        columns: 2, or 1 without pairs.
    """

    def __init__(self, masked: MaskedRuns, indices: Int[np.ndarray, "k1 n 2"] | None) -> None:
        if masked.unpaired:
            positions = masked.positions.reshape(1, -1, 1)
        elif indices is None:
            positions = np.arange(2 * masked.k1 * masked.n).reshape(masked.k1, -1, 2)
        else:
            positions = indices
        self.index, numbers = np.unique(positions, return_inverse=True)
        self.sample_at = numbers.reshape(positions.shape)
        self.columns = positions.shape[-1]

    def add_up(self, values: Shaped[np.ndarray, "k1 n columns"]) -> Float[np.ndarray, " samples"]:
        """Each sample's sum over its places."""
        return np.bincount(self.sample_at.ravel(), values[..., : self.columns].ravel())

    def average(self, values: ByPlace, weights: ByPlace) -> Float[np.ndarray, " samples"]:
        """Each sample's weighted mean over its places."""
        own_weights = weights[..., : self.columns]
        return ratio(self.add_up(own_weights * values[..., : self.columns]), self.add_up(own_weights))


class _RowsByRun(NamedTuple):
    """For some rows, each sample's loss in each run, and whether the run held it out."""

    rows: slice
    losses: Float[np.ndarray, "k1 rows columns k2"]
    held_out: Bool[np.ndarray, "k1 rows columns k2"]


def _blocks(parts: Sequence[ScoredLoss], masked: MaskedRuns, columns: int) -> Iterator[_RowsByRun]:
    """The mixture's losses, a few rows at a time."""
    step = max(_BLOCK_LOSSES // (masked.k1 * masked.k2), 1)
    for start in range(0, masked.n, step):
        rows = slice(start, start + step)
        by_role = sum(np.float32(part.weight) * part.by_run.means(rows) for part in parts)
        by_row = np.transpose(by_role, (3, 1, 0, 2))[:, :, :, None]
        train, test = by_row[0], by_row[1]
        bits = np.ascontiguousarray(masked.masks[:, :, rows].swapaxes(1, 2))
        held_out = np.stack([bits, ~bits][:columns], 2)
        yield _RowsByRun(rows, np.where(held_out, test, train), held_out)


def _joined(blocks: Sequence[Tree]) -> Tree:
    """Figures for the places of all rows, from those of each block."""
    return jax.tree.map(lambda *each: np.concatenate(each, 1), *blocks)


def _paired_p_values(
    parts: Sequence[ScoredLoss], masked: MaskedRuns, places: _Places, partners: Int[np.ndarray, "k1 k2"]
) -> PValues:
    sums = []
    for _, losses, held_out in _blocks(parts, masked, places.columns):
        partners_losses = np.stack(
            [each.take(order, -1) for each, order in zip(losses, partners, strict=True)]
        )
        sums.append(significance.paired_sums(losses, partners_losses, held_out))
    by_sample = jax.tree.map(places.add_up, _joined(sums))
    if len(parts) == 1 and parts[0].is_one_bit:
        return significance.sign_test(by_sample)
    return significance.symmetry_test(by_sample)


def _unpaired_p_values(parts: Sequence[ScoredLoss], masked: MaskedRuns, places: _Places) -> PValues:
    """Each run draws a sample's role anew, so the runs of all its supersamples make one table.

    The test is given the sample's number of held-out runs in all of them, so only that may guide the splits.
    """
    ones = masked.masks.mean(1)
    held_out_shares = np.stack([ones, 1 - ones], -1)
    share = places.average(held_out_shares, np.ones_like(held_out_shares))[places.sample_at]
    counts = []
    for rows, losses, held_out in _blocks(parts, masked, places.columns):
        counts.append(significance.split_counts(losses, held_out, share[:, rows]))
    return significance.fisher_test(jax.tree.map(places.add_up, _joined(counts)))


def _p_values(parts: Sequence[ScoredLoss], masked: MaskedRuns, places: _Places) -> PValues:
    partners = significance.partners_of(masked.masks)
    if partners is None:
        return _unpaired_p_values(parts, masked, places)
    return _paired_p_values(parts, masked, places, partners)


def _information(
    parts: Sequence[ScoredLoss], masked: MaskedRuns, places: _Places
) -> Float[np.ndarray, " samples"]:
    """0/1 losses have it from their count tables. Others are split at a quantile of the sample's own."""
    of_tables = [
        part.weight * places.average(part.scores.information, part.scores.weight)
        for part in parts
        if part.scores.information is not None
    ]
    if len(of_tables) == len(parts):
        return np.sum(of_tables, 0)
    blocks = []
    for _, losses, held_out in _blocks(parts, masked, places.columns):
        information = significance.split_information(significance.split_counts(losses, held_out))
        blocks.append((information, (~np.isnan(losses)).sum(-1)))
    information, runs = _joined(blocks)
    has_figures = np.all([part.scores.weight[..., : places.columns] > 0 for part in parts], 0)
    return places.average(information, runs * has_figures)


def samples_of(
    parts: Sequence[ScoredLoss],
    masked: MaskedRuns,
    indices: Int[np.ndarray, "k1 n 2"] | None,
    loss_range: LossRange,
) -> Samples:
    """The samples for which every loss of a mixture has figures, in the units of the loss."""
    places = _Places(masked, indices)
    supersamples = np.min([places.add_up(part.scores.weight > 0) for part in parts], 0)
    kept = supersamples > 0
    train, test = np.zeros((2, len(places.index)))
    for part in parts:
        train += part.weight * places.average(part.scores.train, part.scores.weight)
        test += part.weight * places.average(part.scores.test, part.scores.weight)
    p_values = _p_values(parts, masked, places)[kept]
    return Samples(
        index=places.index[kept].astype(np.int64),
        memorisation=loss_range.span * (test - train)[kept],
        information=_information(parts, masked, places)[kept],
        runs=masked.k2 * supersamples[kept].astype(int),
        train_loss=loss_range.low + loss_range.span * train[kept],
        test_loss=loss_range.low + loss_range.span * test[kept],
        p_value=p_values,
        q_value=significance.q_values(p_values),
    )
