"""One SGLD step's information from gradient samples, in a small share of the memory that those take.

X is the centred samples, one on each row, and r is the gradient less their mean. All that is needed of them
are sums over the columns, so X is only ever formed one block of columns at a time.
`weight` is a = eta^2 / sigma^2 times whatever turns the samples' covariance into the batch gradient's.
What is left then is the determinant and the inverse of B = I + S, for a small positive semi-definite S.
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

_Sums = TypeVar("_Sums")
_Square = Float[Array, "side side"]
_Matrix = Float[Array, "samples size"]
_Vector = Float[Array, " size"]

# A leaf is split into blocks of at least so many numbers, and into at most so many blocks.
_LEAST_BLOCK, _MOST_BLOCKS = 2**16, 32
# B's condition number is at most 1 + trace(S). Up to this trace, Cholesky's factor loses hardly a digit.
_MOST_TRACE = 100.0


class _Factored(NamedTuple):
    """What SGLD's information needs of B.

    Attributes:
        log_det: log det B.
        shape_cost: log det B + trace(B^-1) - side.
        root: a matrix R with R' R = B^-1.
        resolved: 0 for a row of R along which S has only rounding noise and is taken as 0, and else 1.
    """

    log_det: Float[Array, ""]
    shape_cost: Float[Array, ""]
    root: _Square
    resolved: Float[Array, " side"]


def shape_cost(spreads: Float[Array, " size"]) -> Float[Array, ""]:
    """log det B + trace(B^-1) - size, for a diagonal S. An entry s adds log(1 + s) - s / (1 + s)."""
    return (jnp.log1p(spreads) - spreads / (1 + spreads)).sum()


def _by_eigenvalues(gram: _Square, weight: Float[Array, ""], *, rank: int) -> _Factored:
    """Leaves out the eigenvalues that are rounding noise, which a large weight would blow up. NaN is kept."""
    eigenvalues, vectors = jnp.linalg.eigh(gram)
    rounding = 4 * jnp.finfo(gram.dtype).eps * eigenvalues.max()
    is_within_rank = jnp.arange(len(gram)) >= len(gram) - rank
    resolved = is_within_rank & ~(eigenvalues <= rounding)
    spreads = weight * jnp.where(resolved, eigenvalues, 0)
    root = vectors.T / jnp.sqrt(1 + spreads)[:, None]
    return _Factored(jnp.log1p(spreads).sum(), shape_cost(spreads), root, resolved.astype(gram.dtype))


def _by_cholesky(gram: _Square, weight: Float[Array, ""]) -> _Factored:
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
    return _Factored(jnp.log1p(pivots).sum(), shape_cost(pivots) + off_diagonal, root, jnp.ones_like(pivots))


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def factored(gram: _Square, weight: Float[Array, ""], rank: int) -> _Factored:
    """B for S = weight x gram, where the Gram matrix has at most this rank.

    On a CPU, `vmap` becomes a loop over the matrices. A `cond` then takes only one of its branches, and
    LAPACK gets no batch, on which it could hang. Accelerators take the eigenvalues of a whole batch at once.
    """
    careful = functools.partial(_by_eigenvalues, rank=rank)

    @jax.custom_batching.sequential_vmap
    def quick_if_exact(gram: _Square, weight: Float[Array, ""]) -> _Factored:
        return jax.lax.cond(weight * jnp.trace(gram) <= _MOST_TRACE, _by_cholesky, careful, gram, weight)

    return jax.lax.platform_dependent(gram, weight, cpu=quick_if_exact, default=careful)


@factored.defjvp
def _perturbed(
    rank: int, primals: tuple[_Square, Array], tangents: tuple[_Square, Array]
) -> tuple[_Factored, _Factored]:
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
    return result, _Factored(log_det_change, cost_change, root_change, jnp.zeros_like(unresolved))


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


def _log_det(leaves: Sequence[_Columns], gram: _Square, weight: Float[Array, ""]) -> Float[Array, ""]:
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

    def moments(matrix: _Matrix, _: _Vector) -> tuple[_Square, Array, Array]:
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
