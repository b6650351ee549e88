"""Each row's losses in every single run, which tests of single samples need and count tables do not keep."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from genbound_jax.counting.source import Source
from genbound_jax.counting.tuples import Tile
from genbound_jax.support.arrays import AnyArray, namespace
from genbound_jax.support.scratch import allocate, release

# An infinite loss is cut to this, so that sums and their squares still fit in 32 bits.
_LARGEST = 1e12


class RunLineSums(NamedTuple):
    """Sums along each line of a tile, by run and role.

    Attributes:
        losses: of the losses, clipped to [0, 1].
        satisfied: of the tuples that are valid, for a risk over those.
        unclipped: of the losses as they are, if the range clips them.
    """

    losses: Float[AnyArray, "*devices lines runs 2"]
    satisfied: Float[AnyArray, "*devices lines runs 2"] | None
    unclipped: Float[AnyArray, "*devices lines runs 2"] | None


def sum_lines(
    losses: Shaped[AnyArray, "runs 2 lines width"],
    valid: Bool[AnyArray, "lines width"],
    satisfied: Bool[AnyArray, "runs 2 lines width"] | None,
    *,
    clips: bool = False,
) -> RunLineSums:
    """The sums of one tile. `clips` says that its losses may lie outside [0, 1]."""

    def along_lines(
        values: Shaped[AnyArray, "runs 2 lines width"], low: float = 0, high: float = 1
    ) -> Float[AnyArray, "lines runs 2"]:
        xp = namespace(values)
        clipped = values.astype(np.float32).clip(low, high)
        if xp is np:  # NumPy is slow to add up short lines in any other way.
            return np.einsum("rslw,lw->lrs", clipped, valid.astype(np.float32))
        return xp.moveaxis(xp.where(valid, clipped, 0).sum(-1), -1, 0)

    return RunLineSums(
        losses=along_lines(losses),
        satisfied=None if satisfied is None else along_lines(satisfied),
        unclipped=along_lines(losses, -_LARGEST, _LARGEST) if clips else None,
    )


def add_to_rows(
    totals: Float[np.ndarray, "n *rest"],
    rows: Int[AnyArray, " lines"],
    values: Shaped[AnyArray, "lines *rest"],
) -> None:
    """Adds each line's values to its row. `np.add.at` is quick only on flat arrays of one type."""
    row_size = totals[0].size
    places = row_size * np.asarray(rows, np.int64)[:, None] + np.arange(row_size)
    np.add.at(totals.reshape(-1), places.ravel(), np.asarray(values, totals.dtype).ravel())
    release(totals)


class RunLosses:
    """Adds up, for each row and run, the training and test losses of the tuples that start with the row."""

    def __init__(self, source: Source) -> None:
        shape = (source.n, source.k1, source.k2, 2)
        self._losses = allocate(shape, np.float32)
        self._satisfied = allocate(shape, np.float32) if source.validity else None
        self._unclipped = allocate(shape, np.float32) if source.loss_range.clip else None
        self._row_tuples = np.zeros(source.n, np.float32)

    def add(self, batch: Tile, sums: RunLineSums) -> None:
        """Adds the sums of one tile from each device."""
        used = batch.valid.any(-1)
        rows = batch.first[used]
        add_to_rows(self._row_tuples, rows, batch.valid.sum(-1)[used])
        for totals, by_line in zip((self._losses, self._satisfied, self._unclipped), sums, strict=True):
            if totals is not None and by_line is not None:
                add_to_rows(totals, rows, by_line[used])

    def means(
        self, rows: slice | Int[np.ndarray, " rows"], *, clipped: bool = True
    ) -> Float[np.ndarray, "rows k1 k2 2"]:
        """The mean training and test loss over the valid tuples of some rows. It is NaN without any."""
        counts = (
            self._row_tuples[rows, None, None, None] if self._satisfied is None else self._satisfied[rows]
        )
        sums = self._losses if clipped or self._unclipped is None else self._unclipped
        means = sums[rows] / np.where(counts > 0, counts, np.nan)
        release(sums)
        release(counts)
        return means
