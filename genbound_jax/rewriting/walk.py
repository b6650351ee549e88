"""The pass over a traced program, and what its rules are written with. It leaves all else alone."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxpr_as_fun
from jaxtyping import Array, PyTree

_Value = TypeVar("_Value")
# What stands in for one operation: a function of its operands that gives its result, or a list of them.
Replacement = Callable[..., PyTree]
# From an operation to what stands in for it, or to None if it stays.
Rule = Callable[[JaxprEqn], Replacement | None]
# From a program to one with the same results.
Pass = Callable[[ClosedJaxpr], ClosedJaxpr]

# The operations whose inner programs are ordinary code. Those of a Pallas kernel, for one, are not.
_CONTAINERS = {
    *("jit", "call", "closed_call", "eval_jaxpr", "checkpoint", "remat2"),
    *("scan", "while", "cond"),
    *("custom_jvp_call", "custom_vjp_call", "custom_vmap_call", "custom_linear_solve"),
}


def original(equation: JaxprEqn) -> Replacement:
    """An operation as it is, as a function of its operands."""
    primitive = equation.primitive
    return lambda *operands: primitive.bind(*operands, **primitive.get_bind_params(equation.params))


def operand_type(equation: JaxprEqn) -> ShapedArray:
    """The shape and type of an operation's first operand."""
    return cast(ShapedArray, equation.invars[0].aval)


def result_type(equation: JaxprEqn) -> ShapedArray:
    """The same of its result."""
    return cast(ShapedArray, equation.outvars[0].aval)


def unfused(function: Callable[..., Array]) -> Callable[..., Array]:
    """The function, with its operands computed into memory before it starts.

    XLA fuses elementwise operations into the transposition or sum that reads them, and the fused loop is not
    vectorized. On a CPU it fuses across an optimization barrier too, but not into the branch of a `cond`.
    """

    def in_a_branch(*operands: Array) -> Array:
        result = jax.eval_shape(function, *operands)
        always = jax.lax.optimization_barrier(True)
        return jax.lax.cond(always, function, lambda *_: jnp.zeros_like(result), *operands)

    return in_a_branch


def _replaced(equation: JaxprEqn, replacement: Replacement) -> JaxprEqn:
    """An equation that calls `replacement` on the same variables."""
    operand_types = [operand.aval for operand in equation.invars]
    # The settings that replacements are written for. The user's own have had their say in the trace.
    with (
        jax.disable_jit(False),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.default_matmul_precision(None),
    ):
        (call,) = jax.make_jaxpr(jax.jit(replacement))(*operand_types).eqns
    return equation.replace(primitive=call.primitive, params=call.params)


class _Walk:
    """One pass. Each method returns its argument itself if nothing in it changes."""

    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self._done: dict[Jaxpr, Jaxpr] = {}

    def program(self, program: Jaxpr) -> Jaxpr:
        if program not in self._done:
            equations = [self.equation(equation) for equation in program.eqns]
            is_same = all(new is old for new, old in zip(equations, program.eqns, strict=True))
            self._done[program] = program if is_same else program.replace(eqns=equations)
        return self._done[program]

    def equation(self, equation: JaxprEqn) -> JaxprEqn:
        if replacement := self._rule(equation):
            return _replaced(equation, replacement)
        if equation.primitive.name not in _CONTAINERS:
            return equation
        params = {key: self.parameter(value) for key, value in equation.params.items()}
        is_same = all(params[key] is value for key, value in equation.params.items())
        return equation if is_same else equation.replace(params=params)

    def parameter(self, value: _Value) -> _Value:
        new: object = value
        if isinstance(value, Jaxpr):
            new = self.program(value)
        elif isinstance(value, ClosedJaxpr):
            inner = self.program(value.jaxpr)
            new = value if inner is value.jaxpr else value.replace(jaxpr=inner)
        elif isinstance(value, tuple):  # Such as the branches of a `cond`.
            items = [self.parameter(item) for item in value]
            if any(item is not old for item, old in zip(items, value, strict=True)):
                new = value._make(items) if hasattr(value, "_make") else tuple(items)
        return new  # type: ignore[return-value]


def apply_rule(rule: Rule, program: ClosedJaxpr) -> ClosedJaxpr:
    """A program with `rule` applied at any depth, or the very same one if it applies nowhere."""
    return _Walk(rule).parameter(program)


def rewritten(function: Callable[..., _Value], *passes: Pass) -> Callable[..., _Value]:
    """A function of pytrees of arrays that traces `function`, rewrites it by each pass, and evaluates it."""

    def evaluate(*arguments: PyTree) -> _Value:
        program, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        for rewrite in passes:
            program = rewrite(program)
        results = jaxpr_as_fun(program)(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return evaluate
