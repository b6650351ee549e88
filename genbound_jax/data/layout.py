"""Where the table is in a file. pandas does not find that, so the first lines are searched for it."""

from __future__ import annotations

import collections
import csv
import itertools
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from genbound_jax.reading.cells import is_missing, marks_of, tidy

# The cells of one line, or of several if a quoted cell wraps.
Line = list[str]
_Records = Iterable[tuple[int, Line]]


class Layout(NamedTuple):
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


def records(lines: Iterable[str], delimiter: str, name: str) -> _Records:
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


def position(label: str, width: int) -> int | None:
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


def _by_name(lines: Sequence[Line], delimiter: str, label: str) -> Layout | None:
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
        return Layout(delimiter, line, True, place + 1, below) if is_header else None
    return None


def _usual_width(lines: Sequence[Line]) -> tuple[int, int]:
    """The most common number of cells, and how many lines have it if it is more than one."""
    counts = collections.Counter(len(line) for line in _filled(lines))
    width = max(counts, key=lambda width: (counts[width], width), default=0)
    return width, counts[width] if width > 1 else 0


def _by_position(lines: Sequence[Line], delimiter: str, label: str) -> Layout | None:
    """The table starts at the first line that is as wide as most, and mostly filled."""
    width, count = _usual_width(lines)
    column = position(label, width)
    if not count or column is None:
        return None
    filled_cells = [sum(map(bool, line)) for line in lines]
    for place, line in enumerate(lines):
        if len(line) != width or 2 * filled_cells[place] <= max(filled_cells):
            continue
        below = _filled(lines[place + 1 :])
        if _is_header(line, below, column, is_named=False):
            return Layout(delimiter, line, True, place + 1, below)
        numbers = [str(index + 1) for index in range(width)]
        return Layout(delimiter, numbers, False, place, [line, *below])
    return None


def find_layout(splits: Mapping[str, Sequence[Line]], text: str, label: str, name: str) -> Layout:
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


def find_rows(records: _Records, layout: Layout, name: str) -> tuple[Int[np.ndarray, " rows"], list[int]]:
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
