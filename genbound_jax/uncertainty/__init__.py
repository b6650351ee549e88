"""How far to trust plug-in values: floors, limits, intervals and paired tests.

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
    limits: from that bias to the limit of each core term.
    linking: from those to the limit of any other term, the library's or a user's.

The intervals:
    spread: the one rule, from a figure's spread over rows and runs to its error on new data.
    influence: each row's part in a mean over tuples.
    intervals: the intervals of the test risk, of the gap and of the bounds.
    choices: the further error of a learner whose runs are often equal.
    compare: the same rule on the differences between two reports.
    stored_changes: comparisons of reports that earlier releases made.

`constants` holds every value that was set by experiment, and says where it came from.
"""
