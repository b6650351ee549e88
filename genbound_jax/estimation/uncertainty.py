"""Floors, intervals, sampling errors and corrected information, for the core bounds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import stdtrit

from genbound_jax.core.catalog import CoreTerms, Risks, gap_bounds
from genbound_jax.counting.means import Tree, mix, weighted_sum
from genbound_jax.counting.stream import Counted
from genbound_jax.design import antithetic_pairs
from genbound_jax.estimation.point import overall
from genbound_jax.estimation.probe import Masks, Probe, Replicates

_GROUPS = 20
# By the name of a core bound, or "gap", its value in each replicate.
Statistics = dict[str, Float[np.ndarray, " replicates"]]
Pairs = Int[np.ndarray, "k1 pairs 2"]


class Part(NamedTuple):
    """One measured loss of a mixture, over so many `tuples`, which may have been `sampled` at random."""

    weight: float
    counted: Counted
    probe: Probe
    tuples: int
    sampled: bool
    binary: bool


class Uncertainty(NamedTuple):
    """Values by the name of a bound, or "gap". Those that the runs cannot give are absent."""

    floors: dict[str, float]
    intervals: dict[str, tuple[float, float]]
    sampling_errors: dict[str, float]
    information_estimates: dict[str, dict[str, float]]

    def scaled(self, span: float) -> Uncertainty:
        """The same for a loss whose range has this length."""
        floors, intervals, errors = jax.tree.map(lambda value: float(span * value), self[:3])
        return Uncertainty(floors, intervals, errors, self.information_estimates)


class _Measured:
    """The means of a mixture, and what its gap and core bounds become when they change."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = parts
        self.means = mix(self.weights, [part.counted.means for part in parts])
        self.risks, self.core = overall(self.means)

    @property
    def weights(self) -> list[float]:
        return [part.weight for part in self.parts]

    def from_probes(self, replicates: Callable[[Probe], Tree]) -> Tree:
        """The weighted sum of what the probes give."""
        return weighted_sum(self.weights, [replicates(part.probe) for part in self.parts])

    def with_terms(self, core: CoreTerms) -> Statistics:
        """The statistics at other means of the terms, and the measured risks."""
        changes = jax.tree.map(np.subtract, core, self.core)
        return self.after(Replicates(np.zeros(1), np.zeros(1), changes))

    def after(self, changes: Replicates) -> Statistics:
        """The statistics after each change of the means."""
        core = jax.tree.map(lambda mean, change: np.maximum(mean + change, 0), self.core, changes.core)
        train = np.clip(self.risks.train + changes.train, 0, 1)
        test = np.maximum(self.risks.test + changes.test, 0)
        # The mean square moves with the square of the mean; its own spread is a smaller order.
        square = np.clip(self.risks.train_square + train**2 - self.risks.train**2, 0, train)
        binary = all(part.binary for part in self.parts)
        return gap_bounds(Risks(train, test, square), core, binary=binary) | {"gap": test - train}


def _jackknife_error(values: Float[np.ndarray, " groups"]) -> float:
    return float(np.sqrt((len(values) - 1) * values.var()))


def _shuffle(rng: np.random.Generator, masks: Masks, pairs: Pairs | None) -> Bool[np.ndarray, "k1 k2 n"]:
    """Masks that are independent of the losses, with the same pairing or the same balance."""
    if pairs is None:
        return rng.permuted(masks, axis=1)
    bits = rng.integers(2, size=(*pairs.shape[:2], masks.shape[2]), dtype=bool)
    result = np.empty_like(masks)
    result[np.arange(len(masks))[:, None, None], pairs] = np.stack([bits, ~bits], 2)
    return result


def _floors(
    measured: _Measured, masks: Masks, pairs: Pairs | None, rng: np.random.Generator
) -> dict[str, float]:
    k1, k2, n = masks.shape
    # Small problems need many shuffles, and large ones can afford few.
    wanted = int(np.clip(2**12 // (k1 * min(n, measured.parts[0].probe.size)), 2, 64))
    affordable = 2 * max(2**21 // (k1 * k2 * measured.parts[-1].probe.size), 2)
    shuffles = [_shuffle(rng, masks, pairs) for _ in range(min(wanted, affordable))]
    noise = measured.from_probes(lambda probe: probe.shuffled(shuffles))
    at_floor = measured.with_terms(noise.core)
    return {name: float(values.mean()) for name, values in at_floor.items() if name != "gap"}


def _sampling_errors(measured: _Measured, rng: np.random.Generator) -> dict[str, float]:
    errors: dict[str, float] = {}
    for part in measured.parts:
        if part.sampled and part.probe.size > 1:
            changes = weighted_sum([part.weight], [part.probe.without_tuples(rng)])
            for name, values in measured.after(changes).items():
                error = _jackknife_error(values) * np.sqrt(part.probe.size / part.tuples)
                errors[name] = float(np.hypot(errors.get(name, 0), error))
    return errors


def _without_supersamples(measured: _Measured, k1: int) -> Replicates:
    groups = np.array_split(np.arange(k1), min(k1, _GROUPS))

    def changes(values: Float[np.ndarray, " k1"]) -> Float[np.ndarray, " groups"]:
        return np.array([np.delete(values, group).mean() for group in groups]) - values.mean()

    means = measured.means
    if len(means.terms.core.pair) == k1:
        core = jax.tree.map(changes, means.terms.core)
    else:  # Pooled terms have to be counted again.
        core = measured.from_probes(lambda probe: probe.without_supersamples(groups)).core
    return Replicates(changes(means.train), changes(means.test), core)


def _bound_interval(
    value: float, bias: float, floor: float, margin: float, least: float
) -> tuple[float, float]:
    """An interval for a bound whose jackknife bias is `bias`, and which cannot be below `least`.

    Near zero information a bound grows as a square root, so the jackknife sees only half of the bias; with
    rare errors it even gets the sign wrong. The lower end therefore allows for the whole floor as well.
    """
    return max(value - max(2 * bias, floor) - margin, least), value + 2 * max(-bias, 0) + margin


def assess(parts: Sequence[Part], masks: Masks, seed: int) -> Uncertainty:
    """Everything that says how far to trust the bounds of `parts`, for a loss in [0, 1]."""
    k1, k2, _ = masks.shape
    rng = np.random.default_rng([seed, 2])
    measured, pairs = _Measured(parts), antithetic_pairs(masks)
    floors = _floors(measured, masks, pairs, rng)
    errors = _sampling_errors(measured, rng)
    information = measured.core.informations()
    corrections = measured.from_probes(Probe.miller_madow)
    estimates = {"miller_madow": {kind: float(information[kind] + corrections[kind]) for kind in information}}

    units = np.broadcast_to(np.arange(k2)[:, None], (k1, k2, 1)) if pairs is None else pairs
    if units.shape[1] < 2:
        return Uncertainty(floors, {}, errors, estimates)
    # Runs may come in a meaningful order, so groups take them at random.
    chosen = np.array_split(rng.permutation(units.shape[1]), min(units.shape[1], _GROUPS))
    groups = [units[:, group].reshape(k1, -1) for group in chosen]
    changes = measured.from_probes(lambda probe: probe.without_runs(groups))
    estimates["jackknife"] = {
        kind: float(information[kind] - (len(groups) - 1) * change.mean())
        for kind, change in changes.core.informations().items()
    }

    value = {name: values.item() for name, values in measured.with_terms(measured.core).items()}
    by_runs = measured.after(changes)
    spread = by_runs if k1 == 1 else measured.after(_without_supersamples(measured, k1))
    margins = {}
    for name, values in spread.items():
        error = np.hypot(_jackknife_error(values), errors.get(name, 0))
        margins[name] = float(stdtrit(len(values) - 1, 0.975) * error)
    intervals = {"gap": (max(value["gap"] - margins["gap"], -1), min(value["gap"] + margins["gap"], 1))}
    least = max(intervals["gap"][0], 0)
    for name, floor in floors.items():
        bias = (len(groups) - 1) * (by_runs[name].mean() - value[name])
        intervals[name] = _bound_interval(value[name], bias, floor, margins[name], least)
    return Uncertainty(floors, intervals, errors, estimates)
