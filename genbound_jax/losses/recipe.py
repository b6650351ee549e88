"""`TupleLosses`: a loss as a recipe, which becomes sources of losses once the runs are known."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import PyTree

from genbound_jax.counting.source import LossRange, Source
from genbound_jax.losses.binding import Binding, Given
from genbound_jax.losses.builtin import Builtin
from genbound_jax.losses.findings import Truth
from genbound_jax.losses.masked_runs import MaskedRuns
from genbound_jax.report import Note
from genbound_jax.support.arrays import ArrayInput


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
    notes: tuple[Note, ...]
    sound: Truth


def _are_same(first: object, second: object) -> bool:
    """A user's function equals one with the same code that reads the same values."""
    if first is second or not (callable(first) and callable(second)):
        return first == second
    from genbound_jax.training.digests import digest

    return digest(first) == digest(second)


def _difference(name: str, *values: object) -> str:
    first, second = ("a function" if callable(value) else value for value in values)
    return f"`{name}` (two different functions)" if first == second else f"`{name}` ({first} and {second})"


def _first_axis(outputs: PyTree[ArrayInput]) -> int:
    """The length of the first array. Dicts and tuples hold arrays, and a list is one."""
    if isinstance(outputs, Mapping | tuple):
        parts = list(outputs.values() if isinstance(outputs, Mapping) else outputs)
        return _first_axis(parts[0]) if parts and not np.isscalar(parts[0]) else len(parts)
    if isinstance(outputs, list):
        return len(outputs)
    shape: tuple[int, ...] = getattr(outputs, "shape", ())
    return shape[0] if len(shape) else 0


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TupleLosses(Given):
    """The losses of every tuple in every run, as a recipe: no array of them is ever formed.

    Attributes:
        name: the name that a report gives the loss.
        builtin: the record of a built-in loss.
        sources: on some runs, those whose even mixture is the loss.
        parts: in their place, the weights and losses of a mixture.
        thresholds: how many thresholds of each run the losses depend on.
        notes: what is known of the data beforehand.
    """

    name: str
    builtin: Builtin | None = None
    sources: Callable[[Binding], list[Source]] | None = None
    parts: tuple[tuple[float, TupleLosses], ...] = ()
    thresholds: int = 0
    notes: tuple[Note, ...] = ()

    def __repr__(self) -> str:
        return f"TupleLosses(name={self.name!r}, thresholds={self.thresholds})"

    @property
    def outputs(self) -> PyTree[ArrayInput]:
        """The arrays that the loss reads."""
        return self.output.values

    @property
    def samples(self) -> int:
        """The length of the first axis of the outputs, which for one model is its number of samples."""
        return _first_axis(self.outputs)

    @property
    def definition(self) -> dict[str, object]:
        """By name, all that defines the loss. A model's own outputs and thresholds are no part of it."""
        declared = self.loss_range or LossRange()
        found = {"loss": self.loss, "m": self.m, "where": self.where, **vars(self.options)}
        found |= {"loss_range": (declared.low, declared.high), "clip": bool(declared.clip)}
        found["weights"] = [weight for weight, _ in self.parts]
        for place, (_, part) in enumerate(self.parts, 1):
            found |= {f"{option} of part {place}": value for option, value in part.definition.items()}
        return found

    def differences(self, other: TupleLosses) -> list[str]:
        """In words, each thing in which another loss is defined differently. Of another loss, only that."""
        ours, theirs = self.definition, other.definition
        names = ours | theirs if _are_same(self.loss, other.loss) else ["loss"]
        values = {name: (ours.get(name), theirs.get(name)) for name in names}
        return [_difference(name, *both) for name, both in values.items() if not _are_same(*both)]

    def binding(self, masked: MaskedRuns) -> Binding:
        """What was given, on these runs. No output or label is read yet."""
        fewest = self.builtin.fewest(self.options) if self.builtin else 1
        return Binding(self, masked, self.m or max(masked.n, fewest))

    def bound_to(self, masked: MaskedRuns) -> BoundLoss:
        """The loss on these runs. Outputs and labels that do not suit it are refused."""
        if self.sources is None:
            return _mixed([(weight, part.bound_to(masked)) for weight, part in self.parts])
        binding = self.binding(masked)
        sources = self.sources(binding)
        parts = [Weighted(1 / len(sources), source) for source in sources]
        notes = (*masked.notes, *self.notes, *binding.notes)
        return BoundLoss(parts, binding.read_as, notes, masked.sound & binding.sound)

    def constant_risk(self, masked: MaskedRuns) -> float | None:
        """On the labels of these runs, the risk of the best constant output, if the loss's record has it."""
        risk = self.builtin.constant_risk if self.builtin else None
        return risk(self.binding(masked)) if risk else None


def _mixed(losses: list[tuple[float, BoundLoss]]) -> BoundLoss:
    parts = [Weighted(weight * share, source) for weight, loss in losses for share, source in loss.parts]
    if len({(source.loss_range.low, source.loss_range.high) for _, source in parts}) > 1:
        raise ValueError("The losses of a mixture must share one range. Declare the same one for all.")
    readings = dict.fromkeys(loss.outputs for _, loss in losses if loss.outputs)
    notes = dict.fromkeys(note for _, loss in losses for note in loss.notes)
    sound = functools.reduce(operator.and_, [loss.sound for _, loss in losses])
    return BoundLoss(parts, "; and as ".join(readings) or None, tuple(notes), sound)
