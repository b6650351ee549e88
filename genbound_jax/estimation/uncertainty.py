"""Everything that says how far to trust the plug-in bounds: floors, limits, intervals and sampling errors."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Int

from genbound_jax.core import catalog
from genbound_jax.counting.means import weighted_sum
from genbound_jax.design import antithetic_pairs
from genbound_jax.estimation import intervals
from genbound_jax.estimation.advice import Advice
from genbound_jax.estimation.intervals import Interval, Limits
from genbound_jax.estimation.limits import Fit, enough_to_fit, fit_limits, fitted_tuples
from genbound_jax.estimation.measured import Groups, Measured, Part, Spread, Statistics
from genbound_jax.estimation.overlap import overlap, widening
from genbound_jax.estimation.probe import Masks, Probe, Replicates, stack
from genbound_jax.estimation.units import as_units
from genbound_jax.report import ByMasks, Pairing

_GROUPS, _BLOCKS = 20, 4
Pairs = Int[np.ndarray, "k1 pairs 2"]
Indices = Int[np.ndarray, "k1 n 2"]


class Uncertainty(NamedTuple):
    """Dicts are by the name of a bound, or "gap". What the runs cannot give is absent, or None."""

    floors: dict[str, float]
    limits: dict[str, float]
    intervals: dict[str, Interval]
    sampling_errors: dict[str, float]
    information_estimates: dict[str, dict[str, float]]
    overlap: float | None
    advice: Advice
    by_masks: ByMasks | None = None
    pairing: Pairing | None = None

    def scaled(self, span: float) -> Uncertainty:
        """The same for a loss whose range has this length."""

        def scale(values: object) -> dict:
            return jax.tree.map(lambda value: float(span * value), dict(values))  # type: ignore[call-overload]

        by_masks, pairing = self.by_masks, self.pairing
        return self._replace(
            floors=scale(self.floors),
            limits=scale(self.limits),
            intervals=scale(self.intervals),
            sampling_errors=scale(self.sampling_errors),
            by_masks=by_masks and dataclasses.replace(by_masks, bounds=scale(by_masks.bounds)),
            pairing=pairing
            and dataclasses.replace(pairing, changes=scale(pairing.changes), errors=scale(pairing.errors)),
        )


class _Runs:
    """The runs as independent units, which are antithetic pairs where every run has a partner."""

    def __init__(self, masks: Masks) -> None:
        self.masks, self.pairs = masks, antithetic_pairs(masks)
        self.k1, self.k2, self.n = masks.shape
        singles = np.broadcast_to(np.arange(self.k2)[:, None], (self.k1, self.k2, 1))
        self._units = singles if self.pairs is None else self.pairs
        self.count, self.unit_size = self._units.shape[1:]
        # Runs may come in a meaningful order. Two reports of one design need the same groups, at any seed.
        self.order = np.random.default_rng(0).permutation(self.count)
        self.groups: Groups = np.array_split(self.order, min(self.count, _GROUPS))
        self.supersample_groups: Groups = np.array_split(np.arange(self.k1), min(self.k1, _GROUPS))

    def of(self, groups: Groups) -> list[Int[np.ndarray, "k1 size"]]:
        """The runs of each group of units."""
        return [self._units[:, group].reshape(self.k1, -1) for group in groups]

    def shuffled(self, rng: np.random.Generator) -> Bool[np.ndarray, "k1 k2 n"]:
        """Masks that are independent of the losses, with the same pairing or the same balance."""
        if self.pairs is None:
            return rng.permuted(self.masks, axis=1)
        bits = rng.integers(2, size=(self.k1, self.count, self.n), dtype=bool)
        result = np.empty_like(self.masks)
        result[np.arange(self.k1)[:, None, None], self.pairs] = np.stack([bits, ~bits], 2)
        return result


def _floors(measured: Measured, runs: _Runs, rng: np.random.Generator) -> dict[str, float]:
    # Small problems need many shuffles, and large ones can afford few.
    wanted = int(np.clip(2**12 // (runs.k1 * min(runs.n, measured.parts[0].probe.size)), 2, 64))
    affordable = 2 * max(2**21 // (runs.k1 * runs.k2 * measured.parts[-1].probe.size), 2)
    shuffles = [runs.shuffled(rng) for _ in range(min(wanted, affordable))]
    noise = measured.from_probes(lambda probe: probe.shuffled(shuffles))
    at_floor = measured.with_terms(noise.core)
    return {name: float(values.mean()) for name, values in at_floor.items() if name != "gap"}


def _by_masks(measured: Measured, runs: _Runs) -> ByMasks:
    """Each core bound's mean over a few disjoint blocks, at each of some sizes."""
    sizes = sorted({runs.count * eighths // 8 for eighths in (1, 2, 4, 6, 8)} - {0})
    blocks = []
    for size in sizes[:-1]:
        count = min(runs.count // size, _BLOCKS)
        blocks += np.split(runs.order[: count * size], count)
    values = measured.after(measured.from_probes(lambda probe: probe.only_runs(runs.of(blocks))))
    block_sizes = np.array([len(block) for block in blocks])
    bounds = {}
    for name in values.keys() - {"gap"}:
        means = [values[name][block_sizes == size].mean() for size in sizes[:-1]]
        bounds[name] = (*means, measured.values[name])
    in_order = {name: bounds[name] for name in catalog.CORE if name in bounds}
    return ByMasks(k2=tuple(runs.unit_size * size for size in sizes), bounds=in_order)


def _corrected_informations(measured: Measured, by_runs: Replicates | None) -> dict[str, dict[str, float]]:
    read = measured.core.informations()
    corrections = measured.from_probes(Probe.miller_madow)
    estimates = {"miller_madow": {kind: float(read[kind] + corrections[kind]) for kind in read}}
    if by_runs:
        biases = {kind: (len(each) - 1) * each.mean() for kind, each in by_runs.core.informations().items()}
        estimates["jackknife"] = {kind: float(read[kind] - biases[kind]) for kind in read}
    return estimates


def _fit(part: Part, runs: _Runs, rng: np.random.Generator) -> Fit:
    probe, levels = part.probe, part.recipe.levels
    chosen = np.sort(rng.permutation(probe.size)[: fitted_tuples(runs.k1, runs.k2, levels)])
    units = as_units(probe.first[chosen], probe.losses[..., chosen], runs.masks, runs.pairs, levels)
    return fit_limits(rng, units, part.recipe)


def _further_limits(limits: Limits, fits: Sequence[Fit]) -> dict[str, float]:
    """The limits of the bounds that are the mean of a term, and of Theorem 4.3."""
    measured = limits.measured
    recipe, least = measured.parts[0].recipe, max(measured.values["gap"], 0)
    biases = weighted_sum(measured.weights, [fit.further_biases() for fit in fits])
    values = {name: measured.means.terms.further[name].mean() - bias for name, bias in biases.items()}
    if recipe.further:
        values |= catalog.interpolating_bound(measured.risks, limits.informations, binary=measured.binary)
    # A user's formula may be no bound, and then its limit should show that.
    own = dict(recipe.custom)
    values = {name: value if name in own else max(value, least) for name, value in values.items()}
    return {name: float(value) for name, value in values.items() if np.isfinite(value)}


def _digest(array: np.ndarray) -> str:
    return hashlib.sha256(str(array.shape).encode() + array.tobytes()).hexdigest()[:16]


def _pairing(
    masks: Masks, indices: Indices | None, replicates: Statistics, errors: dict[str, float]
) -> Pairing:
    names = [name for name in ("gap", *catalog.CORE) if name in replicates]
    return Pairing(
        masks=_digest(masks),
        indices=None if indices is None else _digest(indices.astype("<i8")),
        changes={name: tuple(replicates[name] - replicates[name].mean()) for name in names},
        errors={name: errors.get(name, 0.0) for name in names},
    )


def assess(parts: Sequence[Part], masks: Masks, indices: Indices | None, seed: int) -> Uncertainty:
    """The uncertainty of the bounds of `parts`, for a loss in [0, 1]."""
    rng = np.random.default_rng([seed, 2])
    measured, runs = Measured(parts), _Runs(masks)
    floors = _floors(measured, runs, rng)
    sampling = measured.sampling(rng)
    errors = intervals.combined_errors(sampling, [measured.after(each.changes) for each in sampling])
    share = None if indices is None else overlap(indices)
    advice = Advice.of(measured)
    if runs.count < 2:
        return Uncertainty(floors, {}, {}, errors, _corrected_informations(measured, None), share, advice)

    by_runs = measured.from_probes(lambda probe: probe.without_runs(runs.of(runs.groups)))
    estimates = _corrected_informations(measured, by_runs)
    if runs.k1 == 1:
        main = Spread(by_runs)
    else:
        main = Spread(measured.without_supersamples(runs.supersample_groups), widening(share, runs.k1))
    plug_in = measured.after(main.changes)
    t = intervals.quantile(len(main.changes.train))
    margins = {name: t * np.hypot(main.error(each), errors.get(name, 0)) for name, each in plug_in.items()}
    gap = (max(measured.values["gap"] - margins["gap"], -1), min(measured.values["gap"] + margins["gap"], 1))
    spans, replicates, other_errors, values = {"gap": gap}, {"gap": plug_in["gap"]}, dict(errors), {}

    without_runs = measured.after(by_runs)
    if all(enough_to_fit(runs.k1, runs.k2, part.probe.size) for part in parts):
        fits = [_fit(part, runs, rng) for part in parts]
        limits = Limits.of(measured, weighted_sum(measured.weights, [fit.whole for fit in fits]))
        if runs.k1 == 1:
            refits = [stack(map(fit.without_units, runs.groups)) for fit in fits]
        else:
            refits = [stack(map(fit.without_supersamples, runs.supersample_groups)) for fit in fits]
        found = intervals.limit_errors(limits, main, weighted_sum(measured.weights, refits), sampling, gap)
        values = limits.at(limits.informations) | _further_limits(limits, fits)
        for name, floor in floors.items():
            low, high = found.intervals[name]
            spans[name] = min(low, max(measured.values[name] - floor - margins[name], gap[0], 0)), high
        replicates |= found.replicates
        other_errors |= found.other_errors
        estimates["limit"] = {k: max(float(v), 0.0) for k, v in limits.informations.informations().items()}
    else:
        for name, floor in floors.items():
            value = measured.values[name]
            bias = (len(runs.groups) - 1) * (without_runs[name].mean() - value)
            spans[name] = intervals.plug_in_interval(value, bias, floor, margins[name], gap)
    pairing = _pairing(masks, indices, replicates, other_errors)
    return Uncertainty(
        floors, values, spans, errors, estimates, share, advice, _by_masks(measured, runs), pairing
    )
