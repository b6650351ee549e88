"""The public ways to say which loss to measure. Nothing is computed until `estimate` has the masks."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple, ParamSpec, cast

import numpy as np
from jaxtyping import PyTree, Shaped

from genbound_jax.counting.source import LossRange, Source
from genbound_jax.losses.builtin import Builtin, builtin
from genbound_jax.losses.computed import function_source
from genbound_jax.losses.definition import (
    Definition,
    TupleFunction,
    UsersFunction,
    accepts,
    differences,
    loss_name,
    takes_labels,
)
from genbound_jax.losses.findings import Findings, Truth
from genbound_jax.losses.labels import Labelling, check_needs, checked_classes, classes_in_header
from genbound_jax.losses.left_out import Where
from genbound_jax.losses.masked_runs import MaskedRuns, OneModel
from genbound_jax.losses.options import Distance, Options
from genbound_jax.losses.outputs import check_kind, choose_output, named_output, names_for
from genbound_jax.losses.sources import BuiltinCall, Part, Sources, builtin_sources
from genbound_jax.losses.stored import column_source, role_source
from genbound_jax.losses.survey import note_ties
from genbound_jax.losses.where import Restricted, users_conditions
from genbound_jax.reading.alignment import read_outputs
from genbound_jax.reading.labels import declared_order
from genbound_jax.report import Note
from genbound_jax.support.arrays import ArrayInput, check_count, ranks

if TYPE_CHECKING:
    import pandas

_Arguments = ParamSpec("_Arguments")


class Weighted(NamedTuple):
    """One part of a mixture."""

    weight: float
    source: Source


class BoundLoss(NamedTuple):
    """A loss on given runs.

    Attributes:
        parts: the sources of the loss, with their weights.
        outputs: in a few words, how the outputs were read. It is None for stored losses and a function.
        notes: what a reader of the result should know about the runs, the outputs and the labels.
        sound: false if traced values fail a requirement, where others would have been refused.
    """

    parts: list[Weighted]
    outputs: str | None
    notes: tuple[Note, ...] = ()
    sound: Truth = True


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Given:
    """What the user gave about the samples, with the rows of outputs and labels in one order.

    Attributes:
        outputs: those that the loss reads, or stored losses.
        labels: as the user gave them, if any.
        index: the names of their rows, if either came from pandas.
        where: the user's own condition, if any.
        classes: the label of each column of the outputs, if they were named.
    """

    outputs: PyTree[ArrayInput]
    labels: ArrayInput | None = None
    index: pandas.Index | None = None
    where: Where | None = None
    classes: Shaped[np.ndarray, " classes"] | None = None

    @property
    def samples(self) -> int:
        """The length of the first axis of the outputs, which for one model is its number of samples."""
        return _first_axis(self.outputs)

    def labelling(self, masked: MaskedRuns, m: int, findings: Findings, *, is_read: bool) -> Labelling | None:
        """The labels on these runs, if they are read by the loss or by `where`."""
        if self.labels is None or not (is_read or self.where):
            return None
        return Labelling(self.labels, masked, m, self.classes, self.where, findings=findings)


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TupleLosses(_Given):
    """The losses of every tuple in every run, as a recipe: no array of them is ever formed.

    Attributes:
        name: the name that a report gives the loss.
        recipe: from the runs to the loss on them, which `bound_to` follows.
        definition: the loss and its options, by name.
        thresholds: how many thresholds of each run the losses depend on.
        call: for a built-in loss, all that it was given.
        origin: the user's call, which `estimate_grid` repeats at each point.
    """

    name: str
    recipe: Callable[[MaskedRuns, Findings], BoundLoss]
    definition: Definition
    thresholds: int = 0
    call: BuiltinCall | None = None
    origin: functools.partial[TupleLosses] | None = None

    def __repr__(self) -> str:
        return f"TupleLosses(name={self.name!r}, thresholds={self.thresholds})"

    @property
    def builtin(self) -> Builtin | None:
        """The record of a built-in loss. It is None for a function, stored losses and a mixture."""
        return self.call.loss if self.call else None

    def bound_to(self, masked: MaskedRuns) -> BoundLoss:
        """The loss on these runs. Outputs and labels that do not suit it are refused."""
        findings = Findings()
        bound = self.recipe(masked, findings)
        return bound._replace(notes=(*masked.notes, *findings.notes), sound=masked.sound & findings.sound)

    def differences(self, other: TupleLosses) -> list[str]:
        """In words, each thing in which another loss is defined differently. Thresholds are a model's own."""
        return differences(self.definition, other.definition)


def _recording_its_call(describe: Callable[_Arguments, TupleLosses]) -> Callable[_Arguments, TupleLosses]:
    @functools.wraps(describe)
    def recorded(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> TupleLosses:
        origin = functools.partial(describe, *arguments, **keywords)
        return dataclasses.replace(origin(), origin=origin)

    return recorded


def _first_axis(outputs: PyTree[ArrayInput]) -> int:
    """The length of the first array. Dicts and tuples hold arrays, and a list is one."""
    if isinstance(outputs, Mapping | tuple):
        parts = list(outputs.values() if isinstance(outputs, Mapping) else outputs)
        return _first_axis(parts[0]) if parts and not np.isscalar(parts[0]) else len(parts)
    if isinstance(outputs, list):
        return len(outputs)
    shape: tuple[int, ...] = getattr(outputs, "shape", ())
    return shape[0] if len(shape) else 0


def _given(
    outputs: PyTree[ArrayInput], labels: ArrayInput | None, where: Where | None, classes: ArrayInput | None
) -> _Given:
    if where is not None and not callable(where):
        raise ValueError(f"`where` must be a function of a tuple's labels, but is {where!r:.60}.")
    if where is not None and labels is None:
        raise ValueError("`where` is a function of a tuple's labels. Give `labels` too.")
    return _Given(*read_outputs(outputs, labels), where, checked_classes(classes))


def _weighted(
    found: Sources, labelling: Labelling | None, masked: MaskedRuns, findings: Findings
) -> BoundLoss:
    """The even mixture of some sources. The user's condition applies to those with the largest m."""
    m = max(part.source.m for part in found.parts)
    own = users_conditions(labelling, masked)
    weighted = []
    for source, conditions, ties in found.parts:
        if source.m == m:
            conditions = (*conditions, *own)
        if conditions:
            source = Restricted(source, conditions, masked)
        if ties:
            lenient = Restricted(ties.lenient, conditions, masked) if conditions else ties.lenient
            note_ties(source, ties._replace(lenient=lenient), findings)
        weighted.append(Weighted(1 / len(found.parts), source))
    return BoundLoss(weighted, found.outputs)


def _declared_range(loss_range: tuple[float, float] | None, clip: bool) -> LossRange:
    if loss_range is None:
        return LossRange(clip=clip)
    if np.shape(loss_range) != (2,):
        raise ValueError(f"loss_range must be a pair (low, high), but is {loss_range!r}.")
    return LossRange(float(loss_range[0]), float(loss_range[1]), clip)


def _definition(
    loss: str | TupleFunction, m: int | None, where: Where | None, declared: LossRange
) -> Definition:
    return {
        "loss": UsersFunction(loss) if callable(loss) else loss,
        "m": m,
        "where": UsersFunction(where) if where else None,
        "loss_range": (declared.low, declared.high),
        "clip": bool(declared.clip),
    }


def _function_losses(function: TupleFunction, given: _Given, m: int, declared: LossRange) -> TupleLosses:
    name = loss_name(function)
    gets_labels = given.labels is not None and takes_labels(function)
    if not gets_labels and not accepts(function, 1):
        raise ValueError(
            f"A loss of your own is called with a tuple's outputs, and with its labels if there are any. "
            f"The {name} loss takes {inspect.signature(function)}. Give `labels`, or bind the others."
        )

    def recipe(masked: MaskedRuns, findings: Findings) -> BoundLoss:
        masked.check_m(m)
        labelling = given.labelling(masked, m, findings, is_read=gets_labels)
        labels = labelling.for_a_loss() if labelling and gets_labels else None
        source = function_source(function, given.outputs, labels, m, declared, masked)
        return _weighted(Sources([Part(source)]), labelling, masked, findings)

    definition = _definition(function, m, given.where, declared)
    return TupleLosses(**vars(given), name=name, recipe=recipe, definition=definition)


def _builtin_losses(call: BuiltinCall, given: _Given, m: int | None) -> TupleLosses:
    """An m of None stands for all rows."""
    record = call.loss
    if given.labels is None and record.needs_labels:
        raise ValueError(f"The {record.name} loss needs labels, one for each sample. Give `labels`.")

    def recipe(masked: MaskedRuns, findings: Findings) -> BoundLoss:
        size = m or max(masked.n, record.fewest(call.options))
        masked.check_m(size)
        labelling = given.labelling(masked, size, findings, is_read=record.needs_labels)
        # Over many runs, the columns of a single table are the samples.
        has_header = isinstance(masked, OneModel) or isinstance(given.outputs, list)
        has_columns = record.reads in ("classes", "chances", "scores")
        if labelling and has_header and has_columns and given.classes is None:
            labelling.classes = classes_in_header(given.outputs, labelling.values)
        sources = builtin_sources(call, labelling, size, masked, findings)
        return _weighted(sources, labelling, masked, findings)

    definition = _definition(record.name, m, given.where, call.loss_range or LossRange())
    options = {name: getattr(call.options, name) for name in record.takes}
    return TupleLosses(
        **vars(given),
        name=call.options.named(record.name),
        recipe=recipe,
        definition={**definition, **options},
        thresholds=1 if record.scorer else 0,
        call=call,
    )


@_recording_its_call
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
    given = _given(outputs, labels, where, classes)
    if thresholds is not None and (callable(loss) or not builtin(loss).scorer):
        raise ValueError("This loss has no threshold. Leave thresholds out.")
    asked = {"distance": distance, "margin": margin, "k": k, "temperature": temperature}
    if callable(loss):
        check_count("For a loss of your own, m", m, 1)
        Options.checked(loss_name(loss), (), **asked)
        if output is not None:
            given = dataclasses.replace(given, outputs=named_output(given.outputs, output).values)
        return _function_losses(loss, given, int(m or 0), declared)

    record = builtin(loss)
    options = Options.checked(loss, record.takes, **asked)
    if not record.takes_range and (declared.low, declared.high) != (0, 1):
        raise ValueError(f"The {loss} loss has a range of its own. Leave the loss range out.")
    size = record.checked_m(m, options)
    class_count = None if given.classes is None else len(given.classes)
    wanted = names_for(record.reads, class_count, ordered=declared_order(labels) is not None)
    chosen = (
        choose_output(given.outputs, loss, wanted) if output is None else named_output(given.outputs, output)
    )
    check_kind(chosen, loss, record.reads)
    lacks_range = record.unbounded and loss_range is None
    call = BuiltinCall(record, options, chosen, thresholds, None if lacks_range else declared)
    return _builtin_losses(call, dataclasses.replace(given, outputs=chosen.values), size)


def check_labels(losses: TupleLosses, masked: MaskedRuns) -> None:
    """Refuses a size of tuples, a condition or labels with which a loss fails, whatever its outputs."""
    call = losses.call
    m = cast("int | None", losses.definition["m"]) or max(
        masked.n, call.loss.fewest(call.options) if call else 1
    )
    masked.check_m(m)
    labelling = losses.labelling(masked, m, Findings(), is_read=bool(call and call.loss.needs_labels))
    users_conditions(labelling, masked)
    if not (labelling and call and call.loss.needs_labels):
        return
    if call.loss.reads == "values":
        labelling.check_padding()
        return
    codes = ranks(labelling.single(call.loss.name))
    if call.loss.needs and call.thresholds is None:
        check_needs(call.loss.name, call.loss.needs, m, codes, masked, labelling.findings)


@_recording_its_call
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
    given = _given((train, test) if losses is None else losses, labels, where, None)

    def recipe(masked: MaskedRuns, findings: Findings) -> BoundLoss:
        source = (role_source if losses is None else column_source)(given.outputs, declared, masked)
        if where is None:  # Otherwise the pass over the tuples checks the losses of those that are valid.
            source.check()
        labelling = given.labelling(masked, source.m, findings, is_read=False)
        return _weighted(Sources([Part(source)]), labelling, masked, findings)

    definition = _definition("stored", None, where, declared)
    return TupleLosses(**vars(given), name="stored", recipe=recipe, definition=definition)


@_recording_its_call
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

    def recipe(masked: MaskedRuns, findings: Findings) -> BoundLoss:
        weighted, readings = [], []
        for weight, losses in parts:
            own, outputs, *_ = losses.recipe(masked, findings)
            weighted += [Weighted(weight * share, source) for share, source in own]
            readings += [outputs] if outputs and outputs not in readings else []
        if len({(source.loss_range.low, source.loss_range.high) for _, source in weighted}) > 1:
            raise ValueError("The losses of a mixture must share one range. Declare the same one for all.")
        return BoundLoss(weighted, "; and as ".join(readings) or None)

    name = " + ".join(f"{weight:g} {losses.name}" for weight, losses in parts)
    thresholds = sum(losses.thresholds for _, losses in parts)
    _, first = parts[0]
    for _, losses in parts:
        if first.index is not None and losses.index is not None and not first.index.equals(losses.index):
            raise ValueError(
                "The losses of a mixture must be on the same samples in one order, but their indexes differ. "
                "Give all of them the same labels, or put their rows in one order with `.loc`."
            )
    definition: dict[str, object] = {"loss": "a mixture", "weights": weights}
    for place, (_, losses) in enumerate(parts, 1):
        definition |= {f"{option} of part {place}": value for option, value in losses.definition.items()}
    return TupleLosses(
        first.outputs,
        index=first.index,
        name=name,
        recipe=recipe,
        definition=definition,
        thresholds=thresholds,
    )
