"""The rules that widen a limit's interval, where a standard error alone would cover too seldom."""

from __future__ import annotations

from typing import TypeAlias

import numpy as np
from jaxtyping import Float
from scipy.special import ndtri

from genbound_jax.core.catalog import CoreTerms
from genbound_jax.core.numerics import ratio
from genbound_jax.uncertainty.measured import Measured
from genbound_jax.uncertainty.overlap import hidden_variance
from genbound_jax.uncertainty.runs import RunLayout

Interval: TypeAlias = tuple[float, float]
# One value for each of the five informations that `CoreTerms` and `LimitTerms` start with.
Informations: TypeAlias = Float[np.ndarray, " 5"]


def margin_of_the_rows(measured: Measured, layout: RunLayout) -> float:
    """The least margin of an information, as a share of its plug-in value.

    A few supersamples can agree by chance, and do so often where most are alike and some are far off. Their
    rows are many, and show about how much they must differ. With x each row's share of the information, and
    d its excess over what the row's number of tuples predicts, the standard error is |d| / sum(x). Where a
    tuple has several rows, each row also acts on tuples that it does not start, which doubles d at least.
    """
    if layout.k1 == 1:
        return 0.0
    shares, excesses = [], []
    for part in measured.parts:
        by_row, row_tuples = part.counted.rows.information, part.counted.row_tuples
        predicted = by_row.sum(1, keepdims=True) * row_tuples / row_tuples.sum()
        roles = 2 if part.tuples > layout.n else 1
        shares.append(by_row)
        excesses.append(roles * (by_row - predicted))
    error = ratio(np.linalg.norm(measured.mixed(excesses)), measured.mixed(shares).sum())
    # Supersamples that overlap differ less than independent ones, and hide a further variance.
    for_overlap = (1 - (layout.overlap or 0)) * (1 + hidden_variance(layout.overlap, layout.k1))
    return float(ndtri(0.975) * np.sqrt(for_overlap) * error)


def with_margin_of_the_roots(interval: Interval, limit: float, plug_in: float, share: float) -> Interval:
    """Extends the square-root bound's interval to the limit +- `share` of its plug-in value.

    That bound is a mean of roots. It grows as the root of the mean information if all tuples leak more, but
    in proportion to it if more tuples leak. So it needs a larger part of `margin_of_the_rows` than the half
    that its information's interval passes on.
    """
    least = share * plug_in
    return min(interval[0], limit - least), max(interval[1], limit + least)


def zero_unless_clear(
    lower: Informations, margins: Informations, read: CoreTerms, shuffled: CoreTerms
) -> Informations:
    """Lowers an information's lower end to 0, unless it passes its value with shuffled masks by its margin.

    A fit to few tables can take noise for a leak. The shuffled masks show what noise alone gives.
    """
    excess = np.subtract(read[:5], np.mean(shuffled[:5], 1))
    return np.where(excess > margins, lower, 0)


def with_information_scale(interval: Interval, from_informations: Interval) -> Interval:
    """Extends an interval to the bound's values at both ends of its information's interval.

    A bound is the root of an information near zero, and nearly linear in it further up. So neither an
    interval that is symmetric in the bound nor one that is symmetric in the information is right everywhere.
    """
    return min(interval[0], from_informations[0]), max(interval[1], from_informations[1])


def above_the_gap(interval: Interval, gap: Interval) -> Interval:
    """Raises each end to that of the gap's interval, and to 0, since no true bound is below either."""
    return max(interval[0], gap[0], 0.0), max(interval[1], gap[1])
