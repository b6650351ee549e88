"""Supersamples and masks: which samples each of the k1 x k2 runs trains on.

Importing this package does not import JAX, which jobs in other frameworks do not need.
"""

from genbound_jax.design.antithetic import antithetic_pairs, complementary_runs
from genbound_jax.design.draws import draw_design, draw_traced_design, fresh_design, sample_design
from genbound_jax.design.keys import Key, branch, key_of, key_words
from genbound_jax.design.supersamples import (
    Design,
    GroupedDesign,
    Provenance,
    checked_design,
    design_arrays,
    pop_design,
    prefix,
)

__all__ = [
    "Design",
    "GroupedDesign",
    "Key",
    "Provenance",
    "antithetic_pairs",
    "branch",
    "checked_design",
    "complementary_runs",
    "design_arrays",
    "draw_design",
    "draw_traced_design",
    "fresh_design",
    "key_of",
    "key_words",
    "pop_design",
    "prefix",
    "sample_design",
]
