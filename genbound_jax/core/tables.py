"""Count tables of (s, minus, plus), and the plug-in divergences that come from them.

Table axes come first and batch axes last, so every operation is elementwise over a batch of tuples.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from genbound_jax import devices
from genbound_jax.core.numerics import Values, ratio, relative_entropy, sqrt, total
from genbound_jax.support.arrays import ArrayInput, as_bits, check_count, is_traced, namespace

KINDS = ("difference", "pair", "minus", "plus")
MAX_GRID = 17
# Past this many runs a loop over them rounds too much.
_LOOPED_RUNS, _RUNS_A_STEP = 2**10, 4
# The place of a loss that no level gets a share of.
_NOWHERE = -2.0
# One number for each table of a batch.
PerTable: TypeAlias = Values
_Static = tuple[tuple[float, ...] | None, bool]


class _Counts:
    """As a pytree, its one leaf is `counts` with the batch axes first, where `vmap` and `scan` add theirs."""

    _TABLE_AXES: ClassVar[int]
    _NUMBERS: ClassVar[str]
    counts: Values
    reference: bool

    def tree_flatten(self) -> tuple[tuple[Values], _Static]:
        numbers = getattr(self, self._NUMBERS)
        static = (None if numbers is None else tuple(np.asarray(numbers).tolist()), self.reference)
        if "_leaf" in vars(self):
            return (vars(self)["_leaf"],), static
        in_front, at_back = self._table_axes()
        leaf = namespace(self.counts).moveaxis(self.counts, in_front, at_back)
        return (leaf,), static

    def _table_axes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Where a table's axes are in `counts`, and where they are in the leaf."""
        return tuple(range(self._TABLE_AXES)), tuple(range(-self._TABLE_AXES, 0))

    @classmethod
    def tree_unflatten(cls, static: _Static, leaves: tuple[Values]) -> Self:
        # JAX also builds trees of things that are not arrays, so the axes move back only on use.
        numbers, reference = static
        made = object.__new__(cls)
        vars(made)[cls._NUMBERS] = None if numbers is None else np.array(numbers)
        vars(made).update(_leaf=leaves[0], reference=reference)
        return made

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Values:
            if name != "counts":
                raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
            in_front, at_back = self._table_axes()
            return namespace(self._leaf).moveaxis(self._leaf, at_back, in_front)


def _along_first_axis(weights: Float[np.ndarray, " values"], like: Values) -> Float[np.ndarray, "values ..."]:
    return weights.reshape(-1, *[1] * (like.ndim - 1))


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True)
class Joint(_Counts):
    """Counts or probabilities of a mask bit s with a variable X, and P's divergences from Q = P_s x P_X.

    Attributes:
        counts: shape (2, values, ...), indexed by s, then by the value of X.
        support: the values of X in rising order, where X is a number.
        reference: take s in Q as a fair coin, which it is by design, and not at its observed frequency.

    >>> round(float(Joint(np.array([[5.0, 0.0], [0.0, 5.0]])).information), 4)
    0.6931
    """

    _TABLE_AXES, _NUMBERS = 2, "support"

    counts: Values
    support: Float[np.ndarray, " values"] | None = None
    reference: bool = False

    @functools.cached_property
    def _marginal(self) -> Values:
        return total(self.counts)

    @functools.cached_property
    def _size(self) -> PerTable:
        return total(self._marginal)

    @functools.cached_property
    def _sides(self) -> list[tuple[Values, Values]]:
        """P and Q for each s, times size^2: whole numbers for counts, so independence gives exactly 0."""
        sides = []
        for counts in (self.counts[0], self.counts[1]):
            runs = self._size / 2 if self.reference else total(counts)
            sides.append((counts * self._size, self._marginal * runs))
        return sides

    def _divergence(self, term: Callable[[Values, Values], Values]) -> PerTable:
        scaled = sum(total(term(p, q)) for p, q in self._sides)
        return namespace(scaled).maximum(ratio(scaled, self._size**2), 0)

    @functools.cached_property
    def information(self) -> PerTable:
        """KL(P, Q), which is the plug-in mutual information, or log 2 - H(s | X) for the reference."""
        return self._divergence(relative_entropy)

    @functools.cached_property
    def hellinger(self) -> PerTable:
        """The sum of (sqrt P - sqrt Q)^2."""
        return self._divergence(lambda p, q: (sqrt(p) - sqrt(q)) ** 2)

    @functools.cached_property
    def jensen_shannon(self) -> PerTable:
        """KL(P, A) + KL(Q, A) with A = (P + Q) / 2."""

        def term(p: Values, q: Values) -> Values:
            middle = (p + q) / 2
            return relative_entropy(p, middle) + relative_entropy(q, middle)

        return self._divergence(term)

    @property
    def chi_square(self) -> PerTable:
        """The sum of (P - Q)^2 / Q."""
        return self._divergence(lambda p, q: (p - q) * ratio(p - q, q))

    @property
    def l1(self) -> PerTable:
        """The sum of abs(P - Q)."""
        return self._divergence(lambda p, q: abs(p - q))

    def _numbers(self) -> Float[np.ndarray, " values"]:
        if self.support is None:
            raise ValueError("This needs the values of X. Give the Joint a support.")
        return self.support

    @property
    def wasserstein(self) -> PerTable:
        """The mean over s of W1(law of X given s, law of X), from distribution functions on any support."""
        support = self._numbers()
        # The last width prices any difference in mass, which only the reference has, at the largest value.
        widths = np.append(np.diff(support), abs(support[-1]))
        widths = _along_first_axis(widths, self._marginal)
        return self._divergence(lambda p, q: widths * abs((p - q).cumsum(0)))

    @functools.cached_property
    def second_moment(self) -> PerTable:
        """E[X^2]."""
        squares = _along_first_axis(self._numbers() ** 2, self._marginal)
        return ratio(total(squares * self._marginal), self._size)

    def sum_given(self, s: int) -> PerTable:
        """The sum of X over the runs with one mask bit.

        Args:
            s: that bit, 0 or 1.
        """
        return total(self.counts[s] * _along_first_axis(self._numbers(), self._marginal))

    @property
    def miller_madow(self) -> PerTable:
        """An estimate of the information with less bias. It can be negative, and gives no bound.

        It is the plug-in value less (cells - values - bits + 1) / (2 runs), counting those that occur.
        """
        cells = (self.counts > 0).sum((0, 1))
        values = (self._marginal > 0).sum(0)
        bits = (self.counts.sum(1) > 0).sum(0)
        freedom = cells - values - bits + 1
        return Joint(self.counts).information - ratio(freedom, 2 * self._size)


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True)
class Tables(_Counts):
    """For each tuple, the counts over runs of (s, minus, plus). `count_tables` makes them.

    Attributes:
        counts: shape (2, levels, levels, ...), indexed by the first row's mask bit, the level of the
            minus loss and that of the plus loss.
        levels: the loss at each level, in rising order.
        reference: see `Joint`.

    >>> memoriser = Tables(np.array([[[0, 5], [0, 0]], [[0, 0], [5, 0]]]), levels=np.array([0.0, 1.0]))
    >>> float(memoriser.gap)
    1.0
    """

    _TABLE_AXES, _NUMBERS = 3, "levels"

    counts: Values
    levels: Float[np.ndarray, " levels"]
    reference: bool = False

    @functools.cached_property
    def pair(self) -> Joint:
        """s with both losses."""
        return Joint(self.counts.reshape(2, -1, *self.counts.shape[3:]), None, self.reference)

    @functools.cached_property
    def minus(self) -> Joint:
        """s with the loss that is the training loss when s = 0."""
        plus_first = namespace(self.counts).moveaxis(self.counts, 2, 0)
        return Joint(total(plus_first), self.levels, self.reference)

    @functools.cached_property
    def plus(self) -> Joint:
        """s with the loss that is the test loss when s = 0."""
        minus_first = self.counts.swapaxes(0, 1)
        return Joint(total(minus_first), self.levels, self.reference)

    @functools.cached_property
    def difference(self) -> Joint:
        """s with plus - minus."""
        differences = np.round(self.levels - self.levels[:, None], 12)
        cells: dict[float, list[Values]] = {}
        for (minus, plus), value in np.ndenumerate(differences):
            cells.setdefault(value, []).append(self.counts[:, minus, plus])
        support = sorted(cells)
        counts = [functools.reduce(operator.add, cells[value]) for value in support]
        return Joint(namespace(self.counts).stack(counts, 1), np.array(support), self.reference)

    @functools.cached_property
    def runs(self) -> PerTable:
        """The size of each table."""
        return total(total(self.minus.counts))

    def loss_sum(self, role: int) -> PerTable:
        """The sum over runs of one loss.

        Args:
            role: 0 for the training loss, or 1 for the test loss.
        """
        return self.minus.sum_given(role) + self.plus.sum_given(1 - role)

    @functools.cached_property
    def gap(self) -> PerTable:
        """The mean test loss less the mean training loss."""
        return ratio(self.loss_sum(1) - self.loss_sum(0), self.runs)


def paired_with_itself(tables: Tables) -> Tables:
    """From a sample's counts of (left out, loss) in `minus`, the tables of a row of two copies of it.

    One copy is trained on and one held out, independently. Each bit has half of the runs, however often the
    sample was kept. So the gap is the sample's memorisation, and I_minus and I_plus are both the
    Jensen-Shannon divergence between its loss when in and when out.
    """
    when_in, when_out = (ratio(counts, total(counts)) for counts in tables.minus.counts)
    first_trains = when_in[:, None] * when_out
    second_trains = when_out[:, None] * when_in
    counts = namespace(when_in).stack([first_trains, second_trains]) * tables.runs / 2
    return Tables(counts, tables.levels, tables.reference)


def on_two_levels(counts: Values) -> Values:
    """From counts (2, levels, levels, *batch) on an even grid, those of the same losses on the grid {0, 1}.

    A level x gives the share x of its count to 1, and 1 - x to 0. Splitting a loss linearly between two
    levels, and each of those between 0 and 1, is the same as splitting it between 0 and 1 at once.
    """
    xp = namespace(counts)
    levels = np.linspace(0, 1, counts.shape[1]).tolist()

    def split(counts: Values, axis: int) -> Values:
        by_level = list(zip(levels, xp.moveaxis(counts, axis, 0), strict=True))
        zeros = sum((1 - level) * count for level, count in by_level[:-1])
        ones = sum(level * count for level, count in by_level[1:])
        return xp.stack([zeros, ones], axis)

    return split(split(counts, 1), 2)


def _shares(places: Values, grid: int) -> Values:
    """Each level's share of a loss at a place from 0 to grid - 1, along a new first axis."""
    xp = namespace(places)
    levels = xp.arange(grid, dtype=places.dtype).reshape(-1, *[1] * places.ndim)
    return xp.maximum(1 - abs(places - levels), 0)


def _looped_counts(s: Values, minus: Values, plus: Values, grid: int) -> Values:
    """On CPUs, a tiny matrix product for each table takes twenty times as long as this loop over runs."""
    runs, *batch = s.shape

    def in_steps(values: Values) -> Values:
        padding = [(0, -runs % _RUNS_A_STEP), (0, 0)]
        padded = jnp.pad(values.reshape(runs, -1), padding, constant_values=_NOWHERE)
        return padded.reshape(-1, _RUNS_A_STEP, 1, math.prod(batch))

    def add(counts: Values, step: tuple[Values, Values]) -> tuple[Values, None]:
        for by_side, plus in zip(*step, strict=True):
            of_minus = _shares(by_side, grid).swapaxes(0, 1)
            of_plus = _shares(plus[0], grid)
            counts += of_minus[:, :, None] * of_plus
        return counts, None

    # A run counts on its own side of the table, and nowhere on the other.
    is_on_side = in_steps(s) == np.array([[False], [True]])
    by_side = jnp.where(is_on_side, in_steps(minus), _NOWHERE)
    zeros = jnp.zeros_like(plus, shape=(2, grid, grid, math.prod(batch)))
    counts, _ = jax.lax.scan(add, zeros, (by_side, in_steps(plus)))
    return counts.reshape(2, grid, grid, *batch)


def count_levels(s: Values, train: Values, test: Values, grid: int) -> Values:
    """The counts of `count_tables`, for booleans `s` and losses that are known to lie in [0, 1]."""
    xp = namespace(s, train, test)
    s, train, test = xp.broadcast_arrays(s, train * (grid - 1.0), test * (grid - 1.0))
    minus, plus = xp.where(s, test, train), xp.where(s, train, test)
    if xp is not np and devices.on_cpu() and s.size and len(s) <= _LOOPED_RUNS:
        return _looped_counts(s, minus, plus, grid)
    of_minus, of_plus = _shares(minus, grid), _shares(plus, grid)
    with jax.default_matmul_precision("highest"):
        return xp.stack([xp.einsum("ar...,br...->ab...", side * of_minus, of_plus) for side in (~s, s)])


def _in_unit_range(losses: ArrayInput, name: str) -> Values:
    xp = namespace(losses)
    losses = xp.asarray(losses)
    if losses.dtype.itemsize < 4 and losses.dtype.kind not in "biu":  # Half precision cannot count far.
        losses = losses.astype(np.float32)
    inside = (losses >= 0) & (losses <= 1)
    if is_traced(inside):
        return xp.where(inside, losses, np.nan)
    if not inside.all():
        raise ValueError(f"{name} must lie in [0, 1], but holds {losses[~inside][0]}. Rescale the losses.")
    return losses


def count_tables(
    s: ArrayInput, train: ArrayInput, test: ArrayInput, *, grid: int = 2, reference: bool = False
) -> Tables:
    """Counts losses on `grid` evenly spaced levels.

    A loss between two levels is split linearly between them, which keeps the risks, and so every bound.

    Args:
        s: shape (runs, ...); the mask bit of each tuple's first row.
        train: the training losses, of that shape. One outside [0, 1] is an error, and NaN when traced.
        test: the test losses.
        grid: the number of levels.
        reference: take the mask bit as a fair coin, and not at its observed frequency.

    Returns:
        One table for each entry of the batch.

    >>> tables = count_tables(np.array([0, 1]), train=np.zeros(2), test=np.ones(2))
    >>> float(tables.gap), round(float(tables.difference.information), 4)
    (1.0, 0.6931)
    """
    check_count("grid", grid, 2)
    bits = namespace(s).asarray(as_bits(s, "s"))
    counts = count_levels(bits, _in_unit_range(train, "train"), _in_unit_range(test, "test"), grid)
    return Tables(counts, np.linspace(0, 1, grid), reference)
