"""A convolution that stays fast inside `scan` and `vmap`, with other weights in every run."""

from __future__ import annotations

import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from genbound_jax import devices

Images = Float[Array, "batch height width channels"]
Kernel = Float[Array, "size size channels filters"]


def native(x: Images, kernel: Kernel, stride: int, padding: int) -> Images:
    """XLA's own convolution."""
    numbers = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(
        x, kernel, (stride, stride), [(padding, padding)] * 2, dimension_numbers=numbers
    )


def _fold_stride(x: Images, kernel: Kernel, stride: int, height: int, width: int) -> tuple[Images, Kernel]:
    """An equal convolution of stride 1, with each stride x stride square folded into the channels.

    `height` and `width` are the output's. The kernel's size must be a multiple of `stride`.
    """
    batch, channels, filters = len(x), x.shape[-1], kernel.shape[-1]
    size = len(kernel) // stride
    rows, columns = height + size - 1, width + size - 1
    used = x[:, : rows * stride, : columns * stride]
    squares = used.reshape(batch, rows, stride, columns, stride, channels).swapaxes(2, 3)
    weights = kernel.reshape(size, stride, size, stride, -1).swapaxes(1, 2)
    return squares.reshape(batch, rows, columns, -1), weights.reshape(size, size, -1, filters)


def _patches(x: Images, size: int, stride: int, height: int, width: int) -> Images:
    """For each of the height x width outputs, its size x size window laid along the channels."""
    if x.shape[1:3] == (size, size):  # The image is the only window.
        return x.reshape(len(x), 1, 1, -1)
    row_span = (height - 1) * stride + 1
    column_span = (width - 1) * stride + 1
    shifted = [
        x[:, top : top + row_span : stride, left : left + column_span : stride]
        for top, left in itertools.product(range(size), repeat=2)
    ]
    return jnp.concatenate(shifted, -1)


def by_patches(x: Images, kernel: Kernel, stride: int, padding: int) -> Images:
    """The same as slices and one matrix product."""
    batch, size, filters = len(x), len(kernel), kernel.shape[-1]
    x = jnp.pad(x, ((0, 0), (padding, padding), (padding, padding), (0, 0)))
    height, width = ((side - size) // stride + 1 for side in x.shape[1:3])
    if stride > 1 and size % stride == 0:
        # This leaves fewer, wider and unstrided slices.
        x, kernel = _fold_stride(x, kernel, stride, height, width)
        size, stride = len(kernel), 1
    patches = _patches(x, size, stride, height, width)
    outputs = patches.reshape(batch * height * width, -1) @ kernel.reshape(-1, filters)
    return outputs.reshape(batch, height, width, filters)


class Conv(nn.Module):
    """A square convolution with no bias. On CPUs XLA's own is many times slower in a loop or under `vmap`."""

    filters: int
    size: int
    stride: int = 1
    padding: int = 0

    @nn.compact
    def __call__(self, x: Images) -> Images:
        shape = (self.size, self.size, x.shape[-1], self.filters)
        kernel = self.param("kernel", nn.initializers.lecun_normal(), shape)
        convolve = by_patches if devices.on_cpu() else native
        return convolve(x, kernel, self.stride, self.padding)
