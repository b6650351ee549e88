"""What the losses reveal about single samples: which are memorised, and how well membership can be told.

In the order of reading:

- `places`: which sample stands where, and its mean losses from the counting pass.
- `run_losses`: each sample's loss in each single run.
- `sizes` and `matching`: which run that trained on a sample is set against which that held it out.
- `significance` and `flagging`: p-values, the mirror statistic, and the choice between them.
- `attacks` and `leakage`: membership tests, and their success with its intervals.
- `examination`: all of these for one estimate.
"""
