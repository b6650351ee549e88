"""An eigendecomposition that is safe under `vmap` on CPUs."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Square = Float[Array, "side side"]
Decomposition = tuple[Float[Array, " side"], Square]


def _batched(matrix: Square) -> Decomposition:
    values, vectors = jnp.linalg.eigh(matrix)
    return values, vectors


_one_at_a_time = jax.custom_batching.sequential_vmap(_batched)


@jax.custom_jvp
def eigh(matrix: Square) -> Decomposition:
    """The eigenvalues of a symmetric matrix in rising order, and the eigenvectors as columns.

    On CPUs a batched `eigh` hands its matrices to XLA's thread pool and waits for them inside that pool.
    Once every thread waits, the program never ends. So there alone, `vmap` becomes a loop.
    """
    return jax.lax.platform_dependent(matrix, cpu=_one_at_a_time, default=_batched)


@eigh.defjvp
def _perturbed(primals: tuple[Square], tangents: tuple[Square]) -> tuple[Decomposition, Decomposition]:
    """First-order perturbation theory. `sequential_vmap` has no reverse mode of its own."""
    values, vectors = eigh(*primals)
    with jax.default_matmul_precision("highest"):
        change = vectors.T @ tangents[0] @ vectors
        gaps = values - values[:, None]
        inverse_gaps = jnp.where(gaps == 0, 0, 1 / jnp.where(gaps == 0, 1, gaps))
        return (values, vectors), (jnp.diagonal(change), vectors @ (inverse_gaps * change))
