"""0/1 losses as bits: up to 32 runs in a word, so that one AND and one population count serve them all."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, UInt32

from genbound_jax import devices
from genbound_jax.core.numerics import total
from genbound_jax.support.arrays import AnyArray, namespace


def word_shape(k2: int) -> tuple[int, int]:
    """The words for one supersample's runs, and the bits used in each: 33 runs are 2 words of 17."""
    words = -(-k2 // 32)
    return words, -(-k2 // words)


def _pack_on_host(bits: Bool[np.ndarray, "k1 words used *batch"]) -> UInt32[np.ndarray, "k1 words *batch"]:
    """By way of bytes, which move a quarter as much memory as words."""
    k1, words, used, *batch = bits.shape
    byte_count = -(-used // 8)
    padded = np.zeros((k1, words, 8 * byte_count, *batch), np.uint8)
    padded[:, :, :used] = bits
    by_byte = padded.reshape(k1, words, byte_count, 8, *batch)
    in_bytes = np.einsum("kwbi...,i->kwb...", by_byte, 2 ** np.arange(8, dtype=np.uint8))
    return np.einsum("kwb...,b->kw...", in_bytes, 256 ** np.arange(byte_count, dtype=np.uint32))


def pack(bits: Bool[AnyArray, "k1 k2 *batch"]) -> UInt32[AnyArray, "k1 words *batch"]:
    """Packs the run axis. Spare bits are 0."""
    xp = namespace(bits)
    k1, k2, *batch = bits.shape
    words, used = word_shape(k2)
    if spare := words * used - k2:
        bits = xp.pad(bits, [(0, 0), (0, spare), *[(0, 0)] * len(batch)])
    by_word = bits.reshape(k1, words, used, *batch)
    if isinstance(by_word, np.ndarray):
        return _pack_on_host(by_word)
    values = 2 ** np.arange(used, dtype=np.uint32).reshape(-1, *[1] * len(batch))
    return jnp.where(by_word, values, 0).sum(2, dtype=np.uint32)


def pack_runs(
    bits_of: Callable[[Int[Array, ""], Int[Array, ""]], Bool[Array, "*batch"]], k1: int, k2: int
) -> UInt32[Array, "k1*words 2 *batch"]:
    """Packs `bits_of(run, role)`, a word at a time, and stores only words. Spare bits are arbitrary.

    A CPU takes the runs of a word one by one, which stays in its cache. An accelerator takes them together.
    """
    words, used = word_shape(k2)
    runs = np.arange(k1)[:, None] * k2 + np.minimum(np.arange(words * used), k2 - 1)
    runs = runs.reshape(-1, used).repeat(2, 0).astype(np.int32)
    roles = np.arange(len(runs), dtype=np.int32) % 2
    empty = jnp.zeros(jax.eval_shape(bits_of, roles[0], roles[0]).shape, jnp.uint32)

    def word(runs: Int[Array, " used"], role: Int[Array, ""]) -> UInt32[Array, "*batch"]:
        if not devices.on_cpu():
            return jnp.asarray(pack(jax.vmap(bits_of, (0, None))(runs, role)[None]))[0, 0]

        def add(place: Array, word: UInt32[Array, "*batch"]) -> UInt32[Array, "*batch"]:
            bit = np.uint32(1) << place.astype(jnp.uint32)
            return word | jnp.where(bits_of(runs[place], role), bit, 0)

        return jax.lax.fori_loop(0, used, add, empty)

    return jax.lax.map(lambda each: word(*each), (runs, roles)).reshape(-1, 2, *empty.shape)


def unpack(words: UInt32[AnyArray, "k1 words *batch"], k2: int) -> Bool[AnyArray, "k1 k2 *batch"]:
    """Undoes `pack`."""
    places = np.arange(word_shape(k2)[1], dtype=np.uint32).reshape(-1, *[1] * (words.ndim - 2))
    bits = (words[:, :, None] >> places) & 1
    return bits.astype(bool).reshape(len(words), -1, *words.shape[2:])[:, :k2]


def count_cells(
    sides: UInt32[AnyArray, "2 k1 words *batch"],
    train: UInt32[AnyArray, "k1 words *batch"],
    test: UInt32[AnyArray, "k1 words *batch"],
) -> Int[AnyArray, "2 2 2 k1 *batch"]:
    """The table of (s, minus, plus). `sides` marks the runs with s = 0 and those with s = 1."""
    xp = namespace(train)
    cells = []
    for side, minus, plus in ((sides[0], train, test), (sides[1], test, train)):
        for one, other in itertools.product((~minus, minus), (~plus, plus)):
            in_each_word = xp.bitwise_count(side & one & other).astype(np.int32)
            cells.append(total(in_each_word.swapaxes(0, 1)))
    return xp.stack(cells).reshape(2, 2, 2, *cells[0].shape)


def count_by_run(words: UInt32[AnyArray, "k1 words *batch tuples"], k2: int) -> Int[AnyArray, "k1 k2 *batch"]:
    """The number of tuples at which each run's bit is set.

    Each half of a byte counts for one run, so eight runs share an addition, for up to 8 tuples. Then each
    byte counts for one run, and a block of 128 tuples cannot overflow it.
    """
    k1, word_count, *batch, tuples = words.shape
    in_a_block = min(tuples, 128)
    if spare := -tuples % in_a_block:
        words = namespace(words).pad(words, [(0, 0)] * (words.ndim - 1) + [(0, spare)])
    parts = math.gcd(in_a_block, 8) if in_a_block > 32 else 1  # Shorter parts would not fill a CPU's vectors.
    blocks = words.reshape(k1, word_count, 1, math.prod(batch), -1, parts, in_a_block // parts)
    places = np.arange(4, dtype=np.uint32)[:, None, None, None]
    one_bit_each = [(blocks[..., part, :] >> places) & np.uint32(0x11111111) for part in range(parts)]
    eight_counts = sum(one_bit_each[1:], one_bit_each[0])
    four_counts = (eight_counts[:, :, None] >> 4 * places[:2, None]) & np.uint32(0x0F0F0F0F)
    by_block = (four_counts.sum(-1, dtype=np.uint32)[:, :, None] >> 8 * places[:, None]) & 255
    by_bit = by_block.sum(-1, dtype=np.uint32).reshape(k1, word_count, 32, *batch)
    _, used = word_shape(k2)
    return by_bit[:, :, :used].reshape(k1, -1, *batch)[:, :k2]
