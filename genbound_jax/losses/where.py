"""`where`: a loss that counts only on the tuples whose labels meet a condition."""

from __future__ import annotations

import copy
import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Int, Shaped

from genbound_jax import devices
from genbound_jax.counting.source import DeviceTuples, LossRange, Source, SpreadLosses, Validity
from genbound_jax.counting.tuples import Tuples
from genbound_jax.losses.computed import Computed, OfOneTuple
from genbound_jax.losses.halves import Halves, labels_by_role
from genbound_jax.losses.labels import Labelling, as_written_numbers, listed
from genbound_jax.losses.left_out import Where, holds
from genbound_jax.losses.masked_runs import MaskedRuns
from genbound_jax.support.arrays import AnyArray, is_text, is_traced, power_of_two, round_up

_SCREENED_LABELS = 2**21
_TRIALS, _TRIED_LABELS = 16, 256


class Condition(NamedTuple):
    """A function of a tuple's labels, with the labels in the form that it takes.

    `is_custom` marks a user's function, which may depend on the order of a gallery.
    """

    where: Where
    labels: Shaped[np.ndarray, "k1 n 2 *tags"]
    is_custom: bool = False


@dataclasses.dataclass(frozen=True)
class _AllHold:
    """Whether one tuple meets every condition, each on its own labels."""

    functions: tuple[Where, ...]

    def __call__(self, labels: Sequence[Shaped[Array, "m *tags"]]) -> Bool[Array, ""]:
        answers = [holds(where, own) for where, own in zip(self.functions, labels, strict=True)]
        return functools.reduce(operator.and_, answers)


@dataclasses.dataclass(frozen=True)
class _ValidShare:
    """The share of all halves in which each tuple is valid. A row's labels in all halves lie side by side."""

    all_hold: _AllHold

    def __call__(
        self, labels: Sequence[Shaped[Array, "rows halves *tags"]], tuples: Int[Array, "count m"]
    ) -> Shaped[Array, " count"]:
        def share(rows: Int[Array, " m"]) -> Shaped[Array, ""]:
            return jax.vmap(self.all_hold, 1)([each[rows] for each in labels]).mean()

        return jax.vmap(share)(tuples)


def _masked(losses: Shaped[Array, "*shape"], valid: Bool[Array, "*shape"]) -> Shaped[Array, "*shape"]:
    return jnp.where(valid, losses, jnp.zeros_like(losses))


def _masked_item(_: None, item: tuple[Array, Array]) -> Array:
    return _masked(*item)


class Restricted(Source):
    """A loss, and 0 on the tuples that are not valid."""

    def __init__(self, loss: Source, conditions: Sequence[Condition], masked: MaskedRuns) -> None:
        super().__init__(masked.masks.shape, loss.m, loss.loss_range)
        self.cost, self.diverged, self.predictions = loss.cost, loss.diverged, loss.predictions
        is_custom = any(condition.is_custom for condition in conditions)
        self.by_first_row = loss.by_first_row and not is_custom
        all_hold = _AllHold(tuple(condition.where for condition in conditions))
        self._labels = [labels_by_role(condition.labels, masked) for condition in conditions]
        self._loss = loss
        self._valid: Source = Computed(
            OfOneTuple(all_hold), Halves(self._labels, None, None), masked, loss.m, LossRange()
        )
        self._screen = _ValidShare(all_hold)
        self.validity = Validity(self._valid, self._valid_shares)

    @functools.cached_property
    def _labels_by_row(self) -> list[Shaped[AnyArray, "rows halves *tags"]]:
        by_half = [labels.reshape(-1, *labels.shape[2:]) for labels in self._labels]
        return devices.replicate([np.ascontiguousarray(labels.swapaxes(0, 1)) for labels in by_half])

    def _valid_shares(self, tuples: Tuples) -> Shaped[np.ndarray, " count"]:
        size = power_of_two(_SCREENED_LABELS / (2 * self.k1 * self.k2 * self.m))
        step = jax.device_count() * size
        padded = np.resize(tuples, (round_up(len(tuples), step), self.m))
        batches = padded.reshape(-1, jax.device_count(), size, self.m)
        shares = [devices.spread(self._screen, self._labels_by_row, batch) for batch in batches]
        return np.concatenate(devices.to_host(shares), None)[: len(tuples)]

    def traced(self) -> Partial:
        losses, valid = self._loss.traced(), self._valid.traced()
        return Partial(lambda tuples: _masked(losses(tuples), valid(tuples)))

    def losses(self, tuples: DeviceTuples) -> SpreadLosses:
        return self.losses_and_validity(tuples)[0]

    def losses_and_validity(self, tuples: DeviceTuples) -> tuple[SpreadLosses, SpreadLosses]:
        valid = self._valid.losses(tuples)
        return devices.spread(_masked_item, None, (self._loss.losses(tuples), valid)), valid

    def _on(self, loss: Source | None, valid: Source | None) -> Self | None:
        """The same risk on another arrangement of the samples, if both of its parts have one."""
        if loss is None or valid is None:
            return None
        other = copy.copy(self)
        other._loss, other._valid = loss, valid
        return other

    def mixed(self) -> Source | None:
        return self._on(self._loss.mixed(), self._valid.mixed())

    def crossed(self) -> Source | None:
        return self._on(self._loss.crossed(), self._valid.crossed())


def _trial_tuples(given: Shaped[np.ndarray, "samples ..."], m: int, *, every_label: bool) -> Tuples:
    """Random tuples of the distinct labels. `every_label` adds each one alone, and twice at the start."""
    _, distinct = np.unique(given, return_index=True, axis=0 if given.ndim > 1 else None)
    rng = np.random.default_rng(0)
    trials = rng.choice(distinct, (_TRIALS, m))
    if not every_label:
        return trials
    alone = distinct[:_TRIED_LABELS, None].repeat(m, 1)
    twice = np.where(np.arange(m) < 2, alone, rng.choice(distinct, alone.shape))
    return np.concatenate([trials, alone, twice])


class _OrderedText(str):
    """A label that equals its text, and is larger or smaller by its declared rank."""

    rank: int

    def __lt__(self, other: str) -> bool:
        return isinstance(other, _OrderedText) and self.rank < other.rank

    def __le__(self, other: str) -> bool:
        return self == other or self < other

    def __gt__(self, other: str) -> bool:
        return not self <= other

    def __ge__(self, other: str) -> bool:
        return not self < other


def _as_meant(given: Shaped[np.ndarray, "*shape"], labelling: Labelling) -> Shaped[np.ndarray, "*shape"]:
    """The labels such that Python compares them as the user means: by their order, or as numbers."""
    if not is_text(given):
        return given
    if labelling.is_ordered:
        texts = [_OrderedText(text) for text in given.astype(str).ravel()]
        for text, rank in zip(texts, labelling.rank(given).ravel().tolist(), strict=True):
            text.rank = rank
        return np.array(texts, object).reshape(given.shape)
    numbers = as_written_numbers(given)
    return given if numbers is None else numbers


def _try_on_host(where: Where, labelling: Labelling, m: int) -> None:
    """Finds two slips that JAX lets pass: a place past the end, and naming a label that became a rank."""
    were_coded = labelling.for_a_function is not labelling.values
    given = labelling.values.reshape(-1, *labelling.values.shape[3:])
    passed = labelling.for_a_function.reshape(given.shape)
    meant = _as_meant(given, labelling)
    for samples in _trial_tuples(given, m, every_label=were_coded):
        try:
            answer = bool(where(passed[samples]))
            meant_answer = bool(where(meant[samples]))
        except IndexError as error:
            raise ValueError(
                f"`where` gets labels of shape {passed[samples].shape} for a tuple of m = {m}, but asks for "
                f"more ({error}). Raise m."
            ) from error
        except (TypeError, ValueError, AttributeError, OverflowError):
            return  # It needs a JAX array. Whatever else is wrong with it shows when it is traced.
        if answer != meant_answer:
            raise ValueError(
                f"JAX cannot hold the labels {listed(given)}, so `where` gets their ranks, but it names "
                "their values. Give the labels as small numbers, and name those."
            )


def users_conditions(labelling: Labelling | None, masked: MaskedRuns) -> tuple[Condition, ...]:
    """A user's `where`, if there is one, on the labels as a user's loss gets them."""
    if labelling is None or labelling.where is None:
        return ()
    if not masked.traced and not is_traced(labelling.values):
        _try_on_host(labelling.where, labelling, labelling.m)
    return (Condition(devices.fresh(labelling.where), labelling.for_a_function, is_custom=True),)
