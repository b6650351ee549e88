"""Signs in a table that its rows come in groups, such as several from each patient."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Shaped

from genbound_jax.reading.identifiers import groups_in_names, has_identifier_name, is_identifier
from genbound_jax.report import Note

# An identifier names groups if at least this share of the rows repeat one of its values.
REPEATED_SHARE = 0.05


class HiddenGroups(NamedTuple):
    """A column or index that seems to tell groups apart.

    Attributes:
        place: what a message calls it.
        is_whole: whether its values are the groups' names, and do not just start with them.
    """

    place: str
    groups: int
    rows: int
    is_whole: bool

    @property
    def sign(self) -> str:
        """What was found. It quotes no value."""
        subject = f"The column {self.place}" if self.is_whole else f"The start of the names in {self.place}"
        counts = f"{self.groups:,} values in {self.rows:,} rows"
        return f"{subject} looks like an identifier, and it repeats, with {counts}."

    def note(self, remedy: str) -> Note:
        """The same for a report, with why it matters."""
        return Note(
            f"{self.sign} If rows that share one are split between training and testing, the gap can look "
            f"far smaller than it is on new ones. {remedy}",
            "hidden_groups",
        )


def _columns(table: pd.DataFrame | pd.Series) -> Iterator[tuple[object, pd.Series]]:
    for level, name in enumerate(table.index.names):
        yield name, pd.Series(table.index.get_level_values(level))
    if table.ndim == 2:
        yield from table.items()


def _distinct(column: pd.Series) -> list[str] | None:
    try:
        return list(map(str, column.dropna().unique()))
    except (TypeError, NotImplementedError):  # Its cells hold lists or arrays.
        return None


def repeated_identifier(table: pd.DataFrame | pd.Series) -> HiddenGroups | None:
    """The first column or index that is an identifier, and repeats."""
    for name, column in _columns(table):
        if not isinstance(name, str) or (column.dtype.kind == "f" and not has_identifier_name(name)):
            continue
        distinct = _distinct(column)
        if distinct is None or column.notna().sum() - len(distinct) < REPEATED_SHARE * len(table):
            continue
        if is_identifier(name, distinct):
            return HiddenGroups(repr(name), len(distinct), len(table), is_whole=True)
    return None


def _are_classes(groups: Shaped[np.ndarray, " rows"], labels: Shaped[np.ndarray, "rows ..."] | None) -> bool:
    """Whether the groups are just the labels, as in names such as cat_001."""
    if labels is None or labels.ndim != 1:
        return False
    return len(set(zip(groups, labels, strict=True))) == len(set(groups)) == len(set(labels))


def groups_inside_names(
    table: pd.DataFrame | pd.Series, labels: Shaped[np.ndarray, "rows ..."] | None
) -> HiddenGroups | None:
    """The first column or index of names that start with a group's, such as voice_S07_3."""
    for name, column in _columns(table):
        if pd.api.types.infer_dtype(column, skipna=False) != "string" or column.isna().any():
            continue
        groups = groups_in_names(column.tolist())
        if groups is not None and not _are_classes(groups, labels):
            place = "the index" if not name else repr(name)
            return HiddenGroups(place, int(groups.max()) + 1, len(table), is_whole=False)
    return None
