"""Lengths, distances and unit vectors whose values and gradients stay finite in any precision."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

_LEAST_SQUARE = 1e-24  # Much below this, the gradient of 1 / sqrt(square) overflows float32.
_EXTREME = 2.0**100  # Both it and its reciprocal are well within float32.


def is_narrow(values: Array) -> bool:
    """Whether values are floats of fewer than 32 bits."""
    dtype = jnp.result_type(values)
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4


def widened(values: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """At least float32. In float16 a square overflows from 256, and in bfloat16 a sum keeps two digits."""
    return jnp.asarray(values, jnp.float32) if is_narrow(values) else values


def _scale(vectors: Float[Array, "*batch d"]) -> Float[Array, "*batch 1"]:
    """A divisor that keeps each vector's square within float32, whose whole range bfloat16 has."""
    magnitudes = jnp.abs(jax.lax.stop_gradient(vectors))
    largest = magnitudes.max(-1, keepdims=True, initial=0)
    return jnp.where(largest < 1 / _EXTREME, 1, jnp.minimum(largest, _EXTREME))


def unit_vectors(vectors: Float[Array, "*batch d"]) -> Float[Array, "*batch d"]:
    """v / |v|, in at least float32. A zero vector stays zero."""
    if is_narrow(vectors):
        wide = widened(vectors)
        vectors = wide / _scale(wide)
    square = (vectors**2).sum(-1, keepdims=True)
    return vectors * jax.lax.rsqrt(jnp.where(square > _LEAST_SQUARE, square, 1))


def _length(vectors: Float[Array, "*batch d"]) -> Float[Array, "*batch"]:
    # The gradient of a square root at zero is infinite, and masking it afterwards gives NaN.
    square = (vectors**2).sum(-1)
    is_zero = square == 0
    return jnp.where(is_zero, 0, jnp.sqrt(jnp.where(is_zero, 1, square)))


def euclidean(a: Float[Array, "*batch d"], b: Float[Array, "*batch d"]) -> Float[Array, "*batch"]:
    """|a - b|, in at least float32."""
    difference = widened(a) - widened(b)
    if not (is_narrow(a) or is_narrow(b)):
        return _length(difference)
    scale = _scale(difference)
    return scale[..., 0] * _length(difference / scale)
