"""Which samples a `where` leaves out of every tuple, such as those with the label -100."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int, Shaped

from genbound_jax.support.arrays import is_traced

# From the labels of one tuple to whether it is valid.
Where = Callable[[Shaped[Array, "m ..."]], ArrayLike]

_MOST_LABELS = 2**23  # Held at once, in all trial tuples.
_MOST_TRIALS = 1024
_MOST_PLACES = 8


def holds(where: Where, labels: Shaped[Array, "m ..."]) -> Bool[Array, ""]:
    """The checked answer of a condition for one tuple."""
    try:
        answer = jnp.asarray(where(labels))
    except TypeError as error:  # Such as asking for the value of a tracer.
        raise ValueError(
            "`where` gets a tuple's labels as one JAX array with no value yet. Write it with &, | "
            f"and jax.numpy, in place of and, or, if and NumPy. It said: {str(error).splitlines()[0]}"
        ) from error
    if answer.shape or answer.dtype != bool:
        raise ValueError(
            f"`where` must return one boolean for a tuple, but gave {answer.dtype} of shape "
            f"{answer.shape}. Compare single labels, as in labels[0] == labels[1]."
        )
    return answer


def _trial_tuples(count: int, m: int, width: int) -> Int[np.ndarray, "count trials m"]:
    """For each of `count` labels, tuples that hold it at some place, among others and copies of itself."""
    places = min(m, _MOST_PLACES)
    trials = 1 if m == 1 else int(np.clip(_MOST_LABELS // (count * m * width), places, _MOST_TRIALS))
    rng = np.random.default_rng(0)
    others = rng.integers(count, size=(trials, m), dtype=np.int32)
    is_itself = rng.random((trials, m)) < 1 / max(m, 3)
    is_itself[np.arange(trials), np.arange(trials) % places] = True
    return np.where(is_itself, np.arange(count, dtype=np.int32)[:, None, None], others)


def in_some_valid_tuple(
    where: Where, labels: Shaped[np.ndarray, "k1 n 2 ..."], m: int
) -> Bool[np.ndarray, "k1 n 2"]:
    """Which samples have a label that a valid tuple can hold.

    For m = 1 that is exact. For larger m, each label is tried in up to 1,024 tuples of the labels that occur.
    The answer only spares samples from checks: what is counted is decided for each tuple.
    """
    every = labels.reshape(-1, *labels.shape[3:])
    if is_traced(labels):
        distinct, inverse = every, np.arange(len(every))
    else:
        distinct, inverse = np.unique(every, return_inverse=True, axis=0 if every.ndim > 1 else None)
    trials = _trial_tuples(len(distinct), m, distinct[0].size)
    with jax.ensure_compile_time_eval():
        answers = jax.vmap(jax.vmap(lambda one: holds(where, one)))(distinct[trials])
    xp = jnp if is_traced(answers) else np
    return xp.asarray(answers).any(1)[inverse].reshape(labels.shape[:3])
