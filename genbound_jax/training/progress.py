"""The progress of a sweep, study or command: a bar where it is watched, and in a log a line each tenth."""

from __future__ import annotations

import contextlib
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

from genbound_jax.support.wording import counted

# A function that adds to the number of finished items.
Advance = Callable[[int], object]
_COUNTS = "{n_fmt}/{total_fmt}, {elapsed} elapsed, {remaining} left"


def check_progress(progress: object) -> None:
    """Refuses anything but the three choices."""
    if progress not in (None, True, False):
        raise ValueError(f"`progress` must be True, False or None, but is {progress!r:.60}.")


def _is_watched() -> bool:
    """Whether this is a notebook or a terminal."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel") or (sys.stderr is not None and sys.stderr.isatty())


def _lines_for_a_log(name: str, done_before: int, total: int) -> Advance:
    """A log file would keep every redrawing of a bar."""
    from tqdm import tqdm

    start, done = time.monotonic(), done_before

    def advance(added: int) -> None:
        nonlocal done
        tenths_before, done = 10 * done // total, done + added
        if 10 * done // total > tenths_before:
            seconds = time.monotonic() - start
            counts = tqdm.format_meter(done, total, seconds, bar_format=_COUNTS, initial=done_before)
            print(f"{name}: {counts}", file=sys.stderr, flush=True)

    return advance


@contextlib.contextmanager
def progress_bar(progress: bool | None, done: int, total: int, name: str = "Runs") -> Iterator[Advance]:
    """Shows progress on standard error.

    Args:
        progress: None shows a bar only where it is watched, and wipes it at the end.
        done: how many of the `total` were finished before.
    """
    watched = _is_watched()
    is_shown = watched and done < total if progress is None else progress
    if not is_shown:
        yield lambda added: None
    elif not watched:
        yield _lines_for_a_log(name, done, total)
    else:
        with warnings.catch_warnings(action="ignore"):  # A notebook without widgets gets text, and a warning.
            from tqdm.auto import tqdm
        layout = "{desc}: {bar} " + _COUNTS
        # A chunk can take hours, so the speed is the mean since the start, with no smoothing.
        with tqdm(
            desc=name, initial=done, total=total, leave=bool(progress), bar_format=layout, smoothing=0
        ) as bar:
            yield bar.update


def _duration(seconds: float) -> str:
    """A time in the largest unit of which it has at least two.

    >>> _duration(0.2), _duration(100), _duration(4000), _duration(9000)
    ('1 second', '100 seconds', '67 minutes', '2.5 hours')
    """
    if seconds >= 2 * 3600:
        return f"{seconds / 3600:,.1f} hours"
    if seconds >= 2 * 60:
        return counted(round(seconds / 60), "minute")
    return counted(max(1, round(seconds)), "second")


def _say(sentence: str) -> None:
    """Writes a line on standard error, above any bar."""
    from tqdm import tqdm

    if sys.stderr is not None:
        tqdm.write(sentence, file=sys.stderr)


class Workload(NamedTuple):
    """How many runs are to train, how many are stored, and how many of those are trained again."""

    new: int
    stored: int
    repeated: int


class Forecast:
    """Says how many trainings a study will do, and after the first how long the rest will take.

    Make it before anything trains. It is silent if `progress` is False, or if nothing is to be trained.
    """

    def __init__(self, progress: bool | None, workload: Workload) -> None:
        new, stored, repeated = workload
        self._is_silent = progress is False
        self._new, self._start = new, time.monotonic()
        total = new + repeated
        if self._is_silent or not total:
            return
        first = f"{counted(new, 'new run')}, and " if new else ""
        again = f"{counted(repeated, 'stored run')} again, to check that the learner is the same"
        details = f": {first}{again}" if repeated else ""
        finished = f" The folder already has {counted(stored, 'run')}." if stored else ""
        _say(f"This study will do {counted(total, 'training')}{details}.{finished}")

    def note(self, added: int, seconds_per_run: float | None = None) -> None:
        """Takes note of finished runs. Call it with 0 when the first new run starts.

        Args:
            seconds_per_run: the time that each further run will add, if the trainer knows it. Otherwise it
                is taken to be that of the first ones.
        """
        if not added:
            self._start = time.monotonic()
            return
        rest = self._new - added
        if not self._is_silent and rest > 0:
            seconds = time.monotonic() - self._start
            left = rest * (seconds / added if seconds_per_run is None else seconds_per_run)
            _say(
                f"The first {'run' if added == 1 else counted(added, 'run')} took {_duration(seconds)}. "
                f"At that speed the other {rest:,} will take about {_duration(left)}."
            )
        self._is_silent = True
