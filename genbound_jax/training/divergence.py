"""Whether a learner's weights have become NaN, and its outputs if so. This module does not import JAX."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Bool, Float, Shaped

from genbound_jax.support.arrays import (
    DIVERGED_TEXT,
    AnyArray,
    as_array,
    diverged_mark,
    is_tensor,
    is_text,
    namespace,
)
from genbound_jax.training import own_code

if TYPE_CHECKING:
    from jaxtyping import PyTree

# Where an estimator keeps its weights, or the estimator that does. Its other arrays may rightly hold NaN.
_ESTIMATOR_WEIGHTS = ("coef_", "coefs_", "intercept_", "steps", "best_estimator_", "module_")
_DEEPEST = 6


def _leaves(value: Any, depth: int = 0) -> Iterator[object]:
    """What containers, models and the user's own objects hold."""
    torch, attributes = sys.modules.get("torch"), own_code.own_attributes(value)
    if depth > _DEEPEST:
        return
    if torch and isinstance(value, torch.nn.Module):
        inside = list(value.parameters())
    elif isinstance(value, Mapping | tuple | list):
        inside = list(value.values() if isinstance(value, Mapping) else value)
    elif attributes and own_code.is_users(type(value).__module__) and not hasattr(type(value), "get_params"):
        inside = list(attributes.values())
    else:
        inside = [attributes[name] for name in _ESTIMATOR_WEIGHTS if name in attributes]
        yield value
    for item in inside:
        yield from _leaves(item, depth + 1)


def _as_floats(leaf: Any) -> Float[np.ndarray, "..."] | None:
    if is_tensor(leaf):
        return as_array(leaf, "A tensor") if leaf.is_floating_point() and not leaf.is_sparse else None
    if type(leaf) is float or (
        hasattr(type(leaf), "__array__") and "float" in str(getattr(leaf, "dtype", ""))
    ):
        return as_array(leaf, "An array")
    return None


def weights_of(state: PyTree) -> list[Float[np.ndarray, "..."]]:
    """The float arrays of a state. A lone number beside anything else, such as a last loss, is no weight."""
    arrays = [_as_floats(leaf) for leaf in _leaves(state)]
    only_numbers = all(array is not None and array.ndim == 0 for array in arrays)
    return [array for array in arrays if array is not None and (array.ndim or only_numbers)]


def _has_missing_cells(samples: PyTree) -> bool:
    for leaf in _leaves(samples):
        if hasattr(leaf, "isna"):
            missing = np.asarray(leaf.isna())
        elif isinstance(leaf, np.ndarray) and leaf.dtype.hasobject:
            missing = np.array([cell != cell for cell in leaf.flat if isinstance(cell, float)])
        else:
            floats = _as_floats(leaf.tocsr().data if hasattr(leaf, "tocsr") else leaf)
            missing = np.isnan(0.0 if floats is None else floats)
        if missing.any():
            return True
    return False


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


def has_diverged(state: PyTree, samples: PyTree, training_size: int) -> bool:
    """Whether the weights hold NaN that the missing cells of the run's samples do not explain."""
    with_nan = [array for array in weights_of(state) if np.isnan(array).any()]
    if not with_nan:
        return False
    data_has_nan = _has_missing_cells(samples)
    # An array with a row for each training sample may hold data that the learner loaded by itself.
    return any(
        state_has_diverged([array], data_has_nan or array.shape[:1] == (training_size,)) for array in with_nan
    )


def hides_nan(outputs: Shaped[np.ndarray, "..."]) -> bool:
    """Whether outputs may be labels. An argmax or a comparison turns NaN into one that is right by luck."""
    return outputs.dtype.kind != "f" or bool((outputs == np.round(outputs)).all())


def marked_as_diverged(outputs: Shaped[np.ndarray, "*shape"]) -> Shaped[np.ndarray, "*shape"]:
    """What stands in place of the labels that a diverged run predicted: NaN, no text, or `diverged_mark`."""
    if outputs.dtype.kind == "f" or is_text(outputs):
        return np.full_like(outputs, DIVERGED_TEXT if is_text(outputs) else np.nan)
    dtype = np.dtype(np.int32) if np.can_cast(outputs.dtype, np.int32) else outputs.dtype
    return np.full(outputs.shape, diverged_mark(dtype), dtype)
