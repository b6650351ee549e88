"""Binding a built-in loss to outputs, by what its record says that it reads."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Int, Shaped

from genbound_jax import devices
from genbound_jax.counting.source import LossRange, Source
from genbound_jax.losses.builtin import Builtin
from genbound_jax.losses.classifier import classifier_source
from genbound_jax.losses.computed import Computed, Kernel
from genbound_jax.losses.halves import arrange
from genbound_jax.losses.labels import Labels, check_needs, in_order, listed
from genbound_jax.losses.masked_runs import MaskedRuns
from genbound_jax.losses.options import Distance, Options
from genbound_jax.losses.thresholds import Thresholded, fit_thresholds, given_thresholds, with_thresholds
from genbound_jax.losses.where import Condition
from genbound_jax.support.arrays import (
    ArrayInput,
    as_numbers,
    diverged_mark,
    is_broken,
    is_traced,
    namespace,
    ranks,
)
from genbound_jax.support.precision import check_survives

_LEAST_LENGTH = 1e-15


class Sources(NamedTuple):
    """The sources of a loss, which is their even mixture, and what makes a tuple valid for it."""

    sources: list[Source]
    conditions: list[Condition]


def _of_second_class(both: Shaped[np.ndarray, "k1 k2 n 2 2"]) -> Shaped[np.ndarray, "k1 k2 n 2"]:
    """The second of two probabilities, or the difference of two logits."""
    xp = namespace(both)
    both = both.astype(float)
    with np.errstate(invalid="ignore"):
        is_distribution = (both >= 0).all(-1) & (abs(both.sum(-1) - 1) < 1e-2)
        # The difference of two probabilities would round very small ones into ties.
        are_probabilities = (is_distribution | xp.isnan(both).any(-1)).all()
        return xp.where(are_probabilities, both[..., 1], both[..., 1] - both[..., 0])


def _two_classes(labels: Labels, masked: MaskedRuns) -> Int[np.ndarray, "k1 n 2"]:
    """The column of each label, in the sorted order that scikit-learn gives its classes."""
    codes = ranks(labels)
    masked.require(
        ((codes == 0) | (codes == codes.max())).all(),
        lambda: (
            f"scores has two columns, one for each class, but the labels are {listed(labels)}. "
            "Give one score a sample, or labels of two classes."
        ),
    )
    return codes


def _ranked(
    outputs: ArrayInput, labels: Labels, masked: MaskedRuns
) -> tuple[Shaped[np.ndarray, "k1 k2 n 2"], Int[np.ndarray, "k1 n 2"]]:
    """One score a sample, and the ranks of the labels."""
    array = as_numbers(outputs, "scores")
    columns = masked.by_column(array, "scores")
    if columns.shape[4:] == (2,):
        columns, codes = _of_second_class(columns), _two_classes(labels, masked)
    elif columns.ndim == 4:
        codes = in_order(labels, masked)
    else:
        raise ValueError(
            f"scores has shape {array.shape}, but a ranking loss needs one number a sample, or one for each "
            "of two classes."
        )
    if is_traced(columns) or (columns.dtype.itemsize <= 4 and columns.dtype != np.uint32):
        return columns, codes
    # Only their order matters, and rounding to 32 bits could turn two scores into a tie.
    return np.where(is_broken(columns), diverged_mark(np.dtype(np.int32)), ranks(columns)), codes


def _vectors(loss: Builtin, outputs: ArrayInput, masked: MaskedRuns) -> Shaped[np.ndarray, "k1 k2 n 2 ..."]:
    array = as_numbers(outputs, "embeddings")
    columns = masked.by_column(array, "embeddings")
    views, needed = ((2,), "two views, (2, d),") if loss.reads == "views" else ((), "one vector")
    if columns.ndim < 5 or columns.shape[4:-1] != views:
        raise ValueError(
            f"embeddings has shape {array.shape}, but the {loss.name} loss needs {needed} for each sample."
        )
    return columns


def _check_scale(vectors: Shaped[np.ndarray, "k1 k2 n 2 ..."], distance: Distance) -> None:
    """Refuses vectors that float32 could not tell apart. Distances are taken about a point among them."""
    if distance == "dot":
        check_survives(vectors, "embeddings")
    if not is_traced(vectors) and vectors.dtype.kind == "f":
        largest = float(abs(vectors[:, :, 0]).max(initial=0))
        if 0 < largest < _LEAST_LENGTH:
            raise ValueError(
                f"embeddings holds numbers of about {largest:.1g}, whose products are too small for 32 bits. "
                "Rescale them."
            )


def builtin_sources(
    loss: Builtin,
    options: Options,
    outputs: ArrayInput,
    labels: ArrayInput,
    m: int,
    thresholds: ArrayInput,
    masked: MaskedRuns,
) -> Sources:
    """A built-in loss on these outputs."""
    if loss.reads == "classes":
        return Sources([classifier_source(outputs, labels, masked)], [])
    codes, distance = None, None
    if loss.reads == "scores":
        columns, codes = _ranked(outputs, masked.labels(labels), masked)
    else:
        columns, distance = _vectors(loss, outputs, masked), options.distance
        codes = ranks(masked.labels(labels)) if loss.reads == "embeddings" else None
    if distance in ("dot", "euclidean"):
        _check_scale(columns, distance)
    if loss.needs and codes is not None:
        # With thresholds of the user's own, the rate of one kind of error still means something.
        check_needs(loss.name, loss.needs, m, codes, masked, refuse=thresholds is None)
    halves = arrange(columns, codes, masked, distance=distance)._replace(options=options)

    kernel: Kernel | None = loss.kernel
    sizes = [m]
    if loss.scorer:
        kernel = Thresholded(loss.scorer)
        sizes = [1, 2] if loss.reads == "views" else sizes
        if thresholds is not None:
            halves = with_thresholds(halves, given_thresholds(thresholds, masked))
        else:
            if not masked.traced:
                halves = devices.replicate(halves)  # Once, for both the fit and the count.
            halves = with_thresholds(halves, fit_thresholds(loss.scorer, halves, m, masked))
    assert kernel, "A built-in loss has a kernel or a scorer."

    def source(size: int) -> Source:
        cost = loss.cost(masked.n, size, columns.shape[-1] if distance else 1)
        loss_range = LossRange(*loss.ends(size, options))
        made = Computed(kernel, halves, masked, size, loss_range, cost=cost, fast_route=loss.fast_route)
        made.by_first_row = loss.gallery and size == masked.n
        return made

    conditions = [Condition(loss.where, codes)] if loss.where and codes is not None else []
    return Sources([source(size) for size in sizes], conditions)
