"""Stochastic gradient Langevin dynamics as an optax transform that tracks its own information."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree, UInt32

from genbound_jax.langevin import noise
from genbound_jax.langevin.covariance import printed_step, valid_step
from genbound_jax.langevin.gradient_samples import (
    FrozenWatch,
    own_samples,
    same_structure,
    start_watch,
    watch,
)
from genbound_jax.runs.record import TRACKING
from genbound_jax.support.arrays import check_choice, check_count

# A number that may be traced.
Number: TypeAlias = float | Float[Array, ""]
# A pytree, or a function of nothing that computes it when it is needed.
LazyTree: TypeAlias = PyTree | Callable[[], PyTree]


class SGLDState(NamedTuple):
    """The state of `sgld`.

    Attributes:
        step: the number of steps taken.
        key: the run's key for its noise.
        printed: the sums of the four printed forms, over `printed_steps` tracked steps.
        valid: the sum of the valid form, over `valid_steps` tracked steps.
        others: a watch on the parameters that a mask hides from SGLD, if there are any.
    """

    step: Int[Array, ""]
    key: UInt32[Array, " 2"]
    printed: Float[Array, " 4"]
    printed_steps: Int[Array, ""]
    valid: Float[Array, ""]
    valid_steps: Int[Array, ""]
    others: FrozenWatch | None = None


class _StepSizes(NamedTuple):
    """One step's size, its noise, and a = eta^2 / sigma^2."""

    eta: Number
    sigma: Number
    a: Float[Array, ""]


def _at(schedule: optax.ScalarOrSchedule, step: int | Int[Array, ""]) -> Number:
    """The value at `step`. `inject_hyperparams` gives it the weights' precision, in which a can overflow."""
    value = schedule(step) if callable(schedule) else schedule
    if isinstance(value, jax.Array | np.ndarray | np.generic) and value.dtype.itemsize < 4:
        return jnp.asarray(value, jnp.float32)
    return value  # type: ignore[return-value]  # optax's own type also has booleans and complex numbers.


def _check_positive(name: str, value: Number, *, or_zero: bool = False) -> None:
    """A traced value cannot be checked. If it is wrong, the information is not finite."""
    if isinstance(value, jax.core.Tracer) or 0 < np.asarray(value) < np.inf or (or_zero and value == 0):
        return
    raise ValueError(
        f"{name} must be positive and finite, but is {value}. SGLD needs noise to hide the data."
    )


def _sizes_from_noise(eta: Number, sigma: Number) -> _StepSizes:
    # A step of size 0 learns nothing, so a schedule's noise may vanish with it.
    may_rest = isinstance(eta, jax.core.Tracer) or bool(eta == 0)
    _check_positive("noise_std", sigma, or_zero=may_rest and isinstance(sigma, jax.Array))
    if isinstance(sigma, jax.Array):
        return _StepSizes(eta, sigma, jnp.square(eta / jnp.where(eta == 0, 1, sigma)))
    return _StepSizes(eta, sigma, jnp.square(eta / sigma))


def _sizes_from_temperature(eta: Number, beta: Number) -> _StepSizes:
    _check_positive("inverse_temperature", beta)
    variance = 2 * eta / beta
    # The root has no finite gradient at 0.
    is_zero = variance == 0
    sigma = jnp.where(is_zero, 0, jnp.where(is_zero, 1, variance) ** 0.5)
    # This is eta^2 / sigma^2 without the division, which is 0 / 0 at eta = 0.
    a = jnp.where(variance >= 0, eta * beta / 2, jnp.nan)
    return _StepSizes(eta, sigma, a)


def _check_track_every(track_every: int | Int[Array, ""]) -> None:
    """`inject_hyperparams` turns every number into an array, which may be traced."""
    if not isinstance(track_every, jax.Array) or track_every.ndim or track_every.dtype.kind not in "iu":
        check_count("track_every", track_every, 1)
    elif not isinstance(track_every, jax.core.Tracer):
        check_count("track_every", int(track_every), 1)


def _evaluated(given: LazyTree) -> PyTree:
    # A module such as Equinox's is callable too, but is a pytree and not a leaf.
    is_function = callable(given) and jax.tree_util.all_leaves([given])
    return given() if is_function else given


def _watched(state: SGLDState, all_params: LazyTree, gradient: PyTree) -> FrozenWatch | None:
    if state.others is None:
        return None
    if all_params is not None:
        return watch(state.others, _evaluated(all_params), gradient)
    warnings.warn(
        "sgld cannot see the parameters that are masked from it, and the valid form is a bound only if they "
        "stay frozen. Use gradient_samples, which lets it check.",
        RuntimeWarning,
        stacklevel=3,
    )
    return state.others


def sgld(
    learning_rate: optax.ScalarOrSchedule,
    noise_std: optax.ScalarOrSchedule | None = None,
    *,
    key: PRNGKeyArray,
    inverse_temperature: optax.ScalarOrSchedule | None = None,
    covariance: str = "low_rank",
    track_every: int = 1,
) -> optax.GradientTransformationExtraArgs:
    """Stochastic gradient Langevin dynamics: W_t = W_{t-1} - eta_t g_t + N(0, sigma_t^2 I).

    Given gradient samples, it also adds up what the weights learn about the training data, which
    `sgld_information` reads. That sum is a bound only if the data reaches the weights through these steps
    alone. So start from weights that do not depend on the data, and put `sgld` last in a chain.

    Args:
        learning_rate: eta, a number or a schedule. It may be 0.
        noise_std: sigma, a number or a schedule.
        key: this run's own key.
        inverse_temperature: beta, in place of `noise_std`: sigma = sqrt(2 eta / beta).
        covariance: how much of the held-out gradients' covariance the bound uses: "low_rank" for all of it,
            or "diagonal". Both give a bound.
        track_every: use the samples only every so many steps. The information is then an estimate.

    Returns:
        An optax transform. For tracking, its `update` also takes what `gradient_samples` returns:

        - `samples` and `held_out_samples`: pytrees like the gradient, with shape (samples, ...) for a leaf of
          shape (...). Or functions of nothing that return one, which are called only on tracked steps.
        - `sample_scale` and `held_out_scale`, which turn their covariance into the batch gradient's.

    >>> optimizer = sgld(0.1, 0.01, key=jax.random.key(0))
    >>> updates, state = optimizer.update(jnp.ones(3), optimizer.init(jnp.zeros(3)))
    >>> bool(abs(updates + 0.1).max() < 0.05)
    True
    """
    if (noise_std is None) == (inverse_temperature is None):
        raise ValueError("Give exactly one of noise_std and inverse_temperature.")
    words = noise.key_words(key)
    check_choice("covariance", covariance, ("low_rank", "diagonal"))
    _check_track_every(track_every)
    tracks_every_step = not isinstance(track_every, jax.core.Tracer) and int(track_every) == 1

    def sizes_at(step: int | Int[Array, ""]) -> _StepSizes:
        eta = _at(learning_rate, step)
        _check_positive("learning_rate", eta, or_zero=True)
        if inverse_temperature is not None:
            return _sizes_from_temperature(eta, _at(inverse_temperature, step))
        sigma = _at(noise_std, step)
        return _sizes_from_noise(eta, jnp.asarray(sigma) if callable(noise_std) else sigma)

    with jax.ensure_compile_time_eval():
        sizes_at(0)

    def init(params: optax.Params) -> SGLDState:
        is_double = any(getattr(leaf, "dtype", None) == jnp.float64 for leaf in jax.tree.leaves(params))
        dtype = jax.dtypes.canonicalize_dtype(jnp.float64 if is_double else jnp.float32)
        return SGLDState(
            step=jnp.zeros((), jnp.int32),
            key=noise.own_key(words, jax.lax.stop_gradient(params)),
            printed=jnp.zeros(4, dtype),
            printed_steps=jnp.zeros((), jnp.int32),
            valid=jnp.zeros((), dtype),
            valid_steps=jnp.zeros((), jnp.int32),
            others=start_watch(params),
        )

    def update(
        updates: PyTree,
        state: SGLDState,
        params: PyTree = None,
        *,
        samples: LazyTree = None,
        held_out_samples: LazyTree = None,
        sample_scale: Number = 1.0,
        held_out_scale: Number = 1.0,
        all_params: LazyTree = None,
        **_: object,
    ) -> tuple[PyTree, SGLDState]:
        gradient = updates
        if params is not None and not same_structure(params, gradient):
            raise ValueError("The gradient and the parameters must be pytrees of one structure.")
        eta, sigma, a = sizes_at(state.step)
        due = state.step % track_every == 0

        def printed_term() -> Float[Array, " 4"]:
            own = own_samples("samples", _evaluated(samples), gradient)
            return printed_step(gradient, own, a * sample_scale)

        def valid_term() -> Float[Array, ""]:
            own = own_samples("held_out_samples", _evaluated(held_out_samples), gradient)
            return valid_step(gradient, own, a, a * held_out_scale, diagonal=covariance == "diagonal")

        def add_if_due(total: Array, term: Callable[[], Array]) -> Array:
            @jax.named_scope(TRACKING)
            def added() -> Array:
                return total + term().astype(total.dtype)

            return added() if tracks_every_step else jax.lax.cond(due, added, lambda: total)

        if samples is not None:
            state = state._replace(
                printed=add_if_due(state.printed, printed_term),
                printed_steps=state.printed_steps + due,
            )
        if held_out_samples is not None:
            state = state._replace(
                valid=add_if_due(state.valid, valid_term),
                valid_steps=state.valid_steps + due,
                key=noise.warn_if_shared(state.key, jax.lax.stop_gradient(gradient)),
                others=_watched(state, all_params, gradient),
            )

        def move(g: Float[Array, "*shape"], z: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
            return (sigma * z - eta * g).astype(jnp.result_type(g))

        standard_noise = noise.noise_like(state.key, state.step, gradient)
        moves = jax.tree.map(move, gradient, standard_noise)
        return moves, state._replace(step=state.step + 1)

    return optax.GradientTransformationExtraArgs(init, update)
