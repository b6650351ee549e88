"""The commands that compute: starting JAX, showing progress, and printing results."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import rich.console
import rich.progress

from genbound_jax import devices
from genbound_jax.cli.guard import say
from genbound_jax.results import text
from genbound_jax.storage.results import Results, check_writable, save_reports, versions
from genbound_jax.tasks.measure import Request, measure_path
from genbound_jax.tasks.runner import load_task, run_task
from genbound_jax.tasks.settings import Machine, RunFlags, values
from genbound_jax.tasks.task import Progress, Task


def _use_cache() -> None:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("JAX_COMPILATION_CACHE_DIR") or home / "genbound-jax")
    with contextlib.suppress(OSError):  # A read-only home only costs time.
        folder.mkdir(parents=True, exist_ok=True)
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def _join(machine: Machine) -> None:
    manual = (machine.coordinator, machine.processes, machine.process_id)
    if manual == (None, None, None):
        try:
            jax.distributed.initialize()
        except ValueError as error:
            raise ValueError(
                "--distributed found no cluster. Give --coordinator, --processes and --process-id."
            ) from error
    elif (
        machine.processes is None
        or machine.process_id not in range(machine.processes)
        or ":" not in (machine.coordinator or "")
    ):
        raise ValueError(
            "Give --coordinator HOST:PORT, --processes N and --process-id from 0 to N - 1 together."
        )
    else:
        jax.distributed.initialize(
            *manual, coordinator_bind_address=machine.coordinator, cluster_detection_method="deactivate"
        )


def start(machine: Machine) -> None:
    """Sets up JAX's devices, cache and hosts."""
    devices.use_all_cores()
    if machine.cache:
        _use_cache()
    else:
        jax.config.update("jax_enable_compilation_cache", False)
    if machine.distributed:
        _join(machine)
    elif (machine.coordinator, machine.processes, machine.process_id) != (None, None, None):
        raise ValueError("--coordinator, --processes and --process-id need --distributed.")
    if machine.cache and jax.__version_info__ < (0, 10, 2) and devices.on_cpu():
        # These releases log a false CPU mismatch for each cached program. Real failures still raise.
        jax.config.update("jax_logging_level", "CRITICAL")


@contextlib.contextmanager
def _progress_bars() -> Iterator[Progress]:
    console, bars = rich.console.Console(stderr=True), {}
    columns = (
        *rich.progress.Progress.get_default_columns()[:2],
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeElapsedColumn(),
    )
    with rich.progress.Progress(
        *columns, console=console, disable=jax.process_index() > 0, redirect_stdout=False
    ) as shown:

        def progress(name: str, done: int, total: int) -> None:
            if name not in bars:
                bars[name] = shown.add_task(name, total=total)
            before = shown.tasks[bars[name]].completed
            shown.update(bars[name], completed=done)
            # A log file cannot redraw a bar, so it gets a line for each tenth.
            if (
                not console.is_terminal
                and not shown.disable
                and before * 10 // total < done * 10 // total < 10
            ):
                say(f"{name}: {done}/{total}")

        yield progress


def run(
    name: str, flags: RunFlags, load: Callable[[str, RunFlags], Task] = load_task, **options: Any
) -> tuple[Path, Results]:
    """`genbound run`. It returns the run folder and its results."""
    start(flags)
    task, first = load(name, flags), jax.process_index() == 0
    with _progress_bars() as progress:
        folder, results = run_task(task, say if first else lambda _: None, progress, **options)
    if first:
        text.print_summary(results.reports, sys.stdout)
        for note in text.summary_notes(results.reports):
            say(f"Note: {note}")
        say(f"Wrote {folder / 'results.json'}. For a page and figures, run: genbound report {folder}")
    return folder, results


def estimate(flags: Any) -> None:
    """`genbound estimate`."""
    start(flags)
    if flags.out:
        check_writable(flags.out)
    request = values(flags, Request)
    reports = measure_path(flags.path, Request(**request))
    if jax.process_index() > 0:
        return
    config = {"path": str(flags.path)} | request
    if flags.out:
        save_reports(flags.out, reports, config)
    if flags.json:
        print(
            json.dumps(
                reports[0].to_dict() if len(reports) == 1 else Results(reports, config, versions()).to_dict()
            )
        )
    for report in reports:
        if not flags.json:
            print(report.table(), flush=True)
        for note in report.notes:
            say(f"Note: {note}")
