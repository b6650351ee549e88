"""A design as a value: its two arrays, where its samples came from, and its checks."""

from __future__ import annotations

import functools
from collections.abc import MutableMapping
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Int, UInt8

from genbound_jax.support.arrays import ArrayInput, as_masks, as_numbers, is_traced, namespace


class Provenance(NamedTuple):
    """How a design's samples were drawn, which its indices alone do not show. A report repeats it.

    Attributes:
        pool_size: the number of samples that they were drawn from, or None if that is not known.
        included: the positions of the samples that were put into every supersample.
    """

    pool_size: int | None = None
    included: tuple[int, ...] = ()


_UNKNOWN = Provenance()
_GROUP_ARRAYS = ("training_samples", "units")


class _IndicesAndMasks(NamedTuple):
    indices: Int[np.ndarray, "k1 n 2"]
    masks: UInt8[np.ndarray, "k1 k2 n"]


class Design(_IndicesAndMasks):
    """k1 supersamples of n rows and 2 columns, and k2 masks for each. It is the pair (indices, masks).

    A run's random key comes from its place in the design. So a slice that does not start at the first
    supersample and mask reuses the keys of the first ones: give the sweep of such a slice another key.

    Attributes:
        indices: shape (k1, n, 2); the position in the data of each sample.
        masks: shape (k1, k2, n); the column of each row that trains.
        provenance: the pool's size and the included samples, which a report repeats. It is no part of the
            pair. `design._replace(masks=...)` keeps it; a design that you or JAX rebuild from the two arrays
            has it only as `Design(indices, masks, design.provenance)`.

    >>> design = Design(indices=np.array([[[7, 8], [9, 10]]]), masks=np.array([[[0, 1], [1, 0]]]))
    >>> design.train_indices.tolist()
    [[[7, 10], [8, 9]]]
    """

    provenance: Provenance = _UNKNOWN

    def __new__(cls, indices: ArrayInput, masks: ArrayInput, provenance: Provenance = _UNKNOWN) -> Self:
        design = super().__new__(cls, indices, masks)
        design.provenance = provenance
        return design

    def _replace(self, **changes: ArrayInput) -> Self:  # type: ignore[override]
        fields = self._asdict() | {"provenance": self.provenance}
        return type(self)(**fields | changes)

    __replace__ = _replace

    @property
    def per_group(self) -> int | None:
        """How many samples each group gives to a training set, or None without groups."""
        return None

    @property
    def training_samples(self) -> Int[np.ndarray, "k1 n 2 per_group"]:
        """The samples that train if a place is chosen, with shape (k1, n, 2, per_group or 1).

        The first of them is the one in `indices`, on which losses are taken.
        """
        return self.indices[..., None]

    @property
    def units(self) -> Int[np.ndarray, "k1 n 2"]:
        """What was drawn independently at each place, as the number of its group, or else its sample."""
        return self.indices

    def _half(self, if_zero: int) -> Int[np.ndarray, "k1 k2 size"]:
        samples = self.training_samples[:, None]
        xp = namespace(samples, self.masks)
        chosen = xp.where(self.masks[..., None], samples[..., 1 - if_zero, :], samples[..., if_zero, :])
        return chosen.reshape(*chosen.shape[:2], -1)

    @property
    def train_indices(self) -> Int[np.ndarray, "k1 k2 size"]:
        """The samples that each run trains on, with shape (k1, k2, n), or n x per_group in place of n."""
        return self._half(if_zero=0)

    @property
    def test_indices(self) -> Int[np.ndarray, "k1 k2 size"]:
        """The samples that each run holds out, with the same shape."""
        return self._half(if_zero=1)


class GroupedDesign(Design):
    """A design whose places hold groups. `indices` are the samples that stand for them.

    It is a pair too, but as a pytree it has all four arrays, so that `jit` and `vmap` keep the groups.
    """

    _training_samples: Int[np.ndarray, "k1 n 2 per_group"]
    _units: Int[np.ndarray, "k1 n 2"]

    def __new__(
        cls,
        indices: ArrayInput,
        masks: ArrayInput,
        training_samples: ArrayInput,
        units: ArrayInput,
        provenance: Provenance = _UNKNOWN,
    ) -> Self:
        _register_grouped_design()
        design = super().__new__(cls, indices, masks, provenance)
        design._training_samples = training_samples
        design._units = units
        return design

    def _asdict(self) -> dict[str, np.ndarray]:  # type: ignore[override]
        return super()._asdict() | {name: getattr(self, name) for name in _GROUP_ARRAYS}

    def __getnewargs__(self) -> tuple[np.ndarray, ...]:
        return tuple(self._asdict().values())

    @property
    def per_group(self) -> int:
        return self._training_samples.shape[-1]

    @property
    def training_samples(self) -> Int[np.ndarray, "k1 n 2 per_group"]:
        return self._training_samples

    @property
    def units(self) -> Int[np.ndarray, "k1 n 2"]:
        return self._units


@functools.cache
def _register_grouped_design() -> None:
    """It waits for the first such design, so that a job without groups never imports JAX."""
    import jax

    jax.tree_util.register_pytree_node(
        GroupedDesign,
        lambda design: (tuple(design._asdict().values()), None),
        lambda _, arrays: GroupedDesign(*arrays),
    )


def prefix(design: Design, k1: int, k2: int) -> Design:
    """The first k2 masks of the first k1 supersamples."""
    arrays = {name: array[:k1] for name, array in design._asdict().items()}
    arrays["masks"] = arrays["masks"][:, :k2]
    return design._replace(**arrays)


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
    return _checked_groups(checked) if isinstance(checked, GroupedDesign) else checked


def design_arrays(design: Design) -> dict[str, np.ndarray]:
    """A design by name, for a file: its arrays, and each field of its provenance that has a value."""
    known = {name: np.asarray(value) for name, value in design.provenance._asdict().items() if value}
    return design._asdict() | known


def pop_design(arrays: MutableMapping[str, np.ndarray]) -> Design:
    """Undoes `design_arrays`, and takes those arrays out of `arrays`. The design is not yet checked."""
    known = {}
    for name in arrays.keys() & set(Provenance._fields):
        stored = arrays.pop(name)
        axes = 1 if isinstance(getattr(_UNKNOWN, name), tuple) else 0
        if stored.dtype.kind not in "iu" or stored.ndim != axes:
            wanted = "a list of positions" if axes else "one whole number"
            raise ValueError(f"{name} must be {wanted}, but is {stored.dtype} with shape {stored.shape}.")
        known[name] = tuple(stored.tolist()) if axes else stored.item()
    provenance = Provenance(**known)  # type: ignore[arg-type]
    indices, masks = arrays.pop("indices"), arrays.pop("masks")
    if "training_samples" not in arrays:
        return Design(indices, masks, provenance)
    if "units" not in arrays:
        raise ValueError("A design with training_samples needs units too, the group at each of its places.")
    return GroupedDesign(indices, masks, arrays.pop("training_samples"), arrays.pop("units"), provenance)
