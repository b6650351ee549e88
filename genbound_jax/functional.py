"""The whole way from masks to bounds as pure JAX functions, for your own `jit`, `vmap` and `grad`.

Given the same key and design they compute the numbers of `gb.sweep` and `gb.estimate`, without what
cannot be traced: floors, intervals, notes, and work spread over devices or kept on disk.
"""

from genbound_jax.core.information import mutual_information
from genbound_jax.counting.tuples import sample_traced_tuples as sample_tuples
from genbound_jax.design import draw_traced_design as draw_design
from genbound_jax.plugin.traced import estimate
from genbound_jax.training.pure_sweep import sweep

__all__ = ["draw_design", "estimate", "mutual_information", "sample_tuples", "sweep"]
