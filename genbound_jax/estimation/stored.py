"""Losses that are already in arrays, and the 0/1 loss of a classifier."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import numpy as np
from jaxtyping import Bool, Int, Shaped

from genbound_jax.arrays import DIVERGED, as_array, as_labels, as_numbers, by_column, ranks
from genbound_jax.estimation.source import Losses, LossRange, Source


class Stored(Source):
    """Losses by role. They stay where they are, in memory or on disk, and are read a tile at a time."""

    def __init__(
        self,
        train: Shaped[np.ndarray, "k1 k2 *rows"],
        test: Shaped[np.ndarray, "k1 k2 *rows"],
        loss_range: LossRange,
    ) -> None:
        super().__init__(train.shape[:3], train.ndim - 2, loss_range)
        self._arrays = (train, test)
        self._binary = True
        rows = np.ix_(*[np.arange(self.n)] * self.m)
        distinct = functools.reduce(
            np.logical_and,
            (a != b for a, b in itertools.combinations(rows, 2)),
            np.ones(train.shape[2:], bool),
        )
        step = max(2**22 // distinct.size, 1)
        for array, supersample in itertools.product(self._arrays, range(self.k1)):
            for start in range(0, self.k2, step):
                self._check(array[supersample, start : start + step], distinct, supersample, start)

    def _check(
        self,
        runs: Shaped[np.ndarray, "runs *rows"],
        distinct: Bool[np.ndarray, "*rows"],
        supersample: int,
        start: int,
    ) -> None:
        ends = (runs == self.loss_range.low) | (runs == self.loss_range.high) | ~distinct
        for run in np.flatnonzero(~ends.reshape(len(runs), -1).all(1)):
            unit = self.loss_range.to_unit(runs[run][distinct].astype(float))
            self.loss_range.check(
                unit.min(), unit.max(), f" in run {start + run} of supersample {supersample}"
            )
            self._binary &= bool(((unit == 0) | (unit == 1)).all())

    def losses(self, tuples: Int[np.ndarray, "devices lines width m"]) -> Losses:
        index = (slice(None), slice(None), *np.moveaxis(tuples, -1, 0))
        values = np.stack([array[index] for array in self._arrays], 2)
        values = np.moveaxis(values.reshape(-1, *values.shape[2:]), 2, 0)
        if self._binary:
            return values >= self.loss_range.high
        return self.loss_range.to_unit(values.astype(float)).astype(np.float32)


def _from_columns(
    losses: Shaped[np.ndarray, "k1 k2 n 2"], masks: Bool[np.ndarray, "*runs n"], loss_range: LossRange
) -> Stored:
    first, second = losses[..., 0], losses[..., 1]
    return Stored(np.where(masks, second, first), np.where(masks, first, second), loss_range)


def column_source(losses: Any, loss_range: LossRange, masks: Bool[np.ndarray, "*runs n"]) -> Source:
    """Pointwise losses of both samples of each row."""
    array = as_numbers(losses, "losses")
    columns = by_column(array, "losses", masks.shape)
    if columns.ndim != 4:
        raise ValueError(
            f"losses has shape {array.shape}, but by column it is one number a sample. "
            "For m > 1 give train_losses and test_losses."
        )
    return _from_columns(columns, masks, loss_range)


def role_source(train: Any, test: Any, loss_range: LossRange, masks: Bool[np.ndarray, "*runs n"]) -> Source:
    """Losses of every tuple on the training half and on the held-out half."""
    train, test = as_numbers(train, "train_losses"), as_numbers(test, "test_losses")
    *runs, n = masks.shape
    rows = (n,) * max(train.ndim - len(runs), 1)
    if not train.shape == test.shape == (*runs, *rows):
        raise ValueError(
            f"train_losses has shape {train.shape} and test_losses {test.shape}, but masks of shape "
            f"{masks.shape} need both to be {tuple(runs)} followed by m axes of size {n}."
        )
    shape = (*(1, *runs)[-2:], *rows)
    return Stored(train.reshape(shape), test.reshape(shape), loss_range)


def _classes(
    logits: Shaped[np.ndarray, "k1 k2 n 2 classes"], labels: np.ndarray
) -> Int[np.ndarray, "k1 k2 n 2"]:
    classes = logits.shape[-1]
    if classes < 2 or labels.dtype.kind in "SU" or not np.isin(labels, range(classes)).all():
        raise ValueError(
            f"With logits for {classes} classes (at least 2), labels must be class numbers from 0 to "
            f"{classes - 1}, but they run from {np.unique(labels)[0]} to {np.unique(labels)[-1]}. "
            "Number the classes, or give predicted labels."
        )
    # A logit of minus infinity is a probability of zero, so only the largest has to be finite.
    return np.where(np.isfinite(logits.max(-1)), logits.argmax(-1), DIVERGED)


def classifier_source(outputs: Any, labels: Any, masks: Bool[np.ndarray, "*runs n"]) -> Source:
    """The 0/1 loss of logits or of predicted labels."""
    array = as_array(outputs, "logits or predictions")
    predicted = by_column(array, "logits or predictions", masks.shape)
    labels = as_labels(labels, len(predicted), masks.shape[-1])
    if predicted.ndim == 5 and predicted.dtype.kind in "biuf":
        predicted = _classes(predicted, labels)
    elif predicted.ndim != 4:
        raise ValueError(f"Outputs of shape {array.shape} are neither a label nor logits for each sample.")
    if (predicted.dtype.kind in "SU") != (labels.dtype.kind in "SU"):
        raise ValueError(f"predictions are {predicted.dtype} but labels are {labels.dtype}. Use one kind.")
    if predicted.dtype.kind in "SU":
        predicted, labels = predicted.astype(str), labels.astype(str)
        broken = np.zeros(predicted.shape, bool)
    else:
        broken = ~np.isfinite(predicted) | (predicted.astype(float) == DIVERGED)
    if (
        predicted.dtype.kind == "f"
        and not (broken | (predicted == predicted.round()) | np.isin(predicted, labels)).all()
    ):
        raise ValueError(
            "One fractional number a sample could be a probability, a logit or a score. "
            "Give predicted labels, or logits with one entry a class."
        )
    source = _from_columns((predicted != labels[:, None]) | broken, masks, LossRange())
    source.diverged = broken.any((2, 3))
    codes = ranks(predicted).astype(np.int64)
    source.predictions = codes[..., 0] * (codes.max() + 1) + codes[..., 1]
    return source
