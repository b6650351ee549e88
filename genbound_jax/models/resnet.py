"""Bottleneck ResNets, such as ResNet-50, with modules named as in Hugging Face checkpoints."""

from __future__ import annotations

from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree, Shaped

from genbound_jax.models.checkpoints import load_variables
from genbound_jax.models.convolution import Conv, Images
from genbound_jax.models.initial import variable_shapes
from genbound_jax.storage.files import read_json

_IMAGENET_MEAN, _IMAGENET_STD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)


class _Unit(nn.Module):
    filters: int
    size: int = 1
    stride: int = 1

    @nn.compact
    def __call__(self, x: Images, train: bool) -> Images:
        x = Conv(self.filters, self.size, self.stride, self.size // 2, name="convolution")(x)
        norm = nn.BatchNorm(use_running_average=not train, momentum=0.9, name="normalization")
        return norm(x.reshape(-1, self.filters)).reshape(x.shape)


class _Bottleneck(nn.Module):
    filters: int
    stride: int
    stride_first: bool

    @nn.compact
    def __call__(self, x: Images, train: bool) -> Images:
        first, second = (self.stride, 1) if self.stride_first else (1, self.stride)
        y = nn.relu(_Unit(self.filters // 4, 1, first, name="layer.0")(x, train))
        y = nn.relu(_Unit(self.filters // 4, 3, second, name="layer.1")(y, train))
        y = _Unit(self.filters, name="layer.2")(y, train)
        if self.stride > 1 or x.shape[-1] != self.filters:
            x = _Unit(self.filters, 1, self.stride, name="shortcut")(x, train)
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
        x = nn.relu(_Unit(self.embedding_size, 7, 2, name="embedder.embedder")(x, train))
        x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for stage, (depth, filters) in enumerate(zip(self.depths, self.hidden_sizes, strict=True)):
            for layer in range(depth):
                stride = 2 if layer == 0 and (stage > 0 or self.downsample_in_first_stage) else 1
                name = f"encoder.stages.{stage}.layers.{layer}"
                x = _Bottleneck(filters, stride, self.downsample_in_bottleneck, name=name)(x, train)
        return x.mean((1, 2))


def preprocess(pixels: Shaped[Array, "batch height width channels"], side: int) -> Images:
    """From 8-bit grey or colour images to the network's input."""
    resized = jax.image.resize(pixels / 255, (len(pixels), side, side, pixels.shape[-1]), "bilinear")
    return (resized - _IMAGENET_MEAN) / _IMAGENET_STD


def load_resnet(folder: Path) -> tuple[ResNet, PyTree]:
    """The backbone of a checkpoint and its variables."""
    config = read_json(folder / "config.json")
    if config.get("model_type") != "resnet" or config.get("layer_type", "bottleneck") != "bottleneck":
        raise ValueError(f"{folder} is not a bottleneck ResNet. Use one such as microsoft/resnet-50.")
    model = ResNet(
        tuple(config["depths"]),
        tuple(config["hidden_sizes"]),
        config["embedding_size"],
        config.get("downsample_in_first_stage", False),
        config.get("downsample_in_bottleneck", False),
    )
    return model, load_variables(
        folder, variable_shapes(model, jax.ShapeDtypeStruct((1, 32, 32, 3), jnp.float32)), "resnet."
    )
