"""Binding a built-in loss to outputs, by what its record says that it reads."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, Shaped

from genbound_jax import devices
from genbound_jax.counting.source import LossRange, Source
from genbound_jax.losses.builtin import Builtin
from genbound_jax.losses.by_sample import each_sample
from genbound_jax.losses.class_columns import classifier_outputs
from genbound_jax.losses.class_pairs import MOST_CLASSES, one_against_one
from genbound_jax.losses.classifier import classifier_source
from genbound_jax.losses.computed import Computed, TileKernel
from genbound_jax.losses.findings import Findings
from genbound_jax.losses.halves import Halves, arrange
from genbound_jax.losses.labels import Labelling, check_needs
from genbound_jax.losses.masked_runs import MaskedRuns, OneModel
from genbound_jax.losses.options import Distance, Options
from genbound_jax.losses.outputs import Output
from genbound_jax.losses.ranking import scores_and_ranks
from genbound_jax.losses.survey import Survey, SuspectedTies, survey_scores, survey_vectors
from genbound_jax.losses.swapped import check_order
from genbound_jax.losses.thresholds import (
    Reach,
    Thresholded,
    fit_thresholds,
    given_thresholds,
    on_scores,
    with_thresholds,
)
from genbound_jax.losses.unbounded import precomputed_source, unbounded_source
from genbound_jax.losses.vectors import cleaned_vectors
from genbound_jax.losses.where import Condition
from genbound_jax.support.arrays import ArrayInput, as_numbers, is_traced, ranks
from genbound_jax.support.precision import check_survives

_LEAST_LENGTH = 1e-15


class Part(NamedTuple):
    """One source of a loss, and what makes a tuple of it valid."""

    source: Source
    conditions: tuple[Condition, ...] = ()
    ties: SuspectedTies | None = None


class Sources(NamedTuple):
    """The parts of a loss, which is their even mixture, and how its outputs were read."""

    parts: list[Part]
    outputs: str | None = None


class BuiltinCall(NamedTuple):
    """A built-in loss with all that the user gave it, but for labels and m."""

    loss: Builtin
    options: Options
    output: Output
    thresholds: ArrayInput | None
    loss_range: LossRange | None


class _Arranged(NamedTuple):
    """The halves that a kernel reads, with the codes of the labels and the length of one output."""

    halves: Halves
    codes: Int[np.ndarray, "k1 n 2"] | None
    width: int
    survey: Survey


def _checked_vectors(call: BuiltinCall, masked: MaskedRuns) -> Shaped[np.ndarray, "k1 k2 n 2 *views d"]:
    array = as_numbers(call.output.values, "embeddings")
    vectors = masked.by_column(array, "embeddings")
    views, needed = ((2,), "two views, (2, d),") if call.loss.reads == "views" else ((), "one vector")
    if vectors.ndim < 5 or vectors.shape[4:-1] != views or not vectors.size:
        raise ValueError(
            f"embeddings has shape {array.shape}, but the {call.loss.name} loss needs {needed} "
            "for each sample."
        )
    return vectors


def _check_scale(vectors: Shaped[np.ndarray, "k1 k2 n 2 ..."], distance: Distance) -> None:
    """Refuses vectors whose products would underflow. The cosine has no such limit."""
    if distance == "cosine" or is_traced(vectors) or vectors.dtype.kind != "f":
        return
    largest = float(abs(vectors[:, :, 0]).max(initial=0))
    if 0 < largest < _LEAST_LENGTH:
        raise ValueError(
            f"embeddings holds numbers of about {largest:.1g}, whose products are too small for 32 bits. "
            "Rescale them."
        )


def _arranged_vectors(call: BuiltinCall, labelling: Labelling | None, masked: MaskedRuns) -> _Arranged:
    vectors, distance = _checked_vectors(call, masked), call.options.distance
    _check_scale(vectors, distance)
    codes = ranks(labelling.single(call.loss.name)) if labelling and call.loss.reads != "views" else None
    survey = survey_vectors(vectors, codes, distance, masked)
    # Precise products are less a constant of each run, by which a user's threshold was not shifted.
    precise = survey.is_crowded and (distance != "dot" or call.thresholds is None)
    if distance == "dot" and not precise:
        check_survives(vectors, "embeddings")
    options = dataclasses.replace(call.options, precise=precise)
    halves = arrange(vectors, codes, masked, functools.partial(cleaned_vectors, options=options))
    return _Arranged(halves._replace(options=options), codes, halves.outputs.shape[-1], survey)


def _longest(call: BuiltinCall, masked: MaskedRuns) -> float:
    """The length of the longest embedding that is not broken, or infinity if they are traced."""
    vectors = _checked_vectors(call, masked)
    if is_traced(vectors):
        return math.inf
    views = np.moveaxis(vectors, 4, 0) if call.loss.reads == "views" else [vectors]
    lengths = np.array([each_sample(lambda some: np.linalg.norm(some, axis=-1), view) for view in views])
    return float(lengths[np.isfinite(lengths)].max()) if np.isfinite(lengths).any() else math.inf


def _thresholded(call: BuiltinCall, halves: Halves, m: int, masked: MaskedRuns, findings: Findings) -> Halves:
    """The halves with the user's thresholds, or with ones that are fitted on each training half."""
    assert call.loss.scorer, "Only a loss with a scorer has thresholds."
    if call.thresholds is not None:
        distance, subtracted = call.options.distance, call.loss.subtracted(m)
        reach = Reach(distance, subtracted, 1.0 if distance == "cosine" else _longest(call, masked))
        thresholds = on_scores(given_thresholds(call.thresholds, masked, findings), reach, findings)
        if halves.options.precise and distance == "cosine":
            thresholds = thresholds - (1 - subtracted)  # Each precise cosine is less 1.
        return with_thresholds(halves, thresholds)
    masked.check_may_fit()
    if not masked.traced:
        halves = devices.replicate(halves)  # Once, for both the fit and the count.
    return with_thresholds(halves, fit_thresholds(call.loss.scorer, halves, m, masked, findings))


def _kernel_parts(
    call: BuiltinCall, arranged: _Arranged, m: int, masked: MaskedRuns, findings: Findings
) -> list[Part]:
    loss, halves, codes = call.loss, arranged.halves, arranged.codes
    if loss.needs and codes is not None:
        # With thresholds of the user's own, the rate of one kind of error still means something.
        check_needs(loss.name, loss.needs, m, codes, masked, findings, refuse=call.thresholds is None)
    kernel = loss.kernel
    if loss.scorer:
        kernel, halves = Thresholded(loss.scorer), _thresholded(call, halves, m, masked, findings)
    assert kernel, "A built-in loss on tuples has a kernel or a scorer."

    def source(kernel: TileKernel, size: int) -> Source:
        by_products = not halves.options.precise  # The quicker costs and routes rest on matrix products.
        made = Computed(
            kernel,
            halves,
            masked,
            size,
            LossRange(*loss.ends(size, call.options)),
            cost=loss.cost(masked.n, size, arranged.width) if by_products else None,
            fast_route=loss.fast_route if by_products else None,
        )
        made.by_first_row = loss.gallery and size == masked.n
        return made

    conditions = (Condition(loss.where, codes),) if loss.where and codes is not None else ()
    ties = None
    if loss.lenient and arranged.survey.tie_cause and not masked.traced:
        ties = SuspectedTies(source(loss.lenient, m), arranged.survey.tie_cause)
    matched = [Part(source(kernel, 1))] if loss.scorer and loss.reads == "views" else []
    return [*matched, Part(source(kernel, m), conditions, ties)]


def _embedding_sources(
    call: BuiltinCall, labelling: Labelling | None, m: int, masked: MaskedRuns, findings: Findings
) -> Sources:
    parts = _kernel_parts(call, _arranged_vectors(call, labelling, masked), m, masked, findings)
    words = "two views' embeddings" if call.loss.reads == "views" else "embeddings"
    if call.thresholds is not None and call.options.distance == "euclidean" and not call.loss.subtracted(m):
        words += ", which match up to the distance that the threshold gives"
    return Sources(parts, words)


def _checked_scores(call: BuiltinCall, masked: MaskedRuns) -> Shaped[np.ndarray, "k1 k2 n 2 *classes"]:
    """Refuses a score for each of so many classes that the loss is not defined, or too slow."""
    scores = classifier_outputs(call.output, masked, call.loss.name)
    count = math.prod(scores.shape[4:])
    remedy = "If the classes are ordered grades, give one score for each sample, or `output='predict'`."
    if count > 2 and not call.loss.by_class_pairs:
        raise ValueError(
            f"The {call.loss.name} loss ranks the samples by one score, but there is one for each of {count} "
            f"classes. Use auc_error, which takes them one against one. {remedy}"
        )
    if count > MOST_CLASSES:
        raise ValueError(
            f"The one-against-one AUC takes at most {MOST_CLASSES} classes, but there are {count:,}. Measure "
            f"one class against the rest, or use zero_one or cross_entropy. {remedy}"
        )
    return scores


def _ranking_sources(call: BuiltinCall, labelling: Labelling, m: int, masked: MaskedRuns) -> Sources:
    outputs = _checked_scores(call, masked)
    scores, codes, words = scores_and_ranks(call.loss.name, outputs, call.output, labelling)
    if scores.ndim == 5:
        pairs = one_against_one(scores, codes, labelling, masked)
        return Sources([Part(source, (condition,)) for source, condition in pairs], words)
    halves = arrange(scores, codes, masked)._replace(options=call.options)
    arranged = _Arranged(halves, codes, 1, survey_scores(scores, masked))
    return Sources(_kernel_parts(call, arranged, m, masked, labelling.findings), words)


def check_shape(call: BuiltinCall, masked: MaskedRuns) -> None:
    """Refuses embeddings or scores of the wrong shape, without starting JAX."""
    checked = _checked_scores if call.loss.reads == "scores" else _checked_vectors
    checked(call, masked)


def builtin_sources(
    call: BuiltinCall, labelling: Labelling | None, m: int, masked: MaskedRuns, findings: Findings
) -> Sources:
    """A built-in loss on the user's outputs."""
    loss = call.loss
    if labelling and loss.needs_labels and isinstance(masked, OneModel):
        check_order(call.output, loss.reads, labelling)
    if loss.reads in ("embeddings", "views"):
        return _embedding_sources(call, labelling, m, masked, findings)
    if loss.reads == "losses":
        return Sources([Part(precomputed_source(call.output, call.loss_range, labelling, masked))], "losses")
    assert labelling, "All other losses need labels."
    if loss.reads == "scores":
        return _ranking_sources(call, labelling, m, masked)
    if loss.unbounded:
        losses = loss.unbounded(call.output, labelling, masked)
        source = unbounded_source(loss.name, losses, call.loss_range, labelling, masked)
        return Sources([Part(source)], losses.words)
    source, words = classifier_source(call.output, labelling, masked)
    return Sources([Part(source)], words)
