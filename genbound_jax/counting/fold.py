"""The one loop that adds up numbered tiles on a device. Its memory does not grow with their number."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import PyTreeDef
from jaxtyping import Array, Float, Int, PyTree

from genbound_jax.core.numerics import Compensated, Values
from genbound_jax.support.arrays import AnyArray, namespace


class TileSummary(NamedTuple):
    """What is kept of some tiles: any pytree that adds up, and numbers of which the largest count."""

    sums: PyTree
    peaks: Float[AnyArray, " peaks"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stacked:
    """The leaves of a pytree as one array, along its first axis.

    XLA compiles a kernel for each operation on each array, so one operation on this compiles far sooner
    than one on each leaf. It is also one download.
    """

    values: Values
    structure: PyTreeDef = dataclasses.field(metadata={"static": True})
    shapes: tuple[tuple[int, ...], ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, tree: PyTree, shared_axes: int = 0) -> Stacked:
        """Stacks leaves that agree in so many last axes, which are kept."""
        leaves, structure = jax.tree.flatten(tree)
        shapes = tuple(leaf.shape[: leaf.ndim - shared_axes] for leaf in leaves)
        parts = [leaf.reshape(-1, *leaf.shape[leaf.ndim - shared_axes :]) for leaf in leaves]
        return cls(namespace(*parts).concatenate(parts), structure, shapes)

    def holding(self, values: Values) -> Stacked:
        """The same stack with other values, which may differ in all axes but the first."""
        return dataclasses.replace(self, values=values)

    def tree(self) -> PyTree:
        """Undoes `of`."""
        leaves, start = [], 0
        for shape in self.shapes:
            stop = start + math.prod(shape)
            leaves.append(self.values[start:stop].reshape(shape + self.values.shape[1:]))
            start = stop
        return jax.tree.unflatten(self.structure, leaves)


def fold_tiles(
    summarize: Callable[[Int[Array, ""]], TileSummary],
    start: int | Int[Array, ""],
    stop: int | Int[Array, ""],
    like: TileSummary,
) -> tuple[Stacked, Float[Array, " peaks"]]:
    """The sums and the peaks of the tiles from `start` up to `stop`.

    The stack of sums holds a `Compensated` vector. A peak that is ever NaN stays NaN.

    Args:
        summarize: from a tile's number to its summary.
        start: the first number. With two Python integers, the loop can be differentiated.
        stop: one past the last number.
        like: a summary of the right shapes and types. Its values are not used.
    """

    def add(number: Int[Array, ""], before: tuple[Compensated, Array]) -> tuple[Compensated, Array]:
        vector, peaks = before
        summary = summarize(jnp.asarray(number, jnp.int32))
        return vector.plus(Stacked.of(summary.sums).values.astype(float)), jnp.maximum(peaks, summary.peaks)

    zeros = jax.tree.map(jnp.zeros_like, like)
    stack = Stacked.of(zeros.sums)
    nothing = Compensated.zero(stack.values.astype(float)), zeros.peaks - jnp.inf
    vector, peaks = jax.lax.fori_loop(start, stop, add, nothing)
    return stack.holding(vector), peaks
