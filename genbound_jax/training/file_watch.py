"""Seeing which files one run of a Python learner reads and writes. This module does not import JAX.

Python's audit events show whatever is opened from Python, as by `open`, NumPy, pandas, joblib, PIL and
`torch.load`. Compiled code opens files unseen, as `torch.save`, safetensors and Arrow do. Those are found by
the times at which files have changed, and by the paths that the learner holds as text.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import re
import stat
import sys
import time
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from genbound_jax.training import own_code

# A file's time can lag the clock by one tick of the kernel's timer.
CLOCK_TICK_SECONDS = 0.011
_UNSEEN_WHEN_READ = (".parquet", ".feather", ".arrow", ".safetensors", ".h5", ".hdf5", ".keras", ".onnx")
_UNSEEN_WHEN_WRITTEN = (*_UNSEEN_WHEN_READ, ".pt", ".pth", ".ckpt", ".bin", ".model", ".ubj", ".cbm")
_LOGS_AND_LOCKS = (".log", ".lock", ".pyc")
_COMPILERS_CACHE = re.compile("__pycache__|torchinductor_")
_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/null", "/etc/", "/usr/share/", "/usr/lib/")
# Libraries whose caches and settings are their own affair, and the variables that move those elsewhere.
_LIBRARIES = ("huggingface", "torch", "keras", "triton", "matplotlib", "fontconfig", "wandb")
_CACHE_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "TORCH_HOME", "KERAS_HOME", "MPLCONFIGDIR")
_MOST_SCANNED_ENTRIES = 2000
_MOST_NAMED_PATHS = 200
_LIKE_A_PATH = re.compile(r"[^\n\0]{0,400}(\w[/\\][^\n\0]{0,400}|\w\.[a-zA-Z]\w{0,11})")
# A smaller number could be in a path by chance.
_LEAST_OWN_NUMBER = 1000


class Stamp(NamedTuple):
    """What changes whenever a file is written or replaced."""

    changed_ns: int
    size: int


def stamp_of(path: str) -> Stamp | None:
    """The stamp of an ordinary file. None if there is no such file."""
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    # Copying a file can keep its time of modification, but not its ctime. On Windows, that is its birth.
    changed_ns = found.st_ctime_ns if os.name == "posix" else found.st_mtime_ns
    return Stamp(changed_ns, found.st_size) if stat.S_ISREG(found.st_mode) else None


class Input(NamedTuple):
    """A file that a run did not write before it read it.

    Attributes:
        name: its path, which is relative if the learner's was.
        stamp: None if the run tried to open it, and it was not there.
        is_certain: False if compiled code replaced it, and may or may not have read it first.
    """

    name: str
    stamp: Stamp | None
    is_certain: bool = True


class FileUse(NamedTuple):
    """The files of one run, by their absolute paths.

    Attributes:
        written: those that another run could write too. Logs and temporary files are not among them.
    """

    inputs: dict[str, Input]
    written: frozenset[str]


def like_paths(texts: Iterable[str]) -> list[str]:
    """The first texts that look like paths."""
    return list(itertools.islice(filter(_LIKE_A_PATH.fullmatch, dict.fromkeys(texts)), _MOST_NAMED_PATHS))


def _entries_below(folders: Iterable[str]) -> Iterator[os.DirEntry[str]]:
    """The nearest come first. Hidden folders are left out."""
    waiting = deque(folders)
    while waiting:
        with contextlib.suppress(OSError), os.scandir(waiting.popleft()) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False) and not entry.name.startswith((".", "__")):
                    waiting.append(entry.path)
                yield entry


def _stamps_nearby(named: Collection[str]) -> dict[str, Stamp]:
    """The named files, and those of models and tables in the named folders and in the working folder."""
    paths = set(map(os.path.abspath, named))
    folders = sorted((path for path in paths if os.path.isdir(path)), key=len, reverse=True)
    for roots in (folders, [os.getcwd()]):
        entries = itertools.islice(_entries_below(roots), _MOST_SCANNED_ENTRIES)
        paths |= {entry.path for entry in entries if entry.name.endswith(_UNSEEN_WHEN_WRITTEN)}
    return {path: stamp for path in paths if (stamp := stamp_of(path))}


@functools.cache
def _library_folders() -> tuple[str, ...]:
    """Where the system and libraries keep their own settings and downloads."""
    home = os.path.expanduser("~")
    starts = [f"{home}/.cache/", f"{home}/.config/", f"{home}/.", f"{os.getenv('XDG_CACHE_HOME', home)}/"]
    caches = [start + library for start in starts for library in _LIBRARIES]
    caches += filter(None, map(os.environ.get, _CACHE_VARIABLES))
    return (*_SYSTEM_FOLDERS, *(os.path.join(os.path.abspath(folder), "") for folder in caches))


def _is_source_of_a_module(path: str) -> bool:
    """A warning or a traceback reads the source of code that is already loaded."""
    if not path.endswith(".py"):
        return False
    files = map(own_code.file_of, list(sys.modules))
    return path in map(os.path.abspath, files)


class FileWatch:
    """Notes the files that this process uses within a `with` block, which is one run.

    Args:
        seed: the run's seed. A path that has it, or the number of this process, belongs to this run alone.
        named: the texts that the learner holds, and that may be paths.
        scans: whether to look for files that compiled code writes, which takes some milliseconds.
    """

    def __init__(self, seed: int, named: Collection[str], *, scans: bool) -> None:
        self._own_numbers = {str(number) for number in (seed, os.getpid()) if number >= _LEAST_OWN_NUMBER}
        self._named, self._scans = named, scans
        self._folder, self._library_folders = os.getcwd(), _library_folders()
        self._inputs: dict[str, Input] = {}
        self._written: set[str] = set()
        self._appended: set[str] = set()
        self._temporary: list[str] = []  # Files and folders, each with a separator at its end.

    def __enter__(self) -> FileWatch:
        _listen()
        self._before = _stamps_nearby(self._named) if self._scans else {}
        self._start_ns = time.time_ns()
        if self._scans:
            time.sleep(CLOCK_TICK_SECONDS)  # Then no file that the run writes can seem older than the run.
            for name in self._named:
                if name.endswith(_UNSEEN_WHEN_READ) and (stamp := stamp_of(name)):
                    named = Input(os.path.normpath(name), stamp, is_certain=False)
                    self._inputs[os.path.abspath(name)] = named
        _watches.append(self)
        return self

    def __exit__(self, *error: object) -> None:
        _watches.remove(self)

    def _is_ignored(self, path: str) -> bool:
        if path.endswith(_LOGS_AND_LOCKS) or _COMPILERS_CACHE.search(path) or own_code.is_installed(path):
            return True
        return path.startswith(self._library_folders) and not self._folder.startswith(self._library_folders)

    def _opened(self, name: str, flags: int) -> None:
        path = os.path.abspath(name)
        if self._is_ignored(path):
            return
        if flags & os.O_EXCL:
            self._temporary.append(path + os.sep)
        if flags & os.O_APPEND:
            self._appended.add(path)
        if flags & (os.O_TRUNC | os.O_EXCL) or (flags & os.O_WRONLY and not flags & os.O_APPEND):
            self._written.add(path)
        elif not flags & os.O_WRONLY and path not in self._written:
            self._read(name, path)

    def _read(self, name: str, path: str) -> None:
        stamp = stamp_of(path)
        if stamp and path not in self._appended and self._start_ns <= stamp.changed_ns <= time.time_ns():
            self._written.add(path)
        elif (path not in self._inputs or not self._inputs[path].is_certain) and not os.path.isdir(path):
            spelled = os.path.normpath(name) if os.getcwd() == self._folder else path
            self._inputs[path] = Input(spelled, stamp)

    def hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Takes one of Python's audit events."""
        if event == "open":
            self._opened(os.fsdecode(arguments[0]), arguments[2])
        elif event == "os.rename":
            self._written.add(os.path.abspath(os.fsdecode(arguments[1])))
        else:
            self._temporary.append(os.path.abspath(os.fsdecode(arguments[0])) + os.sep)

    def _is_shared(self, path: str) -> bool:
        """Whether another run could write the same file."""
        numbers = re.findall(r"\d+", path.removeprefix(self._folder))
        is_temporary = (path + os.sep).startswith(tuple(self._temporary))
        return not (is_temporary or self._is_ignored(path) or self._own_numbers.intersection(numbers))

    def _written_unseen(self) -> set[str]:
        after = _stamps_nearby(self._named) if self._scans else {}
        changed = {path for path, stamp in after.items() if stamp.changed_ns >= self._start_ns}
        return {path for path in changed if after[path] != self._before.get(path)} - self._appended

    def use(self) -> FileUse:
        """What the run did, once it has ended."""
        inputs = {path: each for path, each in self._inputs.items() if not _is_source_of_a_module(path)}
        for path in self._written & inputs.keys():
            if not inputs[path].is_certain:  # It was only named, and the run was seen to write it first.
                del inputs[path]
        written = self._written | {path for path, each in inputs.items() if stamp_of(path) != each.stamp}
        written |= self._appended & inputs.keys()
        for path in self._written_unseen() - written:
            written.add(path)
            if path in self._before:
                inputs.setdefault(path, Input(path, self._before[path], is_certain=False))
        return FileUse(inputs, frozenset(filter(self._is_shared, written)))


_watches: list[FileWatch] = []
_EVENTS = frozenset({"open", "os.rename", "tempfile.mkdtemp"})


@functools.cache
def _listen() -> None:
    """Python cannot remove a hook, so there is one for the process. Outside a run it returns at once."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if _watches and event in _EVENTS:
            # An error here, as for a number in place of a name, would be raised by the learner's call.
            with contextlib.suppress(OSError, TypeError, ValueError):
                for watch in _watches:
                    watch.hear(event, arguments)

    sys.addaudithook(hook)
