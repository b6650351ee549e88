"""Everything that says how far to trust the plug-in bounds: floors, limits, intervals and sampling errors."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from genbound_jax.core.catalog import RISKS, CoreTerms
from genbound_jax.core.tables import KINDS
from genbound_jax.counting.means import Tree
from genbound_jax.plugin.point import ROUNDING
from genbound_jax.report import ByMasks
from genbound_jax.uncertainty import intervals
from genbound_jax.uncertainty.choices import errors_of_choice
from genbound_jax.uncertainty.constants import CONSTANTS, Constants
from genbound_jax.uncertainty.correction import correct, enough_to_fit
from genbound_jax.uncertainty.influence import row_tables
from genbound_jax.uncertainty.intervals import Figure, Spread
from genbound_jax.uncertainty.limits import limit_means
from genbound_jax.uncertainty.linking import link
from genbound_jax.uncertainty.measured import Measured, Part
from genbound_jax.uncertainty.runs import RunLayout
from genbound_jax.uncertainty.spread import Interval, Sampling
from genbound_jax.uncertainty.subset import Replicates, TupleSubset

# A floor is averaged over some 4,000 rows, within these numbers of shuffles and of losses.
_SHUFFLED_ROWS, _MOST_SHUFFLES, _MOST_SHUFFLED_LOSSES = 2**12, 64, 2**22
# The plug-in is also measured on these eighths of the masks, in at most so many blocks of each size.
_EIGHTHS, _MOST_BLOCKS = (1, 2, 4, 6), 4


class Uncertainty(NamedTuple):
    """How far to trust the figures of a report. What the runs cannot give is absent, or None.

    Attributes:
        floors: by bound, what it reads with shuffled masks.
        limits: by bound, its estimated value at unlimited masks.
        figures: by bound, and for "gap" and "test_risk", a 95% confidence interval with its sources.
        sampling_errors: by bound, and for "gap" and "test_risk", the standard error from sampling tuples.
        information_estimates: by method, the four informations with less bias.
        by_masks: the plug-in bounds at fewer masks.
        one_sample: how far one sample can move a supersample's risk.
    """

    floors: Mapping[str, float] = {}
    limits: Mapping[str, float] = {}
    figures: Mapping[str, Figure] = {}
    sampling_errors: Mapping[str, float] = {}
    information_estimates: Mapping[str, Mapping[str, float]] = {}
    by_masks: ByMasks | None = None
    one_sample: float = 0.0

    def interval(self, name: str) -> Interval | None:
        """The confidence interval of a figure, if it has one."""
        return self.figures[name].interval if name in self.figures else None

    def with_bounds_from(self, other: Uncertainty, names: Collection[str]) -> Uncertainty:
        """The same, with another's figures for some bounds."""

        def merged(ours: Mapping[str, Tree], theirs: Mapping[str, Tree]) -> dict[str, Tree]:
            kept = {name: value for name, value in ours.items() if name not in names}
            return kept | {name: value for name, value in theirs.items() if name in names}

        by_masks = self.by_masks
        if by_masks and other.by_masks:
            by_masks = dataclasses.replace(by_masks, bounds=merged(by_masks.bounds, other.by_masks.bounds))
        return self._replace(
            floors=merged(self.floors, other.floors),
            limits=merged(self.limits, other.limits),
            figures=merged(self.figures, other.figures),
            sampling_errors=merged(self.sampling_errors, other.sampling_errors),
            by_masks=by_masks,
        )

    def scaled(self, span: float) -> Uncertainty:
        """The same for a loss whose range has this length."""

        def scale(values: Mapping[str, Tree]) -> dict[str, Tree]:
            return {name: jax.tree.map(lambda value: float(span * value), values[name]) for name in values}

        by_masks = self.by_masks
        if by_masks:
            by_masks = dataclasses.replace(by_masks, bounds=scale(by_masks.bounds))
        return self._replace(
            floors=scale(self.floors),
            limits=scale(self.limits),
            figures={name: figure.scaled(float(span)) for name, figure in self.figures.items()},
            sampling_errors=scale(self.sampling_errors),
            by_masks=by_masks,
            one_sample=float(span * self.one_sample),
        )


@np.errstate(invalid="ignore", divide="ignore")
def assess(
    parts: Sequence[Part], layout: RunLayout, sampling: Sampling, seed: int, constants: Constants = CONSTANTS
) -> Uncertainty:
    """The uncertainty of the figures of a mixture of losses in [0, 1]."""
    rng = np.random.default_rng([seed, 2])
    measured = Measured(parts)
    shuffled = measured.bounds_at(_with_shuffled_masks(rng, measured, layout))
    floors = {name: float(each.mean()) for name, each in shuffled.items()}
    estimates = _miller_madow(measured)
    sampling_errors = _finite(measured.sampling_errors(rng))
    found = Uncertainty(_finite(floors), sampling_errors=sampling_errors, information_estimates=estimates)
    if layout.unit_count < 2 or layout.rows < 2:
        return found

    of_parts = [part.subset.without_runs(layout.runs_of(layout.unit_groups)) for part in parts]
    estimates["jackknife"] = _less_jackknife_bias(measured, measured.mixed(of_parts))
    tables, one_sample = row_tables(measured, layout)
    spread = Spread(measured, tables, sampling, one_sample)
    of_choice = errors_of_choice(spread, layout, constants)

    if all(enough_to_fit(layout.k1, layout.k2, part.subset.size) for part in parts):
        fits = [correct(rng, *each, layout, constants) for each in zip(parts, of_parts, strict=True)]
        corrections, fitted = zip(*fits, strict=True)
        links = link(parts, fitted)
        means, errors = limit_means(measured.read, measured.mixed(corrections), links, constants)
        estimates["limit"] = {kind: float(means[kind]) for kind in KINDS}
        limits = {name: float(value) for name, value in measured.bounds_at(means).items()}
        errors |= {name: np.hypot(errors[name], of_choice[name]) for name in CoreTerms._fields}
        of_bounds = intervals.of_limits(spread, links, means, errors, floors)
    else:
        limits, of_bounds = {}, intervals.of_plug_ins(spread, link(parts), of_choice, floors)

    hidden = {name: measured.hidden_sampling * error for name, error in sampling_errors.items()}
    test_risk = intervals.of_test_risk(spread, hidden.get("test_risk", 0.0))
    gap = intervals.of_gap(spread, np.hypot(hidden.get("gap", 0.0), of_choice["gap"]))
    for name in _above_the_gap(measured, layout):
        of_bounds[name] = intervals.above_the_gap(of_bounds[name], gap)
        if limits:
            limits[name] = max(limits[name], measured.gap, 0.0)
    return found._replace(
        limits=_finite(limits),
        figures={"test_risk": test_risk, "gap": gap} | _finite(of_bounds),
        information_estimates=estimates,
        by_masks=_by_masks(measured, layout),
        one_sample=one_sample,
    )


def _finite(figures: Mapping[str, Tree]) -> dict[str, Tree]:
    """Without the figures of any formula that is not defined wherever they need it."""
    leaves = {name: jax.tree.leaves(figure) for name, figure in figures.items()}
    return {name: figures[name] for name in figures if all(np.isfinite(each).all() for each in leaves[name])}


def _above_the_gap(measured: Measured, layout: RunLayout) -> list[str]:
    """The bounds whose true values are taken to be at least the gap.

    A formula may be no bound, and should then show it. But unbalanced masks can put any below the gap.
    """
    recipe = measured.parts[0].recipe
    is_excused = not (layout.is_balanced or recipe.reference or recipe.unpaired)
    plug_ins = measured.bounds_at({})
    return [name for name, value in plug_ins.items() if is_excused or value > measured.gap - ROUNDING]


def _with_shuffled_masks(rng: np.random.Generator, measured: Measured, layout: RunLayout) -> Replicates:
    """What the terms read after each of some shuffles of the masks."""
    rows = layout.k1 * min(layout.rows, measured.parts[0].subset.size)
    losses = layout.k1 * layout.k2 * measured.parts[-1].subset.size
    wanted = int(np.clip(_SHUFFLED_ROWS // rows, 2, _MOST_SHUFFLES))
    affordable = max(_MOST_SHUFFLED_LOSSES // losses, 4)
    shuffles = [layout.shuffled(rng) for _ in range(min(wanted, affordable))]
    means = measured.from_subsets(lambda subset: subset.shuffled(shuffles))
    return {name: values for name, values in means.items() if name not in RISKS}


def _miller_madow(measured: Measured) -> dict[str, dict[str, float]]:
    """Miller and Madow's estimates. They count cells, which the reweighting of an unpaired design changes."""
    if measured.parts[0].recipe.unpaired:
        return {}
    changes = measured.from_subsets(TupleSubset.miller_madow)
    return {"miller_madow": {kind: float(measured.read[kind] + changes[kind]) for kind in KINDS}}


def _less_jackknife_bias(measured: Measured, without_units: Replicates) -> dict[str, float]:
    """Each information less (g - 1) times its mean change without each of g groups of units."""
    others = len(without_units["train"]) - 1
    return {kind: float(measured.read[kind] - others * without_units[kind].mean()) for kind in KINDS}


def _by_masks(measured: Measured, layout: RunLayout) -> ByMasks:
    """Each bound's mean over a few disjoint blocks of masks, at each of some sizes."""
    sizes = sorted({layout.unit_count * eighths // 8 for eighths in _EIGHTHS} - {0})
    blocks = []
    for size in sizes:
        count = min(layout.unit_count // size, _MOST_BLOCKS)
        blocks += np.split(layout.unit_order[: count * size], count)
    changes = measured.from_subsets(lambda subset: subset.only_runs(layout.runs_of(blocks)))
    # The last block is all the masks, which change nothing.
    changes = jax.tree.map(lambda values: np.append(values, 0.0), changes)
    block_sizes = np.array([*map(len, blocks), layout.unit_count])
    sizes.append(layout.unit_count)
    bounds = {}
    for name, values in measured.bounds_after(changes).items():
        bounds[name] = tuple(values[block_sizes == size].mean() for size in sizes)
    return ByMasks(k2=tuple(layout.unit_size * size for size in sizes), bounds=_finite(bounds))
