"""The determinant and the inverse of B = I + S, for a small positive semi-definite matrix S."""

from __future__ import annotations

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Square = Float[Array, "side side"]

# B's condition number is at most 1 + trace(S). Up to this trace, Cholesky's factor loses hardly a digit.
_MOST_TRACE = 100.0


class Factored(NamedTuple):
    """What SGLD's information needs of B.

    Attributes:
        log_det: log det B.
        shape_cost: log det B + trace(B^-1) - side.
        root: a matrix R with R' R = B^-1.
        resolved: 0 for a row of R along which S has only rounding noise and is taken as 0, and else 1.
    """

    log_det: Float[Array, ""]
    shape_cost: Float[Array, ""]
    root: Square
    resolved: Float[Array, " side"]


def shape_cost(spreads: Float[Array, " size"]) -> Float[Array, ""]:
    """log det B + trace(B^-1) - size, for a diagonal S. An entry s adds log(1 + s) - s / (1 + s)."""
    return (jnp.log1p(spreads) - spreads / (1 + spreads)).sum()


def _by_eigenvalues(gram: Square, weight: Float[Array, ""], *, rank: int) -> Factored:
    """Leaves out the eigenvalues that are rounding noise, which a large weight would blow up. NaN is kept."""
    eigenvalues, vectors = jnp.linalg.eigh(gram)
    rounding = 4 * jnp.finfo(gram.dtype).eps * eigenvalues.max()
    is_within_rank = jnp.arange(len(gram)) >= len(gram) - rank
    resolved = is_within_rank & ~(eigenvalues <= rounding)
    spreads = weight * jnp.where(resolved, eigenvalues, 0)
    root = vectors.T / jnp.sqrt(1 + spreads)[:, None]
    return Factored(jnp.log1p(spreads).sum(), shape_cost(spreads), root, resolved.astype(gram.dtype))


def _by_cholesky(gram: Square, weight: Float[Array, ""]) -> Factored:
    """With B = L L', the factor of [[B, I], [I, 2I]] has L in its upper left, and L^-T below it.

    LAPACK's triangular solve would give L^-1 too, but it wakes BLAS's threads, which then spin.
    """
    side = len(gram)
    spread, identity = weight * gram, jnp.eye(side, dtype=gram.dtype)
    bordered = jnp.block([[identity + spread, identity], [identity, 2 * identity]])
    factor = jax.lax.linalg.cholesky(bordered, symmetrize_input=False)
    lower, root = factor[:side, :side], factor[side:, :side].T

    # The squares of L's diagonal, less 1. Taken from that diagonal, small ones would lose their digits.
    pivots = jnp.diagonal(spread) - (jnp.tril(lower, -1) ** 2).sum(1)
    off_diagonal = (jnp.tril(root, -1) ** 2).sum()
    return Factored(jnp.log1p(pivots).sum(), shape_cost(pivots) + off_diagonal, root, jnp.ones_like(pivots))


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def factored(gram: Square, weight: Float[Array, ""], rank: int) -> Factored:
    """B for S = weight x gram, where the Gram matrix has at most this rank.

    On a CPU, `vmap` becomes a loop over the matrices. A `cond` then takes only one of its branches, and
    LAPACK gets no batch, on which it could hang. Accelerators take the eigenvalues of a whole batch at once.
    """
    careful = functools.partial(_by_eigenvalues, rank=rank)

    @jax.custom_batching.sequential_vmap
    def quick_if_exact(gram: Square, weight: Float[Array, ""]) -> Factored:
        return jax.lax.cond(weight * jnp.trace(gram) <= _MOST_TRACE, _by_cholesky, careful, gram, weight)

    return jax.lax.platform_dependent(gram, weight, cpu=quick_if_exact, default=careful)


@factored.defjvp
def _perturbed(
    rank: int, primals: tuple[Square, Array], tangents: tuple[Square, Array]
) -> tuple[Factored, Factored]:
    """With M = R dS R', log det B changes by trace(M), and B^-1 by -R' M R.

    Unlike the derivative of eigenvectors, this also holds where eigenvalues are equal.
    """
    gram, weight = primals
    gram_change, weight_change = tangents
    result = factored(gram, weight, rank)
    root, unresolved = result.root, 1 - result.resolved
    with jax.default_matmul_precision("highest"):
        change = root @ (weight * gram_change + weight_change * gram) @ root.T
        change *= 1 - jnp.outer(unresolved, unresolved)
        root_change = -change @ root / 2
    log_det_change = jnp.trace(change)
    cost_change = log_det_change + 2 * (root * root_change).sum()
    return result, Factored(log_det_change, cost_change, root_change, jnp.zeros_like(unresolved))
