"""Bottleneck ResNets, such as ResNet-50, with modules named as in Hugging Face checkpoints."""

from __future__ import annotations

from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from genbound_jax.models.checkpoints import load_variables
from genbound_jax.models.initial import Images, Variables, variable_shapes
from genbound_jax.storage.files import read_json

_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)


class _Unit(nn.Module):
    """A convolution and its batch normalisation."""

    filters: int
    size: int = 1
    stride: int = 1

    @nn.compact
    def __call__(self, x: Images, train: bool) -> Images:
        window, padding = (self.size, self.size), self.size // 2
        x = nn.Conv(self.filters, window, self.stride, padding, use_bias=False, name="convolution")(x)
        return nn.BatchNorm(use_running_average=not train, momentum=0.9, name="normalization")(x)


class _Bottleneck(nn.Module):
    """A residual block of three units. `stride_first` puts the stride in the first, not the second."""

    filters: int
    stride: int
    stride_first: bool

    @nn.compact
    def __call__(self, x: Images, train: bool) -> Images:
        first_stride, second_stride = (self.stride, 1) if self.stride_first else (1, self.stride)
        narrow = self.filters // 4
        y = nn.relu(_Unit(narrow, size=1, stride=first_stride, name="layer.0")(x, train))
        y = nn.relu(_Unit(narrow, size=3, stride=second_stride, name="layer.1")(y, train))
        y = _Unit(self.filters, name="layer.2")(y, train)
        if self.stride > 1 or x.shape[-1] != self.filters:
            x = _Unit(self.filters, stride=self.stride, name="shortcut")(x, train)
        return nn.relu(x + y)


class ResNet(nn.Module):
    """From normalised images to pooled features. The fields are those of the checkpoint's configuration."""

    depths: tuple[int, ...] = (3, 4, 6, 3)
    hidden_sizes: tuple[int, ...] = (256, 512, 1024, 2048)
    embedding_size: int = 64
    downsample_in_first_stage: bool = False
    downsample_in_bottleneck: bool = False

    @nn.compact
    def __call__(self, x: Images, train: bool = False) -> Float[Array, "batch features"]:
        x = nn.relu(_Unit(self.embedding_size, size=7, stride=2, name="embedder.embedder")(x, train))
        x = nn.max_pool(x, (3, 3), strides=(2, 2), padding=((1, 1), (1, 1)))
        for stage, (depth, filters) in enumerate(zip(self.depths, self.hidden_sizes, strict=True)):
            downsamples = stage > 0 or self.downsample_in_first_stage
            for layer in range(depth):
                stride = 2 if downsamples and layer == 0 else 1
                name = f"encoder.stages.{stage}.layers.{layer}"
                x = _Bottleneck(filters, stride, self.downsample_in_bottleneck, name=name)(x, train)
        return x.mean((1, 2))


def preprocess(pixels: Shaped[Array, "batch height width channels"], side: int) -> Images:
    """From 8-bit grey or colour images to the network's input."""
    batch, _, _, channels = pixels.shape
    resized = jax.image.resize(pixels / 255, (batch, side, side, channels), "bilinear")
    return (resized - _IMAGENET_MEAN) / _IMAGENET_STD


def load_resnet(folder: Path) -> tuple[ResNet, Variables]:
    """The backbone of a checkpoint and its variables."""
    config = read_json(folder / "config.json")
    if config.get("model_type") != "resnet" or config.get("layer_type", "bottleneck") != "bottleneck":
        raise ValueError(f"{folder} is not a bottleneck ResNet. Use one such as microsoft/resnet-50.")
    model = ResNet(
        depths=tuple(config["depths"]),
        hidden_sizes=tuple(config["hidden_sizes"]),
        embedding_size=config["embedding_size"],
        downsample_in_first_stage=config.get("downsample_in_first_stage", False),
        downsample_in_bottleneck=config.get("downsample_in_bottleneck", False),
    )
    image = jax.ShapeDtypeStruct((1, 32, 32, 3), jnp.float32)
    return model, load_variables(folder, variable_shapes(model, image), prefix="resnet.")
