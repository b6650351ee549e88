"""Carrying any state through a loop over epochs.

A JAX loop carries arrays of fixed types alone. A model also holds functions, flags and Python numbers, and
an epoch may change them, as `train()` does in Flax NNX. So a state is split into the leaves that the loop
carries and a fixed frame, and an epoch that changes the frame is taken out of the loop.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PyTree

# From the number of an epoch, which counts from 0, and a state, to the next state.
Epoch = Callable[[Int[Array, ""], PyTree], PyTree]


def is_array(leaf: object) -> bool:
    """Whether a leaf of a state is an array that JAX can hold."""
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSUMm"
    return isinstance(leaf, jax.Array)


def _can_be_carried(leaf: object) -> bool:
    return is_array(leaf) or isinstance(leaf, int | float | complex)


def _are_equal(first: object, second: object) -> bool:
    return first is second or (type(first) is type(second) and (first == second) is True)


def _keeps_its_type(before: object, after: object) -> bool:
    """Whether a loop can carry a leaf. A weakly typed one, such as 0.0, may take on another type."""
    old, new = jax.typeof(before), jax.typeof(after)
    return old.shape == new.shape and (old.dtype == new.dtype or old.weak_type)


class _NumbersChange(Exception):
    """An epoch changes Python numbers that the loop does not carry yet."""


class _FrameChanges(Exception):
    """An epoch changes something that no loop can carry. The message says what."""


def _in_a_loop(
    state: PyTree, epoch: Epoch, finish: Callable[[PyTree], PyTree], stops: Int[Array, " stages"], start: int
) -> PyTree:
    """Each stage's result, from the state before the epoch `start`."""
    leaves, structure = jax.tree.flatten(state)
    # By their place among the leaves. Python numbers join them once an epoch is seen to change them.
    carried = {place: leaf for place, leaf in enumerate(leaves) if is_array(leaf)}

    def state_with(arrays: dict[int, Array]) -> PyTree:
        """A new state, so that what is done to it in place reaches no other."""
        return jax.tree.unflatten(structure, [arrays.get(place, leaf) for place, leaf in enumerate(leaves)])

    def one_epoch(number: Int[Array, ""], arrays: dict[int, Array]) -> dict[int, Array]:
        with_paths, new_structure = jax.tree.flatten_with_path(epoch(number, state_with(arrays)))
        if new_structure != structure:  # type: ignore[operator]
            raise _FrameChanges("its structure, or a setting that it holds")
        for place, (path, new) in enumerate(with_paths):
            old = arrays.get(place, leaves[place])
            if place in arrays:
                fits = _can_be_carried(new) and _keeps_its_type(old, new)
            elif _are_equal(old, new):
                continue
            else:
                # A flag is likely to be read by an `if`, which needs its value.
                is_flag = isinstance(old, bool) and isinstance(new, bool)
                fits = _can_be_carried(old) and _can_be_carried(new) and (start > 0 or not is_flag)
                carried[place] = old
            if not fits:
                raise _FrameChanges(f"the type, shape or value of state{jax.tree_util.keystr(path)}")
        if len(carried) > len(arrays):
            raise _NumbersChange
        return {place: with_paths[place][1] for place in arrays}

    def stage(arrays: dict[int, Array], span: tuple[Array, Array]) -> tuple[dict[int, Array], PyTree]:
        arrays = jax.lax.fori_loop(*span, one_epoch, arrays)
        return arrays, finish(state_with(arrays))

    while True:
        starts = jnp.pad(stops[:-1], (1, 0)).clip(min=start)
        with contextlib.suppress(_NumbersChange):
            return jax.lax.scan(stage, dict(carried), (starts, stops))[1]


def results_by_stage(
    state: PyTree, epoch: Epoch, finish: Callable[[PyTree], PyTree], stops: Int[Array, " stages"]
) -> PyTree:
    """`finish(state)` after each of `stops` epochs, stacked along a new first axis.

    `finish` gets a copy of the state, so putting a model into evaluation mode does not affect later epochs.
    """
    with contextlib.suppress(_FrameChanges):
        return _in_a_loop(state, epoch, finish, stops, start=0)

    untrained = finish(jax.tree.map(lambda leaf: leaf, state))
    state = epoch(jnp.int32(0), state)
    try:
        trained = _in_a_loop(state, epoch, finish, stops, start=1)
    except _FrameChanges as change:
        raise ValueError(
            f"After the first epoch, `train_epoch` must return a state of the form that it is given, but it "
            f"changes {change}. Keep that fixed, or pass `jit=False`."
        ) from None

    def with_epoch_zero(first: Array, stages: Array) -> Array:
        return stages.at[0].set(jnp.where(stops[0] == 0, first, stages[0]).astype(stages.dtype))

    return jax.tree.map(with_epoch_zero, untrained, trained)
