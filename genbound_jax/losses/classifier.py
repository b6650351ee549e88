"""The 0/1 loss of a classifier, from its logits or its predicted labels."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from genbound_jax.counting.source import LossRange, Source
from genbound_jax.losses.by_sample import each_sample
from genbound_jax.losses.class_columns import both_classes, classifier_outputs
from genbound_jax.losses.labels import Labelling, listed
from genbound_jax.losses.masked_runs import MaskedRuns
from genbound_jax.losses.outputs import Output
from genbound_jax.losses.stored import from_columns
from genbound_jax.support.arrays import (
    DIVERGED_TEXT,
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


class _Predicted(NamedTuple):
    """Predicted and true labels in one coding, and how the outputs were read."""

    predicted: Shaped[np.ndarray, "k1 k2 n 2"]
    labels: Shaped[np.ndarray, "k1 n 2"]
    words: str


def _lists_the_classes(numbers: Float[np.ndarray, "*samples classes"]) -> Bool[np.ndarray, "*samples"]:
    return (namespace(numbers).sort(numbers, -1) == np.arange(numbers.shape[-1])).all(-1)


def _predicted(output: Output, labelling: Labelling, masked: MaskedRuns) -> _Predicted:
    """The largest of a sample's numbers is the same class whether they are logits or probabilities."""
    outputs = classifier_outputs(output, masked, _LOSS)
    if outputs.ndim == 4 and output.kind in (None, "predictions"):
        return _Predicted(outputs, labelling.single(_LOSS), "predicted labels")
    if outputs.ndim == 4 and (output.kind == "scores" or outputs.dtype.kind != "f"):
        raise ValueError(
            f"The {output.kind} are one number for each sample, of type {outputs.dtype}, with no axis of "
            "2 or more classes. Add it, or give predicted labels as `output='labels'`."
        )
    if outputs.ndim == 4:
        outputs = both_classes(outputs, output, labelling)
    columns = labelling.columns(_LOSS, outputs.shape[-1])
    if output.kind is None and outputs.dtype.kind in "iu" and outputs.shape[-1] > 2:
        labelling.findings.require(
            ~each_sample(_lists_the_classes, outputs).all(),
            "Each sample's outputs list all class numbers, as a ranking of the classes does. Give the "
            "best class alone. If they are a score for each class, say `output='scores'`.",
        )
    words = output.words if output.kind else "a score for each class"
    return _Predicted(each_sample(predicted_classes, outputs), columns, words)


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
        "One fractional number a sample could be a probability, a logit or a score. "
        "Give predicted labels. If it is for the second of two classes, say what it is, with "
        "`output='probabilities'` or `output='logits'`.",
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


def _note_unlabelled(
    predicted: Shaped[np.ndarray, " decided"], labels: Shaped[np.ndarray, "k1 n 2"], labelling: Labelling
) -> None:
    """One negative label that a model never predicts, such as -1, usually marks samples without a class."""
    if labels.dtype.kind not in "if":
        return
    is_negative = labelling.among_counted(labels < 0)
    is_one_more = len(np.unique(labels[is_negative])) == 1 and len(np.unique(labels)) > 2
    if is_one_more and not (predicted < 0).any():
        labelling.findings.note(
            "unlabelled",
            f"{is_negative.mean():.0%} of the samples have a negative label that is never predicted, so they "
            "all count as errors. If it marks padding or a missing label, leave them out by `where`.",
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
            f"In {share:.0%} of the outputs the best class is tied, which counts as an error. "
            "To break ties your own way, give predicted labels.",
        )


def classifier_source(output: Output, labelling: Labelling, masked: MaskedRuns) -> tuple[Source, str]:
    """The 0/1 loss, and how the outputs were read. Logits whose largest value is tied are an error."""
    predicted, labels, words = _predicted(output, labelling, masked)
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
        _note_unlabelled(predicted[~broken & ~tied], labels, labelling)
        source.predictions = None if masked.unpaired else _row_codes(predicted, broken)
    return source, words
