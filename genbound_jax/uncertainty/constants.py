"""Every value that the limits and intervals take from experiment, and not from a formula.

`python -m benchmarks.ablation` removes each in turn, on the *tuning learners*: those of `benchmarks.limits`
and some with independent errors. tests/test_constants.py has recorded figures that move without each.
Sizes that only bound time or memory stand beside the code that they bound.
"""

from __future__ import annotations

import dataclasses


@dataclasses.dataclass(frozen=True)
class Constants:
    """The values, and where each came from.

    Attributes:
        components: the number of clusters, besides their mirror images. On the tuning learners 16 made the
            square-root limit move more with the seed, and 64 took longer and was no more accurate.
        rounds: the rounds of EM. On the tuning learners 20 were no more accurate.
        cluster_levels: the most levels that losses are split on for clustering. Two cannot tell a steady
            loss of 1/2 from one that is 0 or 1 by chance. Five were little better, and have eight times
            the categories.
        pseudo_count: how many units of the mean table each cluster is given. It keeps every logarithm
            finite, and its size matters little.
        quiet_leak: the least leak of a table that has no odd run, as a share of what one odd run reads.
            It was chosen on the tuning learners with rare errors, whose square-root limit is a third to a
            half too high without it.
        fit_error: the standard error of the modelled bias, as a share of it. It was chosen so that the
            tuning learners' intervals cover where rows are so many that no other error is left.
        root_error: the standard error of the square-root limit from how evenly the tuples leak, as a share
            of sqrt(2 bias). It was chosen for coverage on the tuning learners that are networks.
        choice_error: the standard error of a gap that equal runs hide, as a share of the test risk's. It was
            chosen for coverage at n = 0.9, on the first six of `benchmarks.new_learners.FEW_CHOICES`.
        choice_leak: the information that comes with such a gap, as a share of it. On those learners the true
            informations are 0.1 to 0.4 times the true gaps.
        choice_root: the same for the mean of sqrt(2 I_difference), which is 1.3 to 2.9 times those gaps.
        fit_correlation: the correlation of the fit's errors in two reports of one design. Both lean the
            same way, and each has errors of its own, so it is halfway between none and 1. It is a
            judgement, whose false alarms `benchmarks.coverage` counts.
        least_masks: the least k2 that gets limits. It is a judgement: fewer were not measured.
        least_rows: the least number of rows that gets no note. It is a judgement: with fewer, the spread of
            the rows is itself too uncertain.
        rows_a_place: a larger tuple needs this times m, up to `least_rows` more than m. A judgement too.
        least_tables: the least k1 x tuples that gets limits, which is one table for each cluster.
    """

    components: int = 32
    rounds: int = 10
    cluster_levels: int = 3
    pseudo_count: float = 0.03
    quiet_leak: float = 1 / 8
    fit_error: float = 0.08
    root_error: float = 0.1
    choice_error: float = 0.75
    choice_leak: float = 0.35
    choice_root: float = 1.5
    fit_correlation: float = 0.5
    least_masks: int = 16
    least_rows: int = 10
    rows_a_place: int = 3
    least_tables: int = 32


CONSTANTS = Constants()
