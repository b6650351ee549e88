"""`estimate`: masks and losses in, a report out."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Bool

from genbound_jax.arrays import as_masks, check_choice, check_count
from genbound_jax.bounds import _catalog as catalog
from genbound_jax.bounds._tables import KINDS
from genbound_jax.estimation import wide
from genbound_jax.estimation.counting import NotBinary, Recipe, count
from genbound_jax.estimation.describe import TupleLosses
from genbound_jax.estimation.notes import write_notes
from genbound_jax.estimation.planning import plan
from genbound_jax.estimation.probe import Probe, probe_size
from genbound_jax.estimation.source import Source
from genbound_jax.estimation.tuples import at_most, checked_list
from genbound_jax.estimation.uncertainty import Part, assess, group_means, mix
from genbound_jax.report import Bound, Report, Rows

_ROUNDING = 2e-6


def _measure(
    source: Source,
    weight: float,
    masks: Bool[np.ndarray, "k1 k2 n"],
    recipe: Recipe,
    tuples: Any,
    seed: int,
    further: bool,
) -> tuple[Part, int, bool]:
    """One source's part of the report, its number of tuples, and whether its losses were 0/1."""
    rng, size = np.random.default_rng([seed, 1]), probe_size(*masks.shape)
    if not np.isscalar(tuples):
        tuples = checked_list(tuples, source.n, source.m)
        few = tuples[np.sort(rng.permutation(len(tuples))[:size])]
    else:
        plan(source, tuples, seed, wide=False)  # Refuses impossible work before any is done.
        few = at_most(rng, source.n, source.m, size)
    losses = source.dense(few)

    def measure(recipe: Recipe) -> tuple[Part, int, bool]:
        host_terms = wide.wide_terms(source, masks, recipe) if further else None
        chosen = plan(source, tuples, seed, wide=host_terms is not None)
        counted = count(source, chosen.route, masks, recipe, host_terms)
        core = dataclasses.replace(recipe, terms=tuple(catalog.CORE_TERMS.items()))
        probe = Probe(few[:, 0], losses, masks, core)
        return (
            Part(weight, counted, probe, chosen.size if chosen.sampled else None),
            chosen.size,
            not recipe.grid,
        )

    if ((losses == 0) | (losses == 1)).all():
        try:
            return measure(dataclasses.replace(recipe, grid=None))
        except NotBinary:
            pass
    return measure(recipe)


def _own_terms(custom: Mapping[str, catalog.Term]) -> dict[str, catalog.Term]:
    taken = catalog.RESERVED | {*catalog.FURTHER_TERMS, *wide.NAMES, "counts", "gap"}
    for name, term in custom.items():
        if name in taken or not callable(term):
            raise ValueError(
                f"A bound of your own needs a new name and a function, but {name!r} is not that."
            )
    return dict(custom)


def estimate(
    masks: Any,
    losses: TupleLosses,
    *,
    tuples: Any = "auto",
    pool: str = "none",
    estimator: str = "plugin",
    bounds: str = "core",
    custom_bounds: Mapping[str, catalog.Term] | None = None,
    grid: int = 5,
    seed: int = 0,
) -> Report:
    """Measures how much the losses reveal about the masks, and bounds the generalization gap.

    Args:
        masks: shape (k2, n) or (k1, k2, n); the column of each row that trained.
        losses: from `tuple_losses`, `stored_losses` or `mixture`.
        tuples: "auto" (all if that is quick, else a sample), "all", a number to sample, or a list of them.
        pool: add count tables over "supersamples", over "all" tuples too, or over "none".
        estimator: "plugin", or "reference", which stays above the gap even with unbalanced masks.
        bounds: "core" for four bounds, or "all".
        custom_bounds: functions of `bounds.Tables`, by name. The mean of each over tuples is reported.
        grid: the number of levels for losses that are not 0/1.
        seed: for sampled tuples and shuffled masks.

    A learner that is right on just the samples that it trained on has a gap of 1:

    >>> import genbound_jax as gb
    >>> masks = gb.draw_design(0, pool_size=20, n=10, k1=1, k2=8).masks
    >>> report = estimate(masks, gb.stored_losses(train=np.zeros(masks.shape), test=np.ones(masks.shape)))
    >>> report.gap, round(report.bounds["fast_rate"].gap, 5)
    (1.0, 1.0)
    """
    check_choice("pool", pool, ("none", "supersamples", "all"))
    check_choice("estimator", estimator, ("plugin", "reference"))
    check_choice("bounds", bounds, ("core", "all"))
    check_count("grid", grid, 2, 17)
    check_count("The seed", seed, 0)
    if not isinstance(losses, TupleLosses):
        raise ValueError("losses must come from tuple_losses, stored_losses or mixture. Wrap arrays in one.")
    masks, further = as_masks(masks), bounds == "all"
    sources = losses._bind(masks)
    masks = masks.reshape(-1, *masks.shape[-2:])
    direct = (catalog.FURTHER_TERMS if further else {}) | _own_terms(custom_bounds or {})
    recipe = Recipe(tuple((catalog.CORE_TERMS | direct).items()), pool, estimator == "reference", grid)
    parts, counts, flags = zip(
        *(_measure(source, weight, masks, recipe, tuples, seed, further) for weight, source in sources),
        strict=True,
    )
    binary = all(flags)

    mean = {name: float(values.mean()) for name, values in group_means(parts).items()}
    mean["train"], mean["test"] = min(mean["train"], 1.0), min(mean["test"], 1.0)
    gaps = catalog.gap_bounds(mean, binary=binary, further=further)
    gaps |= {name: mean[name] for name in (*wide.NAMES, *direct) if name in mean}
    doubt = assess(parts, masks, seed, binary=binary)
    low, high = sources[0][1].loss_range.low, sources[0][1].loss_range.high
    if any((source.loss_range.low, source.loss_range.high) != (low, high) for _, source in sources):
        raise ValueError("The losses of a mixture must share one range. Declare the same one for all.")
    span, gap = high - low, mean["test"] - mean["train"]

    def scaled(values: Mapping[str, Any], name: str) -> Any:
        return (span * np.array(values[name])).tolist() if name in values else None

    def bound(name: str, value: float) -> Bound:
        # A bound that is tight can land a float32 rounding error below the gap.
        value = gap if 0 < gap - value < _ROUNDING else value
        interval = scaled(doubt.intervals, name)
        return Bound(
            gap=span * value,
            risk=low + span * min(mean["train"] + value, 1.0),
            floor=scaled(doubt.floors, name),
            interval=interval and (min(interval[0], span * value), max(interval[1], span * value)),
            sampling_error=scaled(doubt.sampling_errors, name),
            vacuous=mean["train"] + value >= 1,
        )

    rows = mix(parts, lambda part: part.counted.rows)
    report = Report(
        n=masks.shape[2],
        m=max(source.m for _, source in sources),
        k1=masks.shape[0],
        k2=masks.shape[1],
        tuples=sum(counts),
        train_risk=low + span * mean["train"],
        test_risk=low + span * mean["test"],
        gap=span * gap,
        information={kind: mean[kind] for kind in KINDS},
        bounds={name: bound(name, float(value)) for name, value in gaps.items()},
        loss=losses.name,
        loss_range=(low, high),
        sampled=any(part.sample_size for part in parts),
        pool=pool,
        estimator=estimator,
        grid=None if binary else grid,
        gap_interval=scaled(doubt.intervals, "gap"),
        gap_sampling_error=scaled(doubt.sampling_errors, "gap"),
        information_estimates=doubt.information_estimates,
        rows=Rows(rows["information"] / len(masks), span * (rows["test"] - rows["train"]) / len(masks)),
        diverged_runs=int(np.any([source.diverged for _, source in sources], 0).sum()),
    )
    return dataclasses.replace(report, notes=write_notes(report, balanced=bool((masks.mean(1) == 0.5).all())))
