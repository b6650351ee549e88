"""The noise of a plug-in information: its bias to second order, as a table's own runs show it.

Each of the four informations is a sum over *cells*, the values of its variable. With A and B a cell's
frequency among the runs with s = 0 and with s = 1,

    information = sum over cells of [A log A + B log B - (A + B) log((A + B) / 2)] / 2.

Near A = B a cell's term is (A - B)^2 / (4 (A + B)). So chance adds about

    noise = sum over cells of Var(A - B) / (4 (A + B)).

For 0/1 losses and single runs this is about Miller and Madow's correction. Unlike theirs, it allows for the
correlation within an antithetic pair, and for losses that are split between levels.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from genbound_jax.uncertainty.units import CountTables, UnitLosses


class CellLayout(NamedTuple):
    """The cells of I_difference, I_pair, I_minus and I_plus, along one axis in that order.

    Attributes:
        from_pair: 1 where a cell includes a (minus, plus) cell.
        to_information: 1 where an information includes a cell.
        pair: the places of the (minus, plus) cells themselves.
        mirror: where each cell goes when minus and plus change places.
    """

    levels: int
    from_pair: Float[np.ndarray, "cells levels*levels"]
    to_information: Float[np.ndarray, "4 cells"]
    pair: slice
    mirror: Int[np.ndarray, " cells"]


@functools.cache
def cell_layout(levels: int) -> CellLayout:
    """The cells of losses that are counted on so many levels."""
    minus, plus = np.indices((levels, levels)).reshape(2, -1)
    variables = plus - minus, levels * minus + plus, minus, plus
    blocks = [np.unique(values)[:, None] == values for values in variables]
    sizes = [len(block) for block in blocks]
    of_difference, of_pair, of_minus, of_plus = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    return CellLayout(
        levels,
        from_pair=np.concatenate(blocks).astype(np.float32),
        to_information=np.eye(4, dtype=np.float32).repeat(sizes, 1),
        pair=slice(of_pair[0], of_pair[-1] + 1),
        mirror=np.concatenate([of_difference[::-1], of_pair[levels * plus + minus], of_plus, of_minus]),
    )


class CellSums(NamedTuple):
    """Sums over units, for each table. Where the first axis has length 2, it is s.

    Attributes:
        runs: the number of runs.
        counts: the sum of their shares of each cell.
        squares: the sum of the squared shares.
        products: the sum of the products of the shares of a pair's two runs. It is 0 for single runs.
    """

    runs: Float[np.ndarray, "2 1 *tables"]
    counts: Float[np.ndarray, "2 cells *tables"]
    squares: Float[np.ndarray, "2 cells *tables"]
    products: Float[np.ndarray, "1 cells *tables"]

    def tables(self, cells: CellLayout) -> CountTables:
        """The counts of (s, minus, plus)."""
        return self.counts[:, cells.pair].reshape(2, cells.levels, cells.levels, *self.counts.shape[2:])

    def mirrored(self, cells: CellLayout) -> CellSums:
        """The sums of the tables' mirror images."""
        return CellSums(self.runs[::-1], *(sums[::-1, cells.mirror] for sums in self[1:]))


def cell_sums(units: UnitLosses, cells: CellLayout) -> CellSums:
    """The sums of each table, with (k1, tuples) as the last axes."""
    of_pair = units.shares(cells.levels)
    shares = cells.from_pair @ of_pair.reshape(2, cells.levels**2, -1)
    shares = shares.reshape(2, -1, *of_pair.shape[2:])
    has_run = ~np.isnan(units.losses[:, :1])
    return CellSums(
        runs=has_run.sum(2, np.float32),
        counts=shares.sum(2),
        squares=np.einsum("scukt,scukt->sckt", shares, shares),
        products=np.einsum("cukt,cukt->ckt", *shares)[None],
    )


def cell_noise(sums: CellSums, *, paired: bool, pooled: bool) -> Float[np.ndarray, "cells groups tuples"]:
    """Var(A - B) / (4 (A + B)) for each cell, from unbiased estimates of the variances.

    A group is one supersample, or all of them if the tables are `pooled`. Either way the variance is that
    within supersamples, since more masks do not change how supersamples differ.
    """
    runs = np.maximum(sums.runs, 1)
    to_unbiased = runs / np.maximum(runs - 1, 1)
    # The variance of the count at each s, less their covariance.
    variances = sums.squares - sums.counts**2 / runs
    if paired:
        variances -= sums.products - sums.counts[0] * sums.counts[1] / runs
    variances *= to_unbiased

    by_supersample = variances, sums.counts, sums.runs
    variances, counts, runs = (each.sum(2, keepdims=True) if pooled else each for each in by_supersample)
    # A table that lacks a value of s reads no information, and so has no noise.
    per_run = runs.all(0) / np.maximum(runs, 1)
    variance = (variances * per_run**2).sum(0)
    frequency = (counts * per_run).sum(0)
    # The true ratio is at most A + B. Rounding in a cell that is all but empty could make it anything.
    return np.minimum(np.maximum(variance, 0) / np.maximum(4 * frequency, 1e-20), frequency)


def by_information(values: Float[np.ndarray, "cells *batch"], cells: CellLayout) -> Float[np.ndarray, "4 _"]:
    """The sum over the cells of each information, with the other axes flattened."""
    return cells.to_information @ values.reshape(len(values), -1)
