"""A table of features and labels from a CSV file, as spreadsheets really save them."""

from __future__ import annotations

import csv
import io
import re
import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float, Shaped

from genbound_jax.data.labelled import Labelled
from genbound_jax.storage.text import read_text

Rows = list[tuple[int, list[str]]]
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "?", "-"}
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum(me)?:?|gesamt", re.IGNORECASE)


def _number_pattern(decimal: str, grouping: str) -> re.Pattern[str]:
    whole = rf"[0-9]+|[1-9][0-9]{{0,2}}(?:[{grouping} '\u2019][0-9]{{3}})+"
    return re.compile(rf"[-+]?(?:(?:{whole})(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:[eE][-+]?[0-9]+)?")


_NUMBERS = {"point": _number_pattern(".", ","), "comma": _number_pattern(",", ".")}
_TO_PLAIN = {"point": str.maketrans("", "", ", '\u2019"), "comma": str.maketrans(",", ".", ". '\u2019")}


def _tidy(cell: str) -> str:
    return " ".join(cell.replace("\u200b", "").replace("\ufeff", "").replace("\u2212", "-").split())


def _lines(text: str, delimiter: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    reader, line = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True), 1
    try:
        for cells in reader:
            # A stray quote makes one cell of the rows after it.
            later = (part for cell in cells for part in cell.split("\n")[1:])
            if any(part.count(delimiter) >= len(cells) - 1 > 0 for part in later):
                raise csv.Error("a cell holds whole rows")
            yield line, [_tidy(cell) for cell in cells]
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path}, line {line}: {error}. Look for a quote that is not closed.") from error


def _find_table(text: str, label: str, path: Path) -> tuple[str, list[str], Rows]:
    """The delimiter, header and rows. The header is the first line with the label's column and another."""
    for delimiter in sorted(",;\t|", key=text.count, reverse=True):
        lines = _lines(text, delimiter, path)
        for _, header in lines:
            if label.casefold() in map(str.casefold, header) and sum(map(bool, header)) > 1:
                return (
                    delimiter,
                    header,
                    [(line, cells) for line, cells in lines if any(cells) and cells != header],
                )
    raise ValueError(
        f"{path} has no header with the column {label!r} among others, split by commas, semicolons, tabs or "
        f"pipes. It starts with {text.strip()[:80]!r}. Check `label`."
    )


def _column(header: list[str], name: str, path: Path) -> int:
    found = [index for index, each in enumerate(header) if each == name]
    found = found or [index for index, each in enumerate(header) if each.casefold() == name.casefold()]
    if len(found) != 1:
        raise ValueError(
            f"{path} has {len(found)} columns named {name!r}, but needs one. Its header is {header[:12]}."
        )
    return found[0]


def _check_rows(header: list[str], rows: Rows, path: Path) -> None:
    if not rows:
        raise ValueError(f"{path} has a header but no rows.")
    named = max(index for index, name in enumerate(header) if name) + 1
    for line, cells in rows:
        if len(cells) < named or any(cells[named:]):
            raise ValueError(
                f"{path}, line {line}: the cells {cells[:6]} do not fit the header's {named} columns. "
                "Remove notes from the table, and quote cells that hold the delimiter."
            )
    line, last = rows[-1]
    earlier = (
        {cell for _, cells in rows[:-1] for cell in cells} if any(map(_TOTAL.fullmatch, last)) else set(last)
    )
    if any(_TOTAL.fullmatch(cell) and cell not in earlier for cell in last):
        raise ValueError(f"{path}, line {line} is a row of totals, not a sample. Remove it.")


def _features(
    names: list[str], rows: Rows, marks: Sequence[str], path: Path
) -> Float[np.ndarray, "rows columns"]:
    """Numbers in one convention for the whole file. If two would read it differently, it is refused."""
    readings, failures = {}, []
    for mark in marks:
        cells = ((line, name, cell) for line, row in rows for name, cell in zip(names, row, strict=True))
        if failure := next((each for each in cells if not _NUMBERS[mark].fullmatch(each[2])), None):
            failures.append(failure)
        else:
            readings[mark] = np.array(
                [[float(cell.translate(_TO_PLAIN[mark])) for cell in row] for _, row in rows]
            )
    if not readings:
        line, name, cell = max(failures)
        raise ValueError(
            f"{path}, line {line}, column {name!r}: {cell!r} is not a number written like the others. "
            f"Fill it in, or leave the column out with `ignore={name!r}`."
        )
    first, *others = readings.values()
    if others and (first != others[0]).any():
        row, column = np.argwhere(first != others[0])[0]
        raise ValueError(
            f"{path}, line {rows[row][0]}: {rows[row][1][column]!r} could be a fraction or a number with "
            "thousands. Say which with `decimal='point'` or `decimal='comma'`."
        )
    if not (abs(first) < 1e38).all():
        raise ValueError(f"{path} holds a number too large for 32 bits. Rescale that column.")
    return first


def _labels(cells: list[tuple[int, str]], path: Path) -> Shaped[np.ndarray, " rows"]:
    spellings: dict[str, str] = {}
    # A spreadsheet may write the class 1 as 1.0 or 1,00.
    labels = [re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", unicodedata.normalize("NFKC", cell)) for _, cell in cells]
    for (line, _), label in zip(cells, labels, strict=True):
        if label.casefold() in _MISSING and (label != "-" or "+" not in labels):
            raise ValueError(
                f"{path}, line {line}: the label is missing ({label!r}). "
                "Fill it in, rename that class, or remove the row."
            )
        if spellings.setdefault(label.casefold(), label) != label and len(label) > 1:
            raise ValueError(
                f"{path}, line {line}: the labels {label!r} and {spellings[label.casefold()]!r} differ only "
                "in case. Spell each class one way."
            )
    return np.array(labels)


def read_csv(
    path: Path,
    label: str,
    *,
    ignore: Sequence[str] = (),
    decimal: str | None = None,
    encoding: str | None = None,
) -> Labelled:
    """Every named column but `label` and those in `ignore` is a feature."""
    label = _tidy(label)
    delimiter, header, rows = _find_table(read_text(path, encoding), label, path)
    _check_rows(header, rows, path)
    target = _column(header, label, path)
    left_out = {target, *(_column(header, name, path) for name in ignore)}
    unnamed = {index for index, name in enumerate(header) if re.fullmatch(r"(Unnamed: \d+)?", name)}
    if any(any(cells[index : index + 1]) for index in unnamed for _, cells in rows):
        warnings.warn(
            f"{path} has a column with no name, such as a row number. It is left out.", stacklevel=2
        )
    kept = [index for index in range(len(header)) if index not in left_out | unnamed]
    if not kept:
        raise ValueError(f"{path} has no feature columns left. Ignore fewer.")
    values = [(line, [cells[index] for index in kept]) for line, cells in rows]
    # Where commas split the cells and no cell holds one, a point is a decimal point.
    plain = delimiter == "," and not any("," in cell for _, cells in values for cell in cells)
    marks = [decimal] if decimal else ["point"] if plain else ["point", "comma"]
    features = _features([header[index] for index in kept], values, marks, path)
    return Labelled(features, _labels([(line, cells[target]) for line, cells in rows], path))
