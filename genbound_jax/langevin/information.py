"""Reading SGLD's information from a training state, if the optimizer around it leaves it a bound."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int, PyTree

from genbound_jax.langevin import wrappers
from genbound_jax.langevin.sgld import SGLDState


class SGLDInformation(NamedTuple):
    """Nats accumulated by each run. A form that was never given its samples is NaN.

    Attributes:
        valid: its mean over runs bounds I(W; Z).
        printed_full: Theorem 3.12 as printed. It and its three relaxations are diagnostics, not bounds.
        printed_block: the same with the gradients' covariance within each layer alone.
        printed_diagonal: the same with their variances alone.
        printed_trace: the same with their mean variance.
        is_estimate: `valid` was scaled up from only some of the steps, and so is no bound.
    """

    valid: Float[Array | np.ndarray, "*runs"]
    printed_full: Float[Array | np.ndarray, "*runs"]
    printed_block: Float[Array | np.ndarray, "*runs"]
    printed_diagonal: Float[Array | np.ndarray, "*runs"]
    printed_trace: Float[Array | np.ndarray, "*runs"]
    is_estimate: Bool[Array | np.ndarray, "*runs"]


def _unboxed(field: PyTree[Array]) -> Array:
    """`nnx.Optimizer` keeps each array of the state in a variable."""
    (array,) = jax.tree.leaves(field)
    return array


def _over_all_steps(
    total: Float[Array, "*runs"], tracked: Int[Array, "*runs"], steps: Int[Array, "*runs"]
) -> Float[Array, "*runs"]:
    """A sum over the tracked steps, scaled up to all of them. It is NaN if none was tracked."""
    return jnp.where(steps == 0, 0, total * (steps / tracked))


def sgld_information(state: PyTree) -> SGLDInformation:
    """The information accumulated by the one `sgld` anywhere in `state`. It suits a sweep's `summarize`.

    Args:
        state: any pytree that holds the optimizer's whole state, or an `nnx.Optimizer`. Its arrays may have
            leading axes `*runs`.

    Returns:
        Each form in nats, with shape `*runs`. `valid` is NaN for a run in which `optax.apply_if_finite`
        dropped a step or, under a trace, in which masked parameters moved.

    Raises:
        ValueError: if the optimizer around `sgld` can learn from the data in a way that is not tracked.

    One step with eta = sigma, and a gradient at distance 2 from held-out samples that all agree:

    >>> import genbound_jax as gb
    >>> optimizer = gb.sgld(0.1, 0.1, key=jax.random.key(0))
    >>> state = optimizer.init(jnp.zeros(1))
    >>> _, state = optimizer.update(jnp.array([2.0]), state, held_out_samples=jnp.zeros((4, 1)))
    >>> float(gb.sgld_information(state).valid)
    2.0
    """
    lineage = wrappers.lineage_of_sgld(state)
    own: SGLDState = lineage[-1]
    wrappers.check_steps_are_sgld(lineage)

    steps, valid_steps = _unboxed(own.step), _unboxed(own.valid_steps)
    valid = _over_all_steps(_unboxed(own.valid), valid_steps, steps)
    if own.others is not None:
        wrappers.check_rest_is_frozen(lineage)
        moved = _unboxed(own.others.moved)
        if not isinstance(moved, jax.core.Tracer) and np.any(moved):
            raise ValueError(
                f"Parameters hidden from sgld moved, so the valid form is no bound. {wrappers.FREEZE}"
            )
        valid = jnp.where(moved, jnp.nan, valid)
    for node in lineage:
        if isinstance(node, optax.ApplyIfFiniteState):
            valid = jnp.where(_unboxed(node.total_notfinite) > 0, jnp.nan, valid)

    printed, printed_steps = _unboxed(own.printed), _unboxed(own.printed_steps)
    forms = jnp.unstack(printed, axis=-1)
    full, block, diagonal, trace = (_over_all_steps(form, printed_steps, steps) for form in forms)
    return SGLDInformation(valid, full, block, diagonal, trace, is_estimate=valid_steps < steps)
