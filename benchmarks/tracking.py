"""The cost of SGLD's tracking, beside that of the gradient samples that it reads."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import flax.linen as nn
import jax

import genbound_jax as gb
from benchmarks.measuring import show, warm_seconds
from benchmarks.versions import in_turns
from genbound_jax import devices, rewriting
from genbound_jax.models.initial import uniform_variables
from genbound_jax.models.small import CNN, MLP

_STEPS, _SAMPLES = 16, 32


def _compare(model: nn.Module, shape: tuple[int, ...]) -> None:
    """Both are timed inside a loop, as in training: a lone call mostly times the allocation of its output."""
    key = jax.random.key(0)
    batches = jax.random.normal(key, (_STEPS, 2, _SAMPLES, 3, *shape))
    variables = uniform_variables(key, model, batches[0, 0, 0])
    params, optimizer = variables["params"], gb.sgld(0.01, 0.001, key=key)
    size = sum(leaf.size for leaf in jax.tree.leaves(params))

    def loss(params: Any, tuples: jax.Array) -> jax.Array:
        outputs: Any = model.apply(variables | {"params": params}, tuples.reshape(-1, *shape))
        return gb.objectives.triplet(*outputs["embeddings"].reshape(len(tuples), 3, -1).swapaxes(0, 1))

    def draw(params: Any, halves: jax.Array) -> dict[str, Any]:
        tracking = gb.gradient_samples(loss, params, halves[0], halves[1])
        return {name: tracking[name]() for name in ("samples", "held_out_samples")}

    def step_seconds(track: bool) -> float:
        def step(carry: Any, halves: jax.Array) -> Any:
            samples, (params, state) = draw(carry[1], halves), carry[1:]
            if track:
                updates, state = optimizer.update(params, state, **samples)
                params = jax.tree.map(jax.lax.add, params, updates)
            return (samples, params, state), None

        def train(carry: Any, batches: jax.Array) -> Any:
            return jax.lax.scan(step, carry, batches)[0]

        passes = [rewriting.faster_on_cpu] if devices.on_cpu() else []  # As in a sweep.
        loop, start = jax.jit(rewriting.rewritten(train, *passes)), (first, params, optimizer.init(params))
        return warm_seconds(lambda: loop(start, batches), 5) / _STEPS

    first = jax.jit(draw)(params, batches[0])
    drawing = step_seconds(track=False)
    updating = step_seconds(track=True) - drawing
    show(f"{type(model).__name__}, d = {size:,}: 32 + 32 gradient samples", 1e3 * drawing, "ms")
    show("the transform: noise, four printed forms, the valid form", 1e3 * updating, "ms")
    show("ratio", updating / drawing, "times", "at most 1")
    update = jax.jit(optimizer.update).lower(params, optimizer.init(params), **first).compile()
    analysis: Any = update.memory_analysis()
    working = analysis.temp_size_in_bytes / (_SAMPLES * size * 4)
    show(f"its working memory (d x d would be {size // _SAMPLES:,})", working, "times b x d", "at most 0.25")


def sgld() -> None:
    """Gradients of single triplets: for the MNIST CNN, and for an MLP, where they are as cheap as can be."""
    _compare(CNN(), (28, 28, 1))
    _compare(MLP((320, 320, 48)), (256,))


def sgld_small(earlier: Path | None = None, rounds: int = 3) -> None:
    """Tracking on 49 weights, where factorizing takes most of the time, and its distance from float64."""
    ours, theirs = in_turns([str(Path(__file__).with_name("tracked_steps.py"))], earlier, rounds)
    show("a tracked step of one run", ours["microseconds"], "CPU microseconds")
    if theirs:
        speed_up = theirs["microseconds"] / ours["microseconds"]
        show(
            f"speed-up over the earlier version's {theirs['microseconds']:.3g}",
            speed_up,
            "times",
            "at least 2.5",
        )
    for name in ours:
        if name.startswith("error"):
            show(f"largest relative {name}", ours[name], "", f"about {theirs[name]:.3g}" if theirs else "")
