"""What a ranking loss compares: one score for each sample, and a rank that is higher for a higher label."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, Shaped

from genbound_jax.losses.by_sample import as_floats, each_sample
from genbound_jax.losses.class_columns import reading_of
from genbound_jax.losses.labels import Labelling
from genbound_jax.losses.outputs import Output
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


class Ranked(NamedTuple):
    """What a ranking loss compares, and how the outputs were read.

    Attributes:
        scores: one for each sample, or one for each of more than two classes.
        codes: of the labels. A higher score should go with a higher code, or else they are the columns.
    """

    scores: Shaped[np.ndarray, "k1 k2 n 2 *classes"]
    codes: Int[np.ndarray, "k1 n 2"]
    words: str


def comparable(scores: Shaped[np.ndarray, "*shape"]) -> Shaped[np.ndarray, "*shape"]:
    """Finite numbers of 32 bits with the order and the ties of the scores. Infinite scores are scores."""
    if scores.dtype.kind == "f":
        largest = np.finfo(scores.dtype).max
        scores = scores.clip(-largest, largest)
    if is_traced(scores) or (scores.dtype.itemsize <= 4 and scores.dtype != np.uint32):
        return scores
    # Rounding to 32 bits could turn two scores into a tie.
    return np.where(is_broken(scores), diverged_mark(np.dtype(np.int32)), ranks(scores))


def _as_ranks(predicted: Shaped[np.ndarray, "*shape"], labelling: Labelling) -> Int[np.ndarray, "*shape"]:
    """The ranks of predicted labels, with the mark of a run that diverged where it has none."""
    broken = predicted.astype(str) == DIVERGED_TEXT if is_text(predicted) else is_broken(predicted)
    if is_traced(predicted):
        return labelling.rank(predicted)
    found = np.full(predicted.shape, diverged_mark(np.dtype(np.int32)))
    found[~broken] = labelling.rank(predicted[~broken])
    return found


def _log_of_total(logits: Float[np.ndarray, "*samples classes"]) -> Float[np.ndarray, "*samples"]:
    """log(sum of exp z_k), which is NaN for logits that are broken."""
    xp, largest = namespace(logits), logits.max(-1)
    return largest + xp.log(xp.exp(logits - largest[..., None]).sum(-1))


def _of_classes(
    loss: str, numbers: Shaped[np.ndarray, "k1 k2 n 2 classes"], output: Output, labelling: Labelling
) -> Ranked:
    """A score for a class goes with that class, however the labels are ordered."""
    count = numbers.shape[-1]
    codes = labelling.two_columns(loss) if count == 2 else labelling.columns(loss, count)
    are_probabilities, words, _ = reading_of(numbers, output, labelling)
    numbers = as_floats(numbers)
    xp = namespace(numbers, are_probabilities)
    with np.errstate(invalid="ignore"):
        if count == 2:
            # The difference of two probabilities would round very small ones into ties.
            second = xp.where(are_probabilities, numbers[..., 1], numbers[..., 1] - numbers[..., 0])
            return Ranked(comparable(second), codes, words)
        if output.kind in (None, "logits"):
            # A logit can be compared between samples only as a probability.
            logarithms = numbers - each_sample(_log_of_total, numbers)[..., None]
            numbers = xp.where(are_probabilities, numbers, logarithms)
    return Ranked(numbers, codes, f"{words}, for each pair of classes")


def _note_unordered_classes(scores: Shaped[np.ndarray, "k1 k2 n 2"], labelling: Labelling) -> None:
    """Numbers that are all labels may be predicted classes, whose order means nothing."""
    if is_traced(scores, labelling.values) or labelling.is_ordered or is_text(labelling.values):
        return
    classes = np.unique(labelling.values)
    if len(classes) > 2 and np.isin(scores[0, 0], classes).all() and len(np.unique(scores[0, 0])) > 2:
        labelling.findings.note(
            "label_order",
            f"The outputs look like predicted labels, and the {len(classes):,} classes were ranked by their "
            "numbers. If they are grades, say `output='scores'`. If they have no order, measure auc_error on "
            "a probability for each class.",
        )


def scores_and_ranks(
    loss: str, scores: Shaped[np.ndarray, "k1 k2 n 2 *classes"], output: Output, labelling: Labelling
) -> Ranked:
    """The scores and the codes of the labels. A score that is for no class goes with the labels' order."""
    labels = labelling.single(loss)
    if scores.ndim == 5:
        return _of_classes(loss, scores, output, labelling)

    # Predicted labels can stand for scores. They are then ranked as the labels are.
    are_predictions = output.kind == "predictions"
    are_labels = is_text(labels) if is_text(scores) else are_predictions and labelling.is_ordered
    if are_labels:
        return Ranked(
            _as_ranks(scores, labelling), labelling.rank(labels), "predicted labels, in their order"
        )
    numbers = as_numbers(scores, "scores")
    words = output.words if output.kind else "scores"
    if output.kind == "margins" or (labelling.classes is not None and not are_predictions):
        return Ranked(comparable(numbers), labelling.two_columns(loss), f"{words} for the second class")
    if not are_predictions:
        labelling.note_other_sorting()
    if output.kind is None:
        _note_unordered_classes(numbers, labelling)
    return Ranked(comparable(numbers), labelling.rank(labels), f"{words}, higher for a higher label")
