"""A progress bar for each step of a command."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from genbound_jax.tasks.task import Progress
from genbound_jax.training.progress import Advance, progress_bar


@contextlib.contextmanager
def progress_bars(*, shown: bool) -> Iterator[Progress]:
    """A function that moves the bar of a named step, which appears when that step is first named."""
    bars: dict[str, Advance] = {}
    counts: dict[str, int] = {}
    with contextlib.ExitStack() as open_bars:

        def progress(name: str, done: int, total: int) -> None:
            if name not in bars:
                bars[name] = open_bars.enter_context(progress_bar(shown, done, total, name))
            bars[name](done - counts.get(name, done))
            counts[name] = done

        yield progress
