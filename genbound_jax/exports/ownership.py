"""Which files may be replaced or moved: only those that still have the checksum that we wrote down.

`results.json` is often copied alone, so it carries its own checksum. CSV files and pictures have no place for
one, so theirs stand in a hidden file beside them. Neither depends on a path or a time, so a copied folder
behaves like its original. A symbolic link is never ours, whatever it points to.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path

from genbound_jax.report import FORMAT, check_format
from genbound_jax.storage.files import atomically, read_json, write_json
from genbound_jax.support.records import check_type

LEDGER_FILE = ".genbound-exports.json"
# For each batch of files that are written together, the checksum of each file by its name.
Ledger = dict[str, dict[str, str]]
# A batch is entered under its name and this ending before any of its files takes its place.
_UNFINISHED = " (unfinished)"


def checksum_of(content: bytes) -> str:
    """What is written down of a file."""
    return hashlib.sha256(content).hexdigest()


def _checksum_of_file(path: Path) -> str | None:
    """None for a link, a folder, or a name that is free."""
    if path.is_symlink() or not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read_ledger(folder: Path) -> Ledger:
    path = folder / LEDGER_FILE
    if not os.path.lexists(path):
        return {}
    complaint = f"{path} should list the exports that genbound wrote, but is damaged or a link. Delete it."
    if path.is_symlink():
        raise ValueError(complaint)
    try:
        stored = read_json(path)
        version, ledger = stored["format"], stored["batches"]
        check_type("batches", ledger, Ledger)
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(complaint) from error
    check_format(version, path)
    return ledger


def untouched_files(folder: Path, batch: str) -> dict[str, str]:
    """The checksums of a batch's files that are still as we wrote them, even if that was interrupted."""
    ledger = _read_ledger(folder)
    recorded = {*ledger.get(batch, {}).items(), *ledger.get(batch + _UNFINISHED, {}).items()}
    present = {path.name for path in folder.glob("*")}
    return {
        name: checksum
        for name, checksum in sorted(recorded)
        if name in present and _checksum_of_file(folder / name) == checksum
    }


def _record(folder: Path, batch: str, written: dict[str, str], unfinished: dict[str, str]) -> None:
    entries = _read_ledger(folder) | {batch: written, batch + _UNFINISHED: unfinished}
    if ledger := {name: checksums for name, checksums in entries.items() if checksums}:
        write_json(folder / LEDGER_FILE, {"format": FORMAT, "batches": ledger})
    else:
        (folder / LEDGER_FILE).unlink(missing_ok=True)


def _place_for(wanted: Path, checksum: str, replaceable: Collection[str]) -> Path:
    """The first of bounds.tex, bounds-2.tex, ... that is free, is ours, or has this very content."""
    path, numbers = wanted, itertools.count(2)
    while os.path.lexists(path) and path.name not in replaceable and _checksum_of_file(path) != checksum:
        path = wanted.with_stem(f"{wanted.stem}-{next(numbers)}")
    return path


def write_batch(folder: Path, batch: str, contents: Mapping[str, bytes]) -> list[Path]:
    """Writes files in place of the earlier ones of their batch, and returns their paths.

    Where a name is taken by a file that we did not write, or that was edited since, that file stays, and
    ours gets a number.

    Args:
        folder: where to write.
        batch: a name for this set of files.
        contents: each file's content, by the name that it should have.
    """
    if os.path.lexists(folder) and not folder.is_dir():
        raise ValueError(
            f"{folder} is not a folder, so nothing can be written into it. Choose another `out`."
        )
    earlier = untouched_files(folder, batch)
    places = {name: _place_for(folder / name, checksum_of(contents[name]), earlier) for name in contents}
    checksums = {path.name: checksum_of(contents[name]) for name, path in places.items()}
    # Every file is whole, and in the ledger, before the first takes its name.
    with contextlib.ExitStack() as staged:
        for name, path in places.items():
            file = staged.enter_context(atomically(path))
            file.write(contents[name])
            file.flush()
        _record(folder, batch, written=earlier, unfinished=checksums)
    for superseded in earlier.keys() - checksums.keys():
        (folder / superseded).unlink()
    _record(folder, batch, written=checksums, unfinished={})

    renamed = {name: path.name for name, path in places.items() if path.name != name}
    if renamed:
        warnings.warn(
            f"Wrote {', '.join(renamed.values())} in {folder}, and left {', '.join(renamed)} unchanged. "
            "A file that is yours, was edited or came from an earlier release is never replaced. To get "
            "its name back, move or delete it.",
            stacklevel=3,
        )
    return list(places.values())


def set_aside(results: Path, batch: str) -> None:
    """Moves a results file of ours, and the untouched files of a batch, to the first free `previous-N`."""
    folder = results.parent
    numbered = (folder / f"previous-{number}" for number in itertools.count(1))
    target = next(path for path in numbered if not os.path.lexists(path))
    target.mkdir()
    exports = untouched_files(folder, batch)
    _record(target, batch, written=exports, unfinished={})
    for name in exports:
        (folder / name).replace(target / name)
    _record(folder, batch, written={}, unfinished={})
    # The results go last. While they stay, the next save knows that the exports beside them are outdated.
    results.replace(target / results.name)
    warnings.warn(f"The earlier {', '.join([results.name, *exports])} moved to {target}.", stacklevel=4)
