"""What labels mean to a loss: their order, and whether they leave it anything to measure."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from genbound_jax.core.information import places_in_group
from genbound_jax.losses.halves import by_role, for_every_run
from genbound_jax.losses.masked_runs import MaskedRuns
from genbound_jax.support.arrays import is_text, namespace, ranks
from genbound_jax.support.precision import check_survives, integers_fit

Labels = Shaped[np.ndarray, "k1 n 2"]
# The size of each class of a half, at one of its n places, and 0 at the others.
ClassSizes = Int[np.ndarray, "*halves n"]


class Needs(NamedTuple):
    """What a half's labels must offer a loss at m: in words, and as a test of the sizes of its classes."""

    words: str
    test: Callable[[ClassSizes, int], Bool[np.ndarray, "*halves"]]


def listed(values: Shaped[np.ndarray, "..."]) -> str:
    """The first few distinct values, for a message."""
    distinct = np.unique(values).tolist()
    shown = ", ".join(map(repr, distinct[:6]))
    return shown if len(distinct) <= 6 else f"{shown}, ..."


def as_written_numbers(labels: Labels) -> Float[np.ndarray, "k1 n 2"] | None:
    """The numbers that text labels spell, if all of them do."""
    try:
        numbers = labels.astype(float)
    except ValueError:
        return None
    return numbers if np.isfinite(numbers).all() else None


def in_order(labels: Labels, masked: MaskedRuns) -> Int[np.ndarray, "k1 n 2"]:
    """Ranks for a loss that compares labels. Text that spells numbers is ordered as those numbers."""
    if not is_text(labels):
        return ranks(labels)
    numbers = as_written_numbers(labels)
    if numbers is not None:
        return ranks(numbers)
    masked.note(
        "label_order",
        f"The labels are text, so they are ranked by the alphabet, lowest first: {listed(labels)}. "
        "If that is not their order, give numbers.",
    )
    return ranks(labels)


def for_a_function(labels: Labels, masked: MaskedRuns) -> Labels:
    """The labels themselves where JAX can hold them, and otherwise ranks that keep which are equal."""
    if is_text(labels):
        numbers, spellings = as_written_numbers(labels), ranks(labels)
        if numbers is None:
            return spellings
        return ranks(ranks(numbers).astype(np.int64) * labels.size + spellings)
    if labels.dtype.kind not in "biuf" or not integers_fit(labels):
        masked.note(
            "label_ranks",
            f"JAX cannot hold these {labels.dtype} labels, so the loss got their ranks. If it does "
            "arithmetic with them, give small numbers.",
        )
        return ranks(labels)
    check_survives(labels, "labels")
    return labels


def _class_sizes(labels: Int[np.ndarray, "*halves n"]) -> ClassSizes:
    xp = namespace(labels)
    places = places_in_group(xp.sort(labels))
    is_last = xp.roll(places, -1, -1) == 0
    return xp.where(is_last, places + 1, 0)


def check_needs(
    loss: str,
    needs: Needs,
    m: int,
    codes: Int[np.ndarray, "k1 n 2"],
    masked: MaskedRuns,
    *,
    refuse: bool = True,
) -> None:
    """Refuses labels with which no half of any run has what the loss needs, and notes if some lack it."""
    runs = masked.k1 * masked.k2
    by_run = for_every_run(codes, masked.k2).reshape(runs, masked.n, 2)
    halves = by_role(by_run, masked.masks.reshape(runs, -1))
    offered = needs.test(_class_sizes(halves), m)
    cause = f"The {loss} loss at m = {m} needs {needs.words}"

    def complaint() -> str:
        return (
            f"{cause}, but no run has that among its n = {masked.n} samples, so it would measure nothing. "
            "Check the labels, raise n, or choose another loss."
        )

    if refuse:
        masked.require(offered.any(), complaint)
    if not masked.traced and not offered.all():
        masked.note(
            "needs",
            f"{cause}. In {(~offered.all(1)).sum()} of {runs} runs a half lacks that, so its loss says "
            "little about the model. Check the labels, or raise n.",
        )
