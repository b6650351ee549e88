"""Cross-entropy and squared error. They have no largest value, so the user declares a range."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, Shaped

from genbound_jax.counting.source import LossRange, Source
from genbound_jax.losses.by_sample import each_sample
from genbound_jax.losses.class_columns import Reading, both_classes, classifier_outputs, reading_of
from genbound_jax.losses.labels import Labelling
from genbound_jax.losses.masked_runs import MaskedRuns
from genbound_jax.losses.outputs import Output
from genbound_jax.losses.stored import from_columns
from genbound_jax.support.arrays import as_numbers, is_broken, is_text, is_traced, namespace
from genbound_jax.support.precision import check_survives


class SampleLosses(NamedTuple):
    """The loss of each sample in each run, which is NaN where its output is broken.

    `words` says how the outputs were read, and `advice` says how to choose a range for it.
    """

    values: Float[np.ndarray, "k1 k2 n 2"]
    words: str
    advice: str


# From a learner's output and the labels to the loss of each sample.
OfEachSample = Callable[[Output, Labelling, MaskedRuns], SampleLosses]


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


def cross_entropy(output: Output, labelling: Labelling, masked: MaskedRuns) -> SampleLosses:
    """Minus the logarithm of the probability of each sample's own class, in nats."""
    numbers = classifier_outputs(output, masked, "cross_entropy")
    if numbers.ndim == 4 and output.kind is None:
        raise ValueError(
            "The cross_entropy loss needs a logit or probability for each class, but got one value for each "
            "sample. If it is for the second of two classes, say what it is, with `output='probabilities'` "
            "or `output='logits'`."
        )
    if numbers.ndim == 4:
        numbers = both_classes(numbers, output, labelling)
    columns = labelling.columns("cross_entropy", numbers.shape[-1])
    reading = reading_of(numbers, output, labelling)
    formula = functools.partial(_cross_entropy_of, reading=reading)
    losses = each_sample(formula, numbers, columns)
    return SampleLosses(losses, reading.words, "(0, 4.6) treats every probability below 1% as 1%")


def _squared_error_of(
    predictions: Float[np.ndarray, "*samples width"], targets: Shaped[np.ndarray, "*#samples width"]
) -> Float[np.ndarray, "*samples"]:
    """The sum over a sample's targets of (prediction - target)^2."""
    xp = namespace(predictions, targets)
    known = xp.where(xp.isfinite(targets), targets, 0)  # Samples without a target are left out by `where`.
    losses = ((predictions - known) ** 2).sum(-1)
    return xp.where(xp.isfinite(predictions).all(-1), losses, np.nan)


def squared_error(output: Output, labelling: Labelling, masked: MaskedRuns) -> SampleLosses:
    """The squared Euclidean distance between each sample's prediction and its target."""
    array = as_numbers(output.values, "predictions")
    predictions, targets = masked.by_column(array, "predictions"), labelling.values
    if is_text(targets):
        raise ValueError("The squared_error loss needs labels that are numbers, but they are text.")
    labelling.check_padding()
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
    return SampleLosses(
        losses, output.words if output.kind else "predictions", "(0, 25) treats every error above 5 as 5"
    )


def _ask_for_range(loss: str, losses: SampleLosses, labelling: Labelling) -> str:
    found = ""
    if not is_traced(losses.values):
        seen = losses.values[labelling.among_counted(~np.isnan(losses.values))]
        if seen.size:
            least, median, high, most = np.quantile(seen, [0, 0.5, 0.99, 1], method="lower")
            found = (
                f" These losses span {least:.3g} to {most:.3g}; half are at most {median:.3g}, "
                f"and 99% at most {high:.3g}."
            )
    return (
        f"The {loss} loss has no largest value, so it needs a `loss_range`.{found} Choose the loss past "
        "which an answer is simply wrong, not the largest one seen, and add `clip=True`. "
        f"For example, {losses.advice}."
    )


def _in_range(
    losses: Float[np.ndarray, "k1 k2 n 2"],
    declared: LossRange,
    labelling: Labelling | None,
    masked: MaskedRuns,
) -> Source:
    """The source of each sample's loss. A loss that is NaN becomes the worst one."""
    xp = namespace(losses)
    broken = xp.isnan(losses)
    values = xp.where(broken, declared.high, losses)
    counted = np.ones(values.shape, bool)
    if labelling:
        counted = labelling.among_counted(counted)
    values = namespace(values, counted).where(counted, values, declared.low)

    source = from_columns(values, masked, declared)
    source.check()
    source.diverged = (counted & broken).any((2, 3))
    return source


def unbounded_source(
    loss: str, losses: SampleLosses, declared: LossRange | None, labelling: Labelling, masked: MaskedRuns
) -> Source:
    """The losses within the declared range. A broken output takes the worst loss."""
    if declared is None:
        raise ValueError(_ask_for_range(loss, losses, labelling))
    return _in_range(losses.values, declared, labelling, masked)


def precomputed_source(
    output: Output, declared: LossRange | None, labelling: Labelling | None, masked: MaskedRuns
) -> Source:
    """Outputs that are each sample's loss. As with any output, NaN or infinity marks a run that diverged."""
    array = as_numbers(output.values, "losses")
    losses = masked.by_column(array, "losses")
    if losses.shape[4:] not in ((), (1,)):
        raise ValueError(
            f"The precomputed loss needs one number for each sample, but each has shape {losses.shape[4:]}. "
            "For a text, give the mean over its real tokens."
        )
    losses = losses.reshape(losses.shape[:4])
    declared = declared or LossRange()
    if losses.dtype == bool:
        source = from_columns(losses, masked, declared)
        source.check()
        return source
    marked = namespace(losses).where(is_broken(losses), np.nan, losses)
    return _in_range(marked, declared, labelling, masked)
