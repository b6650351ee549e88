"""A hash of weights that can be traced."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree, UInt32

_ODD = np.uint32(0x9E3779B1)


def _scramble(words: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """One to one. Products carry each bit upwards, and shifts carry it down."""
    for _ in range(2):
        words = (words ^ (words >> 16)) * _ODD
    return words ^ (words >> 16)


def _words(leaf: Float[Array, "..."]) -> UInt32[Array, " words"]:
    wide = leaf.astype(jnp.float32) if leaf.dtype.itemsize < 4 else leaf
    unsigned_zeros = jnp.where(wide == 0, 0, wide)  # An update of 0 turns -0.0 into 0.0.
    return jax.lax.bitcast_convert_type(unsigned_zeros, jnp.uint32).ravel()


def digest(weights: PyTree) -> UInt32[Array, ""]:
    """32 bits that depend on every real number in `weights`. Integer sums are exact on every device."""
    result = jnp.zeros((), jnp.uint32)
    for leaf in jax.tree.leaves(weights):
        if jnp.issubdtype(jnp.result_type(leaf), jnp.floating):
            words = _words(jnp.asarray(jax.lax.stop_gradient(leaf)))
            places = jnp.arange(len(words), dtype=jnp.uint32)
            mixed = _scramble(words + _scramble(places))
            result = _scramble(result + mixed.sum(dtype=jnp.uint32))
    return result
