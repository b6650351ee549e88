"""Cross-entropy and squared error. They have no largest value, so the user declares a range."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from genbound_jax.counting.source import LossRange, Source
from genbound_jax.losses.labels import Labelling
from genbound_jax.losses.masked_runs import MaskedRuns
from genbound_jax.losses.outputs import Output, are_probabilities, both_logits
from genbound_jax.losses.stored import from_columns
from genbound_jax.support.arrays import as_numbers, is_broken, is_text, is_traced, namespace
from genbound_jax.support.precision import check_survives

_NUMBERS_AT_ONCE = 2**21


class SampleLosses(NamedTuple):
    """The loss of each sample in each run, which is NaN where its output is broken.

    `advice` says how to choose a range for it.
    """

    values: Float[np.ndarray, "k1 k2 n 2"]
    advice: str


# From a learner's output and the labels to the loss of each sample.
OfEachSample = Callable[[Output, Labelling, MaskedRuns], SampleLosses]


def _as_floats(array: Shaped[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
    """In 64 bits on the host, with NaN for the mark of a run that diverged."""
    xp = namespace(array)
    wide = array.astype(xp.promote_types(array.dtype, np.float32) if is_traced(array) else float)
    return wide if array.dtype.kind == "f" else xp.where(is_broken(array), np.nan, wide)


def _run_by_run(
    formula: Callable[[np.ndarray, np.ndarray], np.ndarray],
    outputs: Shaped[np.ndarray, "k1 k2 n 2 width"],
    labels: Shaped[np.ndarray, "k1 n 2 ..."],
) -> Float[np.ndarray, "k1 k2 n 2"]:
    """A formula on every run. On the host it takes a few runs at a time, as the outputs may lie on disk."""
    if is_traced(outputs, labels):
        return formula(_as_floats(namespace(outputs, labels).asarray(outputs)), labels[:, None])
    losses = np.empty(outputs.shape[:4])
    step = max(_NUMBERS_AT_ONCE // outputs[0, 0].size, 1)
    for supersample, runs in enumerate(outputs):
        for start in range(0, len(runs), step):
            with np.errstate(all="ignore"):
                some = formula(_as_floats(runs[start : start + step]), labels[supersample][None])
            losses[supersample, start : start + step] = some
    return losses


def _cross_entropy_of(
    numbers: Float[np.ndarray, "*samples classes"],
    columns: Int[np.ndarray, "*#samples"],
    as_probabilities: bool | Bool[np.ndarray, ""],
) -> Float[np.ndarray, "*samples"]:
    """-log p_y for probabilities p, and log(sum of exp z_k) - z_y for logits z."""
    xp = namespace(numbers)
    own = xp.take_along_axis(numbers, columns.clip(0)[..., None], -1)[..., 0]
    largest = numbers.max(-1)
    of_logits = largest - own + xp.log(xp.exp(numbers - largest[..., None]).sum(-1))
    # The logarithm of a negative logit would make the gradient NaN, though it is not chosen.
    of_probabilities = -xp.log(xp.where(as_probabilities, own, 1))
    losses = xp.where(as_probabilities, of_probabilities, of_logits)
    return xp.where(xp.isfinite(largest), xp.maximum(losses, 0), np.nan)


def _class_columns(output: Output, masked: MaskedRuns) -> Shaped[np.ndarray, "k1 k2 n 2 classes"]:
    """A number for each class. One number a sample is for the second of two, if its name says what it is."""
    name = output.kind or "logits"
    array = as_numbers(output.values, name)
    numbers = masked.by_column(array, name)
    if output.has_class_columns and numbers.shape[4:] in ((), (1,)):
        second = _as_floats(numbers.reshape(numbers.shape[:4]))
        if output.kind == "probabilities":
            return namespace(second).stack([1 - second, second], -1)
        return both_logits(second)
    if output.kind == "predictions" or numbers.ndim != 5 or numbers.shape[4] < 2:
        raise ValueError(
            f"The cross_entropy loss needs a logit or probability for each class, but got {name} of shape "
            f"{array.shape}. If one number a sample is for the second of two classes, say what it is: give "
            "the outputs as {'logits': ...} or {'probabilities': ...}."
        )
    return numbers


def cross_entropy(output: Output, labelling: Labelling, masked: MaskedRuns) -> SampleLosses:
    """Minus the logarithm of the probability of each sample's own class, in nats."""
    numbers = _class_columns(output, masked)
    columns = labelling.columns("cross_entropy", numbers.shape[-1])
    as_probabilities: bool | Bool[np.ndarray, ""] = output.kind == "probabilities"
    if as_probabilities:
        labelling.findings.require(
            are_probabilities(numbers),
            lambda: "probabilities must be at least 0 and sum to 1 for each sample. Are they logits?",
        )
    elif not output.has_class_columns:
        as_probabilities = are_probabilities(numbers)

    of_one_run = functools.partial(_cross_entropy_of, as_probabilities=as_probabilities)
    losses = _run_by_run(of_one_run, numbers, columns)
    return SampleLosses(losses, "(0, 4.6) treats every probability below 1% as 1%")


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
    losses = _run_by_run(_squared_error_of, predictions, targets)
    return SampleLosses(losses, "(0, 25) treats every error above 5 as 5")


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
