"""Where the table is in a text file: its delimiter, its header if it has one, and which lines are rows."""

from __future__ import annotations

import collections
import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from genbound_jax.data.cells import is_missing, marks_of, tidy

Line = list[str]
# Decimal commas split lines evenly too, so the comma comes after the delimiters that go with them.
_DELIMITERS = ";\t|, "


class Layout(NamedTuple):
    """How a file starts.

    Attributes:
        delimiter: a space stands for any run of spaces and tabs.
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


def records(lines: Iterable[str], delimiter: str, name: str) -> Iterator[tuple[int, Line]]:
    """Each record with the line that it starts on."""
    if delimiter == " ":
        lines = (line.replace("\t", " ").strip() for line in lines)
    reader, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 1
    try:
        for cells in reader:
            if reader.line_num > line and _holds_rows(cells, delimiter):
                raise csv.Error("a cell holds whole rows")
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{name}, line {line}: {error}. Look for a quote that is not closed.") from error


def _holds_rows(cells: Line, delimiter: str) -> bool:
    """A stray quote makes one cell of the rows after it. Text that wraps has no line so like a row."""
    later = [part for cell in cells for part in cell.split("\n")[1:]]
    return any(part.count(delimiter) >= len(cells) - 1 > 0 for part in later)


def position(label: str, width: int) -> int | None:
    """The index of the column that `label` counts to: from 1, or from -1 at the end."""
    if not re.fullmatch(r"-?[1-9][0-9]*", label) or abs(int(label)) > width:
        return None
    return int(label) - 1 if int(label) > 0 else width + int(label)


def _is_header(line: Line, below: Sequence[Line], label: int) -> bool:
    """Whether a line differs in kind from the rows below it."""
    named = [cell for cell in line if cell]
    counted = [list(map(str, range(first, first + len(named)))) for first in (0, 1)]
    if named in counted and line not in below:  # Columns that were numbered, as pandas does.
        return True
    rows = [row for row in below if row != line and len(row) >= len(named)]
    columns = [[row[index] for row in rows if index < len(row)] for index in range(len(line))]
    for cell, column in zip(line, columns, strict=True):
        values = [value for value in column if not is_missing(value)]
        holds_numbers = sum(bool(marks_of(value)) for value in values) > 0.9 * len(values)
        if holds_numbers and not is_missing(cell) and not marks_of(cell):
            return True
    return not marks_of(line[label]) and line[label] not in columns[label]


def _filled(lines: Sequence[Line]) -> list[Line]:
    return [line for line in lines if any(line)]


def _by_name(lines: Sequence[Line], delimiter: str, label: str) -> Layout | None:
    """The header is the first line with the label's column and another, if that line is no row."""
    for place, line in enumerate(lines):
        folded = [cell.casefold() for cell in line]
        if label.casefold() in folded and sum(map(bool, line)) > 1:
            below = _filled(lines[place + 1 :])
            # A title can hold the label's name, but does not split into as many words as the rows do.
            if delimiter == " " and any(len(row) != len(line) for row in below):
                continue
            if _is_header(line, below, folded.index(label.casefold())):
                return Layout(delimiter, line, True, place + 1, below)
            return None
    return None


def _usual_width(lines: Sequence[Line]) -> tuple[int, int]:
    """The most common number of cells, and how many lines have it if it is more than one."""
    widths = collections.Counter(len(line) for line in _filled(lines))
    width, count = max(widths.items(), key=lambda item: item[::-1], default=(0, 0))
    return width, count if width > 1 else 0


def _by_position(lines: Sequence[Line], delimiter: str, label: str) -> Layout | None:
    """The table starts at the first line that is as wide as most, and mostly filled."""
    width, count = _usual_width(lines)
    widest = max((sum(map(bool, line)) for line in lines), default=0)
    if not count or (column := position(label, width)) is None:
        return None
    for place, line in enumerate(lines):
        if len(line) == width and 2 * sum(map(bool, line)) > widest:
            below = _filled(lines[place + 1 :])
            if _is_header(line, below, column):
                return Layout(delimiter, line, True, place + 1, below)
            return Layout(delimiter, [str(index + 1) for index in range(width)], False, place, [line, *below])
    return None


def find_layout(first_lines: Sequence[str], label: str, name: str) -> Layout:
    """The layout of a file that starts with these lines. `label` is a column's name, or else its position."""
    split: dict[str, list[Line]] = {}
    for delimiter in _DELIMITERS:
        lines = split[delimiter] = []
        try:
            for _, cells in records(first_lines, delimiter, name):
                lines.append([tidy(cell) for cell in cells])
        except ValueError:  # With the right delimiter, the pass over all rows names this fault.
            continue
    text = "".join(first_lines)
    by_count = sorted(_DELIMITERS, key=lambda each: text.count(each) * (each != " "), reverse=True)
    for delimiter in by_count:
        if layout := _by_name(split[delimiter], delimiter, label):
            return layout
    delimiter = max(_DELIMITERS, key=lambda each: _usual_width(split[each])[1])
    if layout := _by_position(split[delimiter], delimiter, label):
        return layout
    raise ValueError(
        f"{name} has no header with the column {label!r} among others. It starts with {text.strip()[:80]!r}. "
        "Check `label`. If there is no header, give the column's position, from 1."
    )


class Rows(NamedTuple):
    """The line on which each row starts, and the numbers of the records that are no rows."""

    lines: Int[np.ndarray, " rows"]
    skipped: list[int]


def find_rows(lines: Iterable[str], layout: Layout, name: str) -> Rows:
    """Leaves out empty rows and repeats of the header. pandas would pad a short row, so that is refused."""
    named = max(index for index, each in enumerate(layout.names) if each) + 1
    header = layout.names if layout.has_header else None
    starts, skipped = [], list(range(layout.start))
    numbered = enumerate(records(lines, layout.delimiter, name))
    for record, (line, cells) in itertools.islice(numbered, layout.start, None):
        first = tidy(cells[0]) if cells else ""
        is_empty = not first and not any(map(tidy, cells))
        if is_empty or (first == layout.names[0] and list(map(tidy, cells)) == header):
            skipped.append(record)
            continue
        if len(cells) < named or (len(cells) > named and any(map(tidy, cells[named:]))):
            raise ValueError(
                f"{name}, line {line}: the cells {cells[:6]} do not fit the table's {named} columns. "
                "Remove notes from the table, and quote cells that hold the delimiter."
            )
        starts.append(line)
    if not starts:
        raise ValueError(f"{name} has a header but no rows.")
    return Rows(np.array(starts), skipped)
