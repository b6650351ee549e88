"""Rewriting a traced program into an equal one that XLA runs faster on a CPU.

XLA has fast CPU code for few forms of each operation, and inside a loop it does not bring the others into
those forms. Training is a loop. So `walk` goes through a learner's program, and `faster` replaces each
operation for which `convolutions`, `windows` or `sums` knows a faster form. `matrices` is there not for
speed, but because some versions of JAX can hang without it.

A replacement rounds about as little as the original does, and a NaN in its data reaches the same results.
Where a rule cannot promise that, it leaves the operation alone.
"""

from genbound_jax.rewriting.faster import faster_on_cpu
from genbound_jax.rewriting.matrices import can_hang, one_matrix_at_a_time
from genbound_jax.rewriting.walk import rewritten

__all__ = ["can_hang", "faster_on_cpu", "one_matrix_at_a_time", "rewritten"]
