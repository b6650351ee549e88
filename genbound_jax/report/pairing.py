"""What a report keeps so that it can be compared with another report of its design."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import numpy as np

from genbound_jax.support.records import Record


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pairing(Record):
    """What `compare` needs of a report. Mappings are by "test_risk", "gap" or the name of a bound.

    Attributes:
        masks: a digest of the masks.
        indices: a digest of the design's indices, if they were given.
        tables: how far the figure is from its mean in each supersample, group of runs and block of rows,
            along those three axes. The groups and the blocks depend on the masks alone.
        errors: the standard errors that the tables, or the changes, do not show.
        overlap: the overlap of supersamples that the intervals allow for.
        one_sample: how far one sample can move the risk of a supersample.
        changes: what reports of formats 2 and 3 have in place of the tables: how the figure moves when each
            group of supersamples is left out, or with k1 = 1 each group of masks.
    """

    masks: str
    indices: str | None = None
    tables: Mapping[str, tuple] | None = None
    errors: Mapping[str, float]
    overlap: float = 1.0
    one_sample: float = 0.0
    changes: Mapping[str, tuple[float, ...]] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        stored, axes = (self.changes or {}, 1) if self.tables is None else (self.tables, 3)
        try:
            values = np.array(list(stored.values()), float)
        except ValueError:  # They differ in their shapes, or are not numbers.
            values = np.zeros(())
        has_names = "gap" in stored and stored.keys() == self.errors.keys()
        has_shape = values.ndim == 1 + axes and min(values.shape[1:][-2:]) >= 2
        if not (has_names and has_shape and np.isfinite(values).all()):
            raise TypeError("its pairing is incomplete")
