"""Supersamples and masks: which samples each of the k1 x k2 runs trains on.

Importing this module does not import JAX, which jobs in other frameworks do not need.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Bool, Int, UInt8, UInt32

from genbound_jax.support.arrays import as_masks, as_numbers, check_count, check_sizes, is_traced, namespace

if TYPE_CHECKING:
    import jax
    from jaxtyping import PRNGKeyArray, PyTree

# A JAX key, or an integer seed.
Key: TypeAlias = "int | np.integer | np.ndarray | jax.Array"

# A sweep folds the number of each supersample into its key. These branches of that key are past them all.
_BRANCHES = {"samples": 2**31 - 1, "design": 2**31 - 2, "tuples": 2**31 - 3}


class Design(NamedTuple):
    """k1 supersamples of n rows and 2 columns, and k2 masks for each.

    A run's random key comes from its place in the design. So a slice that does not start at the first
    supersample and mask reuses the keys of the first ones: give the sweep of such a slice another key.

    Attributes:
        indices: shape (k1, n, 2); the position in the data of each sample.
        masks: shape (k1, k2, n); the column of each row that trains.

    >>> design = Design(indices=np.array([[[7, 8], [9, 10]]]), masks=np.array([[[0, 1], [1, 0]]]))
    >>> design.train_indices.tolist()
    [[[7, 10], [8, 9]]]
    """

    indices: Int[np.ndarray, "k1 n 2"]
    masks: UInt8[np.ndarray, "k1 k2 n"]

    @property
    def train_indices(self) -> Int[np.ndarray, "k1 k2 n"]:
        """The samples that each run trains on."""
        return namespace(*self).where(self.masks, self.indices[:, None, :, 1], self.indices[:, None, :, 0])

    @property
    def test_indices(self) -> Int[np.ndarray, "k1 k2 n"]:
        """The samples that each run holds out."""
        return namespace(*self).where(self.masks, self.indices[:, None, :, 0], self.indices[:, None, :, 1])


def prefix(design: Design, k1: int, k2: int) -> Design:
    """The first k2 masks of the first k1 supersamples."""
    return Design(design.indices[:k1], design.masks[:k1, :k2])


def checked_design(design: Design) -> Design:
    """A design that users may have put together themselves, in the usual types."""
    masks = as_masks(design.masks)
    indices = as_numbers(design.indices, "design.indices")
    if masks.ndim != 3 or indices.shape != (len(masks), masks.shape[2], 2) or indices.dtype.kind not in "iu":
        raise ValueError(
            f"A design needs integer indices (k1, n, 2) and masks (k1, k2, n), but has {indices.shape} and "
            f"{masks.shape}."
        )
    return Design(indices, masks.astype(np.uint8))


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


def _check_design(pool_size: int, n: int, k1: int, k2: int, antithetic: bool) -> None:
    check_sizes(k1, k2, n)
    check_count("pool_size", pool_size, 0, 2**31 - 1)
    if pool_size < 2 * n:
        raise ValueError(
            f"A supersample of n = {n} rows needs a pool of 2n = {2 * n} samples, but there are "
            f"{pool_size}. Use n of at most {pool_size // 2}, or more data."
        )
    if antithetic and k2 % 2:
        raise ValueError(
            f"Antithetic masks come in pairs, but k2 is {k2}. Use an even k2, or independent masks."
        )


def _with_complements(bits: Bool[np.ndarray | jax.Array, "pairs n"]) -> Bool[np.ndarray, "2*pairs n"]:
    return namespace(bits).stack([bits, ~bits], 1).reshape(-1, bits.shape[1])


def draw_design(
    key: Key, *, pool_size: int, n: int, k1: int = 5, k2: int = 40, antithetic: bool = True
) -> Design:
    """Draws each supersample from a pool without replacement, and its masks.

    A larger k1 or k2 extends the design of a smaller one, so finished runs stay valid.

    Args:
        key: a JAX key or an integer seed.
        pool_size: the number of samples in the data, at least 2n.
        n: the size of a training set.
        k1: the number of supersamples.
        k2: the number of masks for each supersample.
        antithetic: make mask 2j + 1 the complement of mask 2j. No core bound then falls below the gap.

    >>> design = draw_design(0, pool_size=100, n=10, k1=2, k2=4)
    >>> design.indices.shape, design.masks.shape, float(design.masks.mean())
    ((2, 10, 2), (2, 4, 10), 0.5)
    """
    _check_design(pool_size, n, k1, k2, antithetic)
    words = key_words(key)
    if is_traced(words):
        raise ValueError("gb.draw_design cannot take a traced key. Use gb.functional.draw_design.")
    indices = np.empty((k1, n, 2), np.int32)
    masks = np.empty((k1, k2, n), np.uint8)
    for supersample in range(k1):
        rng = np.random.default_rng([*words, n, supersample])
        indices[supersample] = rng.choice(pool_size, (n, 2), replace=False)
        bits = rng.random((k2 // 2 if antithetic else k2, n), np.float32) < 0.5
        masks[supersample] = _with_complements(bits) if antithetic else bits
    return Design(indices, masks)


def draw_traced_design(
    key: Key, *, pool_size: int, n: int, k1: int = 5, k2: int = 40, antithetic: bool = True
) -> Design:
    """Like `gb.draw_design`, in JAX: indices (k1, n, 2) and masks (k1, k2, n). The key may be traced.

    The random stream is its own, so one key gives another design here than there. A sweep can be given
    the same key: its runs draw from other branches of it.

    >>> import jax
    >>> draw = lambda seed: draw_traced_design(seed, pool_size=100, n=10, k1=2, k2=4)
    >>> jax.vmap(draw)(np.arange(3)).masks.shape
    (3, 2, 4, 10)
    """
    import jax

    _check_design(pool_size, n, k1, k2, antithetic)
    root = branch(key, "design")

    def supersample(number: jax.Array) -> tuple[jax.Array, UInt8[np.ndarray | jax.Array, "k2 n"]]:
        index_key, mask_key = jax.random.split(jax.random.fold_in(root, number))
        indices = jax.random.choice(index_key, pool_size, (n, 2), replace=False)
        numbers = np.arange(k2 // 2 if antithetic else k2)
        mask_keys = jax.vmap(jax.random.fold_in, (None, 0))(mask_key, numbers)
        bits = jax.vmap(lambda key: jax.random.bernoulli(key, np.float32(0.5), (n,)))(mask_keys)
        masks = _with_complements(bits) if antithetic else bits
        return indices.astype(np.int32), masks.astype(np.uint8)

    return Design._make(jax.vmap(supersample)(jax.numpy.arange(k1)))


def fresh_design(key: Key, *, n: int, k1: int, k2: int, antithetic: bool) -> Design:
    """The design of data that holds k1 supersamples one after another, each in the order of its rows."""
    masks = draw_design(key, pool_size=2 * n, n=n, k1=k1, k2=k2, antithetic=antithetic).masks
    return Design(np.arange(k1 * n * 2, dtype=np.int32).reshape(k1, n, 2), masks)


def sample_design(
    key: Key,
    sampler: Callable[[PRNGKeyArray, int], PyTree],
    *,
    n: int,
    k1: int = 5,
    k2: int = 40,
    antithetic: bool = True,
) -> tuple[PyTree, Design]:
    """Draws fresh samples for every supersample, and returns them, 2n x k1 in all, with their design.

    `sampler(key, count)` returns a pytree whose leaves have `count` independent samples on their first axis.

    >>> import jax
    >>> data, design = sample_design(0, lambda key, count: jax.random.normal(key, (count, 3)), n=10, k1=2)
    >>> data.shape, design.indices.shape
    ((40, 3), (2, 10, 2))
    """
    import jax

    check_sizes(k1, k2, n)
    design = fresh_design(key, n=n, k1=k1, k2=k2, antithetic=antithetic)
    root = branch(key, "samples")
    parts = [sampler(jax.random.fold_in(root, supersample), 2 * n) for supersample in range(k1)]
    if any(np.shape(leaf)[:1] != (2 * n,) for leaf in jax.tree.leaves(parts)):
        raise ValueError(f"sampler(key, {2 * n}) must return arrays with {2 * n} samples on the first axis.")
    if is_traced(*jax.tree.leaves(parts)):
        raise ValueError("gb.sample_design cannot be traced. Draw a pool, and use gb.functional.draw_design.")
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts), design


def antithetic_pairs(masks: Bool[np.ndarray, "k1 k2 n"]) -> Int[np.ndarray, "k1 pairs 2"] | None:
    """The runs with complementary masks, in any order; None unless every run has a partner."""
    found = []
    for supersample in masks:
        waiting: dict[bytes, list[int]] = {}
        pairs = []
        for run, mask in enumerate(supersample):
            if partners := waiting.get((~mask).tobytes()):
                pairs.append((partners.pop(), run))
            else:
                waiting.setdefault(mask.tobytes(), []).append(run)
        if 2 * len(pairs) != len(supersample):
            return None
        found.append(pairs)
    return np.array(found)
