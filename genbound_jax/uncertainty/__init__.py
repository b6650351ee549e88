"""How far to trust plug-in values: floors, limits, intervals, paired tests and tests of single samples.

`assessment.assess` is the entry. To check the method, read the modules in this order.

What is measured:
    runs: the runs as independent units, and the groups of them that a jackknife leaves out.
    subset: a few thousand tuples, which are counted again under each such change.
    measured: the plug-in means, and the figures that follow from them after a change.

The limit, which estimates a bound's value at unlimited masks:
    units: each tuple's losses, unit by unit.
    noise: the bias of each plug-in information, to second order.
    clustering: groups of tuples that look alike.
    expectation: the exact mean bias and mean noise under a cluster's law.
    correction: the chain from these to the bias of one loss.
    limits: from that bias to the limit of each bound.

The intervals:
    variances: the sources of error, and the formula of a margin.
    overlap: the variance that supersamples from one data set hide.
    widening: each rule that widens a limit's interval.
    intervals: the intervals of the gap, of limits, and of bounds without limits.
    shortage: what would narrow them most.
    compare: paired tests of two reports.

`constants` holds every value that was set by hand, and says where it came from.
"""
