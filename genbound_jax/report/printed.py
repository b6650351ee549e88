"""Where notes stand around a printed table."""

from __future__ import annotations

from collections.abc import Sequence

from genbound_jax.report.notes import Note
from genbound_jax.report.tabular import TextTable

CAUTION = "Read this before you quote these figures."


def with_notes(table: TextTable, notes: Sequence[Note]) -> TextTable:
    """The table with its serious notes above the figures, and its routine ones at the end."""
    serious = [f"Note: {note}" for note in notes if note.is_serious]
    routine = [f"Note: {note}" for note in notes if not note.is_serious]
    title = "\n".join([table.title, CAUTION, *serious]) if serious else table.title
    return TextTable(title, table.rows, [*table.legend, *routine])
