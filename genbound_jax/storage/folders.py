"""The kinds of folder that hold runs, the names of their subfolders, and claiming one for this process.

A study's folder has its results beside a subfolder for each learner, setting and n. Each subfolder says all
that there is to know about itself, so there is no index to lose.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import re
import warnings
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import filelock

from genbound_jax.runs.older import TELLING_KEYS, kind_of
from genbound_jax.runs.record import Kind
from genbound_jax.storage.design_file import chunk_files
from genbound_jax.storage.files import DESIGN_FILE, SETTINGS_FILE, not_ours, read_npz, remove_partial_files

Folder = str | os.PathLike[str]
_LONGEST = 120  # Bytes. File systems allow 255.
_LOCK_FILE = ".lock"
# Locking a file can empty it. A lock is empty, or has the process and the host that held it.
_LOCK_CONTENT = re.compile(rb"(\d+\n\S+\n(\S+\n)*)?")

# What each entrance makes, in the words of a message.
_MADE_BY = {Kind.JOBS: "a design for jobs", Kind.SWEEP: "a sweep", Kind.STUDY: "a study", Kind.TASK: "a run"}
# The design folders of a study and of a run are only parts of those.
_OF_ONE_DESIGN = _MADE_BY | {Kind.STUDY: _MADE_BY[Kind.SWEEP], Kind.TASK: "one cell of a run"}
_FOREIGN = f"a {DESIGN_FILE} that is damaged or not genbound's"


def part_name(name: str | None, values: Mapping[str, object]) -> str:
    """The subfolder of a learner with these values. Where a name must be cut or changed, it gets a checksum.

    >>> part_name("forest", {"depth": 3, "n": 50}), part_name("a/b", {"n": 50})
    ('forest,depth=3,n=50', 'a_b-4f035203,n=50')
    """
    *others, last = (f"{key}={value}" for key, value in values.items())
    start = ",".join([name, *others] if name else others)
    safe = re.sub(r"[^A-Za-z0-9_.,=+-]|^\.", "_", start)[:_LONGEST]
    if safe != start:
        safe += f"-{zlib.crc32(json.dumps(start).encode()):08x}"
    return f"{safe},{last}" if safe else last


def sweep_parts(folder: Path) -> list[Path]:
    """The sweep folders of a study that was made from Python."""
    return sorted(path.parent for path in folder.glob(f"*,n=*/{DESIGN_FILE}"))


def run_parts(folder: Path) -> list[Path]:
    """The run folders of a `genbound run` that was given several values of a hyper-parameter."""
    return sorted(path.parent for path in folder.glob(f"learning_rate=*/{SETTINGS_FILE}"))


def task_cell(folder: Path, n: int, m: int) -> Path:
    """Where the folder of a `genbound run` keeps the design and the runs of one n and m."""
    return folder / f"n{n}_m{m}"


def task_cells(folder: Path) -> list[Path]:
    """The cells in the folder of a `genbound run`."""
    parts = filter(Path.is_dir, folder.glob("n*_m*"))
    return sorted(path for path in parts if re.fullmatch(r"n\d+_m\d+", path.name))


def work_in(folder: Path) -> str | None:
    """What a folder holds beside the user's files. Our chunks count as a sweep if their design is lost."""
    if (folder / DESIGN_FILE).exists() or chunk_files(folder):
        try:
            header = read_npz(folder / DESIGN_FILE, ["format", *TELLING_KEYS])
            return _OF_ONE_DESIGN[kind_of(header)] if "format" in header else _FOREIGN
        except ValueError:
            return _MADE_BY[Kind.SWEEP] if chunk_files(folder) else _FOREIGN
    if sweep_parts(folder):
        return _MADE_BY[Kind.STUDY]
    return _MADE_BY[Kind.TASK] if run_parts(folder) or task_cells(folder) else None


def check_kind(folder: Path, kind: Kind) -> None:
    """Refuses a folder that holds another kind of work."""
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"`out` must be a folder, but {folder} is a file. Choose another.")
    if (found := work_in(folder)) not in (_MADE_BY[kind], None):
        raise ValueError(
            f"{folder} holds {found}, and was not made by {_MADE_BY[kind]}. Choose another `out`."
        )


def checked_folder(out: Folder | None, kind: Kind) -> Path | None:
    """A user's `out` as an absolute path, unless it holds another kind of work."""
    if out is None:
        return None
    folder = Path(out).expanduser().absolute()
    check_kind(folder, kind)
    return folder


def _lock(folder: Path) -> filelock.BaseFileLock:
    """Takes a folder for this process. The system lets go of it if the process is killed."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / _LOCK_FILE
    if path.is_symlink() or (path.exists() and not _LOCK_CONTENT.fullmatch(path.read_bytes())):
        raise not_ours(path)
    lock = filelock.FileLock(path, blocking=False, fallback_to_soft=False)
    try:
        lock.acquire()
    except filelock.Timeout as error:
        raise ValueError(
            f"{folder} is in use by another process. Wait for it, or choose another `out`."
        ) from error
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        # A marker file would outlive a killed job, and shut out the same job when it is requeued.
        warnings.warn(f"{folder} is on a file system with no locks. Let only one job use it.", stacklevel=3)
    return lock


@contextlib.contextmanager
def claim(folders: Sequence[Path], kind: Kind) -> Iterator[None]:
    """Holds folders for this process. Those that are in use or of another kind are refused."""
    with contextlib.ExitStack() as held:
        for folder in dict.fromkeys(folders):
            held.callback(_lock(folder).release)
        for folder in folders:
            check_kind(folder, kind)  # Another process may have finished with it since it was planned.
            remove_partial_files(folder)
        yield
