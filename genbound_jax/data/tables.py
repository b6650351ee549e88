"""A table's features and labels: which columns and rows are used, and a note on all that is not."""

from __future__ import annotations

import os
import re
import unicodedata
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from jaxtyping import Bool, Shaped

from genbound_jax.data import cells
from genbound_jax.data.cells import Mark
from genbound_jax.data.columns import Fault, Feature, LeftOut, Text, understand
from genbound_jax.data.encoding import Table
from genbound_jax.data.frames import Frame, column_index, of_dataframe, read_frame
from genbound_jax.data.labelled import note_doubts
from genbound_jax.support.arrays import check_choice

_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum(me)?:?|gesamt", re.IGNORECASE)
_SHOWN_FAULTS = 20


def _place(frame: Frame, column: pd.Series, row: int) -> str:
    return f"{frame.unit} {column.index[row]}"


def _check_no_totals(frame: Frame) -> None:
    for column in frame.columns:
        last = column.iloc[-1]
        if isinstance(last, str) and _TOTAL.fullmatch(cells.tidy(last)) and (column == last).sum() == 1:
            raise ValueError(
                f"{frame.name}, {_place(frame, column, -1)} is a row of totals, not a sample. Remove it."
            )


def _labels(frame: Frame, column: pd.Series) -> tuple[Shaped[np.ndarray, " kept"], Bool[np.ndarray, " rows"]]:
    """The labels as text, and which rows have one."""
    text = Text.of(column)
    # A spreadsheet may write the class 1 as 1.0 or 1,00.
    names = [
        re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", unicodedata.normalize("NFKC", cell)) for cell in text.distinct
    ]
    no_label = cells.NO_LABEL - {"-"} if "+" in names else cells.NO_LABEL
    is_label = np.array([name.casefold() not in no_label for name in names])
    spellings: dict[str, str] = {}
    for cell, name in zip(text.distinct, names, strict=True):
        other = spellings.setdefault(name.casefold(), name)
        if other != name and len(name) > 1 and name.casefold() not in no_label:
            raise ValueError(
                f"{frame.name}, {_place(frame, column, text.first_row(cell))}: the labels {name!r} and "
                f"{other!r} differ only in case. Spell each class one way."
            )
    kept = is_label[text.codes]
    if not kept.any():
        raise ValueError(f"No row of {frame.name} has a label in the column {column.name!r}. Check `label`.")
    if not kept.all():
        written = ", ".join(map(repr, np.array(names)[~is_label].tolist()))
        warnings.warn(
            f"{(~kept).sum():,} of {len(kept):,} rows have no label (written as {written}) and are left out, "
            f"first {_place(frame, column, int(kept.argmin()))}.",
            stacklevel=3,
        )
    return np.array(names)[text.codes[kept]], kept


def _refuse(frame: Frame, faults: Sequence[tuple[Fault, pd.Series]]) -> ValueError:
    lines = [
        f"  {_place(frame, column, fault.row)}, column {fault.name!r}: "
        f"{cells.tidy(column.iloc[fault.row])!r:.40} {fault.problem}"
        for fault, column in faults[:_SHOWN_FAULTS]
    ]
    if len(faults) > _SHOWN_FAULTS:
        lines.append(f"  and {len(faults) - _SHOWN_FAULTS} more")
    remedy = "Mend those cells or empty them, or leave a column out with `ignore`."
    return ValueError("\n".join([f"{frame.name} has columns that cannot be read:", *lines, remedy]))


def _indices(frame: Frame, wanted: Sequence[str] | str) -> set[int]:
    names = [str(column.name) for column in frame.columns]
    listed = [wanted] if isinstance(wanted, str) else wanted
    return {column_index(names, cells.tidy(name), frame.name) for name in listed}


def read_table(
    source: str | os.PathLike[str] | pd.DataFrame,
    label: str | int,
    *,
    ignore: Sequence[str] = (),
    keep: Sequence[str] = (),
    decimal: Mark | None = None,
    encoding: str | None = None,
) -> Table:
    """The features and classes of a DataFrame, or of a CSV, TSV, .data, .xlsx or Parquet file.

    Identifiers, row counters, free text, dates and rows with no label are left out, with a warning.

    Args:
        source: a path or a DataFrame.
        label: the column of the classes: its name, or else its position from 1.
        ignore: columns that are no features.
        keep: columns to use though they look like no features.
        decimal: "point" or "comma", where the numbers leave that open.
        encoding: that of a text file which is not Unicode or Windows-1252.

    >>> frame = pd.DataFrame({"depth": [1.5, None, 4.5], "site": ["a", "b", "a"], "kind": ["x", "y", "x"]})
    >>> table = read_table(frame, "kind")
    >>> table.columns, table.labels.tolist()
    (('depth', 'site'), [0, 1, 0])
    """
    check_choice("decimal", decimal, (*cells.MARKS, None))
    if isinstance(source, pd.DataFrame):
        frame = of_dataframe(source, "The DataFrame", decimal)
    else:
        frame = read_frame(Path(source), cells.tidy(label), decimal, encoding)
    (target,), ignored, forced = (_indices(frame, names) for names in ([str(label)], ignore, keep))
    labels, has_label = _labels(frame, frame.columns[target])
    _check_no_totals(frame)

    features, left_out, faults = [], [], []
    for index, whole in enumerate(frame.columns):
        if index == target or index in ignored:
            continue
        column = whole if has_label.all() else whole[has_label]
        match understand(column, frame.marks, keep=index in forced):
            case Feature() as feature:
                features.append(feature)
            case LeftOut(name, reason) if name or reason != "empty":
                left_out.append(f"{name or index + 1!r} ({reason})")
            case Fault() as fault:
                faults.append((fault, column))
    if faults:
        raise _refuse(frame, faults)
    unused = f"Left out of the features: {', '.join(left_out)}. To use a column, name it in `keep`."
    if not features:
        raise ValueError(
            f"{frame.name} has no feature columns left. {unused if left_out else 'Ignore fewer.'}"
        )
    if left_out:
        warnings.warn(unused, stacklevel=2)
    values = np.stack([feature.values for feature in features], 1)
    note_doubts(values, labels)
    names, are_categories = zip(*((each.name, each.is_category) for each in features), strict=True)
    return Table(values, labels, names, are_categories, np.flatnonzero(has_label))
