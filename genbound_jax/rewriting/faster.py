"""Which operations have a faster form on a CPU."""

from __future__ import annotations

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from genbound_jax.rewriting import convolutions, sums, windows
from genbound_jax.rewriting.walk import Replacement, Rule, apply_rule

# By an operation's name, the rule that gives its faster form.
_RULES: dict[str, Rule] = {
    "conv_general_dilated": convolutions.convolution_rule,
    "reduce_window_max": windows.pooling_rule,
    "reduce_window_min": windows.pooling_rule,
    "reduce_window_sum": windows.pooling_rule,
    "select_and_scatter_add": windows.gradient_rule,
    "dot_general": sums.product_rule,
    "reduce_sum": sums.sum_rule,
}


def _is_plain(kind: object) -> bool:
    """Whether this is the type of an array with elements, which the user has not split over devices.

    A learner can switch on 64 bits for a few lines of its own, but a replacement would be traced without.
    """
    if not isinstance(kind, jax.core.ShapedArray):
        return False
    keeps_its_bits = jax.dtypes.canonicalize_dtype(kind.dtype) == kind.dtype
    return kind.size > 0 and kind.sharding.mesh.empty and keeps_its_bits


def _faster_form(equation: JaxprEqn) -> Replacement | None:
    rule = _RULES.get(equation.primitive.name)
    if rule and all(_is_plain(variable.aval) for variable in (*equation.invars, *equation.outvars)):
        return rule(equation)
    return None


def faster_on_cpu(program: ClosedJaxpr) -> ClosedJaxpr:
    """A program with the same results up to rounding, or the very same one if no rule applies.

    Derivatives that the program takes are a part of it, and so are rewritten too.
    """
    return apply_rule(_faster_form, program)
