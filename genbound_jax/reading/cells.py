"""What the cells of a table spell: nothing, a number, a truth value or a date."""

from __future__ import annotations

import decimal
import math
import numbers
import re
import unicodedata
from collections.abc import Sequence
from typing import Literal, TypeVar

_Cell = TypeVar("_Cell")
Mark = Literal["point", "comma"]
MARKS: tuple[Mark, ...] = ("point", "comma")
NO_LABEL = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "?", "-"})
# Among numbers these mean nothing too, but a class may well be called so.
MISSING = NO_LABEL | {"none", "unknown", "missing", "<na>", "n.a.", ".", "--", "\u2013", "\u2014"}
TRUTH = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
# A column with at most this many different values is an ordinary category, whatever its cells look like.
FEW = 12
# The kind of a column is told from about this many of its cells.
SAMPLE_SIZE = 2000

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_TIME = r"\d{1,2}:\d\d(:\d\d([.,]\d+)?)?( ?[ap]m)? ?(z|utc|[-+]\d\d:?\d\d)?"
_DAYS = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?",
    r"\d\d?[-/.]\d\d?[-/.](\d\d){1,2}",
    r"\d{4}-\d\d",
    rf"\d\d?\.?[- ]{_MONTH}[- ,]+\d{{2,4}}",
    rf"{_MONTH} \d\d?,? \d{{4}}",
)
DATE = re.compile(rf"({'|'.join(_DAYS)})([ t]{_TIME})?|{_TIME}", re.IGNORECASE)

_INVISIBLE = str.maketrans({"\u200b": "", "\ufeff": "", "\x1a": "", "\0": "", "\u2212": "-"})
_UNITS = re.compile(r" ?[$€£¥] ?| ?%$")


def _number_pattern(mark: str, grouping: str) -> re.Pattern[str]:
    """Numbers with this decimal mark, whose thousands `grouping`, spaces or apostrophes may set apart."""
    whole = rf"[0-9]+|[1-9][0-9]{{0,2}}(?:[{grouping} '\u2019][0-9]{{3}})+"
    digits = rf"(?:{whole})(?:[{mark}][0-9]*)?|[{mark}][0-9]+"
    exponent = r"[eE][-+]?[0-9]+"
    return re.compile(rf"[-+]?(?:{digits})(?:{exponent})?")


_NUMBERS = {"point": _number_pattern(".", ","), "comma": _number_pattern(",", ".")}
_TO_PLAIN = {"point": str.maketrans("", "", ", '\u2019"), "comma": str.maketrans(",", ".", ". '\u2019")}


def tidy(cell: object) -> str:
    """A cell's text with single spaces and composed accents, and without invisible characters."""
    text = cell.decode(errors="backslashreplace") if isinstance(cell, bytes) else str(cell)
    if text.isascii() and text.isprintable() and " " not in text:  # Most cells, of which there are millions.
        return text
    words = text.translate(_INVISIBLE).split()
    return unicodedata.normalize("NFC", " ".join(words))


def is_typed_number(cell: object) -> bool:
    """Whether a cell holds a number as such, as in a DataFrame or a workbook, and not as text."""
    return isinstance(cell, numbers.Real | decimal.Decimal) and not isinstance(cell, bool)


def is_missing(cell: str) -> bool:
    """Whether a tidy cell says that there is no value."""
    return cell.casefold() in MISSING


def number(cell: str, mark: Mark) -> float | None:
    """The number that a tidy cell spells with this decimal mark, if it spells one.

    >>> number("1.234,5 €", "comma"), number("50%", "point"), number("1,5", "point")
    (1234.5, 0.5, None)
    """
    bare = _UNITS.sub("", cell, count=1)
    if bare.lstrip("+-").casefold() in ("inf", "infinity"):
        return math.inf
    if not _NUMBERS[mark].fullmatch(bare):
        return None
    value = float(bare.translate(_TO_PLAIN[mark]))
    return value / 100 if cell.endswith("%") else value


def marks_of(cell: str) -> list[Mark]:
    """The decimal marks with which a tidy cell spells a number."""
    return [mark for mark in MARKS if number(cell, mark) is not None]


def sample_of(cells: Sequence[_Cell]) -> Sequence[_Cell]:
    """At most `SAMPLE_SIZE` cells, evenly spaced."""
    return cells[:: len(cells) // SAMPLE_SIZE + 1]
