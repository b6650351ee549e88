"""A table's features, labels and groups: which columns and rows are used, and a note on all that is not."""

from __future__ import annotations

import itertools
import os
import re
import unicodedata
import warnings
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int, Shaped

from genbound_jax.data.columns import (
    ColumnReading,
    Fault,
    Feature,
    LeftOut,
    holds_lists,
    read_column,
)
from genbound_jax.data.doubts import copies_label, doubted_labels
from genbound_jax.data.frames import Frame, of_dataframe, read_frame
from genbound_jax.data.labelled_table import LabelledTable
from genbound_jax.data.stray_rows import check_no_headings, check_no_totals
from genbound_jax.reading import cells
from genbound_jax.reading.cells import ColumnText, Mark
from genbound_jax.reading.containers import as_pandas
from genbound_jax.reading.copies import find_copies
from genbound_jax.reading.grouping import group_numbers
from genbound_jax.reading.hidden_groups import HiddenGroups, groups_inside_names
from genbound_jax.report import Note
from genbound_jax.support.arrays import ArrayInput, check_choice

_SHOWN_FAULTS = 20
# A spreadsheet may write the class 1 as 1.0 or 1,00.
_WHOLE_NUMBER = re.compile(r"^(-?\d+)[.,]0{1,2}$")
# Sodium and a given name. No program writes a missing value so.
_WORDS_LIKE_NO_LABEL = ("Na", "Nan")


def _are_names(spellings: list[str]) -> Bool[np.ndarray, " distinct"]:
    """Which different cells name a class or a group, and do not say that there is none."""
    no_name = cells.NO_LABEL - {"-"} if "+" in spellings else cells.NO_LABEL
    is_name = np.array([spelling.casefold() not in no_name for spelling in spellings], bool)
    are_words = any(not cells.marks_of(name) for name in itertools.compress(spellings, is_name))
    return is_name | np.isin(spellings, _WORDS_LIKE_NO_LABEL) if are_words else is_name


def _names(
    frame: Frame, column: pd.Series, what: str, *, keep: bool = False
) -> tuple[Shaped[np.ndarray, " rows"], Bool[np.ndarray, " rows"]]:
    """Each row's label or group as text, and whether it has one.

    Args:
        frame: the table.
        column: one of its columns.
        what: what messages call the column's values.
        keep: whether only an empty cell stands for no value.
    """
    if holds_lists(column):
        raise ValueError(
            f"{frame.name}: the column {column.name!r} holds lists, but {what} need one value in each row."
        )
    text = ColumnText.of(column)
    names = [_WHOLE_NUMBER.sub(r"\1", unicodedata.normalize("NFKC", cell)) for cell in text.distinct]
    is_name = np.array(names) != "" if keep else _are_names(names)

    spellings: dict[str, str] = {}
    for place in np.argsort(is_name, kind="stable"):  # NA comes before Na, which it puts in doubt.
        name = names[place]
        other = spellings.setdefault(name.casefold().removesuffix("."), name)
        if is_name[place] and other != name and max(len(name), len(other)) > 1:
            raise ValueError(
                f"{frame.name}, {frame.place(text.first_row(text.distinct[place]))}: the {what} {name!r} and "
                f"{other!r} differ only in case or by a full stop. Spell each one way."
            )
    return np.array(names)[text.codes], is_name[text.codes]


def _labels(
    frame: Frame, column: pd.Series, *, keep: bool
) -> tuple[Shaped[np.ndarray, " kept"], Bool[np.ndarray, " rows"]]:
    """The labels as text, and which rows have one."""
    names, has_label = _names(frame, column, "labels", keep=keep)
    if not has_label.any():
        raise ValueError(f"No row of {frame.name} has a label in the column {column.name!r}. Check `label`.")
    if not has_label.all():
        spellings = dict.fromkeys(names[~has_label].tolist())
        first = frame.place(int(has_label.argmin()))
        remedy = f" If that is the name of a class, give `keep={column.name!r}`." if any(spellings) else ""
        warnings.warn(
            f"{(~has_label).sum():,} of {len(names):,} rows have no label (written as "
            f"{', '.join(map(repr, spellings))}) and are left out, first {first}.{remedy}",
            stacklevel=3,
        )
    return names[has_label], has_label


def _unlabelled_rows(has_label: Bool[np.ndarray, " rows"]) -> list[Note]:
    text = f"{(~has_label).sum():,} of the table's {len(has_label):,} rows have no label, and were left out."
    return [] if has_label.all() else [Note(text, "left_out")]


def _group_numbers(
    frame: Frame, column: pd.Series, kept: Bool[np.ndarray, " rows"]
) -> Int[np.ndarray, " kept"]:
    """The group of each row that is kept, from 0 in the order of first appearance."""
    names, has_group = _names(frame, column, "groups")
    lacking = kept & ~has_group
    if lacking.any():
        raise ValueError(
            f"{frame.name}, {frame.place(int(lacking.argmax()))}: the column {column.name!r} names no group, "
            f"in {lacking.sum():,} of {kept.sum():,} rows. Any of them could belong with any other row. Fill "
            "in their groups, or remove them. If NA or the like is the name of a group, rename it."
        )
    numbers = group_numbers(names[kept], int(kept.sum()))
    if not numbers.any():
        raise ValueError(
            f"All rows of {frame.name} have one value in the column {column.name!r}, so no group could be "
            "held out. Check `groups`."
        )
    return numbers.astype(np.int32)


def _is_copy(reading: ColumnReading, classes: Int[np.ndarray, " kept"]) -> bool:
    """Whether a feature is the label under other names, wherever it has a value."""
    if not isinstance(reading, Feature):
        return False
    present = reading.are_present()
    if present.all():
        return copies_label(reading.values, classes)
    return copies_label(reading.values[present], classes[present])


def _read_columns(
    frame: Frame,
    has_label: Bool[np.ndarray, " rows"],
    labels: Shaped[np.ndarray, " kept"],
    *,
    skipped: Collection[int],
    kept: Collection[int],
) -> dict[int, ColumnReading]:
    """What each column that is not `skipped` is, by its place in `frame.all_columns`."""
    classes, _ = pd.factorize(labels)
    readings: dict[int, ColumnReading] = {}
    for index, whole in enumerate(frame.all_columns):
        if index in skipped:
            continue
        column = whole if has_label.all() else whole[has_label]
        reading = read_column(column, frame.marks, keep=index in kept)
        is_index_level = index >= len(frame.columns)
        if index in kept or isinstance(reading, HiddenGroups):
            readings[index] = reading
        elif not is_index_level:
            is_copy = _is_copy(reading, classes)
            readings[index] = LeftOut(str(column.name), "a copy of the label") if is_copy else reading
    return readings


def _check_no_faults(
    frame: Frame, readings: Mapping[int, ColumnReading], rows: Int[np.ndarray, " kept"]
) -> None:
    """One error for all the columns that cannot be read."""
    columns = frame.all_columns
    lines = []
    for index, fault in readings.items():
        if isinstance(fault, Fault):
            row = rows[fault.row]
            cell = cells.tidy(columns[index].iloc[row])
            lines.append(f"  {frame.place(row)}, column {fault.name!r}: {cell!r:.40} {fault.problem}")
    if not lines:
        return
    if len(lines) > _SHOWN_FAULTS:
        lines[_SHOWN_FAULTS:] = [f"  and {len(lines) - _SHOWN_FAULTS} more"]
    remedy = "Mend those cells or empty them, or leave a column out with `ignore`."
    raise ValueError("\n".join([f"{frame.name} has columns that cannot be read:", *lines, remedy]))


def _check_no_repeated_identifier(
    frame: Frame, readings: Mapping[int, ColumnReading], *, has_groups: bool
) -> None:
    """Asks what a repeated identifier is. Rows that share one are not independent samples."""
    repeated = [reading for reading in readings.values() if isinstance(reading, HiddenGroups)]
    if not repeated:
        return
    first, *others = repeated
    name = first.place
    in_place = " in place of the present one" if has_groups else ""
    also = f"\nThe same goes for {', '.join(other.place for other in others)}." if others else ""
    raise ValueError(
        f"{frame.name}: {first.note('Say what the column is:')}\n"
        f"  a group, such as a patient, that trains or is held out whole: `groups={name}`{in_place}\n"
        f"  a feature: `keep={name}`\n"
        f"  neither: `ignore={name}`{also}"
    )


def _features(frame: Frame, readings: Mapping[int, ColumnReading]) -> list[Feature]:
    """The features, with a note on the columns that are left out. Empty margins need none."""
    features = [reading for reading in readings.values() if isinstance(reading, Feature)]
    left_out = [
        f"{reading.name or index + 1!r} ({reading.reason})"
        for index, reading in readings.items()
        if isinstance(reading, LeftOut) and reading != LeftOut("", "empty")
    ]
    note = f"Left out of the features: {', '.join(left_out)}. To use a column, name it in `keep`."
    if not features:
        raise ValueError(f"{frame.name} has no feature columns left. {note if left_out else 'Ignore fewer.'}")
    if left_out:
        warnings.warn(note, stacklevel=3)
    return features


def _groups_in_row_names(
    frame: Frame,
    readings: Mapping[int, ColumnReading],
    rows: Int[np.ndarray, " kept"],
    labels: Shaped[np.ndarray, " kept"],
) -> list[Note]:
    """A note if the index, or a column that was left out, has names such as voice_S07_3."""
    left_out = [frame.columns[index] for index, reading in readings.items() if isinstance(reading, LeftOut)]
    names = pd.DataFrame({column.name or "": column.array for column in left_out}, frame.columns[0].index)
    found = groups_inside_names(names.iloc[rows], labels)
    remedy = "To hold out whole groups, put that part into a column of its own, and name it in `groups`."
    return [found.note(remedy)] if found else []


def _find_all(frame: Frame, wanted: Sequence[str] | str) -> set[int]:
    listed = [wanted] if isinstance(wanted, str) else wanted
    return set(map(frame.find, listed))


def read_table(
    source: str | os.PathLike[str] | ArrayInput,
    label: str | int,
    *,
    groups: str | int | None = None,
    ignore: Sequence[str] = (),
    keep: Sequence[str] = (),
    decimal: Mark | None = None,
    encoding: str | None = None,
) -> LabelledTable:
    """The features and classes of a DataFrame, or of a CSV, TSV, .data, .xlsx or Parquet file.

    A warning names all that is left out: identifiers, row counters, a stored index, free text, dates, a copy
    of the label, and rows with no label.

    A text file may be separated by commas, semicolons, tabs, pipes or spaces. It may have decimal commas,
    thousands separators, a title and empty rows. Of a workbook, the first sheet is read. A row of totals, a
    second header, a row of types and an ARFF file are refused. Columns of lists are left out, so give each
    of their entries a column of its own. The kind of each column is told from the whole table.

    Args:
        source: a path, a DataFrame of pandas or polars, or an Arrow table.
        label: the column of the classes: its name, or else its position from 1.
        groups: the column that says which rows belong together, such as those of one patient. It is no
            feature. Give the result's `groups` to `draw_design` or `study`, which then hold out whole groups.
        ignore: columns that are no features.
        keep: columns to use though they look like no features. If it names the label's column, labels such
            as NA or ? are classes, and only an empty cell is missing.
        decimal: "point" or "comma", where numbers that are written as text leave that open.
        encoding: that of a text file which is not Unicode or Windows-1252.

    Returns:
        A table with `features` of shape (rows, columns), `labels` and `groups` of shape (rows,), the names
        in `columns` and `classes`, and `fit_encoder`, which turns features into a network's inputs.

    Raises:
        ValueError: if a cell cannot be read, or could be read in two ways. Also if an identifier such as
            `patient_id` repeats, and is named in none of `groups`, `keep` and `ignore`.

    >>> frame = pd.DataFrame({"depth": [1.5, None, 4.5], "site": ["a", "b", "a"], "kind": ["x", "y", "x"]})
    >>> table = read_table(frame, "kind")
    >>> table.columns, table.labels.tolist()
    (('depth', 'site'), [0, 1, 0])
    >>> table = read_table(frame, "kind", groups="site")
    >>> table.columns, table.groups.tolist()
    (('depth',), [0, 1, 0])
    """
    check_choice("decimal", decimal, (*cells.MARKS, None))
    if not isinstance(groups, str | int | None):
        raise ValueError(f"`groups` must be the name of one column of the table, but is {groups!r:.60}.")
    named = [cells.tidy(column) for column in (label, groups) if column is not None]
    if isinstance(source, str | os.PathLike):
        frame = read_frame(Path(source), named, decimal, encoding)
    elif isinstance(table := as_pandas(source), pd.DataFrame):
        frame = of_dataframe(table, "The DataFrame", decimal)
    else:
        raise ValueError(f"A table must be a path or a DataFrame, but is a {type(source).__name__}.")

    label_column = frame.all_columns[frame.find(label)]
    check_no_headings(frame, label_column)
    kept = _find_all(frame, keep)
    labels, has_label = _labels(frame, label_column, keep=frame.find(label) in kept)
    check_no_totals(frame)
    rows = np.flatnonzero(has_label)

    numbered = None
    if groups is not None:
        if frame.find(groups) in kept:
            raise ValueError(f"The column {groups!r} is in both `groups` and `keep`. Name it in one of them.")
        numbered = _group_numbers(frame, frame.all_columns[frame.find(groups)], has_label)

    skipped = _find_all(frame, named) | _find_all(frame, ignore)
    readings = _read_columns(frame, has_label, labels, skipped=skipped, kept=kept)
    _check_no_faults(frame, readings, rows)
    _check_no_repeated_identifier(frame, readings, has_groups=groups is not None)
    features = _features(frame, readings)

    values = np.stack([feature.values for feature in features], 1)
    doubts = doubted_labels(labels)
    hints = _groups_in_row_names(frame, readings, rows, labels) if groups is None else []
    for note in (*hints, *find_copies(values, labels, numbered).notes):
        warnings.warn(str(note), stacklevel=2)
    return LabelledTable(
        values=values,
        label_names=labels,
        columns=tuple(feature.name for feature in features),
        are_categories=tuple(feature.is_category for feature in features),
        rows=rows,
        groups=numbered,
        notes=(*hints, *doubts, *_unlabelled_rows(has_label)),
    )
