"""What a default study of a scikit-learn model costs, beside scikit-learn alone."""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path

import joblib
import numpy as np
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer
from sklearn.ensemble import RandomForestClassifier

import genbound_jax as gb
from benchmarks.measuring import show
from benchmarks.versions import in_turns

FIT_SECONDS = 0.1
X, Y = load_breast_cancer(return_X_y=True)


def _wall_and_cpu(work: Callable[[], object]) -> np.ndarray:
    """The CPU time is that of this process alone."""
    start = np.array([time.perf_counter(), time.process_time()])
    work()
    return np.array([time.perf_counter(), time.process_time()]) - start


def _forest() -> RandomForestClassifier:
    """One with as many trees as take `FIT_SECONDS` on this machine."""
    trial = RandomForestClassifier(50)
    least = min(_wall_and_cpu(lambda: trial.fit(X[:512], Y[:512]))[1] for _ in range(5))
    return RandomForestClassifier(round(50 * FIT_SECONDS / least))


def _compare(forest: RandomForestClassifier, workers: int) -> tuple[np.ndarray, np.ndarray]:
    """The times of the study, and then those of the same runs in a plain loop."""
    design, x, y = gb.draw_design(0, pool_size=len(Y), n=0.9), X, Y

    def train(train: np.ndarray, measured: np.ndarray) -> np.ndarray:
        return clone(forest).fit(x[train], y[train]).predict(x[measured])

    def plain() -> object:
        runs = (design.samples_of(*place) for place in np.ndindex(design.masks.shape[:2]))
        return joblib.Parallel(workers)(joblib.delayed(train)(run.train, run.measured) for run in runs)

    with joblib.parallel_config(n_jobs=1 if workers == 1 else None):
        study = _wall_and_cpu(lambda: gb.study(0, forest, (X, Y), loss="zero_one", progress=False))
    return study, _wall_and_cpu(plain)


def overhead() -> None:
    """200 forests on 512 of 569 samples, in one process. The study is its first, so it also compiles."""
    study, plain = _compare(_forest(), 1)
    show("the fits and predictions alone", plain[0], "s")
    show("the study", study[0], "s")
    show("ratio", study[0] / plain[0], "times", "at most 1.3")
    show("ratio of the CPU times", study[1] / plain[1], "times")


def overhead_in_workers() -> None:
    """The same on all cores, beside joblib alone. Each side starts its own workers."""
    study, plain = _compare(_forest(), -1)
    show(f"the fits and predictions alone, on {joblib.cpu_count()} cores", plain[0], "s")
    show("the study", study[0], "s")
    show("ratio", study[0] / plain[0], "times", "at most 1.3")


def first_study(earlier: Path | None = None, rounds: int = 3) -> None:
    """The first two studies of a process, beside `cross_validate` with 200 fits of the same small model."""
    program = str(Path(__file__).with_name("two_studies.py"))
    for loss, target in (("zero_one", 2), ("auc_error", 2.5), ("cross_entropy", 2.5)):
        ours, theirs = in_turns(["-P", program, loss], earlier, rounds)
        peer = ours["cross_validate"]
        show(f"cross_validate, beside {loss}", peer, "s")
        show("  the first study, with its imports", ours["first"] / peer, "times", f"at most {target}")
        show("    of which importing JAX", ours["jax"] / peer, "times")
        show("  the second study", ours["second"] / peer, "times", "at most 1")
        if theirs:
            for study in ("first", "second"):
                show(f"  the earlier version's {study}", theirs[study] / theirs["cross_validate"], "times")
