"""Progress bars with the time left, or in a log file a line for each tenth."""

from __future__ import annotations

import contextlib
import datetime
from collections.abc import Iterator

import rich.console
import rich.progress

from genbound_jax.cli.guard import say
from genbound_jax.studies.task import Progress

_DAY = 24 * 3600


@contextlib.contextmanager
def progress_bars(*, shown: bool) -> Iterator[Progress]:
    """A function that moves the bar of a named step."""
    console = rich.console.Console(stderr=True)
    columns = (
        rich.progress.TextColumn("{task.description}"),
        rich.progress.BarColumn(),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeElapsedColumn(),
        rich.progress.TextColumn("elapsed,"),
        rich.progress.TimeRemainingColumn(),
        rich.progress.TextColumn("left"),
    )
    # A chunk can take hours, so the speed is taken over far longer than the usual half minute.
    display = rich.progress.Progress(
        *columns, console=console, disable=not shown, redirect_stdout=False, speed_estimate_period=_DAY
    )
    bars: dict[str, rich.progress.TaskID] = {}

    def progress(name: str, done: int, total: int) -> None:
        if name not in bars:
            bars[name] = display.add_task(name, total=total, completed=done)
        bar = display.tasks[bars[name]]
        tenths_before, tenths = bar.completed * 10 // total, done * 10 // total
        display.update(bars[name], completed=done)
        if shown and not console.is_terminal and tenths_before < tenths < 10:
            seconds = bar.time_remaining
            left = "" if seconds is None else f", about {datetime.timedelta(seconds=seconds)} left"
            say(f"{name}: {done}/{total}{left}")

    with display:
        yield progress
