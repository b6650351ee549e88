"""Reading SGLD's information from a training state, if the optimizer around it leaves it a bound."""

from __future__ import annotations

import itertools
import warnings
from collections import OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int, PyTree

from genbound_jax.langevin.sgld import SGLDState

# These keep every step of the optimizer inside them. `apply_if_finite` counts those that it drops.
_HARMLESS_WRAPPERS = (
    optax.MaskedState,
    optax.MultiTransformState,
    optax.ApplyIfFiniteState,
    optax.schedules.InjectStatefulHyperparamsState,
)
_FREEZE = "Freeze them with optax.set_to_zero() in optax.multi_transform, or train them with the same sgld."


class SGLDInformation(NamedTuple):
    """Nats accumulated by each run. A form that was never given its samples is NaN.

    Attributes:
        valid: its mean over runs bounds I(W; Z).
        printed_full: Theorem 3.12 as printed. It and its three relaxations are diagnostics, not bounds.
        is_estimate: `valid` was scaled up from only some of the steps, and so is no bound.
    """

    valid: Float[Array | np.ndarray, "*runs"]
    printed_full: Float[Array | np.ndarray, "*runs"]
    printed_block: Float[Array | np.ndarray, "*runs"]
    printed_diagonal: Float[Array | np.ndarray, "*runs"]
    printed_trace: Float[Array | np.ndarray, "*runs"]
    is_estimate: Bool[Array | np.ndarray, "*runs"]


def _lineages(node: PyTree) -> Iterator[list[PyTree]]:
    """For each state of `sgld` within `node`, the nodes from `node` down to it."""
    if isinstance(node, SGLDState):
        yield [node]
        return
    for child in jax.tree.leaves(node, is_leaf=lambda other: other is not node):
        if child is not node:
            for lineage in _lineages(child):
                yield [node, *lineage]


def _unboxed(field: PyTree) -> Array:
    """`nnx.Optimizer` keeps each array of the state in a variable."""
    (array,) = jax.tree.leaves(field)
    return array


def _is_optax_state(node: PyTree) -> bool:
    if type(node) is tuple:
        return any(_is_optax_state(part) for part in node)
    return type(node).__module__.startswith("optax.")


def _links(node: PyTree) -> tuple[optax.OptState, ...]:
    """The states of a chain or a named chain, if `node` is one. A user's own tuple also holds weights."""
    parts = tuple(node.values()) if type(node) is OrderedDict else node
    is_chain = type(parts) is tuple and all(isinstance(part, tuple) for part in parts)
    return parts if is_chain else ()


def _may_freeze(node: PyTree) -> bool:
    """Whether this is the state that a masked `optax.set_to_zero` has."""
    return isinstance(node, optax.MaskedState) and isinstance(node.inner_state, optax.EmptyState)


def _check_wrappers(lineage: list[PyTree]) -> None:
    """Refuses what the structure of the state shows to be more than SGLD."""
    for node, child in itertools.pairwise(lineage):
        if links := _links(node):
            place = next(place for place, link in enumerate(links) if link is child)
            if any(_is_optax_state(link) and not _may_freeze(link) for link in links[place + 1 :]):
                raise ValueError(
                    "Another transform follows sgld. It could read the data past the noise, as a line search "
                    "does, and the valid form would then be no bound. Put sgld last in the chain."
                )
        elif type(node) is not tuple and _is_optax_state(node) and not isinstance(node, _HARMLESS_WRAPPERS):
            wrapper = type(node).__name__.removesuffix("State")
            raise ValueError(
                f"sgld is inside optax's {wrapper}, which can merge, skip or reset steps, so the tracked "
                "steps are not those taken. Call sgld once for each step, with that step's whole batch."
            )


def _check_others(lineage: list[PyTree]) -> None:
    """Refuses another optimizer for the masked parameters, and warns if nothing freezes them."""
    has_freeze = False
    for node in lineage:
        if isinstance(node, optax.MultiTransformState):
            for label, branch in node.inner_states.items():
                if not _may_freeze(branch) and not any(branch is each for each in lineage):
                    raise ValueError(
                        f"The parameters labelled {label!r} are trained without SGLD's noise, so the valid "
                        f"form is no bound. {_FREEZE}"
                    )
            has_freeze = True
        elif any(_may_freeze(link) for link in _links(node)):
            has_freeze = True
    if not has_freeze:
        warnings.warn(
            "Nothing freezes the parameters that optax.masked hides from sgld. Unless their gradient is "
            f"zero they move without noise, and the valid form is no bound. {_FREEZE}",
            RuntimeWarning,
            stacklevel=3,
        )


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
    lineages = list(_lineages(state))
    if len(lineages) != 1:
        raise ValueError(
            f"The state must hold one sgld state, but has {len(lineages)}. Return the optimizer's state, or "
            "the nnx.Optimizer itself, from fit."
        )
    (lineage,) = lineages
    own: SGLDState = lineage[-1]
    _check_wrappers(lineage)

    steps, valid_steps = _unboxed(own.step), _unboxed(own.valid_steps)
    valid = _over_all_steps(_unboxed(own.valid), valid_steps, steps)
    if own.others is not None:
        _check_others(lineage)
        moved = _unboxed(own.others.moved)
        if not isinstance(moved, jax.core.Tracer) and np.any(moved):
            raise ValueError(f"Parameters hidden from sgld moved, so the valid form is no bound. {_FREEZE}")
        valid = jnp.where(moved, jnp.nan, valid)
    for node in lineage:
        if isinstance(node, optax.ApplyIfFiniteState):
            valid = jnp.where(_unboxed(node.total_notfinite) > 0, jnp.nan, valid)

    printed, printed_steps = _unboxed(own.printed), _unboxed(own.printed_steps)
    forms = jnp.unstack(printed, axis=-1)
    full, block, diagonal, trace = (_over_all_steps(form, printed_steps, steps) for form in forms)
    return SGLDInformation(valid, full, block, diagonal, trace, is_estimate=valid_steps < steps)
