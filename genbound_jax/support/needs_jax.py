"""A plain error for a user's function that must be traced, and is written in NumPy or plain Python."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

import jax

_Parameters = ParamSpec("_Parameters")
_Returned = TypeVar("_Returned")

_OTHER_LIBRARIES = {"sklearn", "xgboost", "lightgbm", "catboost", "torch", "tensorflow", "pandas", "random"}
_IN_JAX = (
    "Write it with jax.numpy in place of NumPy, with jnp.where in place of `if`, and with & and | in place "
    "of `and` and `or`."
)


def _is_not_jax(error: Exception) -> bool:
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    libraries = {frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames}
    mentions_tracer = isinstance(error, TypeError | AttributeError | RuntimeError) and "Tracer" in str(error)
    return isinstance(error, jax.errors.JAXTypeError) or mentions_tracer or bool(libraries & _OTHER_LIBRARIES)


@contextlib.contextmanager
def explaining_tracers(what: str, remedy: str) -> Iterator[None]:
    """Gives the remedy if `what` turns out to need real numbers where JAX gives it tracers."""
    try:
        yield
    except Exception as error:
        if not _is_not_jax(error):
            if isinstance(error, TypeError):  # The cause may still be a tracer.
                error.add_note(remedy)
            raise
        cause = str(error).partition("\n")[0]
        raise ValueError(f"JAX cannot trace {what}. {remedy} It stopped at: {cause:.200}") from error


def needs_jax(
    function: Callable[_Parameters, _Returned], what: str, otherwise: str = ""
) -> Callable[_Parameters, _Returned]:
    """The same function, whose failure to be traced names it as `what`. `otherwise` is a second remedy."""
    return explaining_tracers(what, f"{_IN_JAX} {otherwise}".strip())(function)
