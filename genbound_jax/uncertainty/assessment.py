"""Everything that says how far to trust the plug-in bounds: floors, limits, intervals and sampling errors."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import NamedTuple

import jax
import numpy as np

from genbound_jax.core.catalog import CoreTerms
from genbound_jax.counting.means import Tree
from genbound_jax.report import ByMasks, Pairing
from genbound_jax.uncertainty import intervals
from genbound_jax.uncertainty.constants import CONSTANTS, Constants
from genbound_jax.uncertainty.correction import correct, enough_to_fit
from genbound_jax.uncertainty.intervals import FigureError
from genbound_jax.uncertainty.limits import limit_terms, limit_values
from genbound_jax.uncertainty.measured import Measured, Part
from genbound_jax.uncertainty.overlap import hidden_variance
from genbound_jax.uncertainty.runs import RunLayout
from genbound_jax.uncertainty.shortage import Shortage, shortage
from genbound_jax.uncertainty.subset import Replicates, TupleSubset
from genbound_jax.uncertainty.variances import ErrorSource, jackknife_variance, mapped, variances_of
from genbound_jax.uncertainty.widening import Interval

# A floor is averaged over some 4,000 rows, within these numbers of shuffles and of losses.
_SHUFFLED_ROWS, _MOST_SHUFFLES, _MOST_SHUFFLED_LOSSES = 2**12, 64, 2**22
# The plug-in is also measured on these eighths of the masks, in at most so many blocks of each size.
_EIGHTHS, _MOST_BLOCKS = (1, 2, 4, 6), 4


class Uncertainty(NamedTuple):
    """How far to trust the figures of a report. What the runs cannot give is absent, or None.

    Attributes:
        floors: by bound, what it reads with shuffled masks.
        limits: by bound, its estimated value at unlimited masks.
        intervals: by bound and for "gap", a 95% confidence interval.
        sampling_errors: by bound and for "gap", the standard error from sampling tuples.
        information_estimates: by method, the four informations with less bias.
        shortage: what would narrow the limits' intervals most.
        overlap: the share of samples that two supersamples have in common.
        by_masks: the plug-in bounds at fewer masks.
        pairing: what `compare` needs.
    """

    floors: Mapping[str, float] = {}
    limits: Mapping[str, float] = {}
    intervals: Mapping[str, Interval] = {}
    sampling_errors: Mapping[str, float] = {}
    information_estimates: Mapping[str, Mapping[str, float]] = {}
    shortage: Shortage | None = None
    overlap: float | None = None
    by_masks: ByMasks | None = None
    pairing: Pairing | None = None

    def scaled(self, span: float) -> Uncertainty:
        """The same for a loss whose range has this length."""

        def scale(values: Mapping[str, Tree]) -> dict[str, Tree]:
            return {name: jax.tree.map(lambda value: float(span * value), values[name]) for name in values}

        by_masks, pairing = self.by_masks, self.pairing
        if by_masks:
            by_masks = dataclasses.replace(by_masks, bounds=scale(by_masks.bounds))
        if pairing:
            changes, errors = scale(pairing.changes), scale(pairing.errors)
            pairing = dataclasses.replace(pairing, changes=changes, errors=errors)
        return self._replace(
            floors=scale(self.floors),
            limits=scale(self.limits),
            intervals=scale(self.intervals),
            sampling_errors=scale(self.sampling_errors),
            by_masks=by_masks,
            pairing=pairing,
        )


def assess(
    parts: Sequence[Part], layout: RunLayout, seed: int, constants: Constants = CONSTANTS
) -> Uncertainty:
    """The uncertainty of the figures of a mixture of losses in [0, 1]."""
    rng = np.random.default_rng([seed, 2])
    measured = Measured(parts)
    shuffled = _with_shuffled_masks(rng, measured, layout)
    floors = {name: float(each.mean()) for name, each in measured.bounds_at(measured.risks, shuffled).items()}
    sampling = measured.sampling_sources(rng)
    estimates = _miller_madow(measured)
    found = Uncertainty(floors, sampling_errors=_sampling_errors(measured, sampling))
    if layout.unit_count < 2:
        return found._replace(information_estimates=estimates)

    # The jackknives.
    of_parts = [part.subset.without_runs(layout.runs_of(layout.unit_groups)) for part in parts]
    without_units = measured.mixed(of_parts)
    estimates["jackknife"] = _less_jackknife_bias(measured, without_units)
    design = without_units if layout.k1 == 1 else measured.without_supersamples(layout.supersample_groups)
    sources: list[ErrorSource[Replicates]] = [
        ErrorSource("design", design),
        ErrorSource("overlap", design, hidden_variance(layout.overlap, layout.k1)),
        *sampling,
    ]
    errors = intervals.gap_errors(measured, sources)
    gap = errors["gap"].interval
    found = found._replace(overlap=layout.overlap, by_masks=_by_masks(measured, layout))
    if not all(enough_to_fit(layout.k1, layout.k2, part.subset.size) for part in parts):
        of_bounds = intervals.plug_in_intervals(measured, sources, without_units, floors, gap)
        return found._replace(
            intervals={"gap": gap} | of_bounds,
            information_estimates=estimates,
            pairing=_pairing(layout, errors),
        )

    # The limits, and their intervals.
    corrections = [
        correct(rng, part, layout, each, constants) for part, each in zip(parts, of_parts, strict=True)
    ]
    correction = measured.mixed(corrections)
    terms = limit_terms(measured.core, correction.bias, correction)
    estimates["limit"] = {kind: float(value) for kind, value in terms.as_core().informations().items()}
    of_limits = intervals.limit_sources(measured, sources, correction, constants)
    limit_errors = intervals.limit_errors(measured, layout, correction, of_limits, shuffled, gap, constants)

    # The fast-rate bound is usually the tightest, so its information decides what is short.
    variances = variances_of(of_limits, lambda replicates: replicates.changes.least)
    of_masks = jackknife_variance(without_units.core.least)
    return found._replace(
        limits=limit_values(measured, terms, correction),
        intervals={"gap": gap} | {name: error.interval for name, error in limit_errors.items()},
        information_estimates=estimates,
        shortage=shortage(variances, of_masks, layout.k1, len(layout.design_groups), layout.overlap),
        pairing=_pairing(layout, errors | limit_errors),
    )


def _with_shuffled_masks(rng: np.random.Generator, measured: Measured, layout: RunLayout) -> CoreTerms:
    """What the terms read after each of some shuffles of the masks."""
    rows = layout.k1 * min(layout.n, measured.parts[0].subset.size)
    losses = layout.k1 * layout.k2 * measured.parts[-1].subset.size
    wanted = int(np.clip(_SHUFFLED_ROWS // rows, 2, _MOST_SHUFFLES))
    affordable = max(_MOST_SHUFFLED_LOSSES // losses, 4)
    shuffles = [layout.shuffled(rng) for _ in range(min(wanted, affordable))]
    return measured.from_subsets(lambda subset: subset.shuffled(shuffles)).core


def _sampling_errors(measured: Measured, sampling: Sequence[ErrorSource[Replicates]]) -> dict[str, float]:
    """The standard errors of the gap and the plug-in bounds, if any tuples were sampled."""
    if not sampling:
        return {}
    figures = mapped(lambda changes: measured.bounds_after(changes) | measured.gaps_after(changes), sampling)
    names = [name for name in figures[0].replicates if name != "test_risk"]
    return {name: float(np.sqrt(variances_of(figures, itemgetter(name)).tuples)) for name in names}


def _miller_madow(measured: Measured) -> dict[str, dict[str, float]]:
    """Miller and Madow's estimates. They count cells, which the reweighting of an unpaired design changes."""
    if measured.parts[0].recipe.unpaired:
        return {}
    changes = measured.from_subsets(TupleSubset.miller_madow)
    read = measured.core.informations()
    return {"miller_madow": {kind: float(value + changes[kind]) for kind, value in read.items()}}


def _less_jackknife_bias(measured: Measured, without_units: Replicates) -> dict[str, float]:
    """Each information less (g - 1) times its mean change without each of g groups of units."""
    estimates = measured.core.informations()
    for kind, changes in without_units.core.informations().items():
        estimates[kind] = float(estimates[kind] - (len(changes) - 1) * changes.mean())
    return estimates


def _by_masks(measured: Measured, layout: RunLayout) -> ByMasks:
    """Each core bound's mean over a few disjoint blocks of masks, at each of some sizes."""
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
    return ByMasks(k2=tuple(layout.unit_size * size for size in sizes), bounds=bounds)


def _pairing(layout: RunLayout, errors: Mapping[str, FigureError]) -> Pairing:
    changes, unseen = {}, {}
    for name, (_, variances, replicates) in errors.items():
        changes[name] = tuple(replicates - replicates.mean())
        unseen[name] = float(np.sqrt(variances.tuples + variances.fit))
    return Pairing(masks=layout.masks_digest, indices=layout.indices_digest, changes=changes, errors=unseen)
