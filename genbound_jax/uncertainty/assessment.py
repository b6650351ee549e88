"""Everything that says how far to trust the plug-in bounds: floors, limits, intervals and sampling errors."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from genbound_jax.core import catalog
from genbound_jax.core.catalog import CoreTerms
from genbound_jax.counting.means import Tree
from genbound_jax.estimation.advice import Advice, on_two_levels
from genbound_jax.report import ByMasks, Pairing
from genbound_jax.uncertainty import intervals
from genbound_jax.uncertainty.fit import enough_to_fit
from genbound_jax.uncertainty.intervals import Interval, Spreads
from genbound_jax.uncertainty.limits import Limits
from genbound_jax.uncertainty.measured import Measured, Part, Spread
from genbound_jax.uncertainty.overlap import widening
from genbound_jax.uncertainty.runs import Runs
from genbound_jax.uncertainty.subset import Replicates, TupleSubset

_BLOCKS = 4


class Uncertainty(NamedTuple):
    """Dicts are by the name of a bound, or "gap". What the runs cannot give is absent, or None."""

    floors: Mapping[str, float] = {}
    limits: Mapping[str, float] = {}
    intervals: Mapping[str, Interval] = {}
    sampling_errors: Mapping[str, float] = {}
    information_estimates: Mapping[str, Mapping[str, float]] = {}
    advice: Advice = Advice(None)
    overlap: float | None = None
    by_masks: ByMasks | None = None
    pairing: Pairing | None = None

    def scaled(self, span: float) -> Uncertainty:
        """The same for a loss whose range has this length."""

        def scale(values: Mapping[str, Tree]) -> dict[str, Tree]:
            return {name: jax.tree.map(lambda value: float(span * value), values[name]) for name in values}

        by_masks, pairing, coarse = self.by_masks, self.pairing, self.advice.on_two_levels
        if by_masks:
            by_masks = dataclasses.replace(by_masks, bounds=scale(by_masks.bounds))
        if pairing:
            pairing = dataclasses.replace(
                pairing, changes=scale(pairing.changes), errors=scale(pairing.errors)
            )
        return self._replace(
            floors=scale(self.floors),
            limits=scale(self.limits),
            intervals=scale(self.intervals),
            sampling_errors=scale(self.sampling_errors),
            advice=self.advice._replace(on_two_levels=coarse and span * coarse),
            by_masks=by_masks,
            pairing=pairing,
        )


def _shuffled(measured: Measured, runs: Runs, rng: np.random.Generator) -> CoreTerms:
    """What the terms read after each of some shuffles of the masks."""
    # Small problems need many shuffles, and large ones can afford few.
    wanted = int(np.clip(2**12 // (runs.k1 * min(runs.n, measured.parts[0].subset.size)), 2, 64))
    affordable = 2 * max(2**21 // (runs.k1 * runs.k2 * measured.parts[-1].subset.size), 2)
    shuffles = [runs.shuffled(rng) for _ in range(min(wanted, affordable))]
    return measured.from_subsets(lambda subset: subset.shuffled(shuffles)).core


def _floors(measured: Measured, shuffled: CoreTerms) -> dict[str, float]:
    at_floor = measured.with_terms(shuffled)
    return {name: float(values.mean()) for name, values in at_floor.items() if name != "gap"}


def _by_masks(measured: Measured, runs: Runs) -> ByMasks:
    """Each core bound's mean over a few disjoint blocks of masks, at each of some sizes."""
    sizes = sorted({runs.count * eighths // 8 for eighths in (1, 2, 4, 6)} - {0})
    blocks = []
    for size in sizes:
        count = min(runs.count // size, _BLOCKS)
        blocks += np.split(runs.order[: count * size], count)
    values = measured.after(measured.from_subsets(lambda subset: subset.only_runs(runs.of(blocks))))
    block_sizes = np.array([len(block) for block in blocks])
    bounds = {}
    for name in (name for name in values if name != "gap"):
        means = [values[name][block_sizes == size].mean() for size in sizes]
        bounds[name] = (*means, measured.values[name])
    return ByMasks(k2=(*(runs.unit_size * size for size in sizes), runs.k2), bounds=bounds)


def _corrected_informations(measured: Measured, by_runs: Replicates | None) -> dict[str, dict[str, float]]:
    read = measured.core.informations()
    estimates = {}
    if not measured.parts[0].recipe.unpaired:  # It counts a table's cells, which reweighting changes.
        corrections = measured.from_subsets(TupleSubset.miller_madow)
        estimates["miller_madow"] = {kind: float(read[kind] + corrections[kind]) for kind in read}
    if by_runs:
        biases = {kind: (len(each) - 1) * each.mean() for kind, each in by_runs.core.informations().items()}
        estimates["jackknife"] = {kind: float(read[kind] - biases[kind]) for kind in read}
    return estimates


def _spreads(measured: Measured, runs: Runs, sampling: list[Spread]) -> Spreads:
    by_runs = Spread(measured.from_subsets(lambda subset: subset.without_runs(runs.of(runs.groups))))
    if runs.k1 == 1:
        return Spreads(by_runs, by_runs, sampling)
    changes = measured.without_supersamples(runs.supersample_groups)
    return Spreads(Spread(changes, widening(runs.overlap, runs.k1)), by_runs, sampling)


def _pairing(runs: Runs, found: Mapping[str, intervals.Error]) -> Pairing:
    names = [name for name in ("gap", *catalog.CORE) if name in found]
    return Pairing(
        masks=runs.masks_digest,
        indices=runs.indices_digest,
        changes={name: tuple(found[name].replicates - found[name].replicates.mean()) for name in names},
        errors={name: found[name].other for name in names},
    )


def assess(parts: Sequence[Part], runs: Runs, seed: int) -> Uncertainty:
    """The uncertainty of the bounds of `parts`, for a loss in [0, 1]."""
    rng = np.random.default_rng([seed, 2])
    measured = Measured(parts)
    shuffled = _shuffled(measured, runs, rng)
    floors = _floors(measured, shuffled)
    sampling = measured.sampling(rng)
    sampling_errors = intervals.combined_errors(sampling, measured.after)
    advice = Advice(on_two_levels(measured))
    if runs.count < 2:
        return Uncertainty(floors, {}, {}, sampling_errors, _corrected_informations(measured, None), advice)

    spreads = _spreads(measured, runs, sampling)
    estimates = _corrected_informations(measured, spreads.runs.changes)
    errors = {"gap": intervals.gap_error(measured, spreads)}
    values: dict[str, float] = {}
    if all(enough_to_fit(runs.k1, runs.k2, part.subset.size) for part in parts):
        limits = Limits(measured, runs, rng)
        values, estimates["limit"] = limits.values(), limits.reported_informations()
        errors |= intervals.limit_errors(limits, spreads, shuffled, errors["gap"].interval)
        spans = {name: error.interval for name, error in errors.items()}
        advice = advice._replace(shortage=intervals.shortage(limits, spreads))
    else:
        gap = errors["gap"].interval
        spans = {"gap": gap} | intervals.plug_in_intervals(measured, spreads, floors, gap)
    by_masks, pairing = _by_masks(measured, runs), _pairing(runs, errors)
    return Uncertainty(
        floors, values, spans, sampling_errors, estimates, advice, runs.overlap, by_masks, pairing
    )
