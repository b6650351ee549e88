"""Factorizations and solves of many matrices, taken one matrix at a time.

Before JAX 0.11.2, LAPACK's kernel for a batch of matrices hands parts of it to XLA's threads, and waits for
them. With a program on every core, all those threads can be waiting so, and then none ever goes on. A single
matrix is never handed on.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import jax
from jax.extend.core import Jaxpr, JaxprEqn
from jaxtyping import Array

from genbound_jax.rewriting.windows import Replacement, operand_type
from genbound_jax.support.jaxprs import all_equations

_OF_MATRICES = (
    *("cholesky", "lu", "qr", "geqrf", "geqp3", "householder_product", "ormqr", "triangular_solve"),
    *("eig", "eigh", "svd", "schur", "hessenberg", "tridiagonal"),
)
# By an operation's name, how many axes of its first operand belong to one matrix. The others are the batch.
_OWN_AXES = dict.fromkeys(_OF_MATRICES, 2) | {"tridiagonal_solve": 1}


def _batch_shape(equation: JaxprEqn) -> tuple[int, ...]:
    """The axes over which a LAPACK operation is repeated. Any other operation has none."""
    own_axes = _OWN_AXES.get(equation.primitive.name)
    return operand_type(equation).shape[:-own_axes] if own_axes else ()


def matrix_rule(equation: JaxprEqn) -> Replacement | None:
    """A loop over the matrices of a LAPACK operation, if it has several."""
    batch = _batch_shape(equation)
    count = math.prod(batch)
    if count < 2:
        return None

    def of_one(operands: Sequence[Array]) -> Array:
        return equation.primitive.bind(*operands, **equation.params)

    def in_a_loop(*operands: Array) -> Array:
        in_a_row = [operand.reshape(count, *operand.shape[len(batch) :]) for operand in operands]
        results = jax.lax.map(of_one, in_a_row)
        return jax.tree.map(lambda result: result.reshape(*batch, *result.shape[1:]), results)

    return in_a_loop


def can_hang(program: Jaxpr) -> bool:
    """Whether this version of JAX can hang when it runs this program on every core of a CPU."""
    return jax.__version_info__ < (0, 11, 2) and any(map(matrix_rule, all_equations(program)))
