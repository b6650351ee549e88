"""Rows that stand in a table but are no samples: a second header or a row of types, and a row of totals."""

from __future__ import annotations

import collections
import re
from collections.abc import Sequence

import pandas as pd

from genbound_jax.data.frames import Frame
from genbound_jax.reading import cells

_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum(me)?:?|gesamt", re.IGNORECASE)
_MOST_HEADINGS = 3
_ROWS_COMPARED = 200
# Where a column has this many rows for each of its words, a word that stands only once is a surprise.
_ROWS_A_CATEGORY = 4


def check_no_totals(frame: Frame) -> None:
    """Refuses a last row with a word such as "Total" that no other row has."""
    for column in frame.columns:
        last = column.iloc[-1]
        says_total = isinstance(last, str) and _TOTAL.fullmatch(cells.tidy(last))
        if says_total and (column == last).sum() == 1:
            raise ValueError(f"{frame.name}, {frame.place(-1)} is a row of totals, not a sample. Remove it.")


def _first_cells(column: pd.Series, count: int) -> list[str]:
    """The first cells as tidy text, with the empty one for each that is missing."""
    text = cells.ColumnText.of(column.head(count))
    spelt = ["" if cells.is_missing(cell) else cell for cell in text.distinct]
    return [spelt[code] for code in text.codes]


def _belong(column: pd.Series, top: int) -> list[bool | None]:
    """Whether each of the `top` first cells is of a kind with those below, or None where nothing tells.

    A word does not belong above numbers, nor above a few repeating words of which it is none.
    """
    if column.dtype.kind in "biuf":
        return [True if is_filled else None for is_filled in column.head(top).notna()]
    first = _first_cells(column, _ROWS_COMPARED)
    below = [cell for cell in first[top:] if cell]
    numbers = sum(bool(cells.marks_of(cell)) for cell in below)
    if numbers > 0.9 * len(below):
        return [bool(cells.marks_of(cell)) if cell else None for cell in first[:top]]
    if below and len(below) >= _ROWS_A_CATEGORY * len(set(below)):
        counts = collections.Counter(first)
        return [counts[cell] > 1 if cell else None for cell in first[:top]]
    return [None] * top


def _heading_rows(columns: Sequence[pd.Series], labels: pd.Series) -> list[int]:
    """The first rows, for as long as their label is no class and over two thirds of their cells are odd."""
    top = min(_MOST_HEADINGS, len(labels) - 2)
    if top < 1 or labels.dtype.kind in "biuf":
        return []
    first_labels = _first_cells(labels, cells.SAMPLE_SIZE)
    classes = set(first_labels[top:]) - {""}
    if first_labels[0] in classes:
        return []

    verdicts = [_belong(column, top) for column in columns]
    headings: list[int] = []
    for row in range(top):
        of_row = [verdict[row] for verdict in verdicts]
        strangers, natives = of_row.count(False), of_row.count(True)
        # One odd cell is a fault of that cell. Under a heading, a row of flags may have no more.
        least = 1 if headings else 2
        if first_labels[row] in classes or strangers < least or strangers <= 2 * natives:
            break
        headings.append(row)
    # A row without a label is left out anyway, and a note counts it.
    return headings if any(first_labels[row] for row in headings) else []


def check_no_headings(frame: Frame, labels: pd.Series) -> None:
    """Refuses first rows that hold names, units or types, which would become samples and classes."""
    rows = _heading_rows(frame.columns, labels)
    if not rows:
        return
    places = " and ".join(map(frame.place, rows))
    shown = [cells.tidy(column.iloc[0]) for column in frame.columns[:6]]
    raise ValueError(
        f"{frame.name}, {places}: this looks like a second header or a row of types, not like a sample. It "
        f"starts with {shown}. Remove it. If the last header of a file holds the names that you want, give "
        "`label` as that header spells it."
    )
