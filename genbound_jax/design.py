"""Supersamples and masks: which samples each of the k1 x k2 runs trains on."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int, UInt8, UInt32

from genbound_jax.arrays import check_count, check_sizes

if TYPE_CHECKING:  # Importing this name imports JAX, which drawing a design does not need.
    from jaxtyping import PyTree


class Design(NamedTuple):
    """k1 supersamples of n rows and 2 columns, and k2 masks for each.

    Attributes:
        indices: the position in the data of each sample.
        masks: the column of each row that trains.
    """

    indices: Int[np.ndarray, "k1 n 2"]
    masks: UInt8[np.ndarray, "k1 k2 n"]

    @property
    def train_indices(self) -> Int[np.ndarray, "k1 k2 n"]:
        """The samples that each run trains on."""
        return np.where(self.masks, self.indices[:, None, :, 1], self.indices[:, None, :, 0])

    @property
    def test_indices(self) -> Int[np.ndarray, "k1 k2 n"]:
        """The samples that each run holds out."""
        return np.where(self.masks, self.indices[:, None, :, 0], self.indices[:, None, :, 1])


def key_words(key: Any) -> UInt32[np.ndarray, " 2"]:
    """The words of a JAX key, or of `jax.random.key(key)` for an integer, without starting JAX."""
    if isinstance(key, int | np.integer):
        check_count("The seed", key, 0, 2**32 - 1)
        return np.array([0, key], np.uint32)
    import jax

    try:
        words = np.asarray(jax.random.key_data(key))
    except TypeError:
        words = np.empty(0)
    if words.shape != (2,):
        raise ValueError(f"key must be one jax.random.key(seed) or an integer seed, but is {key!r}.")
    return words


def draw_design(
    key: Any, *, pool_size: int, n: int, k1: int = 5, k2: int = 40, antithetic: bool = True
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
    indices, masks = np.empty((k1, n, 2), np.int32), np.empty((k1, k2, n), np.uint8)
    for supersample in range(k1):
        rng = np.random.default_rng([*key_words(key), n, supersample])
        indices[supersample] = rng.choice(pool_size, (n, 2), replace=False)
        bits = rng.random((k2 // 2 if antithetic else k2, n), np.float32) < 0.5
        masks[supersample] = np.stack([bits, ~bits], 1).reshape(k2, n) if antithetic else bits
    return Design(indices, masks)


def sample_design(
    key: Any,
    sampler: Callable[[Any, int], PyTree],
    *,
    n: int,
    k1: int = 5,
    k2: int = 40,
    antithetic: bool = True,
) -> tuple[PyTree, Design]:
    """Draws fresh samples for every supersample, and returns them with their design.

    `sampler(key, count)` returns a pytree whose leaves have `count` independent samples on their first axis.
    """
    import jax

    check_sizes(k1, k2, n)
    masks = draw_design(key, pool_size=2 * n, n=n, k1=k1, k2=k2, antithetic=antithetic).masks
    # A sweep folds run indices into the same key; this branch of it is past any of them.
    root = jax.random.fold_in(jax.random.wrap_key_data(jax.numpy.asarray(key_words(key))), 2**31 - 1)
    parts = [sampler(jax.random.fold_in(root, supersample), 2 * n) for supersample in range(k1)]
    if any(np.shape(leaf)[:1] != (2 * n,) for leaf in jax.tree.leaves(parts)):
        raise ValueError(f"sampler(key, {2 * n}) must return arrays with {2 * n} samples on the first axis.")
    data = jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)
    return data, Design(np.arange(k1 * n * 2, dtype=np.int32).reshape(k1, n, 2), masks)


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
