"""This checkout beside an earlier commit, each in a process of its own. `GENBOUND_BASELINE` names another."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.measuring import seconds, show

_ROOT = Path(__file__).parent.parent
_BASELINE = os.environ.get("GENBOUND_BASELINE", "519cf6b")  # Release 0.1.0.


@contextlib.contextmanager
def _checkouts() -> Iterator[tuple[Path, Path]]:
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(["git", "archive", _BASELINE], cwd=_ROOT, check=True, capture_output=True)
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        yield _ROOT, Path(folder)


def _python(checkout: Path, *arguments: str | Path) -> str:
    own_package = os.environ | {"PYTHONPATH": str(checkout)}
    command = [sys.executable, *arguments]
    return subprocess.run(
        command, cwd=checkout, env=own_package, check=True, capture_output=True, text=True
    ).stdout


def _beside(name: str, ours: float, earlier: float, target: str = "") -> None:
    show(name, ours, "s")
    show(f"  over {_BASELINE}'s {earlier:.3g} s", ours / earlier, "times", target)


def _command_seconds(checkout: Path, *arguments: str | Path) -> float:
    with tempfile.TemporaryDirectory() as out:
        return seconds(lambda: _python(checkout, "-m", *arguments, "--no-cache", "--out", out))


def commands() -> None:
    """Whole commands, with no cache. The digits are random pixels, since no time depends on their values."""
    with _checkouts() as both:
        times = (_command_seconds(checkout, "experiments.synthetic") for checkout in both)
        _beside("the default synthetic run", next(times), next(times), "0.8")
        digits, rng = both[1] / "digits.npz", np.random.default_rng(0)
        np.savez(
            digits, image=rng.integers(256, size=(12_000, 28, 28), dtype="u1"), label=np.arange(12_000) % 2
        )
        times = (_command_seconds(each, "genbound_jax", "run", "table", "--data", digits) for each in both)
        _beside("run table on digits of 28 x 28", next(times), next(times), "0.55")


def _workload(checkout: Path, name: str) -> dict[str, float]:
    return json.loads(_python(checkout, _ROOT / "benchmarks" / "workloads.py", name))


def estimates() -> None:
    """Whole reports, after compilation."""
    with _checkouts() as both:
        ours, earlier = (_workload(checkout, "estimates") for checkout in both)
    for name in ours:
        _beside(name, ours[name], earlier[name], "1 / 3")


def host_work() -> None:
    """100 million tuples with the accelerator's branches forced: all that the host does for them."""
    with _checkouts() as both:
        ours, earlier = (_workload(checkout, "host_work") for checkout in both)
    for name, target in (("dispatches", "50"), ("transfers", "100")):
        show(f"{name}, where {_BASELINE} makes {earlier[name]:,}", ours[name], "", target)
    _beside("processor time of the host's thread", ours["seconds"], earlier["seconds"], "0.05")
