"""A design as a value: its arrays, where its samples came from, and what each of its runs sees."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Int, UInt8

from genbound_jax.support.arrays import ArrayInput, namespace


class Provenance(NamedTuple):
    """How a design's samples were drawn, which its indices alone do not show. A report repeats it.

    Attributes:
        pool_size: the number of samples that they were drawn from, or None if that is not known.
        included: the positions of the samples that were put into every supersample.
    """

    pool_size: int | None = None
    included: tuple[int, ...] = ()


_UNKNOWN = Provenance()
# The arrays that a design may have beside its indices and masks. Each has the supersamples on its first axis.
_FURTHER_ARRAYS = ("training_samples", "units", "base", "order")


class RunSamples(NamedTuple):
    """The positions in the data of what one run sees.

    Attributes:
        train: the samples that it trains on, in their order. They include the base.
        held_out: those of the rows' other column.
        measured: those that it gives outputs for: both columns of each row in turn.
    """

    train: Int[np.ndarray, "*runs n*per_group"]
    held_out: Int[np.ndarray, "*runs rows*per_group"]
    measured: Int[np.ndarray, "*runs rows*2"]


class _IndicesAndMasks(NamedTuple):
    indices: Int[np.ndarray, "k1 rows 2"]
    masks: UInt8[np.ndarray, "k1 k2 rows"]


class Design(_IndicesAndMasks):
    """k1 supersamples with 2 columns, and k2 masks for each. It is the pair (indices, masks).

    Up to half of the pool, a supersample has n rows, and a run trains on one sample of each. For a larger n
    there are fewer rows, and a `base` of further samples trains in every run of the supersample.

    A run's random key comes from its place in the design. So a slice that does not start at the first
    supersample and mask reuses the keys of the first ones: give the sweep of such a slice another key.

    `design._replace(masks=...)` keeps all else that a design has. `Design(indices, masks)` has no base and
    no groups, and does not know its pool.

    Attributes:
        indices: shape (k1, rows, 2); the position in the data of each sample.
        masks: shape (k1, k2, rows); the column of each row that trains.
        provenance: the pool's size and the included samples, which a report repeats. JAX does not keep it.

    >>> design = Design(indices=np.array([[[7, 8], [9, 10]]]), masks=np.array([[[0, 1], [1, 0]]]))
    >>> design.train_indices.tolist()
    [[[7, 10], [8, 9]]]
    """

    provenance: Provenance = _UNKNOWN
    _further: Mapping[str, np.ndarray] = MappingProxyType({})

    def __new__(cls, indices: ArrayInput, masks: ArrayInput, provenance: Provenance = _UNKNOWN) -> Self:
        design = super().__new__(cls, indices, masks)
        design.provenance = provenance
        return design

    def _asdict(self) -> dict[str, np.ndarray]:
        return {**super()._asdict(), **self._further}

    def _replace(self, **changes: ArrayInput) -> Design:  # type: ignore[override]
        fields: dict[str, ArrayInput] = {**self._asdict(), "provenance": self.provenance, **changes}
        return design_of(**fields)

    __replace__ = _replace

    @property
    def row_count(self) -> int:
        """The number of rows in a supersample. Only their samples are masked and measured."""
        return self.masks.shape[-1]

    @property
    def n(self) -> int:
        """The size of a training set, in groups if there are any."""
        return self.row_count + self.base.shape[-1] // (self.per_group or 1)

    @property
    def per_group(self) -> int | None:
        """How many samples each group gives to a training set, or None without groups."""
        return self.training_samples.shape[-1] if "training_samples" in self._further else None

    @property
    def base(self) -> Int[np.ndarray, "k1 size"]:
        """The samples that train in every run of a supersample, with shape (k1, n - rows).

        It is empty if n is at most half of the pool. With groups it has `per_group` samples of each in turn.
        """
        return self._further.get("base", np.empty((*np.shape(self.indices)[:-2], 0), np.int32))

    @property
    def training_samples(self) -> Int[np.ndarray, "k1 rows 2 per_group"]:
        """The samples that train if a row's column is chosen, with shape (k1, rows, 2, per_group or 1).

        The first of them is the one in `indices`, on which losses are taken.
        """
        return self._further.get("training_samples", self.indices[..., None])

    @property
    def units(self) -> Int[np.ndarray, "k1 rows 2"]:
        """What was drawn independently at each place, as the number of its group, or else its sample."""
        return self._further.get("units", self.indices)

    @property
    def used_samples(self) -> Int[np.ndarray, "k1 used"]:
        """All samples that the runs of each supersample see: those of its rows, and then its base."""
        of_rows = self.training_samples.reshape(len(self.indices), -1)
        if not self.base.size:
            return of_rows
        return namespace(of_rows, self.base).concatenate([of_rows, self.base], -1)

    def samples_of(
        self, supersample: int | Int[np.ndarray, "*runs"], mask: int | Int[np.ndarray, "*runs"]
    ) -> RunSamples:
        """What one run sees, or each of an array of runs.

        Args:
            supersample: the number of its supersample.
            mask: the number of its mask there.
        """
        xp = namespace(*self._asdict().values())
        places = self.training_samples[supersample]
        first_trains = self.masks[supersample, mask][..., None] == 0
        train = xp.where(first_trains, places[..., 0, :], places[..., 1, :])
        held_out = xp.where(first_trains, places[..., 1, :], places[..., 0, :])
        runs, per_group = train.shape[:-2], train.shape[-1]
        if self.base.size:
            base = self.base[supersample].reshape(*runs, -1, per_group)
            order = self._further["order"][supersample][..., None]
            train = xp.take_along_axis(xp.concatenate([train, base], -2), order, -2)
        return RunSamples(*(each.reshape(*runs, -1) for each in (train, held_out, places[..., 0])))

    @property
    def train_indices(self) -> Int[np.ndarray, "k1 k2 size"]:
        """The samples that each run trains on, with shape (k1, k2, n), or n x per_group in place of n."""
        return self.samples_of(*np.indices(self.masks.shape[:2])).train

    @property
    def test_indices(self) -> Int[np.ndarray, "k1 k2 size"]:
        """The samples of the rows that each run holds out, with shape (k1, k2, rows), or rows x per_group."""
        without_base = self._replace(base=self.base[:, :0])
        return without_base.samples_of(*np.indices(self.masks.shape[:2])).held_out


class _WiderDesign(Design):
    """A design with groups or a base. As a pytree it has all its arrays, so `jit` and `vmap` keep them."""

    def __setstate__(self, state: Mapping[str, object]) -> None:
        _register_wider_design()
        vars(self).update(state)


@functools.cache
def _register_wider_design() -> None:
    """It waits for the first such design, so that a job which needs none never imports JAX."""
    import jax

    kind: type[Design] = _WiderDesign
    jax.tree_util.register_pytree_node(
        kind,
        lambda design: (tuple(design._asdict().values()), tuple(design._asdict())),
        lambda names, arrays: design_of(**dict(zip(names, arrays, strict=True))),
    )


def design_of(
    indices: ArrayInput, masks: ArrayInput, provenance: Provenance = _UNKNOWN, **further: ArrayInput
) -> Design:
    """A design from its arrays by name.

    Args:
        further: with groups, `training_samples` and `units`. With a base, `base` and `order`. The latter has
            shape (k1, n), and arranges the rows and then the base into the order of the training set.
    """
    if unknown := further.keys() - set(_FURTHER_ARRAYS):
        raise ValueError(f"A design has no array called {min(unknown)}. Change its `indices` or `masks`.")
    if not further:
        return Design(indices, masks, provenance)
    _register_wider_design()
    design = _WiderDesign(indices, masks, provenance)
    design._further = {name: further[name] for name in _FURTHER_ARRAYS if name in further}
    return design


def prefix(design: Design, k1: int, k2: int) -> Design:
    """The first k2 masks of the first k1 supersamples."""
    arrays = {name: array[:k1] for name, array in design._asdict().items()}
    arrays["masks"] = arrays["masks"][:, :k2]
    return design._replace(**arrays)


def complementary_runs(masks: Bool[np.ndarray, "k2 n"]) -> Int[np.ndarray, "pairs 2"]:
    """The pairs among one supersample's runs, which may come in any order. No run is in two pairs."""
    waiting: dict[bytes, list[int]] = {}
    pairs = []
    for run, mask in enumerate(masks):
        if partners := waiting.get((~mask).tobytes()):
            pairs.append((partners.pop(), run))
        else:
            waiting.setdefault(mask.tobytes(), []).append(run)
    return np.array(pairs, int).reshape(-1, 2)


def antithetic_pairs(masks: Bool[np.ndarray, "k1 k2 n"]) -> Int[np.ndarray, "k1 pairs 2"] | None:
    """The pairs of every supersample, or None unless every run has a partner."""
    pairs = [complementary_runs(supersample) for supersample in masks]
    is_complete = all(each.size == masks.shape[1] for each in pairs)
    return np.array(pairs) if is_complete else None
