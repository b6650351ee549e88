"""Losses computed from outputs: a kernel on tiles of tuples, applied to both halves of every run."""

from __future__ import annotations

import copy
import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jax.typing import ArrayLike
from jaxtyping import Array, Int, Shaped

from genbound_jax import devices
from genbound_jax.counting.source import Cost, LossRange, Roles, Shortcut, Source, TileRows
from genbound_jax.losses.halves import Halves
from genbound_jax.losses.masked_runs import MaskedRuns, OneModel

# From one half of one run, and a tile of tuples, to their losses.
TileKernel = Callable[[Halves, TileRows], Shaped[Array, "lines width"]]
FastRoute = Callable[[Source, Halves], Shortcut]


@dataclasses.dataclass(frozen=True)
class OfOneTuple:
    """The kernel of a function of one tuple's m outputs, and of its m labels where there are labels."""

    function: Callable[..., ArrayLike]

    def __call__(self, half: Halves, tuples: TileRows) -> Shaped[Array, "lines width"]:
        def one(rows: Int[Array, " m"]) -> Shaped[Array, ""]:
            outputs = jax.tree.map(lambda leaf: leaf[rows], half.outputs)
            labels = () if half.labels is None else (half.labels[rows],)
            loss = jnp.asarray(self.function(outputs, *labels))
            if loss.shape or jnp.iscomplexobj(loss):
                raise ValueError(
                    f"A loss must return one real number for a tuple, but gave {loss.dtype} of shape "
                    f"{loss.shape}."
                )
            return loss

        return jax.vmap(jax.vmap(one))(tuples)


@dataclasses.dataclass(frozen=True)
class _EveryRun:
    """A kernel on both halves of every run, or on other `roles` that mix the halves."""

    kernel: TileKernel
    loss_range: LossRange
    roles: Roles | None = None

    def _half(self, half: Halves, tuples: TileRows) -> Shaped[Array, "lines width"]:
        # Accelerators multiply at lower precision by default, and a threshold turns that into flipped losses.
        with jax.default_matmul_precision("highest"):
            losses = self.loss_range.to_unit(self.kernel(half, tuples))
        if half.broken is None:
            return losses
        return jnp.where(half.broken[tuples].any(-1), jnp.ones_like(losses), losses)

    def _run(self, tuples: TileRows, run: Halves) -> Shaped[Array, "roles lines width"]:
        if self.roles is None:
            return jnp.broadcast_to(jax.vmap(self._half, (0, None))(run, tuples), (2, *tuples.shape[:2]))

        def end_to_end(leaf: Shaped[Array, "2 ..."]) -> Shaped[Array, "..."]:
            is_threshold = leaf.ndim == 1
            return leaf[0] if is_threshold else leaf.reshape(-1, *leaf.shape[2:])

        both = jax.tree.map(end_to_end, run)
        rows = jax.tree.leaves(run.outputs)[0].shape[1]
        # The held-out half follows the training half, so adding `rows` to a place takes its held-out sample.
        offsets = rows * np.array(self.roles)
        # XLA copies the whole run for a loop, which takes longer than two roles of short tuples do.
        at_once = 2 if len(offsets) == 2 and tuples.shape[-1] <= 4 else None
        return jax.lax.map(lambda offset: self._half(both, tuples + offset), offsets, batch_size=at_once)

    def __call__(self, halves: Halves, tuples: TileRows) -> Shaped[Array, "runs roles lines width"]:
        run = functools.partial(self._run, tuples)
        return jax.lax.map(run, halves, batch_size=None if devices.on_cpu() else 32)


class Computed(Source):
    """A kernel over outputs. A tuple with a broken output takes the worst loss.

    By default its cost is that of fetching each tuple's outputs.
    """

    on_devices = True

    def __init__(
        self,
        kernel: TileKernel,
        halves: Halves,
        masked: MaskedRuns,
        m: int,
        loss_range: LossRange,
        *,
        cost: Cost | None = None,
        fast_route: FastRoute | None = None,
    ) -> None:
        super().__init__(masked.masks.shape, m, loss_range)
        if isinstance(masked, OneModel):  # Its halves are the same samples, so only one is computed.
            halves = jax.tree.map(lambda leaf: leaf[:, :1], halves)
        if halves.broken is not None:
            self.diverged = halves.broken.reshape(self.k1, self.k2, -1).any(-1)
        floats = m * sum(math.prod(leaf.shape[3:]) for leaf in jax.tree.leaves(halves.outputs))
        self.cost = cost or Cost(floats, 4.0 * m + floats)
        self._kernel = _EveryRun(kernel, loss_range)
        self._halves = halves if masked.traced else devices.replicate(halves)
        self._fast_route = fast_route

    def traced(self) -> Partial:
        return Partial(self._kernel, self._halves)

    def losses(self, tuples: Int[np.ndarray, "devices lines width m"]) -> Shaped[Array, "devices ..."]:
        return devices.spread(self._kernel, self._halves, tuples)

    def shortcut(self) -> Shortcut | None:
        return self._fast_route(self, self._halves) if self._fast_route else None

    def with_roles(self, roles: Roles) -> Computed:
        other = copy.copy(self)
        other._kernel = dataclasses.replace(self._kernel, roles=roles)
        return other
