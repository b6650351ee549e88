"""Reading a traced program, which JAX calls a jaxpr, down to the innermost loop."""

from __future__ import annotations

from collections.abc import Iterator

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, subjaxprs
from jaxtyping import Shaped


def nested_programs(program: Jaxpr) -> Iterator[Jaxpr]:
    """A program, and then the bodies of its loops, branches and calls, at any depth. Each comes once."""
    seen = {id(program)}
    waiting = [program]
    while waiting:
        current = waiting.pop()
        yield current
        for inner in subjaxprs(current):
            if id(inner) not in seen:
                seen.add(id(inner))
                waiting.append(inner)


def all_equations(program: Jaxpr) -> Iterator[JaxprEqn]:
    """The operations of a program and of all programs inside it."""
    for nested in nested_programs(program):
        yield from nested.eqns


def has_operation(program: Jaxpr, name: str) -> bool:
    """Whether a program has a primitive of this name, at any depth."""
    return any(equation.primitive.name == name for equation in all_equations(program))


def array_constants(program: Jaxpr) -> list[object]:
    """The arrays that a program holds itself, at any depth, as it does from JAX 0.11 on."""
    constants: list[object] = []
    for nested in nested_programs(program):
        constants += getattr(nested, "consts", ())
        operands = [atom for equation in nested.eqns for atom in equation.invars]
        literals = [atom for atom in (*operands, *nested.outvars) if isinstance(atom, Literal)]
        constants += [literal.val for literal in literals if np.ndim(literal.val)]
    return constants


def on_host(constant: object) -> Shaped[np.ndarray, "..."]:
    """A constant of a program as a NumPy array. A random key gives its words."""
    if isinstance(constant, jax.Array) and jax.dtypes.issubdtype(constant.dtype, jax.dtypes.prng_key):
        return np.asarray(jax.random.key_data(constant))
    return np.asarray(constant)
