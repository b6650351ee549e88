"""What the rules share: above all sliding windows as slices, for convolutions and pooling."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn
from jaxtyping import Array, Shaped

# For each axis, how much is added before and after. A negative amount cuts.
Padding = Sequence[tuple[int, int]]

# Each cell of a window is a slice of its own in the program, so large windows would take long to compile.
MOST_CELLS = 49


def operand_type(equation: JaxprEqn) -> ShapedArray:
    """The shape and type of an operation's first operand."""
    return cast(ShapedArray, equation.invars[0].aval)


def result_type(equation: JaxprEqn) -> ShapedArray:
    """The same of its result."""
    return cast(ShapedArray, equation.outvars[0].aval)


def unfused(function: Callable[..., Array]) -> Callable[..., Array]:
    """The function, with its operands computed into memory before it starts.

    XLA fuses elementwise operations into the transposition or sum that reads them, and the fused loop is not
    vectorized. On a CPU it fuses across an optimization barrier too, but not into the branch of a `cond`.
    """

    def in_a_branch(*operands: Array) -> Array:
        result = jax.eval_shape(function, *operands)
        always = lax.optimization_barrier(True)
        return lax.cond(always, function, lambda *_: jnp.zeros_like(result), *operands)

    return in_a_branch


def padded(array: Shaped[Array, "..."], padding: Padding, value: float = 0) -> Shaped[Array, "..."]:
    """An array with `value` added around it."""
    return lax.pad(array, np.array(value, array.dtype), [(before, after, 0) for before, after in padding])


def window_cells(
    array: Shaped[Array, "..."], window: Sequence[int], strides: Sequence[int], dilation: Sequence[int]
) -> list[Shaped[Array, "..."]]:
    """For each cell k of a window, in row-major order, its value at every position p of the window.

        cells[k][p] = array[p * strides + k * dilation]

    All arguments have one entry for each axis of the array.
    """
    reach = (np.array(window) - 1) * dilation
    positions = (array.shape - reach - 1) // strides + 1
    span = (positions - 1) * strides + 1
    cells = []
    for cell in itertools.product(*map(range, window)):
        start = np.multiply(cell, dilation)
        cells.append(lax.slice(array, start.tolist(), (start + span).tolist(), strides))
    return cells
