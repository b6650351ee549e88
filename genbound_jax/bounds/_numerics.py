"""Delicate numerics, written once for NumPy (float64, nothing to compile) and JAX (`jit`, `vmap`)."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Shaped

Values = Float[Any, "..."]


def namespace(*values: Any) -> Any:
    """`jax.numpy` if any value is a JAX array, else `numpy`."""
    return jnp if any(isinstance(value, jax.Array) for value in values) else np


def total(values: Shaped[Any, "terms *rest"]) -> Shaped[Any, "*rest"]:
    """The sum over the first axis. XLA fuses a few additions far better than a short reduction."""
    if isinstance(values, jax.Array) and 0 < len(values) <= 8:
        return functools.reduce(operator.add, (values[index] for index in range(len(values))))
    return values.sum(0)


def ratio(top: Values, bottom: Values) -> Values:
    """top / bottom, and 0 where bottom is 0 (top is then 0 too)."""
    return top / namespace(top, bottom).where(bottom > 0, bottom, 1)


def weighted_log(weight: Values, top: Values, bottom: Values) -> Values:
    """weight * log(top / bottom), with 0 log 0 = 0. Exactly 0 where top equals bottom."""
    xp = namespace(weight, top, bottom)
    return weight * xp.log(xp.where((weight > 0) & (top != bottom), ratio(top, bottom), 1))


def _entropy_term(weight: Values, relative_change: Values) -> Values:
    xp = namespace(weight, relative_change)
    return weight * xp.log1p(xp.where(relative_change > -1, relative_change, 0))


def phi(a: Values, b: Values) -> Values:
    """a log(a / M) + b log(b / M) with M = (a + b) / 2, accurate where a is near b."""
    change = ratio(b - a, a + b)
    return _entropy_term(a, -change) + _entropy_term(b, change)


def kl(p: Values, q: Values) -> Values:
    """The binary divergence d(p || q) for p <= q, accurate where p is near q."""
    inside = _entropy_term(p, ratio(p - q, q)) + _entropy_term(1 - p, ratio(q - p, 1 - q))
    return namespace(p, q).where((q >= 1) & (p < 1), np.inf, inside)


def largest(rising: Callable[[Values], Values], level: Values, high: Values) -> Values:
    """The largest x in [0, high] with rising(x) <= level, rounded up so that a bound stays a bound."""
    xp = namespace(level, high)
    high = xp.asarray(high + 0.0 * level)

    def halve(_: Any, bracket: tuple[Values, Values]) -> tuple[Values, Values]:
        low, high = bracket
        middle = (low + high) / 2
        below = rising(middle) <= level
        return xp.where(below, middle, low), xp.where(below, high, middle)

    bracket = (xp.zeros_like(high), high)
    if xp is jnp:
        bracket = jax.lax.fori_loop(0, 50, halve, bracket)
    else:
        for step in range(50):
            bracket = halve(step, bracket)
    return xp.where(level <= 0, 0.0, bracket[1])[()]
