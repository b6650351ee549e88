"""A plain error for a user's function that must be traced, and is written in NumPy or plain Python."""

from __future__ import annotations

from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax

_Parameters = ParamSpec("_Parameters")
_Returned = TypeVar("_Returned")


def needs_jax(
    function: Callable[_Parameters, _Returned], what: str, otherwise: str = ""
) -> Callable[_Parameters, _Returned]:
    """The same function, whose failure to be traced names it as `what`. `otherwise` is a second remedy."""

    def explained(*arguments: _Parameters.args, **keywords: _Parameters.kwargs) -> _Returned:
        try:
            return function(*arguments, **keywords)
        except jax.errors.JAXTypeError as error:
            cause = str(error).partition("\n")[0]
            raise ValueError(
                f"JAX cannot trace {what}. Write it with jax.numpy in place of NumPy, with jnp.where in "
                f"place of `if`, and with & and | in place of `and` and `or`.{otherwise and ' '}{otherwise} "
                f"It stopped at: {cause:.200}"
            ) from error

    return explained
