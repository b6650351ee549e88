"""The public ways to say which loss to measure. Nothing is computed until `estimate` has the masks."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Bool

from genbound_jax.arrays import check_choice, check_count
from genbound_jax.estimation.computed import function_source, ranking_source
from genbound_jax.estimation.similarity import similarity_sources
from genbound_jax.estimation.source import LossRange, Source
from genbound_jax.estimation.stored import classifier_source, column_source, role_source
from genbound_jax.losses import evaluation

Masks = Bool[np.ndarray, "*runs n"]


@dataclasses.dataclass(frozen=True)
class TupleLosses:
    """The losses of every tuple in every run, as a recipe: no array of them is ever formed."""

    name: str
    _bind: Callable[[Masks], list[tuple[float, Source]]] = dataclasses.field(repr=False)


def _single(name: str, make: Callable[..., Source], *arguments: Any) -> TupleLosses:
    return TupleLosses(name, lambda masks: [(1.0, make(*arguments, masks))])


def _range(loss_range: tuple[float, float], clip: bool) -> LossRange:
    if np.shape(loss_range) != (2,):
        raise ValueError(f"loss_range must be a pair (low, high), but is {loss_range!r}.")
    return LossRange(float(loss_range[0]), float(loss_range[1]), clip)


def builtin_m(loss: str, m: int | None) -> int:
    """The m of a built-in loss, checked against those it allows."""
    check_choice("loss", loss, evaluation.BUILTINS)
    _, least, most = evaluation.BUILTINS[loss]
    if m is None and least != most:
        raise ValueError(f"The {loss} loss takes any m of at least {least}. Say which, with m or --m.")
    check_count(f"For the {loss} loss, m", least if m is None else m, least, most)
    return least if m is None else int(m)


def tuple_losses(
    loss: str | Callable[..., Any],
    outputs: Any,
    labels: Any = None,
    *,
    m: int | None = None,
    thresholds: Any = None,
    loss_range: tuple[float, float] = (0.0, 1.0),
    clip: bool = False,
) -> TupleLosses:
    """A loss over m samples, applied to the outputs of every run.

    Args:
        loss: a built-in name, or a JAX function of one tuple. The function gets the m samples' outputs,
            stacked on a first axis, and their labels as a second argument if `labels` is given.
        outputs: shape (k2, n, 2, ...) or (k1, k2, n, 2, ...), like the masks. For a function, a dict or
            tuple of such arrays will do.
        labels: shape (n, 2) or (k1, n, 2).
        m: the size of a tuple, where the loss does not fix it.
        thresholds: one for each run. By default each is fitted on its run's training half.
        loss_range: the range of a function's values.
        clip: move values outside `loss_range` to its ends. By default they are an error.
    """
    declared = _range(loss_range, clip)
    if thresholds is not None and loss not in ("pair", "triplet", "npair", "quadruplet", "clip"):
        raise ValueError("This loss has no threshold. Leave thresholds out.")
    if callable(loss):
        check_count("For a loss of your own, m", m, 1)
        return _single(
            getattr(loss, "__name__", "custom"), function_source, loss, outputs, labels, m, declared
        )
    size = builtin_m(loss, m)
    if (declared.low, declared.high) != (0, 1):
        raise ValueError(f"The {loss} loss lies in [0, 1]. Leave the loss range out.")
    if labels is None and loss not in ("retrieval", "clip"):
        raise ValueError(f"The {loss} loss needs labels, of shape (n, 2) or (k1, n, 2).")
    if loss == "zero_one":
        return _single(loss, classifier_source, outputs, labels)
    if loss in ("auc", "listwise"):
        return _single(loss, ranking_source, getattr(evaluation, loss), outputs, labels, size)

    def bind(masks: Masks) -> list[tuple[float, Source]]:
        sources = similarity_sources(loss, outputs, labels, size, thresholds, masks)
        return [(1 / len(sources), source) for source in sources]

    return TupleLosses(loss, bind)


def stored_losses(
    losses: Any = None,
    *,
    train: Any = None,
    test: Any = None,
    loss_range: tuple[float, float] = (0.0, 1.0),
    clip: bool = False,
) -> TupleLosses:
    """Losses that you computed yourself. R below is the masks' (k2,) or (k1, k2).

    Args:
        losses: by column, for m = 1: shape R + (n, 2).
        train: by role, with `test`: shape R + (n,) x m. Entries with a repeated row are ignored.
        test: the same for the held-out half.
        loss_range: the range of the losses.
        clip: move values outside `loss_range` to its ends. By default they are an error.
    """
    if losses is not None and train is None and test is None:
        return _single("stored", column_source, losses, _range(loss_range, clip))
    if losses is None and train is not None and test is not None:
        return _single("stored", role_source, train, test, _range(loss_range, clip))
    raise ValueError("Give either losses by column, or both train and test losses by role.")


def mixture(*parts: tuple[float, TupleLosses]) -> TupleLosses:
    """A weighted mean of losses, of any m each. The weights must be fixed in advance, and sum to 1."""
    weights = [weight for weight, _ in parts]
    if not parts or min(weights) <= 0 or not math.isclose(sum(weights), 1, abs_tol=1e-9):
        raise ValueError(f"The weights of a mixture must be positive and sum to 1, but are {weights}.")
    return TupleLosses(
        " + ".join(f"{weight:g} {losses.name}" for weight, losses in parts),
        lambda masks: [
            (weight * share, source) for weight, losses in parts for share, source in losses._bind(masks)
        ],
    )
