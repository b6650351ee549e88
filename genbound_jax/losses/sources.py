"""From a `Binding` to the sources of a loss on outputs: a built-in one by its record, or a user's."""

from __future__ import annotations

import dataclasses
import functools

import jax
import numpy as np
from jaxtyping import Int, Shaped

from genbound_jax import devices
from genbound_jax.core.information import places_in_group
from genbound_jax.counting.source import LossRange, Source
from genbound_jax.losses.binding import Binding, TupleFunction
from genbound_jax.losses.builtin import Builtin, ClassSizes
from genbound_jax.losses.class_columns import check_order
from genbound_jax.losses.computed import Computed, OfOneTuple
from genbound_jax.losses.halves import Halves, arrange, codes_by_role
from genbound_jax.losses.labels import classes_in_header
from genbound_jax.losses.masked_runs import OneModel
from genbound_jax.losses.options import Distance
from genbound_jax.losses.ranking import checked_scores, one_against_one, scores_and_ranks
from genbound_jax.losses.similarity import cleaned_vectors
from genbound_jax.losses.survey import cause_of_tied_scores, note_ties, survey_vectors
from genbound_jax.losses.thresholds import Thresholded, fit_thresholds, given_thresholds
from genbound_jax.losses.where import Condition
from genbound_jax.support.arrays import ArrayInput, as_numbers, is_traced, namespace, ranks
from genbound_jax.support.needs_jax import needs_jax
from genbound_jax.support.precision import check_survives

_LEAST_LENGTH = 1e-15


def _class_sizes(labels: Int[np.ndarray, "*halves n"]) -> ClassSizes:
    xp = namespace(labels)
    places = places_in_group(xp.sort(labels))
    is_last = xp.roll(places, -1, -1) == 0
    return xp.where(is_last, places + 1, 0)


def _check_needs(loss: Builtin, codes: Int[np.ndarray, "k1 n 2"] | None, binding: Binding) -> None:
    """Refuses labels with which no half of any run has what the loss needs, and notes if some lack it."""
    if loss.needs is None or codes is None:
        return
    masked, is_one_model = binding.masked, isinstance(binding.masked, OneModel)
    offered = loss.needs.test(_class_sizes(codes_by_role(codes, masked)), binding.m)
    cause = f"The {loss.name} loss at m = {binding.m} needs {loss.needs.words}"
    # With thresholds of the user's own, the rate of one kind of error still means something.
    if binding.given.own_thresholds is None:
        n = masked.n
        lack = f"that is not among the {n} samples" if is_one_model else f"no half of the {n} rows has that"
        binding.require(
            offered.any(),
            f"{cause}, but {lack}, so it would measure nothing. Check the labels, choose another loss, or "
            f"{masked.more_rows}.",
        )
    if not masked.traced and not offered.all():
        lacking = (~offered.all(1)).sum()
        lack = "The samples lack" if is_one_model else f"In {lacking} of {len(offered)} runs a half lacks"
        remedy = f"Check the labels, or {masked.more_rows}."
        binding.note("needs", f"{cause}. {lack} that, so the loss says little about the model. {remedy}")


def _computed(loss: Builtin, halves: Halves, m: int, binding: Binding) -> Source:
    """The loss's kernel on tuples of m samples."""
    masked, kernel = binding.masked, Thresholded(loss.scorer) if loss.scorer else loss.kernel
    assert kernel, "A built-in loss on tuples has a kernel or a scorer."
    width = 1 if loss.reads == "scores" else halves.outputs.shape[-1]
    by_products = not halves.options.precise  # The quicker costs and routes rest on matrix products.
    source = Computed(
        kernel,
        halves,
        masked,
        m,
        LossRange(*loss.ends(m, halves.options)),
        cost=loss.cost(masked.n, m, width) if by_products else None,
        fast_route=loss.fast_route if by_products else None,
    )
    # A user's condition may depend on the order of a gallery.
    source.by_first_row = loss.gallery and m == masked.n and binding.given.where is None
    return source


def _on_valid_tuples(
    loss: Builtin,
    halves: Halves,
    codes: Int[np.ndarray, "k1 n 2"] | None,
    tie_cause: str | None,
    binding: Binding,
) -> Source:
    """The kernel under its own condition and the user's. If ties are suspected, their part is measured."""
    own = [Condition(loss.where, codes)] if loss.where and codes is not None else []
    source = binding.restricted(_computed(loss, halves, binding.m, binding), *own)
    if tie_cause and loss.loses_ties and not binding.masked.traced:
        halves = halves._replace(options=dataclasses.replace(halves.options, lenient=True))
        lenient = binding.restricted(_computed(loss, halves, binding.m, binding), *own)
        note_ties(source, lenient, tie_cause, binding)
    return source


def _ranking_sources(loss: Builtin, binding: Binding) -> list[Source]:
    outputs, masked = checked_scores(binding, by_class_pairs=loss.by_class_pairs), binding.masked
    if outputs.ndim == 5 and outputs.shape[-1] > 2:
        return list(one_against_one(outputs, binding))
    scores, codes = scores_and_ranks(outputs, binding)
    _check_needs(loss, codes, binding)
    halves = arrange(scores, codes, masked)._replace(options=binding.given.options)
    return [_on_valid_tuples(loss, halves, codes, cause_of_tied_scores(scores, masked), binding)]


def _checked_vectors(loss: Builtin, binding: Binding) -> Shaped[np.ndarray, "k1 k2 n 2 *views d"]:
    array = as_numbers(binding.output.values, "embeddings")
    vectors = binding.masked.by_column(array, "embeddings")
    views, needed = ((2,), "two views, (2, d),") if loss.reads == "views" else ((), "one vector")
    if vectors.ndim < 5 or vectors.shape[4:-1] != views or not vectors.size:
        raise ValueError(
            f"embeddings has shape {array.shape}, but the {loss.name} loss needs {needed} for each sample."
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


def _with_thresholds(
    loss: Builtin, vectors: Shaped[np.ndarray, "k1 k2 n 2 *views d"], halves: Halves, binding: Binding
) -> Halves:
    """The halves with the user's thresholds, or with ones that are fitted on each training half."""
    assert loss.scorer, "Only a loss with a scorer has thresholds."
    if binding.given.own_thresholds is None:
        if not binding.masked.traced:
            halves = devices.replicate(halves)  # Once, for both the fit and the count.
        thresholds = fit_thresholds(loss.scorer, halves, binding)
    else:
        subtracted = loss.subtracted(binding.m)
        thresholds = given_thresholds(vectors, subtracted, binding)
        if halves.options.precise and halves.options.distance == "cosine":
            thresholds = thresholds - (1 - subtracted)  # Each precise cosine is less 1.
    for_both_roles = thresholds.astype(np.float32).reshape(-1, 1).repeat(2, 1)
    return halves._replace(threshold=for_both_roles)


def _embedding_sources(loss: Builtin, binding: Binding) -> list[Source]:
    given, has_views = binding.given, loss.reads == "views"
    binding.read_as = "two views' embeddings" if has_views else "embeddings"
    vectors, distance = _checked_vectors(loss, binding), given.options.distance
    _check_scale(vectors, distance)
    codes = None if has_views else ranks(binding.single())
    is_crowded, tie_cause = survey_vectors(vectors, codes, distance, binding.masked)
    # Precise products are less a constant of each run, by which a user's threshold was not shifted.
    precise = is_crowded and (distance != "dot" or given.own_thresholds is None)
    if distance == "dot" and not precise:
        check_survives(vectors, "embeddings")
    _check_needs(loss, codes, binding)

    options = dataclasses.replace(given.options, precise=precise)
    clean = functools.partial(cleaned_vectors, options=options)
    halves = arrange(vectors, codes, binding.masked, clean)._replace(options=options)
    if loss.scorer:
        halves = _with_thresholds(loss, vectors, halves, binding)
    matched = [_computed(loss, halves, 1, binding)] if loss.scorer and has_views else []
    return [*matched, _on_valid_tuples(loss, halves, codes, tie_cause, binding)]


def builtin_sources(loss: Builtin, binding: Binding) -> list[Source]:
    """The sources whose even mixture is a built-in loss on the user's outputs."""
    outputs, is_one_model = binding.output.values, isinstance(binding.masked, OneModel)
    # Over many runs, the columns of a single table are the samples.
    has_header = is_one_model or isinstance(outputs, list)
    if has_header and loss.reads in ("classes", "chances", "scores") and binding.classes is None:
        binding.classes = classes_in_header(outputs, binding.labels)
    if is_one_model and loss.needs_labels:
        check_order(binding, loss.reads)
    if loss.of_samples:
        return [binding.restricted(loss.of_samples(binding))]
    return _ranking_sources(loss, binding) if loss.reads == "scores" else _embedding_sources(loss, binding)


def function_sources(function: TupleFunction, binding: Binding, *, gets_labels: bool) -> list[Source]:
    """A user's JAX function of one tuple."""
    masked, loss_range = binding.masked, binding.given.loss_range or LossRange()
    labels = binding.for_a_loss() if gets_labels else None

    def columns(leaf: ArrayInput) -> Shaped[np.ndarray, "k1 k2 n 2 ..."]:
        array = as_numbers(leaf, "outputs")
        if array.dtype.kind == "f":
            check_survives(array, "outputs")
        return masked.by_column(array, "outputs")

    # A list holds the runs of one array, and is no branch of the tree.
    outputs = jax.tree.map(columns, binding.output.values, is_leaf=lambda node: isinstance(node, list))
    halves = arrange(outputs, labels, masked)
    explained = needs_jax(function, "this loss", "Or compute the losses yourself, for gb.stored_losses.")
    source = Computed(OfOneTuple(devices.fresh(explained)), halves, masked, binding.m, loss_range)
    return [binding.restricted(source)]


def check_labels(loss: Builtin | None, binding: Binding) -> None:
    """Refuses a condition or labels with which a loss fails, whatever its outputs."""
    _ = binding.conditions  # They are tried when they are first asked for.
    if loss and loss.reads == "values":
        binding.check_padding()
    elif loss and loss.needs_labels:
        _check_needs(loss, ranks(binding.single()), binding)


def check_shape(loss: Builtin, binding: Binding) -> None:
    """Refuses embeddings or scores of the wrong shape, without starting JAX."""
    if loss.reads == "scores":
        checked_scores(binding, by_class_pairs=loss.by_class_pairs)
    else:
        _checked_vectors(loss, binding)
