"""The CPU time of a training step of a user's own network in a sweep, beside PyTorch and beside plain JAX."""

from __future__ import annotations

import dataclasses
import functools
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

import genbound_jax as gb
from benchmarks import baselines
from benchmarks.measuring import show
from benchmarks.networks import BESIDE_PYTORCH, CLASSES, OTHER_CONVOLUTIONS, Case
from benchmarks.training import train_in_memory
from benchmarks.versions import in_turns
from genbound_jax.training.program import make_program
from genbound_jax.training.python_run import Learner

_Samples = tuple[Float[Array, "samples ..."], Int[Array, " samples"]]
# Takes so many steps, and returns how many it took in all its runs together.
_Training = Callable[[int], int]

_OPTIMIZER = optax.adam(1e-3)
_RUNS, _ROUNDS, _SECONDS_A_ROUND = 4, 3, 1.0
# Each version runs this with its own benchmarks, which know how it trains.
_IN_ANY_VERSION = """
import json, sys, genbound_jax
genbound_jax.use_all_cores()
from benchmarks.own_models import OTHER_CONVOLUTIONS, _in_a_sweep, _milliseconds_a_step
print(json.dumps({"ms": _milliseconds_a_step(_in_a_sweep(OTHER_CONVOLUTIONS[sys.argv[1]]))[0]}))
"""


def _samples(case: Case, batches: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    count = batches * case.batch_shape[0]
    return rng.standard_normal((count, *case.batch_shape[1:]), np.float32), rng.integers(CLASSES, size=count)


def _init(case: Case, key: PRNGKeyArray, train: _Samples) -> PyTree:
    variables = case.model.init(key, train[0][:1], False)
    return variables, _OPTIMIZER.init(variables["params"])


def _step(case: Case, key: PRNGKeyArray, state: PyTree, train: _Samples) -> PyTree:
    variables, moments = state
    chosen = jax.random.randint(key, case.batch_shape[:1], 0, len(train[0]))
    x, labels = train[0][chosen], train[1][chosen]

    def loss(params: PyTree) -> tuple[Float[Array, ""], PyTree]:
        logits, updated = case.model.apply(variables | {"params": params}, x, True, mutable=["batch_stats"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), updated

    gradient, updated = jax.grad(loss, has_aux=True)(variables["params"])
    updates, moments = _OPTIMIZER.update(gradient, moments)
    return {"params": optax.apply_updates(variables["params"], updates), **updated}, moments


def _in_a_sweep(case: Case) -> _Training:
    """What `gb.sweep_epochs` does with epochs of one step, less the tracing at each of its calls."""

    def predict(state: PyTree, samples: _Samples) -> PyTree:
        return case.model.apply(state[0], samples[0], False)

    data, n = _samples(case, 2), case.batch_shape[0]
    design = gb.draw_design(0, pool_size=2 * n, n=n, k1=1, k2=_RUNS)
    program = make_program(Learner(functools.partial(_init, case), functools.partial(_step, case), predict))

    def train(steps: int) -> int:
        train_in_memory(0, dataclasses.replace(program, stops=np.array([steps], np.int32)), data, design)
        return _RUNS * steps

    return train


def _outside_any_loop(case: Case) -> _Training:
    data, key = jax.device_put(_samples(case, 1)), jax.random.key(0)
    first_state = jax.jit(functools.partial(_init, case))(key, data)
    step = jax.jit(functools.partial(_step, case))

    def train(steps: int) -> int:
        state = first_state
        for _ in range(steps):
            state = step(key, state, data)
        jax.block_until_ready(state)
        return steps

    return train


def _in_pytorch(case: Case) -> _Training:
    """On one CPU thread, which takes the least CPU time, and with its batch drawn beforehand."""
    import torch

    assert case.twin is not None
    torch.set_num_threads(1)
    model = case.twin(torch.nn)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    x, labels = map(torch.tensor, _samples(case, 1))
    if x.ndim == 4:
        x = x.permute(0, 3, 1, 2).clone(memory_format=torch.contiguous_format)

    def train(steps: int) -> int:
        for _ in range(steps):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x), labels).backward()
            optimizer.step()
        return steps

    return train


def _step_seconds(train: _Training, steps: int) -> float:
    """CPU seconds, of all threads together, that each step adds to a training of no steps."""
    start = time.process_time()
    train(0)
    middle = time.process_time()
    taken = train(steps)
    return ((time.process_time() - middle) - (middle - start)) / taken


def _milliseconds_a_step(*trainings: _Training) -> list[float]:
    """The median for each, over rounds in which they take turns."""
    steps = []
    for train in trainings:
        taken = train(2)  # This compiles.
        estimate = max(_step_seconds(train, 4), 5e-4) * taken / 2
        steps.append(max(round(_SECONDS_A_ROUND / estimate), 4))
    rounds = [list(map(_step_seconds, trainings, steps)) for _ in range(_ROUNDS)]
    return [1e3 * statistics.median(times) for times in zip(*rounds, strict=True)]


def own_models(only: str = "") -> None:
    """Five kinds of network beside PyTorch. `only` keeps those with that word in their names."""
    ratios = []
    for name, case in BESIDE_PYTORCH.items():
        if only not in name:
            continue
        if not baselines.HAS_TORCH:
            (ours,) = _milliseconds_a_step(_in_a_sweep(case))
            show(name, ours, "CPU ms a step")
            continue
        ours, theirs = _milliseconds_a_step(_in_a_sweep(case), _in_pytorch(case))
        ratios.append(ours / theirs)
        show(f"{name}: {ours:.3g} ms over {theirs:.3g} in PyTorch", ratios[-1], "times", "at most 1.15")
    if ratios:
        show("geometric mean", statistics.geometric_mean(ratios), "times", "at most 0.75")


def other_convolutions(only: str = "", earlier: Path | None = None, rounds: int = 3) -> None:
    """A step in a sweep beside the same jitted step outside any loop, where XLA chooses layouts itself.

    With an `earlier` version, it is beside that version's sweep instead.
    """
    for name, case in OTHER_CONVOLUTIONS.items():
        if only not in name:
            continue
        if earlier:
            now, before = (
                each["ms"] for each in in_turns(["-c", _IN_ANY_VERSION, name], earlier, rounds) if each
            )
            show(f"{name}: {now:.3g} ms over {before:.3g} earlier", now / before, "times", "at most 1.05")
        else:
            ours, alone = _milliseconds_a_step(_in_a_sweep(case), _outside_any_loop(case))
            show(f"{name}: {ours:.3g} ms over {alone:.3g} alone", ours / alone, "times", "at most 1.3")


if __name__ == "__main__":
    gb.use_all_cores()
    own_models("".join(sys.argv[1:]))
    other_convolutions("".join(sys.argv[1:]))
