"""Bounds whose variables are too wide for a count table: f-CMI, and all 2^m losses of a tuple."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped, UInt32

from genbound_jax.core.formulas import square_root
from genbound_jax.core.information import entropy, repeats
from genbound_jax.core.numerics import total
from genbound_jax.counting import packing

MAX_M = 3
# The losses of all mixtures, the mask bits of each tuple's rows as words of runs, and the valid entries.
_TileInput = tuple[
    Shaped[Array, "runs mixtures lines width"],
    UInt32[Array, "k1 words lines width m"],
    Bool[Array, "lines width"],
]


def f_cmi(
    predictions: Int[np.ndarray, "k1 k2 n"], masks: Bool[np.ndarray, "k1 k2 n"], reference: bool
) -> Float[np.ndarray, "k1 n"]:
    """The term of each row, sqrt(2 I(its two predictions; its mask bit)), from the code of those two."""
    codes, bits = predictions.swapaxes(1, 2), masks.swapaxes(1, 2)
    prior = np.log(2) if reference else entropy(bits)
    information = prior + entropy(codes) - entropy(2 * codes + bits)
    return square_root(np.where(information < 1e-13, 0, information))


@dataclasses.dataclass(frozen=True)
class AllLosses:
    """Theorem 4.1 for 0/1 losses: its terms within each supersample, added along each line of a tile."""

    k2: int
    reference: bool

    def __call__(self, _: None, item: _TileInput) -> Float[Array, "k1 lines"]:
        mixed, held_out, valid = item
        k1, m = len(held_out), held_out.shape[-1]
        by_role = (mixed > 0).reshape(k1, self.k2, *mixed.shape[1:]).astype(jnp.uint16)

        # The m mask bits of a tuple as one number.
        masks = packing.unpack(held_out, self.k2).astype(jnp.uint16)
        bits = sum(masks[..., place] << (m - 1 - place) for place in range(m))

        # All 2^m losses as one number, with a bit for each choice of columns.
        codes = sum(by_role[:, :, roles] << (roles ^ bits) for roles in range(2**m))

        information = jax.lax.map(lambda each: self._information(each[0], each[1], m), (codes, bits))
        terms = square_root(jnp.maximum(information, 0))
        return jnp.where(valid, terms, 0).sum(-1)

    def _information(
        self, codes: Int[Array, "k2 *tile"], bits: Int[Array, "k2 *tile"], m: int
    ) -> Float[Array, "*tile"]:
        """The mean over runs of log(P / Q). These are whole numbers, so independence gives exactly 0."""
        variables = jnp.stack([codes << m | bits, codes, bits], 1)
        of_both, of_codes, of_bits = repeats(variables).astype(jnp.float32).swapaxes(0, 1)
        p = of_both * self.k2
        q = of_codes * (self.k2 / 2**m if self.reference else of_bits)
        return total(jnp.where(p == q, 0, jnp.log(p / q))) / self.k2
