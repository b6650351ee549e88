"""One SGLD step's information from gradient samples, in a small share of the memory that those take.

X is the centred samples, one on each row, and r is the gradient less their mean. All that is needed of them
are sums over the columns, so X is only ever formed one block of columns at a time.
`weight` is a = eta^2 / sigma^2 times whatever turns the samples' covariance into the batch gradient's.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from genbound_jax.langevin.factors import Square, factored, shape_cost

_Sums = TypeVar("_Sums")
_Matrix = Float[Array, "samples size"]
_Vector = Float[Array, " size"]

# A leaf is split into blocks of at least so many numbers, and into at most so many blocks.
_LEAST_BLOCK, _MOST_BLOCKS = 2**16, 32


class _Columns(NamedTuple):
    """The samples and the gradient of some parameters."""

    samples: _Matrix
    gradient: _Vector

    def centred(self) -> tuple[_Matrix, _Vector]:
        """X and r, in the gradient's precision."""
        samples = self.samples.astype(self.gradient.dtype)
        mean = _column_sums(samples) / len(samples)
        return samples - mean, self.gradient - mean


def _product(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision="highest")


def _column_sums(matrix: _Matrix) -> _Vector:
    """In some JAX releases a CPU sum over the leading axis is many times slower than this product."""
    return _product(jnp.ones(len(matrix), matrix.dtype), matrix)


def _total(terms: Iterable[_Sums]) -> _Sums:
    """The sum of some pytrees, in their own precision."""
    return functools.reduce(functools.partial(jax.tree.map, operator.add), terms)


def _leaves(samples: PyTree, gradient: PyTree) -> list[_Columns]:
    """The columns of each leaf. The gradients get one precision, of at least float32."""
    dtype = jnp.result_type(jnp.float32, *jax.tree.leaves((samples, gradient)))
    pairs = zip(jax.tree.leaves(samples), jax.tree.leaves(gradient), strict=True)
    return [_Columns(jnp.reshape(many, (len(many), -1)), jnp.ravel(one).astype(dtype)) for many, one in pairs]


def _in_blocks(term: Callable[[_Matrix, _Vector], _Sums], leaf: _Columns) -> _Sums:
    """The sum of term(X, r) over the blocks of a leaf's columns. A column of zeros must add nothing."""
    blocks = min(leaf.samples.size // _LEAST_BLOCK, _MOST_BLOCKS)
    if blocks < 2:
        return term(*leaf.centred())
    size = len(leaf.gradient)
    width = math.ceil(size / blocks)

    def add_block(total: _Sums, first_new: Int[Array, ""]) -> tuple[_Sums, None]:
        start = jnp.minimum(first_new, size - width)  # The last block overlaps the one before it.
        is_new = start + jnp.arange(width) >= first_new
        block = _Columns(*(jax.lax.dynamic_slice_in_dim(part, start, width, -1) for part in leaf))
        new_columns = (jnp.where(is_new, part, 0) for part in block.centred())
        return _total([total, term(*new_columns)]), None

    zeros = term(*_Columns(leaf.samples[:, :0], leaf.gradient[:0]).centred())
    return jax.lax.scan(add_block, zeros, jnp.arange(0, size, width))[0]


def _summed(term: Callable[[_Matrix, _Vector], _Sums], leaves: Sequence[_Columns]) -> _Sums:
    return _total(_in_blocks(term, leaf) for leaf in leaves)


def _size(leaves: Sequence[_Columns]) -> int:
    return sum(len(leaf.gradient) for leaf in leaves)


def _is_narrow(leaves: Sequence[_Columns]) -> bool:
    """Whether there are fewer parameters than samples. X' X is then smaller than X X', with its spectrum."""
    return _size(leaves) < len(leaves[0].samples)


def _whole(leaves: Sequence[_Columns]) -> tuple[_Matrix, _Vector]:
    """X and r of a few parameters."""
    matrices, residuals = zip(*(leaf.centred() for leaf in leaves), strict=True)
    return jnp.hstack(matrices), jnp.hstack(residuals)


def _layers(samples: PyTree, leaves: Sequence[_Columns]) -> list[list[_Columns]]:
    """Leaves with one parent, such as a kernel and its bias, are a layer. Top-level ones stand alone."""
    layers: dict[str, list[_Columns]] = {}
    for (path, _), leaf in zip(jax.tree.leaves_with_path(samples), leaves, strict=True):
        parent = path[:-1] or path
        layers.setdefault(jax.tree_util.keystr(parent), []).append(leaf)
    return list(layers.values())


def _log_det(leaves: Sequence[_Columns], gram: Square, weight: Float[Array, ""]) -> Float[Array, ""]:
    """log det(I + weight X' X), where `gram` is X X'."""
    rank = len(gram) - 1  # Centring takes one away.
    if _is_narrow(leaves):
        matrix, _ = _whole(leaves)
        gram = _product(matrix.T, matrix)
    return factored(gram, weight, rank).log_det


def printed_step(
    gradient: PyTree[Float[Array, "..."]],
    samples: PyTree[Float[Array, "samples ..."]],
    weight: Float[Array, ""],
) -> Float[Array, " 4"]:
    """One step of the printed form, log det(I + weight C) / 2, with C the covariance of the samples.

    Returns:
        The form with all of C, with its block for each layer, with its diagonal, and with trace(C) I / d.
        They rise in that order.
    """
    leaves = _leaves(samples, gradient)
    weight = (weight / (len(leaves[0].samples) - 1)).astype(leaves[0].gradient.dtype)

    def moments(matrix: _Matrix, _: _Vector) -> tuple[Square, Array, Array]:
        spreads = weight * _column_sums(matrix**2)
        return _product(matrix, matrix.T), jnp.log1p(spreads).sum(), spreads.sum()

    layers = _layers(samples, leaves)
    of_layers = [_summed(moments, layer) for layer in layers]
    gram, diagonal, spread = _total(of_layers)
    blocks = [_log_det(layer, own, weight) for layer, (own, _, _) in zip(layers, of_layers, strict=True)]
    full = blocks[0] if len(layers) == 1 else _log_det(leaves, gram, weight)
    trace = _size(leaves) * jnp.log1p(spread / _size(leaves))
    # Each form relaxes the one before it, so only rounding can put it lower.
    return jax.lax.cummin(jnp.array([full, _total(blocks), diagonal, trace]), reverse=True) / 2


def _diagonal_terms(leaves: Sequence[_Columns], weight: Float[Array, ""]) -> tuple[Array, Array]:
    """The cost of B's shape, and r' B^-1 r, where B - I is the diagonal of weight X' X."""

    def terms(matrix: _Matrix, residual: _Vector) -> tuple[Array, Array]:
        spreads = weight * _column_sums(matrix**2)
        return shape_cost(spreads), (residual**2 / (1 + spreads)).sum()

    return _summed(terms, leaves)


def _low_rank_terms(leaves: Sequence[_Columns], weight: Float[Array, ""]) -> tuple[Array, Array]:
    """The same where B - I = weight X' X."""
    rank = len(leaves[0].samples) - 1
    if _is_narrow(leaves):
        matrix, residual = _whole(leaves)
        b = factored(_product(matrix.T, matrix), weight, rank)
        return b.shape_cost, (_product(b.root, residual) ** 2).sum()

    # Woodbury's form subtracts two nearly equal numbers. This one is the minimum over w of
    # |r - weight X' w|^2 + weight |w|^2, a sum of squares, so an error in w can only raise it.
    gram, projected = _summed(lambda x, r: (_product(x, x.T), _product(x, r)), leaves)
    b = factored(gram, weight, rank)
    w = _product(b.resolved * _product(b.root, projected), b.root)
    misfit = _summed(lambda x, r: ((r - _product(weight * w, x)) ** 2).sum(), leaves)
    return b.shape_cost, misfit + (weight * w * w).sum()


def valid_step(
    gradient: PyTree[Float[Array, "..."]],
    held_out: PyTree[Float[Array, "samples ..."]],
    a: Float[Array, ""],
    weight: Float[Array, ""],
    *,
    diagonal: bool,
) -> Float[Array, ""]:
    """One step of the valid form, (log det B + trace(B^-1) - d + a r' B^-1 r) / 2.

    X holds the held-out samples, and B is I + weight x their covariance, or with `diagonal` only the diagonal
    of that. An eigenvalue of B that equals 1 adds nothing to the first three terms, so it is never needed.
    """
    leaves = _leaves(held_out, gradient)
    weight = (weight / (len(leaves[0].samples) - 1)).astype(leaves[0].gradient.dtype)
    terms = _diagonal_terms if diagonal else _low_rank_terms
    cost_of_shape, quadratic = terms(leaves, weight)
    return (cost_of_shape + a * quadratic) / 2
