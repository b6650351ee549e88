"""What a ranking loss compares: one score for each sample, and a rank that is higher for a higher label."""

from __future__ import annotations

import numpy as np
from jaxtyping import Int, Shaped

from genbound_jax.losses.labels import Labelling
from genbound_jax.losses.masked_runs import MaskedRuns
from genbound_jax.losses.outputs import Output, are_probabilities
from genbound_jax.support.arrays import (
    DIVERGED_TEXT,
    as_array,
    as_numbers,
    diverged_mark,
    is_broken,
    is_text,
    is_traced,
    namespace,
    ranks,
)


def _of_second_class(both: Shaped[np.ndarray, "k1 k2 n 2 2"]) -> Shaped[np.ndarray, "k1 k2 n 2"]:
    """The second of two probabilities, or the difference of two logits."""
    both = both.astype(float)
    with np.errstate(invalid="ignore"):
        difference = both[..., 1] - both[..., 0]
    # The difference of two probabilities would round very small ones into ties.
    return namespace(both).where(are_probabilities(both), both[..., 1], difference)


def _comparable(scores: Shaped[np.ndarray, "k1 k2 n 2"]) -> Shaped[np.ndarray, "k1 k2 n 2"]:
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


def scores_and_ranks(
    loss: str, output: Output, labelling: Labelling, masked: MaskedRuns
) -> tuple[Shaped[np.ndarray, "k1 k2 n 2"], Int[np.ndarray, "k1 n 2"]]:
    """The scores, and codes of the labels such that a higher score should go with a higher code.

    A score for a class goes with that class, however the labels are ordered. Any other score goes with the
    order of the labels.
    """
    array = as_array(output.values, "scores")
    labels = labelling.single(loss)
    # Predicted labels can stand for scores. They are then ranked as the labels are.
    are_labels = is_text(labels) if is_text(array) else output.kind == "predictions" and labelling.is_ordered
    scores = masked.by_column(
        _as_ranks(array, labelling) if are_labels else as_numbers(array, "scores"), "scores"
    )
    if scores.shape[4:] == (2,):
        return _comparable(_of_second_class(scores)), labelling.two_columns(loss)
    if scores.shape[4:] not in ((), (1,)):
        raise ValueError(
            f"scores has shape {array.shape}, but a ranking loss needs one number a sample, or one for each "
            "of two classes."
        )
    scores = _comparable(scores.reshape(scores.shape[:4]))
    are_predictions = are_labels or output.kind == "predictions"
    if output.kind == "margins" or (labelling.classes is not None and not are_predictions):
        return scores, labelling.two_columns(loss)
    if not are_predictions:
        labelling.note_other_sorting()
    return scores, labelling.rank(labels)
