"""`genbound estimate` on a folder as large as LiRA's for CIFAR-10, beside NumPy for the gap alone."""

from __future__ import annotations

import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.measuring import peak_gigabytes, seconds, show

RUNS, SAMPLES, CLASSES, QUERIES = 64, 50_000, 10, 2
_LOGITS = "logits/0000000100.npy"


def _write(folder: Path) -> None:
    rng = np.random.default_rng(0)
    labels, ease = rng.integers(CLASSES, size=SAMPLES), rng.normal(4, 2, SAMPLES)
    np.save(folder / "y_train.npy", labels)
    members = rng.permuted(np.tile(np.arange(RUNS)[:, None] < RUNS // 2, SAMPLES), axis=0)
    for number, keep in enumerate(members):
        logits = rng.standard_normal((SAMPLES, 1, QUERIES, CLASSES), np.float32)
        logits[np.arange(SAMPLES), 0, :, labels] += (ease + 4 * keep)[:, None]
        run = folder / f"experiment-{number}_{RUNS}"
        (run / "logits").mkdir(parents=True)
        np.save(run / "keep.npy", keep)
        np.save(run / _LOGITS, logits)


def _plain_gap(folder: Path) -> float:
    runs = sorted(folder.glob("experiment-*"))
    members = np.array([np.load(run / "keep.npy") for run in runs])
    predictions = np.array([np.load(run / _LOGITS)[:, 0, 0].argmax(-1) for run in runs])
    errors = predictions != np.load(folder / "y_train.npy")
    return float(errors[~members].mean() - errors[members].mean())


def lira() -> None:
    """The whole command, in a process of its own and with no cache."""
    with tempfile.TemporaryDirectory() as name:
        _write(Path(name))
        command = [sys.executable, "-m", "genbound_jax", "estimate", name, "--no-cache"]
        time = seconds(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL).returncode)
        show(f"{RUNS} runs x {SAMPLES:,} samples x {CLASSES} classes, the whole command", time, "s", "20")
        show("its peak memory", peak_gigabytes(resource.RUSAGE_CHILDREN), "GB", "1")
        show("NumPy, the gap alone", seconds(lambda: _plain_gap(Path(name))), "s")
