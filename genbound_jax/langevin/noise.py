"""SGLD's noise, and the key that makes it each run's own, with a digest of weights to name a run by.

A key is held as the two words of a Threefry key, whatever JAX's default generator is. Under `vmap`
rbg draws every run's numbers from the first run's key, so the noise would depend on the chunks.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Integer, PRNGKeyArray, PyTree, UInt32

KeyWords = UInt32[Array, "*runs 2"]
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


def _as_key(words: KeyWords) -> PRNGKeyArray:
    return jax.random.wrap_key_data(words, impl="threefry2x32")


@functools.partial(jnp.vectorize, signature="(2),()->(2)")
def _fold_in(words: KeyWords, number: Integer[Array, "*runs"]) -> KeyWords:
    return jax.random.key_data(jax.random.fold_in(_as_key(words), number))


def key_words(key: PRNGKeyArray) -> KeyWords:
    """Two words from one key, typed or raw, of two words (Threefry) or four (rbg)."""
    is_typed = isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    words = jax.random.key_data(key) if is_typed else key
    is_words = isinstance(words, jax.Array | np.ndarray) and words.dtype == np.uint32
    if not is_words or words.shape not in ((2,), (4,)):
        raise ValueError(f"key must be one jax.random.key, different for each run, but is {key!r}.")
    if len(words) == 2:
        return jnp.asarray(words)
    return _fold_in(_fold_in(words[:2], words[2]), words[3])


def _earlier_equals(values: UInt32[Array, " runs"]) -> Int[Array, " runs"]:
    """For each value, how many before it are the same."""
    order = jnp.argsort(values, stable=True)
    rising = values[order]
    counts = jnp.arange(len(values)) - jnp.searchsorted(rising, rising)
    return jnp.zeros_like(counts).at[order].set(counts)


@jax.custom_batching.custom_vmap
def own_key(words: KeyWords, params: PyTree) -> KeyWords:
    """The key itself; but when `vmap` maps the parameters and not the key, a different one for each run."""
    return words


@own_key.def_vmap
def _own_keys(
    size: int, mapped: Sequence[PyTree[bool]], words: KeyWords, params: PyTree
) -> tuple[KeyWords, bool]:
    key_is_mapped, params_are_mapped = mapped
    words = own_key(words, params)  # An enclosing `vmap` gets the same treatment.
    if key_is_mapped:
        return words, True

    # A run's place in this `vmap` recurs on every device and in every chunk, so its weights name it.
    # The place only parts runs whose weights are equal.
    leaves = zip(jax.tree.leaves(params), jax.tree.leaves(params_are_mapped), strict=True)
    digests = jax.vmap(digest)([leaf for leaf, is_mapped in leaves if is_mapped])

    def one_run(name: UInt32[Array, ""], repeat: Int[Array, ""]) -> KeyWords:
        return _fold_in(_fold_in(words, name), repeat)

    return jax.vmap(one_run)(digests, _earlier_equals(digests)), True


@jax.custom_batching.custom_vmap
def warn_if_shared(words: KeyWords, gradient: PyTree) -> KeyWords:
    """The key itself, with a warning when `vmap` maps the gradient and not the key."""
    return words


@warn_if_shared.def_vmap
def _warn(
    size: int, mapped: Sequence[PyTree[bool]], words: KeyWords, gradient: PyTree
) -> tuple[KeyWords, bool]:
    if not mapped[0]:
        warnings.warn(
            "These runs of sgld share one key and one start, so they all get the same noise. The valid form "
            "bounds a mean over the noise: give sgld each run's own key.",
            RuntimeWarning,
            stacklevel=1,
        )
    return words, mapped[0]


def noise_like(words: KeyWords, step: Int[Array, ""], tree: PyTree) -> PyTree:
    """This step's standard normal noise, in the shapes of `tree`."""
    leaves, structure = jax.tree.flatten(tree)
    ends = np.cumsum([0, *map(jnp.size, leaves)])
    key = jax.random.fold_in(_as_key(words), step)
    # One draw compiles far faster than one for each leaf.
    parts = jnp.split(jax.random.normal(key, (ends[-1],)), ends[1:-1])
    shaped = [part.reshape(jnp.shape(leaf)) for part, leaf in zip(parts, leaves, strict=False)]
    return jax.tree.unflatten(structure, shaped)
