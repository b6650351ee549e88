"""What a report says of each single sample."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal

import numpy as np
from jaxtyping import Float, Int

from genbound_jax.report.tabular import PrintedAsTable, TextTable, number_cell
from genbound_jax.support.arrays import check_count

if TYPE_CHECKING:
    import pandas

# The share of false discoveries that is allowed among the samples which are called memorised.
FALSE_DISCOVERY_RATE = 0.05
# The fields that have an entry for each sample.
SCORES = ("index", "memorisation", "information", "runs", "train_loss", "test_loss", "p_value", "q_value")
_WHOLE_NUMBERS = ("index", "runs")
_PROBABILITIES = ("p_value", "q_value")
_ALL_SHOWN = 50
_DESCRIPTION_WIDTH = 60
# The mirror statistic flags this many samples or more, or none.
LEAST_MIRRORED = round(1 / FALSE_DISCOVERY_RATE)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Samples(PrintedAsTable):
    """One entry for each sample that some run trained on and another held out, in the order of the data.

    A sample's loss is the mean over the tuples that start with it, and over the supersamples that hold it.
    Each array has shape (samples,). What a report of an earlier format did not store is None.

    With antithetic masks, a p-value comes from the exact sign test for a 0/1 loss of one sample, and else
    from a bound on the self-normalised sum of the pairs' differences (Bentkus and Dzindzalieta, 2015). Other
    designs use Fisher's exact test, after splitting a real-valued loss in two. Holding a sample out also
    trains the other sample of its row, which alone can move its loss. So the p-value is at least the rank of
    the sample's own effect among those of 32 other rows' mask bits, unless there are at most 10 rows and it
    exceeds them all. The q-values of "mirror" do not come from the p-values, and are often smaller.

    At m > 1 a sample is tested with the same partners in both roles, so that it is not flagged for their
    sake. Losses that were stored by role have no such tuples. For those, the partners' share of the mean gap
    is subtracted, and a flag says only that the sample's tuples have a larger gap than that.

    If runs without pairs differ in size, the tests compare only runs of nearly equal size. If size also
    moves the mean loss, the memorisation is corrected for it. The gap and the bounds are not, as a note says.

    Attributes:
        index: its position in the data. Where only masks were given, its place among the (k1, n, 2) samples.
        memorisation: its loss when held out, less its loss when trained on.
        information: what its loss reveals about whether it was trained on, in nats.
        runs: how many runs these come from.
        train_loss: its mean loss in the runs that trained on it.
        test_loss: its mean loss in the runs that held it out.
        p_value: of the one-sided test that training on it does not lower its loss.
        q_value: the least false discovery rate, among all samples of this report, at which it is flagged.
        method: where the q-values come from. "tests" corrects the p-values for their number. "mirror" is for
            runs that are too few for that: it counts the samples that look as much memorised the wrong way.
        runs_needed: with "mirror", about how many runs of each sample would let the tests flag a single one.
        descriptions: a text for some of the samples, by `index`, if a study was asked to show them.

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
    method: Literal["tests", "mirror"] | None = None
    runs_needed: int | None = None
    descriptions: Mapping[int, str] | None = None

    def __post_init__(self) -> None:
        if self.method not in (None, "tests", "mirror") or not isinstance(self.runs_needed, int | None):
            raise TypeError("its samples have an unknown method")
        if self.descriptions is not None:  # JSON turns the keys into text.
            by_index = {int(index): str(text) for index, text in self.descriptions.items()}
            object.__setattr__(self, "descriptions", by_index)
        for name, column in self._columns().items():
            given = np.asarray(column)
            if given.ndim != 1 or len(given) != len(self.index):
                raise TypeError(f"its samples do not have one {name} each")
            dtype = np.int64 if name in _WHOLE_NUMBERS else np.float64
            values = given.astype(dtype, casting="same_kind" if given.size else "unsafe")
            values.flags.writeable = False
            object.__setattr__(self, name, values)

    def _columns(self) -> dict[str, np.ndarray]:
        return {name: getattr(self, name) for name in SCORES if getattr(self, name) is not None}

    def __len__(self) -> int:
        return len(self.index)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Samples):
            return False
        return all(map(np.array_equal, vars(self).values(), vars(other).values()))

    def _ranking(self) -> Int[np.ndarray, " samples"]:
        return np.lexsort((-self.information, -self.memorisation))

    def _at(self, places: Int[np.ndarray, " count"]) -> Samples:
        return dataclasses.replace(self, **{name: column[places] for name, column in self._columns().items()})

    def most_memorised(self, count: int = 10) -> Samples:
        """The samples of largest memorisation, largest first. Information decides ties.

        Even pure noise has a top of the list. `flagged` gives only the samples that chance does not explain.

        Args:
            count: how many samples to return.
        """
        check_count("count", count, 0)
        return self._at(self._ranking()[:count])

    def flagged(self, level: float = FALSE_DISCOVERY_RATE, *, at_least: float | None = None) -> Samples:
        """The samples whose memorisation is more than chance, the most memorised first.

        Args:
            level: the largest q-value, which is the expected share of false discoveries among them.
            at_least: keeps only those with so much memorisation, in the units of the loss. A real-valued loss
                often shows that nearly every sample is memorised a little.
        """
        if self.q_value is None:
            raise ValueError("This report was stored without q-values. Estimate it again to get them.")
        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, such as 0.05, but is {level}.")
        passes = self.q_value <= level
        if at_least is not None:
            if not isinstance(at_least, numbers.Real) or math.isnan(at_least):
                raise ValueError(f"at_least must be a memorisation, such as 0.5, but is {at_least!r:.60}.")
            passes &= self.memorisation >= at_least
        ranking = self._ranking()
        return self._at(ranking[passes[ranking]])

    def summary(self) -> str:
        """In words: how much the most memorised samples stand out, and how many are more than chance."""
        if not len(self):
            return "No sample was both trained on and held out, so none could be examined."
        return f"{self._standing_out()} {self._verdict()}"

    def _standing_out(self) -> str:
        """The top of the ranking beside the bulk, with no claim that it is more than chance."""
        largest = self.memorisation.max()
        median, ninth_decile = np.quantile(self.memorisation, [0.5, 0.9], method="lower")
        if largest == self.memorisation.min():
            return f"Every sample has a memorisation of {largest:.3g}."
        upper_half = int((self.memorisation >= (median + largest) / 2).sum())
        bulk = f"against a median of {median:.3g}, and 90% of the samples have at most {ninth_decile:.3g}"
        if not 1 < upper_half <= len(self) / 10:
            return f"The largest memorisation is {largest:.3g}, {bulk}."
        least = np.sort(self.memorisation)[-upper_half]
        span = f"{largest:.3g}" if f"{least:.3g}" == f"{largest:.3g}" else f"{least:.3g} to {largest:.3g}"
        return f"The {upper_half:,} most memorised samples have a memorisation of {span}, {bulk}."

    def _verdict(self) -> str:
        if self.q_value is None:
            return "This report was stored without tests of single samples, so its ranking may be chance."
        flagged = len(self.flagged())
        if not flagged and self.method == "mirror":
            return self._too_few_runs()
        count = f"{flagged:,}" if flagged else "None"
        verb = "are" if flagged > 1 else "is"
        found = (
            f"{count} of the {len(self):,} examined samples {verb} memorised beyond chance "
            f"(q <= {FALSE_DISCOVERY_RATE})."
        )
        if flagged > len(self) / 2:
            return f"{found} To keep the strongest, use flagged(at_least=...)."
        return found

    def _too_few_runs(self) -> str:
        runs = f"{int(np.median(self.runs)):,} runs of each"
        if len(self) < LEAST_MIRRORED:
            reason = f"Nothing could have been flagged among {len(self)} samples with {runs}."
        else:
            reason = (
                f"Of {len(self):,} samples with {runs}, none could have been flagged unless "
                f"{LEAST_MIRRORED} or more stood clear of chance together, so some may still be memorised."
            )
        if self.runs_needed is None:
            return reason
        return f"{reason} To flag a single one takes at least {self.runs_needed:,} runs of each sample."

    def to_frame(self) -> pandas.DataFrame:
        """A table with a column for each figure, indexed by `index`, so that it joins the data's own."""
        import pandas

        frame = pandas.DataFrame(self._columns()).set_index("index")
        return frame.assign(description=frame.index.map(self.descriptions)) if self.descriptions else frame

    def _table(self) -> TextTable:
        shown = self if len(self) <= _ALL_SHOWN else self.most_memorised()
        columns = shown._columns()
        cells = [[_cell(name, value) for value in column] for name, column in columns.items()]
        known = self.descriptions or {}
        descriptions = [_on_one_line(known.get(index, "")) for index in shown.index.tolist()]
        rows = [[*columns, "description"], *zip(*cells, descriptions, strict=True)]
        part = "" if shown is self else f"; the {len(shown)} most memorised"
        return TextTable(f"{len(self):,} samples{part}", rows)


def _on_one_line(text: str) -> str:
    """Shortened, and without the characters that would move a terminal's cursor."""
    line = " ".join("".join(each if each.isprintable() else " " for each in text).split())
    return line if len(line) <= _DESCRIPTION_WIDTH else f"{line[: _DESCRIPTION_WIDTH - 3]}..."


def _cell(name: str, value: float) -> str:
    if name in _WHOLE_NUMBERS:
        return str(value)
    return f"{value:.2g}" if name in _PROBABILITIES else number_cell(value)
