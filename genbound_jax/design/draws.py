"""Drawing a design: from a pool, from a sampler, or inside a JAX program."""

from __future__ import annotations

from collections.abc import Callable, Set
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from jaxtyping import Int, UInt8, UInt32

from genbound_jax.design.antithetic import with_complements
from genbound_jax.design.groups import GroupedPool
from genbound_jax.design.keys import Key, branch, key_words
from genbound_jax.design.supersamples import Design, GroupedDesign, Provenance
from genbound_jax.support.arrays import AnyArray, ArrayInput, as_numbers, check_count, check_sizes, is_traced

if TYPE_CHECKING:
    from jaxtyping import PRNGKeyArray

_Data = TypeVar("_Data")


def _check_request(pool_size: int, n: int, k1: int, k2: int, antithetic: bool) -> None:
    check_sizes(k1, k2, n)
    check_count("pool_size", pool_size, 0, 2**31 - 1)
    if antithetic and k2 % 2:
        raise ValueError(
            f"Antithetic masks come in pairs, but k2 is {k2}. Use an even k2, or independent masks."
        )


def _check_enough_samples(pool_size: int, n: int) -> None:
    if pool_size < 2 * n:
        raise ValueError(
            f"A supersample of n = {n} rows needs a pool of 2n = {2 * n} samples, but there are "
            f"{pool_size}. Use n of at most {pool_size // 2}, or more data."
        )


def _included_positions(include: ArrayInput | None, pool_size: int, n: int) -> Int[np.ndarray, " included"]:
    """The distinct positions that `include` names, in rising order."""
    if include is None:
        return np.empty(0, int)
    given = np.atleast_1d(as_numbers(list(include) if isinstance(include, Set) else include, "include"))
    if given.dtype == bool and given.shape == (pool_size,):
        given = np.flatnonzero(given)
    if given.size and (given.ndim != 1 or given.dtype.kind not in "iu"):
        raise ValueError(
            f"`include` must be a list of positions in the pool, or {pool_size} booleans, but is "
            f"{given.dtype} with shape {given.shape}."
        )
    outside = given[(given < 0) | (given >= pool_size)]
    if len(outside):
        raise ValueError(f"`include` must hold positions from 0 to {pool_size - 1}, but holds {outside[0]}.")
    positions = np.unique(given).astype(int)
    if len(positions) > 2 * n:
        raise ValueError(
            f"`include` has {len(positions)} samples, but a supersample of n = {n} rows holds {2 * n}. "
            f"Include fewer, or use n of at least {(len(positions) + 1) // 2}."
        )
    return positions


def _with_included(
    drawn: Int[np.ndarray, "n 2"], included: Int[np.ndarray, " included"], rng: np.random.Generator
) -> Int[np.ndarray, "n 2"]:
    """Each included sample that was not drawn takes the place of a random one that is not included."""
    missing = np.setdiff1d(included, drawn)
    free_places = np.flatnonzero(~np.isin(drawn, included))
    supersample = drawn.copy()
    supersample.flat[rng.choice(free_places, len(missing), replace=False)] = missing
    return supersample


def _supersample_rng(words: UInt32[np.ndarray, " 2"], n: int, supersample: int) -> np.random.Generator:
    return np.random.default_rng([*words, n, supersample])


def _draw_units(
    words: UInt32[np.ndarray, " 2"],
    count: int,
    included: Int[np.ndarray, " included"],
    shape: tuple[int, int, int],
    antithetic: bool,
) -> tuple[Int[np.ndarray, "k1 n 2"], UInt8[np.ndarray, "k1 k2 n"]]:
    """Supersamples of `count` samples or groups, and masks of this `shape`."""
    k1, k2, n = shape
    units = np.empty((k1, n, 2), np.int32)
    masks = np.empty(shape, np.uint8)
    for supersample in range(k1):
        rng = _supersample_rng(words, n, supersample)
        units[supersample] = rng.choice(count, (n, 2), replace=False)
        bits = rng.random((k2 // 2 if antithetic else k2, n), np.float32) < 0.5
        masks[supersample] = with_complements(bits) if antithetic else bits
        if len(included):  # A stream of its own makes the places independent of k2.
            units[supersample] = _with_included(units[supersample], included, rng.spawn(1)[0])
    return units, masks


def draw_design(
    key: Key,
    *,
    pool_size: int,
    n: int,
    k1: int = 5,
    k2: int = 40,
    antithetic: bool = True,
    include: ArrayInput | None = None,
    groups: ArrayInput | None = None,
    per_group: int | None = None,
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
        include: samples to put into every supersample, so that each is surely examined: at most 2n positions
            in the pool, or a boolean for each sample of it. Their own scores and tests are valid. The gap
            and the bounds are then for data that holds them, and the report says so.
        groups: an identifier for each sample of the pool, such as its patient. Whole groups are then trained
            on or held out, n counts groups, and the held-out risk is that on new groups. One random sample
            of each group, or the included one, stands for it in `indices`, and losses are taken on that.
        per_group: how many samples each group gives to a training set. A smaller group repeats some. By
            default it is the median size of the groups.

    Returns:
        A design with indices of shape (k1, n, 2) and masks of shape (k1, k2, n).

    >>> design = draw_design(0, pool_size=100, n=10, k1=2, k2=4, include=[7])
    >>> design.indices.shape, design.masks.shape, float(design.masks.mean())
    ((2, 10, 2), (2, 4, 10), 0.5)
    >>> [7 in supersample for supersample in design.indices]
    [True, True]
    >>> patients = np.arange(100) // 4
    >>> draw_design(0, pool_size=100, n=10, k1=2, k2=4, groups=patients).train_indices.shape
    (2, 4, 40)
    """
    if groups is None and per_group is not None:
        raise ValueError("`per_group` is the number of samples that each group gives. Give `groups` too.")
    _check_request(pool_size, n, k1, k2, antithetic)
    included = _included_positions(include, pool_size, n)
    words = key_words(key)
    if is_traced(words):
        raise ValueError("gb.draw_design cannot take a traced key. Use gb.functional.draw_design.")

    provenance = Provenance(int(pool_size), tuple(included.tolist()))
    if groups is None:
        _check_enough_samples(pool_size, n)
        return Design(*_draw_units(words, pool_size, included, (k1, k2, n), antithetic), provenance)

    pool = GroupedPool(groups, pool_size)
    per_group = pool.checked_per_group(per_group, k1, n)
    included_groups = pool.groups_of_included(included)
    units, masks = _draw_units(words, len(pool.sizes), included_groups, (k1, k2, n), antithetic)
    samples = np.empty((k1, n, 2, per_group), np.int32)
    for supersample in range(k1):
        _, rng = _supersample_rng(words, n, supersample).spawn(2)  # The first stream placed included groups.
        samples[supersample] = pool.draw_samples(units[supersample], per_group, included, rng)
    return GroupedDesign(samples[..., 0].copy(), masks, samples, units, provenance)


def draw_traced_design(
    key: Key, *, pool_size: int, n: int, k1: int = 5, k2: int = 40, antithetic: bool = True
) -> Design:
    """Like `gb.draw_design`, in JAX, so that the key may be traced.

    The random stream is its own, so one key gives another design here than there. A sweep can be given
    the same key: its runs draw from other branches of it.

    Args:
        key: a JAX key or an integer seed.
        pool_size: the number of samples in the data, at least 2n.
        n: the size of a training set.
        k1: the number of supersamples.
        k2: the number of masks for each supersample.
        antithetic: make mask 2j + 1 the complement of mask 2j.

    Returns:
        A design with indices of shape (k1, n, 2) and masks of shape (k1, k2, n).

    >>> import jax
    >>> draw = lambda seed: draw_traced_design(seed, pool_size=100, n=10, k1=2, k2=4)
    >>> jax.vmap(draw)(np.arange(3)).masks.shape
    (3, 2, 4, 10)
    """
    import jax

    _check_request(pool_size, n, k1, k2, antithetic)
    _check_enough_samples(pool_size, n)
    root = branch(key, "design")
    drawn_masks = np.arange(k2 // 2 if antithetic else k2)

    def supersample(number: Int[AnyArray, ""]) -> tuple[Int[AnyArray, "n 2"], UInt8[AnyArray, "k2 n"]]:
        index_key, mask_key = jax.random.split(jax.random.fold_in(root, number))
        indices = jax.random.choice(index_key, pool_size, (n, 2), replace=False)
        mask_keys = jax.vmap(jax.random.fold_in, (None, 0))(mask_key, drawn_masks)
        bits = jax.vmap(lambda key: jax.random.bernoulli(key, np.float32(0.5), (n,)))(mask_keys)
        masks = with_complements(bits) if antithetic else bits
        return indices.astype(np.int32), masks.astype(np.uint8)

    indices, masks = jax.vmap(supersample)(jax.numpy.arange(k1))
    return Design(indices, masks, Provenance(int(pool_size)))


def fresh_design(key: Key, *, n: int, k1: int, k2: int, antithetic: bool) -> Design:
    """The design of data that holds k1 supersamples one after another, each in the order of its rows.

    Neighbours share a row, so the order of the data must be random.
    """
    masks = draw_design(key, pool_size=2 * n, n=n, k1=k1, k2=k2, antithetic=antithetic).masks
    indices = np.arange(k1 * n * 2, dtype=np.int32).reshape(k1, n, 2)
    return Design(indices, masks, Provenance(indices.size))


def sample_design(
    key: Key,
    sampler: Callable[[PRNGKeyArray, int], _Data],
    *,
    n: int,
    k1: int = 5,
    k2: int = 40,
    antithetic: bool = True,
) -> tuple[_Data, Design]:
    """Draws fresh samples for every supersample, and their design.

    Args:
        key: a JAX key or an integer seed.
        sampler: `sampler(key, count)` returns an array, or a pytree of arrays, with `count` independent
            samples on the first axis. They may come in any order, since the design pairs them at random.
        n: the size of a training set.
        k1: the number of supersamples.
        k2: the number of masks for each supersample.
        antithetic: make mask 2j + 1 the complement of mask 2j.

    Returns:
        The data, which has 2n x k1 samples, and its design. `labels[design.indices]` arranges the labels.

    >>> import jax
    >>> data, design = sample_design(0, lambda key, count: jax.random.normal(key, (count, 3)), n=10, k1=2)
    >>> data.shape, design.indices.shape
    ((40, 3), (2, 10, 2))
    """
    import jax

    check_sizes(k1, k2, n)
    shuffles, masks = draw_design(key, pool_size=2 * n, n=n, k1=k1, k2=k2, antithetic=antithetic)
    starts = 2 * n * np.arange(k1, dtype=np.int32)
    indices = starts[:, None, None] + shuffles

    root = branch(key, "samples")
    parts = [sampler(jax.random.fold_in(root, supersample), 2 * n) for supersample in range(k1)]
    leaves = jax.tree.leaves(parts)
    if any(np.shape(leaf)[:1] != (2 * n,) for leaf in leaves):
        raise ValueError(f"sampler(key, {2 * n}) must return arrays with {2 * n} samples on the first axis.")
    if is_traced(*leaves):
        raise ValueError("gb.sample_design cannot be traced. Draw a pool, and use gb.functional.draw_design.")
    data = jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)
    return data, Design(indices, masks, Provenance(indices.size))
