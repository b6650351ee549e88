"""The 0/1 loss of a classifier, from its logits or its predicted labels."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Int, Shaped

from genbound_jax.counting.source import LossRange, Source
from genbound_jax.losses.labels import Labelling, listed
from genbound_jax.losses.masked_runs import MaskedRuns
from genbound_jax.losses.outputs import Output, both_logits
from genbound_jax.losses.stored import from_columns
from genbound_jax.support.arrays import (
    DIVERGED_TEXT,
    as_array,
    diverged_mark,
    is_broken,
    is_text,
    is_traced,
    namespace,
    ranks,
)
from genbound_jax.support.precision import check_survives

_LOSS = "zero_one"
_TIE = np.iinfo(np.int32).min + 1  # The class of logits with no single largest one. No label has it.
# Now and then a model predicts a class that happens to have no sample here. More than this is suspect.
_STRAY_SHARE = 0.02


def _is_among(
    values: Shaped[np.ndarray, "*shape"], labels: Shaped[np.ndarray, "..."]
) -> Bool[np.ndarray, "*shape"]:
    if is_traced(values, labels):
        return jnp.isin(values, labels, method="binary_search")  # type: ignore[return-value]
    return np.isin(values, labels)


def predicted_classes(logits: Shaped[np.ndarray, "*samples classes"]) -> Int[np.ndarray, "*samples"]:
    """The class of the largest logit, or the mark of a tie, or that of a run that diverged."""
    xp = namespace(logits)
    largest = logits.max(-1)
    tied = (logits == largest[..., None]).sum(-1) > 1
    classes = xp.where(tied, _TIE, logits.argmax(-1).astype(np.int32))
    # A logit of minus infinity is a probability of zero, so only the largest has to be finite.
    broken = is_broken(largest) | xp.isneginf(largest)
    return xp.where(broken, diverged_mark(classes.dtype), classes)


def _by_column(output: Output, masked: MaskedRuns) -> Shaped[np.ndarray, "k1 k2 n 2 *classes"]:
    """A label for each sample, or a number for each class, whichever the output's name promises."""
    name = output.kind or "logits or predictions"
    array = as_array(output.values, name)
    columns = masked.by_column(array, name)
    if output.kind == "margins" and columns.ndim == 4:
        return both_logits(columns)
    if output.has_class_columns and columns.ndim == 4:
        raise ValueError(
            f"{name} has shape {array.shape}, with no axis of 2 or more classes. Add it, or give predictions."
        )
    if output.kind == "predictions" and columns.shape[4:] == (1,):
        return columns[..., 0]
    if output.kind == "predictions" and columns.ndim > 4:
        raise ValueError(
            f"predictions has shape {array.shape}, not one label a sample. Give class scores as logits."
        )
    if columns.ndim > 5 or (columns.ndim == 5 and is_text(columns)):
        raise ValueError(f"Outputs of shape {array.shape} are neither a label nor logits for each sample.")
    return columns


def _broken_predictions(
    predicted: Shaped[np.ndarray, "k1 k2 n 2"],
    labels: Shaped[np.ndarray, "k1 n 2"],
    labelling: Labelling,
) -> Bool[np.ndarray, "k1 k2 n 2"]:
    """Which predicted labels are those of a run that diverged. Numbers that are no labels are refused."""
    if is_text(predicted) != is_text(labels):
        raise ValueError(f"predictions are {predicted.dtype} but labels are {labels.dtype}. Use one kind.")
    if is_text(predicted):
        return np.isin(predicted.astype(str), np.setdiff1d([DIVERGED_TEXT], labels.astype(str)))
    if predicted.dtype.kind != "f":
        return is_broken(predicted)
    # Integers that were saved as floats keep the mark of a run that diverged.
    broken = ~namespace(predicted).isfinite(predicted) | (predicted == np.float32(np.iinfo(np.int32).min))
    plausible = broken | (predicted == predicted.round()) | _is_among(predicted, labels)
    labelling.findings.require(
        ~labelling.among_counted(~plausible).any(),
        lambda: (
            "One fractional number a sample could be a probability, a logit or a score. "
            "Give predicted labels, or logits with one entry a class."
        ),
    )
    return broken


def _check_strays(
    predicted: Shaped[np.ndarray, "k1 k2 n 2"],
    decided: Bool[np.ndarray, "k1 k2 n 2"],
    labels: Shaped[np.ndarray, "k1 n 2"],
    labelling: Labelling,
    masked: MaskedRuns,
) -> None:
    """Predictions in another coding than the labels' are wrong whatever the model has learned."""
    stray = labelling.among_counted(decided & ~_is_among(predicted, labels))
    if not is_traced(stray) and not stray.any():
        return
    decided = labelling.among_counted(decided)

    def mismatch() -> str:
        return (
            f"100% of the predictions are values that no label takes: {listed(predicted[stray])}, where the "
            f"labels are {listed(labels)}. If both name the same classes, code them alike."
        )

    labelling.findings.require((decided & ~stray).any() | ~decided.any(), mismatch)
    if not masked.traced and stray.sum() > _STRAY_SHARE * decided.sum():
        # People share notes, so this one counts the values that the refusal quotes.
        labelling.findings.note(
            "strays",
            f"{stray.sum() / decided.sum():.0%} of the predictions are values that no label takes, and they "
            f"all count as errors. The number of such values is {len(np.unique(predicted[stray])):,}. If "
            "predictions and labels name the same classes, code them alike.",
        )


def _row_codes(
    predicted: Shaped[np.ndarray, "k1 k2 n 2"], broken: Bool[np.ndarray, "k1 k2 n 2"]
) -> Int[np.ndarray, "k1 k2 n"]:
    """Each row's two predicted classes as one number."""
    codes = np.where(broken, 0, 1 + ranks(predicted)).astype(np.int64)
    return codes[..., 0] * (codes.max() + 1) + codes[..., 1]


def _note_ties(tied: Bool[np.ndarray, "k1 k2 n 2"], labelling: Labelling) -> None:
    tied = labelling.among_counted(tied)
    if not tied.any():
        return
    share = tied.sum() / labelling.among_counted(np.ones(tied.shape, bool)).sum()
    if share > _STRAY_SHARE:
        labelling.findings.note(
            "ties",
            f"In {share:.0%} of the logits the largest is tied, which counts as an error. "
            "To break ties your own way, give predicted labels.",
        )


def classifier_source(output: Output, labelling: Labelling, masked: MaskedRuns) -> Source:
    """The 0/1 loss. Logits whose largest value is tied are an error."""
    predicted = _by_column(output, masked)
    if predicted.ndim == 5:
        labels = labelling.columns(_LOSS, predicted.shape[-1])
        predicted = predicted_classes(predicted)
    else:
        labels = labelling.single(_LOSS)
    broken = _broken_predictions(predicted, labels, labelling)
    tied = predicted == _TIE if predicted.dtype == np.int32 else np.zeros(predicted.shape, bool)
    if is_text(labels):
        predicted, labels = predicted.astype(str), labels.astype(str)
    elif is_traced(predicted, labels):
        check_survives(labels, "labels")
        check_survives(predicted, "predictions")
    _check_strays(predicted, ~broken & ~tied, labels, labelling, masked)

    wrong = (predicted != labels[:, None]) | broken
    source = from_columns(wrong, masked, LossRange())
    broken_and_counted = labelling.among_counted(broken)
    source.diverged = namespace(broken_and_counted).any(broken_and_counted, (2, 3))
    if not masked.traced:
        _note_ties(tied, labelling)
        source.predictions = None if masked.unpaired else _row_codes(predicted, broken)
    return source
