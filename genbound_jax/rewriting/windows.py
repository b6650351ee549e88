"""Sliding windows as slices, which XLA fuses and vectorizes: pooling, its gradient, and their cells."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jaxtyping import Array, Float, Int, Shaped

from genbound_jax.rewriting.walk import Replacement, operand_type, original

# For each axis, how much is added before and after. A negative amount cuts.
Padding = Sequence[tuple[int, int]]

# Each cell of a window is a slice of its own in the program, so large windows would take long to compile.
MOST_CELLS = 49
# For each kind of pooling, how it combines two values, and the value that changes nothing.
_COMBINATIONS = {
    "reduce_window_max": (lax.max, -np.inf),
    "reduce_window_min": (lax.min, np.inf),
    "reduce_window_sum": (lax.add, 0.0),
}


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


def _suits(equation: JaxprEqn) -> bool:
    is_float = operand_type(equation).dtype in (np.float32, np.float64)
    return is_float and math.prod(equation.params["window_dimensions"]) <= MOST_CELLS


def pooling_rule(equation: JaxprEqn) -> Replacement | None:
    """The faster form of the maximum, minimum or sum over each window."""
    params = equation.params
    if not _suits(equation) or any(dilation > 1 for dilation in params["base_dilation"]):
        return None
    combine, neutral = _COMBINATIONS[equation.primitive.name]

    @jax.custom_jvp
    def pool(array: Float[Array, "..."]) -> Float[Array, "..."]:
        array = padded(array, params["padding"], neutral)
        cells = window_cells(
            array, params["window_dimensions"], params["window_strides"], params["window_dilation"]
        )
        return functools.reduce(combine, cells)

    # For a `grad` around the rewritten program. That of `lax.max` would be shared among equal cells.
    pool.defjvp(functools.partial(jax.jvp, original(equation)))
    return pool


def _winners(cells: Sequence[Float[Array, "*positions"]], is_maximum: bool) -> Int[Array, "*positions"]:
    """The cell that each window takes. As in XLA, the first of several equal ones wins."""
    best = cells[0]
    winners = jnp.zeros(best.shape, jnp.int32)
    for number, cell in enumerate(cells[1:], 1):
        stays = best >= cell if is_maximum else best <= cell
        best = jnp.where(stays, best, cell)
        winners = jnp.where(stays, winners, number)
    return winners


def _to_tiles(
    gradient: Float[Array, "*positions"], winners: Int[Array, "*positions"], window: Sequence[int]
) -> Float[Array, "..."]:
    """Each window's gradient in its winning cell, where the windows lie edge to edge."""
    with_cell_axes = [size for positions in gradient.shape for size in (positions, 1)]
    cell_shape = [size for cells in window for size in (1, cells)]
    cell_numbers = jnp.arange(math.prod(window), dtype=jnp.int32).reshape(cell_shape)
    tiles = jnp.where(winners.reshape(with_cell_axes) == cell_numbers, gradient.reshape(with_cell_axes), 0)
    return tiles.reshape(np.multiply(gradient.shape, window))


def _to_any_windows(
    gradient: Float[Array, "*positions"],
    winners: Int[Array, "*positions"],
    window: Sequence[int],
    strides: Sequence[int],
) -> Float[Array, "..."]:
    """The same for windows that overlap or leave gaps. A cell adds up what all its windows give it."""
    shares = []
    for number, cell in enumerate(itertools.product(*map(range, window))):
        share = jnp.where(winners == number, gradient, 0)
        spacing = [
            (k, size - 1 - k, stride - 1) for k, size, stride in zip(cell, window, strides, strict=True)
        ]
        shares.append(lax.pad(share, np.zeros((), share.dtype), spacing))
    return functools.reduce(lax.add, shares)


def gradient_rule(equation: JaxprEqn) -> Replacement | None:
    """The faster form of the gradient of a maximum or minimum over each window."""
    params = equation.params
    comparison = params["select_prim"].name
    if not _suits(equation) or comparison not in ("ge", "le"):
        return None
    window, strides, padding = params["window_dimensions"], params["window_strides"], params["padding"]
    is_maximum = comparison == "ge"

    def pooling_gradient(
        gradient: Float[Array, "*positions"], array: Float[Array, "*shape"]
    ) -> Float[Array, "*shape"]:
        with_border = padded(array, padding, -np.inf if is_maximum else np.inf)
        winners = _winners(window_cells(with_border, window, strides, [1] * array.ndim), is_maximum)
        if tuple(window) == tuple(strides):
            covered = _to_tiles(gradient, winners, window)
        else:
            covered = _to_any_windows(gradient, winners, window, strides)
        # Cut the border off, and give zeros to the cells past the last window.
        sizes = zip(padding, array.shape, covered.shape, strict=True)
        return padded(covered, [(-before, before + size - reached) for (before, _), size, reached in sizes])

    return pooling_gradient
