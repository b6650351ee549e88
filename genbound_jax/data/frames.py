"""A table's cells from a delimited file, a workbook, a Parquet file or a DataFrame, all through pandas."""

from __future__ import annotations

import collections
import contextlib
import warnings
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from genbound_jax.data.layout import Layout, Line, find_layout, find_rows, position, records
from genbound_jax.reading.cells import MARKS, MISSING, Mark, is_missing, marks_of, tidy
from genbound_jax.storage.kinds import PARQUET, WORKBOOK, kind_of
from genbound_jax.storage.text import encoding_of
from genbound_jax.support.extras import require

# Decimal commas split lines evenly too, so the comma comes after the delimiters that go with them.
_DELIMITERS = ";\t|, "
_FIRST_LINES, _FIRST_CHARACTERS = 300, 2**18
_PANDAS_VERSION = tuple(map(int, pd.__version__.split(".")[:2]))
# Before 3.1, pandas by default reads some numbers a last bit off.
_EXACT = {} if _PANDAS_VERSION >= (3, 1) else {"float_precision": "round_trip"}
_MISSING_SPELLINGS = sorted({case for cell in MISSING for case in (cell, cell.upper(), cell.title())})


def _column_index(names: Sequence[str], wanted: str, table: str, width: int) -> int:
    """The one column with this name, in any case if need be, or else at this position among `width`."""
    found = [index for index, name in enumerate(names) if name == wanted]
    if not found:
        found = [index for index, name in enumerate(names) if name.casefold() == wanted.casefold()]
    if not found and (place := position(wanted, width)) is not None:
        return place
    if len(found) != 1:
        raise ValueError(
            f"{table} has {len(found)} columns named {wanted!r}, but needs one. Its header is {names[:12]}."
        )
    return found[0]


class Frame(NamedTuple):
    """A table whose columns hold numbers, or cells that are yet to be understood.

    Attributes:
        name: what messages call it.
        columns: each with its name, and the index that messages give.
        width: how many of them the table has. Any others are the named levels of a DataFrame's index, which
            are no features, but can name groups.
        unit: what the index counts: "line" or "row".
        marks: the decimal marks that text may still be written with.
    """

    name: str
    columns: list[pd.Series]
    width: int
    unit: str
    marks: tuple[Mark, ...]

    def find(self, wanted: str | int) -> int:
        """The place of the column with this name, or else at this position from 1."""
        names = [str(column.name) for column in self.columns]
        return _column_index(names, tidy(wanted), self.name, self.width)

    def place(self, row: int) -> str:
        """Where the user finds a row, such as "line 7"."""
        return f"{self.unit} {self.columns[0].index[row]}"


def _needed_marks(text: Iterable[str], decimal: Mark | None) -> tuple[Mark, ...]:
    """The mark that was given, or else the one that most numbers need, or both if they need neither."""
    if decimal:
        return (decimal,)
    possible = map(marks_of, text)
    needed = collections.Counter(marks[0] for marks in possible if len(marks) == 1)
    return (max(needed, key=needed.__getitem__),) if needed else MARKS


def _marks_of_text(layout: Layout, decimal: Mark | None) -> tuple[Mark, ...]:
    first_cells = [cell for row in layout.first_rows for cell in row]
    marks = _needed_marks(first_cells, decimal)
    if len(marks) == 1 or layout.delimiter != ",":
        return marks
    # 1.000 could be a thousand. Between commas that takes a decimal comma, which would show in other cells.
    has_commas = any("," in cell and marks_of(cell) for cell in first_cells)
    return marks if has_commas else ("point",)


def _starts_with_words(layout: Layout, index: int) -> bool:
    column = (row[index] for row in layout.first_rows if index < len(row))
    return any(not is_missing(cell) and not marks_of(cell) for cell in column)


def _read_delimited(path: Path, verbatim: Sequence[str], decimal: Mark | None, encoding: str | None) -> Frame:
    name = str(path)
    encoding = encoding_of(path, encoding)
    with path.open(encoding=encoding) as file:
        first_lines = file.readlines(_FIRST_CHARACTERS)[:_FIRST_LINES]
        splits: dict[str, list[Line]] = {delimiter: [] for delimiter in _DELIMITERS}
        for delimiter, split in splits.items():
            # With the right delimiter, the pass over all rows names this fault.
            with contextlib.suppress(ValueError):
                for _, cells in records(first_lines, delimiter, name):
                    split.append([tidy(cell) for cell in cells])
        layout = find_layout(splits, "".join(first_lines), verbatim[0], name)
        file.seek(0)
        lines, skipped = find_rows(records(file, layout.delimiter, name), layout, name)
    marks = _marks_of_text(layout, decimal)
    parses_commas = marks == ("comma",) and layout.delimiter != ","

    def read(columns: list[int], as_text: list[int]) -> pd.DataFrame:
        with path.open(encoding=encoding) as file, warnings.catch_warnings(action="ignore"):
            return pd.read_csv(
                file,
                sep=r"\s+" if layout.delimiter == " " else layout.delimiter,
                header=None,
                names=range(layout.width),
                usecols=columns,
                index_col=False,
                skiprows=skipped,
                skipinitialspace=True,
                decimal="," if parses_commas else ".",
                dtype=dict.fromkeys(as_text, object),
                keep_default_na=False,
                na_values={index: _MISSING_SPELLINGS for index in columns if index not in as_text},
                **_EXACT,
            )

    every = list(range(layout.width))
    named = {_column_index(layout.names, wanted, name, len(layout.names)) for wanted in verbatim}
    text = [index for index in every if index in named or _starts_with_words(layout, index)]
    frame = read(every, text)
    if len(frame) != len(lines):
        raise ValueError(f"The rows of {name} cannot be told apart. Look for a quote that is not closed.")

    # Fractions that pandas parsed are trusted only if it used the file's one decimal mark.
    trusted_kinds = "iubf" if parses_commas or marks == ("point",) else "iub"
    doubted = [index for index in every if index not in text and frame[index].dtype.kind not in trusted_kinds]
    if doubted:
        frame[doubted] = read(doubted, doubted)
    frame.index = pd.Index(lines)
    columns = [frame[index].rename(layout.names[index]) for index in every]
    return Frame(name, columns, layout.width, "line", marks)


def _read_workbook(path: Path, label: str, decimal: Mark | None) -> Frame:
    """The first sheet, whose cells keep their types. It has titles and empty rows as a text file does."""
    name = str(path)
    require("openpyxl", "tables")
    try:
        with pd.ExcelFile(path, engine="openpyxl") as book:
            first, *others = book.sheet_names
            sheet = book.parse(first, header=None, dtype=object, na_filter=False)
    except (zipfile.BadZipFile, KeyError, SyntaxError) as error:
        raise ValueError(f"{path} is a damaged workbook ({error}). Save it again.") from error
    if others:
        warnings.warn(f"{path} has several sheets. The first, {first!r}, was read.", stacklevel=4)

    lines = [list(map(tidy, row)) for row in sheet.to_numpy()]
    start = "\n".join(", ".join(filter(None, line)) for line in lines[:_FIRST_LINES])
    layout = find_layout({"": lines[:_FIRST_LINES]}, start, label, name)
    rows, _ = find_rows(enumerate(lines, 1), layout, name)
    table = sheet.iloc[rows - 1, : layout.width].set_axis(rows)
    first_cells = table.head(_FIRST_LINES).to_numpy().ravel()
    text = [tidy(cell) for cell in first_cells if isinstance(cell, str)]
    columns = [table[index].rename(layout.names[index]) for index in table]
    return Frame(name, columns, layout.width, "row", _needed_marks(text, decimal))


def _read_parquet(path: Path, decimal: Mark | None) -> Frame:
    require("pyarrow", "tables")
    try:
        table = pd.read_parquet(path)
    except (ValueError, OSError) as error:
        raise ValueError(f"{path} is a damaged Parquet file ({error}). Save it again.") from error
    return of_dataframe(table, str(path), decimal)


def _unnested(column: pd.Series) -> pd.Series:
    """A column of Arrow's lists or records as Python's, since pandas can do little else with it."""
    is_nested = isinstance(column.dtype, pd.ArrowDtype) and column.dtype.pyarrow_dtype.num_fields
    return pd.Series(column.tolist(), column.index, object) if is_nested else column


def of_dataframe(table: pd.DataFrame, name: str, decimal: Mark | None) -> Frame:
    """The columns of a DataFrame, and the named levels of its index that are not also columns."""
    columns = [_unnested(column).rename(tidy(title)) for title, column in table.items()]
    index_levels = [
        pd.Series(table.index.get_level_values(level), table.index, name=tidy(title))
        for level, title in enumerate(table.index.names)
        if title is not None and title not in table.columns
    ]
    return Frame(name, columns + index_levels, len(columns), "row", _needed_marks((), decimal))


def read_frame(path: Path, verbatim: Sequence[str], decimal: Mark | None, encoding: str | None) -> Frame:
    """The table in a file, whose kind is told from its content.

    Args:
        path: the file.
        verbatim: the columns whose text is kept as it is written, so that 01 and 1 stay apart. The first is
            the label's, by which the header is found.
        decimal: the decimal mark of numbers that are written as text, if it is known.
        encoding: that of a text file, if it is not a usual one.
    """
    kind = kind_of(path)
    if kind is WORKBOOK:
        return _read_workbook(path, verbatim[0], decimal)
    if kind is PARQUET:
        return _read_parquet(path, decimal)
    if kind:
        raise ValueError(f"{path} is {kind.name}, which is not read as a table. {kind.as_table}")
    return _read_delimited(path, verbatim, decimal, encoding)
