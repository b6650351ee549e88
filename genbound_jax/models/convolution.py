"""A convolution that stays fast inside `scan` and `vmap`, with other weights in every run."""

from __future__ import annotations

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


def by_patches(x: Images, kernel: Kernel, stride: int, padding: int) -> Images:
    """The same as slices and one matrix product."""
    size, _, channels, filters = kernel.shape
    x = jnp.pad(x, ((0, 0), (padding, padding), (padding, padding), (0, 0)))
    batch, (height, width) = len(x), ((side - size) // stride + 1 for side in x.shape[1:3])
    if stride > 1 and size % stride == 0:
        # Folding each stride x stride square into the channels leaves fewer, wider and unstrided slices.
        size //= stride
        x = x[:, : (height + size - 1) * stride, : (width + size - 1) * stride]
        x = x.reshape(batch, height + size - 1, stride, width + size - 1, stride, channels).swapaxes(2, 3)
        x, kernel = x.reshape(*x.shape[:3], -1), kernel.reshape(size, stride, size, stride, -1).swapaxes(1, 2)
        stride = 1
    if x.shape[1:3] != (size, size):
        spans = [(height - 1) * stride + 1, (width - 1) * stride + 1]
        corners = [(i, j) for i in range(size) for j in range(size)]
        x = jnp.concatenate(
            [x[:, i : i + spans[0] : stride, j : j + spans[1] : stride] for i, j in corners], -1
        )
    return (x.reshape(batch * height * width, -1) @ kernel.reshape(-1, filters)).reshape(
        batch, height, width, filters
    )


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
        return (by_patches if devices.on_cpu() else native)(x, kernel, self.stride, self.padding)
