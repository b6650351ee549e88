"""Do the q-values flag nothing on pure noise, and the flipped labels of scikit-learn's digits?"""

from __future__ import annotations

from collections.abc import Callable
from unittest import mock

import numpy as np
from sklearn.datasets import load_digits

import genbound_jax as gb
from benchmarks.measuring import show
from genbound_jax.tasks.labelled import flip_labels
from genbound_jax.uncertainty.assessment import Uncertainty

DATA_SETS, SEEDS = 200, 5
CLASSES, FLIPPED, MASKS = 10, 0.1, 40
# The pool and the rows of the noise. Two supersamples share half of their samples.
POOL, ROWS = 100, 25


def _on_noise(seed: int, *, antithetic: bool, m: int, binary: bool) -> gb.Report:
    """Each run's outputs are drawn without a look at its mask, about a level that each sample has."""
    rng = np.random.default_rng(seed)
    design = gb.draw_design(seed, pool_size=POOL, n=ROWS, k1=2, k2=MASKS, antithetic=antithetic)
    levels = rng.random(POOL)[design.indices][:, None]
    outputs = levels * rng.random((2, MASKS, ROWS, 2)) ** 2
    if m == 1:
        losses = gb.stored_losses(outputs > 0.2 if binary else outputs)
    else:
        losses = gb.tuple_losses("auc", outputs, rng.integers(2, size=POOL)[design.indices])
    return gb.estimate(design, losses)


def _on_members(seed: int) -> gb.Report:
    rng = np.random.default_rng(seed)
    members = rng.random((64, POOL)) < 0.7
    return gb.estimate(members=members, losses=gb.stored_losses(rng.random(members.shape) ** 4))


_NOISE: dict[str, Callable[[int], gb.Report]] = {
    "0/1 loss, antithetic masks": lambda seed: _on_noise(seed, antithetic=True, m=1, binary=True),
    "real loss, antithetic masks": lambda seed: _on_noise(seed, antithetic=True, m=1, binary=False),
    "0/1 loss, independent masks": lambda seed: _on_noise(seed, antithetic=False, m=1, binary=True),
    "valid pairs, independent masks": lambda seed: _on_noise(seed, antithetic=False, m=2, binary=False),
    "real loss, members": _on_members,
}


def _flipped_digits(seed: int) -> tuple[float, float]:
    """The share of the flipped labels that is flagged, and that of the others."""
    pixels, clean = load_digits(return_X_y=True)
    labels = flip_labels(clean, CLASSES, FLIPPED, [seed, 1])
    design = gb.draw_design(seed, pool_size=len(labels), n=len(labels) // 2, k1=1, k2=MASKS)
    distances = (pixels**2).sum(1) - 2 * pixels @ pixels.T
    nearest = np.array([train[distances[:, train].argmin(1)] for train in design.train_indices[0]])
    predictions = labels[nearest][None, :, design.indices[0]]
    samples = gb.estimate(design, gb.tuple_losses("zero_one", predictions, labels[design.indices])).samples
    assert samples
    is_flagged = np.isin(np.arange(len(labels)), samples.flagged().index)
    return is_flagged[labels != clean].mean(), is_flagged[labels == clean].mean()


# Limits and intervals would take most of the time, and play no part in the tests.
@mock.patch("genbound_jax.estimation.estimate.assess", lambda *_: Uncertainty())
def significance() -> None:
    """On noise, beside the same p-values with no correction."""
    for name, report_of in _NOISE.items():
        flagged = uncorrected = 0
        for seed in range(DATA_SETS):
            samples = report_of(seed).samples
            assert samples and samples.p_value is not None
            flagged += len(samples.flagged()) > 0
            uncorrected += samples.p_value.min() <= 0.05
        show(f"noise, {name}: any q <= 0.05", 100 * flagged / DATA_SETS, f"% of {DATA_SETS} data sets", "5")
        show("  any p <= 0.05", 100 * uncorrected / DATA_SETS, "%")

    flipped, others = 100 * np.transpose([_flipped_digits(seed) for seed in range(SEEDS)])
    spread = f"%, {flipped.min():.1f} to {flipped.max():.1f}"
    show(f"digits, nearest neighbour, {MASKS} masks: flipped labels flagged", flipped.mean(), spread, "95")
    show("  other samples flagged", others.mean(), "%")
