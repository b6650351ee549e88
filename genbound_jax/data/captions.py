"""Captioned images: Flickr's four usual layouts, COCO's JSON, and JSON Lines."""

from __future__ import annotations

import csv
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from genbound_jax.data.pictures import SUFFIXES
from genbound_jax.storage.files import Json
from genbound_jax.storage.text import read_text

_FILES = ("captions.jsonl", "results.csv", "*.token", "*.token.txt", "dataset*.json", "captions*.json")
_IMAGE = re.compile(rf"({'|'.join(map(re.escape, SUFFIXES))})\b", re.IGNORECASE)
_COLUMNS, _PLAIN_COLUMNS = ["image_name", "comment_number", "comment"], ["image", "caption"]


class _Caption(NamedTuple):
    """An image's name, the rank of this caption among that image's, and its text."""

    image: str
    rank: int
    text: str


class Captioned(NamedTuple):
    """Image files in order of their names, each with its first caption."""

    images: list[Path]
    captions: list[str]


def _unquoted(text: str) -> str:
    """A cell without the quotes that a spreadsheet adds; quotes that belong to the caption stay."""
    text = text.strip()
    return next(csv.reader([text]))[0].strip() if re.fullmatch(r'"(?:[^"]|"")*"', text) else text


def _cells(line: str, delimiter: str) -> list[str]:
    # The original files quote nothing, and their captions can start with a quotation mark.
    cells = line.split(delimiter) if delimiter in "|\t" else next(csv.reader([line], delimiter=delimiter))
    cells = [_unquoted(cell) for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _caption_of(line: str, delimiter: str, columns: list[str]) -> _Caption | None:
    """A line such as name.jpg#0<TAB>caption, or else a row of a table with these columns."""
    if token := re.fullmatch(r"([^\t]+)#(\d+)\t([^\t]+)", "\t".join(_cells(line, "\t"))):
        return _Caption(token[1], int(token[2]), token[3])
    cells = _cells(line, delimiter)
    _, _, after_comma = line.partition(",")
    if columns == _COLUMNS and len(cells) == 2:  # One line of Kaggle's file lacks its second pipe.
        cells[1:] = cells[1].split(None, 1)
    elif columns == _PLAIN_COLUMNS and delimiter == "," and not after_comma.lstrip().startswith('"'):
        cells[1:] = [after_comma.strip(" ,")]  # Some copies do not quote their commas.
    named = dict(zip(columns, cells, strict=False))
    if len(cells) > len(columns):
        return None
    if "comment_number" in columns:
        image, rank, text = (named.get(column, "") for column in _COLUMNS)
        return _Caption(image, int(rank), text) if rank.isdecimal() else None
    image, text = (named.get(column, "") for column in _PLAIN_COLUMNS)
    return _Caption(image, 0, text) if _IMAGE.search(image) else None


def _from_lines(text: str, path: Path) -> Iterator[_Caption]:
    delimiter, columns, started = "|", _COLUMNS, False
    for number, line in enumerate(text.split("\n"), 1):
        has_quoted_cells = re.search(r'"[|,;\t]"', line)
        if line.count('"') > 1 and not has_quoted_cells:  # A spreadsheet may have quoted the whole line.
            line = _unquoted(line)
        words = {cell.strip(' "') for cell in re.split(r"[|,;\t]", line.lower())}
        if "comment_number" in line.lower() or words >= set(_PLAIN_COLUMNS):
            delimiter = max("|\t;,", key=line.count)
            columns = _cells(line.lower(), delimiter)
        elif entry := _caption_of(line, delimiter, columns):
            started = True
            yield entry
        elif line.strip(' \t|,;"') and (started or _IMAGE.search(line)):
            raise ValueError(
                f"{path}, line {number}: {line[:60]!r} is neither {(delimiter + ' ').join(columns)!r} nor "
                "'name.jpg#0<TAB>caption'. Mend or remove it."
            )


def _from_document(document: Json) -> Iterator[_Caption]:
    """The captions of a list of records, of COCO's layout, of Karpathy's, or of one record."""
    if "annotations" in document:
        names = {image["id"]: image["file_name"] for image in document["images"]}
        for note in document["annotations"]:
            yield _Caption(names[note["image_id"]], 0, note["caption"])
    elif "images" in document:
        for image in document["images"]:
            path = Path(image.get("filepath", ""), image["filename"])
            yield _Caption(str(path), 0, image["sentences"][0]["raw"])
    else:
        for record in document if isinstance(document, list) else [document]:
            captions = record["captions"] if "captions" in record else record["caption"]
            first = captions if isinstance(captions, str) else captions[0]
            yield _Caption(record["image"], 0, first)


def _from_json(text: str, path: Path) -> list[_Caption]:
    """One document, or one after another as in JSON Lines."""
    decoder, not_space = json.JSONDecoder(), re.compile(r"\S")
    entries: list[_Caption] = []
    end = 0
    try:
        while found := not_space.search(text, end):
            start = found.start()
            document, end = decoder.raw_decode(text, start)
            entries += _from_document(document)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON ({error}). Mend it.") from error
    except (KeyError, IndexError, TypeError, AttributeError) as error:
        line = text.count("\n", 0, start) + 1
        raise ValueError(
            f"{path}, from line {line}: an image or its caption is missing ({error!r}). Use COCO's or "
            "Karpathy's layout, or lines with the keys image and captions."
        ) from error
    return entries


def first_captions(path: Path, encoding: str | None = None) -> dict[str, str]:
    """Each image's first caption, by the image's name. The layout is told from the content."""
    text = read_text(path, encoding)
    is_json = text.lstrip().startswith(("{", "["))
    entries = _from_json(text, path) if is_json else list(_from_lines(text, path))
    if not entries:
        raise ValueError(f"{path} holds no captions. Give a Flickr30k, COCO or JSON Lines caption file.")
    first: dict[str, str] = {}
    for name, _, caption in sorted(entries, key=lambda entry: entry.rank):
        are_text = isinstance(name, str) and isinstance(caption, str)
        if not are_text or not (caption.strip() or name in first):
            raise ValueError(f"{path}: the image {name!r} has no text as its caption. Add one, or remove it.")
        words = caption.replace("\0", "").split()
        first.setdefault(name.strip(), " ".join(words))
    return dict(sorted(first.items()))


def read_captioned(source: Path, images: Path | None = None, encoding: str | None = None) -> Captioned:
    """A caption file, or the folder that holds one. By default images are looked for beside it."""
    if source.is_dir():
        found = [path for pattern in _FILES for path in sorted(source.glob(pattern))]
        found = found or list(source.glob("captions.txt")) or list(source.glob("captions.csv"))
        if len(found) != 1:
            raise ValueError(
                f"{source} holds {len(found)} caption files, but needs one. Give the file as `data`."
            )
        source = found[0]
    captions = first_captions(source, encoding)
    beside = [source.parent, *sorted(path for path in source.parent.iterdir() if path.is_dir())]
    folders = [images] if images else beside
    example = next(iter(captions))
    folder = next((each for each in folders if (each / example).is_file()), folders[0])
    paths = [folder / name for name in captions]
    if missing := [path for path in paths if not path.is_file()]:
        raise ValueError(
            f"{len(missing)} of {len(paths)} images are missing, such as {missing[0]}. "
            "Give their folder as `images`."
        )
    return Captioned(paths, list(captions.values()))
