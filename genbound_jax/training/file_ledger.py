"""What the runs of a Python learner have read and written, and whether one passed its result to another.

A file that one run writes and another reads is either a cache or a leak: a checkpoint from which the later
run starts has seen that run's held-out samples. Only training again tells the two apart. This module does not
import JAX.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator

from genbound_jax.training.file_watch import FileUse, Input, Stamp, stamp_of

MISSING = "missing"
_ASIDE = ".set-aside"
# The files, with their stamps, that a run in this process has shown to be a cache.
_KNOWN_CACHES: set[tuple[str, Stamp | None]] = set()
# The files, with their digests, that were refused. To a second attempt they would look like any other input.
_KNOWN_LEAKS: set[tuple[str, str]] = set()


@functools.lru_cache(64)
def _digest(path: str, stamp: Stamp) -> str:
    """The learners of a study often read one large file, and its stamp says whether it is still the same."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def file_digest(path: str) -> str:
    """A digest of what a file holds now, or `MISSING`."""
    stamp = stamp_of(path)
    if stamp is None:
        return MISSING
    try:
        # A second change within one tick of the clock would leave the stamp as it is.
        is_settled = time.time_ns() - stamp.changed_ns > 2 * 10**9
        return (_digest if is_settled else _digest.__wrapped__)(os.path.abspath(path), stamp)
    except OSError:
        return MISSING


@contextlib.contextmanager
def set_aside(paths: Iterable[str]) -> Iterator[None]:
    """Within it these files have other names. Afterwards they take the place of any that were made anew."""
    with contextlib.ExitStack() as back:
        for path in paths:
            if not os.path.lexists(path + _ASIDE):
                with contextlib.suppress(OSError):
                    os.rename(path, path + _ASIDE)
                    back.callback(_put_back, path)
        yield


def _put_back(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):  # The learner may have emptied the folder.
        os.replace(path + _ASIDE, path)


def _kind(path: str) -> tuple[str, str]:
    """A cache may have a file for each sample. Those of one folder and one suffix are judged together."""
    return os.path.dirname(path), os.path.splitext(path)[1]


def leak_through(path: str) -> ValueError:
    """The refusal of a learner whose runs inherit from one another through a file, which is remembered."""
    _KNOWN_LEAKS.add((path, file_digest(path)))
    return ValueError(
        f"One run leaves the file {path} behind, and another's result depends on it. So a run would inherit "
        "from those before it, which trained on its held-out samples. Give each run a folder of its own, as "
        "`with tempfile.TemporaryDirectory() as folder:` does inside `fit`, and remove what the runs have "
        "left in that file."
    )


class FileLedger:
    """The files of one learner's runs. Make it before any of them starts."""

    def __init__(self) -> None:
        self._start_ns = time.time_ns()
        self._inputs: dict[str, tuple[Input, str]] = {}
        self._writers: Counter[str] = Counter()
        self._harmless_kinds: set[tuple[str, str]] = set()
        # Files that a run wrote and another could not do without, so that nothing could be tried.
        self._needed: set[str] = set()

    def digests(self) -> dict[str, str]:
        """By its name, the digest of each file that the runs have read, and that none of them wrote."""
        return {found.name: digest for found, digest in self._inputs.values()}

    def digests_now(self, names: Collection[str]) -> dict[str, str]:
        """The present digests of some files.

        Runs that open no file by that name any more cannot depend on it if they have found another in its
        place. So a missing file is left out if they have read one with the same last name.
        """
        found_elsewhere = {os.path.basename(path) for path in self._inputs if stamp_of(path)}
        now = {name: file_digest(name) for name in names}
        return {
            name: digest
            for name, digest in now.items()
            if digest != MISSING or os.path.basename(name) not in found_elsewhere
        }

    def suspects(self, use: FileUse) -> list[str]:
        """The files through which a run may have inherited from another, or may pass something on."""
        return [
            path
            for path, found in use.inputs.items()
            if found.stamp
            and (path in use.written or self._is_left_by_a_run(path, found.stamp))
            and _kind(path) not in self._harmless_kinds
            and path not in self._needed
        ]

    def _is_left_by_a_run(self, path: str, stamp: Stamp) -> bool:
        was_an_input = path in self._inputs and self._inputs[path][0].stamp is not None
        is_new = stamp.changed_ns > self._start_ns
        return is_new and not was_an_input and (path, stamp) not in _KNOWN_CACHES

    def clear(self, paths: Iterable[str]) -> None:
        """Notes that a run gave the same outputs whatever these files held."""
        for path in paths:
            self._harmless_kinds.add(_kind(path))
            _KNOWN_CACHES.add((path, stamp_of(path)))

    def allow_if_written_once(self, paths: Iterable[str]) -> None:
        """Lets runs read files that they cannot do without, unless these turn out to be checkpoints."""
        self._needed.update(paths)

    def note_writes(self, use: FileUse) -> None:
        """Takes note of what a run wrote, even if its outputs are not used."""
        for path in use.written:
            self._writers[path] += 0
            self._inputs.pop(path, None)

    def record(self, use: FileUse) -> None:
        """Adds a run. It is refused if a file that it needs is not the same for all runs."""
        self.note_writes(use)
        self._writers.update(use.written)
        for path in self._needed:
            if self._writers[path] > 1:
                raise leak_through(path)
        for path, found in use.inputs.items():
            if path not in self._writers:
                self._record_input(path, found)

    def _record_input(self, path: str, found: Input) -> None:
        earlier, earlier_digest = self._inputs.get(path, (None, None))
        if earlier and earlier.stamp == found.stamp:
            return
        digest = file_digest(path) if found.stamp else MISSING
        if found.stamp and (path, digest) in _KNOWN_LEAKS:
            raise leak_through(path)
        if earlier and earlier.stamp and digest != earlier_digest:
            raise ValueError(
                f"The file {path} changed while the runs were being trained, so they did not all read the "
                "same. Leave the files that a learner reads alone until it has finished, and start again."
            )
        self._inputs[path] = found, digest
