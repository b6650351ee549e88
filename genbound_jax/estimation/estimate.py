"""`estimate`: masks and losses in, a report out."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Bool, Int

from genbound_jax import devices
from genbound_jax.core.catalog import Term
from genbound_jax.counting import eager, wide
from genbound_jax.counting.means import Recipe, mix, over_valid, weighted_sum
from genbound_jax.counting.planning import few_tuples, plan
from genbound_jax.counting.tuples import Tuples
from genbound_jax.design import Design, checked_design
from genbound_jax.estimation.notes import write_notes
from genbound_jax.losses.describe import TupleLosses, Weighted
from genbound_jax.losses.masked_runs import MaskedRuns, Memberships
from genbound_jax.plugin.point import BoundValue, checked_losses, listed_tuples, point_estimate, recipe_of
from genbound_jax.report import Bound, Report, RowShares, as_params
from genbound_jax.support.arrays import ArrayInput, as_numbers, check_count
from genbound_jax.uncertainty.assessment import assess
from genbound_jax.uncertainty.measured import Part
from genbound_jax.uncertainty.memorisation import membership_note, samples_of, scores_of
from genbound_jax.uncertainty.runs import RunLayout
from genbound_jax.uncertainty.subset import TupleSubset, subset_size

Indices = Int[np.ndarray, "k1 n 2"]
_OUT_OF_MEMORY = "Counting does not fit. Lower `grid`, or measure fewer runs or smaller outputs at a time."


def _measure(
    weighted: Weighted,
    masks: Bool[np.ndarray, "k1 k2 n"],
    recipe: Recipe,
    tuples: str | int | Tuples,
    seed: int,
) -> Part:
    """One source's part of the report."""
    source = weighted.source
    rng, size = np.random.default_rng([seed, 1]), subset_size(*masks.shape)
    listed = None
    if isinstance(tuples, np.ndarray):
        listed = tuples = tuples[:, : source.m]
    else:
        plan(source, tuples, seed, wide=False, levels=2)  # Refuses impossible work before any is done.
    few, saw_all = few_tuples(source, listed, rng, size)
    losses = source.dense(few)

    # Numbers are 0/1 only if every one is. Where the few leave that open, the others are looked at first.
    has_wide = recipe.further and not recipe.unpaired and source.m <= wide.MAX_M
    mixed = source.mixed() if has_wide else None
    binary = bool(((losses == 0) | (losses == 1)).all())
    if binary and losses.dtype != bool and not saw_all:
        binary = eager.is_binary(source, plan(source, tuples, seed, wide=mixed is not None, levels=2).route)
    if binary:
        recipe = dataclasses.replace(recipe, grid=None)
    else:
        mixed = None

    chosen = plan(source, tuples, seed, wide=mixed is not None, levels=recipe.levels)
    counted = eager.count(source, chosen.route, masks, recipe, mixed)
    recipe = dataclasses.replace(recipe, ever_valid=counted.ever_valid)
    subset = TupleSubset(few[:, 0], losses, masks, recipe)
    return Part(weighted.weight, recipe, counted, subset, chosen.size, chosen.sampled, binary)


def _report(
    losses: TupleLosses,
    sources: Sequence[Weighted],
    parts: Sequence[Part],
    masked: MaskedRuns,
    recipe: Recipe,
    indices: Indices | None,
    seed: int,
) -> Report:
    of_parts = [part.counted.means for part in parts]
    weights = over_valid([part.weight for part in parts], of_parts)
    means = mix(weights, of_parts)
    binary = all(part.binary for part in parts)
    loss_range = sources[0].source.loss_range
    point = point_estimate(means, recipe, loss_range, binary=binary)
    scale = loss_range.span / means.valid_share
    reweighted = [part._replace(weight=weight) for part, weight in zip(parts, weights, strict=True)]
    doubt = assess(reweighted, RunLayout(masked.masks, indices), seed).scaled(scale)
    scores = [scores_of(part.counted, masked) for part in parts]

    def bound(name: str, value: BoundValue) -> Bound:
        return Bound(
            gap=float(value.gap),
            risk=float(value.risk),
            limit=doubt.limits.get(name),
            floor=doubt.floors.get(name),
            interval=doubt.intervals.get(name),
            sampling_error=doubt.sampling_errors.get(name),
            vacuous=bool(value.risk >= loss_range.low + loss_range.span),
        )

    gap_interval = doubt.intervals.get("gap")
    if gap_interval and means.valid is not None:
        most = max(loss_range.span, abs(float(point.gap)))
        gap_interval = max(gap_interval[0], -most), min(gap_interval[1], most)
    shares = weighted_sum(weights, [part.counted.rows for part in parts])
    rows = RowShares(shares.information / masked.k1, scale * (shares.test - shares.train) / masked.k1)
    diverged = np.any([source.diverged for _, source in sources], 0)
    report = Report(
        n=masked.n,
        m=max(source.m for _, source in sources),
        k1=masked.k1,
        k2=masked.k2,
        tuples=sum(part.tuples for part in parts),
        train_risk=float(point.train_risk),
        test_risk=float(point.test_risk),
        gap=float(point.gap),
        information={kind: float(value) for kind, value in point.information.items()},
        bounds={name: bound(name, value) for name, value in point.bounds.items()},
        loss=losses.name,
        loss_range=(loss_range.low, loss_range.high),
        thresholds=losses.thresholds,
        clipped=float(means.clipped) if means.clipped else None,
        sampled=any(part.sampled for part in parts),
        pool=recipe.pool,
        estimator="reference" if recipe.reference else "plugin",
        grid=None if binary else recipe.grid,
        gap_interval=gap_interval,
        gap_sampling_error=doubt.sampling_errors.get("gap"),
        information_estimates=doubt.information_estimates,
        overlap=doubt.overlap,
        by_masks=doubt.by_masks,
        pairing=doubt.pairing,
        rows=None if masked.unpaired else rows,
        samples=samples_of([part.weight for part in parts], scores, masked, indices, loss_range.span),
        valid_share=None if means.valid is None else float(means.valid_share),
        keep_ratio=float(1 - masked.masks.mean()) if masked.unpaired else None,
        diverged_runs=int(diverged.sum()),
    )
    balanced = masked.unpaired or bool((masked.masks.mean(1) == 0.5).all())
    suspicion = [] if masked.unpaired else membership_note(scores[0])
    notes = (*suspicion, *masked.notes, *write_notes(report, doubt, balanced=balanced))
    return dataclasses.replace(report, notes=notes)


def _masked_runs(
    masks: Design | ArrayInput | None, members: ArrayInput | None
) -> tuple[MaskedRuns, Indices | None]:
    """The runs, and the position in the data of each sample if that is known."""
    if (masks is None) == (members is None):
        raise ValueError(
            "Give a design or its masks, or else runs without pairs as estimate(members=..., losses=...)."
        )
    if members is not None:
        return Memberships(members), None
    if not isinstance(masks, Design):
        return MaskedRuns(masks, traced=False), None
    masked = MaskedRuns(masks.masks, traced=False)
    indices = as_numbers(masks.indices, "indices")
    design = checked_design(Design(indices[None] if indices.ndim == 2 else indices, masked.masks))
    return masked, design.indices


def estimate(
    masks: Design | ArrayInput | None = None,
    losses: TupleLosses | None = None,
    *,
    members: ArrayInput | None = None,
    tuples: str | int | ArrayInput = "auto",
    pool: str = "none",
    estimator: str = "plugin",
    bounds: str = "core",
    custom_bounds: Mapping[str, Term] | None = None,
    grid: int = 5,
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
        custom_bounds: functions of `bounds.Tables`, by name. The mean of each over tuples is reported.
        grid: the number of levels for losses that are not 0/1.
        seed: for sampled tuples, shuffled masks and the fit of the limits.
        name: the learner's name, for tables and legends.
        params: its hyper-parameters, such as {"width": 512}. Plots can take any of them as x.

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
    masked, indices = _masked_runs(masks, members)
    recipe = dataclasses.replace(recipe, unpaired=masked.unpaired)
    losses = checked_losses(losses)
    with devices.memory_errors(_OUT_OF_MEMORY):
        sources = losses.bind(masked)
        if not isinstance(tuples, str | int | float | np.number):
            listed = listed_tuples(tuples, sources, masked)
            tuples = listed[listed[:, 0].argsort(kind="stable")]
        parts = [_measure(weighted, masked.masks, recipe, tuples, seed) for weighted in sources]  # type: ignore[arg-type]
        report = _report(losses, sources, parts, masked, recipe, indices, seed)
    return dataclasses.replace(report, name=None if name is None else str(name), params=settings)
