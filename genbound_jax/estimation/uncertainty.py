"""Floors, intervals, sampling errors and corrected information, for the core bounds."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import stdtrit

from genbound_jax.bounds._catalog import CORE_TERMS, gap_bounds
from genbound_jax.bounds._tables import KINDS
from genbound_jax.design import antithetic_pairs
from genbound_jax.estimation.counting import Counted
from genbound_jax.estimation.probe import Probe, Replicates

_GROUPS = 20


class Part(NamedTuple):
    """One measured loss of a mixture. `sample_size` is None unless its tuples were drawn at random."""

    weight: float
    counted: Counted
    probe: Probe
    sample_size: int | None


class Uncertainty(NamedTuple):
    """Values by the name of a bound, or "gap". Those that the runs cannot give are absent."""

    floors: dict[str, float]
    intervals: dict[str, tuple[float, float]]
    sampling_errors: dict[str, float]
    information_estimates: dict[str, dict[str, float]]


def mix(parts: Sequence[Part], values: Callable[[Part], Mapping[str, Any]]) -> dict[str, Any]:
    """The weighted sum of the values that every part has."""
    each = [values(part) for part in parts]
    return {
        name: sum(part.weight * own[name] for part, own in zip(parts, each, strict=True))
        for name in each[0]
        if all(name in own for own in each)
    }


def group_means(parts: Sequence[Part]) -> dict[str, Float[np.ndarray, " groups"]]:
    """All means, by supersample unless pooled. Risks are always by supersample."""
    means = mix(parts, lambda part: part.counted.means | {"train_square": part.counted.run_risks})
    return means | {"train_square": (means["train_square"] ** 2).mean(1)}


def _statistics(base: Mapping[str, float], changes: Replicates, binary: bool) -> Replicates:
    """The gap and the core bounds after each change of the means."""
    mean = {name: np.maximum(base[name] + changes[name], 0) for name in (*CORE_TERMS, "train", "test")}
    mean["train"] = np.minimum(mean["train"], 1)
    # The mean square moves with the square of the mean; its own spread is a smaller order.
    square = base["train_square"] + mean["train"] ** 2 - base["train"] ** 2
    mean["train_square"] = np.clip(square, 0, mean["train"])
    return gap_bounds(mean, binary=binary) | {"gap": mean["test"] - mean["train"]}


def _jackknife_error(values: Float[np.ndarray, " groups"]) -> float:
    return float(np.sqrt((len(values) - 1) * values.var()))


def _shuffle(
    rng: np.random.Generator, masks: Bool[np.ndarray, "k1 k2 n"], pairs: Int[np.ndarray, "k1 pairs 2"] | None
) -> Bool[np.ndarray, "k1 k2 n"]:
    """Masks that are independent of the losses, with the same pairing or the same balance."""
    if pairs is None:
        return rng.permuted(masks, axis=1)
    bits = rng.integers(2, size=(*pairs.shape[:2], masks.shape[2]), dtype=bool)
    result = np.empty_like(masks)
    result[np.arange(len(masks))[:, None, None], pairs] = np.stack([bits, ~bits], 2)
    return result


def _across_supersamples(parts: Sequence[Part], means: Replicates, k1: int) -> Replicates:
    groups = np.array_split(np.arange(k1), min(k1, _GROUPS))
    pooled = len(means["pair"]) < k1
    changes = mix(parts, lambda part: part.probe.without_supersamples(groups)) if pooled else {}
    return changes | {
        name: np.array([np.delete(values, group).mean() for group in groups]) - values.mean()
        for name, values in means.items()
        if len(values) == k1
    }


def _bound_interval(
    value: float, bias: float, floor: float, margin: float, least: float
) -> tuple[float, float]:
    """An interval for a bound whose jackknife bias is `bias`, and which cannot be below `least`.

    Near zero information a bound grows as a square root, so the jackknife sees only half of the bias; with
    rare errors it even gets the sign wrong. The lower end therefore allows for the whole floor as well.
    """
    return max(value - max(2 * bias, floor) - margin, least), value + 2 * max(-bias, 0) + margin


def assess(
    parts: Sequence[Part], masks: Bool[np.ndarray, "k1 k2 n"], seed: int, *, binary: bool
) -> Uncertainty:
    """Everything that says how far to trust the bounds of `parts`."""
    k1, k2, _ = masks.shape
    rng = np.random.default_rng([seed, 2])
    means = group_means(parts)
    base = {name: float(values.mean()) for name, values in means.items()}
    still = {name: np.zeros(1) for name in base}
    value = {name: float(values[0]) for name, values in _statistics(base, still, binary).items()}

    pairs = antithetic_pairs(masks)
    count = int(np.clip(2**12 // (k1 * min(masks.shape[2], parts[0].probe.size)), 2, 64))
    count = min(count, max(2**21 // (k1 * k2 * parts[-1].probe.size), 2) * 2)
    shuffles = [_shuffle(rng, masks, pairs) for _ in range(count)]
    noise = mix(parts, lambda part: part.probe.shuffled(shuffles))
    at_floor = _statistics(base, still | {name: noise[name] - base[name] for name in CORE_TERMS}, binary)
    floors = {name: float(values.mean()) for name, values in at_floor.items() if name != "gap"}

    errors: dict[str, float] = {}
    for part in parts:
        if part.sample_size and part.probe.size > 1:
            changes = {name: part.weight * change for name, change in part.probe.without_tuples(rng).items()}
            for name, values in _statistics(base, changes, binary).items():
                error = _jackknife_error(values) * np.sqrt(part.probe.size / part.sample_size)
                errors[name] = float(np.hypot(errors.get(name, 0), error))

    corrections = mix(parts, lambda part: part.probe.miller_madow())
    estimates = {"miller_madow": {kind: float(base[kind] + corrections[kind]) for kind in KINDS}}
    units = np.broadcast_to(np.arange(k2)[:, None], (k1, k2, 1)) if pairs is None else pairs
    if units.shape[1] < 2:
        return Uncertainty(floors, {}, errors, estimates)
    # Runs may come in a meaningful order, so groups take them at random.
    chosen = np.array_split(rng.permutation(units.shape[1]), min(units.shape[1], _GROUPS))
    groups = [units[:, group].reshape(k1, -1) for group in chosen]
    changes = mix(parts, lambda part: part.probe.without_runs(groups))
    estimates["jackknife"] = {
        kind: float(base[kind] - (len(groups) - 1) * changes[kind].mean()) for kind in KINDS
    }
    by_runs = _statistics(base, changes, binary)
    spread = by_runs if k1 == 1 else _statistics(base, _across_supersamples(parts, means, k1), binary)

    margins = {
        name: float(stdtrit(len(values) - 1, 0.975) * np.hypot(_jackknife_error(values), errors.get(name, 0)))
        for name, values in spread.items()
    }
    intervals = {"gap": (max(value["gap"] - margins["gap"], -1), min(value["gap"] + margins["gap"], 1))}
    for name, floor in floors.items():
        bias = (len(groups) - 1) * (by_runs[name].mean() - value[name])
        intervals[name] = _bound_interval(
            value[name], bias, floor, margins[name], max(intervals["gap"][0], 0)
        )
    return Uncertainty(floors, intervals, errors, estimates)
