"""What a column of a table is: numbers, categories, something to leave out, or at fault."""

from __future__ import annotations

import itertools
import re
import unicodedata
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from genbound_jax.data import cells
from genbound_jax.data.cells import Mark

Values = Float[np.ndarray, " rows"]
# A column with at most this many different values is never an identifier, and may mix numbers and words.
_FEW = 12
_SAMPLE = 2000
_ID_NAME = re.compile(r"(?i:(.*[ _.-])?(id|uid|index|idx)|row ?_?(names?|numbers?|no))|.*[a-z](Id|ID)")


class Feature(NamedTuple):
    """Numbers with NaN where they are missing, or the codes of categories, of which "missing" is one."""

    name: str
    values: Values
    is_category: bool = False


class LeftOut(NamedTuple):
    """A column that is no feature, and what it is taken for."""

    name: str
    reason: str


class Fault(NamedTuple):
    """A column that cannot be read, with the place among the rows of a cell that shows why."""

    name: str
    row: int
    problem: str


class Text(NamedTuple):
    """A column as its different cells, tidied, and each row's place among them."""

    distinct: list[str]
    codes: Int[np.ndarray, " rows"]

    @classmethod
    def of(cls, column: pd.Series) -> Text:
        """Any column. A missing value becomes the empty cell."""
        try:
            codes, distinct = pd.factorize(column)
        except TypeError:  # Lists and the like have no hash.
            codes, distinct = pd.factorize(column.map(str))
        merged, tidied = pd.factorize(np.array([*map(cells.tidy, distinct.tolist()), ""], object))
        codes, used = pd.factorize(merged[codes])
        return cls(tidied[used].tolist(), codes)

    def first_row(self, cell: str) -> int:
        """Where a cell first stands."""
        return int(np.argmax(self.codes == self.distinct.index(cell)))

    def by_row(self, values: list[float | None]) -> Values:
        """Each row's value, from one for each distinct cell."""
        return np.array(values, float)[self.codes]


def _is_counter(values: Values) -> bool:
    """Whole numbers that never repeat, and either run in order with few gaps or fill a range from 0 or 1."""
    steps, span = np.diff(values), np.ptp(values) + 1
    if ((steps > 0).all() or (steps < 0).all()) and span <= 2 * len(values):
        return True
    return values.min() in (0, 1) and span == len(values) == len(np.unique(values))


def _of_numbers(name: str, values: Values, *, keep: bool) -> Feature | LeftOut | Fault:
    if np.isinf(values).any():
        return Fault(name, int(np.isinf(values).argmax()), "is infinite or too large")
    if np.isnan(values).all():
        return LeftOut(name, "empty")
    if not keep and len(values) > _FEW and (values == values.round()).all():
        if _is_counter(values):
            return LeftOut(name, "a row counter")
        if _ID_NAME.fullmatch(name) and 2 * len(np.unique(values)) > len(values):
            return LeftOut(name, "an identifier")
    return Feature(name, values)


def _of_dates(name: str, column: pd.Series, *, keep: bool) -> Feature | LeftOut | Fault:
    if not keep:
        return LeftOut(name, "dates or times")
    dates = pd.to_datetime(column, format="ISO8601", utc=True, errors="coerce")
    if (unread := dates.isna() & column.notna()).any():
        return Fault(name, int(unread.argmax()), "is a date that is not written as 2024-03-01")
    return Feature(name, (dates - pd.Timestamp(0, tz="UTC")).dt.total_seconds().to_numpy())


def _of_categories(name: str, text: Text) -> Feature:
    """Spellings of one word are one category. Short codes keep their case: a gene's Aa is not its aa."""
    words = [unicodedata.normalize("NFKC", cell) for cell in text.distinct]
    words = [word.casefold().removesuffix(".") if len(word) > 2 else word for word in words]
    codes, _ = pd.factorize(np.array(words, object))
    return Feature(name, codes[text.codes].astype(float), is_category=True)


def _holds_measurements(text: Text, present: list[str]) -> bool:
    """Whether its words, if any, are faults among numbers, and not categories that are partly numbers."""
    some = present[:: len(present) // _SAMPLE + 1]
    numbers = [cell for cell in some if cells.marks_of(cell)]
    words = len(some) - len(numbers)
    has_fractions = any(re.search(r"[.,]\d", cell) for cell in numbers)
    if not words or not numbers:
        return not words
    if has_fractions and len(numbers) >= words:
        return True
    return len(numbers) > _FEW and (words <= 3 or len(numbers) >= 9 * words)


def _read_numbers(name: str, text: Text, present: list[str], marks: tuple[Mark, ...]) -> Values | Fault:
    """The numbers, by the one decimal mark that reads them all, or by both if they agree."""
    readings = [{cell: cells.number(cell, mark) for cell in present} for mark in marks]
    unread = [[cell for cell, value in reading.items() if value is None] for reading in readings]
    whole = [reading for reading, rest in zip(readings, unread, strict=True) if not rest]
    if not whole:
        cell = min(unread, key=len)[0]
        problem = "is not a number"
        if other := cells.marks_of(cell):
            problem = f"has a decimal {other[0]}, but other numbers do not: use one mark in the whole table"
        return Fault(name, text.first_row(cell), problem)
    if differing := [cell for cell in present if whole[0][cell] != whole[-1][cell]]:
        problem = (
            "could be a fraction or have thousands: say which with `decimal='point'` or `decimal='comma'`"
        )
        return Fault(name, text.first_row(differing[0]), problem)
    return text.by_row([whole[0].get(cell) for cell in text.distinct])


def _of_text(name: str, text: Text, marks: tuple[Mark, ...], *, keep: bool) -> Feature | LeftOut | Fault:
    is_present = ~np.fromiter(map(cells.is_missing, text.distinct), bool)
    present = list(itertools.compress(text.distinct, is_present))
    if not present and len(text.distinct) == 1:
        return LeftOut(name, "empty")
    if present and _holds_measurements(text, present):
        numbers = _read_numbers(name, text, present, marks)
        if not isinstance(numbers, Fault):
            return _of_numbers(name, numbers, keep=keep)
        if not keep:
            return numbers
    if present and all(cell.casefold() in cells.TRUTH for cell in present):
        return Feature(name, text.by_row([cells.TRUTH.get(cell.casefold()) for cell in text.distinct]))
    some = present[:: len(present) // _SAMPLE + 1]
    if sum(bool(cells.DATE.fullmatch(cell)) for cell in some) > 0.9 * len(some):
        return _of_dates(name, pd.Series(text.distinct).where(is_present).take(text.codes), keep=keep)
    if not keep and len(present) > _FEW and 2 * len(present) > is_present[text.codes].sum():
        has_sentences = np.mean([cell.count(" ") for cell in some]) >= 2
        return LeftOut(name, "free text" if has_sentences else "an identifier")
    return _of_categories(name, text)


def understand(column: pd.Series, marks: tuple[Mark, ...], *, keep: bool) -> Feature | LeftOut | Fault:
    """What a column is. With `keep` it is used though it looks like no feature, at worst as categories."""
    name = str(column.name)
    if not keep and re.fullmatch(r"(Unnamed: \d+)?", name):
        is_empty = all(map(cells.is_missing, Text.of(column.head(_SAMPLE)).distinct))
        return LeftOut(name, "empty" if is_empty else "no name, like a row number")
    if isinstance(column.dtype, pd.CategoricalDtype):
        return _of_categories(name, Text.of(column))
    if column.dtype.kind == "M":
        return _of_dates(name, column, keep=keep)
    if column.dtype.kind == "m":
        column = column.dt.total_seconds()
    if column.dtype.kind in "biuf":
        return _of_numbers(name, column.to_numpy(float, na_value=np.nan), keep=keep)
    return _of_text(name, Text.of(column), marks, keep=keep)
