"""Bounds whose variables are too wide for a count table: f-CMI, and all 2^m losses of a tuple."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from genbound_jax.core.formulas import square_root
from genbound_jax.core.information import entropy, repeats
from genbound_jax.core.numerics import total
from genbound_jax.counting import packing, stream
from genbound_jax.counting.source import Route, Source, StreamedRoute
from genbound_jax.counting.tile import TileCounter
from genbound_jax.counting.tuples import Tile

MAX_M = 3


def _f_cmi(
    predictions: Int[np.ndarray, "k1 k2 n"], masks: Bool[np.ndarray, "k1 k2 n"], reference: bool
) -> Float[np.ndarray, "k1 n"]:
    """The term of each row, sqrt(2 I(its two predictions; its mask bit)), from the code of those two."""
    codes, bits = predictions.swapaxes(1, 2), masks.swapaxes(1, 2)
    prior = np.log(2) if reference else entropy(bits)
    information = prior + entropy(codes) - entropy(2 * codes + bits)
    return square_root(np.where(information < 1e-13, 0, information))


def _all_losses(counter: TileCounter, item: PyTree) -> Float[Array, "k1 lines"]:
    """Theorem 4.1 for 0/1 losses: its terms, added along each line of a tile.

    The item is the losses of all mixtures, each tuple's mask bits as words of runs, and the valid entries.
    """
    mixed, held_out, valid = item
    k2, m = counter.k2, held_out.shape[-1]
    by_role = (mixed > 0).reshape(counter.k1, k2, *mixed.shape[1:]).astype(jnp.uint16)

    # The m mask bits of a tuple as one number.
    masks = packing.unpack(held_out, k2).astype(jnp.uint16)
    bits = sum(masks[..., place] << (m - 1 - place) for place in range(m))

    # All 2^m losses as one number, with a bit for each choice of columns.
    codes = sum(by_role[:, :, roles] << (roles ^ bits) for roles in range(2**m))

    def information(codes: Int[Array, "k2 *tile"], bits: Int[Array, "k2 *tile"]) -> Float[Array, "*tile"]:
        """The mean over runs of log(P / Q). These are whole numbers, so independence gives exactly 0."""
        variables = jnp.stack([codes << m | bits, codes, bits], 1)
        of_both, of_codes, of_bits = repeats(variables).astype(jnp.float32).swapaxes(0, 1)
        p = of_both * k2
        q = of_codes * (k2 / 2**m if counter.recipe.reference else of_bits)
        return total(jnp.where(p == q, 0, jnp.log(p / q))) / k2

    informations = jax.lax.map(lambda each: information(*each), (codes, bits))
    roots = square_root(jnp.maximum(informations, 0))
    return jnp.where(valid, roots, 0).sum(-1)


def terms(
    route: Route,
    mixed: Source,
    masks: Bool[np.ndarray, "k1 k2 n"],
    counter: TileCounter,
    row_tuples: Float[np.ndarray, " n"],
) -> dict[str, Float[np.ndarray, " k1"]]:
    """The means over a route's tuples, within each supersample, from the losses of all mixtures of halves."""
    assert isinstance(route, StreamedRoute), "No other route is planned for wide terms."
    held_out = np.asarray(packing.pack(masks))

    def inputs(batch: Tile) -> PyTree:
        return mixed.losses(batch.where), np.moveaxis(held_out[:, :, batch.where], 2, 0), batch.valid

    sums = {"all_losses": np.zeros(mixed.k1)}
    for tile, by_line in stream.results(route, _all_losses, counter, inputs):
        sums["all_losses"] += by_line.sum(1, float) if tile.repeats is None else by_line @ tile.repeats
    if mixed.predictions is not None:
        sums["f_cmi"] = _f_cmi(mixed.predictions, masks, counter.recipe.reference) @ row_tuples
    return {name: values / row_tuples.sum() for name, values in sums.items()}
