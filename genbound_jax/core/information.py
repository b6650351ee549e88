"""The plug-in mutual information of variables with too many values for a count table."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from genbound_jax.core.numerics import Values
from genbound_jax.support.arrays import ArrayInput, as_array, namespace, ranks

# Up to this many runs, comparing every two is quicker than sorting them. A count then fits 16 bits too.
_COMPARED_RUNS = 2**10


def _running_max(values: Values) -> Values:
    if isinstance(values, jax.Array):
        return jax.lax.cummax(values, values.ndim - 1)
    return np.maximum.accumulate(values, -1)


def places_in_group(*ordered: Values) -> Values:
    """For each entry of arrays sorted along their last axis, how many equal ones come before it."""
    xp = namespace(*ordered)
    places = np.arange(ordered[0].shape[-1], dtype=np.int32)
    starts = False
    for values in ordered:
        starts = starts | (values != xp.roll(values, 1, -1))
    return places - _running_max(xp.where(starts, places, 0))


def _entropy_of_sorted(*ordered: Values) -> Values:
    runs = ordered[0].shape[-1]
    sizes = np.arange(1, runs + 1)
    # The j-th repeat of a value raises c log c, for its count c, by these steps.
    steps = namespace(*ordered).asarray(np.diff(sizes * np.log(sizes), prepend=0))
    return float(np.log(runs)) - steps[places_in_group(*ordered)].sum(-1) / runs


def entropy(codes: Values) -> Values:
    """The plug-in entropy of integers with shape (*batch, runs)."""
    return _entropy_of_sorted(namespace(codes).sort(codes))


def repeats(codes: Int[Array, "runs *batch"]) -> Int[Array, "runs *batch"]:
    """For each run, the number of runs that have its code."""
    if len(codes) <= _COMPARED_RUNS:

        def add(counts: Array, run: Int[Array, "*batch"]) -> tuple[Array, None]:
            return counts + (codes == run), None

        return jax.lax.scan(add, jnp.zeros_like(codes, jnp.uint16), codes, unroll=8)[0]

    def of_one(values: Int[Array, " runs"]) -> Int[Array, " runs"]:
        ordered = values.sort()
        return ordered.searchsorted(values, "right") - ordered.searchsorted(values, "left")

    return jax.vmap(of_one, 1, 1)(codes.reshape(len(codes), -1)).reshape(codes.shape)


def mutual_information(x: ArrayInput, y: ArrayInput, *, axis: int = 0) -> Values:
    """The plug-in mutual information of two discrete variables, in nats, from paired observations.

    It is H(x) + H(y) - H(x, y), at the observed frequencies. Values are only compared for equality, so any
    integers, booleans or floats will do.

    Args:
        x: shape (observations, ...).
        y: a shape that broadcasts with it.
        axis: the axis of the observations.

    Returns:
        The information, with the shape of the batch.

    >>> round(float(mutual_information(np.array([0, 0, 1, 1]), np.array([7, 7, 3, 3]))), 4)
    0.6931
    """
    xp = namespace(x, y)
    x, y = xp.broadcast_arrays(ranks(as_array(x, "x")), ranks(as_array(y, "y")))
    x, y = xp.moveaxis(x, axis, -1), xp.moveaxis(y, axis, -1)
    order = xp.lexsort((y, x))
    x_sorted, y_by_x = xp.take_along_axis(x, order, -1), xp.take_along_axis(y, order, -1)
    information = _entropy_of_sorted(x_sorted) + entropy(y) - _entropy_of_sorted(x_sorted, y_by_x)
    return xp.maximum(information, 0)
