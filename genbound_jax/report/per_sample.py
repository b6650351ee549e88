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

# The share of false discoveries that is allowed among the samples which are called memorised.
FALSE_DISCOVERY_RATE = 0.05
_WHOLE_NUMBERS = ("index", "runs")
_PROBABILITIES = ("p_value", "q_value")
_ALL_SHOWN = 50


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Samples:
    """One entry for each sample that some run trained on and another held out, in the order of the data.

    A sample's loss is the mean over the tuples that start with it, and over the supersamples that hold it.
    Every attribute has shape (samples,). The last four are None in a report of format 1 or 2.

    Attributes:
        index: its position in the data. Where only masks were given, its place among the (k1, n, 2) samples.
        memorisation: its loss when held out, less its loss when trained on.
        information: what its loss reveals about whether it was trained on, in nats.
        runs: how many runs these come from.
        train_loss: its mean loss in the runs that trained on it.
        test_loss: its mean loss in the runs that held it out.
        p_value: of the one-sided test that training on it does not lower its loss.
        q_value: the p-value after Benjamini and Hochberg's correction for all samples of this report.

    >>> samples = Samples(index=[4, 7], memorisation=[0.1, 0.9], information=[0.01, 0.5], runs=[40, 40])
    >>> samples.most_memorised(1).index.tolist()
    [7]
    """

    index: Int[np.ndarray, " samples"]
    memorisation: Float[np.ndarray, " samples"]
    information: Float[np.ndarray, " samples"]
    runs: Int[np.ndarray, " samples"]
    train_loss: Float[np.ndarray, " samples"] | None = None
    test_loss: Float[np.ndarray, " samples"] | None = None
    p_value: Float[np.ndarray, " samples"] | None = None
    q_value: Float[np.ndarray, " samples"] | None = None

    def __post_init__(self) -> None:
        for name, column in self._columns().items():
            given = np.asarray(column)
            if given.ndim != 1 or len(given) != len(self.index):
                raise TypeError(f"its samples do not have one {name} each")
            dtype = np.int64 if name in _WHOLE_NUMBERS else np.float64
            values = given.astype(dtype, casting="same_kind" if given.size else "unsafe")
            values.flags.writeable = False
            object.__setattr__(self, name, values)

    def _columns(self) -> dict[str, np.ndarray]:
        return {name: column for name, column in vars(self).items() if column is not None}

    def __len__(self) -> int:
        return len(self.index)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Samples):
            return False
        return all(map(np.array_equal, vars(self).values(), vars(other).values()))

    def _ranking(self) -> Int[np.ndarray, " samples"]:
        return np.lexsort((-self.information, -self.memorisation))

    def _at(self, places: Int[np.ndarray, " count"]) -> Samples:
        return Samples(**{name: column[places] for name, column in self._columns().items()})

    def most_memorised(self, count: int = 10) -> Samples:
        """The samples of largest memorisation, largest first. Information decides ties.

        Even pure noise has a top of the list. `flagged` gives only the samples that chance does not explain.

        Args:
            count: how many samples to return.
        """
        check_count("count", count, 0)
        return self._at(self._ranking()[:count])

    def flagged(self, level: float = FALSE_DISCOVERY_RATE) -> Samples:
        """The samples whose memorisation is more than chance, the most memorised first.

        Args:
            level: the largest q-value, which is the expected share of false discoveries among them.
        """
        if self.q_value is None:
            raise ValueError("This report was stored without q-values. Estimate it again to get them.")
        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, such as 0.05, but is {level}.")
        ranking = self._ranking()
        return self._at(ranking[self.q_value[ranking] <= level])

    def to_frame(self) -> pandas.DataFrame:
        """A table with a column for each figure, indexed by `index`, so that it joins the data's own."""
        import pandas

        return pandas.DataFrame(self._columns()).set_index("index")

    def _table(self) -> TextTable:
        shown = self if len(self) <= _ALL_SHOWN else self.most_memorised()
        columns = shown._columns()
        cells = [[_cell(name, value) for value in column] for name, column in columns.items()]
        rows = [list(columns), *zip(*cells, strict=True)]
        part = "" if shown is self else f"; the {len(shown)} most memorised"
        return TextTable(f"{len(self):,} samples{part}", rows)

    def __repr__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html()


def _cell(name: str, value: float) -> str:
    if name in _WHOLE_NUMBERS:
        return str(value)
    return f"{value:.2g}" if name in _PROBABILITIES else number_cell(value)
