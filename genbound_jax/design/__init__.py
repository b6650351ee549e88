"""Supersamples and masks: which samples each of the k1 x k2 runs trains on.

Importing this package does not import JAX, which jobs in other frameworks do not need.
"""

from genbound_jax.design.checks import check_tuples_fit, checked_design, design_arrays, n_for_rows, pop_design
from genbound_jax.design.draws import draw_design, draw_traced_design, sample_design, training_size
from genbound_jax.design.keys import Key, branch, key_of, key_words
from genbound_jax.design.supersamples import (
    Design,
    Provenance,
    RunSamples,
    antithetic_pairs,
    complementary_runs,
    prefix,
)

__all__ = [
    "Design",
    "Key",
    "Provenance",
    "RunSamples",
    "antithetic_pairs",
    "branch",
    "check_tuples_fit",
    "checked_design",
    "complementary_runs",
    "design_arrays",
    "draw_design",
    "draw_traced_design",
    "key_of",
    "key_words",
    "n_for_rows",
    "pop_design",
    "prefix",
    "sample_design",
    "training_size",
]
