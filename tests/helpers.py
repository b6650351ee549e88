import atexit
import contextlib
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np

import genbound_jax as gb

ROOT = Path(__file__).parent.parent
SAMPLES = ROOT / "tests" / "samples"


def draw_masks(n, k1, k2, seed=0):
    """Antithetic where k2 allows it."""
    return gb.draw_design(seed, pool_size=2 * n, n=n, k1=k1, k2=k2, antithetic=k2 % 2 == 0).masks


def leaky_embeddings(masks, seed=0, d=4):
    """Embeddings that are closer to their class's centre when trained on, with labels and thresholds."""
    rng = np.random.default_rng(seed)
    k1, k2, n = masks.shape
    labels = rng.integers(3, size=(k1, n, 2))
    spread = np.where(masks[..., None] == np.arange(2), 0.4, 1.0)[..., None]
    embeddings = np.eye(3, d)[labels][:, None] + spread * rng.normal(size=(k1, k2, n, 2, d))
    return embeddings, labels, rng.uniform(0.1, 0.6, (k1, k2))


@contextlib.contextmanager
def compilations():
    """A list that gets an entry for each program that is compiled, or fetched from the cache on disk."""
    programs = []

    def listen(event, seconds, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            programs.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield programs
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def start(*arguments, module="genbound_jax", env=None, **options):
    """A command in a process of its own."""
    command = [sys.executable, *(["-m", module] if module else []), *map(str, arguments)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "cwd": ROOT} | options
    process = subprocess.Popen(command, text=True, env=os.environ | (env or {}), **options)
    atexit.register(process.kill)  # A test that fails early would leave it running.
    return process


def on_cpus(count):
    """The environment of a process with so many CPU devices, whatever the machine has."""
    return {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(count)}


def finish(process, status=0):
    try:
        out, err = process.communicate(timeout=400)
    finally:
        process.kill()
    assert process.returncode == status, err
    return out, err


def snapshot(folder):
    return {
        path: (path.read_bytes(), path.stat().st_mtime_ns)
        for path in folder.rglob("*")
        if path.is_file() and path.name != ".lock"
    }
