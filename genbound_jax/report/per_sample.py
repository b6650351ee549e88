"""What a report says of each single sample."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float, Int

from genbound_jax.report.tabular import TextTable, number_cell
from genbound_jax.support.arrays import check_count

if TYPE_CHECKING:
    import pandas

_TYPES = {"index": np.int64, "memorisation": float, "information": float, "runs": np.int64}
_ALL_SHOWN = 50


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Samples:
    """One entry for each sample that some run trained on and another held out, in the order of the data.

    Each figure is a mean over the tuples that start with the sample, and over the supersamples that hold it.

    Attributes:
        index: its position in the data. Where only masks were given, its place among the (k1, n, 2) samples.
        memorisation: its loss when held out, less its loss when trained on.
        information: what its loss reveals about whether it was trained on, in nats.
        runs: how many runs these come from.

    >>> samples = Samples(index=[4, 7], memorisation=[0.1, 0.9], information=[0.01, 0.5], runs=[40, 40])
    >>> samples.most_memorised(1).index.tolist()
    [7]
    """

    index: Int[np.ndarray, " samples"]
    memorisation: Float[np.ndarray, " samples"]
    information: Float[np.ndarray, " samples"]
    runs: Int[np.ndarray, " samples"]

    def __post_init__(self) -> None:
        for name, dtype in _TYPES.items():
            given = np.asarray(getattr(self, name))
            if given.ndim != 1 or len(given) != len(self.index):
                raise TypeError(f"its samples do not have one {name} each")
            values = given.astype(dtype, casting="same_kind" if given.size else "unsafe")
            values.flags.writeable = False
            object.__setattr__(self, name, values)

    def __len__(self) -> int:
        return len(self.index)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Samples) and all(
            map(np.array_equal, vars(self).values(), vars(other).values())
        )

    def most_memorised(self, count: int = 10) -> Samples:
        """The `count` samples of largest memorisation, largest first. Information decides ties."""
        check_count("count", count, 0)
        order = np.lexsort((-self.information, -self.memorisation))[:count]
        return Samples(**{name: values[order] for name, values in vars(self).items()})

    def to_frame(self) -> pandas.DataFrame:
        """A table with the other three as columns, indexed by `index`, so that it joins the data's own."""
        import pandas

        return pandas.DataFrame(vars(self)).set_index("index")

    def _table(self) -> TextTable:
        shown = self if len(self) <= _ALL_SHOWN else self.most_memorised()
        rows = [list(_TYPES)]
        for index, memorisation, information, runs in zip(*vars(shown).values(), strict=True):
            rows.append([str(index), number_cell(memorisation), number_cell(information), str(runs)])
        part = "" if shown is self else f"; the {len(shown)} most memorised"
        return TextTable(f"{len(self):,} samples{part}", rows)

    def __repr__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html()
