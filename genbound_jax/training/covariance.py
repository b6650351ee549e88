"""One SGLD step's information from gradient samples, in memory of order samples x parameters.

`weight` is a = eta^2 / sigma^2 times whatever turns the samples' covariance into the batch gradient's.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

Scalar = Float[Array, ""]
Matrices = Sequence[Float[Array, "samples _size"]]


def _product(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision="highest")


def _column_sums(matrix: Float[Array, "samples size"]) -> Float[Array, " size"]:
    """In some JAX releases a CPU sum over the leading axis is many times slower than this product."""
    return _product(jnp.ones(len(matrix), matrix.dtype), matrix)


def _centred(samples: PyTree) -> tuple[list[Float[Array, " _size"]], Matrices]:
    flat = [leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(samples)]
    flat = [leaf.astype(jnp.promote_types(leaf.dtype, jnp.float32)) for leaf in flat]
    means = [_column_sums(leaf) / len(leaf) for leaf in flat]
    return means, [leaf - mean for leaf, mean in zip(flat, means, strict=True)]


def _is_narrow(matrices: Matrices) -> bool:
    return sum(matrix.shape[1] for matrix in matrices) < len(matrices[0])


def _small_product(matrices: Matrices) -> Float[Array, "side side"]:
    """X X' for the matrices side by side, or X' X if that is smaller. The two share their spectrum."""
    if _is_narrow(matrices):
        whole = jnp.hstack(list(matrices))
        return _product(whole.T, whole)
    return sum((_product(matrix, matrix.T) for matrix in matrices), jnp.zeros(()))


def _is_resolved(eigenvalues: Float[Array, " side"]) -> Array:
    """Which eigenvalues are more than rounding noise, which a large weight would blow up."""
    return ~(eigenvalues <= 4 * jnp.finfo(eigenvalues.dtype).eps * eigenvalues.max())


def _log_det(matrices: Matrices, weight: Scalar) -> Scalar:
    # Centring takes away one rank; the eigenvalues come in rising order.
    eigenvalues = jnp.linalg.eigvalsh(_small_product(matrices))[1 - len(matrices[0]) :]
    return jnp.log1p(weight * jnp.where(_is_resolved(eigenvalues), eigenvalues, 0)).sum()


def _layers(samples: PyTree) -> list[list[int]]:
    """Leaves with one parent, such as a kernel and its bias, are a layer. Top-level ones stand alone."""
    layers: dict[str, list[int]] = {}
    for index, (path, _) in enumerate(jax.tree.leaves_with_path(samples)):
        layers.setdefault(jax.tree_util.keystr(path[:-1] or path), []).append(index)
    return list(layers.values())


def printed_step(samples: PyTree, weight: Scalar) -> Float[Array, " 4"]:
    """log det(I + weight x covariance) / 2: full, block for each layer, diagonal and trace."""
    _, centred = _centred(samples)
    weight = weight / (len(centred[0]) - 1)
    squares = [weight * _column_sums(matrix**2) for matrix in centred]
    size = sum(len(each) for each in squares)
    forms = [
        _log_det(centred, weight),
        sum(_log_det([centred[index] for index in layer], weight) for layer in _layers(samples)),
        sum(jnp.log1p(each).sum() for each in squares),
        size * jnp.log1p(sum(each.sum() for each in squares) / size),
    ]
    # Each form relaxes the one before it, so only rounding can put it lower.
    return jax.lax.cummin(jnp.array(forms), reverse=True) / 2


def _shape_cost(eigenvalues: Float[Array, " side"]) -> Scalar:
    """log det B + trace(B^-1) - d, for B = I + a matrix with these eigenvalues."""
    return (jnp.log1p(eigenvalues) - eigenvalues / (1 + eigenvalues)).sum()


def valid_step(gradient: PyTree, held_out: PyTree, a: Scalar, weight: Scalar, *, diagonal: bool) -> Scalar:
    """(log det B + trace(B^-1) - d + a r' B^-1 r) / 2, with centre and B from held-out samples alone."""
    centres, centred = _centred(held_out)
    weight = weight / (len(centred[0]) - 1)
    residuals = [
        leaf.ravel() - centre for leaf, centre in zip(jax.tree.leaves(gradient), centres, strict=True)
    ]
    if diagonal:
        spreads, residual = (
            weight * jnp.hstack([_column_sums(each**2) for each in centred]),
            jnp.hstack(residuals),
        )
        return (_shape_cost(spreads) + a * (residual**2 / (1 + spreads)).sum()) / 2
    eigenvalues, vectors = jnp.linalg.eigh(_small_product(centred))
    resolved = _is_resolved(eigenvalues)
    spreads = weight * jnp.where(resolved, eigenvalues, 0)
    if _is_narrow(centred):
        quadratic = (_product(jnp.hstack(residuals), vectors) ** 2 / (1 + spreads)).sum()
    else:
        # Woodbury's form subtracts two nearly equal numbers. This one is the minimum over w of
        # |r - weight X' w|^2 + weight |w|^2, a sum of squares, so an error in w can only raise it.
        projected: Any = sum(_product(matrix, part) for matrix, part in zip(centred, residuals, strict=True))
        w = _product(vectors, jnp.where(resolved, _product(projected, vectors) / (1 + spreads), 0))
        rests = (part - _product(weight * w, matrix) for matrix, part in zip(centred, residuals, strict=True))
        quadratic = sum((rest**2).sum() for rest in rests) + (weight * w * w).sum()
    return (_shape_cost(spreads) + a * quadratic) / 2
