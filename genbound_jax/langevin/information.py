"""Reading SGLD's information from a training state, if the optimizer around it leaves it a bound.

Only the structure of the state shows which transforms those are. The state of `optax.chain` is a plain tuple
of its transforms' states, and that of `optax.named_chain` an OrderedDict of them. Either can hold the other.
"""

from __future__ import annotations

import itertools
import warnings
from collections import OrderedDict
from collections.abc import Iterator, Sequence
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


def _lineages(node: PyTree) -> Iterator[list[PyTree]]:
    """For each state of `sgld` within `node`, the nodes from `node` down to it."""
    if isinstance(node, SGLDState):
        yield [node]
        return
    children = jax.tree.leaves(node, is_leaf=lambda other: other is not node)
    for child in children:
        if child is not node:
            for lineage in _lineages(child):
                yield [node, *lineage]


def _is_from_optax(node: PyTree) -> bool:
    return type(node).__module__.startswith("optax.")


def _parts(node: PyTree) -> tuple[PyTree, ...] | None:
    """The parts of a node that has the type of a chain's state, or None for any other."""
    if type(node) is OrderedDict:
        return tuple(node.values())
    return node if type(node) is tuple else None


def _transforms(nodes: Sequence[PyTree]) -> Iterator[PyTree]:
    """The states of single transforms in the order in which they run, with all chains opened."""
    for node in nodes:
        parts = _parts(node)
        yield from [node] if parts is None else _transforms(parts)


def _may_be_state(node: PyTree) -> bool:
    """Whether a node could be a transform's state, as opposed to weights, which are arrays or dicts."""
    if type(node) is OrderedDict:
        return all(map(_may_be_state, node.values()))
    return node is None or isinstance(node, tuple) or _is_from_optax(node)


def _chains(lineage: Sequence[PyTree]) -> Iterator[tuple[list[PyTree], list[PyTree]]]:
    """For each chain around `sgld`, the states of the transforms before it and of those after it.

    A user's tuple, such as (weights, optimizer state, average), has the type of a chain too. It is told by
    its weights. Within an optimizer every such node is a chain, whatever its transforms keep.
    """
    is_in_optimizer = False
    for node, child in itertools.pairwise(lineage):
        parts = _parts(node)
        if parts is None:
            is_in_optimizer |= _is_from_optax(node)
        elif is_in_optimizer or all(map(_may_be_state, parts)):
            place = next(place for place, part in enumerate(parts) if part is child)
            yield list(_transforms(parts[:place])), list(_transforms(parts[place + 1 :]))


def _may_freeze(node: PyTree) -> bool:
    """Whether this is the state that a masked `optax.set_to_zero` has."""
    if not isinstance(node, optax.MaskedState):
        return False
    inner_types = [type(state) for state in _transforms([node.inner_state])]
    return inner_types == [optax.EmptyState]


def _check_steps_are_sgld(lineage: Sequence[PyTree]) -> None:
    """Refuses a later transform, and a wrapper that can change which steps are taken."""
    for _, later in _chains(lineage):
        if any(_is_from_optax(state) and not _may_freeze(state) for state in later):
            raise ValueError(
                "Another transform follows sgld. It could read the data past the noise, as a line search "
                "does, and the valid form would then be no bound. Put sgld last in the chain."
            )
    for node in lineage:
        if _is_from_optax(node) and not isinstance(node, _HARMLESS_WRAPPERS):
            wrapper = type(node).__name__.removesuffix("State")
            raise ValueError(
                f"sgld is inside optax's {wrapper}, which can merge, skip or reset steps, so the tracked "
                "steps are not those taken. Call sgld once for each step, with that step's whole batch."
            )


def _check_rest_is_frozen(lineage: Sequence[PyTree]) -> None:
    """Refuses another optimizer for the parameters masked from `sgld`, and warns if nothing freezes them."""
    partitions = [node for node in lineage if isinstance(node, optax.MultiTransformState)]
    for partition in partitions:
        for label, branch in partition.inner_states.items():
            holds_sgld = any(branch is node for node in lineage)
            if not holds_sgld and not _may_freeze(branch):
                raise ValueError(
                    f"The parameters labelled {label!r} are trained without SGLD's noise, so the valid form "
                    f"is no bound. {_FREEZE}"
                )
    neighbours = [state for earlier, later in _chains(lineage) for state in (*earlier, *later)]
    if not partitions and not any(map(_may_freeze, neighbours)):
        warnings.warn(
            "Nothing freezes the parameters that optax.masked hides from sgld. Unless their gradient is "
            f"zero they move without noise, and the valid form is no bound. {_FREEZE}",
            RuntimeWarning,
            stacklevel=3,
        )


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
    lineages = list(_lineages(state))
    if len(lineages) != 1:
        raise ValueError(
            f"The state must hold one sgld state, but has {len(lineages)}. Return the optimizer's state, or "
            "the nnx.Optimizer itself, from fit."
        )
    (lineage,) = lineages
    own: SGLDState = lineage[-1]
    _check_steps_are_sgld(lineage)

    steps, valid_steps = _unboxed(own.step), _unboxed(own.valid_steps)
    valid = _over_all_steps(_unboxed(own.valid), valid_steps, steps)
    if own.others is not None:
        _check_rest_is_frozen(lineage)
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
