"""Convolutions in the forms that are fast on a CPU.

Inside a loop, XLA's fast code takes only images with their channels last, and kernels with their input and
output channels last (see github.com/jax-ml/jax/issues/12868). The two convolutions that `grad` adds to each
of a model's have other layouts, and run tens of times slower. So every convolution is first transposed into
that layout. Some kinds are slow even then, and get a form of their own: depthwise ones, transposed ones, the
gradients of single samples, and those that are little more than a matrix product.

No form multiplies a pixel by a zero that stands in for a weight, since a NaN would then spread.
"""

from __future__ import annotations

import collections
import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jaxtyping import Array, Float, Int

from genbound_jax.rewriting.sums import sum_of_rows
from genbound_jax.rewriting.walk import Replacement, operand_type, result_type, unfused
from genbound_jax.rewriting.windows import MOST_CELLS, Padding, padded, window_cells

_Setting = TypeVar("_Setting")

# The layout of this module. Each of the groups is a convolution of its own.
_Images = Float[Array, "batch *space groups channels"]
_Filters = Float[Array, "*window channels groups filters"]
_Responses = Float[Array, "batch *positions groups filters"]

# With up to so many numbers in a window, copying the windows out for a matrix product is the faster way.
_MOST_PATCH_NUMBERS = 32
# With up to so many filters in a group, a matrix product for each group would be too thin to be fast.
_MOST_DEPTHWISE_FILTERS = 4
# So many numbers can be added one after another with hardly a loss.
_MOST_IN_SEQUENCE = 64
_FLOATS = (jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64)


class _Geometry(NamedTuple):
    """The settings of `lax.conv_general_dilated` that have one entry for each axis of space."""

    strides: Sequence[int]
    padding: Padding
    image_dilation: Sequence[int]
    window_dilation: Sequence[int]


def _padded_beforehand(images: _Images, geometry: _Geometry) -> tuple[_Images, _Geometry]:
    """The images with their padding and dilation, and the geometry that is left to do.

    JAX 0.10 compiles some negative paddings to wrong numbers. With a window that is larger than the images,
    XLA ends in a slow layout, or crashes. The barrier keeps it from undoing this step.
    """
    spaces = [(*ends, step - 1) for ends, step in zip(geometry.padding, geometry.image_dilation, strict=True)]
    images = lax.pad(images, np.zeros((), images.dtype), [(0, 0, 0), *spaces, (0, 0, 0), (0, 0, 0)])
    rest = geometry._replace(padding=[(0, 0)] * len(spaces), image_dilation=[1] * len(spaces))
    return lax.optimization_barrier(images), rest


def _by_xla(images: _Images, filters: _Filters, geometry: _Geometry) -> _Responses:
    """XLA's own convolution, in the one layout that is fast."""
    rank = len(geometry.strides)
    groups = images.shape[-2]
    if np.min(geometry.padding) < 0 or np.greater(filters.shape[:rank], images.shape[1:-2]).any():
        images, geometry = _padded_beforehand(images, geometry)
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


def _swapped_geometry(
    images: _Images, filters: _Filters, geometry: _Geometry, positions: Sequence[int]
) -> _Geometry:
    """The geometry that slides the images over the filters.

    With the dilations l of the images and d of the window, pixel i meets cell k at the position p where
    i * l + before - p * stride = k * d. Counted from the last position, that is a convolution of the filters
    in which l and d have changed places.
    """
    before = np.array(geometry.padding)[:, 0]
    image_reach = (np.array(images.shape[1:-2]) - 1) * geometry.image_dilation
    window_reach = (np.array(filters.shape[:-3]) - 1) * geometry.window_dilation
    new_before = (np.array(positions) - 1) * geometry.strides - before
    new_after = image_reach + before - window_reach
    padding = list(zip(new_before.tolist(), new_after.tolist(), strict=True))
    return _Geometry(geometry.strides, padding, geometry.window_dilation, geometry.image_dilation)


def _swapped(images: _Images, filters: _Filters, swapped: _Geometry) -> _Responses:
    """A window larger than the images, by sliding the images over the filters instead."""
    space = range(len(swapped.strides))
    new_images = filters.transpose(-1, *space, -2, -3)
    new_filters = images.transpose(*[1 + axis for axis in space], -1, -2, 0)
    backwards = _convolve(new_images, new_filters, swapped).swapaxes(0, -1)
    return lax.rev(backwards, [1 + axis for axis in space])


def _depthwise(images: _Images, filters: _Filters, geometry: _Geometry) -> _Responses:
    """Groups of one channel, as a weighted sum of shifted images."""
    cells = _cells(images, filters.shape[:-3], geometry)
    weights = filters.reshape(len(cells), *filters.shape[-2:])
    return functools.reduce(operator.add, [cell * weights[k] for k, cell in enumerate(cells)])


def _by_sums(images: _Images, filters: _Filters, geometry: _Geometry, positions: Sequence[int]) -> _Responses:
    """Few responses with long sums, as in the gradient of a depthwise convolution's weights.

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
        responses.append(sum_of_rows(seen[..., None] * filters[..., None, :], kept_axes=3))
    by_position = jnp.stack(responses).reshape(*positions, *responses[0].shape)
    return jnp.moveaxis(by_position, -2, 0)


def _grouped_gradient(
    images: _Images, filters: _Filters, geometry: _Geometry, positions: Sequence[int]
) -> _Responses:
    """Several groups at few positions, as in the gradient of the weights for each sample on its own.

    As in `_by_sums`, there is one slice for each position. Each group is then a matrix product.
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

    Along one axis, with `before` cells of padding and (shift, c) = divmod(before - r, d), the response at
    position d * q + r is

        sum over j of images[q + j - shift] * filters[d * j + c].

    For each phase r that is a plain convolution with every d-th weight. The phases with one shift and equally
    many weights are computed as further filters of one convolution, and then all are interleaved.
    """
    axis = int(np.argmax(geometry.image_dilation))
    dilation, size = geometry.image_dilation[axis], filters.shape[axis]
    steps = math.ceil(positions[axis] / dilation)
    shape = (len(images), *_with(positions, axis, steps), filters.shape[-2])

    def of_phases(shift: int, cells: Int[np.ndarray, "taps phases"]) -> Float[Array, "... phases filters"]:
        if not len(cells):
            return jnp.zeros((*shape, cells.shape[1], filters.shape[-1]), images.dtype)
        weights = jnp.moveaxis(jnp.take(filters, cells, axis, mode="clip"), axis + 1, -2)
        after = steps + len(cells) - 1 - shift - images.shape[1 + axis]
        plain = geometry._replace(
            padding=_with(geometry.padding, axis, (shift, after)),
            image_dilation=_with(geometry.image_dilation, axis, 1),
        )
        return _convolve(images, lax.collapse(weights, -2), plain).reshape(*shape, cells.shape[1], -1)

    alike = collections.defaultdict(list)
    for phase in range(dilation):
        shift, first_cell = divmod(geometry.padding[axis][0] - phase, dilation)
        cells = range(first_cell, size, dilation)
        alike[shift, len(cells)].append(cells)
    parts = [of_phases(shift, np.array(cells).T) for (shift, _), cells in alike.items()]
    by_step_and_phase = jnp.moveaxis(jnp.concatenate(parts, -2), -2, axis + 2)
    responses = lax.collapse(by_step_and_phase, axis + 1, axis + 3)
    return lax.slice_in_dim(responses, 0, positions[axis], axis=axis + 1)


def _with(settings: Sequence[_Setting], axis: int, setting: _Setting) -> list[_Setting]:
    """The settings of all axes, with that of one axis replaced."""
    return [*settings[:axis], setting, *settings[axis + 1 :]]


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
    # XLA adds up a product of a matrix with a vector in sequence, and so loses digits in a long one.
    is_long_and_thin = cells * channels > _MOST_IN_SEQUENCE and 1 in (len(images) * places, width)
    if cells > math.prod(images.shape[1:-2]):
        swapped = _swapped_geometry(images, filters, geometry, positions)
        adds_no_zeros = np.max(swapped.padding) <= 0 and max(swapped.image_dilation) == 1
        if adds_no_zeros:
            return _swapped(images, filters, swapped)
    if max(geometry.image_dilation) > 1:
        if max(*geometry.strides, *geometry.window_dilation) == 1:
            return _by_phases(images, filters, geometry, positions)
    elif groups == 1:
        if places == 1:
            if is_long_and_thin:
                return _by_sums(images, filters, geometry, positions)
            return _at_one_position(images, filters, geometry)
        if (cells == 1 and not is_long_and_thin) or cells * channels <= _MOST_PATCH_NUMBERS:
            return _by_patches(images, filters, geometry)
    elif channels == 1 and cells <= MOST_CELLS:
        return _depthwise(images, filters, geometry)
    elif places <= MOST_CELLS and len(images) == 1 and width <= _MOST_DEPTHWISE_FILTERS:
        return _by_sums(images, filters, geometry, positions)
    elif places <= min(cells, MOST_CELLS):  # With more places than cells, XLA's own is faster.
        return (_by_sums if is_long_and_thin else _grouped_gradient)(images, filters, geometry, positions)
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
    """The faster form of a `conv_general_dilated` in one to three dimensions, of the usual floats."""
    params = equation.params
    dtype = result_type(equation).dtype
    has_floats = operand_type(equation).dtype in _FLOATS and dtype in _FLOATS
    precision = params["precision"]
    has_one_precision = precision is None or precision in [(each, each) for each in lax.Precision]
    if not (has_floats and has_one_precision and 1 <= len(params["window_strides"]) <= 3):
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
    if dtype == jnp.float64 and split_axis == batch and operand_type(equation).shape[channels] == 1:
        return None  # In 64 bits XLA would mask groups of one channel with zeros, and a NaN would spread.
    # CPUs add up half precision in single.
    working_type = jnp.float64 if dtype == jnp.float64 else jnp.float32

    def convolution(lhs: Float[Array, "..."], rhs: Float[Array, "..."]) -> Float[Array, "..."]:
        images = _in_groups(lhs.astype(working_type), groups, split_axis, (batch, *space, channels))
        weights = _in_groups(rhs.astype(working_type), groups, filters, (*window, filter_channels, filters))
        with jax.default_matmul_precision(precision and precision[0].name.lower()):
            responses = lax.collapse(_convolve(images, weights, geometry), -2)
        order = (result_layout[0], *result_layout[2:], result_layout[1])
        return responses.transpose(np.argsort(order)).astype(dtype)

    is_gradient_of_weights = channels == 0  # Both of its operands must be transposed.
    return unfused(convolution) if is_gradient_of_weights else convolution
