"""Decoding text files as editors and spreadsheets save them."""

from __future__ import annotations

import codecs
import re
import unicodedata
from pathlib import Path

from genbound_jax.storage.files import read_bytes

_USUAL_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    "cp1252",
)
_END_OF_FILE = "\x1a"  # Some Windows programs end a text file with it.


def _detected(content: bytes) -> str | None:
    """The one among the usual encodings that the content is in, if there is one."""
    import chardet  # It takes a while to import, and most programs read no text file.

    found = chardet.detect(
        content.rstrip(_END_OF_FILE.encode()),
        include_encodings=_USUAL_ENCODINGS,
        max_bytes=max(len(content), 1),
        no_match_encoding=None,
    )
    return found["encoding"]


def _decoded(path: Path, encoding: str | None) -> tuple[str, str]:
    """A file's text, and the codec that read it."""
    content = read_bytes(path)
    try:
        codec = codecs.lookup(encoding or _detected(content) or "undefined").name
        if codec == "utf-8":
            codec = "utf-8-sig"  # It drops a byte order mark, and needs none.
        return content.decode(codec), codec
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"{path} is not text in {encoding or 'Unicode or Windows-1252'}. If it is damaged, save it "
            "again; if not, name its `encoding`."
        ) from error


def encoding_of(path: Path, encoding: str | None = None) -> str:
    """The codec with which to open a text file. It is known to decode the whole file.

    Args:
        path: a text file.
        encoding: that of a file which is neither Unicode nor Windows-1252.
    """
    _, codec = _decoded(path, encoding)
    return codec


def read_text(path: Path, encoding: str | None = None) -> str:
    """The text of such a file, with plain newlines and composed accents."""
    text, _ = _decoded(path, encoding)
    text = text.removeprefix("\ufeff").rstrip(_END_OF_FILE)
    text = re.sub(r"\r\r?\n|\r", "\n", text)
    return unicodedata.normalize("NFC", text)
