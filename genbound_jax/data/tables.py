"""A table's features, labels and groups: which columns and rows are used, and a note on all that is not."""

from __future__ import annotations

import collections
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

from genbound_jax.data.columns import CellError, ColumnReading, ColumnText, Feature, holds_lists, read_column
from genbound_jax.data.frames import Frame, of_dataframe, read_frame
from genbound_jax.data.labelled_table import LabelledTable
from genbound_jax.reading import cells
from genbound_jax.reading.copies import find_copies
from genbound_jax.reading.identifiers import HiddenGroups, groups_in_row_names
from genbound_jax.reading.labels import doubted_labels, group_numbers
from genbound_jax.reading.parts import as_pandas
from genbound_jax.report import Note
from genbound_jax.support.arrays import ArrayInput, check_choice

_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum(me)?:?|gesamt", re.IGNORECASE)
_MOST_HEADINGS = 3
_ROWS_COMPARED = 200
# Where a column has this many rows for each of its words, a word that stands only once is a surprise.
_ROWS_A_CATEGORY = 4
_SHOWN_FAULTS = 20
# A spreadsheet may write the class 1 as 1.0 or 1,00.
_WHOLE_NUMBER = re.compile(r"^(-?\d+)[.,]0{1,2}$")
# Sodium and a given name. No program writes a missing value so.
_WORDS_LIKE_NO_LABEL = ("Na", "Nan")
_Text = Shaped[np.ndarray, " rows"]
_Flags = Bool[np.ndarray, " rows"]
_Readings = Mapping[int, ColumnReading]  # By the place of the column.


def _check_no_totals(frame: Frame) -> None:
    """Refuses a last row with a word such as "Total" that no other row has."""
    for column in frame.columns[: frame.width]:
        last = column.iloc[-1]
        says_total = isinstance(last, str) and _TOTAL.fullmatch(cells.tidy(last))
        if says_total and (column == last).sum() == 1:
            raise ValueError(f"{frame.name}, {frame.place(-1)} is a row of totals, not a sample. Remove it.")


def _first_cells(column: pd.Series, count: int) -> list[str]:
    """The first cells as tidy text, with the empty one for each that is missing."""
    text = ColumnText.of(column.head(count))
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


def _check_no_headings(frame: Frame, labels: pd.Series) -> None:
    """Refuses first rows that hold names, units or types, which would become samples and classes.

    They are such for as long as their label is no class, and over two thirds of their cells are odd.
    """
    top = min(_MOST_HEADINGS, len(labels) - 2)
    first_labels = _first_cells(labels, cells.SAMPLE_SIZE)
    classes = set(first_labels[top:]) - {""}
    if top < 1 or labels.dtype.kind in "biuf" or first_labels[0] in classes:
        return
    columns = frame.columns[: frame.width]
    headings: list[int] = []
    by_column = [_belong(column, top) for column in columns]
    for row, verdicts in enumerate(zip(*by_column, strict=True)):
        strangers, natives = verdicts.count(False), verdicts.count(True)
        # One odd cell is a fault of that cell. Under a heading, a row of flags may have no more.
        least = 1 if headings else 2
        if first_labels[row] in classes or strangers < least or strangers <= 2 * natives:
            break
        headings.append(row)
    if any(first_labels[row] for row in headings):  # A row without a label is left out anyway, and counted.
        shown = [cells.tidy(column.iloc[0]) for column in columns[:6]]
        raise ValueError(
            f"{frame.name}, {' and '.join(map(frame.place, headings))}: this looks like a second header or a "
            f"row of types, not like a sample. It starts with {shown}. Remove it. If the last header of a "
            "file holds the names that you want, give `label` as that header spells it."
        )


def _are_names(spellings: list[str]) -> Bool[np.ndarray, " distinct"]:
    """Which different cells name a class or a group, and do not say that there is none."""
    no_name = cells.NO_LABEL - {"-"} if "+" in spellings else cells.NO_LABEL
    is_name = np.array([spelling.casefold() not in no_name for spelling in spellings], bool)
    are_words = any(not cells.marks_of(name) for name in itertools.compress(spellings, is_name))
    return is_name | np.isin(spellings, _WORDS_LIKE_NO_LABEL) if are_words else is_name


def _names(frame: Frame, column: pd.Series, what: str, *, keep: bool = False) -> tuple[_Text, _Flags]:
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
                f"{frame.name}, {frame.place(int(np.argmax(text.codes == place)))}: the {what} {name!r} and "
                f"{other!r} differ only in case or by a full stop. Spell each one way."
            )
    return np.array(names)[text.codes], is_name[text.codes]


def _labelled_rows(frame: Frame, column: pd.Series, *, keep: bool) -> tuple[_Text, _Flags, list[Note]]:
    """Each row's label, whether it has one, and a note on the rows that have none."""
    names, has_label = _names(frame, column, "labels", keep=keep)
    if not has_label.any():
        raise ValueError(f"No row of {frame.name} has a label in the column {column.name!r}. Check `label`.")
    if has_label.all():
        return names, has_label, []
    lacking = (~has_label).sum()
    spellings = dict.fromkeys(names[~has_label].tolist())
    remedy = f" If that is the name of a class, give `keep={column.name!r}`." if any(spellings) else ""
    warnings.warn(
        f"{lacking:,} of {len(names):,} rows have no label (written as {', '.join(map(repr, spellings))}) "
        f"and are left out, first {frame.place(int(has_label.argmin()))}.{remedy}",
        stacklevel=3,
    )
    text = f"{lacking:,} of the table's {len(names):,} rows have no label, and were left out."
    return names, has_label, [Note(text, "left_out")]


def _group_numbers(frame: Frame, column: pd.Series) -> Int[np.ndarray, " rows"]:
    """The group of each row, from 0 in the order of first appearance."""
    names, has_group = _names(frame, column, "groups")
    if not has_group.all():
        raise ValueError(
            f"{frame.name}, {frame.place(int(has_group.argmin()))}: the column {column.name!r} names no "
            f"group, in {(~has_group).sum():,} of {len(names):,} rows. Any of them could belong with any "
            "other row. Fill in their groups, or remove them. If NA or the like is a group's name, rename it."
        )
    numbers = group_numbers(names, len(names))
    if not numbers.any():
        raise ValueError(
            f"All rows of {frame.name} have one value in the column {column.name!r}, so no group could be "
            "held out. Check `groups`."
        )
    return numbers.astype(np.int32)


def _read_columns(
    frame: Frame, labels: _Text, *, skipped: Collection[int], kept: Collection[int]
) -> _Readings:
    """What each column that is not `skipped` is. One error names all the columns that cannot be read."""
    classes, _ = pd.factorize(labels)
    readings, faults = {}, []
    for index, column in enumerate(frame.columns):
        if index in skipped:
            continue
        is_wanted = index < frame.width or index in kept
        try:
            reading = read_column(column, frame.marks, keep=index in kept)
        except CellError as error:
            cell = cells.tidy(column.iloc[error.row])
            fault = f"  {frame.place(error.row)}, column {column.name!r}: {cell!r:.40} {error.problem}"
            faults += [fault] if is_wanted else []
            continue
        if index not in kept and isinstance(reading, Feature) and reading.copies_label(classes):
            reading = "a copy of the label"
        if is_wanted or isinstance(reading, HiddenGroups):
            readings[index] = reading
    if len(faults) > _SHOWN_FAULTS:
        faults[_SHOWN_FAULTS:] = [f"  and {len(faults) - _SHOWN_FAULTS} more"]
    if faults:
        remedy = "Mend those cells or empty them, or leave a column out with `ignore`."
        raise ValueError("\n".join([f"{frame.name} has columns that cannot be read:", *faults, remedy]))
    return readings


def _check_no_repeated_identifier(frame: Frame, readings: _Readings, *, has_groups: bool) -> None:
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


def _features(frame: Frame, readings: _Readings) -> dict[int, Feature]:
    """The features, with a warning of the columns that are left out. Empty margins need none."""
    features = {index: reading for index, reading in readings.items() if isinstance(reading, Feature)}
    left_out = [
        f"{frame.columns[index].name or index + 1!r} ({reading})"
        for index, reading in readings.items()
        if isinstance(reading, str) and (frame.columns[index].name or reading != "empty")
    ]
    note = f"Left out of the features: {', '.join(left_out)}. To use a column, name it in `keep`."
    if not features:
        raise ValueError(f"{frame.name} has no feature columns left. {note if left_out else 'Ignore fewer.'}")
    if left_out:
        warnings.warn(note, stacklevel=3)
    return features


def _hints_of_groups(frame: Frame, readings: _Readings, labels: _Text) -> list[Note]:
    """A note if the index, or a column that was left out, has names such as voice_S07_3."""
    left_out = [frame.columns[index] for index, reading in readings.items() if isinstance(reading, str)]
    names = pd.DataFrame({column.name: column.array for column in left_out}, frame.columns[0].index)
    found = groups_in_row_names(names, labels)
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
    decimal: cells.Mark | None = None,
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

    kept = _find_all(frame, keep)
    if groups is not None and frame.find(groups) in kept:
        raise ValueError(f"The column {groups!r} is in both `groups` and `keep`. Name it in one of them.")
    label_column = frame.columns[frame.find(label)]
    _check_no_headings(frame, label_column)
    labels, has_label, unlabelled = _labelled_rows(frame, label_column, keep=frame.find(label) in kept)
    _check_no_totals(frame)
    if unlabelled:
        labels = labels[has_label]
        frame = frame._replace(columns=[column[has_label] for column in frame.columns])

    numbered = None if groups is None else _group_numbers(frame, frame.columns[frame.find(groups)])
    skipped = _find_all(frame, named) | _find_all(frame, ignore)
    readings = _read_columns(frame, labels, skipped=skipped, kept=kept)
    _check_no_repeated_identifier(frame, readings, has_groups=groups is not None)
    features = _features(frame, readings)

    values = np.stack([feature.values for feature in features.values()], 1)
    doubts = doubted_labels(labels)
    hints = _hints_of_groups(frame, readings, labels) if groups is None else []
    for note in (*hints, *find_copies(values, labels, numbered).notes):
        warnings.warn(str(note), stacklevel=2)
    return LabelledTable(
        values=values,
        label_names=labels,
        columns=tuple(str(frame.columns[index].name) for index in features),
        are_categories=tuple(feature.is_category for feature in features.values()),
        rows=np.flatnonzero(has_label),
        groups=numbered,
        notes=(*hints, *doubts, *unlabelled),
    )
