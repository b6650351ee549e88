"""The 0/1 loss of a classifier, from its logits or its predicted labels."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Int, Shaped

from genbound_jax.counting.source import LossRange, Source
from genbound_jax.losses.labels import Labels, listed
from genbound_jax.losses.masked_runs import MaskedRuns
from genbound_jax.losses.stored import from_columns
from genbound_jax.support.arrays import (
    ArrayInput,
    as_array,
    diverged_mark,
    is_broken,
    is_text,
    is_traced,
    namespace,
    ranks,
)
from genbound_jax.support.precision import check_survives

Flags = Bool[np.ndarray, "k1 k2 n 2"]
_TIE = np.iinfo(np.int32).min + 1  # The class of logits with no single largest one. No label has it.
# Now and then a model predicts a class that happens to have no sample here. More than this is suspect.
_STRAY_SHARE = 0.02


def _is_among(values: Shaped[np.ndarray, "*shape"], labels: Labels) -> Bool[np.ndarray, "*shape"]:
    if is_traced(values, labels):
        return jnp.isin(values, labels, method="binary_search")  # type: ignore[return-value]
    return np.isin(values, labels)


def predicted_classes(logits: Shaped[np.ndarray, "*samples classes"]) -> Int[np.ndarray, "*samples"]:
    """The class of the largest logit, or the mark of a tie, or that of a run that diverged."""
    xp = namespace(logits)
    largest = logits.max(-1, keepdims=True)
    tied = (logits == largest).sum(-1) > 1
    classes = xp.where(tied, _TIE, logits.argmax(-1).astype(np.int32))
    # A logit of minus infinity is a probability of zero, so only the largest has to be finite.
    return xp.where(is_broken(largest[..., 0]), diverged_mark(classes.dtype), classes)


def _classes(
    logits: Shaped[np.ndarray, "k1 k2 n 2 classes"], labels: Labels, masked: MaskedRuns
) -> Int[np.ndarray, "k1 k2 n 2"]:
    """The predicted classes, once the labels are known to be class numbers."""
    classes = logits.shape[-1]

    def complaint() -> str:
        found = "traced" if is_traced(labels) else listed(labels)
        return (
            f"With logits for {classes} classes (at least 2), labels must be class numbers from 0 to "
            f"{classes - 1}, but they are {found}. Number the classes, or give predicted labels."
        )

    if classes < 2 or is_text(labels):
        raise ValueError(complaint())
    masked.require(_is_among(labels, np.arange(classes)).all(), complaint)
    return predicted_classes(logits)


def _checked_labels(
    predicted: Shaped[np.ndarray, "k1 k2 n 2"], labels: Labels, masked: MaskedRuns
) -> tuple[Shaped[np.ndarray, "k1 k2 n 2"], Flags]:
    """The predicted labels, and which of them are broken."""
    if is_text(predicted) != is_text(labels):
        raise ValueError(f"predictions are {predicted.dtype} but labels are {labels.dtype}. Use one kind.")
    if is_text(predicted):
        return predicted.astype(str), np.zeros(predicted.shape, bool)
    broken = is_broken(predicted)
    if predicted.dtype.kind == "f":
        # Integers that were saved as floats keep the mark of a run that diverged.
        broken |= predicted == np.float32(np.iinfo(np.int32).min)
        plausible = broken | (predicted == predicted.round()) | _is_among(predicted, labels)
        masked.require(
            plausible.all(),
            lambda: (
                "One fractional number a sample could be a probability, a logit or a score. "
                "Give predicted labels, or logits with one entry a class."
            ),
        )
    return predicted, broken


def _check_strays(
    predicted: Shaped[np.ndarray, "k1 k2 n 2"], decided: Flags, labels: Labels, masked: MaskedRuns
) -> None:
    """Predictions in another coding than the labels' are wrong whatever the model has learned."""
    stray = decided & ~_is_among(predicted, labels)

    def mismatch() -> str:
        return (
            f"{stray.sum() / decided.sum():.0%} of the predictions are values that no label takes: "
            f"{listed(predicted[stray])}, where the labels are {listed(labels)}. They all count as errors. "
            "If both name the same classes, code them alike."
        )

    masked.require((decided & ~stray).any() | ~decided.any(), mismatch)
    if not masked.traced and stray.sum() > _STRAY_SHARE * decided.sum():
        masked.note("strays", mismatch())


def classifier_source(outputs: ArrayInput, labels: ArrayInput, masked: MaskedRuns) -> Source:
    """The 0/1 loss. Logits whose largest value is tied are an error."""
    array = as_array(outputs, "logits or predictions")
    columns = masked.by_column(array, "logits or predictions")
    given = masked.labels(labels)
    if columns.ndim == 5 and columns.dtype.kind in "biuf":
        columns = _classes(columns, given, masked)
    elif columns.ndim != 4:
        raise ValueError(f"Outputs of shape {array.shape} are neither a label nor logits for each sample.")
    predicted, broken = _checked_labels(columns, given, masked)
    tied = predicted == _TIE if predicted.dtype == np.int32 else np.zeros(predicted.shape, bool)
    if is_text(given):
        given = given.astype(str)
    elif is_traced(predicted, given):
        check_survives(given, "labels")
        check_survives(predicted, "predictions")
    _check_strays(predicted, ~broken & ~tied, given, masked)

    source = from_columns((predicted != given[:, None]) | broken, masked, LossRange())
    source.diverged = namespace(broken).any(broken, (2, 3))
    if not masked.traced and not masked.unpaired:
        codes = np.where(broken, 0, 1 + ranks(predicted)).astype(np.int64)
        source.predictions = codes[..., 0] * (codes.max() + 1) + codes[..., 1]
    if not masked.traced and tied.mean() > _STRAY_SHARE:
        masked.note(
            "ties",
            f"In {tied.mean():.0%} of the logits the largest is tied, which counts as an error. "
            "To break ties your own way, give predicted labels.",
        )
    return source
