"""What the structure of an optimizer's state shows of the transforms around `sgld`.

The state of `optax.chain` is a plain tuple of its transforms' states, and that of `optax.named_chain` an
OrderedDict of them. Either can hold the other, to any depth.
"""

from __future__ import annotations

import itertools
import warnings
from collections import OrderedDict
from collections.abc import Iterator, Sequence

import jax
import optax
from jaxtyping import PyTree

from genbound_jax.langevin.sgld import SGLDState

# These keep every step of the optimizer inside them. `apply_if_finite` counts those that it drops.
_HARMLESS_WRAPPERS = (
    optax.MaskedState,
    optax.MultiTransformState,
    optax.ApplyIfFiniteState,
    optax.schedules.InjectStatefulHyperparamsState,
)
FREEZE = "Freeze them with optax.set_to_zero() in optax.multi_transform, or train them with the same sgld."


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


def lineage_of_sgld(state: PyTree) -> list[PyTree]:
    """The nodes from `state` down to the one state of `sgld` that it holds."""
    lineages = list(_lineages(state))
    if len(lineages) != 1:
        raise ValueError(
            f"The state must hold one sgld state, but has {len(lineages)}. Return the optimizer's state, or "
            "the nnx.Optimizer itself, from fit."
        )
    return lineages[0]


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


def check_steps_are_sgld(lineage: Sequence[PyTree]) -> None:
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


def check_rest_is_frozen(lineage: Sequence[PyTree]) -> None:
    """Refuses another optimizer for the parameters masked from `sgld`, and warns if nothing freezes them."""
    partitions = [node for node in lineage if isinstance(node, optax.MultiTransformState)]
    for partition in partitions:
        for label, branch in partition.inner_states.items():
            holds_sgld = any(branch is node for node in lineage)
            if not holds_sgld and not _may_freeze(branch):
                raise ValueError(
                    f"The parameters labelled {label!r} are trained without SGLD's noise, so the valid form "
                    f"is no bound. {FREEZE}"
                )
    neighbours = [state for earlier, later in _chains(lineage) for state in (*earlier, *later)]
    if not partitions and not any(map(_may_freeze, neighbours)):
        warnings.warn(
            "Nothing freezes the parameters that optax.masked hides from sgld. Unless their gradient is "
            f"zero they move without noise, and the valid form is no bound. {FREEZE}",
            RuntimeWarning,
            stacklevel=3,
        )
