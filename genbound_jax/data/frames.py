"""A table's cells from a delimited file, a workbook, a Parquet file or a DataFrame, all through pandas."""

from __future__ import annotations

import collections
import tempfile
import warnings
import zipfile
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from genbound_jax.data import cells
from genbound_jax.data.cells import MARKS, Mark
from genbound_jax.data.layout import Layout, find_layout, find_rows, position
from genbound_jax.storage.kinds import PARQUET, WORKBOOK, kind_of
from genbound_jax.storage.text import encoding_of
from genbound_jax.support.extras import require

_FIRST_LINES, _FIRST_CHARACTERS = 300, 2**18
# Before 3.1, pandas by default reads some numbers a last bit off.
_EXACT = {} if tuple(map(int, pd.__version__.split(".")[:2])) >= (3, 1) else {"float_precision": "round_trip"}
_MISSING_SPELLINGS = sorted({case for cell in cells.MISSING for case in (cell, cell.upper(), cell.title())})


class Frame(NamedTuple):
    """A table whose columns hold numbers, or cells that are yet to be understood.

    Attributes:
        name: what messages call it.
        columns: each with its name, and the index that messages give.
        unit: what that index counts: "line" or "row".
        marks: the decimal marks that text may still be written with.
    """

    name: str
    columns: list[pd.Series]
    unit: str
    marks: tuple[Mark, ...]


def _marks(layout: Layout, decimal: Mark | None) -> tuple[Mark, ...]:
    """The mark that most of the first numbers need, or both if they need neither."""
    if decimal:
        return (decimal,)
    spelt = (cells.marks_of(cell) for row in layout.first_rows for cell in row)
    needed = collections.Counter(marks[0] for marks in spelt if len(marks) == 1)
    return (needed.most_common(1)[0][0],) if needed else MARKS


def _is_text(layout: Layout, index: int) -> bool:
    column = (row[index] for row in layout.first_rows if index < len(row))
    return any(not cells.is_missing(cell) and not cells.marks_of(cell) for cell in column)


def _read_delimited(path: Path, name: str, label: str, decimal: Mark | None, encoding: str | None) -> Frame:
    encoding = encoding_of(path, encoding)
    with path.open(encoding=encoding) as file:
        layout = find_layout(file.readlines(_FIRST_CHARACTERS)[:_FIRST_LINES], label, name)
        file.seek(0)
        rows = find_rows(file, layout, name)
    marks = _marks(layout, decimal)
    width = max(index for index, each in enumerate(layout.names) if each) + 1

    def read(columns: list[int], as_text: list[int]) -> pd.DataFrame:
        with path.open(encoding=encoding) as file, warnings.catch_warnings(action="ignore"):
            return pd.read_csv(
                file,
                sep=r"\s+" if layout.delimiter == " " else layout.delimiter,
                header=None,
                names=range(width),
                usecols=columns,
                index_col=False,
                skiprows=rows.skipped,
                skipinitialspace=True,
                decimal="," if marks == ("comma",) and layout.delimiter != "," else ".",
                dtype=dict.fromkeys(as_text, object),
                keep_default_na=False,
                na_values={index: _MISSING_SPELLINGS for index in columns if index not in as_text},
                **_EXACT,
            )

    # Labels stay text, so that 01 and 1 are two classes, and so that a missing one can be quoted.
    target = column_index(layout.names, label, name)
    text = [index for index in range(width) if index == target or _is_text(layout, index)]
    frame = read(list(range(width)), text)
    if len(frame) != len(rows.lines):
        raise ValueError(f"The rows of {name} cannot be told apart. Look for a quote that is not closed.")
    # Where the mark is still open, 1.000 could be a thousand. Between commas that takes a decimal comma.
    has_commas = any("," in cell for row in layout.first_rows for cell in row if cells.marks_of(cell))
    if len(marks) > 1 and layout.delimiter == "," and not has_commas:
        marks = ("point",)
    is_settled = marks == ("point",) or (marks == ("comma",) and layout.delimiter != ",")
    kinds = "iubf" if is_settled else "iub"
    if again := [index for index in frame if index not in text and frame[index].dtype.kind not in kinds]:
        frame[again] = read(again, again)
    if not layout.has_header:
        above = f", from line {rows.lines[0]} on" if layout.start else ""
        warnings.warn(f"{name} has no header{above}, so its columns are numbered from 1.", stacklevel=4)
    frame.index = pd.Index(rows.lines)
    return Frame(name, [frame[index].rename(layout.names[index]) for index in frame], "line", marks)


def column_index(names: list[str], wanted: str, table: str) -> int:
    """The one column with this name, in any case if need be, or else at this position."""
    found = [index for index, name in enumerate(names) if name == wanted]
    found = found or [index for index, name in enumerate(names) if name.casefold() == wanted.casefold()]
    if not found and (place := position(wanted, len(names))) is not None:
        return place
    if len(found) != 1:
        raise ValueError(
            f"{table} has {len(found)} columns named {wanted!r}, but needs one. Its header is {names[:12]}."
        )
    return found[0]


def _read_workbook(path: Path, label: str, decimal: Mark | None) -> Frame:
    """The first sheet. It has titles, empty rows and notes as a text file does, and so is read as one."""
    require("openpyxl", "tables")
    try:
        with pd.ExcelFile(path, engine="openpyxl") as book:
            first, *others = book.sheet_names
            sheet = book.parse(first, header=None, dtype=object, na_filter=False)
    except (zipfile.BadZipFile, KeyError, SyntaxError) as error:
        raise ValueError(f"{path} is a damaged workbook ({error}). Save it again.") from error
    if others:
        warnings.warn(f"{path} has several sheets. The first, {first!r}, was read.", stacklevel=4)
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "sheet.csv")
        sheet.map(cells.tidy).to_csv(copy, header=False, index=False)
        return _read_delimited(copy, str(path), label, decimal, "utf-8")._replace(unit="row")


def of_dataframe(frame: pd.DataFrame, name: str, decimal: Mark | None) -> Frame:
    """The columns of a DataFrame. Its index is no feature."""
    columns = [column.rename(cells.tidy(title)) for title, column in frame.items()]
    return Frame(name, columns, "row", (decimal,) if decimal else MARKS)


def read_frame(path: Path, label: str, decimal: Mark | None, encoding: str | None) -> Frame:
    """The table in a file, whose kind is told from its content."""
    kind = kind_of(path)
    if kind is WORKBOOK:
        return _read_workbook(path, label, decimal)
    if kind is PARQUET:
        require("pyarrow", "tables")
        try:
            return of_dataframe(pd.read_parquet(path), str(path), decimal)
        except (ValueError, OSError) as error:
            raise ValueError(f"{path} is a damaged Parquet file ({error}). Save it again.") from error
    if kind:
        raise ValueError(f"{path} is {kind.name}, not a table. {kind.as_table}")
    return _read_delimited(path, str(path), label, decimal, encoding)
