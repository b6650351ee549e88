"""Factorizations and solves of many matrices, taken one matrix at a time.

Before JAX 0.11.2, LAPACK's kernel for a batch of matrices hands parts of it to XLA's threads, and waits for
them. With a program on every core, all those threads can be waiting so, and then none ever goes on. A single
matrix is never handed on.

A loop over the matrices is not enough, since a user's `vmap` around it would make a batch again. So each
such operation is wrapped in a primitive, the guard. `vmap` and `grad` transform the operation inside, and
guard what comes of it. Only when the program is lowered does a guard become a loop.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive, jaxpr_as_fun, jaxprs_in_params
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, PyTree

from genbound_jax.rewriting.walk import Replacement, apply_rule, operand_type, original, rewritten
from genbound_jax.support.jaxprs import all_equations

_OF_MATRICES = (
    *("cholesky", "lu", "qr", "geqrf", "geqp3", "householder_product", "ormqr", "triangular_solve"),
    *("eig", "eigh", "svd", "schur", "hessenberg", "tridiagonal"),
)
# By an operation's name, how many axes of its first operand belong to one matrix. The others are the batch.
_OWN_AXES = dict.fromkeys(_OF_MATRICES, 2) | {"tridiagonal_solve": 1}

_GUARD = Primitive("one_matrix_at_a_time")
_GUARD.multiple_results = True


def _has_lapack(program: Jaxpr) -> bool:
    return any(equation.primitive.name in _OWN_AXES for equation in all_equations(program))


def can_hang(program: Jaxpr) -> bool:
    """Whether this version of JAX can hang when it runs this program, or a `vmap` of it, on a CPU."""
    return jax.__version_info__ < (0, 11, 2) and _has_lapack(program)


def _needs_guard(equation: JaxprEqn) -> bool:
    """A function with a derivative of its own, as `det` has, is guarded whole, and so is that derivative."""
    name = equation.primitive.name
    if name in ("custom_jvp_call", "custom_vjp_call") and not equation.effects:
        return any(map(_has_lapack, jaxprs_in_params(equation.params)))
    return name in _OWN_AXES or name == "custom_lin"  # The backward pass of a `custom_vjp`.


def _guard_rule(equation: JaxprEqn) -> Replacement | None:
    if not _needs_guard(equation):
        return None

    def guard(*operands: Array) -> list[Array]:
        return _GUARD.bind(*operands, operation=jax.make_jaxpr(original(equation))(*operands))

    return guard


def one_matrix_at_a_time(program: ClosedJaxpr) -> ClosedJaxpr:
    """An equal program that gives LAPACK no batch, also under `vmap` and `grad`, if it could hang."""
    return apply_rule(_guard_rule, program) if can_hang(program.jaxpr) else program


def _guarded(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    return rewritten(function, functools.partial(apply_rule, _guard_rule))


def _loop_rule(equation: JaxprEqn) -> Replacement | None:
    """A loop over the matrices of a LAPACK operation, if it has several."""
    own_axes = _OWN_AXES.get(equation.primitive.name)
    batch = operand_type(equation).shape[:-own_axes] if own_axes else ()
    count = math.prod(batch)
    if count < 2:
        return None

    def in_a_loop(*operands: Array) -> PyTree:
        in_a_row = [operand.reshape(count, *operand.shape[len(batch) :]) for operand in operands]
        results = jax.lax.map(lambda of_one: original(equation)(*of_one), in_a_row)
        return jax.tree.map(lambda result: result.reshape(*batch, *result.shape[1:]), results)

    return in_a_loop


def _evaluate(*operands: Array, operation: ClosedJaxpr) -> list[Array]:
    return jaxpr_as_fun(apply_rule(_loop_rule, operation))(*operands)


def _batch(
    operands: Sequence[Array], axes: Sequence[int | None], *, operation: ClosedJaxpr
) -> tuple[list[Array], list[int]]:
    results = _guarded(jax.vmap(jaxpr_as_fun(operation), tuple(axes)))(*operands)
    return results, [0] * len(results)


def _of_some(operation: ClosedJaxpr, operands: Sequence[Array], free: dict[int, Array]) -> list[Array]:
    """An operation as a function of the `free` operands alone, which are given by their places."""
    return jaxpr_as_fun(operation)(*[free.get(place, each) for place, each in enumerate(operands)])


def _differentiate(
    operands: Sequence[Array], tangents: Sequence[Array | ad.Zero], *, operation: ClosedJaxpr
) -> tuple[list[Array], list[Array | ad.Zero]]:
    moving = {place: tangent for place, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)}
    start = {place: operands[place] for place in moving}
    function = functools.partial(_of_some, operation, operands)
    results, changes = _guarded(lambda: jax.jvp(function, (start,), (moving,)))()
    return results, [
        change if jnp.issubdtype(result.dtype, jnp.inexact) else ad.Zero(jax.typeof(change))
        for result, change in zip(results, changes, strict=True)
    ]


def _transpose(
    cotangents: Sequence[Array | ad.Zero], *operands: Array, operation: ClosedJaxpr
) -> list[Array | None]:
    linear = {place: each.aval for place, each in enumerate(operands) if ad.is_undefined_primal(each)}
    function = functools.partial(_of_some, operation, operands)
    given = [ad.instantiate_zeros(cotangent) for cotangent in cotangents]
    (pulled_back,) = _guarded(lambda: jax.linear_transpose(function, linear)(given))()
    return [pulled_back.get(place) for place in range(len(operands))]


_GUARD.def_impl(_evaluate)
_GUARD.def_abstract_eval(lambda *operands, operation: operation.out_avals)
mlir.register_lowering(_GUARD, mlir.lower_fun(_evaluate, multiple_results=True))
batching.primitive_batchers[_GUARD] = _batch
ad.primitive_jvps[_GUARD] = _differentiate
ad.primitive_transposes[_GUARD] = _transpose
