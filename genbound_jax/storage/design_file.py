"""`design.npz`: a design, and all else that its runs share. This module does not import JAX."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from genbound_jax.design import Design, checked_design, design_arrays, pop_design
from genbound_jax.report import FORMAT, check_format
from genbound_jax.storage.files import DESIGN_FILE, Arrays, read_npz, write_npz
from genbound_jax.storage.own_files import CHECKSUM, not_ours, set_aside, was_edited, with_checksum

# Format 2 is for sweeps, whose `learner_digest` format 1 took in another way, and for designs of groups,
# which a reader of format 1 would take for ungrouped. Every other design is still written with format 1.
# Format 3 is for designs with a base, which an earlier reader would leave out of the training sets.
DESIGN_FORMAT = 3
# What a sweep of format 1 may hold and a later call may not.
_OPTIONAL_NOTES = {"labels", "loss", "m", "loss_options"}
_CHUNK_NAME = re.compile(r"chunk-\d+-\d+\.npz")


def chunk_files(folder: Path) -> list[Path]:
    """The files of finished runs that a sweep or `genbound run` wrote. Any others there are the user's."""
    return sorted(path for path in (folder / "runs").glob("*.npz") if _CHUNK_NAME.fullmatch(path.name))


def read_design(folder: Path) -> tuple[Design, Arrays, int]:
    """A folder's design, whatever else was written with it, and its format."""
    path = folder / DESIGN_FILE
    arrays = read_npz(path)
    if missing := [key for key in ("format", "indices", "masks") if key not in arrays]:
        raise ValueError(f"{path} lacks {', '.join(missing)}. Make it with `genbound design`.")
    version = arrays.pop("format").tolist()
    check_format(version, path, DESIGN_FORMAT)
    arrays.pop(CHECKSUM, None)
    try:
        return checked_design(pop_design(arrays)), arrays, version
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def is_damaged(folder: Path) -> bool:
    """Whether the design file is there, but cannot be read as arrays."""
    try:
        read_npz(folder / DESIGN_FILE)
    except ValueError:
        return (folder / DESIGN_FILE).exists()
    return False


def _is_as_written(stored: Arrays, new: Arrays) -> bool:
    """Releases before the checksum wrote format 1, and no array that would now be lost."""
    if CHECKSUM in stored:
        return not was_edited(stored)
    may_go = _OPTIONAL_NOTES if "learner_digest" in stored else set()
    return np.array_equal(stored.get("format", 0), 1) and stored.keys() <= new.keys() | may_go


def _holds(stored: Arrays, new: Arrays) -> bool:
    """Whether a file has all of the new arrays already."""
    return all(
        name in stored and (stored[name].shape, stored[name].tobytes()) == (array.shape, array.tobytes())
        for name, array in new.items()
        if name != CHECKSUM
    )


def write_design(folder: Path, design: Design, shared: Mapping[str, ArrayLike]) -> None:
    """Writes a design with anything else that its runs share, such as labels.

    A file that says the same stays as it is. One that the user wrote or edited is refused.
    """
    path = folder / DESIGN_FILE
    version = 2 if "learner_digest" in shared or design.per_group else FORMAT
    if design.base.size:
        version = DESIGN_FORMAT
    new = with_checksum({"format": version, **design_arrays(design), **shared})
    if is_damaged(folder):
        if not chunk_files(folder):  # Without our runs beside it, nothing says that it is ours.
            raise not_ours(path)
        set_aside(path)
    elif path.exists():
        stored = read_npz(path)
        is_ours = _is_as_written(stored, new) and not path.is_symlink()
        if _holds(stored, new) and (not is_ours or stored.keys() <= new.keys()):
            return
        if not is_ours:
            raise not_ours(path)
    write_npz(path, new)
