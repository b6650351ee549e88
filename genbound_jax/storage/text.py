"""Decoding text files as editors and spreadsheets save them."""

from __future__ import annotations

import re
import unicodedata
from pathlib import Path
from typing import Any, TypeAlias

import charset_normalizer

# What a JSON file holds before its layout is checked.
Json: TypeAlias = Any
MAX_TEXT_BYTES = 2**31
_NARROW, _WIDE = ["utf_8", "cp1252"], ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]


def _decoded(path: Path, encoding: str | None) -> charset_normalizer.CharsetMatch:
    if not path.is_file():
        raise ValueError(f"There is no file {path}. Check the path.")
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise ValueError(
            f"{path} passes the limit of 2 GiB for a text file. Use a part of it, or an .npz file."
        )
    content = path.read_bytes()
    # Any even number of bytes can pass for UTF-16, but only in real UTF-16 does a line end hold a zero.
    allowed = [encoding.lower().removesuffix("-sig")] if encoding else _WIDE if 0 in content else _NARROW
    # Tables of numbers and JSON are far from prose, so no reading is thrown out for looking messy.
    decoded = charset_normalizer.from_bytes(content, cp_isolation=allowed, threshold=10.0).best()
    if decoded is None:
        raise ValueError(
            f"{path} is not text in {encoding or 'Unicode or Windows-1252'}. If it is damaged, save it "
            "again; if not, name its `encoding`."
        )
    return decoded


def encoding_of(path: Path, encoding: str | None = None) -> str:
    """The encoding in which to open a file of Unicode or Windows-1252, so that its first mark is dropped."""
    found = _decoded(path, encoding).encoding
    return "utf_8_sig" if found == "utf_8" else found


def read_text(path: Path, encoding: str | None = None) -> str:
    """The text of such a file, with plain newlines and composed accents."""
    lines = re.sub(r"\r\r?\n|\r", "\n", str(_decoded(path, encoding)))
    return unicodedata.normalize("NFC", lines.rstrip("\x1a"))
