"""A design as a value: its two arrays, where its samples came from, and its checks."""

from __future__ import annotations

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
    def train_indices(self) -> Int[np.ndarray, "k1 k2 n"]:
        """The samples that each run trains on, with shape (k1, k2, n)."""
        return namespace(*self).where(self.masks, self.indices[:, None, :, 1], self.indices[:, None, :, 0])

    @property
    def test_indices(self) -> Int[np.ndarray, "k1 k2 n"]:
        """The samples that each run holds out, with shape (k1, k2, n)."""
        return namespace(*self).where(self.masks, self.indices[:, None, :, 0], self.indices[:, None, :, 1])


def prefix(design: Design, k1: int, k2: int) -> Design:
    """The first k2 masks of the first k1 supersamples."""
    return design._replace(indices=design.indices[:k1], masks=design.masks[:k1, :k2])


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
    return design._replace(indices=indices, masks=masks.astype(np.uint8))


def design_arrays(design: Design) -> dict[str, np.ndarray]:
    """A design by name, for a file: its two arrays, and each field of its provenance that has a value."""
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
    return Design(arrays.pop("indices"), arrays.pop("masks"), Provenance(**known))  # type: ignore[arg-type]
