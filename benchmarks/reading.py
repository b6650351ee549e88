"""Reading a large CSV file, beside pandas alone."""

from __future__ import annotations

import multiprocessing
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.measuring import peak_gigabytes, seconds, show
from genbound_jax.data.tables import read_table

_BLOCK_ROWS = 30_000


def _write(path: Path, megabytes: int) -> None:
    """An identifier, 18 numbers of which one is sometimes missing, a category and a label."""
    rng, rows = np.random.default_rng(0), 0
    with path.open("w") as file:
        while file.tell() < megabytes * 1e6:
            block = pd.DataFrame(rng.normal(size=(_BLOCK_ROWS, 18)).round(4)).add_prefix("feature ")
            block.iloc[::100, 0] = np.nan
            block.insert(0, "tag", [f"T{rows + row}" for row in range(_BLOCK_ROWS)])
            block["site"] = rng.choice(["north", "south", "east"], _BLOCK_ROWS)
            block["kind"] = rng.choice(["fern", "moss"], _BLOCK_ROWS)
            block.to_csv(file, header=not rows, index=False)
            rows += _BLOCK_ROWS


def _read(path: Path, ours: bool) -> tuple[float, float]:
    """The seconds taken, and the gigabytes by which the process's peak rose."""
    before = peak_gigabytes()
    with warnings.catch_warnings(action="ignore"):
        time = seconds(lambda: read_table(path, "kind").labels if ours else len(pd.read_csv(path)))
    return time, peak_gigabytes() - before


def tables() -> None:
    """Files of 50 and 500 MB, each read in a new process."""
    for megabytes in (50, 500):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "table.csv")
            _write(path, megabytes)
            size = path.stat().st_size / 1e9
            for name, ours in (("read_table", True), ("pandas alone, with no checks", False)):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    time, memory = process.submit(_read, path, ours).result()
                show(f"{1000 * size:.0f} MB, {name}", time, "s", f"{3 * megabytes // 50}" if ours else "")
                show("its memory", memory / size, "times the file", "6" if ours else "")
