"""Stochastic gradient Langevin dynamics as an optax transform that tracks its own information."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree, UInt32

from genbound_jax.arrays import check_choice, check_count
from genbound_jax.training.covariance import printed_step, valid_step


class SGLDState(NamedTuple):
    """The step, the noise's key, and each sum with the number of steps in it."""

    step: Int[Array, ""]
    key: UInt32[Array, " 2"]
    printed: Float[Array, " 4"]
    printed_steps: Int[Array, ""]
    valid: Float[Array, ""]
    valid_steps: Int[Array, ""]


class SGLDInformation(NamedTuple):
    """Nats accumulated by each run. A form that was never given its samples is NaN.

    Attributes:
        valid: its mean over runs bounds I(W; Z).
        printed_full: Theorem 3.12 as printed. It and its three relaxations are diagnostics, not bounds.
        is_estimate: `valid` was scaled up from only some of the steps, and so is no bound.
    """

    valid: Float[Any, "*runs"]
    printed_full: Float[Any, "*runs"]
    printed_block: Float[Any, "*runs"]
    printed_diagonal: Float[Any, "*runs"]
    printed_trace: Float[Any, "*runs"]
    is_estimate: Bool[Any, "*runs"]


@jax.custom_batching.custom_vmap
def _own_key(key: UInt32[Array, " 2"], params: PyTree) -> UInt32[Array, " 2"]:
    """The key itself; but when `vmap` maps the parameters and not the key, a different one for each run."""
    return key


@_own_key.def_vmap
def _own_keys(size: int, mapped: Any, key: Array, params: PyTree) -> tuple[Array, bool]:
    if mapped[0]:
        return key, True
    return jax.vmap(jax.random.fold_in, (None, 0))(_own_key(key, params), jnp.arange(size)), True


def _at(name: str, schedule: optax.ScalarOrSchedule, step: Any, *, zero: bool = False) -> Any:
    value = schedule(step) if callable(schedule) else schedule
    if not isinstance(value, jax.core.Tracer) and not (
        0 < np.asarray(value) < np.inf or (zero and value == 0)
    ):
        raise ValueError(
            f"{name} must be positive and finite, but is {value}. SGLD needs noise to hide the data."
        )
    return value


def _structure(tree: PyTree) -> object:
    return jax.tree.structure(tree)


def _check_samples(name: str, samples: PyTree, gradient: PyTree) -> PyTree:
    leaves = jax.tree.leaves(samples)
    count = jnp.shape(leaves[0])[:1] if leaves else ()
    shapes = [(*count, *jnp.shape(leaf)) for leaf in jax.tree.leaves(gradient)]
    if _structure(samples) != _structure(gradient) or shapes != list(map(jnp.shape, leaves)) or not count:
        raise ValueError(
            f"{name} must be a pytree like the gradient with one more leading axis, but has shapes "
            f"{jax.tree.map(jnp.shape, samples)} against {jax.tree.map(jnp.shape, gradient)}."
        )
    if count[0] < 2:
        raise ValueError(f"A covariance needs at least 2 samples, but {name} has {count[0]}.")
    return samples


def _noise_like(key: PRNGKeyArray, tree: PyTree) -> PyTree:
    leaves, structure = jax.tree.flatten(tree)
    ends = np.cumsum([0, *map(jnp.size, leaves)])
    # One draw compiles far faster than one for each leaf.
    parts = jnp.split(jax.random.normal(key, (ends[-1],)), ends[1:-1])
    return jax.tree.unflatten(
        structure, [part.reshape(jnp.shape(leaf)) for part, leaf in zip(parts, leaves, strict=True)]
    )


def sgld(
    learning_rate: optax.ScalarOrSchedule,
    noise_std: optax.ScalarOrSchedule | None = None,
    *,
    key: PRNGKeyArray,
    inverse_temperature: optax.ScalarOrSchedule | None = None,
    covariance: str = "low_rank",
    track_every: int = 1,
) -> optax.GradientTransformationExtraArgs:
    """W_t = W_{t-1} - eta_t g_t + N(0, sigma_t^2 I). In a chain it must come last.

    `update` also takes what `gradient_samples` returns: `samples` and `held_out_samples`, pytrees like the
    gradient with a leading sample axis (or functions of nothing that return one, called only on tracked
    steps), and `sample_scale` and `held_out_scale`, which turn their covariance into the batch gradient's.

    Args:
        learning_rate: eta, a number or a schedule.
        noise_std: sigma, a number or a schedule.
        key: this run's own key.
        inverse_temperature: beta, in place of `noise_std`: sigma = sqrt(2 eta / beta).
        covariance: the shape of B in the valid form, "low_rank" or "diagonal".
        track_every: use the samples only every so many steps. The information is then an estimate.

    >>> optimizer = sgld(0.1, 0.01, key=jax.random.key(0))
    >>> updates, state = optimizer.update(jnp.ones(3), optimizer.init(jnp.zeros(3)))
    >>> bool(abs(updates + 0.1).max() < 0.05)
    True
    """
    if (noise_std is None) == (inverse_temperature is None):
        raise ValueError("Give exactly one of noise_std and inverse_temperature.")
    if not isinstance(key, jax.Array | np.ndarray) or jax.random.key_data(key).shape != (2,):
        raise ValueError(f"key must be one jax.random.key, different for each run, but is {key!r}.")
    check_choice("covariance", covariance, ("low_rank", "diagonal"))
    check_count("track_every", track_every, 1)

    def sizes(step: Any) -> tuple[Any, Any]:
        eta = _at("learning_rate", learning_rate, step, zero=noise_std is not None)
        if inverse_temperature is None:
            return eta, _at("noise_std", noise_std, step)
        return eta, (2 * eta / _at("inverse_temperature", inverse_temperature, step)) ** 0.5

    with jax.ensure_compile_time_eval():
        sizes(0)

    def init(params: PyTree) -> SGLDState:
        own = _own_key(jax.random.key_data(key), jax.lax.stop_gradient(params))
        zero = jnp.zeros((), jnp.int32)
        return SGLDState(zero, own, jnp.zeros(4, jnp.float32), zero, jnp.zeros((), jnp.float32), zero)

    def update(
        updates: PyTree,
        state: SGLDState,
        params: PyTree = None,
        *,
        samples: PyTree = None,
        held_out_samples: PyTree = None,
        sample_scale: float = 1.0,
        held_out_scale: float = 1.0,
        **_: Any,
    ) -> tuple[PyTree, SGLDState]:
        if params is not None and _structure(params) != _structure(updates):
            raise ValueError("The gradient and the parameters must be pytrees of one structure.")
        eta, sigma = sizes(state.step)
        a = jnp.square(eta / sigma)
        due = state.step % track_every == 0

        def tracked(name: str, given: PyTree, form: Callable[[PyTree], Array], total: Array) -> Array:
            def added() -> Array:
                # A module such as Equinox's is callable too, but is a pytree and not a leaf.
                lazy = callable(given) and jax.tree_util.all_leaves([given])
                return total + form(_check_samples(name, given() if lazy else given, updates)).astype(
                    total.dtype
                )

            return added() if track_every == 1 else jax.lax.cond(due, added, lambda: total)

        if samples is not None:
            printed = tracked(
                "samples", samples, lambda each: printed_step(each, a * sample_scale), state.printed
            )
            state = state._replace(printed=printed, printed_steps=state.printed_steps + due)
        if held_out_samples is not None:
            valid = tracked(
                "held_out_samples",
                held_out_samples,
                lambda each: valid_step(
                    updates, each, a, a * held_out_scale, diagonal=covariance == "diagonal"
                ),
                state.valid,
            )
            state = state._replace(valid=valid, valid_steps=state.valid_steps + due)
        noise = _noise_like(jax.random.fold_in(jax.random.wrap_key_data(state.key), state.step), updates)
        steps = jax.tree.map(lambda g, z: (sigma * z - eta * g).astype(jnp.result_type(g)), updates, noise)
        return steps, state._replace(step=state.step + 1)

    return optax.GradientTransformationExtraArgs(init, update)


def sgld_information(state: PyTree) -> SGLDInformation:
    """The information accumulated by the one `sgld` anywhere in `state`. It suits a sweep's `summarize`."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, SGLDState))
    found = [node for node in nodes if isinstance(node, SGLDState)]
    if len(found) != 1:
        raise ValueError(f"The state must hold one sgld state, but has {len(found)}. Return it from fit.")
    own = found[0]

    def whole(total: Array, steps: Array) -> Array:
        return jnp.where(own.step == 0, 0, total * (own.step / steps))

    full, block, diagonal, trace = (whole(own.printed[..., form], own.printed_steps) for form in range(4))
    return SGLDInformation(
        whole(own.valid, own.valid_steps), full, block, diagonal, trace, own.valid_steps < own.step
    )
