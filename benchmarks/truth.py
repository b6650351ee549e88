"""The true bounds of the benchmark's learners, from thousands of masks on one supersample."""

from __future__ import annotations

import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int, Shaped

import genbound_jax as gb
from benchmarks.learners import LEARNERS, Case, losses_of
from genbound_jax.core.bound import NamedBounds, own_terms
from genbound_jax.core.catalog import RISKS, CoreTerms, NamedMeans, applicable, gap_bounds
from genbound_jax.losses.masked_runs import MaskedRuns

MASKS, TUPLES, GRID = 4800, 2**14, 5
# The sizes of the blocks that the plug-in is measured on.
SIZES = (40, 80, 160, 240, 480, 800, 1200, 2400, 4800)
BOUNDS = ("fast_rate", "binary_kl", "square_root")


def cached(path: Path, compute: Callable[[], Shaped[np.ndarray, "..."]]) -> Shaped[np.ndarray, "..."]:
    """The array stored at `path`, computed first if it is not there."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, compute())
    return np.load(path)


def table_means(tables: gb.bounds.Tables, besides: NamedBounds = ()) -> NamedMeans:
    """The means over some tables of both risks and of the terms, as if all runs had one training risk."""
    risks = {role: tables.loss_sum(place) / tables.runs for place, role in enumerate(RISKS)}
    means = jax.tree.map(np.mean, risks | CoreTerms.of(tables)._asdict() | own_terms(besides, tables))
    return means | {"train_square": means["train"] ** 2}


def bounds_of(means: NamedMeans, besides: NamedBounds = ()) -> dict[str, float]:
    """The bounds that follow from such means, with those for 0/1 losses."""
    return gap_bounds(applicable(besides, means, binary=True), means)


def _plug_in(tables: gb.bounds.Tables) -> list[float]:
    means = table_means(tables)
    figures = means | bounds_of(means)
    return [figures[name] for name in (*BOUNDS, *RISKS)]


class Trained(NamedTuple):
    """A case with all its runs. Every report of it measures the same tuples."""

    case: Case
    design: gb.Design
    logits: Float[np.ndarray, "1 masks n 2 classes"]
    labels: Int[np.ndarray, "1 n 2"]
    tuples: Int[np.ndarray, "count m"]
    cache: Path

    def report(self, runs: slice, seed: int = 0) -> gb.Report:
        """The report of some of the runs."""
        losses = losses_of(self.case, self.logits[:, runs], self.labels)
        return gb.estimate(self.design.masks[:, runs], losses, tuples=self.tuples, grid=GRID, seed=seed)

    def losses(self, runs: slice) -> Shaped[np.ndarray, "2 1 k2 count"]:
        """The training and test loss of every tuple in some of the runs."""
        losses = losses_of(self.case, self.logits[:, runs], self.labels)
        (weighted,) = losses.bound_to(MaskedRuns(self.design.masks[:, runs], traced=False)).parts
        return weighted.source.dense(self.tuples)

    def _all_blocks(self) -> Float[np.ndarray, "blocks figures"]:
        grid = self.report(slice(SIZES[0])).grid or 2
        figures: dict[int, list[list[float]]] = {size: [] for size in SIZES}
        counts = dict.fromkeys(SIZES, np.zeros(()))
        for end in range(SIZES[0], MASKS + 1, SIZES[0]):
            runs = slice(end - SIZES[0], end)
            train, test = self.losses(runs)[:, 0].astype(np.float32)
            s = self.design.masks[0, runs][:, self.tuples[:, 0]]
            tables = gb.bounds.count_tables(s, train, test, grid=grid)
            for size in SIZES:
                counts[size] = counts[size] + tables.counts.astype(float)
                if end % size == 0:
                    figures[size].append(_plug_in(gb.bounds.Tables(counts[size], tables.levels)))
                    counts[size] = np.zeros(())
        return np.concatenate([figures[size] for size in SIZES])

    def plug_in(self, k2: int) -> Float[np.ndarray, "blocks figures"]:
        """The plug-in bounds, and then both risks, of each disjoint block of k2 masks."""
        figures = cached(self.cache / f"{self.case.loss}.npy", self._all_blocks)
        start = sum(MASKS // size for size in SIZES if size < k2)
        return figures[start : start + MASKS // k2]

    def truth(self) -> Float[np.ndarray, " bounds"]:
        """The bounds at unlimited masks. The bias of a bound's square falls as 1 / k2, even at zero."""
        if self.case.learner == "guessing":
            return np.zeros(len(BOUNDS))
        whole, halves = (self.plug_in(k2)[:, : len(BOUNDS)] for k2 in (MASKS, MASKS // 2))
        return np.sqrt(2 * whole[0] ** 2 - (halves**2).mean(0))


def _tuples(n: int, m: int) -> Int[np.ndarray, "count m"]:
    """All tuples, or a sample of them, sorted by first row."""
    if math.perm(n, m) <= TUPLES:
        tuples = np.indices((n,) * m).reshape(m, -1).T
        return tuples[(np.diff(np.sort(tuples), axis=1) > 0).all(1)]
    tuples = np.random.default_rng(0).random((TUPLES, n)).argsort(1)[:, :m]
    return tuples[tuples[:, 0].argsort(kind="stable")]


def train(case: Case, data: Path, cache: Path) -> Trained:
    """Trains the case's learner on every mask, unless its logits are in the cache."""
    learner, folder = LEARNERS[case.learner], cache / case.learner
    samples = learner.data(np.random.default_rng(0), 2 * learner.n, data)
    design = gb.draw_design(0, pool_size=2 * learner.n, n=learner.n, k1=1, k2=MASKS)
    logits = cached(folder / "logits.npy", lambda: gb.sweep(0, learner.fit, learner.predict, samples, design))
    labels = np.asarray(samples[1])[design.indices]
    return Trained(case, design, logits, labels, _tuples(learner.n, case.m), folder)
