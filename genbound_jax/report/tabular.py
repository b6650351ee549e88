"""A small table with a title, as text or as HTML. Every table that the package prints is one of these."""

from __future__ import annotations

import html
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from tabulate import tabulate

from genbound_jax.report.notes import Note

CAUTION = "Read this before you quote these figures."
# The headings of the columns that hold words, and not figures.
_WORDS = ("description", "notes")


def number_cell(value: float | None) -> str:
    """A figure, or nothing."""
    return "" if value is None else f"{value:.4f}"


def interval_cell(interval: tuple[float, float] | None) -> str:
    """Both ends, or nothing."""
    return "[{:.4f}, {:.4f}]".format(*interval) if interval else ""


def _escaped(text: str) -> str:
    # Notebooks take text between dollar signs for mathematics, unless an element parts them.
    return html.escape(text).replace("$", "<span>$</span>")


def _paragraphs(lines: Sequence[str]) -> str:
    return "".join(f"<p>{_escaped(line)}</p>" for line in lines)


class TextTable(NamedTuple):
    """A table of text. A column that has nothing but its header is left out.

    Attributes:
        title: lines above the table, or "".
        rows: the header, and then the rows, each of which starts with its name. A row may end early.
        legend: lines below the table.
    """

    title: str
    rows: Sequence[Sequence[str]]
    legend: Sequence[str] = ()

    def with_notes(self, notes: Sequence[Note]) -> TextTable:
        """The table with the serious notes above its figures, and the routine ones at its end."""
        serious = [f"Note: {note}" for note in notes if note.is_serious]
        routine = [f"Note: {note}" for note in notes if not note.is_serious]
        title = "\n".join([self.title, CAUTION, *serious]) if serious else self.title
        return TextTable(title, self.rows, [*self.legend, *routine])

    def _shown_rows(self) -> list[tuple[str, ...]]:
        names, *others = itertools.zip_longest(*self.rows, fillvalue="")
        filled = [column for column in others if any(column[1:])]
        return list(zip(names, *filled, strict=True))

    def text(self) -> str:
        """Names to the left and values to the right, in columns as wide as they need.

        >>> print(TextTable("Sizes", [["", "n", "m"], ["small", "10", ""], ["large", "1000", ""]]).text())
        Sizes
                  n
        small    10
        large  1000
        """
        rows = self._shown_rows()
        alignment = ["left"] + ["left" if title in _WORDS else "right" for title in rows[0][1:]]
        # The header goes in as a row, since tabulate would widen the columns of a true header.
        table = tabulate(rows, tablefmt="plain", colalign=alignment, disable_numparse=True)
        return "\n".join(filter(None, [self.title, table, *self.legend]))

    def html(self) -> str:
        """The same for a notebook. All text is escaped."""
        header, *body = ([_escaped(cell) for cell in row] for row in self._shown_rows())
        table = tabulate(body, header, tablefmt="unsafehtml", stralign=None, disable_numparse=True)
        return f"<div>{_paragraphs(self.title.splitlines())}{table}{_paragraphs(self.legend)}</div>"


class PrintedAsTable:
    """A base for values that show themselves as one table, in a terminal and in a notebook."""

    def _table(self) -> TextTable:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html()
