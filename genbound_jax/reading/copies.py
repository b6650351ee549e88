"""Samples that stand more than once, exactly or up to rounding, and the note that says so.

Independent samples can be equal too, if their features take few values. What sets copies apart is that they
stand alone: where samples are equal by chance, still more of them are almost equal.
"""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from genbound_jax.reading.coordinates import WIDE, Coordinates, coordinates_of, row_codes
from genbound_jax.reading.labels import plain_array
from genbound_jax.reading.parts import count_samples, opened_parts
from genbound_jax.report import Note
from genbound_jax.support.arrays import ArrayInput

if TYPE_CHECKING:
    from jaxtyping import PyTree

# Fewer copies than this share of the samples move a gap too little to matter.
_SERIOUS_SHARE = 0.01
# A column with at most this many values is a category, or a scale of a few grades.
_FEW_VALUES = 20
# Two samples are almost equal if they are this many steps apart. A change of one-hot category takes two.
_NEAR_STEPS = 2.5
# Equal features are no sign of copies if they have different labels in more than this share of the cases.
_MIXED_LABELS = 0.25
# What may count as rounding, as a share of each column's spread, the coarsest first.
_TOLERANCES = (0.05, 5e-3, 1e-4, 1e-6)
_MOST_COPIES = 32
_SKETCH_WIDTH = 12
# In spreads: where a missing value is put, and beyond which all values are one.
_MISSING, _FAR = 1e3, 1e9
_PROBES, _BLOCK = 200, 2048


class Copies(NamedTuple):
    """What was found.

    Attributes:
        originals: for each sample, the position of the first one that it is a copy of, or else its own.
        notes: at most one, of the kind "duplicates" if the copies matter, and else "alike_samples".
    """

    originals: Int[np.ndarray, " samples"]
    notes: tuple[Note, ...]


def _joined(columns: list[Int[np.ndarray, " samples"]], size: int) -> Int[np.ndarray, " samples"]:
    """For each sample, the first one with the same code in every column."""
    return row_codes(np.column_stack(columns)) if columns else np.zeros(size, int)


def _evenly(positions: Int[np.ndarray, " count"], most: int) -> Int[np.ndarray, " some"]:
    return positions[:: len(positions) // most + 1]


def _spread(block: Float[np.ndarray, "samples columns"]) -> Float[np.ndarray, " columns"]:
    """Each column's interquartile range, or else its standard deviation. Wide blocks share one spread."""
    low, high = np.quantile(block, [0.25, 0.75], axis=0)
    spread = np.where(high > low, high - low, block.std(0))
    # A column that holds nothing but rounding must not count as much as the others.
    least = np.quantile(spread, 0.9) if block.shape[1] > WIDE else 1e-3 * np.median(spread)
    spread = np.maximum(spread, least)
    return np.where(spread > 0, spread, 1)


def _sketch(features: Coordinates, rows: Int[np.ndarray, " rows"]) -> Float[np.ndarray, "rows width"]:
    """Points whose distance is about the root mean square difference of their columns, in spreads."""
    rng = np.random.default_rng(0)
    sketch = np.zeros((len(rows), _SKETCH_WIDTH))
    for block in features.numbers:
        some = np.nan_to_num(block[_evenly(rows, _BLOCK)].astype(float), posinf=0, neginf=0)
        middle, spread = np.median(some, 0), _spread(some)
        directions = rng.normal(size=(block.shape[1], _SKETCH_WIDTH))
        for start in range(0, len(rows), _BLOCK):
            scaled = ((block[rows[start : start + _BLOCK]] - middle) / spread).clip(-_FAR, _FAR)
            sketch[start : start + _BLOCK] += np.nan_to_num(scaled, nan=_MISSING) @ directions
    columns = sum(block.shape[1] for block in features.numbers)
    return sketch / np.sqrt(columns * _SKETCH_WIDTH)


def _has_fractions(block: Shaped[np.ndarray, "samples columns"]) -> bool:
    some = block[_evenly(np.arange(len(block)), _PROBES)]
    return block.dtype.kind == "f" and bool((some != some.round())[np.isfinite(some)].any())


def _rounding_tolerance(points: Float[np.ndarray, "rows width"]) -> float | None:
    """The largest tolerance within which many points have a few others, with clearly fewer just beyond it."""
    probes = _evenly(np.arange(len(points)), np.clip(2**24 // len(points), _PROBES, 5 * _PROBES))
    radii = np.array(_TOLERANCES)[:, None] * [1, 4]
    counts = np.empty((len(probes), *radii.shape), int)
    squares = (points**2).sum(1)
    for place, probe in enumerate(probes):
        roughly = squares - points @ (2 * points[probe]) + squares[probe]  # Quick, but it loses digits.
        nearby = points[roughly <= 0.1 + 1e-12 * squares[probe]]
        distances = np.sort(np.linalg.norm(nearby - points[probe], axis=1))
        counts[place] = distances.searchsorted(radii, "right") - 1
    for tolerance, (within, around) in zip(_TOLERANCES, counts.transpose(1, 2, 0), strict=True):
        have_twins = within > 0
        are_few = have_twins.sum() >= 4 and within[have_twins].mean() <= min(_MOST_COPIES, len(points) / 10)
        if are_few and within.sum() > 3 * (around - within).sum():
            return tolerance
    return None


def _up_to_rounding(
    features: Coordinates, rows: Int[np.ndarray, " rows"], kinds: Int[np.ndarray, " rows"]
) -> Int[np.ndarray, " rows"]:
    """For each of these different rows, the first one of its kind that differs from it only by rounding."""
    if not any(map(_has_fractions, features.numbers)):
        return rows
    points = np.column_stack([_sketch(features, rows), kinds])
    tolerance = _rounding_tolerance(points)
    if tolerance is None:
        return rows
    from scipy.sparse import coo_array, csgraph
    from scipy.spatial import KDTree

    distances, neighbours = KDTree(points).query(points, _MOST_COPIES, distance_upper_bound=tolerance)
    are_close = np.isfinite(distances)
    ends = are_close.nonzero()[0], neighbours[are_close]
    edges = coo_array((np.ones(are_close.sum()), ends), shape=(len(rows), len(rows)))
    return rows[row_codes(csgraph.connected_components(edges, directed=False)[1])]


def _steps(column: Shaped[np.ndarray, " rows"]) -> Float[np.ndarray, " rows"]:
    """A column in steps: from value to value if rows often share one, or else of its least difference."""
    values, places = np.unique(np.nan_to_num(column.astype(float), posinf=0, neginf=0), return_inverse=True)
    if len(values) <= max(_FEW_VALUES, len(column) / 2):
        return places.astype(float)
    return values[places] / np.diff(values).min()


def _has_near_miss(
    features: Coordinates, rows: Int[np.ndarray, " rows"], probes: Int[np.ndarray, " probes"]
) -> Bool[np.ndarray, " probes"]:
    """Whether each probe, a place among these different rows, is almost equal to another of them."""
    near = [np.arange(len(rows)) for _ in probes]
    steps = [np.zeros(len(rows), np.float32) for _ in probes]

    def add(column: Shaped[np.ndarray, " rows"], change: float | None = None) -> None:
        for place, probe in enumerate(probes):
            apart = np.abs(column[near[place]] - column[probe])
            total = steps[place] + (apart if change is None else change * (apart > 0))
            near[place], steps[place] = near[place][total <= _NEAR_STEPS], total[total <= _NEAR_STEPS]

    for codes in features.codes:
        count = len(np.unique(codes))
        # A sentence or a path tells the rows apart by itself, and is seldom repeated. A category is not so.
        tells_rows_apart = count > max(_FEW_VALUES, len(rows) / 2, len(codes) / 12)
        add(codes[rows], 2 * _NEAR_STEPS if tells_rows_apart else 1)
    for block in features.numbers:
        # The columns that vary most rule out the most rows.
        variances = np.nan_to_num(block[_evenly(rows, _PROBES)].astype(float), posinf=0, neginf=0).var(0)
        for column in np.argsort(-variances):
            if max(map(len, near)) == 1:
                break
            add(_steps(block[rows, column]))
    return np.array([len(each) > 1 for each in near])


def _are_by_chance(
    features: Coordinates, same_features: Int[np.ndarray, " samples"], same: Int[np.ndarray, " samples"]
) -> bool:
    """Whether chance can explain the equal samples, or all but too few of them to matter."""
    rows, kinds, sizes = np.unique(same_features, return_inverse=True, return_counts=True)
    if len(rows) > _FEW_VALUES and np.ptp(sizes) > 0 and np.gcd.reduce(sizes) > 1:
        return False  # The whole table stands several times. Equal sizes could be a factorial experiment.
    labels_of_each = np.bincount(kinds[np.unique(same)])
    if len(rows) == 1 or (labels_of_each[sizes > 1] > 1).mean() > _MIXED_LABELS:
        return True
    repeats = sizes - labels_of_each
    repeated, any_rows = _evenly(np.flatnonzero(repeats), _PROBES), _evenly(np.arange(len(rows)), _PROBES)
    near_misses = _has_near_miss(features, rows, np.concatenate([repeated, any_rows]))
    standing_alone = repeats.sum() * np.average(~near_misses[: len(repeated)], weights=repeats[repeated])
    # Chance makes a sample almost equal to another more often than it makes it equal.
    by_chance = len(rows) * near_misses[len(repeated) :].mean()
    return bool(standing_alone - by_chance < _SERIOUS_SHARE * len(same))


def _count(originals: Int[np.ndarray, " samples"], groups: Int[np.ndarray, " samples"] | None) -> int:
    """How many samples repeat an earlier one. Copies within a group are never parted, and do not count."""
    if groups is None:
        return len(originals) - len(np.unique(originals))
    known = np.column_stack([originals, groups])[groups >= 0]
    return len(np.unique(known, axis=0)) - len(np.unique(known[:, 0]))


def _is_labels(part: ArrayInput, labels: Shaped[np.ndarray, "samples *tags"] | None) -> bool:
    """Whether a part of the data holds just these labels. Vectors may as well be a second view, and stay."""
    if labels is None or labels.size != len(labels):
        return False
    shape = (len(part),) if isinstance(part, list) and np.isscalar(part[0]) else getattr(part, "shape", ())
    if tuple(shape) != labels.shape:
        return False
    with contextlib.suppress(ValueError):
        return np.array_equal(plain_array(part, "data"), labels)
    return False


@np.errstate(all="ignore")  # Features may be as large or as small as floats get.
def find_copies(
    data: PyTree,
    labels: Shaped[np.ndarray, "samples *tags"] | None,
    groups: Int[np.ndarray, " samples"] | None = None,
    *,
    rounding: bool = True,
    passed_over: Bool[np.ndarray, " samples"] | None = None,
    harm: str = "A copy can be held out while its twin trains, which makes the gap look smaller.",
) -> Copies:
    """Looks for samples that stand twice, label and all. A column that only numbers the rows is passed over.

    Args:
        data: the samples, with or without their labels.
        labels: as an array, if there are any.
        groups: each sample's group, or -1 to leave the sample out.
        rounding: whether samples that differ only by rounding are copies too.
        passed_over: which samples are not taken for copies, whatever they equal.
        harm: the sentence that says why copies matter.

    >>> x = np.random.default_rng(0).normal(size=(50, 3)).repeat(2, axis=0)
    >>> find_copies(x, None).notes[0][:39], find_copies(x > 0, None).notes[0].kind
    ('50 of 100 samples repeat an earlier one', 'alike_samples')
    """
    size = count_samples(data)
    nothing = Copies(np.arange(size), ())
    if size < 2:
        return nothing
    try:
        features = coordinates_of(part for part in opened_parts(data) if not _is_labels(part, labels))
    except (TypeError, ValueError):  # A container that only its learner can read.
        return nothing
    if not features.numbers and not features.codes:
        return nothing

    apart = [] if passed_over is None else [np.where(passed_over, np.arange(size), -1)]
    # Labels with fractions are a regression's targets, which are rounded as the features are.
    targets = [] if labels is None else [labels.reshape(size, -1)]
    rounded = [block for block in targets if _has_fractions(block)]
    same_features = _joined([*map(row_codes, features.numbers), *features.codes, *apart], size)
    same = _joined([same_features, *map(row_codes, targets)], size)
    rows, places = np.unique(same, return_inverse=True)
    originals = same
    if rounding:
        kinds = _joined([*features.codes, *apart, *([] if rounded else map(row_codes, targets))], size)
        originals = _up_to_rounding(Coordinates(features.numbers + rounded, []), rows, kinds[rows])[places]

    count, exact = _count(originals, groups), _count(same, groups)
    if not count:
        return Copies(originals, ())
    finding = f"{count:,} of {size:,} samples repeat an earlier one"
    finding += "" if groups is None else " in another group"
    finding += "" if labels is None else ", label and all"
    finding += "." if count == exact else ", if rounding is set aside."
    least = _SERIOUS_SHARE * size
    if count - exact >= least or (exact >= least and not _are_by_chance(features, same_features, same)):
        remedy = "Remove the copies, or give each sample and its copies one value in `groups`."
        return Copies(originals, (Note(f"{finding} {harm} {remedy}", "duplicates"),))
    reason = "They are too few to matter." if count < least else "They may well be alike by chance."
    return Copies(originals, (Note(f"{finding} {reason}", "alike_samples"),))
