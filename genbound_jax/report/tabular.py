"""A small table with a title, as text or as HTML."""

from __future__ import annotations

import html
from collections.abc import Sequence
from typing import NamedTuple


def number_cell(value: float | None) -> str:
    """A figure, or nothing."""
    return "" if value is None else f"{value:.4f}"


def interval_cell(interval: tuple[float, float] | None) -> str:
    """Both ends, or nothing."""
    return "[{:.4f}, {:.4f}]".format(*interval) if interval else ""


class TextTable(NamedTuple):
    """`rows` starts with the header, and each row with its name. `legend` is lines of text to go below."""

    title: str
    rows: Sequence[Sequence[str]]
    legend: Sequence[str] = ()

    def _columns(self) -> list[Sequence[str]]:
        """The names, and each column that has a value."""
        names, *others = zip(*self.rows, strict=True)
        return [names, *(column for column in others if any(column[1:]))]

    def text(self) -> str:
        """Names to the left and values to the right, in columns as wide as they need.

        >>> print(TextTable("Sizes", [["", "n", "m"], ["small", "10", ""], ["large", "1000", ""]]).text())
        Sizes
                  n
        small    10
        large  1000
        """
        columns = self._columns()
        name_width, *widths = (max(map(len, column)) for column in columns)
        lines = []
        for name, *values in zip(*columns, strict=True):
            cells = [name.ljust(name_width), *map(str.rjust, values, widths)]
            lines.append("  ".join(cells).rstrip())
        return "\n".join([self.title, *lines, *self.legend])

    def html(self) -> str:
        """The same for a notebook. All text is escaped."""

        def element(tag: str, text: str) -> str:
            # Notebooks take text between dollar signs for mathematics, unless an element parts them.
            escaped = html.escape(text).replace("$", "<span>$</span>")
            return f"<{tag}>{escaped}</{tag}>"

        header, *body = zip(*self._columns(), strict=True)
        head = "".join(element("th", cell) for cell in header)
        rows = []
        for name, *values in body:
            cells = [element("th", name), *(element("td", value) for value in values)]
            rows.append(f"<tr>{''.join(cells)}</tr>")
        table = f"<table><thead><tr>{head}</tr></thead><tbody>{''.join(rows)}</tbody></table>"
        legend = "".join(element("p", line) for line in self.legend)
        return f"<div>{element('p', self.title)}{table}{legend}</div>"
