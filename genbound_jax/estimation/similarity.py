"""The built-in losses of cosine similarities: their kernels for any tuples, and their thresholds."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from genbound_jax import devices
from genbound_jax.arrays import as_labels, as_numbers, by_column, check_m, ranks
from genbound_jax.estimation import shortcuts
from genbound_jax.estimation.computed import Computed, Kernel, TileRows
from genbound_jax.estimation.halves import Halves, arrange
from genbound_jax.estimation.source import LossRange, Shortcut, Source
from genbound_jax.estimation.tuples import Tuples, at_most
from genbound_jax.losses import evaluation
from genbound_jax.losses.thresholds import MAX_SCORES, balanced_threshold

Scored = tuple[Float[Array, "lines width"], Bool[Array, "lines width"]]
Scorer = Callable[[Halves, TileRows], Scored]
_THRESHOLD_BLOCK = 1024


def _with_first(
    anchors: Float[Array, "rows d"],
    targets: Float[Array, "rows d"],
    tuples: TileRows,
    others: Int[Array, "lines width k"],
) -> Float[Array, "lines width k"]:
    """Similarities of each line's first row with `others`."""
    if len(anchors) < len(tuples) and len(targets) <= 256:
        return (anchors @ targets.T)[tuples[:, :1, :1], others]
    anchors = anchors[tuples[:, 0, 0]]
    if len(targets) > 16 * others[0].size:
        return (anchors[:, None, None] * targets[others]).sum(-1)
    # A matrix product with every row is cheaper than fetching this many vectors one by one.
    return jax.vmap(lambda line, rows: line[rows])(anchors @ targets.T, others)


def _npair(half: Halves, tuples: TileRows) -> Scored:
    similarities = _with_first(half.outputs, half.outputs, tuples, tuples[..., 1:])
    return evaluation.npair_score(similarities), evaluation.npair_related(half.labels[tuples])


def _quadruplet(half: Halves, tuples: TileRows) -> Scored:
    near = _with_first(half.outputs, half.outputs, tuples, tuples[..., 1:2])[..., 0]
    far = (half.outputs[tuples[..., 2]] * half.outputs[tuples[..., 3]]).sum(-1)
    return near - far, evaluation.quadruplet_related(half.labels[tuples])


def _across_views(half: Halves, tuples: TileRows) -> Scored:
    """The first row's first view with the last row's second view, which match when the rows are one."""
    scores = _with_first(half.outputs[:, 0], half.outputs[:, 1], tuples, tuples[..., -1:])[..., 0]
    return scores, tuples[..., 0] == tuples[..., -1]


def _retrieval(half: Halves, tuples: TileRows) -> Bool[Array, "lines width"]:
    return evaluation.retrieval_miss(_with_first(half.outputs[:, 0], half.outputs[:, 1], tuples, tuples))


@dataclasses.dataclass(frozen=True)
class _Thresholded:
    scorer: Scorer

    def __call__(self, half: Halves, tuples: TileRows) -> Bool[Array, "lines width"]:
        scores, related = self.scorer(half, tuples)
        return (scores >= half.threshold) ^ related


@dataclasses.dataclass(frozen=True)
class _FitThresholds:
    scorer: Scorer

    def __call__(
        self, shared: tuple[Halves, Array, Array], runs: Int[Array, " runs"]
    ) -> Float[Array, " runs"]:
        halves, tuples, valid = shared

        def fit(run: Int[Array, ""]) -> Float[Array, ""]:
            half = halves.take(run, 0)
            with jax.default_matmul_precision("highest"):
                scores, related = jax.lax.map(lambda block: self.scorer(half, block), tuples)
            return balanced_threshold(scores.ravel(), related.ravel(), valid)

        return jax.lax.map(fit, runs)


def _threshold_tuples(n: int, m: int, views: bool) -> Tuples:
    """All training tuples, or a sample that depends on nothing but n and m."""
    rng = np.random.default_rng(0)
    if views:
        return np.vstack(
            [at_most(rng, n, 1, MAX_SCORES // 2).repeat(2, 1), at_most(rng, n, 2, MAX_SCORES // 2)]
        )
    small = n <= 128 and math.perm(n, m) > MAX_SCORES
    return at_most(rng, n, m, MAX_SCORES // 4 if small else MAX_SCORES)


def _fit_thresholds(scorer: Scorer, halves: Halves, tuples: Tuples) -> Float[np.ndarray, " runs"]:
    size = MAX_SCORES // 4 if len(tuples) <= MAX_SCORES // 4 else MAX_SCORES
    blocks = np.resize(tuples, (size // _THRESHOLD_BLOCK, _THRESHOLD_BLOCK, 1, tuples.shape[1]))
    count = len(halves.outputs)
    runs = np.resize(np.arange(count), (jax.device_count(), -(-count // jax.device_count())))
    fitted = devices.spread(_FitThresholds(scorer), (halves, blocks, np.arange(size) < len(tuples)), runs)
    return devices.to_host(fitted).ravel()[:count]


class _Similarity(Computed):
    def __init__(self, name: str, kernel: Kernel, halves: Halves, shape: tuple[int, ...], m: int) -> None:
        super().__init__(kernel, halves, shape, m, LossRange())
        self._name = name
        d = halves.outputs.shape[-1]
        if name != "quadruplet" and self.n <= 16 * 16 * (m - 1):
            self.floats, self.nanoseconds = 2 * m, 5.0 * m + d / 32

    def shortcut(self) -> Shortcut | None:
        if self._name == "pair":
            return shortcuts.all_pairs(self, self.halves)
        if self._name in ("triplet", "npair", "quadruplet"):
            return shortcuts.all_tails(self, self.halves, quadruplet=self._name == "quadruplet")
        return None


def similarity_sources(
    name: str, embeddings: Any, labels: Any, m: int, thresholds: Any, masks: Bool[np.ndarray, "*runs n"]
) -> list[Source]:
    """The source of a built-in loss; for `clip`, those of matched and of unmatched views."""
    array, run_shape = as_numbers(embeddings, "embeddings"), masks.shape[:-1]
    columns, views = by_column(array, "embeddings", masks.shape), name in ("retrieval", "clip")
    if columns.ndim != 5 + views or (views and columns.shape[4] != 2):
        each = "two views, (2, d)," if views else "one vector"
        raise ValueError(
            f"embeddings has shape {array.shape}, but the {name} loss needs {each} for each sample."
        )
    masks = masks.reshape(columns.shape[:3])
    k1, _, n = columns.shape[:3]
    check_m(m, n)
    halves = arrange(columns, None if views else ranks(as_labels(labels, k1, n)), masks, unit=True)
    if name == "retrieval":
        return [_Similarity(name, _retrieval, halves, masks.shape, m)]
    scorer = {"quadruplet": _quadruplet, "clip": _across_views}.get(name, _npair)
    if thresholds is None:
        halves = devices.replicate(halves)
        thresholds = _fit_thresholds(scorer, halves, _threshold_tuples(n, m, views))
    else:
        thresholds = as_numbers(thresholds, "thresholds")
        if thresholds.shape not in (run_shape, ()) or np.isnan(thresholds).any():
            raise ValueError(
                f"thresholds must be one number for each run, of shape {run_shape} and without NaN, but has "
                f"shape {thresholds.shape}. Leave it out to have thresholds fitted."
            )
        thresholds = np.broadcast_to(thresholds, run_shape)
    halves = halves._replace(threshold=thresholds.astype(np.float32).reshape(-1, 1).repeat(2, 1))
    return [
        _Similarity(name, _Thresholded(scorer), halves, masks.shape, size)
        for size in ((1, 2) if views else (m,))
    ]
