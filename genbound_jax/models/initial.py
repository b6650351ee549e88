"""Initial weights from a single random draw, which compiles in a fraction of the time of one a layer."""

from __future__ import annotations

import functools
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

Images = Float[Array, "batch height width channels"]
# A model's Flax collections by name, such as "params" and "batch_stats". Each is a nested dict of arrays.
Variables = dict[str, PyTree]
_Example = Array | np.ndarray | jax.ShapeDtypeStruct


def variable_shapes(model: nn.Module, *inputs: _Example) -> dict[tuple[str, ...], tuple[int, ...]]:
    """The shape of every variable by its path, with nothing computed."""
    shapes = jax.eval_shape(functools.partial(model.init, jax.random.key(0)), *inputs)
    return {path: leaf.shape for path, leaf in flatten_dict(shapes).items()}


def uniform_variables(key: PRNGKeyArray, model: nn.Module, *inputs: _Example) -> Variables:
    """Kernels and their biases uniform within 1 / sqrt(fan-in); normalisations start as the identity."""
    shapes = variable_shapes(model, *inputs)
    ends = np.cumsum([math.prod(shape) for shape in shapes.values()])
    all_numbers = jax.random.uniform(key, (ends[-1],), minval=-1)
    draws = jnp.split(all_numbers, ends[:-1])

    def start(path: tuple[str, ...], draw: Float[Array, " size"]) -> Float[Array, "..."]:
        *module, name = path
        if kernel_shape := shapes.get((*module, "kernel")):
            fan_in = math.prod(kernel_shape[:-1])
            return draw.reshape(shapes[path]) / math.sqrt(fan_in)
        if name.endswith("embedding"):
            return 0.05 * draw.reshape(shapes[path])
        value = 1.0 if name in ("scale", "var") else 0.0
        return jnp.full(shapes[path], value, jnp.float32)

    variables = {path: start(path, draw) for path, draw in zip(shapes, draws, strict=True)}
    return unflatten_dict(variables)
