"""Sums over the leading axes of an array, as for batch statistics and the gradient of a bias.

XLA adds those up one number at a time, where a product with a vector of ones is vectorized.
"""

from __future__ import annotations

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn
from jaxtyping import Array, Float

from genbound_jax.rewriting.windows import Replacement, operand_type

# A smaller sum is faster as it is, fused with the operations before it.
_LEAST_NUMBERS = 2**14


def sum_of_rows(array: Float[Array, "..."], kept_axes: int) -> Float[Array, "..."]:
    """The sum over all axes but the last `kept_axes`."""
    kept_shape = array.shape[-kept_axes:]
    rows = array.reshape(-1, math.prod(kept_shape))
    return (jnp.ones(len(rows), rows.dtype) @ rows).reshape(kept_shape)


def sum_rule(equation: JaxprEqn) -> Replacement | None:
    """The faster form of a large sum over leading axes."""
    operand = operand_type(equation)
    axes = sorted(equation.params["axes"])
    are_leading = axes == list(range(len(axes))) and 0 < len(axes) < operand.ndim
    if not are_leading or operand.dtype != np.float32 or operand.size < _LEAST_NUMBERS:
        return None
    return functools.partial(sum_of_rows, kept_axes=operand.ndim - len(axes))
