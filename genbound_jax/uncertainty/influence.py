"""From the values of single tuples, to each row's influence on their mean.

A row counts in every place of a tuple, so its influence is that of all the tuples that hold it. This is the
jackknife over rows, as for any U-statistic (Arvesen, 1969).
"""

from __future__ import annotations

import jax
import numpy as np
import scipy.sparse
from jaxtyping import Float

from genbound_jax.core.numerics import ratio
from genbound_jax.counting.means import weighted_sum
from genbound_jax.uncertainty.measured import Measured, Part
from genbound_jax.uncertainty.runs import RunLayout
from genbound_jax.uncertainty.spread import RowTable
from genbound_jax.uncertainty.subset import Replicates

ByTuple = Float[np.ndarray, "k1 groups tuples"]


class _Influences:
    """How the tuples of one loss's subset lie on the rows."""

    def __init__(self, part: Part, layout: RunLayout) -> None:
        tuples, rows = part.few_tuples, layout.rows
        # Tuples that hold every row differ only in their order, and are told apart by the first.
        members = tuples if tuples.shape[1] < rows else tuples[:, :1]
        self._count, self._places = members.shape
        self._counted_share = min(self._count / (part.tuples * part.recipe.ever_valid), 1.0)
        self._blocks = layout.row_blocks
        starts = self._places * np.arange(self._count + 1)
        entries = np.ones(members.size), members.ravel(), starts
        self._holds = scipy.sparse.csr_array(entries, shape=(self._count, rows))
        self._in_blocks = self._holds @ self._blocks

        # Each tuple's share of the valid ones, as a multiple of the mean share.
        self._weights = np.ones((1, 1, self._count))
        if part.few_valid is not None:
            valid = part.few_valid.mean(0)
            supersamples = np.arange(layout.k1)[:, None]
            by_group = [valid[supersamples, runs].mean(1) for runs in layout.runs_of(layout.table_groups)]
            self._weights = np.stack(by_group, 1) / np.mean(by_group)

    def _squares(self, values: Float[np.ndarray, "k1 tuples"]) -> tuple[float, float]:
        """The sum of the squares of the rows' sums, and that of the squares of the values themselves."""
        return float(((values @ self._holds) ** 2).sum()), float((values**2).sum())

    def table(self, values: ByTuple) -> RowTable:
        """The table of the values' mean over valid tuples, less that mean."""
        k1, groups, count = values.shape
        rows, blocks = self._blocks.shape
        values = values - values.mean() * self._weights
        by_group = values.mean(2, keepdims=True)
        centred = values - by_group

        # A tuple's own square counts in each of its rows. It belongs in the variance once, and only as far as
        # the subset is all the tuples that were counted. Take the rest out, but for one standard error.
        of_rows, of_tuples = self._squares(centred.mean(1))
        by_chance = (self._places - self._counted_share) * of_tuples * (1 - np.sqrt(2 / (k1 * rows)))
        signal = np.sqrt(max(1 - ratio(by_chance, of_rows), self._counted_share / self._places))
        jackknife = (rows - 1) / (rows - self._places)
        sums = (centred.reshape(-1, count) @ self._in_blocks).reshape(k1, groups, blocks)
        return self._of_whole_groups(by_group, centred) + signal * jackknife * blocks / count * sums

    def _of_whole_groups(self, by_group: ByTuple, centred: ByTuple) -> Float[np.ndarray, "k1 groups 1"]:
        """The means of the groups of runs, without the spread that they owe to the choice of the subset."""
        by_supersample = by_group.mean(1, keepdims=True)
        deviations = by_group - by_supersample
        by_chance = (1 - self._counted_share) * centred.var(1).mean() / self._count
        kept = 1 - min(ratio(by_chance, np.mean(deviations**2)), 1)
        return by_supersample + np.sqrt(kept) * deviations

    def share_of_one_sample(self) -> float:
        """The share of the valid tuples that hold a sample. Those that are in many weigh more."""
        shares = self._weights.mean(1) / self._count
        of_rows, of_tuples = self._squares(shares)
        by_chance = self._places * (1 - self._counted_share) * of_tuples
        of_a_row = (of_rows - by_chance) / (len(shares) * self._places)
        return max(of_a_row, self._places / self._blocks.shape[0]) / 2


def row_tables(measured: Measured, layout: RunLayout) -> tuple[Replicates, float]:
    """The `RowTable` of both risks and of each term, and how far one sample can move a risk."""
    tables, one_sample = [], []
    for part in measured.parts:
        influences = _Influences(part, layout)
        by_tuple = part.subset.pseudo_values(layout.runs_of(layout.table_groups))
        tables.append(jax.tree.map(influences.table, by_tuple))
        largest_loss = float(part.subset.losses.max()) or 1.0
        one_sample.append(largest_loss * influences.share_of_one_sample() * part.means.valid_share)
    return measured.mixed(tables), float(weighted_sum(measured.weights, one_sample))
