"""Decoding text files as editors and spreadsheets save them."""

from __future__ import annotations

import re
import unicodedata
from pathlib import Path

import charset_normalizer

MAX_TEXT_BYTES = 2**31
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


def read_text(path: Path, encoding: str | None = None) -> str:
    """The text of a file in Unicode or Windows-1252, with plain newlines and composed accents."""
    if not path.is_file():
        raise ValueError(f"There is no file {path}. Check the path.")
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise ValueError(
            f"{path} passes the limit of 2 GiB for a text file. Use a part of it, or an .npz file."
        )
    allowed = [encoding] if encoding else _ENCODINGS
    # Tables of numbers and JSON are far from prose, so no reading is thrown out for looking messy.
    decoded = charset_normalizer.from_path(path, cp_isolation=allowed, threshold=10.0).best()
    if decoded is None:
        raise ValueError(
            f"{path} is not text in {encoding or 'Unicode or Windows-1252'}. Export a workbook, unpack an "
            "archive, or name the file's `encoding`."
        )
    lines = re.sub(r"\r\r?\n|\r", "\n", str(decoded))
    return unicodedata.normalize("NFC", lines.rstrip("\x1a"))
