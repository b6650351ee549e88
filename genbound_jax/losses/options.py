"""The options of the built-in losses."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Collection
from typing import Literal, get_args

import jax
import numpy as np

from genbound_jax.support.arrays import check_choice, check_count, is_traced

Distance = Literal["cosine", "euclidean", "dot"]
# What a user can tell a built-in loss, if it takes them.
OPTION_NAMES = ("distance", "margin", "k", "temperature")


def _number(name: str, value: object, least: float) -> float:
    # Through text, a float32 0.1 stays 0.1.
    scalar = None if is_traced(value) else np.asarray(value)[()]
    if not isinstance(scalar, numbers.Real) or not least <= float(scalar) < math.inf:
        raise ValueError(f"`{name}` must be one fixed number of at least {least:g}, but is {value!r:.60}.")
    return float(str(scalar))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Options:
    """What a built-in loss can be told. To JAX it is a constant, so kernels may branch on it.

    The last two are not for users. `precise` is set for embeddings whose order products in float32 would
    lose. `lenient` counts every tie as right, to tell which part of a risk ties decide.
    """

    distance: Distance = "cosine"
    margin: float = 0.0
    k: int = 1
    temperature: float = 0.07
    precise: bool = False
    lenient: bool = False

    @classmethod
    def checked(cls, loss: str, takes: Collection[str], **given: object) -> Options:
        """The options of a loss that `takes` only some. One that is None has its default."""
        chosen = {name: value for name, value in given.items() if value is not None}
        for name in chosen:
            if name not in takes:
                offered = ", ".join(f"`{each}`" for each in takes) or "no option"
                raise ValueError(f"The {loss} loss has no `{name}`. It takes {offered}.")
        options = cls(**chosen)  # type: ignore[arg-type]
        check_choice("distance", options.distance, get_args(Distance))
        check_count("`k`", options.k, 1)
        margin = _number("margin", options.margin, 0)
        temperature = _number("temperature", options.temperature, 1e-6)
        return cls(options.distance, margin, int(options.k), temperature)

    def named(self, loss: str) -> str:
        """The name of a loss, with the options that are not the defaults.

        >>> Options(distance="dot", k=5).named("recall_error")
        'recall_error(distance=dot, k=5)'
        """
        defaults = dataclasses.asdict(Options())
        changed = [f"{name}={value}" for name, value in vars(self).items() if value != defaults[name]]
        return f"{loss}({', '.join(changed)})" if changed else loss
