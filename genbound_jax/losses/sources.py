"""Binding a built-in loss to outputs, by what its record says that it reads."""

from __future__ import annotations

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, Shaped

from genbound_jax import devices
from genbound_jax.counting.source import LossRange, Source
from genbound_jax.losses.builtin import Builtin
from genbound_jax.losses.classifier import classifier_source
from genbound_jax.losses.computed import Computed, TileKernel
from genbound_jax.losses.findings import Findings
from genbound_jax.losses.halves import Halves, arrange
from genbound_jax.losses.labels import Labelling, check_needs
from genbound_jax.losses.masked_runs import MaskedRuns
from genbound_jax.losses.options import Distance, Options
from genbound_jax.losses.outputs import Output
from genbound_jax.losses.ranking import scores_and_ranks
from genbound_jax.losses.survey import Survey, survey_scores, survey_vectors
from genbound_jax.losses.thresholds import Thresholded, fit_thresholds, given_thresholds, with_thresholds
from genbound_jax.losses.ties import SuspectedTies
from genbound_jax.losses.unbounded import precomputed_source, unbounded_source
from genbound_jax.losses.vectors import cleaned_vectors
from genbound_jax.losses.where import Condition
from genbound_jax.support.arrays import ArrayInput, as_numbers, is_traced, ranks
from genbound_jax.support.precision import check_survives

_LEAST_LENGTH = 1e-15


class Sources(NamedTuple):
    """The sources of a loss, which is their even mixture, and what makes a tuple of the last one valid."""

    sources: list[Source]
    conditions: tuple[Condition, ...] = ()
    ties: SuspectedTies | None = None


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


def _arranged_scores(call: BuiltinCall, labelling: Labelling, masked: MaskedRuns) -> _Arranged:
    scores, codes = scores_and_ranks(call.loss.name, call.output, labelling, masked)
    halves = arrange(scores, codes, masked)._replace(options=call.options)
    return _Arranged(halves, codes, 1, survey_scores(scores, masked))


def _thresholded(call: BuiltinCall, halves: Halves, m: int, masked: MaskedRuns, findings: Findings) -> Halves:
    """The halves with the user's thresholds, or with ones that are fitted on each training half."""
    assert call.loss.scorer, "Only a loss with a scorer has thresholds."
    if call.thresholds is not None:
        thresholds = given_thresholds(call.thresholds, masked, findings)
        if halves.options.precise and halves.options.distance == "cosine":
            thresholds = thresholds - call.loss.score_if_alike(m)  # Each precise cosine is less 1.
        return with_thresholds(halves, thresholds)
    masked.check_may_fit()
    if not masked.traced:
        halves = devices.replicate(halves)  # Once, for both the fit and the count.
    return with_thresholds(halves, fit_thresholds(call.loss.scorer, halves, m, masked, findings))


def _kernel_sources(
    call: BuiltinCall, arranged: _Arranged, m: int, masked: MaskedRuns, findings: Findings
) -> Sources:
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

    sizes = [1, 2] if loss.scorer and loss.reads == "views" else [m]
    conditions = (Condition(loss.where, codes),) if loss.where and codes is not None else ()
    ties = None
    if loss.lenient and arranged.survey.tie_cause and not masked.traced:
        ties = SuspectedTies(source(loss.lenient, m), arranged.survey.tie_cause)
    return Sources([source(kernel, size) for size in sizes], conditions, ties)


def builtin_sources(
    call: BuiltinCall, labelling: Labelling | None, m: int, masked: MaskedRuns, findings: Findings
) -> Sources:
    """A built-in loss on the user's outputs."""
    loss = call.loss
    if loss.reads in ("embeddings", "views"):
        return _kernel_sources(call, _arranged_vectors(call, labelling, masked), m, masked, findings)
    if loss.reads == "losses":
        return Sources([precomputed_source(call.output, call.loss_range, labelling, masked)])
    assert labelling, "All other losses need labels."
    if loss.reads == "scores":
        return _kernel_sources(call, _arranged_scores(call, labelling, masked), m, masked, findings)
    if loss.unbounded:
        losses = loss.unbounded(call.output, labelling, masked)
        return Sources([unbounded_source(loss.name, losses, call.loss_range, labelling, masked)])
    return Sources([classifier_source(call.output, labelling, masked)])
