"""Losses computed from outputs on the devices: any function of one tuple, or a built-in kernel."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, Shaped

from genbound_jax import devices
from genbound_jax.arrays import DIVERGED, as_labels, as_numbers, by_column, ranks
from genbound_jax.estimation.halves import Halves, arrange
from genbound_jax.estimation.source import Losses, LossRange, Source

TileRows = Int[Array, "lines width m"]
Kernel = Callable[[Halves, TileRows], Shaped[Array, "lines width"]]


@dataclasses.dataclass(frozen=True)
class _EveryRun:
    """A kernel on both halves of every run, or on all mixtures of the halves."""

    kernel: Kernel
    loss_range: LossRange
    mixed: bool = False

    def _half(self, half: Halves, tuples: TileRows) -> Shaped[Array, "lines width"]:
        # Accelerators multiply at lower precision by default, and a threshold turns that into flipped losses.
        with jax.default_matmul_precision("highest"):
            losses = self.loss_range.to_unit(self.kernel(half, tuples))
        if half.broken is None:
            return losses
        return jnp.where(half.broken[tuples].any(-1), jnp.ones_like(losses), losses)

    def _run(self, tuples: TileRows, run: Halves) -> Shaped[Array, "roles lines width"]:
        if not self.mixed:
            return jax.vmap(self._half, (0, None))(run, tuples)
        rows = jax.tree.leaves(run.outputs)[0].shape[1]
        both = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]) if leaf.ndim > 1 else leaf[0], run)
        roles = np.array(list(itertools.product((0, rows), repeat=tuples.shape[-1])))
        return jax.lax.map(lambda offsets: self._half(both, tuples + offsets), roles)

    def __call__(self, halves: Halves, tuples: TileRows) -> Shaped[Array, "runs roles lines width"]:
        run = functools.partial(self._run, tuples)
        return jax.lax.map(run, halves, batch_size=None if devices.on_cpu() else 32)


class Computed(Source):
    """A kernel over outputs. A tuple with an output that is not finite takes the worst loss."""

    def __init__(
        self, kernel: Kernel, halves: Halves, shape: tuple[int, ...], m: int, loss_range: LossRange
    ) -> None:
        super().__init__(shape, m, loss_range)
        if halves.broken is not None:
            self.diverged = np.asarray(halves.broken).reshape(self.k1, self.k2, -1).any(-1)
        self._kernel = _EveryRun(kernel, loss_range)
        self.halves = devices.replicate(halves)
        self.floats = m * sum(math.prod(leaf.shape[3:]) for leaf in jax.tree.leaves(halves.outputs))
        self.nanoseconds = 4.0 * m + self.floats

    def losses(self, tuples: Int[np.ndarray, "devices lines width m"]) -> Losses:
        return devices.spread(self._kernel, self.halves, tuples)

    def mixed_losses(self) -> Callable[[Int[np.ndarray, "devices lines width m"]], Any]:
        return functools.partial(devices.spread, dataclasses.replace(self._kernel, mixed=True), self.halves)


class _OfOneTuple:
    """A user's function as a kernel. Functions are told apart by identity, so any callable will do."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _OfOneTuple) and other.function is self.function

    def __hash__(self) -> int:
        return id(self.function)

    def __call__(self, half: Halves, tuples: TileRows) -> Shaped[Array, "lines width"]:
        def one(rows: Int[Array, " m"]) -> Shaped[Array, ""]:
            outputs = jax.tree.map(lambda leaf: leaf[rows], half.outputs)
            loss = jnp.asarray(self.function(outputs, *([] if half.labels is None else [half.labels[rows]])))
            if loss.shape:
                raise ValueError(f"A loss must return one number for a tuple, but gave shape {loss.shape}.")
            return loss

        return jax.vmap(jax.vmap(one))(tuples)


def _fits_jax(labels: Shaped[np.ndarray, "k1 n 2"]) -> bool:
    return labels.dtype.kind in "bf" or (
        labels.dtype.kind in "iu" and -(2**31) < labels.min() <= labels.max() < 2**31
    )


def function_source(
    function: Callable[..., Any],
    outputs: Any,
    labels: Any,
    m: int,
    loss_range: LossRange,
    masks: Bool[np.ndarray, "*runs n"],
) -> Source:
    """Any JAX function of one tuple. Labels that JAX cannot hold are replaced by their ranks."""
    outputs = jax.tree.map(
        lambda leaf: by_column(as_numbers(leaf, "outputs"), "outputs", masks.shape),
        outputs,
        is_leaf=lambda node: isinstance(node, list),
    )
    masks = masks.reshape(-1, *masks.shape[-2:])
    if labels is not None:
        labels = as_labels(labels, len(masks), masks.shape[-1])
        labels = labels if _fits_jax(labels) else ranks(labels)
    return Computed(
        _OfOneTuple(function), arrange(outputs, labels, masks, unit=False), masks.shape, m, loss_range
    )


def ranking_source(
    function: Callable[..., Any], scores: Any, labels: Any, m: int, masks: Bool[np.ndarray, "*runs n"]
) -> Source:
    """A loss of one score a sample. Only the order of scores and of labels matters."""
    array = as_numbers(scores, "scores")
    columns = by_column(array, "scores", masks.shape)
    if columns.ndim != 4:
        raise ValueError(f"scores has shape {array.shape}, but a ranking loss needs one number a sample.")
    labels = ranks(as_labels(labels, len(columns), masks.shape[-1]))
    masks = masks.reshape(columns.shape[:3])
    if columns.dtype.itemsize > 4:  # Rounding to 32 bits could turn two scores into a tie.
        columns = np.where(np.isfinite(columns), ranks(columns), DIVERGED)
    source = function_source(function, columns, labels, m, LossRange(), masks)
    source.floats, source.nanoseconds = m * m, 8.0 * m + m * m
    return source
