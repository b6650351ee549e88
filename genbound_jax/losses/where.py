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
from genbound_jax.counting.source import LossRange, Source, Validity
from genbound_jax.counting.tuples import Tuples
from genbound_jax.losses.computed import Computed, OfOneTuple
from genbound_jax.losses.halves import arrange, for_every_run
from genbound_jax.losses.labels import Labels, as_written_numbers, for_a_function, listed
from genbound_jax.losses.masked_runs import MaskedRuns
from genbound_jax.support.arrays import ArrayInput, is_text, is_traced, power_of_two, round_up

# From the m labels of one tuple to whether it is valid.
Where = Callable[[Shaped[Array, " m"]], ArrayLike]
_SCREENED_LABELS = 2**21
_TRIALS = 16


class Condition(NamedTuple):
    """A function of a tuple's labels, with the labels in the form that it takes.

    `is_custom` marks a user's function, which may depend on the order of a gallery.
    """

    where: Where
    labels: Labels
    is_custom: bool = False


@dataclasses.dataclass(frozen=True)
class _AllHold:
    """Whether one tuple meets every condition, each on its own labels."""

    functions: tuple[Where, ...]

    def __call__(self, labels: Sequence[Shaped[Array, " m"]]) -> Bool[Array, ""]:
        answers = []
        for where, own in zip(self.functions, labels, strict=True):
            try:
                answer = jnp.asarray(where(own))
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
            answers.append(answer)
        return functools.reduce(operator.and_, answers)


@dataclasses.dataclass(frozen=True)
class _ValidShare:
    """The share of all halves in which each tuple is valid. A row's labels in all halves lie side by side."""

    holds: _AllHold

    def __call__(
        self, labels: Sequence[Shaped[Array, "rows halves"]], tuples: Int[Array, "count m"]
    ) -> Shaped[Array, " count"]:
        def share(rows: Int[Array, " m"]) -> Shaped[Array, ""]:
            return jax.vmap(self.holds, 1)([each[rows] for each in labels]).mean()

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
        holds = _AllHold(tuple(condition.where for condition in conditions))
        by_run = [for_every_run(condition.labels, masked.k2) for condition in conditions]
        self._labels = arrange(by_run, None, masked)._replace(broken=None)
        self._loss = loss
        self._valid: Source = Computed(OfOneTuple(holds), self._labels, masked, loss.m, LossRange())
        self._screen = _ValidShare(holds)
        self.validity = Validity(self._valid, self._valid_shares)

    @functools.cached_property
    def _labels_by_row(self) -> list[Shaped[Array, "rows halves"]]:
        by_half = [labels.reshape(-1, labels.shape[-1]) for labels in self._labels.outputs]
        return devices.replicate([np.ascontiguousarray(labels.T) for labels in by_half])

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

    def losses(self, tuples: Int[np.ndarray, "devices lines width m"]) -> Shaped[Array, "devices ..."]:
        return devices.spread(_masked_item, None, (self._loss.losses(tuples), self._valid.losses(tuples)))

    def mixed(self) -> Source | None:
        loss, valid = self._loss.mixed(), self._valid.mixed()
        if loss is None or valid is None:
            return None
        mixed = copy.copy(self)
        mixed._loss, mixed._valid = loss, valid
        return mixed


def _try_on_host(where: Where, given: Labels, passed: Labels, m: int) -> None:
    """Finds two slips that JAX lets pass: a place past the end, and naming a label that became a rank."""
    numbers = as_written_numbers(given) if is_text(given) else None
    _, first_places = np.unique(given, return_index=True)
    rng = np.random.default_rng(0)
    trials = [rng.choice(first_places, m) for _ in range(_TRIALS)]
    if passed is not given:
        for place in first_places[:256]:  # Each label in the usual patterns: alone, and twice at the start.
            trials += [np.full(m, place), np.where(np.arange(m) < 2, place, rng.choice(first_places, m))]
    for places in trials:
        try:
            answer = bool(where(passed.ravel()[places]))
            on_labels = bool(where((given if numbers is None else numbers).ravel()[places]))
        except IndexError as error:
            raise ValueError(f"`where` gets m = {m} labels, but asks for more ({error}). Raise m.") from error
        except (TypeError, ValueError, AttributeError, OverflowError):
            return  # It needs a JAX array. Whatever else is wrong with it shows when it is traced.
        if answer != on_labels:
            raise ValueError(
                f"JAX cannot hold the labels {listed(given)}, so `where` gets their ranks, but it names "
                "their values. Give the labels as small numbers, and name those."
            )


def users_condition(where: Where, labels: ArrayInput, m: int, masked: MaskedRuns) -> Condition:
    """A user's `where`, on the labels as a user's loss gets them."""
    given = masked.labels(labels)
    passed = for_a_function(given, masked)
    if not masked.traced and not is_traced(given):
        _try_on_host(where, given, passed, m)
    return Condition(devices.fresh(where), passed, is_custom=True)
