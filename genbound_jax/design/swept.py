"""Reading the data of a design that is drawn already, and carrying its notes from `sweep` to `estimate`.

`sweep` returns plain arrays, and `estimate` never sees the data. So this process remembers its latest sweeps,
and finds the one that some outputs came from: by their values, or, if the user has changed them since, by the
design and by whether the copies in that sweep's data still have the same outputs.
"""

from __future__ import annotations

import collections
import contextlib
import hashlib
import weakref
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Int, PyTree, Shaped

from genbound_jax.design import Design
from genbound_jax.reading.alignment import aligned
from genbound_jax.reading.copies import find_copies
from genbound_jax.reading.identifiers import hidden_groups_in
from genbound_jax.reading.labels import labels_in
from genbound_jax.reading.parts import as_jax_data, as_parts, check_positions, count_samples, parts_of
from genbound_jax.report import Note
from genbound_jax.support.arrays import ArrayInput, as_array, is_text, is_traced, ranks

_SWEEPS_REMEDY = "To hold out whole groups, draw the design with `groups`. If rows are independent, drop it."
_MOST_SWEEPS = 1000
_MOST_TWINS = 200
_NO_TWINS = np.empty((0, 2), int)
_MOST_VALUES = 2**16
# Copies have the same outputs if these differ by at most this share of what they vary by from run to run.
_SAME_OUTPUTS = 0.25


class SweptPool(NamedTuple):
    """The pool of a sweep.

    Attributes:
        twins: as a `_Sweep` has them.
    """

    samples: PyTree
    labels: Shaped[np.ndarray, "samples *tags"] | None
    twins: Int[np.ndarray, "pairs 2"]
    notes: tuple[Note, ...]


def _twins(originals: Int[np.ndarray, " places"]) -> Int[np.ndarray, "pairs 2"]:
    """Pairs of places whose samples are copies of one original."""
    _, first_places, kinds = np.unique(originals, return_index=True, return_inverse=True)
    pairs = np.column_stack([first_places[kinds], np.arange(len(originals))])
    return pairs[pairs[:, 0] != pairs[:, 1]][:_MOST_TWINS]


def _is_list_of_parts(data: PyTree) -> bool:
    """Whether a JAX learner's data is a list of arrays, which holds parts as a tuple does."""
    return isinstance(data, list) and all(hasattr(part, "shape") for part in data)


def read_swept_pool(data: PyTree, design: Design, *, jit: bool) -> SweptPool:
    """The data of a sweep, whose design has been drawn already, and says what the groups are.

    Args:
        data: as the user gave it.
        design: a checked design, which may be traced.
        jit: whether the learner is a JAX function. Its data is a pytree, in which a list may hold parts.
    """
    if jit and _is_list_of_parts(data):
        data = tuple(data)
    data = aligned(data if jit else as_parts(data), "the data's parts")
    samples = as_jax_data(data) if jit else data
    arrays = tuple(jax.tree.leaves(samples)) if jit else samples
    size = count_samples(arrays)
    check_positions(size, design.used_samples)
    if jit and is_traced(*arrays, design.training_samples if design.per_group else None):
        return SweptPool(samples, None, _NO_TWINS, ())

    labels = labels_in(data)
    hidden = None if design.per_group else hidden_groups_in(data, labels)
    notes = [hidden.note(_SWEEPS_REMEDY)] if hidden else []
    groups = None
    if design.per_group:
        groups = np.full(size, -1)
        groups[design.training_samples] = design.units[..., None]
    copies = find_copies(arrays, labels, groups)
    twins = _NO_TWINS if is_traced(design.indices) else _twins(copies.originals[design.indices[0].ravel()])
    return SweptPool(samples, labels, twins, (*notes, *copies.notes))


class _Sweep(NamedTuple):
    """What is remembered of one sweep. It holds no sample and no output.

    Attributes:
        masks: the array in the user's design, as long as that lives.
        digests: one for each array of the outputs, together with the masks.
        twins: pairs of places in the first supersample that hold copies. Place 2i + c is row i, column c.
        data_digest: of a pure sweep, as a study on the same data has it.
        labels: the digest of the labels on the design, if there are any.
    """

    masks: weakref.ref[ArrayInput]
    digests: frozenset[bytes]
    twins: Int[np.ndarray, "pairs 2"]
    notes: tuple[Note, ...]
    data_digest: str | None
    labels: frozenset[bytes]


_SWEEPS: collections.deque[_Sweep] = collections.deque(maxlen=_MOST_SWEEPS)


def _owner(array: ArrayInput) -> ArrayInput:
    """The array that a view was taken from."""
    return array.base if isinstance(getattr(array, "base", None), np.ndarray) else array


def _arrays(outputs: PyTree) -> list[Shaped[np.ndarray, "..."]]:
    arrays = []
    for part in parts_of(outputs):
        with contextlib.suppress(ValueError, TypeError):  # Beside the arrays, a pytree may hold anything.
            arrays.append(as_array(part, "outputs"))
    return arrays


def _digests(masks: ArrayInput, outputs: list[Shaped[np.ndarray, "..."]]) -> frozenset[bytes]:
    """For each array, a digest of the masks and of evenly spaced values, which a reshape leaves as it is."""

    def some_of(array: Shaped[np.ndarray, "..."]) -> Shaped[np.ndarray, " values"]:
        return array.flat[:: array.size // _MOST_VALUES + 1]

    bits = some_of(as_array(masks, "masks")).astype(bool).tobytes()
    return frozenset(hashlib.sha256(bits + some_of(array).tobytes()).digest() for array in outputs)


def remember_sweep(pool: SweptPool, design: Design, outputs: PyTree, data_digest: str | None = None) -> None:
    """Keeps the notes of a sweep's data.

    Args:
        pool: its data.
        design: the very object that the user gave.
        outputs: what the user gets, for one epoch or as a dict by epoch. It is empty if they may be traced.
        data_digest: for the reports of a grid.
    """
    if not hasattr(design.masks, "shape"):
        return
    digests = _digests(design.masks, _arrays(outputs))
    twins = pool.twins if pool.notes else _NO_TWINS
    labels = _digests(
        design.masks, [] if pool.labels is None else [pool.labels[np.asarray(design.indices, int)]]
    )
    _SWEEPS.append(_Sweep(weakref.ref(_owner(design.masks)), digests, twins, pool.notes, data_digest, labels))


def digest_of_swept_data(masks: ArrayInput, labels: ArrayInput | None) -> str | None:
    """That of the data which was swept with these very masks. Among several, only the labels can tell."""
    of_design = [sweep for sweep in _SWEEPS if sweep.masks() is _owner(masks)]
    given = _digests(masks, [] if labels is None else _arrays((labels,)))
    fitting = [sweep for sweep in of_design if sweep.labels & given] or of_design
    found = {sweep.data_digest for sweep in fitting}
    return found.pop() if len(found) == 1 else None


def _twins_agree(sweep: _Sweep, outputs: Shaped[np.ndarray, "..."], masks: ArrayInput) -> bool | None:
    """Whether a sweep's copies have the same outputs in every run. It is None if the outputs cannot tell."""
    *runs, rows = masks.shape
    if outputs.shape[: len(runs) + 2] != (*runs, rows, 2) or sweep.twins.max(initial=0) >= 2 * rows:
        return None
    by_run = outputs[0] if len(runs) == 2 else outputs
    of_twins = by_run[:, sweep.twins // 2, sweep.twins % 2]
    values = ranks(of_twins) if is_text(of_twins) else of_twins.astype(float)
    values = np.nan_to_num(values, posinf=0, neginf=0)
    apart = np.abs(values[:, :, 0] - values[:, :, 1]).sum()
    over_runs = np.abs(values[:, :, 0] - values[:, :, 0].mean(0)).sum()
    return None if apart == 0 and np.all(values == values[:1]) else bool(apart <= _SAME_OUTPUTS * over_runs)


def notes_of_sweep(masks: ArrayInput, outputs: PyTree) -> tuple[Note, ...]:
    """The notes on the data of the sweep that gave these outputs, if this process made it.

    Args:
        masks: the very array that the user gave, alone or in a design.
        outputs: as the user gave them, or None if there are none by column.
    """
    if not any(sweep.notes for sweep in _SWEEPS):
        return ()
    arrays = _arrays(outputs)
    digests = _digests(masks, arrays)
    of_design = [sweep for sweep in reversed(_SWEEPS) if sweep.masks() is _owner(masks)]
    for sweep in of_design or reversed(_SWEEPS):
        if sweep.digests & digests:
            return sweep.notes

    verdicts = [_twins_agree(sweep, arrays[0], masks) if arrays else None for sweep in of_design]
    if True in verdicts:
        return of_design[verdicts.index(True)].notes
    return of_design[0].notes if verdicts and verdicts[0] is None else ()
