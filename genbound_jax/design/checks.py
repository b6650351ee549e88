"""Checking a design that a user put together or that a file held, and whether it has enough rows."""

from __future__ import annotations

from collections.abc import MutableMapping

import numpy as np
from jaxtyping import Int

from genbound_jax.design.supersamples import Design, Provenance, design_of
from genbound_jax.support.arrays import as_masks, as_numbers, is_traced


def _check_rows(indices: Int[np.ndarray, "k1 n 2"]) -> None:
    """Refuses a row that would train on the very sample that it holds out."""
    repeated = np.argwhere(indices[..., 0] == indices[..., 1])
    if len(repeated):
        supersample, row = repeated[0]
        raise ValueError(
            f"A row of a design needs two different samples, one to train on and one to hold out, but "
            f"{len(repeated):,} of its rows have one sample twice, such as sample "
            f"{indices[supersample, row, 0]} in row {row} of supersample {supersample}. Draw the indices "
            "without replacement, as gb.draw_design does."
        )


def _checked_groups(design: Design) -> Design:
    """Refuses groups that do not belong to the design's checked `indices`."""
    samples = as_numbers(design.training_samples, "design.training_samples")
    units = as_numbers(design.units, "design.units")
    fits = samples.shape[:-1] == units.shape == design.indices.shape and samples.size > 0
    fits = fits and samples.dtype.kind in "iu" and units.dtype.kind in "iu"
    if fits and not is_traced(samples, units, design.indices):
        ordered = np.sort(units.reshape(len(units), -1))
        are_distinct = bool((ordered[:, 1:] != ordered[:, :-1]).all())
        fits = are_distinct and np.array_equal(samples[..., 0], design.indices)
    if not fits:
        raise ValueError(
            "In a design of groups, `training_samples[..., 0]` must equal `indices`, and `units` must name a "
            "different group for each of a supersample's indices. Change all three alike, or draw the design "
            "again."
        )
    return design._replace(training_samples=samples, units=units)


def _checked_base(design: Design) -> Design:
    """Refuses a base that does not belong to the design's checked rows."""
    (k1, rows, _), per_group = design.indices.shape, design.per_group or 1
    base = as_numbers(design.base, "design.base")
    if base.dtype.kind not in "iu" or base.ndim != 2 or len(base) != k1 or base.shape[1] % per_group:
        raise ValueError(
            f"The base of a design needs a list of positions for each of its {k1} supersamples, but is "
            f"{base.dtype} with shape {base.shape}. For fewer supersamples, draw it again with a smaller k1."
        )
    n = rows + base.shape[1] // per_group
    in_turn = np.tile(np.arange(n, dtype=np.int32), (k1, 1))
    order = as_numbers(design._asdict().get("order", in_turn), "The order of the design")
    fits = order.shape == (k1, n) and order.dtype.kind in "iu"
    if not fits or not (is_traced(order) or np.array_equal(np.sort(order), in_turn)):
        raise ValueError(
            f"The design's `order` must arrange its {rows} rows and its base into a training set of {n}. "
            "Leave the rows of a design with a base as they are, or draw it again."
        )
    if not is_traced(base, design.training_samples):
        for number, places in enumerate(design.training_samples):
            if len(both := np.intersect1d(places, base[number])):
                raise ValueError(
                    f"Sample {both[0]} is in a row of supersample {number} and in its base, so it would "
                    "train while it is held out. Draw the design again."
                )
    return design._replace(base=base, order=order)


def checked_design(design: Design) -> Design:
    """A design that users may have put together themselves, in the usual types."""
    masks = as_masks(design.masks)
    indices = as_numbers(design.indices, "design.indices")
    if masks.ndim != 3 or indices.shape != (len(masks), masks.shape[2], 2) or indices.dtype.kind not in "iu":
        raise ValueError(
            f"A design needs integer indices (k1, n, 2) and masks (k1, k2, n), but has {indices.shape} and "
            f"{masks.shape}."
        )
    if not is_traced(indices):
        _check_rows(indices)
    checked = design._replace(indices=indices, masks=masks.astype(np.uint8))
    if "training_samples" in checked._asdict():
        checked = _checked_groups(checked)
    return _checked_base(checked) if "base" in checked._asdict() else checked


def n_for_rows(design: Design, rows: int) -> str:
    """A sentence that says which n would give a design so many rows.

    >>> import genbound_jax as gb
    >>> n_for_rows(gb.draw_design(0, pool_size=100, n=0.9), 25)
    'Use n of at most 75.'
    """
    has_base = design.n > design.row_count
    known_pool = None if design.per_group else design.provenance.pool_size
    pool = design.n + design.row_count if has_base else known_pool
    if pool is not None and pool < 2 * rows:
        unit = "groups" if design.per_group else "samples"
        return f"That takes at least {2 * rows:,} {unit}, and the pool has {pool:,}."
    if pool is not None and has_base:
        return f"Use n of at most {pool - rows:,}."
    return f"Use n of at least {rows:,}."


def check_tuples_fit(design: Design, m: int) -> None:
    """Refuses tuples of more rows than a design has."""
    if m > design.row_count:
        raise ValueError(
            f"A tuple of m = {m} needs {m} distinct rows, but n = {design.n:,} gives {design.row_count:,}. "
            f"{n_for_rows(design, m)} Or lower m."
        )


def design_arrays(design: Design) -> dict[str, np.ndarray]:
    """A design by name, for a file: its arrays, and each field of its provenance that has a value."""
    known = {name: np.asarray(value) for name, value in design.provenance._asdict().items() if value}
    return design._asdict() | known


def pop_design(arrays: MutableMapping[str, np.ndarray]) -> Design:
    """Undoes `design_arrays`, and takes those arrays out of `arrays`. The design is not yet checked."""
    known = {}
    for name in arrays.keys() & set(Provenance._fields):
        stored = arrays.pop(name)
        axes = 1 if isinstance(getattr(Provenance(), name), tuple) else 0
        if stored.dtype.kind not in "iu" or stored.ndim != axes:
            wanted = "a list of positions" if axes else "one whole number"
            raise ValueError(f"{name} must be {wanted}, but is {stored.dtype} with shape {stored.shape}.")
        known[name] = tuple(stored.tolist()) if axes else stored.item()
    provenance = Provenance(**known)  # type: ignore[arg-type]
    indices, masks = arrays.pop("indices"), arrays.pop("masks")
    if "training_samples" in arrays and "units" not in arrays:
        raise ValueError("A design with training_samples needs units too, the group at each of its places.")
    further: dict[str, np.ndarray] = {}
    for leading, following in (("training_samples", "units"), ("base", "order")):
        if leading in arrays:
            further |= {name: arrays.pop(name) for name in (leading, following) if name in arrays}
    return design_of(indices, masks, provenance, **further)
