"""Drawing a design: from a pool, from a sampler, or inside a JAX program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from jaxtyping import Int, UInt8, UInt32

from genbound_jax.design.antithetic import with_complements
from genbound_jax.design.groups import GroupedPool
from genbound_jax.design.keys import Key, branch, key_words
from genbound_jax.design.sizes import row_count, training_size
from genbound_jax.design.supersamples import Design, Provenance, design_of
from genbound_jax.reading.alignment import index_of
from genbound_jax.reading.labels import included_positions
from genbound_jax.support.arrays import (
    MAX_MASK_BITS,
    AnyArray,
    ArrayInput,
    check_count,
    check_sizes,
    is_traced,
)

if TYPE_CHECKING:
    from jaxtyping import Array, PRNGKeyArray

_Data = TypeVar("_Data")


def _check_request(n: int, rows: int, k1: int, k2: int, antithetic: bool) -> None:
    check_sizes(k1, k2, rows)
    check_count("k1 x n", k1 * n, 1, MAX_MASK_BITS)
    if antithetic and k2 % 2:
        raise ValueError(
            f"Antithetic masks come in pairs, but k2 is {k2}. Use an even k2, or independent masks."
        )


def _check_included_fit(included: int, n: int, pool: int) -> None:
    rows, needed = row_count(n, pool), (included + 1) // 2
    if needed > rows:
        remedy = f"at least {needed}" if rows == n else f"at most {pool - needed}"
        raise ValueError(
            f"`include` has {included} samples, but at n = {n} the rows of a supersample hold {2 * rows}. "
            f"Include fewer, or use n of {remedy}."
        )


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


def _draw_masks(
    rng: np.random.Generator, k2: int, rows: int, antithetic: bool
) -> UInt8[np.ndarray, "k2 rows"]:
    bits = rng.random((k2 // 2 if antithetic else k2, rows), np.float32) < 0.5
    return (with_complements(bits) if antithetic else bits).astype(np.uint8)


def _drawn_supersamples(
    rngs: Sequence[np.random.Generator], pool: int, n: int, included: Int[np.ndarray, " included"]
) -> dict[str, Int[np.ndarray, "k1 ..."]]:
    """For n up to half of the pool: n rows for each supersample, which are drawn independently."""
    units = np.empty((len(rngs), n, 2), np.int32)
    for supersample, rng in enumerate(rngs):
        units[supersample] = rng.choice(pool, (n, 2), replace=False)
        if len(included):
            units[supersample] = _with_included(units[supersample], included, rng.spawn(1)[0])
    return {"indices": units}


def _dealt_supersamples(
    rngs: Sequence[np.random.Generator], pool: int, n: int, included: Int[np.ndarray, " included"]
) -> dict[str, Int[np.ndarray, "k1 ..."]]:
    """For a larger n: the rows of each supersample, its base, and the order in which they train.

    The rows take the samples that have been in a row least often, as if they were dealt from one deck that
    is shuffled again when it runs out.
    """
    k1, rows = len(rngs), pool - n
    units = np.empty((k1, rows, 2), np.int32)
    base = np.empty((k1, n - rows), np.int32)
    order = np.empty((k1, n), np.int32)
    times_dealt = np.zeros(pool, int)
    for supersample, rng in enumerate(rngs):
        times_dealt[included] = -1
        shuffled = rng.permutation(pool)
        deck = shuffled[times_dealt[shuffled].argsort(kind="stable")]
        dealt, base[supersample] = np.split(deck, [2 * rows])
        times_dealt[dealt] += 1
        units[supersample] = rng.permutation(dealt).reshape(rows, 2)
        order[supersample] = rng.permutation(n)
    return {"indices": units, "base": base, "order": order}


def _with_samples_of_groups(
    of_groups: Design, pool: GroupedPool, per_group: int, words: UInt32[np.ndarray, " 2"]
) -> Design:
    """From a design that has the numbers of groups, to one that has their samples."""
    included = np.array(of_groups.provenance.included, int)
    samples = np.empty((*of_groups.indices.shape, per_group), np.int32)
    base = np.empty((*of_groups.base.shape, per_group), np.int32)
    for supersample, groups in enumerate(of_groups.indices):
        # The first stream placed the included groups.
        _, rng = _supersample_rng(words, of_groups.n, supersample).spawn(2)
        samples[supersample] = pool.draw_samples(groups, per_group, included, rng)
        if base.size:
            base[supersample] = pool.draw_samples(of_groups.base[supersample], per_group, included, rng)
    design = of_groups._replace(
        indices=samples[..., 0].copy(), training_samples=samples, units=of_groups.indices
    )
    return design._replace(base=base.reshape(len(base), -1)) if base.size else design


def draw_design(
    key: Key,
    *,
    pool_size: int,
    n: float,
    k1: int = 5,
    k2: int = 40,
    antithetic: bool = True,
    include: ArrayInput | None = None,
    groups: ArrayInput | None = None,
    per_group: int | None = None,
) -> Design:
    """Draws each supersample from a pool without replacement, and its masks.

    Up to half of the pool, a supersample has n rows. For a larger n it has `pool_size - n` rows, and all
    other samples are its `base`, which trains in every run. Successive supersamples then take other samples
    into their rows, until each has had its turn.

    A larger k1 or k2 extends the design of a smaller one, so finished runs stay valid.

    Args:
        key: a JAX key or an integer seed.
        pool_size: the number of samples in the data.
        n: the size of a training set, below `pool_size`, or its share of the pool, such as 0.9.
        k1: the number of supersamples.
        k2: the number of masks for each supersample.
        antithetic: make mask 2j + 1 the complement of mask 2j. No core bound then falls below the gap.
        include: samples to put into every supersample, so that each is surely examined: their positions
            in the pool, or a boolean for each sample of it. Their own scores and tests are valid. The gap
            and the bounds are then for data that holds them, and the report says so.
        groups: an identifier for each sample of the pool, such as its patient. Whole groups are then trained
            on or held out, n counts groups, and the held-out risk is that on new groups. One random sample
            of each group, or the included one, stands for it in `indices`, and losses are taken on that.
        per_group: how many samples each group gives to a training set. A smaller group repeats some. By
            default it is the median size of the groups.

    Returns:
        A design with indices of shape (k1, rows, 2) and masks of shape (k1, k2, rows).

    >>> design = draw_design(0, pool_size=100, n=10, k1=2, k2=4, include=[7])
    >>> design.indices.shape, design.masks.shape, float(design.masks.mean())
    ((2, 10, 2), (2, 4, 10), 0.5)
    >>> [7 in supersample for supersample in design.indices]
    [True, True]
    >>> design = draw_design(0, pool_size=569, n=0.9)
    >>> design.indices.shape, design.base.shape, design.train_indices.shape
    ((5, 57, 2), (5, 455), (5, 40, 512))
    >>> patients = np.arange(100) // 4
    >>> draw_design(0, pool_size=100, n=10, k1=2, k2=4, groups=patients).train_indices.shape
    (2, 4, 40)
    """
    if groups is None and per_group is not None:
        raise ValueError("`per_group` is the number of samples that each group gives. Give `groups` too.")
    check_count("pool_size", pool_size, 0, 2**31 - 1)
    words = key_words(key)
    if is_traced(words):
        raise ValueError("gb.draw_design cannot take a traced key. Use gb.functional.draw_design.")

    # Without groups, each sample is a unit of its own.
    pool = None if groups is None else GroupedPool(groups, pool_size)
    unit_count = len(pool.sizes) if pool else pool_size
    n = training_size(n, unit_count, "groups" if pool else "samples")
    rows = row_count(n, unit_count)
    _check_request(n, rows, k1, k2, antithetic)
    included = included_positions(include, pool_size, index_of(groups))
    included_units = pool.groups_of_included(included) if pool else included
    _check_included_fit(len(included), n, unit_count)

    rngs = [_supersample_rng(words, n, supersample) for supersample in range(k1)]
    draw = _drawn_supersamples if rows == n else _dealt_supersamples
    arrays = draw(rngs, unit_count, n, included_units)
    masks = np.stack([_draw_masks(rng, k2, rows, antithetic) for rng in rngs])
    design = design_of(masks=masks, provenance=Provenance(int(pool_size), tuple(included.tolist())), **arrays)
    if pool is None:
        return design
    per_group = pool.checked_per_group(per_group, k1, rows)
    check_count("k1 x n x per_group", k1 * n * per_group, 1, MAX_MASK_BITS)
    return _with_samples_of_groups(design, pool, per_group, words)


def _dealt_in_jax(keys: PRNGKeyArray, pool: int, n: int) -> dict[str, Int[Array, "k1 ..."]]:
    """Like `_dealt_supersamples`, with a key for each supersample."""
    import jax

    rows = pool - n

    def deal(
        times_dealt: Int[Array, " pool"], key: PRNGKeyArray
    ) -> tuple[Int[Array, " pool"], dict[str, Int[Array, "..."]]]:
        deck_key, rows_key, order_key = jax.random.split(key, 3)
        shuffled = jax.random.permutation(deck_key, pool)
        deck = shuffled[jax.numpy.argsort(times_dealt[shuffled], stable=True)]
        dealt = jax.random.permutation(rows_key, deck[: 2 * rows])
        order = jax.random.permutation(order_key, n)
        arrays = {"indices": dealt.reshape(rows, 2), "base": deck[2 * rows :], "order": order}
        return times_dealt.at[dealt].add(1), arrays

    _, arrays = jax.lax.scan(deal, jax.numpy.zeros(pool, np.int32), keys)
    return arrays


def draw_traced_design(
    key: Key, *, pool_size: int, n: float, k1: int = 5, k2: int = 40, antithetic: bool = True
) -> Design:
    """Like `gb.draw_design`, in JAX, so that the key may be traced.

    The random stream is its own, so one key gives another design here than there. A sweep can be given
    the same key: its runs draw from other branches of it.

    Args:
        key: a JAX key or an integer seed.
        pool_size: the number of samples in the data.
        n: the size of a training set, below `pool_size`, or its share of the pool, such as 0.9.
        k1: the number of supersamples.
        k2: the number of masks for each supersample.
        antithetic: make mask 2j + 1 the complement of mask 2j.

    Returns:
        A design with indices of shape (k1, rows, 2) and masks of shape (k1, k2, rows).

    >>> import jax
    >>> draw = lambda seed: draw_traced_design(seed, pool_size=100, n=10, k1=2, k2=4)
    >>> jax.vmap(draw)(np.arange(3)).masks.shape
    (3, 2, 4, 10)
    """
    import jax

    check_count("pool_size", pool_size, 0, 2**31 - 1)
    n = training_size(n, pool_size)
    rows = row_count(n, pool_size)
    _check_request(n, rows, k1, k2, antithetic)
    root = branch(key, "design")
    keys = jax.vmap(lambda number: jax.random.split(jax.random.fold_in(root, number)))(np.arange(k1))
    index_keys, mask_keys = keys[:, 0], keys[:, 1]

    def draw_rows(key: PRNGKeyArray) -> Int[Array, "n 2"]:
        return jax.random.choice(key, pool_size, (n, 2), replace=False)

    def draw_masks(key: PRNGKeyArray) -> UInt8[AnyArray, "k2 rows"]:
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, np.arange(k2 // 2 if antithetic else k2))
        bits = jax.vmap(lambda key: jax.random.bernoulli(key, np.float32(0.5), (rows,)))(keys)
        return (with_complements(bits) if antithetic else bits).astype(np.uint8)

    if rows == n:
        arrays = {"indices": jax.vmap(draw_rows)(index_keys)}
    else:
        arrays = _dealt_in_jax(index_keys, pool_size, n)
    arrays = {name: array.astype(np.int32) for name, array in arrays.items()}
    return design_of(masks=jax.vmap(draw_masks)(mask_keys), provenance=Provenance(int(pool_size)), **arrays)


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
