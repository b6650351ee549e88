"""Kills a sweep at ten random moments and resumes it: python killed_sweep.py mapped|looped FOLDER

Each attempt is a fork of this process, which has imported JAX but never starts it. That saves the imports.
"""

import contextlib
import multiprocessing
import os
import random
import signal
import sys
import time
from pathlib import Path

import jax
import joblib
import numpy as np

from genbound_jax import draw_design, sweep

KIND, FOLDER = sys.argv[1], Path(sys.argv[2])
LOG, OUT = FOLDER / "trained.txt", FOLDER / "sweep"
DATA, DESIGN = np.linspace(0, 1, 40, dtype=np.float32), draw_design(0, pool_size=40, n=8, k1=3, k2=50)


def record(run):
    time.sleep(0.004)
    with LOG.open("a") as log:
        log.write(f"{int(run)}\n")


def mapped_fit(key, train):
    run = jax.random.key_data(key)[0]
    jax.debug.callback(record, run)
    return run, train[0] + run % 1000


def looped_fit(seed, train):
    record(seed)
    return seed, train.mean() + np.random.default_rng(seed).normal()


def attempt(out, result, workers):
    os.setsid()
    fit = mapped_fit if KIND == "mapped" else looped_fit
    options = {"jit": KIND == "mapped", "summarize": lambda state: state[0], "chunk_size": 2, "out": out}
    with joblib.parallel_config(n_jobs=workers):
        np.save(FOLDER / result, sweep(0, fit, lambda state, x: x - state[1], DATA, DESIGN, **options)[0])
    os.killpg(0, signal.SIGTERM)  # A fork would wait for joblib's idle workers.


def trained():
    return set(map(int, LOG.read_text().split()))


def stored():
    return {run for path in OUT.glob("runs/chunk*.npz") for run in np.load(path)["summary"].tolist()}


def launch(out, result, kill_after=None, workers=1):
    """`kill_after` is a number of runs to wait for, and then a number of seconds."""
    LOG.write_text("")
    before = stored() if out else set()
    process = multiprocessing.get_context("fork").Process(target=attempt, args=(out, result, workers))
    process.start()
    if kill_after:
        while process.is_alive() and len(trained()) < kill_after[0]:
            time.sleep(0.001)
        time.sleep(kill_after[1])
        process.kill()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)  # Its workers.
    process.join()
    assert process.exitcode == -(signal.SIGKILL if kill_after else signal.SIGTERM)
    checked = 1 if KIND == "looped" else 0  # One run of a Python learner is trained again, as a check.
    assert len(before & trained()) <= checked, "Stored runs were trained again."


rng = random.Random(0)
for kill in range(10):
    moment = (0, rng.uniform(0, 0.05)) if kill % 5 == 0 else (rng.randint(3, 9), rng.uniform(0, 0.008))
    launch(OUT, "never", moment, workers=2 if kill % 4 == 3 else 1)
assert 0 < len(stored()) < 150
launch(OUT, "resumed")
launch(None, "whole")
assert trained() == stored() and len(stored()) == 150
