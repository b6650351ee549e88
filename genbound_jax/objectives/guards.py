"""Checks of what an objective is given.

Shapes are known even under `jit`, so a wrong one is always refused. A wrong value is refused where it can be
seen. Where it is traced, the loss and its gradient become NaN, which a sweep reports as a run that diverged.
"""

from __future__ import annotations

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Shaped

from genbound_jax.support.arrays import is_traced


def known(values: Shaped[Array | np.ndarray, "*shape"]) -> Shaped[Array | np.ndarray, "*shape"]:
    """Values in NumPy unless they are traced. Within `jit`, JAX would trace a comparison of constants too."""
    return values if is_traced(values) else np.asarray(values)


def batch_shape(**embeddings: Float[Array, "*batch d"]) -> tuple[int, ...]:
    """The shape of the batch. The embeddings, given by name, must share one shape (batch, d)."""
    shapes = {name: np.shape(array) for name, array in embeddings.items()}
    first, *others = shapes.values()
    if len(first) < 2 or any(shape != first for shape in others):
        found = ", ".join(f"{name} has {shape}" for name, shape in shapes.items())
        raise ValueError(
            f"Embeddings must all have one shape (batch, d), but {found}. Give one row for each sample, even "
            "if d or the batch is 1."
        )
    return first[:-1]


def batch_size(**embeddings: Float[Array, "batch d"]) -> int:
    """The same for an objective that compares the samples of a batch with each other."""
    size, *more = batch_shape(**embeddings)
    if more:
        name, array = next(iter(embeddings.items()))
        raise ValueError(
            f"{name} must have shape (batch, d), but has {np.shape(array)}. Merge its leading axes."
        )
    return size


def check_one_each(name: str, values: Shaped[Array, "..."], batch: tuple[int, ...]) -> None:
    """Refuses values that are not one for each entry of the batch, which would broadcast to other pairs."""
    shape = np.shape(values)
    if shape == batch:
        return
    remedy = "Give one plain value for each, and no vector such as a one-hot code."
    if math.prod(shape) == math.prod(batch):
        remedy = f"Use {name}.reshape({batch})."
    raise ValueError(
        f"{name} must have shape {batch}, one value for each entry of the batch, but has shape {shape}. "
        f"{remedy}"
    )


def check_margin(margin: float | Float[Array, "..."], batch: tuple[int, ...]) -> None:
    """A margin is one number, or one for each entry of the batch."""
    if np.shape(margin) not in ((), (1,)):
        check_one_each("margin", jnp.asarray(margin), batch)


def valid_or_nan(
    result: Float[Array, "*shape"],
    is_valid: Bool[Array | np.ndarray, "*#shape"],
    values: Shaped[Array | np.ndarray, "*#shape"],
    rule: str,
    remedy: str,
) -> Float[Array, "*shape"]:
    """`result`, if all the `values` that it came from are valid.

    Args:
        result: what was computed from the values.
        is_valid: which of them follow the rule.
        values: the argument, for the message.
        rule: the start of a sentence that says what they must be.
        remedy: a sentence that says what to do.
    """
    if is_traced(is_valid):
        # The product passes NaN on to the gradient. The sum is needed too, as XLA can make 0 x NaN zero.
        zero_or_nan = jnp.where(is_valid, 0.0, jnp.nan)
        return result * (1 + zero_or_nan) + zero_or_nan
    if np.all(is_valid):
        return result
    wrong = np.asarray(values)[~np.asarray(is_valid)]
    raise ValueError(f"{rule}, but one is {wrong[0]}. {remedy}")


def checked_temperature(temperature: float | Float[Array, ""]) -> float | Float[Array, ""]:
    """One positive number. A negative one would reward the wrong pairs."""
    if np.shape(temperature) not in ((), (1,)):
        raise ValueError(f"temperature must be one number, but has shape {np.shape(temperature)}.")
    if is_traced(temperature):
        return temperature * jnp.where(temperature > 0, 1.0, jnp.nan)
    if not np.asarray(temperature) > 0:
        raise ValueError(f"temperature must be positive, but is {temperature}.")
    return temperature
