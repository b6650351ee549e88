"""From embeddings to a whole report, thresholds and uncertainty included, beside dense NumPy."""

from __future__ import annotations

import math
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt8

import genbound_jax as gb
from benchmarks.baselines import dense_information
from benchmarks.measuring import seconds, show, show_memory, warm_seconds
from benchmarks.versions import in_turns
from genbound_jax import devices

Runs = tuple[UInt8[np.ndarray, "k2 n"], Float[np.ndarray, "k2 n 2 ..."], Int[np.ndarray, "n 2"]]
# It uses only what earlier versions have too.
_CIFAR_PAIRS = """
import json, genbound_jax as gb
gb.use_all_cores()
from benchmarks.counting import estimator, seconds
print(json.dumps({"seconds": seconds(estimator("pair", 2, 20_000, 40, 128))}))
"""


def random_runs(n: int, k2: int, *shape: int) -> Runs:
    """Masks, embeddings and labels. No kernel's time depends on the values."""
    rng = np.random.default_rng(0)
    masks = gb.draw_design(0, pool_size=2 * n, n=n, k1=1, k2=k2).masks[0]
    return masks, rng.standard_normal((k2, n, 2, *shape), np.float32), rng.integers(5, size=(n, 2))


def estimator(
    loss: str, m: int, n: int, k2: int, *shape: int, tuples: str | int = "all"
) -> Callable[[], gb.Report]:
    """One call of `estimate` on random runs."""
    masks, embeddings, labels = random_runs(n, k2, *shape)
    return lambda: gb.estimate(masks, gb.tuple_losses(loss, embeddings, labels, m=m), tuples=tuples)


def _beside_numpy(ours: float, m: int, n: int, k2: int, d: int) -> None:
    runs = random_runs(n, k2, d)
    plain = n**m * k2 / seconds(lambda: dense_information(*runs, m))
    show("throughput", ours, "(tuple, run) a second")
    show(f"dense NumPy, one information, n = {n}", plain, "(tuple, run) a second")
    show("ratio", ours / plain, "times")


def _product(_: None, matrix: jax.Array) -> jax.Array:
    return jnp.matmul(matrix, matrix, precision="highest")


def _beside_matrix_product(n: int, k2: int, d: int, time: float) -> None:
    side = 2048 if devices.on_cpu() else 8192
    matrices = devices.spread(_product, None, np.zeros((jax.device_count(), side, side), np.float32))
    rate = len(matrices) * 2 * side**3 / warm_seconds(lambda: devices.spread(_product, None, matrices), 5)
    show("float32 matrix product", rate / 1e9, "GFLOP/s")
    show(
        "share of that rate, counting each unordered pair once",
        100 * math.comb(n, 2) * k2 * 2 * 2 * d / time / rate,
        "%",
    )


def quadruples() -> None:
    """All 94 million tuples of m = 4 and n = 100, in 200 runs."""
    time = seconds(estimator("npair", 4, 100, 200, 16))
    show("all tuples, m = 4, n = 100, 200 runs, with compilation", time, "s", "40")
    show_memory("2")
    _beside_numpy(math.perm(100, 4) * 200 / time, 4, 30, 200, 16)


def pairs() -> None:
    """All pairs of n = 4000 in 30 runs."""
    time = warm_seconds(estimator("pair", 2, 4000, 30, 128))
    show("all pairs, n = 4000, 30 runs, d = 128, after compilation", time, "s", "3.5")
    show_memory()
    _beside_matrix_product(4000, 30, 128, time)
    _beside_numpy(math.perm(4000, 2) * 30 / time, 2, 2000, 30, 128)


def cifar_pairs(earlier: Path | None = None, rounds: int = 1) -> None:
    """All 400 million pairs of n = 20,000 in 40 runs."""
    ours, theirs = in_turns(["-c", _CIFAR_PAIRS], earlier, rounds)
    show("all pairs, n = 20,000, 40 runs, d = 128, with compilation", ours["seconds"], "s", "150")
    show("peak memory, inputs included", ours["gigabytes"], "GB", "4")
    if theirs:
        show("the earlier version", theirs["seconds"], "s")
        show("ratio", ours["seconds"] / theirs["seconds"], "times", "at most 0.9")
        show("ratio of the whole programs' CPU times", ours["cpu"] / theirs["cpu"], "times")
    _beside_matrix_product(20_000, 40, 128, ours["seconds"])


def retrieval() -> None:
    """Sampled tuples of m = 512, beside fetching each tuple's vectors in NumPy."""
    reports: list[gb.Report] = []
    work = estimator("retrieval", 512, 4000, 40, 2, 128, tuples="auto")
    time = seconds(lambda: reports.append(work()))
    show(f"m = 512, n = 4000, 40 runs, {reports[0].tuples:,} sampled tuples", time, "s", "60")
    show_memory("3")
    views, tuples = (
        random_runs(4000, 2, 2, 128)[1][0],
        np.random.default_rng(0).integers(4000, size=(5000, 512)),
    )
    plain = seconds(
        lambda: [
            (views[rows, role, 1] @ views[rows[0], role, 0]).argmax() for rows in tuples for role in (0, 1)
        ]
    )
    show("NumPy on as many tuples, scaled from 5,000 of one run", plain * 40 * reports[0].tuples / 5000, "s")


def _wrong_and_valid(vectors: Float[Array, "3 d"], labels: Int[Array, " 3"]) -> Bool[Array, ""]:
    similarities = vectors[1:] @ vectors[0] / jnp.linalg.norm(vectors[1:], axis=1)
    return (similarities[0] <= similarities[1]) & (labels[0] == labels[1]) & (labels[0] != labels[2])


def _largest_sampling_error(report: gb.Report) -> float:
    return max(bound.sampling_error or 0 for bound in report.bounds.values())


def valid_triplets() -> None:
    """One triplet in a hundred is valid. Beside it, a loss of one's own that is 0 on the others."""
    classes, d = 100, 128
    masks, noise, _ = random_runs(1000, 40, d)
    rng = np.random.default_rng(1)
    labels = rng.integers(classes, size=(1000, 2))
    # Held-out samples lie farther from their class's centre, some of them in every run.
    spread = np.where(masks[..., None] == np.arange(2), 1.0, rng.uniform(1, 3, labels.shape))
    own_noise = rng.normal(size=(1000, 2, d))
    embeddings = (rng.normal(size=(classes, d))[labels] + spread[..., None] * (own_noise + noise / 2)).astype(
        "f"
    )

    reports: list[gb.Report] = []
    time = seconds(
        lambda: reports.append(gb.estimate(masks, gb.tuple_losses("triplet_order", embeddings, labels)))
    )
    ours = reports[0]
    show("n = 1000, 100 classes, 40 runs, d = 128, with compilation", time, "s", "20")
    show(f"sampling error of the gap, which is {ours.gap:.3f}", ours.gap_sampling_error or 0, "", "0.002")
    show("largest sampling error of a bound", _largest_sampling_error(ours), "", "0.002")
    show_memory()
    zeroed = gb.tuple_losses(_wrong_and_valid, embeddings, labels, m=3)
    show("a loss that is 0 on the others", seconds(lambda: reports.append(gb.estimate(masks, zeroed))), "s")
    show(
        "  its largest error, over the valid share",
        _largest_sampling_error(reports[1]) / (ours.valid_share or 1),
        "",
    )
