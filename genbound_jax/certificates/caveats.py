"""The notes of a certificate: what its figures would hide from a reader."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from genbound_jax.estimation.notes import clipped_note
from genbound_jax.losses.by_sample import without_copy
from genbound_jax.losses.recipe import BoundLoss, TupleLosses
from genbound_jax.reading.copies import find_copies
from genbound_jax.reading.identifiers import hidden_groups_in
from genbound_jax.reading.parts import parts_of
from genbound_jax.report import Note
from genbound_jax.support.arrays import as_array, is_broken

# Copies show in some of a sample's outputs, of which a language model has millions.
_MOST_COLUMNS = 256
# If more samples than this share an output, and far more than usual, the model lumps them, as trees do.
_LARGEST_SET = 6
# Steps are sought among so many values, in outputs that are not as wide as an embedding.
_MOST_VALUES, _MOST_CLASSES = 256, 32
_FLOATS = jnp.bfloat16, np.float16, np.float32, np.float64
_HARM = "Only the outputs were compared. Copies are not independent, so they make the bound too tight."
_MAY_BE_LUMPED = "The outputs move in steps, so different samples can share one. If not, give `groups`."


def _by_sample(losses: TupleLosses) -> list[Shaped[np.ndarray, "n ..."]]:
    """The arrays of real numbers among a model's outputs."""
    arrays = []
    for part in parts_of(losses.outputs):
        with contextlib.suppress(ValueError):  # A dict may hold anything beside what the loss reads.
            arrays.append(without_copy(part, "outputs"))
    reals = [array for array in arrays if jnp.issubdtype(array.dtype, jnp.floating)]
    return [array for array in reals if array.shape[:1] == (losses.samples,)]


def _diverged_note(losses: TupleLosses, whose: str) -> Note:
    """For a model some of whose outputs are not finite."""
    # The largest output is NaN or infinite if any is, and it takes no second array of their size.
    with np.errstate(invalid="ignore"):
        largest = [array.max(tuple(range(1, array.ndim))).astype(float) for array in _by_sample(losses)]
    count = int(np.sum(np.any(list(map(is_broken, largest)), 0)))
    extent = f"{count:,} of {losses.samples:,} samples" if count else "some samples"
    return Note(
        f"{whose} outputs are not finite for {extent}. Every tuple with such an output counts as the worst "
        "loss.",
        "diverged",
    )


def groups_note(losses: TupleLosses) -> Note | None:
    """For samples that came without `groups`, though the names of their rows show some."""
    if losses.index is None:
        return None
    labels = None if losses.labels is None else as_array(losses.labels, "labels")
    hidden = hidden_groups_in(losses.index.to_series(), labels)
    if hidden is None:
        return None
    remedy = "Give it as `groups`. If the samples are independent, give `groups=False`."
    return Note(
        f"{hidden.sign} Samples that share one make the bound tighter than is true. {remedy}", "hidden_groups"
    )


def _some_columns(outputs: Shaped[np.ndarray, "n ..."]) -> Shaped[np.ndarray, "n columns"]:
    """Evenly spaced outputs of each sample. Of a sequence, the first or the last tokens may be all alike."""
    shape = outputs.shape[1:] or (1,)
    places = np.arange(0, math.prod(shape), math.prod(shape) // _MOST_COLUMNS + 1)
    samples = np.arange(len(outputs))[:, None]
    return outputs.reshape(len(outputs), *shape)[samples, *np.unravel_index(places, shape)].astype(float)


def _is_saturated(outputs: Shaped[np.ndarray, "n columns"]) -> Bool[np.ndarray, " n"]:
    """Which samples have an output that different samples share, such as a probability of 1, or NaN."""
    largest = outputs.max(1)
    is_finite = np.isfinite(largest)
    ends = largest[is_finite].min(initial=np.inf), largest[is_finite].max(initial=-np.inf)
    return ~is_finite | np.isin(largest, ends)


def _steps_repeat(values: Float[np.ndarray, " n"], precision: float) -> bool:
    """Whether different pairs of values are equally far apart more often than they are almost so."""
    distinct = np.unique(values[np.isfinite(values)])[:_MOST_VALUES]
    rounding = 4 * precision * abs(distinct).max(initial=1)
    clearly_distinct = distinct[np.diff(distinct, prepend=-np.inf) > 1000 * rounding]
    steps = np.subtract.outer(clearly_distinct, clearly_distinct)
    changes = np.diff(np.sort(steps[steps > 0]))
    equal, almost_equal = np.histogram(changes, [0, rounding, 8 * rounding])[0]
    return bool(equal > almost_equal + 2)


def _moves_in_steps(outputs: Float[np.ndarray, "n columns"]) -> bool:
    """Sums over trees, shares of neighbours and rounded numbers do, as they are or as logits."""
    with np.errstate(all="ignore"):
        holding = [kind for kind in _FLOATS if np.array_equal(outputs.astype(kind), outputs, equal_nan=True)]
        scales = outputs[:, -1], np.log(outputs[:, -1] / outputs[:, 0])
    return any(_steps_repeat(values, float(jnp.finfo(holding[0]).eps)) for values in scales)


def _copies_note(models: Sequence[TupleLosses], groups: Int[np.ndarray, " n"] | None) -> Note | None:
    """Copies have the same outputs. Predicted classes cannot show that, so only real numbers count."""
    outputs = [_some_columns(array) for model in models for array in _by_sample(model)]
    labels = None if models[0].labels is None else as_array(models[0].labels, "labels")
    if not outputs or (labels is None and all(array.shape[1] == 1 for array in outputs)):
        return None
    # A confident model's probabilities, and their logarithms, differ only as if by rounding.
    has_both_signs = all((array < 0).any() and (array > 0).any() for array in outputs)
    found = find_copies(
        dict(enumerate(outputs)),
        labels,
        groups,
        rounding=has_both_signs,
        passed_over=np.all([_is_saturated(array) for array in outputs], 0),
        harm=_HARM,
    )
    sizes = np.bincount(found.originals)
    if sizes.max() > 1 and sizes.max() > max(_LARGEST_SET, 2 * np.median(sizes[sizes > 1])):
        return None
    note = next((note for note in found.notes if note.is_serious), None)
    if note and all(array.shape[1] < _MOST_CLASSES and _moves_in_steps(array) for array in outputs):
        return Note(f"{note.finding} {_MAY_BE_LUMPED}", "alike_samples")
    return note


def notes_of(
    models: Sequence[TupleLosses],
    bound: Sequence[BoundLoss],
    clipped: float,
    groups: Int[np.ndarray, " n"] | None,
) -> tuple[Note, ...]:
    """The notes of the losses themselves, and those on diverged outputs, clipping and copies."""
    owners = ["The model's"] if len(models) == 1 else ["The first model's", "The second model's"]
    notes: list[Note | None] = [note for loss in bound for note in loss.notes]
    for model, loss, whose in zip(models, bound, owners, strict=True):
        if any(np.any(source.diverged) for _, source in loss.parts):
            notes.append(_diverged_note(model, whose))
    limits = bound[0].parts[0].source.loss_range
    notes += [clipped_note(clipped, limits.low, limits.high), _copies_note(models, groups)]
    return tuple(dict.fromkeys(filter(None, notes)))
