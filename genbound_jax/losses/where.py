"""`where`: a loss that counts only on the tuples whose labels meet a condition."""

from __future__ import annotations

import copy
import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int, Shaped

from genbound_jax import devices
from genbound_jax.counting.source import DeviceTuples, LossRange, Roles, Source, SpreadLosses, Validity
from genbound_jax.counting.tuples import Tuples
from genbound_jax.losses.computed import Computed, OfOneTuple
from genbound_jax.losses.halves import Halves, labels_by_role
from genbound_jax.losses.labels import as_written_numbers, listed
from genbound_jax.losses.masked_runs import MaskedRuns
from genbound_jax.support.arrays import AnyArray, is_text, is_traced, power_of_two, round_up

# From the labels of one tuple to whether it is valid.
Where = Callable[[Shaped[Array, "m ..."]], ArrayLike]

_MOST_LABELS = 2**23  # Held at once, in all trial tuples.
_MOST_TRIALS = 1024
_MOST_PLACES = 8
_SCREENED_LABELS = 2**21
_TRIALS, _TRIED_LABELS = 16, 256


class Condition(NamedTuple):
    """A function of a tuple's labels, with the labels in the form that it takes."""

    where: Where
    labels: Shaped[np.ndarray, "k1 n 2 *tags"]


def _holds(where: Where, labels: Shaped[Array, "m ..."]) -> Bool[Array, ""]:
    """The checked answer of a condition for one tuple."""
    try:
        answer = jnp.asarray(where(labels))
    except TypeError as error:  # Such as asking for the value of a tracer.
        raise ValueError(
            "`where` gets a tuple's labels as one JAX array with no value yet. Write it with &, | "
            f"and jax.numpy, in place of and, or, if and NumPy. It said: {str(error).splitlines()[0]}"
        ) from error
    if answer.shape or answer.dtype != bool:
        raise ValueError(
            f"`where` must return one boolean for a tuple, but gave {answer.dtype} of shape "
            f"{answer.shape}. Compare single labels, as in labels[0] == labels[1]."
        )
    return answer


@dataclasses.dataclass(frozen=True)
class _AllHold:
    """Whether one tuple meets every condition, each on its own labels."""

    functions: tuple[Where, ...]

    def __call__(self, labels: Sequence[Shaped[Array, "m *tags"]]) -> Bool[Array, ""]:
        answers = [_holds(where, own) for where, own in zip(self.functions, labels, strict=True)]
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
        self.by_first_row = loss.by_first_row
        all_hold = _AllHold(tuple(condition.where for condition in conditions))
        self._labels = [labels_by_role(condition.labels, masked) for condition in conditions]
        self._loss = loss
        self._valid = Computed(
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

    def with_roles(self, roles: Roles) -> Source | None:
        loss = self._loss.with_roles(roles)
        if loss is None:
            return None
        other = copy.copy(self)
        other._loss, other._valid = loss, self._valid.with_roles(roles)
        return other


def _tuples_with_each(count: int, m: int, width: int) -> Int[np.ndarray, "count trials m"]:
    """For each of `count` labels, tuples that hold it at some place, among others and copies of itself."""
    places = min(m, _MOST_PLACES)
    trials = 1 if m == 1 else int(np.clip(_MOST_LABELS // (count * m * width), places, _MOST_TRIALS))
    rng = np.random.default_rng(0)
    others = rng.integers(count, size=(trials, m), dtype=np.int32)
    is_itself = rng.random((trials, m)) < 1 / max(m, 3)
    is_itself[np.arange(trials), np.arange(trials) % places] = True
    return np.where(is_itself, np.arange(count, dtype=np.int32)[:, None, None], others)


def in_some_valid_tuple(
    where: Where, labels: Shaped[np.ndarray, "k1 n 2 ..."], m: int
) -> Bool[np.ndarray, "k1 n 2"]:
    """Which samples have a label that a valid tuple can hold.

    For m = 1 that is exact. For larger m, each label is tried in up to 1,024 tuples of the labels that occur.
    The answer only spares samples from checks: what is counted is decided for each tuple.
    """
    every = labels.reshape(-1, *labels.shape[3:])
    if is_traced(labels):
        distinct, inverse = every, np.arange(len(every))
    else:
        distinct, inverse = np.unique(every, return_inverse=True, axis=0 if every.ndim > 1 else None)
    trials = _tuples_with_each(len(distinct), m, distinct[0].size)
    with jax.ensure_compile_time_eval():
        answers = jax.vmap(jax.vmap(lambda one: _holds(where, one)))(distinct[trials])
    xp = jnp if is_traced(answers) else np
    return xp.asarray(answers).any(1)[inverse].reshape(labels.shape[:3])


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


def _as_meant(
    texts: Shaped[np.ndarray, "*shape"], ranks: Int[np.ndarray, "*shape"], *, is_ordered: bool
) -> Shaped[np.ndarray, "*shape"]:
    """Text labels such that Python compares them as the user means: by their order, or as numbers."""
    if not is_ordered:
        numbers = as_written_numbers(texts)
        return texts if numbers is None else numbers
    ordered = [_OrderedText(text) for text in texts.astype(str).ravel()]
    for text, rank in zip(ordered, ranks.ravel().tolist(), strict=True):
        text.rank = rank
    return np.array(ordered, object).reshape(texts.shape)


def try_on_host(
    where: Where,
    m: int,
    labels: Shaped[np.ndarray, "k1 n 2 *tags"],
    for_jax: Shaped[np.ndarray, "k1 n 2 *tags"],
    *,
    is_ordered: bool,
) -> None:
    """Finds two slips that JAX lets pass: a place past the end, and naming a label that became a rank."""
    given = labels.reshape(-1, *labels.shape[3:])
    passed = for_jax.reshape(given.shape)
    meant = _as_meant(given, passed, is_ordered=is_ordered) if is_text(given) else given
    for samples in _trial_tuples(given, m, every_label=for_jax is not labels):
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
