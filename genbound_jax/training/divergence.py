"""Whether a learner's state shows that its training diverged. This module does not import JAX."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from jaxtyping import Bool, Float

from genbound_jax.support.arrays import AnyArray, namespace


def state_has_diverged(
    state: Iterable[Float[AnyArray, "..."]], data_has_nan: Bool[AnyArray, ""] | bool
) -> Bool[AnyArray, ""]:
    """Whether the float arrays of a state hold NaN that its data does not explain.

    A state may keep its training samples, as that of nearest neighbours does, and with them their missing
    cells. So where the data has NaN, only an array of nothing but NaN counts. That is what a step of
    gradient descent makes of weights once the loss is NaN.
    """
    arrays = [array for array in state if array.size]
    xp = namespace(data_has_nan, *arrays)
    diverged = xp.asarray(np.False_)
    for array in arrays:
        is_nan = xp.isnan(array)
        diverged |= xp.where(data_has_nan, is_nan.all(), is_nan.any())
    return diverged
