"""Does this device give the CPU's reports? Each problem takes a branch that only accelerators take."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

import genbound_jax as gb
from benchmarks.measuring import show
from genbound_jax.counting import planning, source, stream
from genbound_jax.models.initial import Images

N, K1, K2 = 14, 2, 34
TOLERANCE = 2e-5
Figures = dict[str, float]
_LAYER = nn.Conv(2, (3, 3), padding="VALID", use_bias=False)


class _Runs(NamedTuple):
    design: gb.Design
    vectors: Float[np.ndarray, "k1 k2 n 2 4"]
    labels: Float[np.ndarray, "k1 n 2"]


def _runs() -> _Runs:
    """Vectors of length 1 with entries of one half, so that no rounding decides a loss."""
    rng, design = np.random.default_rng(0), gb.draw_design(0, pool_size=1000, n=N, k1=K1, k2=K2)
    labels = rng.integers(3, size=(K1, N, 2))
    spread = np.where(design.masks[..., None] == np.arange(2), 0.3, 1.0)[..., None]
    noisy = np.eye(3, 4)[labels][:, None] - 0.5 + spread * rng.normal(size=(K1, K2, N, 2, 4))
    return _Runs(design, np.sign(noisy).astype(np.float32) / 2, labels)


def _figures(report: gb.Report) -> Figures:
    assert report.samples
    risks = {"train": report.train_risk, "test": report.test_risk, "tuples": report.tuples}
    samples = {f"sample {place}": value for place, value in enumerate(report.samples.memorisation)}
    return (
        risks | dict(report.information) | samples | {name: each.gap for name, each in report.bounds.items()}
    )


def _estimate(loss: str | Callable[..., Array], m: int, **options: PyTree) -> Callable[[], Figures]:
    def figures() -> Figures:
        design, vectors, labels = _runs()
        return _figures(gb.estimate(design, gb.tuple_losses(loss, vectors, labels, m=m), **options))

    return figures


def _soft_pair(vectors: Float[Array, "2 4"], labels: Float[Array, " 2"]) -> Float[Array, ""]:
    return jax.nn.sigmoid(jnp.where(labels[0] == labels[1], -3, 3) * (vectors[0] @ vectors[1]))


def _loss(params: PyTree, batch: Images) -> Float[Array, ""]:
    return jnp.tanh(_LAYER.apply(params, batch)).mean()  # type: ignore[arg-type]


def noisy_fit(key: PRNGKeyArray, train: Images) -> PyTree:
    """Two steps of SGLD on a convolution."""
    params, optimizer = _LAYER.init(key, train), gb.sgld(0.1, 0.01, key=key)

    def step(_: int, carry: PyTree) -> PyTree:
        params, state = carry
        samples = gb.gradient_samples(_loss, params, train)
        updates, state = optimizer.update(jax.grad(_loss)(params, train), state, params, **samples)
        return jax.tree.map(jnp.add, params, updates), state

    return jax.lax.fori_loop(0, 2, step, (params, optimizer.init(params)))


def predict(state: PyTree, samples: Images) -> Float[Array, " batch"]:
    """A number for each sample, which depends on the weights and on the tracked information."""
    information = jnp.nansum(jnp.array(jax.tree.leaves(gb.sgld_information(state[1]))))
    return jax.vmap(_loss, (None, 0))(state[0], samples[:, None]) + jnp.log1p(information) / 10


def _noisy_sweep() -> Figures:
    images = np.random.default_rng(0).normal(size=(12, 4, 4, 1)).astype(np.float32)
    with jax.default_matmul_precision("highest"):
        outputs = gb.sweep(0, noisy_fit, predict, images, gb.draw_design(0, pool_size=12, n=4, k1=1, k2=6))
    return {f"output {place}": value for place, value in enumerate(outputs.ravel().tolist())}


PROBLEMS = {
    "all pairs by blocks, with fitted thresholds": _estimate("pair", 2),
    "all quadruplets by tails": _estimate("quadruplet", 4),
    "a real-valued loss of one's own": _estimate(_soft_pair, 2),
    "sampled triplets, with every bound": _estimate("triplet", 3, tuples=1500, bounds="all"),
    "valid triplets, pooled": _estimate("triplet_order", 3, pool="all"),
    "a convolution under SGLD": _noisy_sweep,
}


def solve(name: str, *, as_if_large: bool) -> Figures:
    """A problem's figures, by the routes that large problems take or by the plain ones."""
    least = 0 if as_if_large else np.inf
    with (
        mock.patch.object(planning, "SHORTCUT_FROM", least),
        mock.patch.object(source, "RESIDENT_FROM", least),
        mock.patch.object(stream, "ON_HOST_UP_TO", least),
    ):
        return {key: float(value) for key, value in PROBLEMS[name]().items()}


def agreement() -> None:
    """Fails if any figure differs from that of a CPU's plain route by more than rounding."""
    command, on_cpu = [sys.executable, "-m", __name__], os.environ | {"JAX_PLATFORMS": "cpu"}
    with subprocess.Popen(command, env=on_cpu, stdout=subprocess.PIPE) as cpu:
        found = {name: solve(name, as_if_large=True) for name in PROBLEMS}
        expected = json.loads(cpu.communicate()[0])
    largest = []
    for name, figures in expected.items():
        largest.append(np.max([abs(found[name][key] - value) for key, value in figures.items()]))
        show(name, largest[-1], "from the CPU's", f"{TOLERANCE:g}")
    if not np.max(largest) <= TOLERANCE:
        sys.exit(f"The reports on {jax.devices()[0].device_kind} differ from the CPU's.")


if __name__ == "__main__":
    print(json.dumps({name: solve(name, as_if_large=False) for name in PROBLEMS}))
