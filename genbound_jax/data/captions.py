"""Captioned images: Flickr's four usual layouts, COCO's JSON, and JSON Lines."""

from __future__ import annotations

import csv
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from genbound_jax.data.pictures import SUFFIXES
from genbound_jax.storage.text import Json, read_text

# An image's name, the rank of this caption among that image's, and the caption.
Entry = tuple[str, int, str]
_FILES = ("captions.jsonl", "results.csv", "*.token", "*.token.txt", "dataset*.json", "captions*.json")
_IMAGE = re.compile("|".join(map(re.escape, SUFFIXES)), re.IGNORECASE)
_COLUMNS, _PLAIN_COLUMNS = ["image_name", "comment_number", "comment"], ["image", "caption"]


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


def _entry(line: str, delimiter: str, columns: list[str]) -> Entry | None:
    if token := re.fullmatch(r"([^\t]+)#(\d+)\t([^\t]+)", "\t".join(_cells(line, "\t"))):
        return token[1], int(token[2]), token[3]
    cells = _cells(line, delimiter)
    if "comment_number" not in columns:
        named = dict(zip(columns, cells, strict=False))
        if (
            columns == _PLAIN_COLUMNS
            and delimiter == ","
            and not line.partition(",")[2].lstrip().startswith('"')
        ):
            named["caption"] = line.partition(",")[2].strip(" ,")  # Some copies do not quote their commas.
        elif len(cells) > len(columns):
            return None
        return (
            (named["image"], 0, named.get("caption", "")) if _IMAGE.search(named.get("image", "")) else None
        )
    if len(cells) == 2 and columns == _COLUMNS:  # One line of Kaggle's file lacks its second pipe.
        cells[1:] = cells[1].split(None, 1)
    name, rank, caption = (dict(zip(columns, cells, strict=False)).get(column, "") for column in _COLUMNS)
    return (name, int(rank), caption) if len(cells) <= len(columns) and rank.isdecimal() else None


def _is_plain_header(line: str) -> bool:
    cells = {cell.strip(' "') for cell in re.split(r"[|,;\t]", line.lower())}
    return cells >= set(_PLAIN_COLUMNS)


def _from_lines(text: str, path: Path) -> Iterator[Entry]:
    delimiter, columns, started = "|", _COLUMNS, False
    for number, line in enumerate(text.split("\n"), 1):
        line = _unquoted(line) if line.count('"') > 1 and not re.search(r'"[|,;\t]"', line) else line
        if "comment_number" in line.lower() or _is_plain_header(line):
            delimiter = max("|\t;,", key=line.count)
            columns = _cells(line.lower(), delimiter)
        elif entry := _entry(line, delimiter, columns):
            started = True
            yield entry
        elif line.strip(' \t|,;"') and (started or _IMAGE.search(line)):
            raise ValueError(
                f"{path}, line {number}: {line[:60]!r} is neither {(delimiter + ' ').join(columns)!r} nor "
                "'name.jpg#0<TAB>caption'. Mend or remove it."
            )


def _from_record(record: Json) -> Entry:
    captions = record["captions"] if "captions" in record else record["caption"]
    return record["image"], 0, captions if isinstance(captions, str) else captions[0]


def _from_document(document: Json) -> list[Entry]:
    if isinstance(document, list):
        return list(map(_from_record, document))
    if "annotations" in document:
        names = {image["id"]: image["file_name"] for image in document["images"]}
        return [(names[note["image_id"]], 0, note["caption"]) for note in document["annotations"]]
    if "images" in document:
        return [
            (str(Path(image.get("filepath", ""), image["filename"])), 0, image["sentences"][0]["raw"])
            for image in document["images"]
        ]
    return [_from_record(document)]


def _from_json(text: str, path: Path) -> list[Entry]:
    """One document, or one after another as in JSON Lines."""
    decoder, space, place, entries = json.JSONDecoder(), re.compile(r"\s*"), 0, []
    try:
        while (place := space.match(text, place).end()) < len(text):  # type: ignore[union-attr]
            start = place
            document, place = decoder.raw_decode(text, place)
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
    entries = _from_json(text, path) if text.lstrip()[:1] in ("{", "[") else list(_from_lines(text, path))
    if not entries:
        raise ValueError(f"{path} holds no captions. Give a Flickr30k, COCO or JSON Lines caption file.")
    first: dict[str, str] = {}
    for name, _, caption in sorted(entries, key=lambda entry: entry[1]):
        if (
            not isinstance(name, str)
            or not isinstance(caption, str)
            or not (caption.strip() or name in first)
        ):
            raise ValueError(f"{path}: the image {name!r} has no text as its caption. Add one, or remove it.")
        first.setdefault(name.strip(), " ".join(caption.replace("\0", "").split()))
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
    folders, example = [images] if images else beside, next(iter(captions))
    folder = next((each for each in folders if (each / example).is_file()), folders[0])
    paths = [folder / name for name in captions]
    if missing := [path for path in paths if not path.is_file()]:
        raise ValueError(
            f"{len(missing)} of {len(paths)} images are missing, such as {missing[0]}. "
            "Give their folder as `images`."
        )
    return Captioned(paths, list(captions.values()))
