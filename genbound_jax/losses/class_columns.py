"""A classifier's outputs in their usual shapes, and whether they are probabilities, logits or labels.

This is the only place where a kind is told from values. Where they allow two readings, the user is asked.
"""

from __future__ import annotations

import enum
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, Shaped

from genbound_jax.losses.binding import FOR_TOKENS, Binding
from genbound_jax.losses.by_sample import as_floats, each_sample, without_copy
from genbound_jax.losses.findings import Truth
from genbound_jax.losses.outputs import Reads
from genbound_jax.support.arrays import as_numbers, is_text, is_traced, namespace

# Probabilities in half precision sum to 1 only this nearly, and a difference of two can be just below 0.
_SUM_TOLERANCE, _ROUNDING = 1e-2, 1e-6
# The steps to which probabilities may have been rounded, as when they were saved as text.
_STEPS = (1e-4, 1e-3, 1e-2, 1e-1)
# Logits sum to 1 or to 100 by chance in a smaller share of the samples than this.
_BY_CHANCE = 0.25
# Whole numbers are more like scores than like grades if they take so many values, and this many times
# as many as the outputs do.
_MANY_VALUES, _TIMES_AS_MANY = 10, 3
_ORDER = (
    "The outputs look like labels and the labels like scores, so the two may be swapped. The order is "
    "(loss, outputs, labels), the reverse of scikit-learn's."
)


def classifier_outputs(binding: Binding) -> Shaped[np.ndarray, "k1 k2 n 2 *classes"]:
    """One value for each sample, or one number for each of at least two classes."""
    name, loss = binding.output.kind or "outputs", binding.given.loss
    array = without_copy(binding.output.values, name)
    outputs = binding.masked.by_column(array, name)
    sizes = [size for size in outputs.shape[4:] if size != 1]
    if len(sizes) > 1 or 0 in sizes or (sizes and is_text(outputs)):
        raise ValueError(
            f"{name} has shape {array.shape}, but the {loss} loss needs one value for each sample, or one "
            f"number for each class. {FOR_TOKENS}"
        )
    if sizes and name == "predictions":
        raise ValueError(
            f"predictions has shape {array.shape}, not one label a sample. Give a number for each class as "
            f"logits or probabilities. {FOR_TOKENS}"
        )
    outputs = outputs.reshape(*outputs.shape[:4], *sizes)
    if is_text(outputs) or (sizes and outputs.dtype.name == "bfloat16"):
        return outputs
    return as_numbers(outputs, name)


def both_classes(
    second: Shaped[np.ndarray, "k1 k2 n 2"], binding: Binding
) -> Float[np.ndarray, "k1 k2 n 2 2"]:
    """The probabilities (1 - p, p) or the logits (0, z) of two classes, from those of the second."""
    second = as_floats(as_numbers(second, str(binding.output.kind)))
    xp = namespace(second)
    if binding.output.kind != "probabilities":
        return xp.stack([xp.zeros_like(second), second], -1)
    is_outside = xp.isfinite(second) & ((second < -_ROUNDING) | (second > 1 + _ROUNDING))
    binding.require(
        ~binding.among_counted(is_outside).any(),
        "probabilities must lie between 0 and 1. If they are logits, call them so.",
    )
    return xp.stack([1 - second, second], -1)


class _Shape(enum.IntEnum):
    """What one sample's numbers could be. The first that fits is taken."""

    BROKEN = 0
    NEGATIVE = 1  # With a number below 0, as only logits have.
    ZEROS = 2
    DISTRIBUTION = 3
    PERCENTAGES = 4
    SHARES_OR_COUNTS = 5  # At most 1, or whole numbers, with another sum.
    POSITIVE = 6


def _rounding_step(numbers: Float[np.ndarray, "*samples classes"]) -> Float[np.ndarray, "*samples"]:
    """The coarsest step to which all of a sample's numbers were rounded, or 0."""
    xp = namespace(numbers)
    found = xp.zeros(numbers.shape[:-1])
    for step in _STEPS:
        is_rounded = abs(numbers - step * xp.round(numbers / step)) < _ROUNDING
        found = xp.where(is_rounded.all(-1), step, found)
    return found


def _shape_of(numbers: Float[np.ndarray, "*samples classes"]) -> Int[np.ndarray, "*samples"]:
    xp = namespace(numbers)
    largest, total = numbers.max(-1), numbers.sum(-1)
    is_broken, is_negative = ~xp.isfinite(largest), numbers.min(-1) < -_ROUNDING
    if not is_traced(numbers) and (is_broken | is_negative).all():  # This spares most logits the rest.
        return np.where(is_broken, _Shape.BROKEN, _Shape.NEGATIVE).astype(np.int8)

    # Rounding lowers any number by up to half of a step, and can have raised only those that are not 0.
    half_step = _rounding_step(numbers) / 2
    least_total = 1 - _SUM_TOLERANCE - half_step * numbers.shape[-1]
    most_total = 1 + _SUM_TOLERANCE + half_step * (numbers > 0).sum(-1)
    are_shares = largest <= 1 + _SUM_TOLERANCE
    fits = {
        _Shape.BROKEN: is_broken,
        _Shape.NEGATIVE: is_negative,
        _Shape.ZEROS: largest <= 0,
        _Shape.DISTRIBUTION: are_shares & (least_total <= total) & (total <= most_total),
        _Shape.PERCENTAGES: abs(total - 100) <= 2,
        _Shape.SHARES_OR_COUNTS: are_shares | (numbers == xp.round(numbers)).all(-1),
    }
    return xp.select(list(fits.values()), list(map(int, fits)), int(_Shape.POSITIVE)).astype(np.int8)


class Reading(NamedTuple):
    """Whether numbers with a column for each class are probabilities, and whether those are in per cent."""

    are_probabilities: Truth
    in_per_cent: Truth = False


def reading_of(numbers: Shaped[np.ndarray, "k1 k2 n 2 classes"], binding: Binding) -> Reading:
    """The kind that the output's name gives, checked against its numbers, or else the only one they allow."""
    kind, binding.read_as = binding.output.kind, binding.output.words
    if kind == "margins":
        return Reading(False)
    shapes = each_sample(_shape_of, numbers)
    count = {shape: binding.among_counted(shapes == int(shape)).sum() for shape in _Shape}
    samples = sum(count.values()) - count[_Shape.BROKEN]
    zeros, distributions = count[_Shape.ZEROS], count[_Shape.DISTRIBUTION]
    percentages = count[_Shape.PERCENTAGES]

    in_per_cent = (percentages > 0) & (percentages + zeros == samples)
    may_be_probabilities = (distributions + zeros == samples) | in_per_cent
    only_probabilities = may_be_probabilities & (zeros < samples)
    look_like_probabilities = not is_traced(only_probabilities) and only_probabilities
    if kind == "probabilities":
        binding.require(
            may_be_probabilities,
            "probabilities must be at least 0 and sum to 1 for each sample, but for rounding. Divide "
            "counts by their sum. If they are logits, call them so.",
        )
        return Reading(True, in_per_cent)
    if kind == "logits":
        if look_like_probabilities:
            binding.note(
                "kind",
                "The outputs were read as logits, as they are named, but each sample's numbers are at least "
                "0 and sum to 1. If they are probabilities, call them so.",
            )
        return Reading(False)
    if kind != "scores":
        sum_by_chance = distributions + percentages <= _BY_CHANCE * samples
        are_no_shares = (count[_Shape.NEGATIVE] > 0) | (count[_Shape.POSITIVE] > samples / 2)
        only_logits = (sum_by_chance & are_no_shares) | (zeros == samples)
        binding.require(
            only_probabilities | only_logits,
            "The outputs could be logits, or probabilities that do not all sum to 1. Say which, with "
            "`output='logits'` or `output='probabilities'`. Divide counts by their sum first.",
        )
        binding.read_as = (
            f"{'probabilities' if look_like_probabilities else 'logits'}, told from their values"
        )
    return Reading(only_probabilities, in_per_cent)


def _are_whole(values: Shaped[np.ndarray, "..."]) -> bool:
    return values.dtype.kind in "biu" or (values.dtype.kind == "f" and bool((values == values.round()).all()))


def _look_swapped(
    outputs: Shaped[np.ndarray, " n"], labels: Shaped[np.ndarray, "n *tags"], reads: Reads
) -> bool:
    if labels.dtype.kind not in "iuf" or not (is_text(outputs) or _are_whole(outputs)):
        return False
    of_outputs, of_labels = len(np.unique(outputs)), len(np.unique(labels))
    if not _are_whole(labels):
        return of_labels > of_outputs
    return reads == "scores" and of_labels >= max(_MANY_VALUES, _TIMES_AS_MANY * of_outputs)


def check_order(binding: Binding, reads: Reads) -> None:
    """Refuses one model's outputs and labels if they look swapped, or notes it if they also make sense so.

    scikit-learn takes (labels, scores). With many runs the shapes differ, so those cannot be swapped.
    """
    if reads == "values" or binding.output.kind == "predictions":
        return
    outputs, labels = without_copy(binding.output.values, "outputs"), binding.labels[0, :, 0]
    if outputs.size != len(labels) or not _look_swapped(outputs, labels, reads):
        return
    if reads != "scores" or is_text(outputs) or labels.size != len(labels):
        raise ValueError(f"{_ORDER} If the outputs are predicted labels, say `output='labels'`.")
    binding.note("swapped", f"{_ORDER} If the order is right, say `output='labels'`.")
