"""Delicate numerics, written once for NumPy (float64, nothing to compile) and JAX (`jit`, `vmap`, `grad`)."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from genbound_jax.support.arrays import namespace

# A number, or a NumPy or JAX array of any shape. Each function returns the kind that it was given,
# which a type checker cannot follow through arithmetic.
Values: TypeAlias = Any
_Elementwise = Callable[[Values], Values]
_HALVINGS = 50


def total(values: Values) -> Values:
    """The sum over the first axis. XLA fuses a few additions far better than a short reduction."""
    if isinstance(values, jax.Array) and 0 < len(values) <= 8:
        return functools.reduce(operator.add, (values[index] for index in range(len(values))))
    return values.sum(0)


class Compensated(NamedTuple):
    """A running sum, with all that rounding has dropped from it (Knuth's two-sum)."""

    rounded: Values
    lost: Values

    @classmethod
    def zero(cls, like: Values) -> Compensated:
        """The sum of nothing."""
        return cls(jnp.zeros_like(like), jnp.zeros_like(like))

    def plus(self, values: Values) -> Compensated:
        """The sum with `values` added."""
        rounded = self.rounded + values
        taken = rounded - self.rounded
        lost = (self.rounded - (rounded - taken)) + (values - taken)
        return Compensated(rounded, self.lost + jnp.where(jnp.isfinite(rounded), lost, 0))


def ratio(top: Values, bottom: Values) -> Values:
    """top / bottom, and 0 where bottom is 0 (top is then 0 too)."""
    return top / namespace(top, bottom).where(bottom > 0, bottom, 1)


@jax.custom_jvp
def _sqrt(values: jax.Array) -> jax.Array:
    return jnp.sqrt(values)


@_sqrt.defjvp
def _sqrt_slope(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    root = _sqrt(primals[0])
    slope = jnp.where(root == 0, 0, ratio(0.5, root))
    return root, slope * tangents[0]


def sqrt(values: Values) -> Values:
    """The square root, with slope 0 at 0. One tuple with no information would else make a gradient NaN."""
    return _sqrt(values * 1.0) if isinstance(values, jax.Array) else np.sqrt(values)


def relative_entropy(p: Values, q: Values) -> Values:
    """p log(p / q), with 0 log 0 = 0."""
    xp = namespace(p, q)
    if xp is np:  # NumPy's `where` takes longer than its logarithm.
        empty = (p <= 0) | (q <= 0)
        return p * np.log((p + empty) / (q + empty))
    value = p * xp.log(xp.where(p > 0, ratio(p, q), 1))
    # Where the two are equal, their difference is exactly 0 and has the same gradient.
    return xp.where(p == q, p - q, value)


def _entropy_term(weight: Values, relative_change: Values) -> Values:
    xp = namespace(weight, relative_change)
    return weight * xp.log1p(xp.where(relative_change > -1, relative_change, 0))


def phi(a: Values, b: Values) -> Values:
    """a log(a / M) + b log(b / M) with M = (a + b) / 2, accurate where a is near b."""
    change = ratio(b - a, a + b)
    return _entropy_term(a, -change) + _entropy_term(b, change)


def kl(p: Values, q: Values) -> Values:
    """The binary divergence d(p || q) for p <= q, accurate where p is near q."""
    of_ones = _entropy_term(p, ratio(p - q, q))
    of_zeros = _entropy_term(1 - p, ratio(q - p, 1 - q))
    return namespace(p, q).where((q >= 1) & (p < 1), np.inf, of_ones + of_zeros)


def _bisect(rising: _Elementwise, level: Values, high: Values) -> Values:
    """The upper end of a bracket, so that a bound stays a bound."""
    xp = namespace(level, high)

    def halve(_: object, bracket: tuple[Values, Values]) -> tuple[Values, Values]:
        low, high = bracket
        middle = (low + high) / 2
        below = rising(middle) <= level
        return xp.where(below, middle, low), xp.where(below, high, middle)

    bracket = (xp.zeros_like(high), high)
    if xp is jnp:
        bracket = jax.lax.fori_loop(0, _HALVINGS, halve, bracket)
    else:
        for step in range(_HALVINGS):
            bracket = halve(step, bracket)
    return xp.where(level <= 0, 0.0, bracket[1])


def largest(rising: _Elementwise, level: Values, high: Values) -> Values:
    """The largest x in [0, high] with rising(x) <= level. In JAX it has the gradient of the true root.

    The result is NaN where `level` or `high` is.
    """
    xp = namespace(level, high)
    high = xp.asarray(high + 0.0 * xp.minimum(level, 0))  # This broadcasts, and passes NaN on.
    if xp is not jnp:
        return _bisect(rising, level, high)[()] + 0 * high[()]
    at_zero = level <= 0
    at_high = ~at_zero & (rising(high) <= level)

    def residual(x: Values) -> Values:
        """0 at the answer, which is a root, or else one of the ends."""
        inside = jnp.where(at_zero | at_high, high / 2, x)  # The slope at an end can be infinite.
        return jnp.select([at_zero, at_high], [x, x - high], rising(inside) - level)

    def solve(*_: object) -> Values:
        return _bisect(rising, level, high) + 0 * high

    def solve_linear(linear: _Elementwise, target: Values) -> Values:
        return ratio(target, linear(jnp.ones_like(high)))

    return jax.lax.custom_root(residual, high, solve, solve_linear)
