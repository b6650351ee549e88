"""The progress bar of a sweep or study."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator


def check_progress(progress: object) -> None:
    """Refuses anything but the three choices."""
    if progress not in (None, True, False):
        raise ValueError(f"`progress` must be True, False or None, but is {progress!r:.60}.")


def _is_watched() -> bool:
    """Whether this is a notebook or a terminal."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel") or (sys.stderr is not None and sys.stderr.isatty())


@contextlib.contextmanager
def progress_bar(progress: bool | None, done: int, total: int) -> Iterator[Callable[[int], object]]:
    """A function that adds finished runs. A bar that was not asked for is wiped at the end."""
    watched = _is_watched()
    if not (watched and done < total if progress is None else progress):
        yield lambda added: None
        return
    with warnings.catch_warnings(action="ignore"):  # A notebook without widgets gets text, and a warning.
        from tqdm.auto import tqdm
    pause = 0.1 if watched else 10.0  # A log file keeps every update.
    with tqdm(
        desc="Runs",
        unit="run",
        initial=done,
        total=total,
        leave=bool(progress),
        mininterval=pause,
        smoothing=0,
    ) as bar:
        yield bar.update
