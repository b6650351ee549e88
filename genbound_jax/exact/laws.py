"""Operations on finite probability laws that are held as arrays."""

from __future__ import annotations

import math

import numpy as np
from jaxtyping import Float, Int

from genbound_jax.core.numerics import relative_entropy

# Given each supersample, the probability of each mask together with each hypothesis.
MaskLaw = Float[np.ndarray, "supersamples masks hypotheses"]


def without_rounding_noise(information: Float[np.ndarray, "*batch"]) -> Float[np.ndarray, "*batch"]:
    """Makes a rounding error exactly 0, since a square root would raise it to 1e-8."""
    return np.where(information < 1e-14, 0.0, information)


def _product_of_marginals(joint: Float[np.ndarray, "*batch x y"]) -> Float[np.ndarray, "*batch x y"]:
    return joint.sum(-1, keepdims=True) * joint.sum(-2, keepdims=True)


def information_of(joint: Float[np.ndarray, "*batch x y"]) -> Float[np.ndarray, "*batch"]:
    """I(X; Y) = KL(P_XY, P_X x P_Y)."""
    terms = relative_entropy(joint, _product_of_marginals(joint))
    return without_rounding_noise(terms.sum((-2, -1)))


def total_variation(joint: Float[np.ndarray, "*batch x y"]) -> Float[np.ndarray, "*batch"]:
    """Half the sum of |P_XY - P_X x P_Y|, which is the Wasserstein distance in the discrete metric."""
    return abs(joint - _product_of_marginals(joint)).sum((-2, -1)) / 2


def keep_rows(
    law: Float[np.ndarray, "batch sequences hypotheses"], rows: tuple[int, ...], n: int, base: int
) -> Float[np.ndarray, "batch kept_sequences hypotheses"]:
    """Sums the middle axis, of n digits in `base`, over all rows but `rows`, which keep their order."""
    by_row = law.reshape(len(law), *[base] * n, -1)
    kept_axes = [0, *(row + 1 for row in rows), n + 1]
    kept = np.einsum(by_row, range(n + 2), kept_axes)
    return kept.reshape(len(law), base ** len(rows), -1)


def tally(
    cells: Int[np.ndarray, "..."], weights: Float[np.ndarray, "..."], shape: tuple[int, ...]
) -> Float[np.ndarray, "..."]:
    """An array of this shape, with each weight added to its cell. Cells are numbered in row-major order."""
    cells, weights = np.broadcast_arrays(cells, weights)
    return np.bincount(cells.ravel(), weights.ravel(), math.prod(shape)).reshape(shape)
