"""Convolutions in the forms that are fast on a CPU.

Inside a loop, XLA's fast code takes only images with their channels last, and kernels with their input and
output channels last (see github.com/jax-ml/jax/issues/12868). The two convolutions that `grad` adds to each
of a model's have other layouts, and run tens of times slower. So every convolution is first transposed into
that layout. Some kinds are slow even then, and get a form of their own: depthwise ones, transposed ones, the
gradients of single samples, and those that are little more than a matrix product.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jaxtyping import Array, Float, Int

from genbound_jax.rewriting.sums import sum_of_rows
from genbound_jax.rewriting.windows import (
    MOST_CELLS,
    Padding,
    Replacement,
    operand_type,
    padded,
    window_cells,
)

# The layout of this module. Each of the groups is a convolution of its own.
_Images = Float[Array, "batch *space groups channels"]
_Filters = Float[Array, "*window channels groups filters"]
_Responses = Float[Array, "batch *positions groups filters"]

# With up to so many numbers in a window, copying the windows out for a matrix product is the faster way.
_MOST_PATCH_NUMBERS = 32
# With up to so many filters in a group, a matrix product for each group would be too thin to be fast.
_MOST_DEPTHWISE_FILTERS = 4


class _Geometry(NamedTuple):
    """The settings of `lax.conv_general_dilated` that have one entry for each axis of space."""

    strides: Sequence[int]
    padding: Padding
    image_dilation: Sequence[int]
    window_dilation: Sequence[int]


def _by_xla(images: _Images, filters: _Filters, geometry: _Geometry) -> _Responses:
    """XLA's own convolution, in the one layout that is fast."""
    rank = len(geometry.strides)
    groups = images.shape[-2]
    channels_last = (0, rank + 1, *range(1, rank + 1))
    layout = lax.ConvDimensionNumbers(channels_last, (rank + 1, rank, *range(rank)), channels_last)
    responses = lax.conv_general_dilated(
        lax.collapse(images, rank + 1),
        lax.collapse(filters, rank + 1),
        *geometry,
        dimension_numbers=layout,
        feature_group_count=groups,
    )
    return responses.reshape(*responses.shape[:-1], groups, -1)


def _cells(images: _Images, window: Sequence[int], geometry: _Geometry) -> list[Float[Array, "..."]]:
    """For each cell of the window, what the images hold there: (batch, *positions, groups, channels)."""
    images = padded(images, [(0, 0), *geometry.padding, (0, 0), (0, 0)])
    settings = (window, geometry.strides, geometry.window_dilation)
    return window_cells(images, *[(1, *setting, 1, 1) for setting in settings])


def _taken(filters: _Filters, cells: Int[np.ndarray, "..."], axis: int) -> Float[Array, "..."]:
    """The weights at some cells along one axis of the window, and zeros for cells outside it."""
    past_the_end = filters.shape[axis]
    return jnp.take(filters, np.where(cells < 0, past_the_end, cells), axis, mode="fill", fill_value=0)


def _by_patches(images: _Images, filters: _Filters, geometry: _Geometry) -> _Responses:
    """One group as a matrix product: each row holds one position's window."""
    patches = jnp.concatenate(_cells(images, filters.shape[:-3], geometry), -1)
    responses = patches.reshape(-1, patches.shape[-1]) @ filters.reshape(-1, filters.shape[-1])
    return responses.reshape(*patches.shape[:-1], -1)


def _at_one_position(images: _Images, filters: _Filters, geometry: _Geometry) -> _Responses:
    """One group whose window has a single position, as in the gradient of a 1 x 1 convolution's weights."""
    rank = len(geometry.strides)
    images = padded(images, [(0, 0), *geometry.padding, (0, 0), (0, 0)])[..., 0, :]
    cells = [
        slice(0, size * step, step)
        for size, step in zip(filters.shape, geometry.window_dilation, strict=False)
    ]
    # In such a gradient the channels are the samples of a batch, which the arrays in memory have first.
    is_gradient = math.prod(filters.shape[:rank]) > MOST_CELLS
    order = np.roll(np.arange(rank + 1), is_gradient)
    responses = jnp.tensordot(images[:, *cells], filters, ((order + 1).tolist(), order.tolist()))
    return jnp.expand_dims(responses, tuple(range(1, rank + 1)))


def _swapped(images: _Images, filters: _Filters, geometry: _Geometry, positions: Sequence[int]) -> _Responses:
    """A window larger than the images, by sliding the images over the filters instead.

    XLA would make this swap itself, and end in a slow layout. With the dilations l of the images and d of
    the window, pixel i meets cell k at the position p where i * l + before - p * stride = k * d. Counted
    from the last position, that is a convolution of the filters in which l and d have changed places.
    """
    before = np.array(geometry.padding)[:, 0]
    image_reach = (np.array(images.shape[1:-2]) - 1) * geometry.image_dilation
    window_reach = (np.array(filters.shape[:-3]) - 1) * geometry.window_dilation
    new_before = (np.array(positions) - 1) * geometry.strides - before
    new_after = image_reach + before - window_reach
    padding = list(zip(new_before.tolist(), new_after.tolist(), strict=True))
    swapped = _Geometry(geometry.strides, padding, geometry.window_dilation, geometry.image_dilation)

    space = range(len(positions))
    new_images = filters.transpose(-1, *space, -2, -3)
    new_filters = images.transpose(*[1 + axis for axis in space], -1, -2, 0)
    backwards = _convolve(new_images, new_filters, swapped).swapaxes(0, -1)
    return lax.rev(backwards, [1 + axis for axis in space])


def _depthwise(images: _Images, filters: _Filters, geometry: _Geometry) -> _Responses:
    """Groups of one channel, as a weighted sum of shifted images."""
    cells = _cells(images, filters.shape[:-3], geometry)
    weights = filters.reshape(len(cells), *filters.shape[-2:])
    return functools.reduce(operator.add, [cell * weights[k] for k, cell in enumerate(cells)])


def _depthwise_gradient(
    images: _Images, filters: _Filters, geometry: _Geometry, positions: Sequence[int]
) -> _Responses:
    """A batch of one at few positions, as in the gradient of a depthwise convolution's weights.

    A response is the sum over k of images[p * stride + k * dilation] * filters[k]. That is symmetric in
    the position p and the cell k, so this takes one slice for each of the few positions.
    """
    window = filters.shape[:-3]
    swapped = geometry._replace(strides=geometry.window_dilation, window_dilation=geometry.strides)
    # Here the channels are the samples of a batch, which the arrays in memory have first.
    filters = jnp.moveaxis(filters, -3, 0)
    images = jnp.swapaxes(images, 0, -1)
    responses = []
    for seen in _cells(images, positions, swapped):
        seen = lax.slice(seen, [0] * seen.ndim, (len(seen), *window, *seen.shape[-2:]))
        responses.append(sum_of_rows(seen * filters, kept_axes=2))
    return jnp.stack(responses).reshape(1, *positions, *filters.shape[-2:])


def _grouped_gradient(
    images: _Images, filters: _Filters, geometry: _Geometry, positions: Sequence[int]
) -> _Responses:
    """Several groups at few positions, as in the gradient of the weights for each sample on its own.

    As in `_depthwise_gradient`, there is one slice for each position. Each group is then a matrix product.
    """
    *window, _, groups, width = filters.shape
    swapped = geometry._replace(strides=geometry.window_dilation, window_dilation=geometry.strides)
    # The groups and channels are the samples of a batch, which the arrays in memory have first.
    samples = jnp.swapaxes(lax.collapse(images, -2), 0, -1)[..., None, :]
    within_window = (slice(None), *map(slice, window))
    patches = jnp.concatenate([seen[within_window] for seen in _cells(samples, positions, swapped)], -1)
    weights = jnp.moveaxis(filters, (-2, -3), (0, 1)).reshape(groups, -1, width)
    responses = jnp.einsum("gkp,gkf->gpf", patches.reshape(groups, -1, patches.shape[-1]), weights)
    by_position = responses.reshape(groups, *positions, len(images), width)
    return jnp.swapaxes(by_position, 0, -2)


def _by_phases(
    images: _Images, filters: _Filters, geometry: _Geometry, positions: Sequence[int]
) -> _Responses:
    """A transposed convolution that does not multiply the zeros which its dilation d puts between pixels.

    Along one axis, with `before` cells of padding, the response at position d * q + r is

        sum over j of images[q + j - before // d] * filters[d * j + before % d - r].

    For each phase r that is a plain convolution with every d-th weight. The phases are computed as further
    filters of one convolution, and then interleaved.
    """
    rank = len(positions)
    padding = []
    for axis, dilation in enumerate(geometry.image_dilation):
        shift, remainder = divmod(geometry.padding[axis][0], dilation)
        size = filters.shape[2 * axis]
        taps = (size + dilation - 2 - remainder) // dilation + 1
        tap, phase = np.ogrid[:taps, :dilation]
        filters = _taken(filters, dilation * tap + remainder - phase, 2 * axis)
        needed = math.ceil(positions[axis] / dilation) + taps - 1
        padding.append((shift, needed - shift - images.shape[1 + axis]))

    # From (tap, phase, ..., channels, groups, filters) to (*taps, channels, groups, phases x filters).
    tap_axes, phase_axes = range(0, 2 * rank, 2), range(1, 2 * rank, 2)
    filters = filters.transpose(*tap_axes, -3, -2, *phase_axes, -1)
    ones = (1,) * rank
    responses = _convolve(images, lax.collapse(filters, rank + 2), _Geometry(ones, padding, ones, ones))

    # From (batch, *q, groups, *phases, filters) to (batch, q, phase, ..., groups, filters).
    responses = responses.reshape(*responses.shape[:-1], *geometry.image_dilation, -1)
    interleaved = [index for axis in range(rank) for index in (1 + axis, rank + 2 + axis)]
    responses = responses.transpose(0, *interleaved, rank + 1, -1)
    for axis in range(1, rank + 1):
        responses = lax.slice_in_dim(
            lax.collapse(responses, axis, axis + 2), 0, positions[axis - 1], axis=axis
        )
    return responses


def _positions(images: _Images, filters: _Filters, geometry: _Geometry) -> list[int]:
    """How many positions the window takes along each axis of space."""
    extent = (np.array(images.shape[1:-2]) - 1) * geometry.image_dilation + 1 + np.sum(geometry.padding, 1)
    reach = (np.array(filters.shape[:-3]) - 1) * geometry.window_dilation + 1
    return ((extent - reach) // geometry.strides + 1).tolist()


def _convolve(images: _Images, filters: _Filters, geometry: _Geometry) -> _Responses:
    """A convolution by the fastest of the routes above."""
    *window, channels, groups, width = filters.shape
    cells = math.prod(window)
    positions = _positions(images, filters, geometry)
    places = math.prod(positions)
    if cells > math.prod(images.shape[1:-2]):
        return _swapped(images, filters, geometry, positions)
    if max(geometry.image_dilation) > 1:
        if max(*geometry.strides, *geometry.window_dilation) == 1:
            return _by_phases(images, filters, geometry, positions)
    elif groups == 1:
        if places == 1:
            return _at_one_position(images, filters, geometry)
        if cells == 1 or cells * channels <= _MOST_PATCH_NUMBERS:
            return _by_patches(images, filters, geometry)
    elif channels == 1 and cells <= MOST_CELLS:
        return _depthwise(images, filters, geometry)
    elif places <= MOST_CELLS and len(images) == 1 and width <= _MOST_DEPTHWISE_FILTERS:
        return _depthwise_gradient(images, filters, geometry, positions)
    elif places <= min(cells, MOST_CELLS):  # With more places than cells, XLA's own is faster.
        return _grouped_gradient(images, filters, geometry, positions)
    return _by_xla(images, filters, geometry)


def _in_groups(
    array: Float[Array, "..."], groups: int, axis: int, order: Sequence[int]
) -> Float[Array, "..."]:
    """An array with `axis` split into groups. Its axes are in `order`, with the groups before the last."""
    shape = array.shape
    split = array.reshape(*shape[:axis], groups, shape[axis] // groups, *shape[axis + 1 :])
    moved = [each + (each >= axis) for each in order]
    return split.transpose(*moved[:-1], axis, moved[-1])


def convolution_rule(equation: JaxprEqn) -> Replacement | None:
    """The faster form of a `conv_general_dilated` of floats, in one to three dimensions."""
    params = equation.params
    result_type = operand_type(equation).dtype
    if params["preferred_element_type"] is not None:
        result_type = params["preferred_element_type"]
    if not 1 <= len(params["window_strides"]) <= 3 or not jnp.issubdtype(result_type, jnp.floating):
        return None
    (batch, channels, *space), (filters, filter_channels, *window), result_layout = params[
        "dimension_numbers"
    ]
    geometry = _Geometry(
        *[params[name] for name in ("window_strides", "padding", "lhs_dilation", "rhs_dilation")]
    )
    # A grouped convolution splits the channels, and the gradient of its weights splits the batch.
    groups = params["feature_group_count"] * params["batch_group_count"]
    split_axis = batch if params["batch_group_count"] > 1 else channels
    working_type = jnp.promote_types(result_type, jnp.float32)  # CPUs add up half precision in single.

    def convolution(lhs: Float[Array, "..."], rhs: Float[Array, "..."]) -> Float[Array, "..."]:
        images = _in_groups(lhs.astype(working_type), groups, split_axis, (batch, *space, channels))
        weights = _in_groups(rhs.astype(working_type), groups, filters, (*window, filter_channels, filters))
        responses = lax.collapse(_convolve(images, weights, geometry), -2)
        order = (result_layout[0], *result_layout[2:], result_layout[1])
        return responses.transpose(np.argsort(order)).astype(result_type)

    return convolution
