"""What a column of a table is: numbers, categories, something to leave out or to ask about, or at fault."""

from __future__ import annotations

import itertools
import re
import unicodedata
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from genbound_jax.reading import cells, identifiers
from genbound_jax.reading.cells import ColumnText, Mark
from genbound_jax.reading.hidden_groups import REPEATED_SHARE, HiddenGroups


class Feature(NamedTuple):
    """A column that a learner can use.

    Attributes:
        name: the column's name.
        values: numbers with NaN where they are missing, or the codes of categories.
        is_category: whether the values are such codes.
        missing_codes: the categories that stand for a missing value.
    """

    name: str
    values: Float[np.ndarray, " rows"]
    is_category: bool = False
    missing_codes: tuple[int, ...] = ()

    def are_present(self) -> Bool[np.ndarray, " rows"]:
        """Which rows have a value."""
        return ~np.isnan(self.values) & ~np.isin(self.values, self.missing_codes)


class LeftOut(NamedTuple):
    """A column that is no feature, and what it is taken for."""

    name: str
    reason: str


class Fault(NamedTuple):
    """A column that cannot be read, with the place among the rows of a cell that shows why."""

    name: str
    row: int
    problem: str


ColumnReading: TypeAlias = Feature | LeftOut | HiddenGroups | Fault


def _of_numbers(name: str, values: Float[np.ndarray, " rows"], *, keep: bool) -> ColumnReading:
    is_infinite = np.isinf(values)
    if is_infinite.any():
        return Fault(name, int(is_infinite.argmax()), "is infinite or too large")
    if np.isnan(values).all():
        return LeftOut(name, "empty")
    if not keep and (reason := identifiers.row_numbering(name, values)):
        return LeftOut(name, reason)
    return Feature(name, values)


def _of_dates(name: str, column: pd.Series, *, keep: bool) -> ColumnReading:
    """Dates that are kept become seconds since 1970."""
    if not keep:
        return LeftOut(name, "dates or times")
    dates = pd.to_datetime(column, format="ISO8601", utc=True, errors="coerce")
    is_unread = dates.isna() & column.notna()
    if is_unread.any():
        return Fault(name, int(is_unread.argmax()), "is a date that is not written as 2024-03-01")
    elapsed = dates - pd.Timestamp(0, tz="UTC")
    return Feature(name, elapsed.dt.total_seconds().to_numpy())


def _of_categories(name: str, text: ColumnText) -> Feature:
    """Spellings of one word are one category. Short codes keep their case: a gene's Aa is not its aa."""
    words = [unicodedata.normalize("NFKC", cell) for cell in text.distinct]
    words = [word.casefold().removesuffix(".") if len(word) > 2 else word for word in words]
    categories, _ = pd.factorize(np.array(words, object))
    missing = tuple(categories[~text.are_present()].tolist())
    return Feature(name, categories[text.codes].astype(float), is_category=True, missing_codes=missing)


def _as_identifier(name: str, distinct: int, rows: int) -> LeftOut:
    """An identifier that is left out. If some rows share one, the note says so."""
    if distinct == rows:
        return LeftOut(name, "an identifier")
    repeats = f"{distinct:,} values in {rows:,} rows"
    return LeftOut(
        name, f"an identifier with {repeats}; if rows that share one belong together, see `groups`"
    )


def _of_identifiers(name: str, present: list[str], rows: int) -> ColumnReading | None:
    """What to do with an identifier, or None for any other column. `rows` of the rows have a value."""
    if not identifiers.is_identifier(name, present):
        return None
    repeats = rows - len(present)
    if repeats >= REPEATED_SHARE * rows:
        return HiddenGroups(repr(name), len(present), rows, is_whole=True)
    return _as_identifier(name, len(present), rows)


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


def _parse_numbers(
    name: str, text: ColumnText, marks: tuple[Mark, ...]
) -> Float[np.ndarray, " rows"] | Fault:
    """The numbers that text spells, by the one decimal mark that reads them all, or by both if they agree."""
    present = list(itertools.compress(text.distinct, text.are_present()))
    readings = [{cell: cells.number(cell, mark) for cell in present} for mark in marks]
    unread = [[cell for cell in present if reading[cell] is None] for reading in readings]
    complete = [reading for reading, rest in zip(readings, unread, strict=True) if not rest]
    if not complete:
        cell = min(unread, key=len)[0]
        problem = "is not a number"
        if other := cells.marks_of(cell):
            problem = f"has a decimal {other[0]}, but other numbers do not: use one mark in the whole table"
        return Fault(name, text.first_row(cell), problem)

    first, last = complete[0], complete[-1]
    if ambiguous := [cell for cell in present if first[cell] != last[cell]]:
        problem = (
            "could be a fraction or have thousands: say which with `decimal='point'` or `decimal='comma'`"
        )
        return Fault(name, text.first_row(ambiguous[0]), problem)
    return text.by_row([first.get(cell) for cell in text.distinct])


def _read_numbers(
    column: pd.Series, text: ColumnText, marks: tuple[Mark, ...]
) -> Float[np.ndarray, " rows"] | Fault:
    """Cells that are numbers already keep their values. Only the others are parsed."""
    name = str(column.name)
    if pd.api.types.infer_dtype(column) == "string":
        return _parse_numbers(name, text, marks)
    objects = column.to_numpy(object)
    is_typed = np.fromiter(map(cells.is_typed_number, objects), bool)
    untyped = pd.Series(np.where(is_typed, None, objects), dtype=object)
    numbers = _parse_numbers(name, ColumnText.of(untyped), marks)
    if not isinstance(numbers, Fault):
        numbers[is_typed] = objects[is_typed].astype(float)
    return numbers


def _are_dates(present: list[str]) -> bool:
    some = cells.sample_of(present)
    dates = sum(bool(cells.DATE.fullmatch(cell)) for cell in some)
    return dates > 0.9 * len(some)


def _are_sentences(present: list[str]) -> bool:
    spaces = [cell.count(" ") for cell in cells.sample_of(present)]
    return bool(np.mean(spaces) >= 2)


def _of_cells(column: pd.Series, marks: tuple[Mark, ...], *, keep: bool) -> ColumnReading:
    """A column whose kind must be told from its cells."""
    name = str(column.name)
    text = ColumnText.of(column)
    is_present = text.are_present()
    present = list(itertools.compress(text.distinct, is_present))
    rows = int(is_present[text.codes].sum())

    if not keep and (identifier := _of_identifiers(name, present, rows)):
        return identifier
    if isinstance(column.dtype, pd.CategoricalDtype):
        return _of_categories(name, text)
    if not present:
        return LeftOut(name, "empty") if len(text.distinct) == 1 else _of_categories(name, text)

    if _holds_measurements(present):
        numbers = _read_numbers(column, text, marks)
        if not isinstance(numbers, Fault):
            return _of_numbers(name, numbers, keep=keep)
        if not keep:
            return numbers
    if all(cell.casefold() in cells.TRUTH for cell in present):
        truths = [cells.TRUTH.get(cell.casefold()) for cell in text.distinct]
        return Feature(name, text.by_row(truths))
    if _are_dates(present):
        dates = pd.Series(text.distinct).where(is_present)
        return _of_dates(name, dates.take(text.codes), keep=keep)

    is_mostly_unique = len(present) > cells.FEW and 2 * len(present) > rows
    if keep or not is_mostly_unique:
        return _of_categories(name, text)
    return LeftOut(name, "free text") if _are_sentences(present) else _as_identifier(name, len(present), rows)


def _of_unnamed(column: pd.Series) -> LeftOut:
    """A column with no name of its own is an index that was saved with the table, or a margin."""
    name = str(column.name)
    first_cells = ColumnText.of(column.head(cells.SAMPLE_SIZE))
    if not first_cells.are_present().any():
        return LeftOut(name, "empty")
    return LeftOut(name, "a stored index" if name else "no name, like a row number")


def holds_lists(column: pd.Series) -> bool:
    """Whether the cells are lists, arrays or records, as a nested column of Arrow or Parquet gives."""
    return column.dtype == object and any(map(pd.api.types.is_list_like, column.dropna().head(1)))


def read_column(column: pd.Series, marks: tuple[Mark, ...], *, keep: bool) -> ColumnReading:
    """What a column is.

    Args:
        column: its cells, in the rows that are samples.
        marks: the decimal marks that its text may be written with.
        keep: use it though it looks like no feature, at worst as categories.
    """
    name = str(column.name)
    if not keep and (not name or identifiers.is_stored_index(name)):
        return _of_unnamed(column)
    if holds_lists(column):
        problem = "is a list: give each of its entries a column of its own"
        left_out = LeftOut(name, "lists; to use them, give each entry a column of its own")
        return Fault(name, int(column.notna().argmax()), problem) if keep else left_out
    if column.dtype.kind == "M":
        return _of_dates(name, column, keep=keep)
    if column.dtype.kind == "m":
        column = column.dt.total_seconds()
    may_identify = not keep and identifiers.has_identifier_name(name)
    if column.dtype.kind in "biuf" and not may_identify:
        return _of_numbers(name, column.to_numpy(float, na_value=np.nan), keep=keep)
    return _of_cells(column, marks, keep=keep)
