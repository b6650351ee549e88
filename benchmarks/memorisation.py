"""Do the row scores find flipped labels? The AUC of rows with a flipped sample against the others."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int
from scipy.stats import mannwhitneyu

import genbound_jax as gb
from genbound_jax.tasks.labelled import flip_labels

N, CLASSES, FLIPPED = 300, 5, 0.1


def _nearest_label(train: tuple[Array, Array], samples: tuple[Array, Array]) -> Int[Array, " samples"]:
    return train[1][((samples[0][:, None] - train[0]) ** 2).sum(-1).argmin(1)]


def _keep(key: Array, train: Any) -> Any:
    return train


def nearest_neighbour_auc(seed: int, dimensions: int = 20) -> float:
    """For the nearest-neighbour rule on five Gaussian classes, with 10% of the labels flipped."""
    rng = np.random.default_rng(seed)
    clean = rng.integers(CLASSES, size=2 * N)
    x: Float[np.ndarray, "samples dimensions"] = rng.normal(np.eye(CLASSES, dimensions)[clean], 0.25)
    labels = flip_labels(clean, CLASSES, FLIPPED, [seed, 1])
    design = gb.draw_design(seed, pool_size=2 * N, n=N, k1=1, k2=100)
    predictions = gb.sweep(jax.random.key(seed), _keep, _nearest_label, (x, labels), design)
    rows = gb.estimate(design.masks, gb.tuple_losses("zero_one", predictions, labels[design.indices])).rows
    assert rows is not None
    flipped = (labels != clean)[design.indices].any(-1)
    wins = mannwhitneyu(rows.information[flipped], rows.information[~flipped]).statistic
    return float(wins / flipped.sum() / (~flipped).sum())


if __name__ == "__main__":
    scores = [nearest_neighbour_auc(seed) for seed in range(10)]
    print(
        f"AUC over 10 seeds: mean {np.mean(scores):.3f}, from {min(scores):.3f} to {max(scores):.3f}. Aim: "
        "0.9."
    )
