"""Small networks as Flax's documentation would write them, with the same networks in PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import flax.linen as nn
from jaxtyping import Array, Float

CLASSES = 10
_Batch = Float[Array, "batch ..."]
_Logits = Float[Array, "batch classes"]


class _Pooled(nn.Module):
    pool: Callable[..., _Batch] = nn.max_pool
    window: int = 2

    @nn.compact
    def __call__(self, x: _Batch, train: bool) -> _Logits:
        for features in (16, 32):
            x = nn.relu(nn.Conv(features, (3, 3))(x))
            x = self.pool(x, (self.window, self.window), strides=(2, 2))
        return nn.Dense(CLASSES)(x.reshape(len(x), -1))


class _Residual(nn.Module):
    @nn.compact
    def __call__(self, x: _Batch, train: bool) -> _Logits:
        def unit(x: _Batch, features: int, size: int, stride: int) -> _Batch:
            x = nn.Conv(features, (size, size), stride, padding=size // 2, use_bias=False)(x)
            return nn.BatchNorm(use_running_average=not train)(x)

        x = nn.relu(unit(x, 16, 3, 1))
        for features, stride in ((16, 1), (32, 2), (64, 2)):
            y = nn.relu(unit(x, features, 3, stride))
            y = unit(y, features, 3, 1)
            x = nn.relu(y + (x if stride == 1 else unit(x, features, 1, stride)))
        return nn.Dense(CLASSES)(x.mean((1, 2)))


class _Recurrent(nn.Module):
    @nn.compact
    def __call__(self, x: _Batch, train: bool) -> _Logits:
        hidden = cast(Array, nn.RNN(nn.LSTMCell(64))(x))
        return nn.Dense(CLASSES)(hidden[:, -1])


class _Transformer(nn.Module):
    @nn.compact
    def __call__(self, x: _Batch, train: bool) -> _Logits:
        x = nn.Dense(64)(x)
        for _ in range(2):
            x = x + nn.MultiHeadDotProductAttention(num_heads=4)(nn.LayerNorm()(x))
            hidden = nn.relu(nn.Dense(128)(nn.LayerNorm()(x)))
            x = x + nn.Dense(64)(hidden)
        return nn.Dense(CLASSES)(x.mean(1))


class _Dense(nn.Module):
    @nn.compact
    def __call__(self, x: _Batch, train: bool) -> _Logits:
        for _ in range(2):
            x = nn.relu(nn.Dense(256)(x))
        return nn.Dense(CLASSES)(x)


class _Separable(nn.Module):
    @nn.compact
    def __call__(self, x: _Batch, train: bool) -> _Logits:
        x = nn.relu(nn.Conv(16, (3, 3), 2)(x))
        for stride in (1, 2):
            x = nn.relu(nn.Conv(x.shape[-1], (3, 3), stride, feature_group_count=x.shape[-1])(x))
            x = nn.relu(nn.Conv(2 * x.shape[-1], (1, 1))(x))
        return nn.Dense(CLASSES)(x.mean((1, 2)))


class _Stack(nn.Module):
    """Layers with ReLU between them, each given by a function that makes it."""

    layers: tuple[Callable[[], nn.Module], ...]

    @nn.compact
    def __call__(self, x: _Batch, train: bool) -> _Logits:
        for layer in self.layers:
            x = nn.relu(layer()(x))
        return nn.Dense(CLASSES)(x.reshape(len(x), -1, x.shape[-1]).mean(1))


def _pooled_twin(t: Any) -> Any:
    first = (t.Conv2d(1, 16, 3, padding=1), t.ReLU(), t.MaxPool2d(2))
    second = (t.Conv2d(16, 32, 3, padding=1), t.ReLU(), t.MaxPool2d(2))
    return t.Sequential(*first, *second, t.Flatten(), t.Linear(32 * 7 * 7, CLASSES))


def _residual_twin(t: Any) -> Any:
    def unit(channels: int, features: int, size: int, stride: int) -> Any:
        convolution = t.Conv2d(channels, features, size, stride, size // 2, bias=False)
        return t.Sequential(convolution, t.BatchNorm2d(features))

    class Block(t.Module):
        def __init__(self, channels: int, features: int, stride: int) -> None:
            super().__init__()
            self.body = t.Sequential(
                unit(channels, features, 3, stride), t.ReLU(), unit(features, features, 3, 1)
            )
            self.shortcut = t.Identity() if stride == 1 else unit(channels, features, 1, stride)

        def forward(self, x: Any) -> Any:
            return (self.body(x) + self.shortcut(x)).relu()

    blocks = (Block(16, 16, 1), Block(16, 32, 2), Block(32, 64, 2))
    head = (t.AdaptiveAvgPool2d(1), t.Flatten(), t.Linear(64, CLASSES))
    return t.Sequential(unit(3, 16, 3, 1), t.ReLU(), *blocks, *head)


def _recurrent_twin(t: Any) -> Any:
    class LastStep(t.Module):
        def forward(self, outputs_and_state: Any) -> Any:
            return outputs_and_state[0][:, -1]

    return t.Sequential(t.LSTM(32, 64, batch_first=True), LastStep(), t.Linear(64, CLASSES))


def _transformer_twin(t: Any) -> Any:
    class Mean(t.Module):
        def forward(self, x: Any) -> Any:
            return x.mean(1)

    layers = [t.TransformerEncoderLayer(64, 4, 128, 0.0, batch_first=True, norm_first=True) for _ in range(2)]
    return t.Sequential(t.Linear(32, 64), *layers, Mean(), t.Linear(64, CLASSES))


def _dense_twin(t: Any) -> Any:
    return t.Sequential(t.Linear(784, 256), t.ReLU(), t.Linear(256, 256), t.ReLU(), t.Linear(256, CLASSES))


class Case(NamedTuple):
    """A model, the shape of its batches, and what builds the same model from `torch.nn`."""

    model: nn.Module
    batch_shape: tuple[int, ...]
    twin: Callable[[Any], Any] | None = None


BESIDE_PYTORCH = {
    "two convolutions with max_pool": Case(_Pooled(), (64, 28, 28, 1), _pooled_twin),
    "a residual CNN": Case(_Residual(), (32, 32, 32, 3), _residual_twin),
    "an LSTM": Case(_Recurrent(), (64, 32, 32), _recurrent_twin),
    "a transformer": Case(_Transformer(), (32, 32, 32), _transformer_twin),
    "an MLP": Case(_Dense(), (64, 784), _dense_twin),
}

OTHER_CONVOLUTIONS = {
    "avg_pool": Case(_Pooled(nn.avg_pool), (32, 28, 28, 1)),
    "overlapping max_pool": Case(_Pooled(window=3), (32, 28, 28, 3)),
    "depthwise": Case(_Separable(), (32, 32, 32, 3)),
    "four groups": Case(
        _Stack((lambda: nn.Conv(32, (3, 3), 2), lambda: nn.Conv(32, (3, 3), feature_group_count=4))),
        (32, 32, 32, 3),
    ),
    "transposed": Case(
        _Stack((lambda: nn.Conv(32, (4, 4), 2), lambda: nn.ConvTranspose(16, (4, 4), (2, 2)))),
        (32, 28, 28, 1),
    ),
    "images smaller than the window": Case(
        _Stack((lambda: nn.Conv(128, (4, 4), 4), lambda: nn.Conv(128, (3, 3)))), (64, 8, 8, 3)
    ),
    "dilated, in one dimension": Case(
        _Stack((lambda: nn.Conv(32, (5,)), lambda: nn.Conv(32, (5,), kernel_dilation=4))), (32, 256, 8)
    ),
    "three dimensions": Case(
        _Stack((lambda: nn.Conv(16, (3, 3, 3)), lambda: nn.Conv(16, (3, 3, 3), 2))), (8, 16, 16, 16, 1)
    ),
}
