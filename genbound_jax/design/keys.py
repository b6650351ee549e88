"""Random keys: an integer seed or a JAX key of any kind, and its independent branches."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, TypeAlias

import numpy as np
from jaxtyping import UInt32

from genbound_jax.support.arrays import as_numbers, check_count, is_traced, namespace

if TYPE_CHECKING:
    import jax
    from jaxtyping import PRNGKeyArray

# A JAX key, or an integer seed.
Key: TypeAlias = "int | np.integer | np.ndarray | jax.Array"

# A sweep folds the number of each supersample into its key. These branches of that key are past them all.
_BRANCHES = {"samples": 2**31 - 1, "design": 2**31 - 2, "tuples": 2**31 - 3}


def key_words(key: Key) -> UInt32[np.ndarray, " 2"]:
    """The two words of a JAX key, or of `jax.random.key(key)` for an integer, which does not start JAX."""
    if isinstance(key, int | np.integer):
        check_count("The seed", key, 0, 2**32 - 1)
        return np.array([0, key], np.uint32)
    import jax

    if not isinstance(key, jax.Array | np.ndarray):
        words = np.empty(0)
    elif jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key):
        words = as_numbers(jax.random.key_data(key), "key")
    elif key.shape == () and key.dtype.kind in "iu":
        return namespace(key).array([0, key], np.uint32) if is_traced(key) else key_words(int(key))
    else:
        words = as_numbers(key, "key")
    if words.shape not in ((2,), (4,)) or words.dtype != np.uint32:
        raise ValueError(f"key must be one jax.random.key(seed) or an integer seed, but is {key!r}.")
    return words[:2]  # An rbg key is two ordinary keys side by side.


def key_of(words: UInt32[np.ndarray | jax.Array, " 2"]) -> PRNGKeyArray:
    """Undoes `key_words`. Whatever JAX's default is, this generator draws alike in any `vmap`."""
    import jax

    return jax.random.wrap_key_data(jax.numpy.asarray(words), impl="threefry2x32")


def branch(key: Key, purpose: Literal["samples", "design", "tuples"]) -> PRNGKeyArray:
    """A key for one purpose, independent of the keys that a sweep makes from the same one."""
    import jax

    return jax.random.fold_in(key_of(key_words(key)), _BRANCHES[purpose])
