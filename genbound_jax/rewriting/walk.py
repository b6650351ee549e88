"""The pass over a traced program. What it does not know, it leaves alone."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from genbound_jax.rewriting import convolutions, matrices, pooling, sums
from genbound_jax.rewriting.windows import Replacement

_Value = TypeVar("_Value")
# From an operation to what stands in for it, or to None if it stays.
_Rule = Callable[[JaxprEqn], Replacement | None]

# By an operation's name, the rule that gives its faster form.
_RULES: dict[str, _Rule] = {
    "conv_general_dilated": convolutions.convolution_rule,
    "reduce_window_max": pooling.pooling_rule,
    "reduce_window_min": pooling.pooling_rule,
    "reduce_window_sum": pooling.pooling_rule,
    "select_and_scatter_add": pooling.gradient_rule,
    "reduce_sum": sums.sum_rule,
}
# The operations whose inner programs are ordinary code. Those of a Pallas kernel, for one, are not.
_CONTAINERS = {
    *("jit", "call", "closed_call", "eval_jaxpr", "checkpoint", "remat2"),
    *("scan", "while", "cond"),
    *("custom_jvp_call", "custom_vjp_call", "custom_vmap_call", "custom_linear_solve"),
}


def _replaced(equation: JaxprEqn, replacement: Replacement) -> JaxprEqn:
    """An equation that calls `replacement` on the same variables."""
    operand_types = [operand.aval for operand in equation.invars]
    (call,) = jax.make_jaxpr(jax.jit(replacement))(*operand_types).eqns
    return equation.replace(primitive=call.primitive, params=call.params)


def _has_plain_operands(equation: JaxprEqn) -> bool:
    """Whether the operands are arrays with elements, which the user has not split over devices."""
    types = [variable.aval for variable in (*equation.invars, *equation.outvars)]
    return all(
        isinstance(each, jax.core.ShapedArray) and each.size and each.sharding.mesh.empty for each in types
    )


def _faster_form(equation: JaxprEqn) -> Replacement | None:
    rule = _RULES.get(equation.primitive.name)
    return rule(equation) if rule and _has_plain_operands(equation) else None


class _Walk:
    """One pass. Each method returns its argument itself if nothing in it changes."""

    def __init__(self, rule: _Rule) -> None:
        self._rule = rule
        self._done: dict[Jaxpr, Jaxpr] = {}

    def program(self, program: Jaxpr) -> Jaxpr:
        if program not in self._done:
            equations = [self.equation(equation) for equation in program.eqns]
            is_same = all(new is old for new, old in zip(equations, program.eqns, strict=True))
            self._done[program] = program if is_same else program.replace(eqns=equations)
        return self._done[program]

    def equation(self, equation: JaxprEqn) -> JaxprEqn:
        if equation.primitive.name in _CONTAINERS:
            params = {key: self.parameter(value) for key, value in equation.params.items()}
            is_same = all(params[key] is value for key, value in equation.params.items())
            return equation if is_same else equation.replace(params=params)
        replacement = self._rule(equation)
        return _replaced(equation, replacement) if replacement else equation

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


def faster_on_cpu(program: ClosedJaxpr) -> ClosedJaxpr:
    """A program with the same results up to rounding, or the very same one if no rule applies.

    Derivatives that the program takes are a part of it, and so are rewritten too.
    """
    return _Walk(_faster_form).parameter(program)


def one_matrix_at_a_time(program: ClosedJaxpr) -> ClosedJaxpr:
    """An equal program in which no LAPACK operation has a batch. A later `vmap` would give them one again."""
    return _Walk(matrices.matrix_rule).parameter(program)
