"""The public ways to say which loss to measure. Nothing is computed until `estimate` has the masks."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike
from jaxtyping import PyTree

from genbound_jax.arrays import ArrayInput, check_count
from genbound_jax.counting.source import LossRange, Source
from genbound_jax.losses.binding import Binding
from genbound_jax.losses.builtin import builtin
from genbound_jax.losses.computed import function_source
from genbound_jax.losses.sources import builtin_sources
from genbound_jax.losses.stored import column_source, role_source


class Weighted(NamedTuple):
    """One part of a mixture."""

    weight: float
    source: Source


@dataclasses.dataclass(frozen=True)
class TupleLosses:
    """The losses of every tuple in every run, as a recipe: no array of them is ever formed.

    `thresholds` is how many thresholds of each run they depend on.
    """

    name: str
    bind: Callable[[Binding], list[Weighted]] = dataclasses.field(repr=False)
    thresholds: int = 0


def _single(name: str, source: Callable[[Binding], Source]) -> TupleLosses:
    return TupleLosses(name, lambda binding: [Weighted(1.0, source(binding))])


def _range(loss_range: tuple[float, float], clip: bool) -> LossRange:
    if np.shape(loss_range) != (2,):
        raise ValueError(f"loss_range must be a pair (low, high), but is {loss_range!r}.")
    return LossRange(float(loss_range[0]), float(loss_range[1]), clip)


def tuple_losses(
    loss: str | Callable[..., ArrayLike],
    outputs: PyTree[ArrayInput],
    labels: ArrayInput | None = None,
    *,
    m: int | None = None,
    thresholds: ArrayInput | None = None,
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

    >>> import genbound_jax as gb
    >>> masks = gb.draw_design(0, pool_size=20, n=10, k1=1, k2=4).masks
    >>> labels = np.arange(20).reshape(10, 2)
    >>> perfect = np.broadcast_to(labels, (1, 4, 10, 2))
    >>> gb.estimate(masks, tuple_losses("auc", perfect, labels)).test_risk
    0.0
    """
    declared = _range(loss_range, clip)
    if thresholds is not None and (callable(loss) or not builtin(loss).scorer):
        raise ValueError("This loss has no threshold. Leave thresholds out.")
    if callable(loss):
        check_count("For a loss of your own, m", m, 1)
        name, size = getattr(loss, "__name__", "custom"), int(m or 0)
        return _single(name, lambda binding: function_source(loss, outputs, labels, size, declared, binding))
    record = builtin(loss)
    size = record.checked_m(m)
    if (declared.low, declared.high) != (0, 1):
        raise ValueError(f"The {loss} loss lies in [0, 1]. Leave the loss range out.")
    if labels is None and record.reads != "views":
        raise ValueError(f"The {loss} loss needs labels, of shape (n, 2) or (k1, n, 2).")

    def bind(binding: Binding) -> list[Weighted]:
        sources = builtin_sources(record, outputs, labels, size, thresholds, binding)
        return [Weighted(1 / len(sources), source) for source in sources]

    return TupleLosses(loss, bind, thresholds=1 if record.scorer else 0)


def stored_losses(
    losses: ArrayInput | None = None,
    *,
    train: ArrayInput | None = None,
    test: ArrayInput | None = None,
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

    >>> import genbound_jax as gb
    >>> masks = np.array([[0, 1], [1, 0]])
    >>> gb.estimate(masks, stored_losses(train=np.zeros((2, 2)), test=np.full((2, 2), 0.25))).gap
    0.25
    """
    declared = _range(loss_range, clip)
    if losses is not None and train is None and test is None:
        return _single("stored", lambda binding: column_source(losses, declared, binding))
    if losses is None and train is not None and test is not None:
        return _single("stored", lambda binding: role_source(train, test, declared, binding))
    raise ValueError("Give either losses by column, or both train and test losses by role.")


def mixture(*parts: tuple[float, TupleLosses]) -> TupleLosses:
    """A weighted mean of losses, of any m each. The weights must be fixed in advance, and sum to 1.

    >>> import genbound_jax as gb
    >>> right, wrong = stored_losses(np.zeros((2, 1, 2))), stored_losses(np.ones((2, 1, 2)))
    >>> gb.estimate(np.array([[0], [1]]), mixture((0.75, right), (0.25, wrong))).test_risk
    0.25
    """
    weights = [weight for weight, _ in parts]
    if not parts or min(weights) <= 0 or not math.isclose(sum(weights), 1, abs_tol=1e-9):
        raise ValueError(f"The weights of a mixture must be positive and sum to 1, but are {weights}.")

    def bind(binding: Binding) -> list[Weighted]:
        weighted = []
        for weight, losses in parts:
            weighted += [Weighted(weight * share, source) for share, source in losses.bind(binding)]
        if len({(source.loss_range.low, source.loss_range.high) for _, source in weighted}) > 1:
            raise ValueError("The losses of a mixture must share one range. Declare the same one for all.")
        return weighted

    name = " + ".join(f"{weight:g} {losses.name}" for weight, losses in parts)
    return TupleLosses(name, bind, sum(losses.thresholds for _, losses in parts))
