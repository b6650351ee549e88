"""Do the most memorised samples have flipped labels? An MLP on scikit-learn's digits, with 10% flipped."""

from __future__ import annotations

import flax.linen as nn
import jax
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int, PyTree
from sklearn.datasets import load_digits

import genbound_jax as gb
from benchmarks.measuring import show
from genbound_jax.tasks.labelled import flip_labels

N, MASKS, CLASSES, FLIPPED, STEPS, SEEDS = 500, 40, 10, 0.1, 300, 3
# The losses past m = 1 take the predicted probabilities as embeddings.
LOSSES = {"zero_one": 1, "pair": 2, "triplet": 3, "triplet_order": 3}
Digits = tuple[Float[Array, "count 64"], Int[Array, " count"]]
_MODEL, _OPTIMIZER = nn.Sequential([nn.Dense(128), nn.relu, nn.Dense(CLASSES)]), optax.adam(0.01)


def _fit(key: Array, train: Digits) -> PyTree:
    def loss(params: PyTree) -> Array:
        return gb.objectives.cross_entropy(_MODEL.apply(params, train[0]), train[1])  # type: ignore[arg-type]

    def step(_: int, carry: PyTree) -> PyTree:
        params, state = carry
        updates, state = _OPTIMIZER.update(jax.grad(loss)(params), state)
        return optax.apply_updates(params, updates), state

    params = _MODEL.init(key, train[0])
    return jax.lax.fori_loop(0, STEPS, step, (params, _OPTIMIZER.init(params)))[0]


def _predict(params: PyTree, samples: Digits) -> Float[Array, "count classes"]:
    return jax.nn.softmax(_MODEL.apply(params, samples[0]))  # type: ignore[arg-type]


def _precisions(report: gb.Report, design: gb.Design, flipped: Bool[np.ndarray, " pool"]) -> list[float]:
    """Of as many samples as were flipped, the flipped share: by `samples`, and by `rows`."""
    assert report.samples and report.rows
    count = int(flipped[design.indices].sum())
    in_rows = [design.indices[place] for place in report.rows.most_memorised(count // 2)]
    return [flipped[report.samples.most_memorised(count).index].mean(), flipped[in_rows].mean()]


def _one_seed(seed: int) -> list[list[float]]:
    pixels, clean = load_digits(return_X_y=True)
    labels = flip_labels(clean, CLASSES, FLIPPED, [seed, 1])
    design = gb.draw_design(seed, pool_size=len(labels), n=N, k1=1, k2=MASKS)
    outputs = gb.sweep(seed, _fit, _predict, ((pixels - pixels.mean(0)) / 8, labels), design)
    reports = [gb.estimate(design, gb.tuple_losses(loss, outputs, labels[design.indices])) for loss in LOSSES]
    return [_precisions(report, design, labels != clean) for report in reports]


def memorisation() -> None:
    """The mean over a few seeds, each with its own flips and design."""
    precisions = 100 * np.array([_one_seed(seed) for seed in range(SEEDS)])
    for (loss, m), (samples, rows) in zip(LOSSES.items(), precisions.transpose(1, 2, 0), strict=True):
        spread = f"{samples.min():.0f} to {samples.max():.0f} by seed"
        show(
            f"{loss}, m = {m}: flipped among the top samples", samples.mean(), f"%, {spread}", "85" * (m == 1)
        )
        show("  among the samples of the top rows", rows.mean(), "%")
