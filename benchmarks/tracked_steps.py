"""Prints the time and the rounding errors of SGLD's tracking on 49 weights, for `benchmarks.tracking`.

It uses public names alone, so that it runs under earlier versions too.
"""

from __future__ import annotations

import itertools
import json
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

import genbound_jax as gb

_WEIGHTS, _STEPS, _DRAWS = 49, 400, 20


def _loss(weights: Float[Array, " d"], batch: PyTree) -> Float[Array, ""]:
    return optax.sigmoid_binary_cross_entropy(batch[0] @ weights, batch[1]).mean()


def _fit(steps: Int[Array, ""], key: PRNGKeyArray, train: PyTree, held_out: PyTree) -> PyTree:
    optimizer, start = gb.sgld(0.1, noise_std=0.1, key=key), jnp.zeros(_WEIGHTS)

    def step(_: int, state: PyTree) -> PyTree:
        weights, tracked = state
        samples = gb.gradient_samples(_loss, weights, train, held_out)
        updates, tracked = optimizer.update(jax.grad(_loss)(weights, train), tracked, weights, **samples)
        return weights + updates, tracked

    return jax.lax.fori_loop(0, steps, step, (start, optimizer.init(start)))


def _predict(state: PyTree, samples: PyTree) -> Float[Array, " samples"]:
    return samples[0] @ state[0]


def _microseconds_a_step() -> float:
    """The CPU time of a tracked step of one run, in a sweep of 200 runs with 32 + 32 gradient samples."""
    x = np.random.default_rng(0).standard_normal((2000, _WEIGHTS), np.float32)
    data, design = (x, (x[:, 0] > 0).astype(np.float32)), gb.draw_design(0, pool_size=len(x), n=32)

    def seconds(steps: int) -> float:
        fit = jax.tree_util.Partial(_fit, np.int32(steps))
        start = time.process_time()
        gb.sweep(0, fit, _predict, data, design, held_out=True, summarize=gb.sgld_information)
        return time.process_time() - start

    seconds(0)  # This compiles.
    return 1e6 * (seconds(_STEPS) - seconds(0)) / _STEPS / design.masks[..., 0].size


@jax.jit
def _tracked(a: float, gradient: Float[Array, " d"], samples: Float[Array, "b d"]) -> PyTree:
    optimizer = gb.sgld(1.0, a**-0.5, key=jax.random.key(0))
    _, state = optimizer.update(gradient, optimizer.init(gradient), samples=samples, held_out_samples=samples)
    information = gb.sgld_information(state)
    return information.valid, information.printed_full


def _in_float64(a: float, gradient: np.ndarray, samples: np.ndarray) -> tuple[float, float]:
    mean = samples.mean(0, float)
    _, singular_values, directions = np.linalg.svd(samples - mean)
    spreads = np.zeros(_WEIGHTS)
    spreads[: len(singular_values)] = a * singular_values**2 / (len(samples) - 1)
    log_det = np.log1p(spreads).sum()
    quadratic = ((directions @ (gradient - mean)) ** 2 / (1 + spreads)).sum()
    return (log_det - (spreads / (1 + spreads)).sum() + a * quadratic) / 2, log_det / 2


def _largest_error(scales: Float[np.ndarray, " d"]) -> float:
    """The relative error of either form, for samples with these scales along random directions."""
    rng, errors = np.random.default_rng(0), []
    for count, a, _ in itertools.product((32, 128), np.geomspace(1e-4, 1e6, 21), range(_DRAWS)):
        directions, _ = np.linalg.qr(rng.normal(size=(_WEIGHTS, _WEIGHTS)))
        drawn = ((rng.normal(size=(count + 1, _WEIGHTS)) * scales) @ directions).astype(np.float32)
        arguments = (a, drawn[0], drawn[1:])
        errors.append(np.divide(_tracked(*arguments), _in_float64(*arguments)) - 1)
    return float(np.abs(errors).max())


if __name__ == "__main__":
    gb.use_all_cores()
    spectra = {
        "equal scales": np.ones(_WEIGHTS),
        "scales from 1 to 1e-2": np.geomspace(1, 1e-2, _WEIGHTS),
        "scales from 1 to 1e-6": np.geomspace(1, 1e-6, _WEIGHTS),
        "a rank of 2": np.arange(_WEIGHTS) < 2,
    }
    figures = {f"error with {name}": _largest_error(scales) for name, scales in spectra.items()}
    print(json.dumps(figures | {"microseconds": _microseconds_a_step()}))
