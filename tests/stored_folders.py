"""The folders in samples/folders. Each subfolder there is named for the format that its release wrote.

To write them with the code at hand: python stored_folders.py FOLDER
"""

import sys
from pathlib import Path

import joblib
import numpy as np
from sklearn.neighbors import KNeighborsClassifier

import genbound_jax as gb
from genbound_jax.cli.main import main
from genbound_jax.storage.jobs import create_jobs

Y = np.arange(36) % 2
X = (np.sin(np.arange(72.0) ** 2).reshape(36, 2) + Y[:, None] / 2).round(3)
GROUPS = np.arange(36) // 2


def run(out, k2=2, n=6):
    """A table with groups."""
    table = out.parent / "table.csv"
    table.write_text(
        "a,b,patient,y\n" + "".join(f"{a},{b},p{g},c{y}\n" for (a, b), g, y in zip(X, GROUPS, Y, strict=True))
    )
    flags = f"--label y --groups patient --n {n} --m 1 --k1 1 --k2 {k2} --epochs 2 --no-cache"
    main(["run", "table", "--data", str(table), "--out", str(out), *flags.split()])
    table.unlink()


def study(out, k2=2, n=6):
    with joblib.parallel_config(n_jobs=1):
        gb.study(
            0, KNeighborsClassifier(1), (X, Y), loss="zero_one", n=n, k1=1, k2=k2, groups=GROUPS, out=out
        )


def sweep(out, k2=2, n=6):
    design = gb.draw_design(0, pool_size=36, n=n, k1=1, k2=k2)
    with joblib.parallel_config(n_jobs=1):
        gb.sweep(0, KNeighborsClassifier(1), "predict", (X, Y), design, jit=False, out=out)


def jobs(out, k2=2, n=6):
    """A design for jobs can gain only supersamples."""
    create_jobs(out, gb.draw_design(0, pool_size=36, n=n, k1=k2 // 2, k2=2, groups=GROUPS))
    for job in gb.load_jobs(out):
        if not job.done:
            job.save(
                predictions=np.isin(job.indices, job.train_indices) * Y[job.indices], labels=Y[job.indices]
            )


WRITERS = {writer.__name__: writer for writer in (run, study, sweep, jobs)}
# From format 3 on, the samples have a base.
SIZES = {"format2": dict.fromkeys(WRITERS, 6), "format3": {"run": 12, "study": 12, "sweep": 30, "jobs": 12}}

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True)
    for name, writer in WRITERS.items():
        writer(folder / name, n=SIZES[folder.name][name])
