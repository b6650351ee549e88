"""Binding a built-in loss to outputs, by what its record says that it reads."""

from __future__ import annotations

import numpy as np
from jaxtyping import Shaped

from genbound_jax import devices
from genbound_jax.arrays import ArrayInput, as_numbers, check_m, diverged_mark, is_broken, is_traced, ranks
from genbound_jax.counting.source import LossRange, Source
from genbound_jax.losses.binding import Binding
from genbound_jax.losses.builtin import Builtin
from genbound_jax.losses.classifier import classifier_source
from genbound_jax.losses.computed import Computed, Kernel
from genbound_jax.losses.halves import arrange
from genbound_jax.losses.labels import check_needs, in_order
from genbound_jax.losses.thresholds import Thresholded, fit_thresholds, given_thresholds, with_thresholds


def _scores(outputs: ArrayInput, binding: Binding) -> Shaped[np.ndarray, "k1 k2 n 2"]:
    array = as_numbers(outputs, "scores")
    columns = binding.by_column(array, "scores")
    if columns.ndim != 4:
        raise ValueError(f"scores has shape {array.shape}, but a ranking loss needs one number a sample.")
    if is_traced(columns) or (columns.dtype.itemsize <= 4 and columns.dtype != np.uint32):
        return columns
    # Only their order matters, and rounding to 32 bits could turn two scores into a tie.
    return np.where(is_broken(columns), diverged_mark(np.dtype(np.int32)), ranks(columns))


def _vectors(loss: Builtin, outputs: ArrayInput, binding: Binding) -> Shaped[np.ndarray, "k1 k2 n 2 ..."]:
    array = as_numbers(outputs, "embeddings")
    columns = binding.by_column(array, "embeddings")
    views, needed = ((2,), "two views, (2, d),") if loss.reads == "views" else ((), "one vector")
    if columns.ndim < 5 or columns.shape[4:-1] != views:
        raise ValueError(
            f"embeddings has shape {array.shape}, but the {loss.name} loss needs {needed} for each sample."
        )
    return columns


def builtin_sources(
    loss: Builtin, outputs: ArrayInput, labels: ArrayInput, m: int, thresholds: ArrayInput, binding: Binding
) -> list[Source]:
    """The sources of a built-in loss, which is their even mixture."""
    if loss.reads == "classes":
        return [classifier_source(outputs, labels, binding)]
    is_ranking = loss.reads == "scores"
    columns = _scores(outputs, binding) if is_ranking else _vectors(loss, outputs, binding)
    check_m(m, binding.n)
    codes = None
    if loss.reads != "views":
        given = binding.labels(labels)
        codes = in_order(given, binding) if is_ranking else ranks(given)
        if loss.needs:
            # With thresholds of the user's own, the rate of one kind of error still means something.
            check_needs(loss.name, loss.needs, m, codes, binding, refuse=thresholds is None)
    halves = arrange(columns, codes, binding, unit=not is_ranking)

    kernel: Kernel | None = loss.kernel
    sizes = [m]
    if loss.scorer:
        kernel = Thresholded(loss.scorer)
        sizes = [1, 2] if loss.reads == "views" else sizes
        if thresholds is not None:
            halves = with_thresholds(halves, given_thresholds(thresholds, binding))
        else:
            if not binding.traced:
                halves = devices.replicate(halves)  # Once, for both the fit and the count.
            halves = with_thresholds(halves, fit_thresholds(loss.scorer, halves, m, binding))
    assert kernel, "A built-in loss has a kernel or a scorer."

    def source(size: int) -> Source:
        cost = loss.cost(binding.n, size, 1 if is_ranking else columns.shape[-1])
        return Computed(kernel, halves, binding, size, LossRange(), cost=cost, fast_route=loss.fast_route)

    return [source(size) for size in sizes]
