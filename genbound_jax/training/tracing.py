"""What tracing tells of a JAX learner: its digest."""

from __future__ import annotations

import enum
import functools
import hashlib
from collections.abc import Mapping

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Primitive, Var

from genbound_jax.support.jaxprs import on_host
from genbound_jax.training.digests import digest

JIT_FALSE = "For a learner that is not pure JAX (scikit-learn, XGBoost, PyTorch, NumPy), pass `jit=False`."
# Parameters of JAX's primitives that say where or under which name something is computed.
_INCIDENTAL = ("name", "sharding", "mesh", "layout", "donate")
# The numbers that these give depend on the setting `jax_threefry_partitionable`.
_DRAWS = ("random_bits", "random_split", "random_gamma")
_type_name = functools.cache(str)  # NumPy is slow to name a type.


class _Outline:
    """A program's operations and constants, without the names and addresses that its printed form has."""

    def __init__(self) -> None:
        self._programs: dict[Jaxpr | ClosedJaxpr, str] = {}

    def _settings(self, equation: JaxprEqn) -> list[object]:
        """All that says what an operation computes, besides its name and operands."""
        params = sorted(equation.params.items())
        settings = [self(value) for name, value in params if not any(word in name for word in _INCIDENTAL)]
        if equation.primitive.name in _DRAWS:
            # Before JAX 0.12 each operation records the setting that it was traced under.
            in_force = jax.threefry_partitionable.value
            settings.append(getattr(equation.ctx, "threefry_partitionable", in_force))
        return settings

    def _steps(self, program: Jaxpr) -> list[object]:
        numbers: dict[Var, int] = {}

        def variable(atom: Var | Literal) -> object:
            if isinstance(atom, Literal):
                return self(atom.val)
            number = numbers.setdefault(atom, len(numbers))
            return number, getattr(atom.aval, "shape", None), _type_name(getattr(atom.aval, "dtype", None))

        steps = [variable(each) for each in (*program.constvars, *program.invars)]
        for equation in program.eqns:
            variables = [variable(each) for each in (*equation.invars, *equation.outvars)]
            steps.append((equation.primitive.name, self._settings(equation), variables))
        steps.append([variable(each) for each in program.outvars])
        return steps

    def _program(self, program: Jaxpr | ClosedJaxpr) -> str:
        if program not in self._programs:
            steps = self._steps(program if isinstance(program, Jaxpr) else program.jaxpr)
            constants = self(getattr(program, "consts", ()))
            self._programs[program] = _short_hash(repr((steps, constants)).encode())
        return self._programs[program]

    def __call__(self, value: object) -> object:
        """Plain values that stand for `value`, with the same `repr` in every process."""
        if isinstance(value, Jaxpr | ClosedJaxpr):
            return self._program(value)
        if isinstance(value, tuple | list):
            return [self(item) for item in value]
        if isinstance(value, Mapping):
            return sorted(repr(self(item)) for item in value.items())
        if isinstance(value, np.dtype | str | enum.Enum | Primitive):
            return str(value)
        if isinstance(value, int | float | complex) or hasattr(value, "__array__"):
            array = on_host(value)
            return (
                array.item()
                if array.shape == ()
                else (array.shape, array.dtype.name, _short_hash(array.tobytes()))
            )
        if hasattr(value, "callback_func"):
            return digest(value.callback_func)
        return None  # What is left are rules for derivatives that are not taken, and notes for debugging.


def _short_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def program_digest(*parts: object) -> str:
    """A digest of traced programs and arrays. It holds no name of a function, a class or a module."""
    return _short_hash(repr(_Outline()(parts)).encode())
