"""`design.npz`: a design with its record. This module does not import JAX."""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np
from jaxtyping import Shaped

from genbound_jax.design import checked_design, design_arrays, pop_design
from genbound_jax.report import check_format
from genbound_jax.runs.decision import Contents
from genbound_jax.runs.older import DISPENSABLE_KEYS, in_present_format
from genbound_jax.runs.record import Arrays, Kind, Record
from genbound_jax.storage.files import (
    CHECKSUM,
    DESIGN_FILE,
    not_ours,
    read_npz,
    set_aside,
    was_edited,
    with_checksum,
    write_npz,
)

DESIGN_FORMAT = 3
_CHUNK_NAME = re.compile(r"chunk-\d+-\d+\.npz")


def chunk_files(folder: Path) -> list[Path]:
    """The files of finished runs that a sweep or `genbound run` wrote. Any others there are the user's."""
    return sorted(path for path in (folder / "runs").glob("*.npz") if _CHUNK_NAME.fullmatch(path.name))


def _content(stored: Arrays, path: Path) -> Arrays:
    """The design and the record among a file's arrays, as they would be written now."""
    if missing := [key for key in ("format", "indices", "masks") if key not in stored]:
        raise ValueError(f"{path} lacks {', '.join(missing)}. Make it with `genbound design`.")
    version = stored["format"].tolist()
    check_format(version, path, DESIGN_FORMAT)
    return in_present_format({key: stored[key] for key in stored if key not in ("format", CHECKSUM)}, version)


def read_design(folder: Path) -> Contents:
    """A folder's design and record."""
    path = folder / DESIGN_FILE
    arrays = _content(read_npz(path), path)
    try:
        design = checked_design(pop_design(arrays))
        return Contents(design, Record.from_arrays(arrays))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path}: {error}") from error


def is_damaged(folder: Path) -> bool:
    """Whether the design file is there, but cannot be read as arrays."""
    try:
        read_npz(folder / DESIGN_FILE)
    except ValueError:
        return (folder / DESIGN_FILE).exists()
    return False


def write_design(folder: Path, contents: Contents) -> None:
    """Writes a design with its record.

    A file that says the same stays as it is. One that the user wrote or edited is refused.
    """
    path = folder / DESIGN_FILE
    new = design_arrays(contents.design) | contents.record.to_arrays()
    if is_damaged(folder):
        if not chunk_files(folder):  # Without our runs beside it, nothing says that it is ours.
            raise not_ours(path)
        set_aside(path)
    elif path.exists():
        stored = read_npz(path)
        old = _content(stored, path)
        lost = old.keys() - new.keys()
        changed = {name for name in new if name not in old or not _is_same(old[name], new[name])}
        if CHECKSUM in stored:
            is_ours = not was_edited(stored)
        else:  # Releases before the checksum wrote format 1. Labels in a design for jobs are the user's.
            may_go = set() if contents.record.kind is Kind.JOBS else {"labels", "measures"}
            is_ours = np.array_equal(stored["format"], 1) and lost <= may_go
        if path.is_symlink() or not is_ours:
            if changed - (set() if "kind" in stored else DISPENSABLE_KEYS):
                raise not_ours(path)
            return
        if not changed and not lost:
            return
    write_npz(path, with_checksum({"format": np.array(DESIGN_FORMAT)} | new))


def _is_same(one: Shaped[np.ndarray, "..."], other: Shaped[np.ndarray, "..."]) -> bool:
    return one.shape == other.shape and one.tobytes() == other.tobytes()
