"""Losses that are already in arrays."""

from __future__ import annotations

import itertools

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Bool, Int, Shaped

from genbound_jax.core.numerics import Values
from genbound_jax.counting.source import LossRange, Source
from genbound_jax.losses.binding import Binding
from genbound_jax.losses.masked_runs import MaskedRuns, OneModel
from genbound_jax.support.arrays import AnyArray, ArrayInput, as_numbers, is_traced, namespace
from genbound_jax.support.precision import check_survives

# The loss of every tuple of one half, with an axis of n rows for each of its m places.
HalfLosses = Shaped[np.ndarray, "k1 k2 *rows"]


def _distinct_rows(n: int, m: int) -> Bool[np.ndarray, "*rows"]:
    """Which entries of an array with m axes of n rows are tuples, with no row twice."""
    distinct = np.ones((n,) * m, bool)
    for one, other in itertools.combinations(np.ix_(*[np.arange(n)] * m), 2):
        distinct &= one != other
    return distinct


def _at(losses: Values, tuples: Int[AnyArray, "*tile m"]) -> Values:
    """The losses of some tuples, with shape (runs, *tile)."""
    values = losses[:, :, *namespace(tuples).moveaxis(tuples, -1, 0)]
    return values.reshape(-1, *values.shape[2:])


class Stored(Source):
    """Losses by role. They stay where they are, in memory or on disk, and are read a tile at a time.

    Numbers that are all at the ends of the range are counted as booleans, which is faster. `keeps_type`
    forbids that, for a certificate, whose formula follows the type and must not depend on the values.
    """

    def __init__(
        self, train: HalfLosses, test: HalfLosses, loss_range: LossRange, *, keeps_type: bool = False
    ) -> None:
        super().__init__(train.shape[:3], train.ndim - 2, loss_range)
        self._train, self._test = train, test
        self._keeps_type, self._only_ends = keeps_type, False

    def check(self) -> None:
        """Refuses losses outside the range. Traced ones are left to the pass over the tuples."""
        if not is_traced(self._train, self._test):
            only_ends = self._check(self._train) & self._check(self._test)
            self._only_ends = only_ends and not self._keeps_type

    def _check(self, losses: HalfLosses) -> bool:
        """Refuses losses outside the range, and says whether all of them are at its ends."""
        declared, distinct = self.loss_range, _distinct_rows(self.n, self.m)
        step = max(2**22 // distinct.size, 1)
        only_ends = True
        for supersample, start in itertools.product(range(self.k1), range(0, self.k2, step)):
            runs = losses[supersample, start : start + step]
            at_an_end = declared.is_end(runs, declared.low) | declared.is_end(runs, declared.high)
            has_others = (~at_an_end & distinct).reshape(len(runs), -1).any(1)
            for run in np.flatnonzero(has_others):
                unit = declared.to_unit(runs[run][distinct])
                declared.check(unit.min(), unit.max(), f" in run {start + run} of supersample {supersample}")
                only_ends = False
        return only_ends

    def _rescaled(self, losses: Values) -> Values:
        """The losses on the scale of [0, 1], as booleans or in 32 bits."""
        if self._only_ends:
            return self.loss_range.is_end(losses, self.loss_range.high)
        unit = self.loss_range.to_unit(losses)
        if is_traced(unit) or unit.dtype == bool:
            return unit
        with np.errstate(over="ignore"):
            return unit.astype(np.float32)

    def traced(self) -> Partial:
        train, test = jnp.asarray(self._rescaled(self._train)), jnp.asarray(self._rescaled(self._test))
        return Partial(lambda tuples: jnp.stack([_at(train, tuples), _at(test, tuples)], 1))

    def losses(self, tuples: Int[np.ndarray, "devices lines width m"]) -> Shaped[np.ndarray, "devices ..."]:
        by_role = [self._rescaled(_at(losses, tuples)) for losses in (self._train, self._test)]
        return np.moveaxis(np.stack(by_role, 1), 2, 0)


def from_columns(losses: Shaped[AnyArray, "k1 k2 n 2"], masked: MaskedRuns, loss_range: LossRange) -> Stored:
    """Pointwise losses of both samples of each row."""
    xp = namespace(losses, masked.masks)
    if is_traced(masked.masks) and not is_traced(losses):
        check_survives(np.asarray(losses), "losses")
    first, second = losses[..., 0], losses[..., 1]
    train = xp.where(masked.masks, second, first)
    test = xp.where(masked.masks, first, second)
    return Stored(train, test, loss_range, keeps_type=isinstance(masked, OneModel))


def _by_column(losses: ArrayInput, loss_range: LossRange, masked: MaskedRuns) -> Stored:
    """A user's losses by column."""
    array = as_numbers(losses, "losses")
    columns = masked.by_column(array, "losses")
    if columns.ndim != 4:
        raise ValueError(
            f"losses has shape {array.shape}, but by column it is one number a sample. "
            "For m > 1 give train_losses and test_losses."
        )
    return from_columns(columns, masked, loss_range)


def _by_role(by_role: tuple[ArrayInput, ArrayInput], loss_range: LossRange, masked: MaskedRuns) -> Stored:
    """A user's losses of every tuple on the training half and on the held-out half."""
    if masked.unpaired or isinstance(masked, OneModel):
        raise ValueError(
            "Without pairs of samples there is one loss a sample. Give those as losses, not by role."
        )
    train, test = map(as_numbers, by_role, ("train_losses", "test_losses"))
    runs, n = masked.run_shape, masked.n
    rows = (n,) * max(train.ndim - len(runs), 1)
    if not train.shape == test.shape == (*runs, *rows):
        raise ValueError(
            f"train_losses has shape {train.shape} and test_losses {test.shape}, but masks of shape "
            f"{(*runs, n)} need both to be {runs} followed by m axes of size {n}."
        )
    shape = (masked.k1, masked.k2, *rows)
    return Stored(train.reshape(shape), test.reshape(shape), loss_range)


def stored_sources(binding: Binding, *, by_role: bool) -> list[Source]:
    """A user's losses. Only their shape on these runs tells the size of a tuple."""
    read = _by_role if by_role else _by_column
    source = read(binding.output.values, binding.given.loss_range or LossRange(), binding.masked)
    binding.m = source.m
    if binding.given.where is None:  # Otherwise the pass over the tuples checks those that are valid.
        source.check()
    return [binding.restricted(source)]
