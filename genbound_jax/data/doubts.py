"""Signs that labelled data is not what a study takes it for."""

from __future__ import annotations

import math
import warnings

import numpy as np
from jaxtyping import Float, Int, Shaped

from genbound_jax.report import Note

# A column copies the label only if a shuffled one would match as well less often than this.
_CHANCE_OF_A_COPY = 1e-4
_FIRST_ROWS = 1000


def _log_partitions(sizes: Int[np.ndarray, " classes"]) -> float:
    """The log of the number of ways to split n rows into unnamed classes of these sizes.

    That number is n! / (the product of size! over classes x that of repeats! over different sizes), where
    repeats counts the classes of one size.
    """
    _, repeats = np.unique(sizes, return_counts=True)
    orders = sum(math.lgamma(count + 1) for count in (*sizes, *repeats))
    return math.lgamma(sizes.sum() + 1) - orders


def _pair_off(values: Float[np.ndarray, " rows"], labels: Int[np.ndarray, " rows"]) -> bool:
    """Whether each value goes with one label, and each label with one value."""
    _, first_rows, classes = np.unique(labels, return_index=True, return_inverse=True)
    of_each_class = values[first_rows]
    is_function = (values == of_each_class[classes]).all()
    return bool(is_function) and len(np.unique(of_each_class)) == len(first_rows)


def copies_label(values: Float[np.ndarray, " rows"], labels: Int[np.ndarray, " rows"]) -> bool:
    """Whether a column is the label under other names, in more rows than chance explains.

    >>> labels = np.arange(20) % 2
    >>> copies_label(5.0 - labels, labels), copies_label(5.0 - labels[:4], labels[:4])
    (True, False)
    """
    # The first rows rule out nearly every column.
    if not _pair_off(values[:_FIRST_ROWS], labels[:_FIRST_ROWS]) or not _pair_off(values, labels):
        return False
    _, sizes = np.unique(labels, return_counts=True)
    return -_log_partitions(sizes) < math.log(_CHANCE_OF_A_COPY)


def _looks_continuous(classes: Shaped[np.ndarray, " classes"], count: int) -> bool:
    """Numbers with fractions, or whole ones that are many and do not count from 0 or 1 as classes do."""
    try:
        numbers = np.char.replace(classes.astype(str), ",", ".").astype(float)
    except ValueError:
        return False
    has_fractions = (numbers != numbers.round()).any()
    if len(numbers) > 5 and has_fractions:
        return True
    are_counted = numbers.min() in (0, 1) and np.ptp(numbers) + 1 == len(numbers)
    are_rare = 5 * len(numbers) > count
    return len(numbers) > 20 and (not are_counted or are_rare)


def doubted_labels(labels: Shaped[np.ndarray, " count"]) -> tuple[Note, ...]:
    """A note if labels look like a regression target. It is also given as a warning."""
    names = np.unique(labels)
    if not _looks_continuous(names, len(labels)):
        return ()
    text = (
        f"The labels are {len(names):,} different numbers, like a regression target, but each is taken for a "
        "class. Group them, or measure a regression loss of your own from Python."
    )
    warnings.warn(text, stacklevel=3)
    return (Note(text, "regression_target"),)
