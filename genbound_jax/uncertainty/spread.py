"""The one rule for every interval: from the spread of a figure over rows and runs, to its error on new data.

A figure's `RowTable` has its value in each supersample, group of runs and block of rows. Its mean is the
figure. The rows of a supersample are independent, and there are many, so their spread shows how much the
figure owes to the luck of the data. The groups of runs show what it owes to masks and seeds.
"""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Float
from scipy.special import stdtr, stdtrit

RowTable: TypeAlias = Float[np.ndarray, "k1 groups blocks"]
Interval: TypeAlias = tuple[float, float]
# Differences below this share of what one sample can change are rounding.
_ROUNDING = 1e-4


class Sampling(NamedTuple):
    """How a design's rows were drawn from the data.

    Attributes:
        k1: the number of supersamples.
        rows: the number of rows in each.
        n: the size of a training set.
        overlap: the share of samples that two supersamples' rows have in common. It is 1 if not known.
    """

    k1: int
    rows: int
    n: int
    overlap: float

    @property
    def variance_kept(self) -> float:
        """The variance that the data give to a mean over supersamples, as a share of one supersample's."""
        return self.overlap + (1 - self.overlap) / self.k1

    @property
    def feedback(self) -> float:
        """The factor on the rows' variance for the effect that a sample has on the others by training.

        If sample i changes the loss of j, then j is apt to change that of i alike, so their losses are
        correlated. By Cauchy and Schwarz that adds at most as much again, where every sample that trains is
        also measured. With a base, only some are.
        """
        independent_rows = self.rows / self.variance_kept
        return 1 + min(independent_rows / self.n, 1.0)


class Error(NamedTuple):
    """The independent parts of a figure's squared standard error.

    Attributes:
        data: from drawing the data set, and the rows from it.
        runs: from the masks and the seeds of training.
        fit: from what the rows and runs do not show, such as the model behind a limit.
        degrees: the degrees of freedom of their sum.
    """

    data: float
    runs: float
    fit: float
    degrees: float

    @property
    def standard_error(self) -> float:
        """The root of the sum of the parts."""
        return float(np.sqrt(self.data + self.runs + self.fit))

    @property
    def margin(self) -> float:
        """Half of a 95% confidence interval.

        >>> round(Error(data=9.0, runs=16.0, fit=0.0, degrees=1000).margin, 1)
        9.8
        """
        return float(stdtrit(self.degrees, 0.975)) * self.standard_error

    def p_value(self, difference: float) -> float:
        """The two-sided p-value of a figure whose true value is 0."""
        return float(2 * stdtr(self.degrees, -abs(difference) / self.standard_error))


def _variance_of_mean(values: Float[np.ndarray, "*batch"], axis: int) -> float:
    """The squared standard error of a mean along one axis, averaged over the other axes."""
    count = values.shape[axis]
    return float(values.var(axis, ddof=1).mean() / count) if count > 1 else 0.0


def error_of(table: RowTable, sampling: Sampling, *, one_sample: float, fit: float = 0.0) -> Error:
    """The error of a figure, as an estimate of its mean over all data sets, masks and seeds.

    Args:
        table: the figure's values, in at least two groups and two blocks.
        sampling: how the rows were drawn.
        one_sample: how far one sample can move the figure of a supersample.
        fit: a further standard error, which the table does not show.
    """
    k1, groups, blocks = table.shape
    by_block, by_group = table.mean(1), table.mean(2)

    # Three variances of one supersample's figure. The noise of single losses is part of the other two.
    total = _variance_of_mean(by_block, 1)
    between = _variance_of_mean(by_group, 1)
    noise = _variance_of_mean(table - by_group[..., None], 1) / (blocks - 1)

    of_rows = sampling.feedback * sampling.variance_kept * max(total - noise, 0.0)
    of_losses = noise / k1
    of_whole_runs = max(between - noise, 0.0) / k1
    # Supersamples can differ by more than their rows and runs explain, if training depends much on the data.
    explained = of_rows + of_losses + of_whole_runs
    of_supersamples = max(_variance_of_mean(by_group.mean(1), 0) - explained, 0.0)

    # Where few rows carry the figure, their spread is often too small. So allow for one more like the oddest.
    oddest = float(abs(by_block - by_block.mean(1, keepdims=True)).max()) / blocks
    if oddest <= _ROUNDING * one_sample:
        oddest = one_sample
    of_one_more_row = (sampling.variance_kept * oddest) ** 2

    # Satterthwaite's degrees of freedom. The fit's error is taken as known.
    estimates = [
        (of_rows + of_losses + of_one_more_row, k1 * (blocks - 1)),
        (of_whole_runs, k1 * (groups - 1)),
        (of_supersamples, max(k1 - 1, 1)),
    ]
    data, runs = of_rows + of_supersamples + of_one_more_row, of_losses + of_whole_runs
    whole = data + runs + fit**2
    degrees = 1 / sum((variance / whole) ** 2 / its_degrees for variance, its_degrees in estimates)
    return Error(data, runs, fit**2, degrees)
