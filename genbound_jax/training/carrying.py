"""Carrying any state through a loop over epochs.

A JAX loop carries arrays of fixed types alone. A model also holds functions, flags and Python numbers, and
an epoch may change them, as `train()` does in Flax NNX. So a state is split into the leaves that the loop
carries and a fixed frame, and an epoch that changes the frame is taken out of the loop.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef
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


@dataclasses.dataclass(frozen=True)
class _Frame:
    """The part of a state that stays out of the loop: its structure, and leaves such as functions."""

    structure: PyTreeDef
    leaves: list[object]
    carried: list[int]

    def state(self, arrays: list[Array]) -> PyTree:
        """A new state, so that what is done to it in place reaches no other."""
        by_place = dict(enumerate(self.leaves)) | dict(zip(self.carried, arrays, strict=True))
        return jax.tree.unflatten(self.structure, by_place.values())


class _NumbersChange(Exception):
    """An epoch changes the Python numbers at these places among the leaves, so the loop must carry them."""

    def __init__(self, places: list[int]) -> None:
        self.places = places


class _FrameChanges(Exception):
    """An epoch changes something that no loop can carry. The message says what."""


def _carried_leaves(frame: _Frame, before: list[Array], state: PyTree, *, carry_flags: bool) -> list[Array]:
    """The leaves to carry of the state after an epoch, if it still fits the frame."""
    with_paths, structure = jax.tree.flatten_with_path(state)
    if structure != frame.structure:
        raise _FrameChanges("its structure, or a setting that it holds")
    arrays = dict(zip(frame.carried, before, strict=True))
    changed_numbers = []
    for place, (path, new) in enumerate(with_paths):
        old = arrays.get(place, frame.leaves[place])
        if place in arrays:
            fits = _can_be_carried(new) and _keeps_its_type(old, new)
        elif _are_equal(old, new):
            fits = True
        else:
            # A flag is likely to be read by an `if`, which needs its value.
            is_flag = isinstance(old, bool) and isinstance(new, bool)
            fits = _can_be_carried(old) and _can_be_carried(new) and (carry_flags or not is_flag)
            changed_numbers.append(place)
        if not fits:
            raise _FrameChanges(f"the type, shape or value of state{jax.tree_util.keystr(path)}")
    if changed_numbers:
        raise _NumbersChange(changed_numbers)
    return [with_paths[place][1] for place in frame.carried]


class _Loop(NamedTuple):
    """Epochs up to each of `stops`, with `finish` applied to the state there."""

    epoch: Epoch
    finish: Callable[[PyTree], PyTree]
    stops: Int[Array, " stages"]

    def _in_frame(self, frame: _Frame, first_epoch: int) -> PyTree:
        def one_epoch(number: Int[Array, ""], arrays: list[Array]) -> list[Array]:
            state = self.epoch(number, frame.state(arrays))
            return _carried_leaves(frame, arrays, state, carry_flags=first_epoch > 0)

        def stage(arrays: list[Array], span: tuple[Array, Array]) -> tuple[list[Array], PyTree]:
            arrays = jax.lax.fori_loop(*span, one_epoch, arrays)
            return arrays, self.finish(frame.state(arrays))

        starts = jnp.pad(self.stops[:-1], (1, 0)).clip(min=first_epoch)
        first_arrays = [frame.leaves[place] for place in frame.carried]
        return jax.lax.scan(stage, first_arrays, (starts, self.stops))[1]  # type: ignore[arg-type]

    def results(self, state: PyTree, first_epoch: int) -> PyTree:
        """Each stage's result, from the state before `first_epoch`."""
        leaves, structure = jax.tree.flatten(state)
        carried = [place for place, leaf in enumerate(leaves) if is_array(leaf)]
        while True:
            try:
                return self._in_frame(_Frame(structure, leaves, carried), first_epoch)
            except _NumbersChange as change:
                carried = sorted(carried + change.places)


def results_by_stage(
    state: PyTree, epoch: Epoch, finish: Callable[[PyTree], PyTree], stops: Int[Array, " stages"]
) -> PyTree:
    """`finish(state)` after each of `stops` epochs, stacked along a new first axis.

    `finish` gets a copy of the state, so putting a model into evaluation mode does not affect later epochs.
    """
    loop = _Loop(epoch, finish, stops)
    try:
        return loop.results(state, first_epoch=0)
    except _FrameChanges:
        pass

    untrained = finish(jax.tree.map(lambda leaf: leaf, state))
    state = epoch(jnp.int32(0), state)
    try:
        trained = loop.results(state, first_epoch=1)
    except _FrameChanges as change:
        raise ValueError(
            f"After the first epoch, `train_epoch` must return a state of the form that it is given, but it "
            f"changes {change}. Keep that fixed, or pass `jit=False`."
        ) from None

    def with_epoch_zero(first: Array, stages: Array) -> Array:
        return stages.at[0].set(jnp.where(stops[0] == 0, first, stages[0]).astype(stages.dtype))

    return jax.tree.map(with_epoch_zero, untrained, trained)
