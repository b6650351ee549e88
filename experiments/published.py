"""The protocol behind Table 1, with every quirk of the authors' code. It serves only to reproduce that table.

Its numbers are not valid bounds: the held-out half gets a threshold of its own, some tuples repeat a row,
and the samples of a row share their label. docs/departures.md has the reasons.
"""

from __future__ import annotations

import bisect
import dataclasses
import math
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.optimize import minimize_scalar

from genbound_jax import bounds
from genbound_jax.core.tables import KINDS
from genbound_jax.design import Design
from genbound_jax.exports.text import print_table
from genbound_jax.losses.builtin import default_loss, npair_related
from genbound_jax.report import Bound, Note, Report
from genbound_jax.storage.store import Store
from genbound_jax.studies.cells import Cell
from genbound_jax.tasks.defaults import with_defaults
from genbound_jax.tasks.flags import Measuring, RunFlags, values
from genbound_jax.tasks.synthetic import CLASSES, DIMENSIONS, SPREAD, Data, Synthetic

SIZES = (20, 40, 60, 80, 100)
# (fast-rate, variance) for each m, at each of SIZES.
TABLE_1 = {
    1: ((0.09701, 0.09679), (0.05337, 0.05333), (0.04662, 0.04657), (0.03422, 0.03418), (0.03046, 0.03045)),
    2: ((0.12478, 0.12452), (0.08405, 0.08380), (0.05727, 0.05712), (0.05027, 0.05010), (0.03686, 0.03681)),
    3: ((0.15337, 0.15176), (0.09442, 0.09385), (0.07873, 0.07832), (0.05999, 0.05973), (0.04478, 0.04455)),
    4: ((0.18916, 0.18782), (0.10948, 0.10895), (0.08510, 0.08475), (0.06653, 0.06622), (0.05102, 0.05085)),
}
_POINTS_A_CLASS, _TUPLES, _GAMMA = 40, 2**15, 0.9
_NOT_BOUNDS = "The published protocol reproduces the paper's figures; its numbers are not valid bounds."


class Published(Synthetic):
    """One fixed supersample, sorted by class. Its masks are fixed too, so the seed changes only training."""

    protocol = "published"

    def reports(self, cell: Cell, store: Store) -> list[Report]:
        return measure(cell, store)

    def design(self, n: int) -> Design:
        masks = [np.random.RandomState(run).randint(2, size=n) for run in range(self.flags.k2)]
        return super().design(n)._replace(masks=np.array([masks], np.uint8))

    def draw(self, n: int) -> Data:
        centres = np.random.RandomState(42).uniform(-1, 1, (CLASSES, DIMENSIONS))
        rng, each = np.random.RandomState(0), 2 * n // CLASSES
        points = [rng.normal(centre, SPREAD, (_POINTS_A_CLASS, DIMENSIONS))[:each] for centre in centres]
        return np.concatenate(points).astype(np.float32), np.arange(CLASSES, dtype=np.int32).repeat(each)


def load(name: str, flags: RunFlags) -> Published:
    """The task, with 200 independent masks unless --k2 says otherwise."""
    filled = with_defaults(
        name, dataclasses.replace(flags, k1=1, k2=200 if flags.k2 is None else flags.k2, masks="independent")
    )
    if flags.k1 not in (None, 1) or not set(filled.n) <= set(range(10, 101, CLASSES)) or max(filled.m) > 4:
        raise ValueError("The published protocol has k1 = 1, m up to 4, and n = 10, 15, ... up to 100.")
    if (
        values(flags, Measuring) != values(Measuring(), Measuring)
        or flags.label_noise
        or flags.report_every
        or filled.optimizer != "adam"
    ):
        raise ValueError(
            "The published protocol fixes how runs are trained and measured. Use the default protocol."
        )
    return Published(filled)


def _kept_tuples(n: int, m: int, seed: int) -> tuple[Int[np.ndarray, "count m"], int]:
    """The tuples kept (a uniform sample if there are many), and how many there are in all."""
    everything = n ** (m % 2) * (n * (n - 1)) ** (m // 2)
    index = np.random.default_rng(seed).choice(everything, min(everything, _TUPLES), replace=False)
    rows = np.stack(np.unravel_index(index, (n, n - 1, n, n - 1)[:m]), 1)
    rows[:, 1::2] += rows[:, 1::2] >= rows[:, : m - 1 : 2]
    return rows, everything


def _own_threshold(scores: Float[np.ndarray, " count"], related: Bool[np.ndarray, " count"]) -> float:
    """The last score that a bisection of the related ones tries, on its way to equal error rates."""
    positives, negatives, tried = np.sort(scores[related]), scores[~related], []

    def is_too_high(threshold: float) -> bool:
        tried.append(threshold)
        return positives.searchsorted(threshold) / len(positives) > (negatives >= threshold).mean()

    bisect.bisect_left(positives, True, key=is_too_high)
    return tried[-1]


def _losses(
    outputs: Float[np.ndarray, "runs n d"], labels: Int[np.ndarray, " n"], tuples: Int[np.ndarray, "count m"]
) -> Bool[np.ndarray, "runs count"]:
    """The 0/1 loss for m = 1. Otherwise, whether s_12 - sum of s_1k over k >= 3 misjudges the tuple."""
    anchors, others = tuples[:, 0], tuples[:, 1:].T
    if len(others) == 0:
        is_wrong = outputs.argmax(-1) != labels
        return is_wrong[:, anchors]
    related = np.asarray(npair_related(labels[tuples]))
    places = anchors * len(labels) + others

    def of_run(embeddings: Float[np.ndarray, "n d"]) -> Bool[np.ndarray, " count"]:
        similarities = (embeddings @ embeddings.T).take(places)
        scores = similarities[0] - similarities[1:].sum(0)
        is_accepted = scores >= _own_threshold(scores, related)
        return is_accepted != related

    return np.array([of_run(embeddings) for embeddings in outputs])


def measure(cell: Cell, store: Store) -> list[Report]:
    """A cell's report, as the authors' code computes it."""
    options, all_labels = cell.record.measures[0].options, cell.record.labels
    assert options and all_labels is not None
    masks, m, labels = store.design.masks[0], options["m"], all_labels[0, :, 0]
    k2, n = masks.shape
    outputs = store.read()["outputs.logits" if m == 1 else "outputs.embeddings"][0, :, -1]
    tuples, kept = _kept_tuples(n, m, options["seed"])
    train, test = (
        _losses(outputs[np.arange(k2)[:, None], np.arange(n), masks ^ role], labels, tuples)
        for role in (0, 1)
    )

    scale = kept / math.perm(n, m)
    tables = bounds.count_tables(masks[:, tuples[:, 0]], train, test)
    information = {kind: scale * float(getattr(tables, kind).information.mean()) for kind in KINDS}
    run_risks, single = scale * train.mean(1), information["minus"] + information["plus"]
    train_risk, test_risk = float(run_risks.mean()), scale * float(test.mean())

    def variance(constant: float) -> float:
        return float(
            bounds.variance(train_risk, (run_risks**2).mean(), single, gamma=_GAMMA, constant=constant)
        )

    best = minimize_scalar(
        variance, bounds=(1e-9, np.log(2) - 1e-9), method="bounded", options={"xatol": 1e-10}
    ).x
    at_best = bounds.fast_rate(train_risk / _GAMMA**2, single, constant=best)
    gaps = {
        "square_root": scale * bounds.square_root(tables.difference.information).mean(),
        "binary_kl": bounds.binary_kl(train_risk, single),
        "fast_rate": at_best,
        "variance": variance(best),
    }
    report = Report(
        n=n,
        m=m,
        k1=1,
        k2=k2,
        tuples=len(tuples),
        train_risk=train_risk,
        test_risk=test_risk,
        gap=test_risk - train_risk,
        information=information,
        bounds={
            name: Bound(gap=float(gap), risk=min(train_risk + float(gap), 1.0)) for name, gap in gaps.items()
        },
        loss=default_loss(m),
        sampled=len(tuples) < kept,
        notes=(Note(_NOT_BOUNDS, "published_protocol"),),
    )
    return [report]


def print_comparison(reports: Sequence[Report]) -> None:
    """Table 1 beside ours."""
    rows = []
    differences: list[float] = []
    for report in reports:
        if report.n in SIZES:
            paper = TABLE_1[report.m][SIZES.index(report.n)]
            ours = (report.bounds["fast_rate"].gap, report.bounds["variance"].gap)
            changes = [a / b - 1 for a, b in zip(ours, paper, strict=True)]
            differences += map(abs, changes)
            pairs = ["{:.5f} / {:.5f}".format(*each) for each in (ours, paper)]
            rows.append([str(report.m), str(report.n), *pairs, f"{changes[0]:+.1%}"])
    if rows and jax.process_index() == 0:
        print("\nTable 1, fast-rate / variance")
        print_table(["m", "n", "ours", "paper", "difference"], rows)
        print(f"Largest difference {max(differences):.1%}; mean {np.mean(differences):.1%}.")
