"""Initial weights from a single random draw, which compiles in a fraction of the time of one a layer."""

from __future__ import annotations

import functools
import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import PRNGKeyArray, PyTree


def variable_shapes(model: nn.Module, *inputs: Any) -> dict[tuple[str, ...], tuple[int, ...]]:
    """The shape of every variable by its path, with nothing computed."""
    shapes = jax.eval_shape(functools.partial(model.init, jax.random.key(0)), *inputs)
    return {path: leaf.shape for path, leaf in flatten_dict(shapes).items()}


def uniform_variables(key: PRNGKeyArray, model: nn.Module, *inputs: Any) -> PyTree:
    """Kernels and their biases uniform within 1 / sqrt(fan-in); normalisations start as the identity."""
    shapes = variable_shapes(model, *inputs)
    ends = np.cumsum([math.prod(shape) for shape in shapes.values()])
    draws = jnp.split(jax.random.uniform(key, (ends[-1],), minval=-1), ends[:-1])

    def start(path: tuple[str, ...], draw: jax.Array) -> jax.Array:
        if kernel := shapes.get((*path[:-1], "kernel")):
            return draw.reshape(shapes[path]) / math.sqrt(math.prod(kernel[:-1]))
        if path[-1].endswith("embedding"):
            return 0.05 * draw.reshape(shapes[path])
        return jnp.full(shapes[path], float(path[-1] in ("scale", "var")), jnp.float32)

    return unflatten_dict({path: start(path, draw) for path, draw in zip(shapes, draws, strict=True)})
