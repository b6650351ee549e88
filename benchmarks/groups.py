"""Does the gap's interval cover the true gap on new patients? Five nearest neighbours, on made-up records."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

import genbound_jax as gb
from benchmarks.measuring import show

DATA_SETS, NEIGHBOURS, FEATURES = 200, 5, 5
PATIENTS, RECORDS = 150, 8
N, K1, K2 = 25, 5, 16
# The true gap is the mean over so many training sets, each tested on so many new patients.
TRAINING_SETS, NEW_PATIENTS = 4000, 100


class Records(NamedTuple):
    """A patient's records are near copies, with one label."""

    features: Float[np.ndarray, "records features"]
    labels: Bool[np.ndarray, " records"]
    patients: Int[np.ndarray, " records"]


def _draw(rng: np.random.Generator, patients: int, records: int) -> Records:
    centres = rng.normal(size=(patients, FEATURES))
    labels = centres[:, 0] + rng.normal(size=patients) > 0
    owners = np.repeat(np.arange(patients), records)
    features = centres[owners] + rng.normal(0, 0.1, (len(owners), FEATURES))
    return Records(features, labels[owners], owners)


def _errors(data: Records, train: Int[np.ndarray, " size"], test: Int[np.ndarray, " count"]) -> np.ndarray:
    known = data.features[train]
    distances = (known**2).sum(1) - 2 * data.features[test] @ known.T
    nearest = distances.argpartition(NEIGHBOURS, 1)[:, :NEIGHBOURS]
    predictions = data.labels[train][nearest].mean(1) > 0.5
    return predictions != data.labels[test]


def _true_gap() -> float:
    rng = np.random.default_rng(DATA_SETS)  # No data set has this seed.
    train = np.arange(N * RECORDS)
    one_of_each = RECORDS * np.arange(N + NEW_PATIENTS)
    gaps = []
    for _ in range(TRAINING_SETS):
        errors = _errors(_draw(rng, N + NEW_PATIENTS, RECORDS), train, one_of_each)
        gaps.append(errors[N:].mean() - errors[:N].mean())
    return float(np.mean(gaps))


def _report(data: Records, design: gb.Design) -> gb.Report:
    errors = [
        [_errors(data, train, samples.ravel()) for train in training_sets]
        for samples, training_sets in zip(design.indices, design.train_indices, strict=True)
    ]
    return gb.estimate(design, gb.stored_losses(np.array(errors)))


def groups() -> None:
    """Beside a design that ignores the patients, with as many training records."""
    truth = _true_gap()
    show("true gap on new patients", truth, "")
    for name, is_grouped, count in (("groups=patients", True, DATA_SETS), ("without groups", False, 20)):
        covered, gaps, widths = [], [], []
        for seed in range(count):
            data = _draw(np.random.default_rng(seed), PATIENTS, RECORDS)
            n, identifiers = (N, data.patients) if is_grouped else (N * RECORDS, None)
            design = gb.draw_design(seed, pool_size=len(data.labels), n=n, k1=K1, k2=K2, groups=identifiers)
            report = _report(data, design)
            assert report.gap_interval
            low, high = report.gap_interval
            covered.append(low <= truth <= high)
            gaps.append(report.gap)
            widths.append(high - low)
        target = "93" if is_grouped else ""
        show(
            f"{name}: the interval covers it",
            100 * float(np.mean(covered)),
            f"% of {count} data sets",
            target,
        )
        show("  mean gap", float(np.mean(gaps)), "")
        show("  mean width of the interval", float(np.mean(widths)), "")
