"""Checks and times the device that JAX finds, with no network, and writes one table."""

from __future__ import annotations

import subprocess
import sys
import time
from pathlib import Path

import tyro

from benchmarks.__main__ import command

# The most telling cases come first, in case time runs out.
_CASES = (
    "agreement",
    "mlp",
    "cnn",
    "pairs",
    "quadruples",
    "sgld",
    "retrieval",
    "cifar_pairs",
)
# This process never starts JAX, which would take the device's memory from the cases.
_DESCRIBE = (
    "import jax; print(f'{jax.device_count()} x {jax.devices()[0].device_kind}, JAX {jax.__version__}')"
)


def _run(arguments: list[str], seconds: float) -> tuple[str, bool]:
    """What a case printed, and whether it was right."""
    if seconds <= 0:
        return "  not run: the time was up\n", False
    try:
        result = subprocess.run(arguments, capture_output=True, text=True, timeout=seconds)
    except subprocess.TimeoutExpired:
        return "  stopped: the time was up\n", False
    if result.returncode:
        sys.stderr.write(result.stderr)
        return f"{result.stdout}  FAILED with status {result.returncode}\n", False
    return result.stdout, True


def main(out: Path = Path("accelerator.txt"), minutes: float = 7.5, cases: tuple[str, ...] = _CASES) -> None:
    """Runs each case in a process of its own. The status is 1 unless all of them ended well.

    Args:
        out: the file for the table.
        minutes: when to stop, whatever is left.
        cases: those of `python -m benchmarks` to run.
    """
    end, unfinished = time.monotonic() + 60 * minutes, []
    steps = {"device": [sys.executable, "-c", _DESCRIBE]} | {name: command(name) for name in cases}
    with out.open("w") as table:
        for name, arguments in steps.items():
            lines, is_right = _run(arguments, end - time.monotonic())
            for stream in (sys.stdout, table):
                print(f"{name}:\n{lines}", end="", file=stream, flush=True)
            if not is_right:
                unfinished.append(name)
    if unfinished:
        sys.exit(f"These failed or did not finish: {', '.join(unfinished)}. The table is in {out}.")
    print(f"Wrote {out}.")


if __name__ == "__main__":
    tyro.cli(main)
