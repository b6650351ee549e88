"""The public ways to say which loss to measure. Nothing is computed until `estimate` has the masks."""

from __future__ import annotations

import dataclasses
import inspect
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike
from jaxtyping import PyTree

from genbound_jax.counting.source import LossRange, Source
from genbound_jax.losses.builtin import builtin
from genbound_jax.losses.computed import function_source
from genbound_jax.losses.masked_runs import MaskedRuns
from genbound_jax.losses.options import Distance, Options
from genbound_jax.losses.sources import Sources, builtin_sources
from genbound_jax.losses.stored import column_source, role_source
from genbound_jax.losses.where import Restricted, Where, users_condition
from genbound_jax.support.arrays import ArrayInput, check_count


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
    bind: Callable[[MaskedRuns], list[Weighted]] = dataclasses.field(repr=False)
    thresholds: int = 0


def _described(
    name: str,
    sources_of: Callable[[MaskedRuns], Sources],
    where: Where | None,
    labels: ArrayInput | None,
    thresholds: int = 0,
) -> TupleLosses:
    """The even mixture of some sources. Conditions apply to the last, which has the largest m."""
    if where is not None and not callable(where):
        raise ValueError(f"`where` must be a function of a tuple's labels, but is {where!r:.60}.")
    if where is not None and labels is None:
        raise ValueError("`where` is a function of a tuple's labels. Give `labels` too.")

    def bind(masked: MaskedRuns) -> list[Weighted]:
        sources, conditions = sources_of(masked)
        if where is not None:
            conditions.append(users_condition(where, labels, sources[-1].m, masked))
        if conditions:
            sources[-1] = Restricted(sources[-1], conditions, masked)
        return [Weighted(1 / len(sources), source) for source in sources]

    return TupleLosses(name, bind, thresholds)


def _takes_labels(loss: Callable[..., ArrayLike]) -> bool:
    try:
        inspect.signature(loss).bind(None, None)
    except TypeError:
        return False
    return True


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
    where: Where | None = None,
    thresholds: ArrayInput | None = None,
    loss_range: tuple[float, float] = (0.0, 1.0),
    clip: bool = False,
    distance: Distance | None = None,
    margin: float | None = None,
    k: int | None = None,
    temperature: float | None = None,
) -> TupleLosses:
    """A loss over m samples, applied to the outputs of every run.

    Args:
        loss: a built-in name, or a JAX function of one tuple. The function gets the m samples' outputs,
            stacked on a first axis, and their labels as a second argument if `labels` is given. With
            `where`, it need not take them.
        outputs: shape (k2, n, 2, ...) or (k1, k2, n, 2, ...), like the masks. For a function, a dict or
            tuple of such arrays will do.
        labels: shape (n, 2) or (k1, n, 2).
        m: the size of a tuple, where the loss does not fix it. For a loss with a gallery it is n by default.
        where: a JAX function from a tuple's m labels to whether it is valid. Risks are over valid ones.
        thresholds: one for each run. By default each is fitted on its run's training half.
        loss_range: the range of a function's values.
        clip: move values outside `loss_range` to its ends. By default they are an error.
        distance: how a built-in loss compares embeddings: "cosine" (the default), "euclidean" or "dot".
        margin: for "triplet_order" and "quadruplet_order", in units of the distance; 0 by default.
        k: for "recall_error" and "retrieval", how many of the nearest count as found; 1 by default.
        temperature: for "info_nce"; 0.07 by default.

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
    given = {"distance": distance, "margin": margin, "k": k, "temperature": temperature}
    if callable(loss):
        check_count("For a loss of your own, m", m, 1)
        name, own_m = getattr(loss, "__name__", "custom"), int(m or 0)
        Options.checked(name, (), **given)
        its_labels = labels if where is None or _takes_labels(loss) else None

        def own(masked: MaskedRuns) -> Sources:
            masked.check_m(own_m)
            return Sources([function_source(loss, outputs, its_labels, own_m, declared, masked)], [])

        return _described(name, own, where, labels)

    record = builtin(loss)
    options = Options.checked(loss, record.takes, **given)
    size = record.checked_m(m, options)
    if (declared.low, declared.high) != (0, 1):
        raise ValueError(f"The {loss} loss has a range of its own. Leave the loss range out.")
    if labels is None and record.reads != "views":
        raise ValueError(f"The {loss} loss needs labels, of shape (n, 2) or (k1, n, 2).")

    def sources(masked: MaskedRuns) -> Sources:
        bound_m = size or masked.n
        masked.check_m(bound_m)
        record.checked_m(bound_m, options)
        return builtin_sources(record, options, outputs, labels, bound_m, thresholds, masked)

    return _described(options.named(loss), sources, where, labels, thresholds=1 if record.scorer else 0)


def stored_losses(
    losses: ArrayInput | None = None,
    *,
    train: ArrayInput | None = None,
    test: ArrayInput | None = None,
    labels: ArrayInput | None = None,
    where: Where | None = None,
    loss_range: tuple[float, float] = (0.0, 1.0),
    clip: bool = False,
) -> TupleLosses:
    """Losses that you computed yourself. R below is the masks' (k2,) or (k1, k2).

    Args:
        losses: by column, for m = 1: shape R + (n, 2).
        train: by role, with `test`: shape R + (n,) x m. Entries with a repeated row are ignored.
        test: the same for the held-out half.
        labels: shape (n, 2) or (k1, n, 2), for `where`.
        where: as in `tuple_losses`. The entries of tuples that are not valid are ignored.
        loss_range: the range of the losses.
        clip: move values outside `loss_range` to its ends. By default they are an error.

    >>> import genbound_jax as gb
    >>> masks = np.array([[0, 1], [1, 0]])
    >>> gb.estimate(masks, stored_losses(train=np.zeros((2, 2)), test=np.full((2, 2), 0.25))).gap
    0.25
    """
    declared = _range(loss_range, clip)
    if (train is None) != (test is None) or (losses is None) == (train is None):
        raise ValueError("Give either losses by column, or both train and test losses by role.")

    def sources(masked: MaskedRuns) -> Sources:
        if losses is not None:
            source = column_source(losses, declared, masked)
        else:
            source = role_source(train, test, declared, masked)
        if where is None:  # Otherwise the pass over the tuples checks those that are valid.
            source.check()
        return Sources([source], [])

    return _described("stored", sources, where, labels)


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

    def bind(masked: MaskedRuns) -> list[Weighted]:
        weighted = []
        for weight, losses in parts:
            weighted += [Weighted(weight * share, source) for share, source in losses.bind(masked)]
        if len({(source.loss_range.low, source.loss_range.high) for _, source in weighted}) > 1:
            raise ValueError("The losses of a mixture must share one range. Declare the same one for all.")
        return weighted

    name = " + ".join(f"{weight:g} {losses.name}" for weight, losses in parts)
    return TupleLosses(name, bind, sum(losses.thresholds for _, losses in parts))
