"""The threshold that balances false negatives and false positives."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, UInt32

MAX_SCORES = 2**16  # Keeps the integer weights below within 32 bits.


def _ordered_bits(scores: Float[Array, " count"]) -> UInt32[Array, " count"]:
    bits = jax.lax.bitcast_convert_type(jnp.where(scores == 0, 0, scores).astype(jnp.float32), jnp.uint32)
    return jnp.where(scores < 0, ~bits, bits | np.uint32(2**31))


def balanced_threshold(
    scores: Float[Array, " count"], related: Bool[Array, " count"], valid: Bool[Array, " count"]
) -> Float[Array, ""]:
    """The middle of the interval between scores on which the two error rates are closest.

    The false negative rate less the false positive rate is the weight below the threshold, less one, when
    each class has total weight one. So the threshold is a weighted median, found bit by bit with no sort.
    With no related tuple nothing passes, and with no unrelated one everything does.
    """
    positives = (related & valid).sum(dtype=jnp.uint32)
    negatives = (~related & valid).sum(dtype=jnp.uint32)
    weights = jnp.where(valid, jnp.where(related, negatives, positives), 0)
    keys, balance = _ordered_bits(scores), positives * negatives

    def weight_of(chosen: Bool[Array, " count"]) -> UInt32[Array, ""]:
        return jnp.where(chosen, weights, 0).sum(dtype=jnp.uint32)

    def set_bit(step: Array, median: UInt32[Array, ""]) -> UInt32[Array, ""]:
        trial = median | (np.uint32(2**31) >> step.astype(jnp.uint32))
        return jnp.where(weight_of(keys < trial) < balance, trial, median)

    median = jax.lax.fori_loop(0, 32, set_bit, jnp.uint32(0))
    go_below = balance - weight_of(keys < median) < weight_of(keys <= median) - balance
    above = jnp.where(go_below, keys >= median, keys > median)
    low = jnp.where(valid & ~above, scores, -jnp.inf).max()
    high = jnp.where(valid & above, scores, jnp.inf).min()
    middle = (low + high) / 2
    threshold = jnp.where(middle > low, middle, high)  # Neighbouring floats have no middle.
    return jnp.where(positives == 0, jnp.inf, jnp.where(negatives == 0, -jnp.inf, threshold))
