"""A table's cells from a delimited file, a workbook, a Parquet file or a DataFrame, all through pandas.

pandas does not find where the table is in a file, so the first lines are searched for its header and rows.
"""

from __future__ import annotations

import collections
import contextlib
import csv
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Int

from genbound_jax.reading.cells import MARKS, MISSING, Mark, is_missing, marks_of, tidy
from genbound_jax.storage.kinds import PARQUET, WORKBOOK, kind_of
from genbound_jax.storage.text import encoding_of
from genbound_jax.support.extras import require

# The cells of one line, or of several if a quoted cell wraps.
Line = list[str]
_Records = Iterable[tuple[int, Line]]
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
    if not found and (place := _position(wanted, width)) is not None:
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


class _Layout(NamedTuple):
    """How a file starts.

    Attributes:
        delimiter: a space stands for any run of spaces and tabs. A sheet has none.
        names: the header's cells, or without a header the columns' positions from 1.
        has_header: whether the names come from the file.
        start: the number of records before the first row.
        first_rows: some rows, tidied.
    """

    delimiter: str
    names: Line
    has_header: bool
    start: int
    first_rows: Sequence[Line]

    @property
    def width(self) -> int:
        """The number of columns, up to the last that has a name."""
        return max(index for index, name in enumerate(self.names) if name) + 1


def _holds_rows(cells: Line, delimiter: str) -> bool:
    """A stray quote makes one cell of the rows after it. Text that wraps has no line so like a row."""
    later_lines = [part for cell in cells for part in cell.split("\n")[1:]]
    return any(line.count(delimiter) >= len(cells) - 1 > 0 for line in later_lines)


def _records(lines: Iterable[str], delimiter: str, name: str) -> _Records:
    """Each record of a text file, after the number of the line that it starts on."""
    if delimiter == " ":
        lines = (line.replace("\t", " ").strip() for line in lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            if reader.line_num > line and _holds_rows(cells, delimiter):
                raise csv.Error("a cell holds whole rows")
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{name}, line {line}: {error}. Look for a quote that is not closed.") from error


def _position(label: str, width: int) -> int | None:
    """The index of the column that `label` counts to: from 1, or from -1 at the end."""
    if not re.fullmatch(r"-?[1-9][0-9]*", label):
        return None
    count = int(label)
    if abs(count) > width:
        return None
    return count - 1 if count > 0 else width + count


def _is_word_above_numbers(cell: str, column: Line) -> bool:
    values = [value for value in column if not is_missing(value)]
    numbers = sum(bool(marks_of(value)) for value in values)
    is_word = not is_missing(cell) and not marks_of(cell)
    return is_word and numbers > 0.9 * len(values)


def _is_header(line: Line, below: Sequence[Line], label: int, *, is_named: bool) -> bool:
    """Whether a line differs in kind from the rows below it.

    `label` is the index of the label's column, and `is_named` says that the line has that column's name.
    """
    named = [cell for cell in line if cell]
    numberings = [[str(first + index) for index in range(len(named))] for first in (0, 1)]
    if named in numberings and line not in below:  # Columns that were numbered, as pandas does.
        return True
    rows = [row for row in below if row != line and len(row) >= len(named)]
    columns = [[row[index] for row in rows if index < len(row)] for index in range(len(line))]
    if any(map(_is_word_above_numbers, line, columns)):
        return True
    # Where classes stand only once, a sample's label may well be new. Then its other cells give it away.
    class_sizes = collections.Counter(columns[label])
    has_rare_classes = list(class_sizes.values()).count(1) > 1
    fits = any(marks_of(cell) or cell in column for cell, column in zip(line, columns, strict=True) if cell)
    if has_rare_classes and fits and not is_named:
        return False
    return not marks_of(line[label]) and line[label] not in columns[label]


def _filled(lines: Sequence[Line]) -> list[Line]:
    return [line for line in lines if any(line)]


def _by_name(lines: Sequence[Line], delimiter: str, label: str) -> _Layout | None:
    """The header is the first line with the label's column and another, if that line is no row."""
    for place, line in enumerate(lines):
        folded = [cell.casefold() for cell in line]
        if label.casefold() not in folded or sum(map(bool, line)) < 2:
            continue
        below = _filled(lines[place + 1 :])
        # A title can hold the label's name, but does not split into as many words as the rows do.
        if delimiter == " " and any(len(row) != len(line) for row in below):
            continue
        is_header = _is_header(line, below, folded.index(label.casefold()), is_named=True)
        return _Layout(delimiter, line, True, place + 1, below) if is_header else None
    return None


def _usual_width(lines: Sequence[Line]) -> tuple[int, int]:
    """The most common number of cells, and how many lines have it if it is more than one."""
    counts = collections.Counter(len(line) for line in _filled(lines))
    width = max(counts, key=lambda width: (counts[width], width), default=0)
    return width, counts[width] if width > 1 else 0


def _by_position(lines: Sequence[Line], delimiter: str, label: str) -> _Layout | None:
    """The table starts at the first line that is as wide as most, and mostly filled."""
    width, count = _usual_width(lines)
    column = _position(label, width)
    if not count or column is None:
        return None
    filled_cells = [sum(map(bool, line)) for line in lines]
    for place, line in enumerate(lines):
        if len(line) != width or 2 * filled_cells[place] <= max(filled_cells):
            continue
        below = _filled(lines[place + 1 :])
        if _is_header(line, below, column, is_named=False):
            return _Layout(delimiter, line, True, place + 1, below)
        numbers = [str(index + 1) for index in range(width)]
        return _Layout(delimiter, numbers, False, place, [line, *below])
    return None


def _find_layout(splits: Mapping[str, Sequence[Line]], text: str, label: str, name: str) -> _Layout:
    """The layout of `text`, from the lines into which each delimiter splits it."""

    def frequency(delimiter: str) -> int:
        return 0 if delimiter == " " else text.count(delimiter)

    for delimiter in sorted(splits, key=frequency, reverse=True):
        if layout := _by_name(splits[delimiter], delimiter, label):
            return layout
    most_even = max(splits, key=lambda delimiter: _usual_width(splits[delimiter])[1])
    if layout := _by_position(splits[most_even], most_even, label):
        return layout
    raise ValueError(
        f"{name} has no header with the column {label!r} among others. It starts with {text.strip()[:80]!r}. "
        "Check `label`. If there is no header, give the column's position, from 1."
    )


def _find_rows(records: _Records, layout: _Layout, name: str) -> tuple[Int[np.ndarray, " rows"], list[int]]:
    """The line on which each row starts, and the indices of the records that are no rows.

    Those are empty ones and repeats of the header. pandas would pad a short row, so that is refused.
    """
    width = layout.width
    header = layout.names if layout.has_header else None
    starts = []
    skipped = list(range(layout.start))
    for record, (line, cells) in itertools.islice(enumerate(records), layout.start, None):
        # The first cell rules out nearly every row, which saves tidying the others.
        first = tidy(cells[0]) if cells else ""
        is_empty = not first and not any(map(tidy, cells))
        is_header = first == layout.names[0] and list(map(tidy, cells)) == header
        if is_empty or is_header:
            skipped.append(record)
            continue
        is_too_long = len(cells) > width and any(map(tidy, cells[width:]))
        if len(cells) < width or is_too_long:
            raise ValueError(
                f"{name}, line {line}: the cells {cells[:6]} do not fit the table's {width} columns. "
                "Remove notes from the table, and quote cells that hold the delimiter."
            )
        starts.append(line)
    if not starts:
        raise ValueError(f"{name} has a header but no rows.")
    if not layout.has_header:
        start = f", from line {starts[0]} on" if layout.start else ""
        warnings.warn(f"{name} has no header{start}, so its columns are numbered from 1.", stacklevel=5)
    return np.array(starts), skipped


def _needed_marks(text: Iterable[str], decimal: Mark | None) -> tuple[Mark, ...]:
    """The mark that was given, or else the one that most numbers need, or both if they need neither."""
    if decimal:
        return (decimal,)
    possible = map(marks_of, text)
    needed = collections.Counter(marks[0] for marks in possible if len(marks) == 1)
    return (max(needed, key=needed.__getitem__),) if needed else MARKS


def _marks_of_text(layout: _Layout, decimal: Mark | None) -> tuple[Mark, ...]:
    first_cells = [cell for row in layout.first_rows for cell in row]
    marks = _needed_marks(first_cells, decimal)
    if len(marks) == 1 or layout.delimiter != ",":
        return marks
    # 1.000 could be a thousand. Between commas that takes a decimal comma, which would show in other cells.
    has_commas = any("," in cell and marks_of(cell) for cell in first_cells)
    return marks if has_commas else ("point",)


def _starts_with_words(layout: _Layout, index: int) -> bool:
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
                for _, cells in _records(first_lines, delimiter, name):
                    split.append([tidy(cell) for cell in cells])
        layout = _find_layout(splits, "".join(first_lines), verbatim[0], name)
        file.seek(0)
        lines, skipped = _find_rows(_records(file, layout.delimiter, name), layout, name)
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
    layout = _find_layout({"": lines[:_FIRST_LINES]}, start, label, name)
    rows, _ = _find_rows(enumerate(lines, 1), layout, name)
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
