"""The store of a design's runs: it says which are missing, takes finished ones, and reads them back.

Here the runs are in memory, and `folder_store.py` keeps them on disk. This module does not import JAX.
"""

from __future__ import annotations

import abc
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Bool, Int, Shaped

from genbound_jax.design import Design
from genbound_jax.report import Note
from genbound_jax.storage.files import Arrays
from genbound_jax.support.arrays import is_text
from genbound_jax.support.scratch import MAX_ARRAY_BYTES, allocate, release

if TYPE_CHECKING:
    from jax import ShapeDtypeStruct

# The supersample and the mask of a run, and of each of some runs.
RunPlace = tuple[int, int]
RunPlaces = Int[np.ndarray, "runs 2"]
# By name, the shape of each array of one run, and whether it holds text or numbers.
ArrayShapes = dict[str, tuple[tuple[int, ...], str]]
_EMBEDDINGS = ("outputs.transform", "outputs.embeddings")


def _widened(array: Shaped[np.ndarray, "*lead own"], width: int) -> Shaped[np.ndarray, "*lead width"]:
    """Embeddings with more columns, of zeros. Those change no product, cosine or distance."""
    if array.shape[-1] == width:
        return array
    wide = allocate((*array.shape[:-1], width), array.dtype)
    wide[..., : array.shape[-1]] = array
    return wide


def check_room(design: Design, one_run: Mapping[str, np.ndarray | ShapeDtypeStruct]) -> None:
    """Refuses a design whose runs, if each gives such arrays, would make one array too large to read."""
    runs = design.masks[..., 0].size
    for name, array in one_run.items():
        size = runs * math.prod(array.shape) * array.dtype.itemsize
        if size > MAX_ARRAY_BYTES:
            raise ValueError(
                f"One run's {name} has shape {array.shape}, so {runs:,} runs would take {size / 2**30:,.0f} "
                "GiB, which passes the limit of 256 GiB for one array. Use fewer runs, or let `predict` "
                "return less, such as each sample's label or loss in place of its logits."
            )


class Store(abc.ABC):
    """The outputs of the runs of a design.

    Attributes:
        on_disk: whether all hosts see what one of them adds.
        method: the method of an estimator that gave the array `outputs`, if one did.
        notes: what a report should say of these runs.
    """

    design: Design
    on_disk: bool
    method: str | None
    notes: tuple[Note, ...] = ()

    @abc.abstractmethod
    def finished(self) -> Bool[np.ndarray, "k1 k2"]:
        """Which runs it holds."""

    @abc.abstractmethod
    def add(self, runs: RunPlaces, arrays: Arrays) -> None:
        """Takes arrays that have these runs on their first axis."""

    @abc.abstractmethod
    def read(self) -> Arrays:
        """Every array, with shape (k1, k2, ...). Large ones lie in temporary files."""

    @abc.abstractmethod
    def read_run(self, run: RunPlace) -> Arrays:
        """The arrays of one run. There are none if it is not finished."""

    def keep_files(self, files: Mapping[str, str]) -> None:  # noqa: B027
        """Takes the digests of files that runs have read. Only a folder outlives them."""

    def missing(self) -> RunPlaces:
        """The runs that are still to train."""
        return np.argwhere(~self.finished())

    def has_own_width(self, name: str, run_axes: int) -> bool:
        """Whether an array with so many axes in one run is embeddings, whose width a learner may learn."""
        is_embedding = name in _EMBEDDINGS or (name, self.method) == ("outputs", "transform")
        return is_embedding and run_axes == 3  # The axes are (n, 2, width).

    def layout(self, arrays: Arrays, lead: int) -> ArrayShapes:
        """What all runs must have in common: each array's shape after its `lead` axes, and its kind."""
        found = {}
        for name, array in arrays.items():
            shape = array.shape[lead:]
            fixed = shape[:-1] if self.has_own_width(name, len(shape)) else shape
            found[name] = fixed, "text" if is_text(array) else "numbers"
        return found

    def equally_wide(self, runs: Sequence[Arrays]) -> list[Arrays]:
        """The arrays of some single runs, with their embeddings padded to one width."""
        shared = [name for name in runs[0] if all(name in run for run in runs)]
        padded = [name for name in shared if self.has_own_width(name, runs[0][name].ndim)]
        widths = {name: max(run[name].shape[-1] for run in runs) for name in padded}
        return [run | {name: _widened(run[name], width) for name, width in widths.items()} for run in runs]


class MemoryStore(Store):
    """Runs that last as long as the process. So many stores as are `sharing` the memory take a part each."""

    on_disk = False

    def __init__(self, design: Design, method: str | None = None, sharing: int = 1) -> None:
        self.design, self.method, self._sharing = design, method, sharing
        self._finished = np.zeros(design.masks.shape[:2], bool)
        self._arrays: Arrays = {}

    def finished(self) -> Bool[np.ndarray, "k1 k2"]:
        return self._finished

    def add(self, runs: RunPlaces, arrays: Arrays) -> None:
        places = tuple(runs.T)
        for name, array in arrays.items():
            whole = self._arrays.get(name)
            if whole is None:
                whole = allocate((*self._finished.shape, *array.shape[1:]), array.dtype, self._sharing)
            if self.has_own_width(name, array.ndim - 1):
                width = max(array.shape[-1], whole.shape[-1])
                array, whole = _widened(array, width), _widened(whole, width)
            wide_enough = np.promote_types(whole.dtype, array.dtype)
            whole = self._arrays[name] = whole.astype(wide_enough, copy=False)
            whole[places] = array
            release(whole)
        self._finished[places] = True

    def read(self) -> Arrays:
        return self._arrays

    def read_run(self, run: RunPlace) -> Arrays:
        return {name: array[run] for name, array in self._arrays.items() if self._finished[run]}
