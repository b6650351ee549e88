"""Rewriting a traced program into an equal one that XLA runs faster on a CPU.

XLA has fast CPU code for few forms of each operation, and inside a loop it does not bring the others into
those forms. Training is a loop. So `walk` goes through a learner's program, and replaces each operation for
which `convolutions`, `pooling` or `sums` knows a faster form. The results change only by rounding.
`matrices` is there not for speed, but because some versions of JAX can hang without it.
"""

from genbound_jax.rewriting.matrices import can_hang
from genbound_jax.rewriting.walk import faster_on_cpu, one_matrix_at_a_time

__all__ = ["can_hang", "faster_on_cpu", "one_matrix_at_a_time"]
