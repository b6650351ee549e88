"""Drawing a design: from a pool, from a sampler, or inside a JAX program."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from jaxtyping import Bool, Int, UInt8

from genbound_jax.design.keys import Key, branch, key_words
from genbound_jax.design.supersamples import Design, Provenance, design_of
from genbound_jax.reading.alignment import index_of
from genbound_jax.reading.labels import group_numbers, included_positions
from genbound_jax.support.arrays import (
    MAX_MASK_BITS,
    MAX_ROWS,
    AnyArray,
    ArrayInput,
    check_count,
    check_sizes,
    is_traced,
    namespace,
)

if TYPE_CHECKING:
    from jaxtyping import Array, PRNGKeyArray

_Data = TypeVar("_Data")
_Positions = Int[np.ndarray, " count"]
_Rngs = Sequence[np.random.Generator]
# The arrays of one supersample, by their names in a design.
_Supersample = Mapping[str, Int[AnyArray, "..."]]


def training_size(n: float, pool: int, unit: str = "samples") -> int:
    """The size that `n` stands for in a pool of so many samples or groups. A share is rounded down.

    >>> training_size(0.9, 569), training_size(0.29, 100), training_size(512, 569)
    (512, 29, 512)
    """
    size = n
    if isinstance(n, float | np.floating):
        if not (0 < n < 1 or (n > 1 and float(n).is_integer())):
            raise ValueError(f"`n` must be a whole number, or a share between 0 and 1 such as 0.9, not {n}.")
        # Through text and a rounding, 0.29 of 100 is 29, and not 28.999.
        size = math.floor(round(float(str(n)) * pool, 6)) if n < 1 else int(n)
        if not size:
            raise ValueError(f"A share of {n} of {pool:,} {unit} is less than one. Raise `n`.")
    check_count("n", size, 1, MAX_ROWS)
    if size >= pool:
        counted = "With `groups`, n counts groups. " if unit == "groups" else ""
        remedy = f"Use n of at most {pool - 1:,}, or a share such as 0.9." if pool > 1 else "Use more data."
        raise ValueError(
            f"{counted}Some {unit} must be held out, but n is {size:,} and there are {pool:,}. {remedy}"
        )
    return int(size)


def _checked_rows(n: int, pool: int, k1: int, k2: int, antithetic: bool) -> int:
    """Each row holds one sample out, so beyond half of the pool there are fewer rows than n."""
    rows = min(n, pool - n)
    check_sizes(k1, k2, rows)
    check_count("k1 x n", k1 * n, 1, MAX_MASK_BITS)
    if antithetic and k2 % 2:
        raise ValueError(
            f"Antithetic masks come in pairs, but k2 is {k2}. Use an even k2, or independent masks."
        )
    return rows


def _as_masks(bits: Bool[AnyArray, "k1 drawn rows"], antithetic: bool) -> UInt8[AnyArray, "k1 k2 rows"]:
    """If they are antithetic, each mask that was drawn is followed by its complement."""
    if antithetic:
        pairs = namespace(bits).stack([bits, ~bits], 2)
        bits = pairs.reshape(len(bits), -1, bits.shape[2])
    return bits.astype(np.uint8)


def _drawn(rngs: _Rngs, pool: int, n: int, included: _Positions) -> Iterator[_Supersample]:
    """For n up to half of the pool: n rows for each supersample, which are drawn independently."""
    for rng in rngs:
        rows = rng.choice(pool, (n, 2), replace=False)
        if len(included):  # Each that was not drawn takes the place of a random one that is not included.
            missing = np.setdiff1d(included, rows)
            free_places = np.flatnonzero(~np.isin(rows, included))
            (placing,) = rng.spawn(1)
            rows.flat[placing.choice(free_places, len(missing), replace=False)] = missing
        yield {"indices": rows}


def _dealt(rngs: _Rngs, pool: int, n: int, included: _Positions) -> Iterator[_Supersample]:
    """For a larger n: the rows of each supersample, its base, and the order in which they train.

    The rows take the samples that have been in a row least often, as if they were dealt from one deck that
    is shuffled again when it runs out.
    """
    times_dealt = np.zeros(pool, int)
    for rng in rngs:
        times_dealt[included] = -1
        shuffled = rng.permutation(pool)
        deck = shuffled[times_dealt[shuffled].argsort(kind="stable")]
        dealt, base = np.split(deck, [2 * (pool - n)])
        times_dealt[dealt] += 1
        rows = rng.permutation(dealt).reshape(-1, 2)
        yield {"indices": rows, "base": base, "order": rng.permutation(n)}


def _groups_of_included(group_of: _Positions, included: _Positions) -> _Positions:
    """The groups that included samples stand for."""
    groups, counts = np.unique(group_of[included], return_counts=True)
    if (counts > 1).any():
        first, second, *_ = included[group_of[included] == groups[counts.argmax()]]
        raise ValueError(
            f"`include` has the samples {first} and {second} of one group, but only one sample stands "
            "for a group in a supersample. Include at most one of each group."
        )
    return groups


def _with_samples(of_groups: Design, group_of: _Positions, per_group: int, rngs: _Rngs) -> Design:
    """From a design that has the numbers of groups, to one that has `per_group` samples of each."""
    group_sizes = np.bincount(group_of)
    group_starts, by_group = group_sizes.cumsum() - group_sizes, group_of.argsort(kind="stable")

    def draw(groups: Int[np.ndarray, "*places"], rng: np.random.Generator) -> Int[np.ndarray, "*places each"]:
        """The first samples of each group in a random order, which starts again if the group is too small.

        The very first stands for the group. An included sample takes that place.
        """
        places = groups.ravel()
        sizes = group_sizes[places]
        starts = sizes.cumsum() - sizes

        # All samples of these groups, one group after another.
        place_of = np.repeat(np.arange(len(places)), sizes)
        number_in_group = np.arange(len(place_of)) - starts[place_of]
        samples = by_group[group_starts[places][place_of] + number_in_group]

        priorities = np.where(np.isin(samples, of_groups.provenance.included), -1, rng.random(len(samples)))
        shuffled = samples[np.lexsort((priorities, place_of))]
        taken = starts[:, None] + np.arange(per_group) % sizes[:, None]
        return shuffled[taken].reshape(*groups.shape, per_group)

    samples = np.array(list(map(draw, of_groups.indices, rngs)), np.int32)
    base = np.array(list(map(draw, of_groups.base, rngs)), np.int32).reshape(len(samples), -1)
    design = of_groups._replace(
        indices=samples[..., 0].copy(), training_samples=samples, units=of_groups.indices
    )
    return design._replace(base=base) if base.size else design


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
    group_of = None if groups is None else group_numbers(groups, pool_size)
    units = pool_size if group_of is None else len(np.bincount(group_of))
    n = training_size(n, units, "samples" if group_of is None else "groups")
    rows = _checked_rows(n, units, k1, k2, antithetic)
    included = included_positions(include, pool_size, index_of(groups))
    included_units = included if group_of is None else _groups_of_included(group_of, included)
    if (needed := math.ceil(len(included) / 2)) > rows:
        remedy = f"at least {needed}" if rows == n else f"at most {units - needed}"
        raise ValueError(
            f"`include` has {len(included)} samples, but at n = {n} the rows of a supersample hold "
            f"{2 * rows}. Include fewer, or use n of {remedy}."
        )

    seeds = [[*words, n, supersample] for supersample in range(k1)]
    rngs = [np.random.default_rng(seed) for seed in seeds]
    draw = _drawn if rows == n else _dealt
    supersamples = list(draw(rngs, units, n, included_units))
    arrays = {name: np.array([each[name] for each in supersamples], np.int32) for name in supersamples[0]}
    drawn_masks = k2 // 2 if antithetic else k2
    bits = np.stack([rng.random((drawn_masks, rows), np.float32) < 0.5 for rng in rngs])
    provenance = Provenance(int(pool_size), tuple(included.tolist()))
    design = design_of(masks=_as_masks(bits, antithetic), provenance=provenance, **arrays)
    if group_of is None:
        return design

    per_group = int(np.median(np.bincount(group_of))) if per_group is None else per_group
    check_count("per_group", per_group, 1, MAX_MASK_BITS // (k1 * max(2 * rows, n)))
    # The first stream of each supersample placed the included groups.
    rngs = [np.random.default_rng(seed).spawn(2)[1] for seed in seeds]
    return _with_samples(design, group_of, per_group, rngs)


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
    rows = _checked_rows(n, pool_size, k1, k2, antithetic)
    root = branch(key, "design")
    keys = jax.vmap(lambda number: jax.random.split(jax.random.fold_in(root, number)))(np.arange(k1))
    index_keys, mask_keys = keys[:, 0], keys[:, 1]

    def draw_rows(key: PRNGKeyArray) -> Int[Array, "n 2"]:
        return jax.random.choice(key, pool_size, (n, 2), replace=False)

    def deal(times_dealt: Int[Array, " pool"], key: PRNGKeyArray) -> tuple[Int[Array, " pool"], _Supersample]:
        """One turn of `_dealt`."""
        deck_key, rows_key, order_key = jax.random.split(key, 3)
        shuffled = jax.random.permutation(deck_key, pool_size)
        deck = shuffled[jax.numpy.argsort(times_dealt[shuffled], stable=True)]
        dealt = jax.random.permutation(rows_key, deck[: 2 * rows])
        order = jax.random.permutation(order_key, n)
        arrays = {"indices": dealt.reshape(rows, 2), "base": deck[2 * rows :], "order": order}
        return times_dealt.at[dealt].add(1), arrays

    def draw_bits(key: PRNGKeyArray) -> Bool[Array, "drawn rows"]:
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, np.arange(k2 // 2 if antithetic else k2))
        return jax.vmap(lambda key: jax.random.bernoulli(key, np.float32(0.5), (rows,)))(keys)

    if rows == n:
        arrays: _Supersample = {"indices": jax.vmap(draw_rows)(index_keys)}
    else:
        _, arrays = jax.lax.scan(deal, jax.numpy.zeros(pool_size, np.int32), index_keys)
    arrays = {name: array.astype(np.int32) for name, array in arrays.items()}
    masks = _as_masks(jax.vmap(draw_bits)(mask_keys), antithetic)
    return design_of(masks=masks, provenance=Provenance(int(pool_size)), **arrays)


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
