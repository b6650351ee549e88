"""How often the intervals cover the truth on learners that played no part in tuning them.

Each learner is trained on 1,200 masks of each of 16 supersamples. A report draws its supersamples and its
runs from those, with replacement, so its true bounds are exactly the plug-in bounds of all the runs. Only the
package's public names are used, so that the same reports can be made with an earlier release.
"""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tyro
from jaxtyping import Float, Int

import genbound_jax as gb
from benchmarks.new_learners import NEW_LEARNERS, NewLearner

SUPERSAMPLES, MASKS, TUPLES, K2 = 16, 1200, 4096, 40
FIGURES = ("gap", "square_root", "binary_kl", "fast_rate")
# With k1 = 1 a report speaks of its own supersample, and each of these needs a truth of its own.
_SINGLE_SUPERSAMPLES = 4


class AllRuns(NamedTuple):
    """A learner with every run that a report can draw. Runs 2i and 2i + 1 are an antithetic pair."""

    learner: NewLearner
    masks: Int[np.ndarray, "supersamples masks n"]
    outputs: Float[np.ndarray, "supersamples masks n 2 outputs"]
    labels: Int[np.ndarray, "supersamples n 2"]
    tuples: Int[np.ndarray, "count m"]

    def report(self, chosen: Int[np.ndarray, " k1"], runs: Int[np.ndarray, "k1 k2"], seed: int) -> gb.Report:
        """The report of some runs of the chosen supersamples."""
        places = chosen[:, None], runs
        losses = gb.tuple_losses(
            self.learner.loss, self.outputs[places], self.labels[chosen], m=self.learner.m
        )
        # One real-valued loss is counted on five levels, and one on two.
        grid = 5 if self.learner.m == 1 else 2
        return gb.estimate(self.masks[places], losses, tuples=self.tuples, grid=grid, seed=seed)

    def truth(self, chosen: Int[np.ndarray, " count"]) -> list[float]:
        """The true figures of the population of these supersamples."""
        report = self.report(chosen, np.tile(np.arange(MASKS), (len(chosen), 1)), seed=0)
        return [report.gap, *(report.bounds[name].gap for name in FIGURES[1:])]


def train_all(learner: NewLearner) -> AllRuns:
    """Trains a learner on every mask."""
    rng, n = np.random.default_rng(0), learner.n
    leading = rng.integers(2, size=(SUPERSAMPLES, MASKS // 2, n), dtype=np.uint8)
    masks = np.stack([leading, 1 - leading], 2).reshape(SUPERSAMPLES, MASKS, n)
    outputs, labels = [], []
    for of_supersample in masks:
        points, classes = learner.data(rng, 2 * n)
        trained = 2 * np.arange(n) + of_supersample
        answers = learner.rule(rng, points[trained], classes[trained], points)
        outputs.append(answers.reshape(MASKS, n, 2, -1).astype(np.float32))
        labels.append(classes.reshape(n, 2))
    orders = rng.random((TUPLES, n)).argsort(1)
    tuples = np.unique(orders[:, : learner.m], axis=0)
    return AllRuns(learner, masks, np.array(outputs), np.array(labels), tuples)


def estimates(runs: AllRuns, k1: int, repeats: int) -> Float[np.ndarray, "repeats 4 figures"]:
    """The truth, the estimate and both ends of its interval, in each of some reports."""
    rng = np.random.default_rng(k1)
    groups = np.arange(_SINGLE_SUPERSAMPLES)[:, None] if k1 == 1 else np.arange(SUPERSAMPLES)[None]
    truths = [runs.truth(group) for group in groups]
    found = []
    for repeat in range(repeats):
        group = repeat % len(groups)
        drawn = rng.integers(MASKS, size=(k1, K2))
        if runs.learner.antithetic:
            drawn[:, 1::2] = drawn[:, ::2] ^ 1
        report = runs.report(rng.choice(groups[group], k1), drawn, seed=repeat)
        bounds = [report.bounds[name] for name in FIGURES[1:]]
        values = [report.gap, *(bound.limit for bound in bounds)]
        lows, highs = np.transpose(np.array([report.gap_interval, *(bound.interval for bound in bounds)]))
        found.append([truths[group], values, lows, highs])
    return np.array(found)


def main(repeats: int = 100, save: Path | None = None, against: Path | None = None) -> None:
    """Prints the coverage of each learner's intervals at 1 x 40 and 5 x 40 runs.

    Args:
        repeats: the number of reports for each learner and design.
        save: a JSON file in which to keep every interval.
        against: such a file from another release. Widths are then shown as a share of its own.
    """
    earlier = json.loads(against.read_text()) if against else {}
    saved, coverages, narrowings = {}, [], []
    print(f"{'learner':32}k1", *(f"{name:>12}" for name in FIGURES), "  error of limits   width")
    for name, learner in NEW_LEARNERS.items():
        runs = train_all(learner)
        for k1 in (1, 5):
            found, key = estimates(runs, k1, repeats), f"{name}, {k1}"
            truth, value, low, high = found.swapaxes(0, 1)
            coverage = ((low - 1e-6 <= truth) & (truth <= high + 1e-6)).mean(0)
            error = (value - truth)[:, 1:].mean() / truth[:, 1:].mean()
            narrowing = math.nan
            if key in earlier:
                theirs = np.diff(np.array(earlier[key])[:repeats, 2:, 1:], axis=1)[:, 0]
                narrowing = (high - low)[: len(theirs), 1:].mean() / theirs.mean()
            shares = (f"{share:12.1%}" for share in coverage)
            print(f"{name:32}{k1:2}", *shares, f"{error:+17.1%}{narrowing:8.2f}", flush=True)
            saved[key] = found.tolist()
            coverages.append(coverage[1:])
            narrowings.append(narrowing)
    by_learner = np.reshape(coverages, (len(NEW_LEARNERS), -1)).mean(1)
    print(f"The limits' intervals cover {by_learner.mean():.1%} on average. Target: 93%.")
    print(f"They cover at least {by_learner.min():.1%} for each learner. Target: 90%.")
    if against:
        print(f"They are {np.mean(narrowings):.0%} as wide as those of {against}.")
    if save:
        save.write_text(json.dumps(saved))


if __name__ == "__main__":
    tyro.cli(main)
