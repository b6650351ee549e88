"""One Python program under this version and under an earlier one, in turns and each time in a new process.

Unpack the earlier version, as with `git archive COMMIT | tar -x -C FOLDER`, and give `--earlier FOLDER`.
"""

from __future__ import annotations

import compileall
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

Figures = dict[str, float]
THIS_VERSION = Path(__file__).resolve().parents[1]


def run_once(arguments: Sequence[str], version: Path = THIS_VERSION) -> Figures:
    """Runs `python *arguments` in an empty folder, where it imports this project from `version`.

    Returns:
        The process's "wall" and "cpu" seconds and its peak in "gigabytes". If its last line of output is a
        JSON object, that adds its own figures.
    """
    environment = os.environ | {"PYTHONPATH": str(version.resolve())}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        start = time.perf_counter()
        command = [sys.executable, *arguments]
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        wall = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        text = output.read()
    if process.returncode:
        sys.exit(f"The program failed under {version}:\n{text}")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    figures = {"wall": wall, "cpu": usage.ru_utime + usage.ru_stime, "gigabytes": peak_bytes / 1e9}
    printed = [line for line in text.splitlines() if line.startswith('{"')]
    return figures | (json.loads(printed[-1]) if printed else {})


def medians(runs: Sequence[Figures]) -> Figures:
    """The median of each figure."""
    return {name: statistics.median(run[name] for run in runs) for name in runs[0]}


def in_turns(arguments: Sequence[str], earlier: Path | None, rounds: int) -> tuple[Figures, Figures | None]:
    """The median figures of `run_once` under this version, and under the earlier one if there is one."""
    for version in filter(None, (THIS_VERSION, earlier)):  # As an installed package has it.
        compileall.compile_dir(version / "genbound_jax", quiet=1)
    ours, theirs = [], []
    for _ in range(rounds):
        ours.append(run_once(arguments))
        if earlier:
            theirs.append(run_once(arguments, earlier))
    return medians(ours), medians(theirs) if earlier else None
