"""When a function is traced again, and when it is compiled again.

JAX knows a function by its identity, so it misses a global or an attribute that has changed since the last
call. That suits our own functions, which read only their arguments. A user's function is wrapped by `fresh`
where it enters the library, and so is traced again at each public call. Compiling takes far longer than
tracing, and `compile_once` repeats it only if the trace gives another program.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, ParamSpec, TypeVar

import jax
import jax.extend
from jax.stages import Compiled, Traced

from genbound_jax.support.jaxprs import array_constants, on_host

_Parameters = ParamSpec("_Parameters")
_Returned = TypeVar("_Returned")

KEPT_PROGRAMS = 128

# JAX reuses nothing that it traced under another value of this.
_GENERATION = jax.make_user_context(default_value=0)
_GENERATIONS = itertools.count(1)


class _Fresh(Generic[_Parameters, _Returned]):
    """A function that is traced under a generation of its own."""

    def __init__(self, function: Callable[_Parameters, _Returned]) -> None:
        self._function = function
        self._generation = next(_GENERATIONS)

    def __call__(self, *arguments: _Parameters.args, **keywords: _Parameters.kwargs) -> _Returned:
        # One inside another takes the newer generation, which is new for both.
        with _GENERATION(max(self._generation, _GENERATION.value)):
            return self._function(*arguments, **keywords)


def fresh(function: Callable[_Parameters, _Returned]) -> Callable[_Parameters, _Returned]:
    """A user's function, such that JAX reuses no earlier trace of it or of anything that it calls.

    Wrap it once in each public call. The result is hashable and equal only to itself, and wrapping that
    again changes nothing.
    """
    return function if isinstance(function, _Fresh) else _Fresh(function)


@jax.tree_util.register_static
class _Settings:
    """Stands for one state of JAX's settings."""


@jax.jit
def current_settings() -> Hashable:
    """A token that changes with any setting that affects tracing, such as x64, and with `jax.clear_caches`.

    Those are the very cases in which `jit` runs this function again.
    """
    return _Settings()


@functools.lru_cache(KEPT_PROGRAMS)
def _kept(key: Hashable) -> list[tuple[Compiled, Sequence[object]]]:
    """A place for one compiled program, with the arrays that it reads at each call. It starts empty."""
    return []


def _digest_of(constants: Sequence[object]) -> bytes:
    digest = hashlib.sha256()
    for constant in constants:
        digest.update(on_host(constant).tobytes())
    return digest.digest()


def compile_once(traced: Traced) -> Compiled:
    """Compiles a traced function, unless the very same program was compiled lately."""
    lowered = traced.lower()
    text = lowered.as_text()
    if "callback" in text:  # The text names a Python callback, but does not say what it does.
        return lowered.compile()

    # From JAX 0.12 on, the text leaves large constants out, and the program refers to the caller's arrays.
    constants = array_constants(traced.lojax.jaxpr.jaxpr) if "jax.const" in text else []
    constants_digest = _digest_of(constants)
    key = (hashlib.sha256(text.encode()).digest(), constants_digest, lowered.out_tree, current_settings())
    kept = _kept(key)
    for program, its_constants in kept:
        if _digest_of(its_constants) == constants_digest:  # They may have changed in place.
            return program
    program = lowered.compile()
    kept[:] = [(program, constants)]
    return program


def check_untraced(name: str) -> None:
    """Refuses a call of the eager function `name` inside `jit`, `vmap` or `grad`."""
    inside = jax.extend.core.get_opaque_trace_state()
    with jax.core.eval_context():
        outside = jax.extend.core.get_opaque_trace_state()
    if inside != outside:
        raise ValueError(
            f"gb.{name} cannot run inside jit, vmap or grad. There, use gb.functional.sweep and "
            "gb.functional.estimate."
        )
