"""The one loop that adds up numbered tiles on a device. Its memory does not grow with their number."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef
from jaxtyping import Array, Float, Int, PyTree

from genbound_jax.core.numerics import Compensated
from genbound_jax.support.arrays import AnyArray


class TileSummary(NamedTuple):
    """What is kept of some tiles: any pytree that adds up, and numbers of which the largest count."""

    sums: PyTree
    peaks: Float[AnyArray, " peaks"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FlatSums:
    """The leaves of a pytree of sums, laid end to end so that they are one download."""

    vector: Compensated
    structure: PyTreeDef = dataclasses.field(metadata={"static": True})
    shapes: tuple[tuple[int, ...], ...] = dataclasses.field(metadata={"static": True})

    def _as_tree(self, numbers: Float[AnyArray, " size"]) -> PyTree:
        leaves, start = [], 0
        for shape in self.shapes:
            stop = start + math.prod(shape)
            leaves.append(numbers[start:stop].reshape(shape))
            start = stop
        return jax.tree.unflatten(self.structure, leaves)

    def total(self) -> PyTree:
        """The pytree of sums, within the JAX program that made them."""
        return self._as_tree(self.vector.rounded + self.vector.lost)

    def total_over_devices(self) -> PyTree:
        """The pytree of sums in float64, from a download that has one vector for each device."""
        return self._as_tree(np.sum(self.vector, (0, 1), float))


def _end_to_end(sums: PyTree) -> Float[Array, " size"]:
    return jnp.concatenate([jnp.ravel(leaf).astype(float) for leaf in jax.tree.leaves(sums)])


def fold_tiles(
    summarize: Callable[[Int[Array, ""]], TileSummary],
    start: int | Int[Array, ""],
    stop: int | Int[Array, ""],
    like: TileSummary,
) -> tuple[FlatSums, Float[Array, " peaks"]]:
    """The sums and the peaks of the tiles from `start` up to `stop`. A peak that is ever NaN stays NaN.

    Args:
        summarize: from a tile's number to its summary.
        start: the first number. With two Python integers, the loop can be differentiated.
        stop: one past the last number.
        like: a summary of the right shapes and types. Its values are not used.
    """

    def add(number: Int[Array, ""], before: tuple[Compensated, Array]) -> tuple[Compensated, Array]:
        vector, peaks = before
        summary = summarize(jnp.asarray(number, jnp.int32))
        return vector.plus(_end_to_end(summary.sums)), jnp.maximum(peaks, summary.peaks)

    zeros = jax.tree.map(jnp.zeros_like, like)
    nothing = Compensated.zero(_end_to_end(zeros.sums)), zeros.peaks - jnp.inf
    vector, peaks = jax.lax.fori_loop(start, stop, add, nothing)
    leaves, structure = jax.tree.flatten(zeros.sums)
    return FlatSums(vector, structure, tuple(leaf.shape for leaf in leaves)), peaks
