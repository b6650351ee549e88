"""Count tables of (s, minus, plus), and the plug-in divergences that come from them.

Table axes come first and batch axes last, so every operation is elementwise over a batch of tuples.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float

from genbound_jax.bounds._numerics import namespace, ratio, total, weighted_log

KINDS = ("difference", "pair", "minus", "plus")
Batch = Float[Any, "*batch"]


@dataclasses.dataclass(frozen=True)
class Joint:
    """Counts or probabilities of a mask bit s with a variable X, and P's divergences from Q = P_s x P_X.

    Attributes:
        counts: indexed by s, then by the value of X.
        support: the values of X in rising order, where X is a number.
        reference: take s in Q as a fair coin, which it is by design, and not at its observed frequency.

    >>> round(float(Joint(np.array([[5.0, 0.0], [0.0, 5.0]])).information), 4)
    0.6931
    """

    counts: Float[Any, "2 values *batch"]
    support: Float[np.ndarray, " values"] | None = None
    reference: bool = False

    @functools.cached_property
    def _marginal(self) -> Float[Any, "values *batch"]:
        return total(self.counts)

    @functools.cached_property
    def _size(self) -> Batch:
        return total(self._marginal)

    @functools.cached_property
    def _sides(self) -> list[tuple[Float[Any, "values *batch"], Float[Any, "values *batch"]]]:
        """P and Q for each s, times size^2: whole numbers for counts, so independence gives exactly 0."""
        return [
            (side * self._size, self._marginal * (self._size / 2 if self.reference else total(side)))
            for side in (self.counts[0], self.counts[1])
        ]

    def _divergence(self, term: Any) -> Batch:
        value = sum(total(term(p, q)) for p, q in self._sides)
        return namespace(value).maximum(ratio(value, self._size**2), 0)

    @functools.cached_property
    def information(self) -> Batch:
        """KL(P, Q): the plug-in mutual information, or log 2 - H(s | X) for the reference."""
        return self._divergence(lambda p, q: weighted_log(p, p, q))

    @property
    def hellinger(self) -> Batch:
        """The sum of (sqrt P - sqrt Q)^2."""
        return self._divergence(lambda p, q: (p**0.5 - q**0.5) ** 2)

    @property
    def jensen_shannon(self) -> Batch:
        """KL(P, A) + KL(Q, A) with A = (P + Q) / 2."""
        return self._divergence(lambda p, q: weighted_log(p, 2 * p, p + q) + weighted_log(q, 2 * q, p + q))

    @property
    def chi_square(self) -> Batch:
        """The sum of (P - Q)^2 / Q."""
        return self._divergence(lambda p, q: (p - q) * ratio(p - q, q))

    @property
    def l1(self) -> Batch:
        """The sum of |P - Q|."""
        return self._divergence(lambda p, q: abs(p - q))

    def _along_values(self, weights: Float[np.ndarray, " values"]) -> Float[np.ndarray, "values ..."]:
        return weights.reshape(-1, *[1] * (self.counts.ndim - 2))

    def _numbers(self) -> Float[np.ndarray, " values"]:
        if self.support is None:
            raise ValueError("This needs the values of X. Give the Joint a support.")
        return self.support

    @property
    def wasserstein(self) -> Batch:
        """The mean over s of W1(law of X given s, law of X), from distribution functions on any support."""
        support = self._numbers()
        # The last width prices any difference in mass, which only the reference has, at the largest value.
        widths = self._along_values(np.append(np.diff(support), abs(support[-1])))
        return self._divergence(lambda p, q: widths * abs((p - q).cumsum(0)))

    @property
    def second_moment(self) -> Batch:
        """E[X^2]."""
        return ratio(total(self._along_values(self._numbers() ** 2) * self._marginal), self._size)

    @property
    def miller_madow(self) -> Batch:
        """An estimate of the information with less bias. It can be negative, and gives no bound."""
        cells = (self.counts > 0).sum((0, 1))
        free = cells - (self._marginal > 0).sum(0) - (self.counts.sum(1) > 0).sum(0) + 1
        return Joint(self.counts).information - ratio(free, 2 * self._size)


@dataclasses.dataclass(frozen=True)
class Tables:
    """For each tuple, the counts over runs of (s, minus, plus).

    Attributes:
        counts: indexed by the first row's mask bit, the level of the minus loss and that of the plus loss.
        levels: the loss at each level, in rising order.
        reference: see `Joint`.
    """

    counts: Float[Any, "2 levels levels *batch"]
    levels: Float[np.ndarray, " levels"]
    reference: bool = False

    @functools.cached_property
    def pair(self) -> Joint:
        """s with both losses."""
        return Joint(self.counts.reshape(2, -1, *self.counts.shape[3:]), None, self.reference)

    @functools.cached_property
    def minus(self) -> Joint:
        """s with the loss that is the training loss when s = 0."""
        return Joint(total(namespace(self.counts).moveaxis(self.counts, 2, 0)), self.levels, self.reference)

    @functools.cached_property
    def plus(self) -> Joint:
        """s with the loss that is the test loss when s = 0."""
        return Joint(total(self.counts.swapaxes(0, 1)), self.levels, self.reference)

    @functools.cached_property
    def difference(self) -> Joint:
        """s with plus - minus."""
        cells: dict[float, list[Any]] = {}
        for (minus, plus), value in np.ndenumerate(np.round(self.levels - self.levels[:, None], 12)):
            cells.setdefault(value, []).append(self.counts[:, minus, plus])
        support = sorted(cells)
        counts = [functools.reduce(operator.add, cells[value]) for value in support]
        return Joint(namespace(self.counts).stack(counts, 1), np.array(support), self.reference)

    @functools.cached_property
    def runs(self) -> Batch:
        """The size of each table."""
        return total(total(self.minus.counts))

    def loss_sum(self, role: int) -> Batch:
        """The sum over runs of the training (role 0) or test (role 1) loss."""
        counts = self.minus.counts[role] + self.plus.counts[1 - role]
        return total(counts * self.levels.reshape(-1, *[1] * (counts.ndim - 1)))

    @property
    def gap(self) -> Batch:
        """The mean test loss less the mean training loss."""
        return ratio(self.loss_sum(1) - self.loss_sum(0), self.runs)


def count_tables(
    s: Bool[Any, "runs *batch"],
    train: Float[Any, "runs *batch"],
    test: Float[Any, "runs *batch"],
    *,
    grid: int = 2,
    reference: bool = False,
) -> Tables:
    """Counts losses in [0, 1] on `grid` evenly spaced levels. `s` is the mask bit of each tuple's first row.

    A loss between two levels is split linearly between them, which keeps the risks, and so every bound.

    >>> tables = count_tables(np.array([0, 1]), train=np.zeros(2), test=np.ones(2))
    >>> float(tables.gap), round(float(tables.difference.information), 4)
    (1.0, 0.6931)
    """
    xp = namespace(s, train, test)
    s, train, test = xp.broadcast_arrays(s != 0, train * 1.0, test * 1.0)
    steps = xp.arange(grid, dtype=train.dtype).reshape(-1, *[1] * s.ndim)
    minus, plus = (
        xp.maximum(1 - abs(loss * (grid - 1) - steps), 0)
        for loss in (xp.where(s, test, train), xp.where(s, train, test))
    )
    with jax.default_matmul_precision("highest"):
        counts = [xp.einsum("ar...,br...->ab...", minus * side, plus) for side in (~s, s)]
    return Tables(xp.stack(counts), np.linspace(0, 1, grid), reference)
