"""Columns that name a row, or the patient or speaker that it came from, and so describe nothing.

The values alone cannot tell 150 patients from 150 towns. So a column is an identifier only if its name says
so, or if its cells are serial numbers or hashes. How often its values repeat then decides what is done.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Float, Int, Shaped

from genbound_jax.reading import cells
from genbound_jax.reading.parts import tables_in
from genbound_jax.report import Note

if TYPE_CHECKING:
    import pandas
    from jaxtyping import PyTree

# Whom or what several rows are commonly taken from.
_PEOPLE = "patient|participant|speaker|respondent|volunteer|donor|person|individual|identity|writer|proband"
# Alone, these can also head a few words that are categories, as the subjects of a school do.
_PEOPLE_OR_CATEGORIES = "subject|subj|user|customer|client|student|author|player|mouse"
_OTHER_SOURCES = "household|family|animal|case|session|recording|video|lesion|study|group|cluster|pat"
_SOURCES = f"{_PEOPLE}|{_PEOPLE_OR_CATEGORIES}|{_OTHER_SOURCES}"
_ID = "id|uid|uuid|guid|identifier"
_NUMBER = f"{_ID}|no|nr|nbr|num|number|code|key|index|idx|#"

# These match a column's name as `_words` writes it.
_NUMBERED_PERSON = re.compile(
    rf"(.* )?({_PEOPLE}|{_PEOPLE_OR_CATEGORIES}) ?({_NUMBER})|({_ID}) ({_PEOPLE}|{_PEOPLE_OR_CATEGORIES})"
)
_PERSON = re.compile(rf"({_PEOPLE})( ?name)?")
_PERSON_OR_CATEGORY = re.compile(rf"({_PEOPLE_OR_CATEGORIES})( ?name)?")
_ANY_ID = re.compile(rf"(.* )?({_ID}|pid|mrn)|({_ID}) .*|(.* )?({_SOURCES}) ?({_NUMBER})|name|group")
_ROW_NUMBER = re.compile(r"(.* )?(index|idx)|row ?(names?|numbers?|no|nr)")

# The names that pandas, pyarrow, Dask and R's readr give to an index that was saved with the table.
_STORED_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__|Unnamed: \d+(\.\d+)*|\.\.\.1")
_RESET_INDEX = ("index", "level_0")
_SERIAL = re.compile(r"([^\W\d]+[-.#/]?)(\d+)")
_HASH = re.compile(r"(?=.*[a-f])(?=.*\d)[0-9a-f-]{8,}", re.IGNORECASE)
# Where the parts of a name such as voice_S07_3 or S07T3 meet.
_JOINT = re.compile(r"[-_./\\:#]+|(?<=\d)(?=[^\W\d_]+\d+$)")
# Fewer values than this, under a name such as "patient", are yes, no and the like.
_LEAST_PEOPLE = 4
# An identifier names groups if at least this share of the rows repeat one of its values.
REPEATED_SHARE = 0.05


def _words(name: str) -> str:
    """A column's name as lower-case words.

    >>> _words("PatientID"), _words("subject#"), _words("lactic_acid")
    ('patient id', 'subject #', 'lactic acid')
    """
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return " ".join(re.findall(r"[^\W_]+|#", spaced)).lower()


def is_stored_index(name: str) -> bool:
    """Whether a name is one that a library gives to the index that it saves with a table."""
    return bool(_STORED_INDEX.fullmatch(name))


def _is_counter(values: Float[np.ndarray, " rows"]) -> bool:
    """Whether whole numbers never repeat, and run in order with few gaps or fill a range from 0 or 1."""
    steps = np.diff(values)
    span = np.ptp(values) + 1
    is_in_order = (steps > 0).all() or (steps < 0).all()
    if is_in_order and span <= 2 * len(values):
        return True
    return values.min() in (0, 1) and span == len(values) == len(np.unique(values))


def row_numbering(name: str, values: Float[np.ndarray, " rows"]) -> str | None:
    """What to call a column of numbers that only numbers the rows, or None if it does not."""
    if len(values) <= cells.FEW or not (values == values.round()).all():
        return None
    if _is_counter(values):
        return "a row counter"
    if name in _RESET_INDEX and len(np.unique(values)) > cells.FEW:
        return "a stored index"
    if _ROW_NUMBER.fullmatch(_words(name)) and 2 * len(np.unique(values)) > len(values):
        return "an identifier"
    return None


def has_identifier_name(name: str) -> bool:
    """Whether a column of this name could be an identifier, even if it holds plain numbers."""
    words = _words(name)
    patterns = (_NUMBERED_PERSON, _PERSON, _PERSON_OR_CATEGORY, _ANY_ID)
    return any(pattern.fullmatch(words) for pattern in patterns)


def _are_serial_numbers(values: Sequence[str]) -> bool:
    """Whether all are one prefix and a number, such as P007. Short numbers, as in chr21, are categories."""
    serials = [found for value in values if (found := _SERIAL.fullmatch(value))]
    prefixes = {serial[1] for serial in serials}
    if len(serials) < len(values) or len(prefixes) != 1:
        return False
    return any(len(serial[2]) >= 3 for serial in serials)


def _has_fractions(values: Sequence[str]) -> bool:
    numbers = (cells.number(value, "point") for value in values)
    return any(number is not None and not number.is_integer() for number in numbers)


def is_identifier(name: str, values: Sequence[str]) -> bool:
    """Whether a column is an identifier.

    Args:
        name: the column's name.
        values: its different values, as tidy text, without those that are missing.

    >>> is_identifier("speaker", ["ada", "bo", "cy", "di"]), is_identifier("colour_id", ["1", "2", "3", "4"])
    (True, False)
    """
    if len(values) < _LEAST_PEOPLE:
        return False
    words = _words(name)
    some = cells.sample_of(values)
    if len(values) <= cells.FEW:
        are_numbered = all(re.search(r"\d", value) for value in values)
        names_people = _NUMBERED_PERSON.fullmatch(words) or _PERSON.fullmatch(words)
        is_named = bool(names_people or (are_numbered and _PERSON_OR_CATEGORY.fullmatch(words)))
        return is_named and not _has_fractions(some)
    if has_identifier_name(name):
        return not _has_fractions(some)
    are_hashes = all(_HASH.fullmatch(value) and not cells.marks_of(value) for value in some)
    return are_hashes or _are_serial_numbers(some)


def _groups_in_names(names: Sequence[str]) -> Int[np.ndarray, " rows"] | None:
    """The group of each row, if rows have names of their own that start with what several of them share.

    >>> _groups_in_names([f"voice_S{row // 2}_{row % 2}" for row in range(8)]).tolist()
    [0, 0, 1, 1, 2, 2, 3, 3]
    >>> _groups_in_names([f"image_{row}.png" for row in range(8)]) is None
    True
    """
    some = cells.sample_of(names)
    if any(" " in name or cells.DATE.fullmatch(name) or cells.marks_of(name) for name in some):
        return None
    if 2 * len(set(names)) <= len(names) or all(_HASH.fullmatch(name) for name in some):
        return None
    split = [_JOINT.split(name) for name in names]
    for length in range(1, min(map(len, split))):
        if not all(re.search(r"\d", "".join(words[length:])) for words in cells.sample_of(split)):
            return None  # What follows is no number of a take, but a surname or an extension.
        starts: dict[tuple[str, ...], int] = {}
        groups = [starts.setdefault(tuple(words[:length]), len(starts)) for words in split]
        if len(starts) >= _LEAST_PEOPLE:
            return np.array(groups) if len(starts) <= 0.75 * len(names) else None
    return None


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


def _named_columns(data: PyTree) -> Iterator[tuple[object, pandas.Series | pandas.Index]]:
    """The levels of the index and the columns of each table in the data."""
    for table in tables_in(data):
        for level, name in enumerate(table.index.names):
            yield name, table.index.get_level_values(level)
        if table.ndim == 2:
            yield from table.items()


def _repeated_identifier(name: object, column: pandas.Series | pandas.Index) -> HiddenGroups | None:
    if not isinstance(name, str) or (column.dtype.kind == "f" and not has_identifier_name(name)):
        return None
    try:
        distinct = list(map(str, column.dropna().unique()))
    except (TypeError, NotImplementedError):  # Its cells hold lists or arrays.
        return None
    repeats = column.notna().sum() - len(distinct)
    if repeats < REPEATED_SHARE * len(column) or not is_identifier(name, distinct):
        return None
    return HiddenGroups(repr(name), len(distinct), len(column), is_whole=True)


def pair_off(values: Shaped[np.ndarray, " rows"], labels: Shaped[np.ndarray, " rows"]) -> bool:
    """Whether each value goes with one label, and each label with one value."""
    return len(set(zip(values, labels, strict=True))) == len(set(values)) == len(set(labels))


def groups_in_row_names(data: PyTree, labels: Shaped[np.ndarray, "rows ..."] | None) -> HiddenGroups | None:
    """The first column or index of names that start with a group's, such as voice_S07_3."""
    for name, column in _named_columns(data):
        names = column.tolist() if column.dtype.kind in "OU" else []
        are_text = names and all(isinstance(each, str) for each in names)
        groups = _groups_in_names(names) if are_text else None
        if groups is None or (labels is not None and labels.ndim == 1 and pair_off(groups, labels)):
            continue  # Names such as cat_001 start with the class.
        place = repr(name) if name else "the index"
        return HiddenGroups(place, int(groups.max()) + 1, len(names), is_whole=False)
    return None


def hidden_groups_in(data: PyTree, labels: Shaped[np.ndarray, "rows ..."] | None) -> HiddenGroups | None:
    """Rows that share a patient or a speaker are not independent, so the user must say what they are."""
    repeated = (_repeated_identifier(name, column) for name, column in _named_columns(data))
    return next(filter(None, repeated), None) or groups_in_row_names(data, labels)
