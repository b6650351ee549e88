"""The theorems as pure functions. They take NumPy or JAX arrays, and work under `jit` and `vmap`."""

from genbound_jax.core.bound import Bound
from genbound_jax.core.catalog import table_bounds
from genbound_jax.core.formulas import (
    binary_js,
    binary_kl,
    cmi_binary_kl,
    cmi_fast_rate,
    cmi_linear,
    cmi_square_root,
    cmi_wasserstein,
    fast_rate,
    input_output_kl,
    input_output_square_root,
    input_output_wasserstein,
    interpolating,
    single_loss,
    square_root,
    two_sided_fast_rate,
    variance,
)
from genbound_jax.core.tables import Joint, Tables, count_tables

__all__ = [
    "Bound",
    "Joint",
    "Tables",
    "binary_js",
    "binary_kl",
    "cmi_binary_kl",
    "cmi_fast_rate",
    "cmi_linear",
    "cmi_square_root",
    "cmi_wasserstein",
    "count_tables",
    "fast_rate",
    "input_output_kl",
    "input_output_square_root",
    "input_output_wasserstein",
    "interpolating",
    "single_loss",
    "square_root",
    "table_bounds",
    "two_sided_fast_rate",
    "variance",
]
