"""A few steps of full fine-tuning of ResNet-50 or CLIP on one batch, through the task's own program."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np
import tyro

from benchmarks.measuring import seconds
from genbound_jax.tasks.defaults import load_task
from genbound_jax.tasks.features import Workspace
from genbound_jax.tasks.flags import RunFlags


def main(
    task: Literal["cifar10", "clip"],
    /,
    data: str,
    checkpoint: str | None = None,
    steps: int = 8,
    batch_size: int = 16,
) -> None:
    """Prints the training loss before the first step and after each, with fixed flips and crops."""
    flags = RunFlags(data=data, checkpoint=checkpoint, backbone="full", batch_size=(batch_size,))
    with tempfile.TemporaryDirectory() as folder:
        workspace = Workspace(Path(folder), np.arange(batch_size))
        loaded = load_task(task, flags)
        program: Any = loaded.setup(batch_size, 2, loaded.flags, workspace).program
    key, batch, (learner,) = jax.random.key(0), np.arange(batch_size), program.init.args
    loss, step = jax.jit(type(learner).loss), jax.jit(lambda train, *rest: train(*rest))
    states = [program.init(key, batch)]
    print(f"before: loss {loss(learner, states[0][0], batch, key)[0]:.4f}", flush=True)
    for number in range(1, steps + 1):

        def advance(number: int = number) -> Any:
            states[0] = step(program.train_epoch, jax.random.fold_in(key, number), states[0], batch)
            return states

        time = seconds(advance)
        print(
            f"step {number}: loss {loss(learner, states[0][0], batch, key)[0]:.4f} ({time:.1f} s)",
            flush=True,
        )


if __name__ == "__main__":
    tyro.cli(main)
