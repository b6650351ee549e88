"""The public ways to say which loss to measure. Nothing is computed until `estimate` has the masks."""

from __future__ import annotations

import functools
import inspect
import math

import numpy as np
from jaxtyping import PyTree

from genbound_jax.counting.source import LossRange
from genbound_jax.losses.binding import TupleFunction
from genbound_jax.losses.builtin import builtin
from genbound_jax.losses.labels import checked_classes
from genbound_jax.losses.options import Distance, Options
from genbound_jax.losses.outputs import Output, check_kind, choose_output, named_output, names_for
from genbound_jax.losses.recipe import TupleLosses
from genbound_jax.losses.sources import builtin_sources, function_sources
from genbound_jax.losses.stored import stored_sources
from genbound_jax.losses.where import Where
from genbound_jax.reading.alignment import read_outputs
from genbound_jax.reading.labels import declared_order
from genbound_jax.support.arrays import ArrayInput, check_count


def loss_name(loss: str | TupleFunction) -> str:
    """The name of a loss for a reader. A function without a name of its own is "custom".

    >>> loss_name(functools.partial(pow, 2)), loss_name(lambda outputs: 0)
    ('pow', 'custom')
    """
    if isinstance(loss, str):
        return loss
    if isinstance(loss, functools.partial):
        return loss_name(loss.func)
    name = getattr(loss, "__name__", "")
    return name if name.isidentifier() else "custom"


def _accepts(signature: inspect.Signature, count: int) -> bool:
    try:
        signature.bind(*[None] * count)
    except TypeError:
        return False
    return True


def _gets_labels(function: TupleFunction, *, has_labels: bool) -> bool:
    """Whether a user's loss is called with labels. A second argument with a default such as 0.1 is a setting.

    >>> [_gets_labels(loss, has_labels=True) for loss in (lambda x, y=None: 0, lambda x, margin=0.1: 0)]
    [True, False]
    """
    try:
        signature = inspect.signature(function)
    except ValueError:  # Some compiled functions have none.
        return has_labels
    second = list(signature.parameters.values())[1:2]
    is_setting = any(each.default is not None and each.default is not each.empty for each in second)
    gets_labels = has_labels and _accepts(signature, 2) and not is_setting
    if not gets_labels and not _accepts(signature, 1):
        raise ValueError(
            "A loss of your own is called with a tuple's outputs, and with its labels if there are any. "
            f"The {loss_name(function)} loss takes {signature}. Give `labels`, or bind the others."
        )
    return gets_labels


def _check_where(where: Where | None, labels: ArrayInput | None) -> None:
    if where is not None and not callable(where):
        raise ValueError(f"`where` must be a function of a tuple's labels, but is {where!r:.60}.")
    if where is not None and labels is None:
        raise ValueError("`where` is a function of a tuple's labels. Give `labels` too.")


def _declared_range(loss_range: tuple[float, float] | None, clip: bool) -> LossRange:
    if loss_range is None:
        return LossRange(clip=clip)
    if np.shape(loss_range) != (2,):
        raise ValueError(f"loss_range must be a pair (low, high), but is {loss_range!r}.")
    return LossRange(float(loss_range[0]), float(loss_range[1]), clip)


def tuple_losses(
    loss: str | TupleFunction,
    outputs: PyTree[ArrayInput],
    labels: ArrayInput | None = None,
    *,
    output: str | None = None,
    classes: ArrayInput | None = None,
    m: int | None = None,
    where: Where | None = None,
    thresholds: ArrayInput | None = None,
    loss_range: tuple[float, float] | None = None,
    clip: bool = False,
    distance: Distance | None = None,
    margin: float | None = None,
    k: int | None = None,
    temperature: float | None = None,
) -> TupleLosses:
    """A loss over m samples, applied to the outputs of every run.

    Numbers without a name are probabilities if each sample's are at least 0 and sum to 1, or are all 0. They
    may have been rounded, or all be in per cent. They are logits if some are negative, or if most samples
    have a fraction above 1, unless many samples sum to 1 or to 100. Of two scores for each sample, a ranking
    loss takes the second probability, or the difference of the logits. A predicted label that no sample has
    is an error.

    A threshold is fitted on at most 65,536 training tuples, whatever `where` says. For "pair" and "clip"
    with Euclidean distances it is the largest distance that matches, and its sign is ignored.

    With `where`, the loss is counted as 0 on the other tuples. The risks and bounds are then divided by the
    report's `valid_share`, and the informations are not.

    Embeddings that lie close together and far from the origin are compared with more digits, which is
    slower. Under your own `jit` that cannot be detected, so centre such embeddings yourself.

    Args:
        loss: a built-in name, or a JAX function of one tuple. The function gets the m samples' outputs,
            stacked on a first axis, and their labels too if `labels` is given and it takes two arguments.
        outputs: shape (k2, n, 2, ...) or (k1, k2, n, 2, ...), like the masks, or (n, ...) for `certify`.
            A function also takes a dict or tuple of such arrays. A built-in loss takes a dict, and reads the
            entry that it needs: "logits", "probabilities", "predictions", "scores", "embeddings" or "losses".
        labels: shape (n, 2) or (k1, n, 2), or (n,) for `certify`. For a function, `where` and
            "squared_error", a further axis gives each sample a vector. A ranking loss follows the order of
            an ordered Categorical.
        output: what one array holds: "labels", "logits", "probabilities", "scores", "embeddings" or
            "losses". It is needed only where the numbers could be read in two ways. For a dict, it is the
            key to read.
        classes: the label of each column of the outputs, such as an estimator's `classes_`. By default the
            labels are the column numbers. With one score for two classes, the score is for the second.
            A function gets text labels as their column numbers.
        m: the size of a tuple, where the loss does not fix it. With a gallery, the default is all rows.
        where: a JAX function from a tuple's m labels to whether it is valid. Risks are over valid ones,
            and samples that it leaves out, such as those with the label -100, are not checked.
        thresholds: one for each run. By default each is fitted on its run's training half.
        loss_range: the range of a function's values; (0, 1) by default. "cross_entropy" and "squared_error"
            need one. Choose it before seeing the losses.
        clip: move values outside `loss_range` to its ends. By default they are an error.
        distance: how a built-in loss compares embeddings: "cosine" (the default), "euclidean" or "dot".
        margin: for "triplet_order" and "quadruplet_order", in units of the distance; 0 by default.
        k: for "recall_error" and "retrieval", how many of the nearest count as found; 1 by default.
        temperature: for "info_nce"; 0.07 by default.

    Returns:
        A description of the losses, for `estimate` or `certify`. Nothing is computed yet.

    >>> import genbound_jax as gb
    >>> masks = gb.draw_design(0, pool_size=20, n=10, k1=1, k2=4).masks
    >>> labels = np.arange(20).reshape(10, 2)
    >>> perfect = np.broadcast_to(labels, (1, 4, 10, 2))
    >>> gb.estimate(masks, tuple_losses("auc", perfect, labels)).test_risk
    0.0
    """
    declared = _declared_range(loss_range, clip)
    _check_where(where, labels)
    outputs, labels, index = read_outputs(outputs, labels)
    classes = checked_classes(classes)
    if thresholds is not None and (callable(loss) or not builtin(loss).scorer):
        raise ValueError("This loss has no threshold. Leave thresholds out.")
    asked = {"distance": distance, "margin": margin, "k": k, "temperature": temperature}
    on_samples = functools.partial(
        TupleLosses, loss=loss, labels=labels, index=index, classes=classes, where=where
    )
    if callable(loss):
        check_count("For a loss of your own, m", m, 1)
        Options.checked(loss_name(loss), (), **asked)
        chosen = Output(outputs) if output is None else named_output(outputs, output)
        gets_labels = _gets_labels(loss, has_labels=labels is not None)
        sources = functools.partial(function_sources, loss, gets_labels=gets_labels)
        size = int(m or 0)
        return on_samples(name=loss_name(loss), output=chosen, m=size, loss_range=declared, sources=sources)

    record = builtin(loss)
    options = Options.checked(loss, record.takes, **asked)
    if not record.takes_range and (declared.low, declared.high) != (0, 1):
        raise ValueError(f"The {loss} loss has a range of its own. Leave the loss range out.")
    m = record.checked_m(m, options)
    class_count = None if classes is None else len(classes)
    wanted = names_for(record.reads, class_count, ordered=declared_order(labels) is not None)
    chosen = choose_output(outputs, loss, wanted) if output is None else named_output(outputs, output)
    check_kind(chosen, loss, record.reads)
    if labels is None and record.needs_labels:
        raise ValueError(f"The {loss} loss needs labels, one for each sample. Give `labels`.")
    return on_samples(
        name=options.named(loss),
        output=chosen,
        m=m,
        loss_range=None if record.unbounded and loss_range is None else declared,
        options=options,
        own_thresholds=thresholds,
        thresholds=1 if record.scorer else 0,
        builtin=record,
        sources=functools.partial(builtin_sources, record),
    )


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

    Returns:
        A description of the losses, for `estimate` or `certify`.

    >>> import genbound_jax as gb
    >>> masks = np.array([[0, 1], [1, 0]])
    >>> gb.estimate(masks, stored_losses(train=np.zeros((2, 2)), test=np.full((2, 2), 0.25))).gap
    0.25
    """
    declared = _declared_range(loss_range, clip)
    if (train is None) != (test is None) or (losses is None) == (train is None):
        raise ValueError("Give either losses by column, or both train and test losses by role.")
    _check_where(where, labels)
    arrays, labels, index = read_outputs((train, test) if losses is None else losses, labels)
    return TupleLosses(
        name="stored",
        loss="stored",
        output=Output(arrays),
        labels=labels,
        index=index,
        where=where,
        loss_range=declared,
        sources=functools.partial(stored_sources, by_role=losses is None),
    )


def mixture(*parts: tuple[float, TupleLosses]) -> TupleLosses:
    """A weighted mean of losses, of any m each.

    Args:
        *parts: pairs (weight, losses). The weights must be fixed in advance, be positive and sum to 1, and
            the losses must share one range.

    Returns:
        A description of the mean, whose risks and informations are the same means of those of the parts.

    >>> import genbound_jax as gb
    >>> right, wrong = stored_losses(np.zeros((2, 1, 2))), stored_losses(np.ones((2, 1, 2)))
    >>> gb.estimate(np.array([[0], [1]]), mixture((0.75, right), (0.25, wrong))).test_risk
    0.25
    """
    weights = [weight for weight, _ in parts]
    if not parts or min(weights) <= 0 or not math.isclose(sum(weights), 1, abs_tol=1e-9):
        raise ValueError(f"The weights of a mixture must be positive and sum to 1, but are {weights}.")

    name = " + ".join(f"{weight:g} {losses.name}" for weight, losses in parts)
    thresholds = sum(losses.thresholds for _, losses in parts)
    _, first = parts[0]
    for _, losses in parts:
        if first.index is not None and losses.index is not None and not first.index.equals(losses.index):
            raise ValueError(
                "The losses of a mixture must be on the same samples in one order, but their indexes differ. "
                "Give all of them the same labels, or put their rows in one order with `.loc`."
            )
    return TupleLosses(
        name=name,
        loss="a mixture",
        output=first.output,
        index=first.index,
        parts=parts,
        thresholds=thresholds,
    )
