"""Cheap learners on made-up data: their reports on new data sets, and the truth that those estimate."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias
from unittest import mock

import jax
import numpy as np
from jaxtyping import Array, Float, Int
from numpy.random import Generator

import genbound_jax as gb
from benchmarks.truth import bounds_of, table_means
from genbound_jax import devices
from genbound_jax.core import numerics
from genbound_jax.core.catalog import FURTHER, NamedMeans
from genbound_jax.counting import wide
from genbound_jax.counting.tuples import at_most
from genbound_jax.losses import sources
from genbound_jax.uncertainty import assessment

Sample: TypeAlias = tuple[Float[np.ndarray, "samples features"], Int[np.ndarray, " samples"]]
TrainPoints: TypeAlias = Float[np.ndarray, "runs n features"]
TrainLabels: TypeAlias = Int[np.ndarray, "runs n"]
Queries: TypeAlias = Float[np.ndarray, "samples features"]
Answers: TypeAlias = Float[np.ndarray, "runs samples outputs"]
TupleOutputs: TypeAlias = Float[Array, "m outputs"]
TupleLabels: TypeAlias = Int[Array, " m"]
ByTuple: TypeAlias = Float[np.ndarray, "runs tuples"]

# The number of samples in a data set, or of groups. Each group has RECORDS, of which PER_GROUP train.
POOL, RECORDS, PER_GROUP = 320, 3, 2
# The noise with which a learner sees each feature.
_NOISE = 0.2
_TRUE_TUPLES = 512
# The true risks come from so many rows in all, and the true bounds from so many rows with so many masks.
_ROWS_FOR_RISKS, _ROWS_FOR_BOUNDS, _TRUE_MASKS = 16_000, 1600, 256


class Learner(NamedTuple):
    """A rule that trains on many training sets at once, its data, and a loss in [0, 1] over m samples.

    The loss is measured with the range from 0 to `largest`, on `grid` levels or by default on 2 and on 5.
    """

    rule: Callable[[Generator, TrainPoints, TrainLabels, Queries], Answers]
    data: Callable[[Generator, int], Sample]
    loss: Callable[[TupleOutputs, TupleLabels], Array]
    m: int
    where: Callable[[TupleLabels], Array] | None = None
    antithetic: bool = True
    largest: float = 1.0
    grid: int | None = 2


@functools.cache
def _of_tuples(learner: Learner) -> Callable[..., tuple[Array, Array | float]]:
    def one(outputs: Array, labels: Array, rows: Array) -> tuple[Array, Array | float]:
        valid = learner.where(labels[rows]) if learner.where else True
        return 1.0 * valid * learner.loss(outputs[rows], labels[rows]), 1.0 * valid

    return jax.jit(jax.vmap(jax.vmap(one, (None, None, 0)), (0, 0, None)))


def tuple_values(
    learner: Learner, outputs: Answers, labels: TrainLabels, tuples: Int[np.ndarray, "tuples m"]
) -> tuple[ByTuple, ByTuple]:
    """Each run's loss on each tuple, which is 0 if it is not valid, and whether it is valid."""
    losses, valid = _of_tuples(learner)(outputs, labels, tuples)
    return np.asarray(losses), np.asarray(valid)


@contextlib.contextmanager
def _without_repeated_work() -> Iterator[None]:
    """Two thirds of a small estimate go to things that intervals do not need.

    Those are tracing the loss again, the curve against fewer masks, the last digits of floors and roots, and
    the two bounds that have no interval.
    """
    with (
        mock.patch.object(devices, "fresh", lambda function: function),
        mock.patch.object(sources, "needs_jax", lambda function, *_, **__: function),
        mock.patch.multiple(assessment, _by_masks=lambda *_: None, _MOST_SHUFFLES=4),
        mock.patch.object(numerics, "_HALVINGS", 24),
        mock.patch.object(wide, "MAX_M", 0),
    ):
        yield


class DataSet:
    """A new data set. Each `view` of it has noise of its own, so two views give learners of equal risk."""

    def __init__(self, learner: Learner, rng: Generator, *, grouped: bool) -> None:
        self.learner, self._rng = learner, rng
        owners = np.arange(POOL).repeat(RECORDS if grouped else 1)
        points, labels = learner.data(rng, POOL)
        self._points, self.labels = points[owners], labels[owners]
        self._groups = {"groups": owners, "per_group": PER_GROUP} if grouped else {}

    def view(self) -> Queries:
        """The features, as one learner sees them."""
        return self._rng.normal(self._points, _NOISE).astype(np.float32)

    def design(self, n: int, k1: int, k2: int) -> gb.Design:
        """A new design."""
        key, antithetic = int(self._rng.integers(2**31)), self.learner.antithetic
        sizes = {"pool_size": len(self.labels), "n": n, "k1": k1, "k2": k2}
        return gb.draw_design(key, antithetic=antithetic, **sizes, **self._groups)  # type: ignore[arg-type]

    def outputs(self, view: Queries, design: gb.Design) -> Float[np.ndarray, "k1 k2 rows 2 outputs"]:
        """Trains every run of a design."""
        answers = [
            self.learner.rule(self._rng, view[trained], self.labels[trained], view[rows.ravel()])
            for trained, rows in zip(design.train_indices, design.indices, strict=True)
        ]
        return np.reshape(answers, (*design.masks.shape, 2, -1)).astype(np.float32)

    def report(
        self, design: gb.Design, outputs: Float[np.ndarray, "k1 k2 rows 2 outputs"], bounds: str, tuples: int
    ) -> gb.Report:
        """The report of those runs."""
        learner = self.learner
        with _without_repeated_work():
            labels = self.labels[design.indices]
            options = {"m": learner.m, "where": learner.where, "loss_range": (0, learner.largest)}
            losses = gb.tuple_losses(learner.loss, outputs, labels, **options)  # type: ignore[arg-type]
            return gb.estimate(design, losses, tuples=tuples, grid=learner.grid, bounds=bounds)


def _fresh_runs(learner: Learner, rng: Generator, n: int, k2: int, *, grouped: bool) -> list[ByTuple]:
    """On one supersample of a new data set: the mask bits, both losses, and which tuples are valid."""
    data = DataSet(learner._replace(antithetic=True), rng, grouped=grouped)
    design = data.design(n, 1, k2)
    outputs, labels, masks = (
        data.outputs(data.view(), design)[0],
        data.labels[design.indices[0]],
        design.masks[0],
    )
    runs, rows = np.ogrid[:k2, : design.row_count]
    tuples = at_most(rng, design.row_count, learner.m, _TRUE_TUPLES)
    (train, valid), (test, _) = (
        tuple_values(learner, outputs[runs, rows, columns], labels[rows, columns], tuples)
        for columns in (masks, 1 - masks)
    )
    return [masks[:, tuples[:, 0]], train, test, valid]


def _true_bounds(supersamples: list[list[ByTuple]], largest: float, grid: int) -> dict[str, float]:
    """The bounds of the loss that is 0 on tuples that are not valid, from `_fresh_runs` of many masks."""

    def means_of(bits: ByTuple, train: ByTuple, test: ByTuple) -> NamedMeans:
        return table_means(gb.bounds.count_tables(bits, train / largest, test / largest, grid=grid), FURTHER)

    def in_blocks(count: int) -> dict[str, float]:
        size = _TRUE_MASKS // count
        blocks = itertools.product(supersamples, range(0, _TRUE_MASKS, size))
        means = [means_of(*(each[start : start + size] for each in runs[:3])) for runs, start in blocks]
        return bounds_of(jax.tree.map(lambda *each: np.mean(each, dtype=float), *means), FURTHER)

    # The bias of a bound's square falls as 1 / k2, even at zero information.
    whole, halves = in_blocks(1), in_blocks(2)
    return {name: largest * np.sqrt(max(2 * whole[name] ** 2 - halves[name] ** 2, 0)) for name in whole}


def truth(learner: Learner, n: int, *, grouped: bool) -> dict[str, dict[str, float]]:
    """For each grid, the test risk, the gap and the bounds at unlimited masks, over new data sets."""
    rng, rows = np.random.default_rng([0, n, grouped]), min(n, POOL - n)
    means = []
    for _ in range(_ROWS_FOR_RISKS // rows):
        means.append(np.mean(_fresh_runs(learner, rng, n, 2, grouped=grouped)[1:], (1, 2)))
    train_risk, test_risk, valid_share = np.mean(means, 0).tolist()
    gap = (test_risk - train_risk) / valid_share

    count = max(_ROWS_FOR_BOUNDS // rows, 24)
    supersamples = [_fresh_runs(learner, rng, n, _TRUE_MASKS, grouped=grouped) for _ in range(count)]
    own_valid_share = np.mean([valid.mean() for *_, valid in supersamples])
    by_grid = {}
    for grid in [learner.grid] if learner.grid else [2, 5]:
        bounds = _true_bounds(supersamples, learner.largest, grid)
        bounds = {name: max(float(value / own_valid_share), gap) for name, value in bounds.items()}
        by_grid[str(grid)] = {"test_risk": test_risk / valid_share, "gap": gap} | bounds
    return by_grid
