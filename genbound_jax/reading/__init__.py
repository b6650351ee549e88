"""The one reader of data, labels, groups and `include`. Start at `pool.py`.

Workers import this package, so it does not import JAX, and it waits with pandas until a table needs it.
"""
