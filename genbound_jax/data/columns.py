"""What a column of a table is: numbers, categories, something to leave out or to ask about, or at fault."""

from __future__ import annotations

import dataclasses
import itertools
import math
import re
import unicodedata
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from genbound_jax.reading import cells, identifiers
from genbound_jax.reading.cells import Mark
from genbound_jax.reading.identifiers import REPEATED_SHARE, HiddenGroups

# A column copies the label only if a shuffled one would match as well less often than this.
_CHANCE_OF_A_COPY = 1e-4


class ColumnText(NamedTuple):
    """A column as text. Each different cell is kept once, so that it is looked at once.

    Attributes:
        distinct: the different cells, tidied, in the order in which they first appear.
        codes: each row's place among them.
    """

    distinct: list[str]
    codes: Int[np.ndarray, " rows"]

    @classmethod
    def of(cls, column: pd.Series) -> ColumnText:
        """Any column. A missing value becomes the empty cell."""
        try:
            raw_codes, raw_cells = pd.factorize(column)
        except TypeError:  # Lists and the like have no hash.
            raw_codes, raw_cells = pd.factorize(column.map(str))
        # A missing value has the code -1, which picks the empty cell at the end.
        tidied = np.array([*map(cells.tidy, raw_cells.tolist()), ""], object)
        merged_codes, merged_cells = pd.factorize(tidied)
        codes, used = pd.factorize(merged_codes[raw_codes])
        return cls(merged_cells[used].tolist(), codes)

    def are_present(self) -> Bool[np.ndarray, " distinct"]:
        """Which of the distinct cells hold a value."""
        return ~np.fromiter(map(cells.is_missing, self.distinct), bool)


class Feature(NamedTuple):
    """A column that a learner can use.

    Attributes:
        values: numbers with NaN where they are missing, or the codes of categories.
        is_category: whether the values are such codes.
        missing_codes: the categories that stand for a missing value.
    """

    values: Float[np.ndarray, " rows"]
    is_category: bool = False
    missing_codes: tuple[int, ...] = ()

    def copies_label(self, classes: Int[np.ndarray, " rows"]) -> bool:
        """Whether it is the label under other names wherever it has a value, by more than chance.

        >>> classes = np.arange(20) % 2
        >>> Feature(5.0 - classes).copies_label(classes), Feature(5.0 - classes[:4]).copies_label(classes[:4])
        (True, False)
        """
        is_missing = np.isnan(self.values) | np.isin(self.values, self.missing_codes)
        present = np.flatnonzero(~is_missing)
        for rows in (present[:: len(present) // 100 + 1], present):  # A few rows rule out most columns.
            if not identifiers.pair_off(self.values[rows], classes[rows]):
                return False
        # n rows split into unnamed classes of these sizes in n! / (the product of size! over classes x that
        # of repeats! over different sizes) ways, where repeats counts the classes of one size.
        _, sizes = np.unique(classes[present], return_counts=True)
        _, repeats = np.unique(sizes, return_counts=True)
        log_orders = sum(math.lgamma(count + 1) for count in (*sizes, *repeats))
        return log_orders - math.lgamma(len(present) + 1) < math.log(_CHANCE_OF_A_COPY)


# A string says what a column is taken for that is left out.
ColumnReading: TypeAlias = Feature | HiddenGroups | str


@dataclasses.dataclass
class CellError(Exception):
    """A column cannot be read. `row` is the place of a cell that shows why."""

    row: int
    problem: str


def _refuse_any(are_faulty: Bool[np.ndarray, " rows"], problem: str) -> None:
    if are_faulty.any():
        raise CellError(int(are_faulty.argmax()), problem)


def _of_numbers(name: str, values: Float[np.ndarray, " rows"], *, keep: bool) -> ColumnReading:
    _refuse_any(np.isinf(values), "is infinite or too large")
    if np.isnan(values).all():
        return "empty"
    numbering = None if keep else identifiers.row_numbering(name, values)
    return numbering or Feature(values)


def _of_dates(column: pd.Series, *, keep: bool) -> ColumnReading:
    """Dates that are kept become seconds since 1970."""
    if not keep:
        return "dates or times"
    dates = pd.to_datetime(column, format="ISO8601", utc=True, errors="coerce")
    _refuse_any(dates.isna() & column.notna(), "is a date that is not written as 2024-03-01")
    elapsed = dates - pd.Timestamp(0, tz="UTC")
    return Feature(elapsed.dt.total_seconds().to_numpy())


def _of_categories(text: ColumnText) -> Feature:
    """Spellings of one word are one category. Short codes keep their case: a gene's Aa is not its aa."""
    words = [unicodedata.normalize("NFKC", cell) for cell in text.distinct]
    words = [word.casefold().removesuffix(".") if len(word) > 2 else word for word in words]
    categories, _ = pd.factorize(np.array(words, object))
    missing = tuple(categories[~text.are_present()].tolist())
    return Feature(categories[text.codes].astype(float), is_category=True, missing_codes=missing)


def _as_identifier(distinct: int, rows: int) -> str:
    """What to call an identifier that is left out. If some rows share one, it says so."""
    if distinct == rows:
        return "an identifier"
    repeats = f"{distinct:,} values in {rows:,} rows"
    return f"an identifier with {repeats}; if rows that share one belong together, see `groups`"


def _holds_measurements(present: list[str]) -> bool:
    """Whether a column's words, if any, are faults among numbers, and not categories like "5more"."""
    some = cells.sample_of(present)
    numbers = [cell for cell in some if cells.marks_of(cell)]
    words = len(some) - len(numbers)
    if not words or not numbers:
        return bool(numbers)
    has_fractions = any(re.search(r"[.,]\d", cell) for cell in numbers)
    if has_fractions and len(numbers) >= words:
        return True
    has_few_words = words <= 3 or len(numbers) >= 9 * words
    return len(numbers) > cells.FEW and has_few_words


def _parse_numbers(text: ColumnText, marks: tuple[Mark, ...]) -> Float[np.ndarray, " rows"]:
    """The numbers that text spells, by the one decimal mark that reads them all, or by both if they agree."""
    by_mark = np.array([[cells.number(cell, mark) for cell in text.distinct] for mark in marks], float)
    are_unread = np.isnan(by_mark) & text.are_present()
    unread = min(are_unread, key=np.count_nonzero)
    if unread.any():
        problem = "is not a number"
        if other := cells.marks_of(text.distinct[unread.argmax()]):
            problem = f"has a decimal {other[0]}, but other numbers do not: use one mark in the whole table"
        _refuse_any(unread[text.codes], problem)
    complete = by_mark[~are_unread.any(1)]
    are_ambiguous = (complete[0] != complete[-1]) & text.are_present()
    problem = "could be a fraction or have thousands: say which with `decimal='point'` or `decimal='comma'`"
    _refuse_any(are_ambiguous[text.codes], problem)
    return complete[0, text.codes]


def _read_numbers(column: pd.Series, text: ColumnText, marks: tuple[Mark, ...]) -> Float[np.ndarray, " rows"]:
    """Cells that are numbers already keep their values. Only the others are parsed."""
    if pd.api.types.infer_dtype(column) == "string":
        return _parse_numbers(text, marks)
    objects = column.to_numpy(object)
    is_typed = np.fromiter(map(cells.is_typed_number, objects), bool)
    untyped = pd.Series(np.where(is_typed, None, objects), dtype=object)
    numbers = _parse_numbers(ColumnText.of(untyped), marks)
    numbers[is_typed] = objects[is_typed].astype(float)
    return numbers


def _of_cells(column: pd.Series, marks: tuple[Mark, ...], *, keep: bool) -> ColumnReading:
    """A column whose kind must be told from its cells."""
    name = str(column.name)
    text = ColumnText.of(column)
    is_present = text.are_present()
    present = list(itertools.compress(text.distinct, is_present))
    distinct, rows = len(present), int(is_present[text.codes].sum())

    if not keep and identifiers.is_identifier(name, present):
        if rows - distinct >= REPEATED_SHARE * rows:
            return HiddenGroups(repr(name), distinct, rows, is_whole=True)
        return _as_identifier(distinct, rows)
    if isinstance(column.dtype, pd.CategoricalDtype):
        return _of_categories(text)
    if not present:
        return "empty" if len(text.distinct) == 1 else _of_categories(text)

    if _holds_measurements(present):
        try:
            numbers = _read_numbers(column, text, marks)
        except CellError:
            if not keep:
                raise
        else:
            return _of_numbers(name, numbers, keep=keep)
    if all(cell.casefold() in cells.TRUTH for cell in present):
        truths = np.array([cells.TRUTH.get(cell.casefold()) for cell in text.distinct], float)
        return Feature(truths[text.codes])
    some = cells.sample_of(present)
    date_count = sum(bool(cells.DATE.fullmatch(cell)) for cell in some)
    if date_count > 0.9 * len(some):
        dates = pd.Series(text.distinct).where(is_present)
        return _of_dates(dates.take(text.codes), keep=keep)

    is_mostly_unique = distinct > cells.FEW and 2 * distinct > rows
    if keep or not is_mostly_unique:
        return _of_categories(text)
    are_sentences = np.mean([cell.count(" ") for cell in some]) >= 2
    return "free text" if are_sentences else _as_identifier(distinct, rows)


def holds_lists(column: pd.Series) -> bool:
    """Whether the cells are lists, arrays or records, as a nested column of Arrow or Parquet gives."""
    return column.dtype == object and any(map(pd.api.types.is_list_like, column.dropna().head(1)))


def read_column(column: pd.Series, marks: tuple[Mark, ...], *, keep: bool) -> ColumnReading:
    """What a column is. It raises a `CellError` if the column cannot be read.

    Args:
        column: its cells, in the rows that are samples.
        marks: the decimal marks that its text may be written with.
        keep: use it though it looks like no feature, at worst as categories.
    """
    name = str(column.name)
    if not keep and (not name or identifiers.is_stored_index(name)):
        if not ColumnText.of(column.head(cells.SAMPLE_SIZE)).are_present().any():
            return "empty"
        return "a stored index" if name else "no name, like a row number"
    if holds_lists(column):
        if keep:
            _refuse_any(column.notna(), "is a list: give each of its entries a column of its own")
        return "lists; to use them, give each entry a column of its own"
    if column.dtype.kind == "M":
        return _of_dates(column, keep=keep)
    if column.dtype.kind == "m":
        column = column.dt.total_seconds()
    may_identify = not keep and identifiers.has_identifier_name(name)
    if column.dtype.kind in "biuf" and not may_identify:
        return _of_numbers(name, column.to_numpy(float, na_value=np.nan), keep=keep)
    return _of_cells(column, marks, keep=keep)
