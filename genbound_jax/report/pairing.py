"""What a report keeps so that it can be compared with another report of its design."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from genbound_jax.support.records import Record


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pairing(Record):
    """What `compare` needs of a report. Mappings are by "test_risk", "gap" or the name of a core bound.

    Attributes:
        masks: a digest of the masks.
        indices: a digest of the design's indices, if they were given.
        changes: how the gap and each limit move when each group of supersamples is left out, or with
            k1 = 1 each group of masks. The groups depend on the masks alone.
        errors: the standard errors that those changes do not show, from sampling tuples and from the fit.
    """

    masks: str
    indices: str | None = None
    changes: Mapping[str, tuple[float, ...]]
    errors: Mapping[str, float]

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.changes.keys() != self.errors.keys() or len(set(map(len, self.changes.values()))) != 1:
            raise TypeError("its pairing is incomplete")
