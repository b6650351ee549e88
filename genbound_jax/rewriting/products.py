"""Matrix products that sum over leading axes, as for the gradient of a dense layer's weights.

Their result is often transposed next. XLA folds that step into the product, which then has a form that its
fast code does not take, and runs several times slower.
"""

from __future__ import annotations

import math

from jax.extend.core import JaxprEqn

from genbound_jax.rewriting.walk import Replacement, original
from genbound_jax.rewriting.windows import operand_type, result_type, unfused

# A smaller product takes too little time to matter.
_LEAST_MULTIPLICATIONS = 2**20
# With shorter sums, as over a small batch, a transposition on its own costs more than it saves.
_LEAST_TERMS = 256


def product_rule(equation: JaxprEqn) -> Replacement | None:
    """A large `dot_general` of that kind, on its own.

    An optimization barrier is not enough: XLA removes it, folds the transposition into the layout of a batch
    of products, and then crashes.
    """
    (summed_axes, _), _ = equation.params["dimension_numbers"]
    left = operand_type(equation)
    terms = math.prod(left.shape[axis] for axis in summed_axes)
    is_large = terms >= _LEAST_TERMS and terms * result_type(equation).size >= _LEAST_MULTIPLICATIONS
    if left.ndim - 1 in summed_axes or not is_large:
        return None
    return unfused(original(equation))
