"""`estimate`: masks and losses in, a report out."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from genbound_jax import devices
from genbound_jax.core.catalog import LEADING_BOUND
from genbound_jax.core.custom import CustomBounds
from genbound_jax.counting.eager import CountedLoss, count_loss
from genbound_jax.counting.means import Recipe, mix, over_valid, weighted_sum
from genbound_jax.design import Design
from genbound_jax.estimation.given_runs import GivenRuns
from genbound_jax.estimation.notes import is_unbalanced, reviewed, with_reference_values
from genbound_jax.losses.recipe import TupleLosses, Weighted
from genbound_jax.membership.examination import examine
from genbound_jax.plugin.point import checked_losses, listed_tuples, plug_ins, recipe_of
from genbound_jax.report import Bound, Report, as_params
from genbound_jax.report.quoting import refuted_bounds
from genbound_jax.report.values import RowShares
from genbound_jax.support.arrays import ArrayInput, check_count
from genbound_jax.uncertainty.assessment import Uncertainty, assess
from genbound_jax.uncertainty.measured import Part
from genbound_jax.uncertainty.runs import RunLayout
from genbound_jax.uncertainty.subset import subset_size

_OUT_OF_MEMORY = "Counting does not fit. Lower `grid`, or measure fewer runs or smaller outputs at a time."


class _Mixture:
    """The parts of a mixture, counted and mixed. A single loss is a mixture of one.

    Attributes:
        parts: each loss after the pass over its tuples.
        means: those of the mixture, on the finest grid.
        point: its plug-in values, with each bound on its tighter grid.
    """

    def __init__(self, sources: Sequence[Weighted], parts: Sequence[CountedLoss], recipe: Recipe) -> None:
        self.parts, self.loss_range = parts, parts[0].source.loss_range
        self._binary = all(loss.binary for loss in parts)
        of_parts = [loss.means[loss.recipe.levels] for loss in parts]
        # Each part has its weight over its own valid tuples, which are the same on every grid.
        self._weights = over_valid([weight for weight, _ in sources], of_parts)
        self.means = mix(self._weights, of_parts)
        self.point, levels = plug_ins(sources, [loss.means for loss in parts], recipe, binary=self._binary)
        self._levels = {name: int(grid) for name, grid in levels.items()}
        self._scale = self.loss_range.span / self.means.valid_share

    def uncertainty(self, runs: GivenRuns, seed: int) -> Uncertainty:
        """That of the risks, and of each bound on its own grid, in the units of the loss."""
        masks, levels = runs.masked.masks, self._levels
        layout, weighted = RunLayout(masks), list(zip(self._weights, self.parts, strict=True))

        def on_grid(grid: int) -> Uncertainty:
            parts = [Part(loss, weight, grid, masks) for weight, loss in weighted]
            return assess(parts, layout, runs.sampling, seed)

        uncertainty = on_grid(levels[LEADING_BOUND])
        for grid in set(levels.values()) - {levels[LEADING_BOUND]}:
            names = [name for name in levels if levels[name] == grid]
            uncertainty = uncertainty.with_bounds_from(on_grid(grid), names)
        return uncertainty.scaled(self._scale)

    def bound(self, name: str, uncertainty: Uncertainty) -> Bound:
        """One bound, as a report has it."""
        gap, risk = self.point.bounds[name]
        return Bound(
            gap=float(gap),
            risk=float(risk),
            limit=uncertainty.limits.get(name),
            floor=uncertainty.floors.get(name),
            interval=uncertainty.interval(name),
            sampling_error=uncertainty.sampling_errors.get(name),
            vacuous=bool(risk >= self.loss_range.low + self.loss_range.span),
            grid=None if self._binary else self._levels[name],
        )

    def row_shares(self) -> RowShares:
        """Each row's share of the information and of the gap, on the leading bound's grid."""
        of_parts = [loss.row_shares(self._levels[LEADING_BOUND]) for loss in self.parts]
        information, gap = weighted_sum(self._weights, of_parts)
        return RowShares(information=information, gap=self._scale * gap)


def _report(
    losses: TupleLosses, runs: GivenRuns, recipe: Recipe, tuples: str | int | ArrayInput, seed: int
) -> Report:
    """Counts the losses, finds how far to trust the counts, examines the samples, and adds the notes."""
    masked, bound = runs.masked, losses.bound_to(runs.masked)
    weights = [part.weight for part in bound.parts]
    if not isinstance(tuples, str | int | float | np.number):
        listed = listed_tuples(tuples, bound.parts, masked)
        tuples = listed[listed[:, 0].argsort(kind="stable")]

    def counted(recipe: Recipe) -> _Mixture:
        few = subset_size(*masked.masks.shape)
        parts = [count_loss(source, masked.masks, recipe, tuples, seed, few) for _, source in bound.parts]  # type: ignore[arg-type]
        return _Mixture(bound.parts, parts, recipe)

    mixture = counted(recipe)
    parts, means, point, loss_range = mixture.parts, mixture.means, mixture.point, mixture.loss_range

    uncertainty = mixture.uncertainty(runs, seed)
    bounds = {name: mixture.bound(name, uncertainty) for name in point.bounds}
    test_risk_interval = None
    if above_least := uncertainty.interval("test_risk"):
        # An end that equals the risk must not be rounded past it.
        ends = [float(point.test_risk), *(loss_range.low + end for end in above_least)]
        test_risk_interval = min(ends), max(ends)

    revealed = float(point.information["pair"])
    found = examine(weights, parts, masked, runs.indices, runs.units, information=revealed, seed=seed)
    pool_size = runs.provenance.pool_size

    diverged = np.any([loss.source.diverged for loss in parts], 0)
    report = Report(
        n=runs.n,
        row_count=masked.n,
        m=max(loss.source.m for loss in parts),
        k1=masked.k1,
        k2=masked.k2,
        tuples=sum(loss.plan.size for loss in parts),
        train_risk=float(point.train_risk),
        test_risk=float(point.test_risk),
        gap=float(point.gap),
        information={kind: float(value) for kind, value in point.information.items()},
        bounds=bounds,
        loss=losses.name,
        loss_range=(loss_range.low, loss_range.high),
        thresholds=losses.thresholds,
        clipped=float(means.clipped) if means.clipped else None,
        valid_share=None if means.valid is None else float(means.valid_share),
        constant_risk=losses.constant_risk(masked),
        keep_ratio=float(1 - masked.masks.mean()) if masked.unpaired else None,
        sampled=any(loss.plan.sampled for loss in parts),
        pool=recipe.pool,
        estimator="reference" if recipe.reference else "plugin",
        grid=bounds[LEADING_BOUND].grid,
        test_risk_interval=test_risk_interval,
        gap_interval=uncertainty.interval("gap"),
        gap_sampling_error=uncertainty.sampling_errors.get("gap"),
        information_estimates=uncertainty.information_estimates,
        overlap=runs.overlap,
        pool_size=pool_size,
        unexamined=None if pool_size is None else max(pool_size - len(found.samples), 0),
        included=len(runs.provenance.included),
        per_group=runs.per_group,
        by_masks=uncertainty.by_masks,
        pairing=runs.pairing(uncertainty.figures, uncertainty.one_sample),
        diverged_runs=int(diverged.sum()),
        rows=None if masked.unpaired else mixture.row_shares(),
        samples=found.samples,
        leakage=found.leakage,
        outputs=bound.outputs,
        notes=(*runs.notes, *bound.notes, *found.notes),
    )
    if is_unbalanced(report, masked) and (refuted := refuted_bounds(report, bounds)):
        reference = counted(dataclasses.replace(recipe, reference=True))
        report = with_reference_values(report, {name: reference.bound(name, uncertainty) for name in refuted})
    return reviewed(report, runs, found.scores, uncertainty)


def estimate(
    masks: Design | ArrayInput | None = None,
    losses: TupleLosses | None = None,
    *,
    members: ArrayInput | None = None,
    tuples: str | int | ArrayInput = "auto",
    pool: str = "none",
    estimator: str = "plugin",
    bounds: str = "core",
    custom_bounds: CustomBounds | None = None,
    grid: int | None = None,
    seed: int = 0,
    name: str | None = None,
    params: Mapping[str, object] | None = None,
) -> Report:
    """Measures how much the losses reveal about the masks, and bounds the generalization gap.

    Args:
        masks: the design, whose indices let the intervals allow for supersamples that share samples. Or its
            masks alone, with shape (k2, n) or (k1, k2, n): the column of each row that trained.
        losses: from `tuple_losses`, `stored_losses` or `mixture`.
        members: in place of `masks`, for runs without pairs: shape (runs, samples), and 1 where a run trained
            on a sample. Outputs then have shape (runs, samples, ...), labels (samples,), and m is 1.
        tuples: "auto" (all if that is quick, else a sample), "all", a number to sample, or a list of them.
            For a risk over valid tuples, the number is of those.
        pool: add count tables over "supersamples", over "all" tuples too, or over "none".
        estimator: "plugin", or "reference", which stays above the gap even with unbalanced masks.
        bounds: "core" for four bounds, or "all".
        custom_bounds: by name, each a `bounds.Bound`, or a function of `bounds.Tables` whose mean is one.
        grid: the number of levels for losses that are not 0/1. Every grid gives valid bounds, so by default
            each bound is the tighter of those on 2 and on 5 levels, and its `grid` says which.
        seed: for sampled tuples, shuffled masks and the fit of the limits.
        name: the learner's name, for tables and legends.
        params: its hyper-parameters, such as {"width": 512}. Plots can take any of them as x.

    Returns:
        Both risks, the gap and its bounds, with their intervals, and each sample's memorisation.

    A learner that is right on just the samples that it trained on has a gap of 1:

    >>> import genbound_jax as gb
    >>> design = gb.draw_design(0, pool_size=1000, n=50, k1=2, k2=20)
    >>> report = estimate(design, gb.stored_losses(train=np.zeros((2, 20, 50)), test=np.ones((2, 20, 50))))
    >>> bound = report.bounds["fast_rate"]
    >>> report.gap, round(bound.gap, 5), round(bound.limit, 5)
    (1.0, 1.0, 1.0)
    """
    devices.check_untraced("estimate")
    recipe = recipe_of(pool, estimator, bounds, custom_bounds, grid)
    check_count("The seed", seed, 0)
    settings = as_params(params)
    losses = checked_losses(losses)
    runs = GivenRuns(masks, members, losses.outputs)
    recipe = dataclasses.replace(recipe, unpaired=runs.masked.unpaired)
    with devices.memory_errors(_OUT_OF_MEMORY), devices.one_blas_thread():
        report = _report(losses, runs, recipe, tuples, seed)
    return dataclasses.replace(report, name=None if name is None else str(name), params=settings)
