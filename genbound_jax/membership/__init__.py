"""What the losses reveal about single samples: which are memorised, and how well membership can be told.

In the order of reading:

- `run_losses`: each sample's loss in each single run.
- `matching`: which run that trained on a sample is set against which that held it out.
- `places`: which sample stands where, and its mean losses.
- `significance` and `flagging`: p-values, the mirror statistic, and the choice between them.
- `leakage`: membership tests, and their success with its intervals.
- `examination`: all of these for one estimate.
"""
