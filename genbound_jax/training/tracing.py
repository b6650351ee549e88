"""What tracing tells of a JAX learner: its digest, or that it is no JAX learner at all."""

from __future__ import annotations

import contextlib
import enum
import functools
import traceback
from collections.abc import Iterator

import jax
import jax.extend
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from genbound_jax.training.digests import digest

JIT_FALSE = "For a learner that is not pure JAX (scikit-learn, XGBoost, PyTorch, NumPy), pass `jit=False`."
_OTHER_LIBRARIES = {"sklearn", "xgboost", "lightgbm", "catboost", "torch", "tensorflow", "pandas", "random"}
# Parameters of JAX's primitives that say where or under which name something is computed.
_INCIDENTAL = ("name", "sharding", "mesh", "layout", "donate")
_type_name = functools.cache(str)  # NumPy is slow to name a type.


class _Outline:
    """A program's operations and constants, without the names and addresses that its printed form has."""

    def __init__(self) -> None:
        self._programs: dict[int, str] = {}

    def _steps(self, jaxpr: Jaxpr) -> str:
        numbers: dict[object, int] = {}

        def variable(atom: jax.extend.core.Var | Literal) -> object:
            if isinstance(atom, Literal):
                return self(atom.val)
            shape, dtype = (getattr(atom.aval, name, None) for name in ("shape", "dtype"))
            return numbers.setdefault(atom, len(numbers)), shape, _type_name(dtype)

        steps = [variable(each) for each in (*jaxpr.constvars, *jaxpr.invars)]
        for equation in jaxpr.eqns:
            params = sorted(equation.params.items())
            kept = [self(value) for name, value in params if not any(word in name for word in _INCIDENTAL)]
            variables = map(variable, (*equation.invars, *equation.outvars))
            steps.append((equation.primitive.name, kept, *variables))
        return digest(repr((steps, list(map(variable, jaxpr.outvars)))))

    def __call__(self, value: object) -> object:
        if isinstance(value, Jaxpr | ClosedJaxpr):
            if id(value) not in self._programs:
                steps = self._steps(value if isinstance(value, Jaxpr) else value.jaxpr)
                self._programs[id(value)] = digest(repr((steps, self(getattr(value, "consts", ())))))
            return self._programs[id(value)]
        if isinstance(value, tuple | list):
            return [self(item) for item in value]
        if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            return self(jax.random.key_data(value))
        if isinstance(value, int | float | complex | np.generic) and not isinstance(value, enum.Enum):
            return np.asarray(value).item()
        if isinstance(value, np.dtype | str | enum.Enum):
            return str(value)
        if hasattr(value, "__array__"):
            array = np.asarray(value)
            return array.item() if array.shape == () else digest(array)
        if hasattr(value, "callback_func"):
            return digest(value.callback_func)
        return type(value).__name__  # Any other function here is a rule for derivatives that are not taken.


def program_digest(*parts: object) -> str:
    """A digest of traced programs and arrays."""
    return digest(repr(_Outline()(parts)))


def _is_not_jax(error: Exception) -> bool:
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    libraries = {frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames}
    mentions_tracer = isinstance(error, TypeError | AttributeError | RuntimeError) and "Tracer" in str(error)
    return isinstance(error, jax.errors.JAXTypeError) or mentions_tracer or bool(libraries & _OTHER_LIBRARIES)


@contextlib.contextmanager
def explaining_tracers() -> Iterator[None]:
    """Says what to do about a learner that needs real numbers where JAX gives it tracers."""
    try:
        yield
    except Exception as error:
        if not _is_not_jax(error):
            if isinstance(error, TypeError):
                error.add_note(JIT_FALSE)
            raise
        cause = str(error).partition("\n")[0]
        raise ValueError(f"JAX cannot trace this learner. {JIT_FALSE} It stopped at: {cause:.200}") from error
