"""What a ranking loss compares: one score for each sample, or pairs of classes one against one."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from genbound_jax.counting.source import Cost, LossRange, Source
from genbound_jax.losses.binding import Binding
from genbound_jax.losses.by_sample import as_floats, each_sample
from genbound_jax.losses.class_columns import classifier_outputs, reading_of
from genbound_jax.losses.computed import Computed, OfOneTuple
from genbound_jax.losses.halves import arrange, codes_by_role
from genbound_jax.losses.where import Condition
from genbound_jax.support.arrays import (
    DIVERGED_TEXT,
    as_numbers,
    diverged_mark,
    is_broken,
    is_text,
    is_traced,
    namespace,
    ranks,
)

_MOST_CLASSES = 10  # Each of their 45 pairs takes a pass over the tuples.
_NEITHER = -1  # For one pair of classes, those two have the codes 0 and 1, and all others have this one.


def checked_scores(binding: Binding, *, by_class_pairs: bool) -> Shaped[np.ndarray, "k1 k2 n 2 *classes"]:
    """Refuses a score for each of so many classes that the loss is not defined, or too slow."""
    scores = classifier_outputs(binding)
    count = scores.shape[-1] if scores.ndim == 5 else 1
    remedy = "If the classes are ordered grades, give one score for each sample, or `output='predict'`."
    if count > 2 and not by_class_pairs:
        raise ValueError(
            f"The {binding.given.loss} loss ranks the samples by one score, but there is one for each of "
            f"{count} classes. Use auc_error, which takes them one against one. {remedy}"
        )
    if count > _MOST_CLASSES:
        raise ValueError(
            f"The one-against-one AUC takes at most {_MOST_CLASSES} classes, but there are {count:,}. "
            f"Measure one class against the rest, or use zero_one or cross_entropy. {remedy}"
        )
    return scores


def comparable(scores: Shaped[np.ndarray, "*shape"]) -> Shaped[np.ndarray, "*shape"]:
    """Finite numbers of 32 bits with the order and the ties of the scores. Infinite scores are scores."""
    if scores.dtype.kind == "f":
        largest = np.finfo(scores.dtype).max
        scores = scores.clip(-largest, largest)
    if is_traced(scores) or (scores.dtype.itemsize <= 4 and scores.dtype != np.uint32):
        return scores
    # Rounding to 32 bits could turn two scores into a tie.
    return np.where(is_broken(scores), diverged_mark(np.dtype(np.int32)), ranks(scores))


def _as_ranks(predicted: Shaped[np.ndarray, "*shape"], binding: Binding) -> Int[np.ndarray, "*shape"]:
    """The ranks of predicted labels, with the mark of a run that diverged where it has none."""
    broken = predicted.astype(str) == DIVERGED_TEXT if is_text(predicted) else is_broken(predicted)
    if is_traced(predicted):
        return binding.rank(predicted)
    found = np.full(predicted.shape, diverged_mark(np.dtype(np.int32)))
    found[~broken] = binding.rank(predicted[~broken])
    return found


def _note_other_sorting(binding: Binding) -> None:
    """One score for two classes is often scikit-learn's, which is for the class that it sorts last."""
    if is_traced(binding.labels) or not (is_text(binding.labels) or binding.is_ordered):
        return
    distinct = np.unique(binding.labels)
    if len(distinct) == 2 and np.diff(binding.rank(distinct)) < 0:
        binding.note(
            "label_order",
            "A higher score was taken to mean the label that comes later in their order. scikit-learn sorts "
            "these two labels the other way round. If the scores are an estimator's, give its `classes`.",
        )


def _note_unordered_classes(scores: Shaped[np.ndarray, "k1 k2 n 2"], binding: Binding) -> None:
    """Numbers that are all labels may be predicted classes, whose order means nothing."""
    if is_traced(scores, binding.labels) or binding.is_ordered or is_text(binding.labels):
        return
    classes = np.unique(binding.labels)
    if len(classes) > 2 and np.isin(scores[0, 0], classes).all() and len(np.unique(scores[0, 0])) > 2:
        binding.note(
            "label_order",
            f"The outputs look like predicted labels, and the {len(classes):,} classes were ranked by their "
            "numbers. If they are grades, say `output='scores'`. If they have no order, measure auc_error on "
            "a probability for each class.",
        )


def scores_and_ranks(
    scores: Shaped[np.ndarray, "k1 k2 n 2 *two"], binding: Binding
) -> tuple[Shaped[np.ndarray, "k1 k2 n 2"], Int[np.ndarray, "k1 n 2"]]:
    """One score for each sample, and codes of the labels that a higher score should go with.

    A score for a class goes with that class, and any other score with the order of the labels.
    """
    labels, kind = binding.single(), binding.output.kind
    if scores.ndim == 5:
        codes, reading = binding.two_columns(), reading_of(scores, binding)
        numbers = as_floats(scores)
        with np.errstate(invalid="ignore"):
            lead = numbers[..., 1] - numbers[..., 0]
        # The difference of two probabilities would round very small ones into ties.
        xp = namespace(numbers, reading.are_probabilities)
        return comparable(xp.where(reading.are_probabilities, numbers[..., 1], lead)), codes

    # Predicted labels can stand for scores. They are then ranked as the labels are.
    are_predictions = kind == "predictions"
    are_labels = is_text(labels) if is_text(scores) else are_predictions and binding.is_ordered
    if are_labels:
        binding.read_as = "predicted labels, in their order"
        return _as_ranks(scores, binding), binding.rank(labels)
    numbers = as_numbers(scores, "scores")
    words = binding.output.words if kind else "scores"
    if kind == "margins" or (binding.classes is not None and not are_predictions):
        binding.read_as = f"{words} for the second class"
        return comparable(numbers), binding.two_columns()
    if not are_predictions:
        _note_other_sorting(binding)
    if kind is None:
        _note_unordered_classes(numbers, binding)
    binding.read_as = f"{words}, higher for a higher label"
    return comparable(numbers), binding.rank(labels)


def _log_of_total(logits: Float[np.ndarray, "*samples classes"]) -> Float[np.ndarray, "*samples"]:
    """log(sum of exp z_k), which is NaN for logits that are broken."""
    xp, largest = namespace(logits), logits.max(-1)
    return largest + xp.log(xp.exp(logits - largest[..., None]).sum(-1))


def _one_of_each(sides: Int[Array, " 2"]) -> Bool[Array, ""]:
    return sides[0] + sides[1] == 1


def _pair_error(scores: Float[Array, "2 2"], sides: Int[Array, " 2"]) -> Float[Array, ""]:
    """Each sample should beat the other in the column of its own class. A tie is half of an error."""
    is_in_order = sides[0] == 0
    own = jnp.diagonal(jnp.where(is_in_order, scores, scores[::-1]))
    rival = jnp.diagonal(jnp.where(is_in_order, scores[::-1], scores))
    return jnp.where(own == rival, 0.5, own < rival).mean()


def _pairs_that_meet(
    columns: Int[np.ndarray, "k1 n 2"], count: int, binding: Binding
) -> list[tuple[int, int]]:
    """The pairs of classes that share a half of some run. Of traced labels or masks, all are taken."""
    pairs = list(itertools.combinations(range(count), 2))
    if is_traced(columns, binding.masked.masks):
        return pairs
    counted = np.where(binding.among_counted(columns >= 0), columns, _NEITHER)
    halves = codes_by_role(counted, binding.masked)
    has_class = [(halves == column).any(-1) for column in range(count)]
    meeting = [(one, other) for one, other in pairs if (has_class[one] & has_class[other]).any()]
    if not meeting:
        raise ValueError("No two samples that count have different labels, so there is nothing to rank.")
    if len(meeting) < len(pairs):
        binding.note(
            "needs",
            f"The samples hold only {len(meeting)} of the {len(pairs)} pairs of classes, so the AUC is the "
            "mean over those, and says nothing of the others.",
        )
    return meeting


def one_against_one(scores: Shaped[np.ndarray, "k1 k2 n 2 classes"], binding: Binding) -> Iterator[Source]:
    """1 - AUC of each pair of classes. Their even mixture is that of Hand and Till (2001)."""
    masked, count = binding.masked, scores.shape[-1]
    columns, reading = binding.columns(count), reading_of(scores, binding)
    binding.read_as = f"{binding.read_as}, for each pair of classes"
    scores = as_floats(scores)
    if binding.output.kind in (None, "logits"):
        # A logit can be compared between samples only as a probability.
        with np.errstate(invalid="ignore"):
            logarithms = scores - each_sample(_log_of_total, scores)[..., None]
        scores = namespace(scores, reading.are_probabilities).where(
            reading.are_probabilities, scores, logarithms
        )
    for one, other in _pairs_that_meet(columns, count, binding):
        sides = (
            namespace(columns).select([columns == one, columns == other], [0, 1], _NEITHER).astype(np.int32)
        )
        halves = arrange(comparable(scores[..., [one, other]]), sides, masked)
        source = Computed(OfOneTuple(_pair_error), halves, masked, 2, LossRange(), cost=Cost(8, 24.0))
        yield binding.restricted(source, Condition(_one_of_each, sides))
