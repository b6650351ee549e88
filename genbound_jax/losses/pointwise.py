"""The built-in losses of single samples, each with its risk for the best constant output."""

from __future__ import annotations

import functools

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from genbound_jax.counting.source import LossRange, Source
from genbound_jax.losses.binding import Binding
from genbound_jax.losses.by_sample import each_sample
from genbound_jax.losses.class_columns import Reading, both_classes, classifier_outputs, reading_of
from genbound_jax.losses.labels import listed
from genbound_jax.losses.stored import from_columns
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
from genbound_jax.support.precision import check_survives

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


def _lists_the_classes(numbers: Float[np.ndarray, "*samples classes"]) -> Bool[np.ndarray, "*samples"]:
    return (namespace(numbers).sort(numbers, -1) == np.arange(numbers.shape[-1])).all(-1)


def _predicted(binding: Binding) -> tuple[Shaped[np.ndarray, "k1 k2 n 2"], Shaped[np.ndarray, "k1 n 2"]]:
    """Predicted and true labels in one coding. The largest logit or probability gives the class."""
    outputs, kind = classifier_outputs(binding), binding.output.kind
    if outputs.ndim == 4 and kind in (None, "predictions"):
        binding.read_as = "predicted labels"
        return outputs, binding.single()
    if outputs.ndim == 4 and (kind == "scores" or outputs.dtype.kind != "f"):
        raise ValueError(
            f"The {kind} are one number for each sample, of type {outputs.dtype}, with no axis of "
            "2 or more classes. Add it, or give predicted labels as `output='labels'`."
        )
    if outputs.ndim == 4:
        outputs = both_classes(outputs, binding)
    columns = binding.columns(outputs.shape[-1])
    if kind is None and outputs.dtype.kind in "iu" and outputs.shape[-1] > 2:
        binding.require(
            ~each_sample(_lists_the_classes, outputs).all(),
            "Each sample's outputs list all class numbers, as a ranking of the classes does. Give the "
            "best class alone. If they are a score for each class, say `output='scores'`.",
        )
    binding.read_as = binding.output.words if kind else "a score for each class"
    return each_sample(predicted_classes, outputs), columns


def _broken_predictions(
    predicted: Shaped[np.ndarray, "k1 k2 n 2"], labels: Shaped[np.ndarray, "k1 n 2"], binding: Binding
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
    binding.require(
        ~binding.among_counted(~plausible).any(),
        "One fractional number a sample could be a probability, a logit or a score. "
        "Give predicted labels. If it is for the second of two classes, say what it is, with "
        "`output='probabilities'` or `output='logits'`.",
    )
    return broken


def _check_strays(
    predicted: Shaped[np.ndarray, "k1 k2 n 2"],
    decided: Bool[np.ndarray, "k1 k2 n 2"],
    labels: Shaped[np.ndarray, "k1 n 2"],
    binding: Binding,
) -> None:
    """Predictions in another coding than the labels' are wrong whatever the model has learned."""
    stray = binding.among_counted(decided & ~_is_among(predicted, labels))
    if not is_traced(stray) and not stray.any():
        return
    decided = binding.among_counted(decided)

    def mismatch() -> str:
        return (
            f"100% of the predictions are values that no label takes: {listed(predicted[stray])}, where the "
            f"labels are {listed(labels)}. If both name the same classes, code them alike."
        )

    binding.require((decided & ~stray).any() | ~decided.any(), mismatch)
    if not binding.masked.traced and stray.sum() > _STRAY_SHARE * decided.sum():
        # People share notes, so this one counts the values that the refusal quotes.
        binding.note(
            "strays",
            f"{stray.sum() / decided.sum():.0%} of the predictions are values that no label takes, and they "
            f"all count as errors. The number of such values is {len(np.unique(predicted[stray])):,}. If "
            "predictions and labels name the same classes, code them alike.",
        )


def _note_unlabelled(
    predicted: Shaped[np.ndarray, " decided"], labels: Shaped[np.ndarray, "k1 n 2"], binding: Binding
) -> None:
    """One negative label that a model never predicts, such as -1, usually marks samples without a class."""
    if labels.dtype.kind not in "if":
        return
    is_negative = binding.among_counted(labels < 0)
    is_one_more = len(np.unique(labels[is_negative])) == 1 and len(np.unique(labels)) > 2
    if is_one_more and not (predicted < 0).any():
        binding.note(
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


def _note_ties(tied: Bool[np.ndarray, "k1 k2 n 2"], binding: Binding) -> None:
    share = binding.among_counted(tied).mean() / binding.is_counted.mean() if tied.any() else 0
    if share > _STRAY_SHARE:
        binding.note(
            "ties",
            f"In {share:.0%} of the outputs the best class is tied, which counts as an error. "
            "To break ties your own way, give predicted labels.",
        )


def zero_one(binding: Binding) -> Source:
    """Whether the predicted label is wrong. Logits whose largest value is tied are an error."""
    masked = binding.masked
    predicted, labels = _predicted(binding)
    broken = _broken_predictions(predicted, labels, binding)
    tied = predicted == _TIE if predicted.dtype == np.int32 else np.zeros(predicted.shape, bool)
    if is_text(labels):
        predicted, labels = predicted.astype(str), labels.astype(str)
    elif is_traced(predicted, labels):
        check_survives(labels, "labels")
        check_survives(predicted, "predictions")
    _check_strays(predicted, ~broken & ~tied, labels, binding)

    wrong = (predicted != labels[:, None]) | broken
    source = from_columns(wrong, masked, LossRange())
    broken_and_counted = binding.among_counted(broken)
    source.diverged = namespace(broken_and_counted).any(broken_and_counted, (2, 3))
    if not masked.traced:
        _note_ties(tied, binding)
        _note_unlabelled(predicted[~broken & ~tied], labels, binding)
        source.predictions = None if masked.unpaired else _row_codes(predicted, broken)
    return source


def _ask_for_range(losses: Float[np.ndarray, "k1 k2 n 2"], binding: Binding, example: str) -> str:
    seen = [] if is_traced(losses) else losses[binding.among_counted(~np.isnan(losses))]
    found = ""
    if len(seen):
        least, median, high, most = np.quantile(seen, [0, 0.5, 0.99, 1], method="lower")
        found = (
            f" These losses span {least:.3g} to {most:.3g}; half are at most {median:.3g}, "
            f"and 99% at most {high:.3g}."
        )
    return (
        f"The {binding.given.loss} loss has no largest value, so it needs a `loss_range`.{found} Choose the "
        "loss past which an answer is simply wrong, not the largest one seen, and add `clip=True`. "
        f"For example, {example}."
    )


def _in_range(losses: Float[np.ndarray, "k1 k2 n 2"], binding: Binding, example: str = "") -> Source:
    """The source of each sample's loss, of which NaN is the worst. Without a range, it gives an `example`."""
    declared = binding.given.loss_range
    if declared is None:
        raise ValueError(_ask_for_range(losses, binding, example))
    counted = binding.is_counted[:, None]
    xp = namespace(losses, counted)
    broken = xp.isnan(losses)
    values = xp.where(broken, declared.high, losses)
    source = from_columns(xp.where(counted, values, declared.low), binding.masked, declared)
    source.check()
    source.diverged = (counted & broken).any((2, 3))
    return source


def _cross_entropy_of(
    numbers: Float[np.ndarray, "*samples classes"],
    columns: Int[np.ndarray, "*#samples"],
    reading: Reading,
) -> Float[np.ndarray, "*samples"]:
    """-log p_y for probabilities p, and log(sum of exp z_k) - z_y for logits z."""
    xp = namespace(numbers)
    own = xp.take_along_axis(numbers, columns.clip(0)[..., None], -1)[..., 0]
    largest = numbers.max(-1)
    of_logits = largest - own + xp.log(xp.exp(numbers - largest[..., None]).sum(-1))
    # The logarithm of a negative logit would make the gradient NaN, though it is not chosen.
    probability = xp.where(reading.in_per_cent, own / 100, own)
    of_probabilities = -xp.log(xp.where(reading.are_probabilities, probability.clip(0), 1))
    losses = xp.where(reading.are_probabilities, of_probabilities, of_logits)
    return xp.where(xp.isfinite(largest), xp.maximum(losses, 0), np.nan)


def cross_entropy(binding: Binding) -> Source:
    """Minus the logarithm of the probability of each sample's own class, in nats."""
    numbers = classifier_outputs(binding)
    if numbers.ndim == 4 and binding.output.kind is None:
        raise ValueError(
            "The cross_entropy loss needs a logit or probability for each class, but got one value for each "
            "sample. If it is for the second of two classes, say what it is, with `output='probabilities'` "
            "or `output='logits'`."
        )
    if numbers.ndim == 4:
        numbers = both_classes(numbers, binding)
    columns = binding.columns(numbers.shape[-1])
    formula = functools.partial(_cross_entropy_of, reading=reading_of(numbers, binding))
    losses = each_sample(formula, numbers, columns)
    return _in_range(losses, binding, "(0, 4.6) treats every probability below 1% as 1%")


def _squared_error_of(
    predictions: Float[np.ndarray, "*samples width"], targets: Shaped[np.ndarray, "*#samples width"]
) -> Float[np.ndarray, "*samples"]:
    """The sum over a sample's targets of (prediction - target)^2."""
    xp = namespace(predictions, targets)
    known = xp.where(xp.isfinite(targets), targets, 0)  # Samples without a target are left out by `where`.
    losses = ((predictions - known) ** 2).sum(-1)
    return xp.where(xp.isfinite(predictions).all(-1), losses, np.nan)


def squared_error(binding: Binding) -> Source:
    """The squared Euclidean distance between each sample's prediction and its target."""
    array = as_numbers(binding.output.values, "predictions")
    predictions, targets = binding.masked.by_column(array, "predictions"), binding.labels
    if is_text(targets):
        raise ValueError("The squared_error loss needs labels that are numbers, but they are text.")
    binding.check_padding()
    predictions = predictions.reshape(*predictions.shape[:4], -1)
    targets = targets.reshape(*targets.shape[:3], -1)
    if predictions.shape[-1] != targets.shape[-1]:
        raise ValueError(
            f"The squared_error loss needs a prediction for each target, but a sample has "
            f"{predictions.shape[-1]} predictions and {targets.shape[-1]} targets."
        )
    if is_traced(predictions, targets):
        check_survives(targets, "labels")
        check_survives(predictions, "predictions")
    losses = each_sample(_squared_error_of, predictions, targets)
    binding.read_as = binding.output.words if binding.output.kind else "predictions"
    return _in_range(losses, binding, "(0, 25) treats every error above 5 as 5")


def precomputed(binding: Binding) -> Source:
    """Outputs that are each sample's loss. As with any output, NaN or infinity marks a run that diverged."""
    binding.read_as = "losses"
    losses = binding.masked.by_column(as_numbers(binding.output.values, "losses"), "losses")
    if losses.shape[4:] not in ((), (1,)):
        raise ValueError(
            f"The precomputed loss needs one number for each sample, but each has shape {losses.shape[4:]}. "
            "For a text, give the mean over its real tokens."
        )
    losses = losses.reshape(losses.shape[:4])
    if losses.dtype != bool:
        return _in_range(namespace(losses).where(is_broken(losses), np.nan, losses), binding)
    source = from_columns(losses, binding.masked, binding.given.loss_range or LossRange())
    source.check()
    return source


def _clipped_mean(losses: Shaped[np.ndarray, " samples"], binding: Binding) -> float:
    declared = binding.given.loss_range
    return float(np.mean(losses.clip(declared.low, declared.high) if declared and declared.clip else losses))


def _own_class_sizes(binding: Binding) -> Int[np.ndarray, " samples"]:
    """For each sample that counts, how many of those have its label."""
    codes = ranks(binding.labels[binding.is_counted]).ravel()
    return np.bincount(codes)[codes]


def risk_of_commonest_class(binding: Binding) -> float:
    """The 0/1 risk of always predicting the commonest class."""
    sizes = _own_class_sizes(binding)
    return float((len(sizes) - sizes.max()) / len(sizes))


def risk_of_class_shares(binding: Binding) -> float:
    """The cross-entropy of always giving each class its share of the samples."""
    sizes = _own_class_sizes(binding)
    return _clipped_mean(-np.log(sizes / len(sizes)), binding)


def risk_of_mean_target(binding: Binding) -> float:
    """The squared error of always predicting the mean."""
    labels = binding.labels[binding.is_counted]
    targets = labels.reshape(len(labels), -1).astype(float)
    return _clipped_mean(((targets - targets.mean(0)) ** 2).sum(-1), binding)
