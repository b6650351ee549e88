"""The plain ways: sequential PyTorch loops, and dense NumPy counting."""

from __future__ import annotations

import importlib.util
import itertools
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int, UInt8
from scipy.special import xlogy

HAS_TORCH = importlib.util.find_spec("torch") is not None


def _step_seconds(model: Any, loss: Callable[[], Any], steps: int) -> float:
    """The faster of one thread and all of them."""
    import torch

    optimizer, times = torch.optim.Adam(model.parameters(), 1e-3), []
    for threads in (torch.get_num_threads(), 1):
        torch.set_num_threads(threads)
        for step in range(-steps // 5, steps):
            if step == 0:
                start = time.perf_counter()
            optimizer.zero_grad()
            (value := loss()).backward()
            optimizer.step()
        value.item()
        times.append((time.perf_counter() - start) / steps)
    return min(times)


def _device() -> str:
    import torch

    return "cuda" if jax.default_backend() == "gpu" and torch.cuda.is_available() else "cpu"


def torch_mlp_step() -> float:
    """Seconds for a step of the synthetic task at m = 3. Batches are drawn beforehand, in its favour."""
    import torch
    from torch import nn

    model = nn.Sequential(nn.Linear(5, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 16)).to(
        _device()
    )
    x, batches = (
        torch.randn(100, 5).to(_device()),
        itertools.cycle(torch.randint(100, (400, 3, 10)).to(_device())),
    )

    def loss() -> Any:
        unit = nn.functional.normalize(model(x[next(batches)]), dim=-1)
        distances = (unit[1:] - unit[0]).norm(dim=-1)
        return nn.functional.softplus(distances[0] - distances[1]).mean()

    return _step_seconds(model, loss, 3000)


def torch_cnn_step() -> float:
    """Seconds for a step of the MNIST CNN at batch 128."""
    import torch
    from torch import nn

    sizes = ((1, 32, 4, 2, 1), (32, 32, 4, 2, 1), (32, 64, 3, 2, 0), (64, 256, 3, 1, 0))
    layers = [
        layer
        for size in sizes
        for layer in (nn.Conv2d(*size, bias=False), nn.BatchNorm2d(size[1]), nn.ReLU())
    ]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 2)).to(
        _device()
    )
    x, labels = torch.randn(128, 1, 28, 28).to(_device()), torch.randint(2, (128,)).to(_device())
    return _step_seconds(model, lambda: nn.functional.cross_entropy(model(x), labels), 200)


def dense_information(
    masks: UInt8[np.ndarray, "k2 n"],
    embeddings: Float[np.ndarray, "k2 n 2 d"],
    labels: Int[np.ndarray, "n 2"],
    m: int,
) -> float:
    """The mean I_pair of the N-pair loss at threshold 0, from a dense n^m array for each run."""
    k2, n = masks.shape
    counts = np.zeros((2, 4, *[n] * m), np.uint16)
    first, *others = np.ix_(*[np.arange(n)] * m)
    for mask, run in zip(masks, embeddings, strict=True):
        losses = []
        for columns in (mask, 1 - mask):
            unit, y = run[np.arange(n), columns], labels[np.arange(n), columns]
            unit = unit / np.linalg.norm(unit, axis=1, keepdims=True)
            shapes = [np.broadcast_shapes(first.shape, other.shape) for other in others]
            similar, same = (
                [matrix.reshape(shape) for shape in shapes] for matrix in (unit @ unit.T, y[:, None] == y)
            )
            losses.append((similar[0] >= sum(similar[1:])) ^ (same[0] & (sum(same[1:]) == 0)))
        train, test = (each.view(np.uint8) for each in losses)
        for s, cells in enumerate((2 * train + test, 2 * test + train)):
            for cell in range(4):
                counts[s, cell] += (cells == cell) & (mask[first] == s)
    joint = counts / np.float32(k2)
    entropies = [-xlogy(p, p).reshape(-1, n**m).sum(0).mean() for p in (joint.sum(0), joint.sum(1), joint)]
    return float(entropies[0] + entropies[1] - entropies[2])
