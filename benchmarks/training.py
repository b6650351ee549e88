"""Training in a sweep beside a sequential PyTorch loop."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import numpy as np
from jaxtyping import PyTree

import genbound_jax as gb
from benchmarks import baselines
from benchmarks.measuring import show, show_memory, warm_seconds
from benchmarks.versions import in_turns
from genbound_jax.design import Design, Key
from genbound_jax.models.small import CNN
from genbound_jax.storage.store import MemoryStore
from genbound_jax.tasks.anchors import anchor_setup
from genbound_jax.tasks.defaults import with_defaults
from genbound_jax.tasks.descent import Optimizer, program_of
from genbound_jax.tasks.flags import ResolvedFlags, RunFlags
from genbound_jax.tasks.mnist import Classifier
from genbound_jax.training.chunks import Mapped
from genbound_jax.training.program import Program
from genbound_jax.training.trainer import Result


def train_in_memory(
    key: Key, program: Program, data: PyTree, design: Design, *, rows: int | None = None
) -> Result:
    """The results of every run, with the axes (k1, k2) first."""
    store, trainer = MemoryStore(design), Mapped(key, program, data, design, rows=rows)
    for _ in trainer.fill(store):
        pass
    return trainer.restore(store.read())


def synthetic(earlier: Path | None = None, rounds: int = 1) -> None:
    """The default experiment, from the start of Python to the figure."""
    ours, theirs = in_turns(["-m", "experiments.synthetic", "--no-cache", "--out", "run"], earlier, rounds)
    show("20 cells, 4,000 trainings, no cache", ours["wall"], "s", "60")
    show("CPU time", ours["cpu"], "s")
    show("peak memory", ours["gigabytes"], "GB", "1")
    if theirs:
        show("the earlier version", theirs["wall"], "s")
        show("ratio of the CPU times", ours["cpu"] / theirs["cpu"], "times", "at most 0.85")
    if baselines.HAS_TORCH:
        steps = 960_000 * baselines.torch_mlp_step()
        show("PyTorch loop, its 960,000 steps alone, scaled from 3,000", steps, "s")


def trainer(runs: int) -> Callable[[], object]:
    """A sweep of the synthetic task's MLP at n = 100 and m = 3, which is 400 steps a run."""
    data = (np.random.default_rng(0).normal(size=(200, 5)).astype(np.float32), np.arange(200) % 5)
    program, _, rows = anchor_setup(data, 5, 100, 3, with_defaults("synthetic", RunFlags()))
    design = gb.draw_design(0, pool_size=200, n=100, k1=1, k2=runs)
    return lambda: train_in_memory(0, program, data, design, rows=rows)


def mlp() -> None:
    """Steps a second, with initialisation, batch drawing and prediction counted on our side only."""
    ours = 200 * 400 / warm_seconds(trainer(200), 5)
    show("sweep of 200 MLPs", ours, "steps a second")
    show_memory()
    if baselines.HAS_TORCH:
        plain = 1 / baselines.torch_mlp_step()
        show("sequential PyTorch loop", plain, "steps a second")
        show("ratio", ours / plain, "times", "at least 50")


def cnn() -> None:
    """The time that each further step of each run adds to a sweep."""
    pixels, runs = np.random.default_rng(0).integers(256, size=(256, 28, 28, 1), dtype=np.uint8), 8
    design = gb.draw_design(0, pool_size=256, n=128, k1=1, k2=runs)
    learner = Classifier(Optimizer.of(ResolvedFlags()), 128, CNN(2), pixels, np.arange(256) % 2)

    def sweep_seconds(epochs: int) -> float:
        program = program_of(learner, ResolvedFlags(epochs=epochs))
        return warm_seconds(lambda: train_in_memory(0, program, np.arange(256), design))

    ours = (sweep_seconds(32) - sweep_seconds(2)) / (30 * runs)
    show("a step at batch 128, inside the sweep", 1e3 * ours, "ms")
    show_memory()
    if baselines.HAS_TORCH:
        plain = baselines.torch_cnn_step()
        show("a step in PyTorch", 1e3 * plain, "ms")
        show("ratio", ours / plain, "times", "at most 1.15")
