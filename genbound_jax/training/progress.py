"""The progress of a sweep, study or command: a bar where it is watched, and in a log a line each tenth."""

from __future__ import annotations

import contextlib
import sys
import time
import warnings
from collections.abc import Callable, Iterator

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
