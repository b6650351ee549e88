"""Decoding text files as editors and spreadsheets save them."""

from __future__ import annotations

import codecs
import unicodedata
import warnings
from pathlib import Path

MAX_TEXT_BYTES = 2**31
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)


def _guess(raw: bytes, path: Path) -> str:
    if marked := [name for mark, name in _MARKS if raw.startswith(mark)]:
        return marked[0]
    even, odd = raw[0:4096:2], raw[1:4096:2]
    if max(even.count(0), odd.count(0)) > len(even) / 2:
        return "utf-16-be" if even.count(0) > odd.count(0) else "utf-16-le"
    try:
        raw.decode("utf-8")
    except UnicodeDecodeError:
        warnings.warn(
            f"{path} is not UTF-8, so it is read as Windows-1252. --encoding names another.", stacklevel=2
        )
        return "cp1252"
    return "utf-8"


def read_text(path: Path, encoding: str | None = None) -> str:
    """The text of a file, with plain newlines, composed accents and no byte order mark."""
    if not path.is_file():
        raise ValueError(f"There is no file {path}. Check the path.")
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise ValueError(
            f"{path} passes the limit of 2 GiB for a text file. Use a part of it, or an .npz file."
        )
    raw = path.read_bytes()
    if raw.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise ValueError(f"{path} is a workbook or an archive, not text. Export or unpack it first.")
    try:
        text = raw.decode(encoding or _guess(raw, path))
    except (UnicodeError, LookupError) as error:
        raise ValueError(f"Cannot decode {path} ({error}). Save it as UTF-8, or give --encoding.") from error
    text = (
        text.lstrip("\ufeff").rstrip("\x1a").replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    )
    return unicodedata.normalize("NFC", text)
