"""One SGLD step's information from gradient samples, in memory of order samples x parameters.

X is the centred samples, one on each row. It is kept as one matrix for each leaf, to be read side by side.
`weight` is a = eta^2 / sigma^2 times whatever turns the samples' covariance into the batch gradient's.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from genbound_jax.langevin.eigen import eigh

LeafVectors = Sequence[Float[Array, " _size"]]
LeafMatrices = Sequence[Float[Array, "samples _size"]]


def _product(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision="highest")


def _total(terms: Iterable[Array]) -> Array:
    """A sum in the terms' own precision."""
    return functools.reduce(operator.add, terms)


def _column_sums(matrix: Float[Array, "samples size"]) -> Float[Array, " size"]:
    """In some JAX releases a CPU sum over the leading axis is many times slower than this product."""
    return _product(jnp.ones(len(matrix), matrix.dtype), matrix)


def _centred(samples: PyTree[Float[Array, "samples ..."]]) -> tuple[LeafVectors, LeafMatrices]:
    """The mean and X, in one precision of at least float32: `_is_resolved` reads the rounding from it."""
    leaves = jax.tree.leaves(samples)
    dtype = jnp.result_type(jnp.float32, *leaves)
    flat = [leaf.reshape(len(leaf), -1).astype(dtype) for leaf in leaves]
    means = [_column_sums(matrix) / len(matrix) for matrix in flat]
    return means, [matrix - mean for matrix, mean in zip(flat, means, strict=True)]


def _is_narrow(matrices: LeafMatrices) -> bool:
    """Whether there are fewer parameters than samples."""
    return sum(matrix.shape[1] for matrix in matrices) < len(matrices[0])


def _small_product(matrices: LeafMatrices) -> Float[Array, "side side"]:
    """X X', or X' X if that is smaller. The two share their spectrum."""
    if _is_narrow(matrices):
        whole = jnp.hstack(list(matrices))
        return _product(whole.T, whole)
    return _total(_product(matrix, matrix.T) for matrix in matrices)


def _is_resolved(eigenvalues: Float[Array, " side"]) -> Bool[Array, " side"]:
    """Which eigenvalues are more than rounding noise, which a large weight would blow up. NaN is kept."""
    rounding = 4 * jnp.finfo(eigenvalues.dtype).eps * eigenvalues.max()
    return ~(eigenvalues <= rounding)


def _log_det(matrices: LeafMatrices, weight: Float[Array, ""]) -> Float[Array, ""]:
    """log det(I + weight X' X)."""
    eigenvalues, _ = eigh(_small_product(matrices))
    rank = len(matrices[0]) - 1  # Centring takes one away.
    largest = eigenvalues[-rank:]
    resolved = jnp.where(_is_resolved(largest), largest, 0)
    return jnp.log1p(weight * resolved).sum()


def _layers(samples: PyTree[Float[Array, "samples ..."]], matrices: LeafMatrices) -> list[LeafMatrices]:
    """Leaves with one parent, such as a kernel and its bias, are a layer. Top-level ones stand alone."""
    layers: dict[str, list[Array]] = {}
    for (path, _), matrix in zip(jax.tree.leaves_with_path(samples), matrices, strict=True):
        parent = path[:-1] or path
        layers.setdefault(jax.tree_util.keystr(parent), []).append(matrix)
    return list(layers.values())


def printed_step(
    samples: PyTree[Float[Array, "samples ..."]], weight: Float[Array, ""]
) -> Float[Array, " 4"]:
    """One step of the printed form, log det(I + weight C) / 2, with C the covariance of the samples.

    Returns:
        The form with all of C, with its block for each layer, with its diagonal, and with trace(C) I / d.
        They rise in that order.
    """
    _, centred = _centred(samples)
    weight = weight / (len(centred[0]) - 1)
    spreads = [weight * _column_sums(matrix**2) for matrix in centred]
    size = sum(len(spread) for spread in spreads)
    mean_spread = _total(spread.sum() for spread in spreads) / size

    full = _log_det(centred, weight)
    block = _total(_log_det(layer, weight) for layer in _layers(samples, centred))
    diagonal = _total(jnp.log1p(spread).sum() for spread in spreads)
    trace = size * jnp.log1p(mean_spread)
    # Each form relaxes the one before it, so only rounding can put it lower.
    return jax.lax.cummin(jnp.array([full, block, diagonal, trace]), reverse=True) / 2


def _diagonal_terms(
    centred: LeafMatrices, residuals: LeafVectors, weight: Float[Array, ""]
) -> tuple[Array, Float[Array, ""]]:
    """The eigenvalues of B - I, and r' B^-1 r, where B - I is the diagonal of weight X' X."""
    squares = jnp.hstack([_column_sums(matrix**2) for matrix in centred])
    spreads = weight * squares
    residual = jnp.hstack(residuals)
    return spreads, (residual**2 / (1 + spreads)).sum()


def _low_rank_terms(
    centred: LeafMatrices, residuals: LeafVectors, weight: Float[Array, ""]
) -> tuple[Array, Float[Array, ""]]:
    """The eigenvalues of B - I that can be above 0, and r' B^-1 r, where B - I = weight X' X."""
    eigenvalues, vectors = eigh(_small_product(centred))
    resolved = _is_resolved(eigenvalues)
    spreads = weight * jnp.where(resolved, eigenvalues, 0)
    if _is_narrow(centred):
        rotated = _product(jnp.hstack(residuals), vectors)
        return spreads, (rotated**2 / (1 + spreads)).sum()

    # Woodbury's form subtracts two nearly equal numbers. This one is the minimum over w of
    # |r - weight X' w|^2 + weight |w|^2, a sum of squares, so an error in w can only raise it.
    parts = list(zip(centred, residuals, strict=True))
    projected = _total(_product(matrix, residual) for matrix, residual in parts)
    rotated = _product(projected, vectors)
    w = _product(vectors, jnp.where(resolved, rotated / (1 + spreads), 0))
    rests = [residual - _product(weight * w, matrix) for matrix, residual in parts]
    misfit = _total((rest**2).sum() for rest in rests)
    return spreads, misfit + (weight * w * w).sum()


def valid_step(
    gradient: PyTree[Float[Array, "..."]],
    held_out: PyTree[Float[Array, "samples ..."]],
    a: Float[Array, ""],
    weight: Float[Array, ""],
    *,
    diagonal: bool,
) -> Float[Array, ""]:
    """One step of the valid form, (log det B + trace(B^-1) - d + a r' B^-1 r) / 2.

    r is the gradient less the mean of the held-out samples, and B is I + weight x their covariance, or with
    `diagonal` only the diagonal of that. An eigenvalue 1 + s of B adds log(1 + s) - s / (1 + s) to the first
    three terms, so those that equal 1 are never needed.
    """
    centres, centred = _centred(held_out)
    weight = weight / (len(centred[0]) - 1)
    leaves = jax.tree.leaves(gradient)
    residuals = [jnp.ravel(leaf) - centre for leaf, centre in zip(leaves, centres, strict=True)]
    terms = _diagonal_terms if diagonal else _low_rank_terms
    spreads, quadratic = terms(centred, residuals, weight)
    shape_cost = (jnp.log1p(spreads) - spreads / (1 + spreads)).sum()
    return (shape_cost + a * quadratic) / 2
