"""Sums over the leading axes of an array, as for batch statistics and the gradients of a dense layer.

XLA is slow at some of those, above all at sums of products, and a long sequence of additions loses digits.
So a sum becomes a tree: each level adds blocks of neighbouring rows, and a product with ones adds the last.

A matrix product that sums over leading axes is often transposed next. XLA folds that step into the product,
which then has a form that its fast code does not take, and runs several times slower.
"""

from __future__ import annotations

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn
from jaxtyping import Array, Float

from genbound_jax.rewriting.walk import Replacement, operand_type, original, result_type, unfused

# A smaller sum is faster as it is, fused with the operations before it.
_LEAST_NUMBERS = 2**14
# So many rows are added in sequence.
_BLOCK = 32
# A smaller product takes too little time to matter.
_LEAST_MULTIPLICATIONS = 2**20
# With shorter sums, as over a small batch, a transposition on its own costs more than it saves.
_LEAST_TERMS = 256


def _in_blocks(rows: Float[Array, "rows columns"]) -> Float[Array, " columns"]:
    """The sum of the rows, as a tree in which each node adds at most two blocks of them."""
    if len(rows) <= 2 * _BLOCK:
        return jnp.ones(len(rows), rows.dtype) @ rows
    in_whole_blocks = len(rows) - len(rows) % _BLOCK
    partial_sums = rows[:in_whole_blocks].reshape(-1, _BLOCK, rows.shape[1]).sum(1)
    return _in_blocks(jnp.concatenate([partial_sums, rows[in_whole_blocks:]]))


def sum_of_rows(array: Float[Array, "..."], kept_axes: int) -> Float[Array, "..."]:
    """The sum over all axes but the last `kept_axes`."""
    kept_shape = array.shape[-kept_axes:]
    return _in_blocks(array.reshape(-1, math.prod(kept_shape))).reshape(kept_shape)


def sum_rule(equation: JaxprEqn) -> Replacement | None:
    """The faster form of a large sum over leading axes."""
    operand = operand_type(equation)
    axes = sorted(equation.params["axes"])
    are_leading = axes == list(range(len(axes))) and 0 < len(axes) < operand.ndim
    if not are_leading or operand.dtype != np.float32 or operand.size < _LEAST_NUMBERS:
        return None
    return unfused(functools.partial(sum_of_rows, kept_axes=operand.ndim - len(axes)))


def product_rule(equation: JaxprEqn) -> Replacement | None:
    """A large `dot_general` that sums over leading axes, on its own.

    An optimization barrier is not enough: XLA removes it, folds the transposition into the layout of a batch
    of products, and then crashes.
    """
    (summed_axes, _), _ = equation.params["dimension_numbers"]
    left = operand_type(equation)
    terms = math.prod(left.shape[axis] for axis in summed_axes)
    is_large = terms >= _LEAST_TERMS and terms * result_type(equation).size >= _LEAST_MULTIPLICATIONS
    if left.ndim - 1 in summed_axes or not is_large:
        return None
    return unfused(original(equation))
