"""Drawn convolutions, poolings, sums and products, rewritten and held against plain loops in float64.

The tests take a few seeds. For a large run, give the first seed and the seconds to spend:

    python tests/drawn_operations.py 1000 300
"""

import collections
import functools
import itertools
import math
import sys
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from genbound_jax import rewriting
from genbound_jax.devices import spreading

TYPES = [jnp.float32] * 5 + [jnp.bfloat16, jnp.float16, jnp.float64]
# A rewritten operation may err so many times as much as plain `jit`, or as these roundings if they are more.
MOST_TIMES = 4
# In units of the type's epsilon. Half precision is added up in single, and in double the loops err too.
ROUNDINGS = {jnp.float32: 3, jnp.bfloat16: 1, jnp.float16: 1, jnp.float64: 100}


class Drawn(NamedTuple):
    """An operation, its operands and a cotangent. `plain` gives its result and then its gradients."""

    text: str
    function: object
    arrays: list
    plain: object


def real_values(rng, shape, dtype, size=1.0):
    """Their mean is far from 0, so that the errors of a long sum add up. Some are mostly one value."""
    values = rng.choice([-3.3, 0.9, 7.1]) + rng.normal(size=shape) * rng.choice([0.01, 0.3])
    if rng.random() < 0.3:
        values = np.where(rng.random(shape) < 0.02, values, 230 / 255)
    return (size * values).astype(dtype)


def meetings(sizes, window, positions, strides, padding, image_dilation, window_dilation):
    """For each cell of a window, the positions at which it meets a pixel, and those pixels."""
    for cell in itertools.product(*map(range, window)):
        places, pixels = [], []
        for axis, k in enumerate(cell):
            spots = np.arange(positions[axis]) * strides[axis] + k * window_dilation[axis] - padding[axis][0]
            pixel, between = np.divmod(spots, image_dilation[axis])
            meets = (between == 0) & (pixel >= 0) & (pixel < sizes[axis])
            places.append(np.flatnonzero(meets))
            pixels.append(pixel[meets])
        yield cell, np.ix_(*places), np.ix_(*pixels)


def plain_convolution(images, filters, cotangent, geometry):
    """Images are (*space, groups, batch, channels), and filters (*window, groups, channels, filters)."""
    result, of_images, of_filters = map(np.zeros_like, (cotangent, images, filters))
    sizes = [array.shape[:-3] for array in (images, filters, cotangent)]
    for cell, places, pixels in meetings(*sizes, *geometry):
        result[places] += images[pixels] @ filters[cell]
        of_images[pixels] += cotangent[places] @ filters[cell].mT
        products = images[pixels].mT @ cotangent[places]
        of_filters[cell] = products.sum(tuple(range(products.ndim - 3)))
    return result, of_images, of_filters


def draw_geometry(rng, rank, is_large):
    def each_axis(*options):
        values = options[rng.integers(len(options))]
        return rng.choice(values, rank).tolist()

    if is_large:
        side = round(rng.choice([600, 4000]) ** (1 / rank))
        sizes, window = each_axis([side, side + 1]), each_axis([1], [3], [1, 2, 3, 4])
    else:
        sizes = each_axis([1, 2], range(1, 6), range(1, 3 + 24 // rank**2))
        window = each_axis([1, 2, 3], range(1, 6), range(1, 3 + 32 // rank**2))
    strides, image_dilation, window_dilation = (each_axis([1], [1], [2], [1, 2, 3]) for _ in range(3))
    reach = (np.array(window) - 1) * window_dilation
    paddings = [(0 * reach, 0 * reach), (reach // 2, reach - reach // 2), (reach, 0 * reach), (reach, reach)]
    paddings += [rng.integers(0, reach + 3, (2, rank)), rng.integers(-2, reach + 3, (2, rank))]
    padding = np.transpose(paddings[rng.integers(len(paddings))])
    extent = (np.array(sizes) - 1) * image_dilation + 1 + padding.sum(1)
    positions = ((extent - reach - 1) // strides + 1).tolist()
    if min(positions) < 1 or math.prod(positions) > 20_000:
        return draw_geometry(rng, rank, is_large)
    return (
        sizes,
        window,
        positions,
        (strides, [*map(tuple, padding.tolist())], image_dilation, window_dilation),
    )


def draw_convolution(rng, dtype):
    rank = rng.choice([1, 1, 2, 2, 2, 3])
    sizes, window, positions, geometry = draw_geometry(rng, rank, is_large=rng.random() < 0.25)
    groups, batch, channels, width = (
        rng.choice(each) for each in ([1, 1, 2, 3], [1, 2, 16], *[[1, 2, 17]] * 2)
    )
    by_batch = rng.random() < 0.2
    layouts = [tuple(rng.permutation(rank + 2).tolist()) for _ in range(3)]

    def laid_out(array, layout, grouped_first):
        array = array.transpose(*((-3, -2, -1) if grouped_first else (-2, -3, -1)), *range(rank))
        merged = (-1, array.shape[2]) if grouped_first else (len(array), -1)
        return array.reshape(*merged, *array.shape[3:]).transpose(np.argsort(layout))

    def convolve(images, filters):
        result = lax.conv_general_dilated(
            laid_out(images, layouts[0], by_batch),
            laid_out(filters.mT, layouts[1], True),
            *geometry,
            lax.ConvDimensionNumbers(*layouts),
            **{"batch_group_count" if by_batch else "feature_group_count": int(groups)},
        )
        result = result.transpose(layouts[2]).reshape(batch, groups, width, *positions)
        return result.transpose(*range(3, rank + 3), 1, 0, 2)

    shapes = (
        (*sizes, groups, batch, channels),
        (*window, groups, channels, width),
        (*positions, groups, batch, width),
    )
    arrays = [
        real_values(rng, shape, dtype, size) for shape, size in zip(shapes, (1, 0.03, 0.003), strict=True)
    ]
    text = f"convolution {np.array(shapes).tolist()} {geometry} {by_batch=}"
    return Drawn(text, convolve, arrays, functools.partial(plain_convolution, geometry=geometry))


def plain_pooling(array, cotangent, kind, window, geometry):
    """The first of several equal cells takes the gradient."""
    met = list(meetings(array.shape, window, cotangent.shape, *geometry))
    combine, neutral = {"max": (np.maximum, -np.inf), "min": (np.minimum, np.inf), "add": (np.add, 0.0)}[kind]
    result, gradient, unclaimed = np.full(cotangent.shape, neutral), np.zeros_like(array), cotangent.copy()
    for _, places, pixels in met:
        result[places] = combine(result[places], array[pixels])
    for _, places, pixels in met:
        share = unclaimed[places] * (kind == "add" or array[pixels] == result[places])
        gradient[pixels] += share
        unclaimed[places] -= share * (kind != "add")
    return result, gradient


def draw_pooling(rng, dtype):
    rank, kind = rng.integers(1, 4), rng.choice(["max", "min", "add"])
    window = np.array([1, *rng.integers(1, 3 + 8 // rank**2, rank), 1])
    strides = window if rng.random() < 0.4 else np.array([1, *rng.integers(1, 4, rank), 1])
    dilation = np.where((window > 1) & (kind == "add"), rng.integers(1, 3, rank + 2), 1)
    padding = rng.integers(0, window, (2, rank + 2)).T * rng.integers(2)
    reach = (window - 1) * dilation + 1
    sizes = np.maximum(reach - padding.sum(1), 1) + rng.integers(0, 6, rank + 2)
    positions = (sizes + padding.sum(1) - reach) // strides + 1
    geometry = strides.tolist(), [*map(tuple, padding.tolist())], [1] * (rank + 2), dilation.tolist()
    neutral = np.array({"max": -np.inf, "min": np.inf, "add": 0}[kind], dtype)

    def pool(array):
        return lax.reduce_window(array, neutral, getattr(lax, kind), window.tolist(), *geometry)

    arrays = [real_values(rng, shape, dtype) for shape in (sizes, positions)]
    plain = functools.partial(plain_pooling, kind=kind, window=window, geometry=geometry)
    return Drawn(f"pooling {kind} {sizes} {window} {geometry}", pool, arrays, plain)


def draw_sum(rng, dtype):
    summed, kept = rng.integers(1, 4), rng.choice([1, 3, 16, 300], rng.integers(1, 3)).tolist()
    side = (2 ** rng.uniform(14, 22) / math.prod(kept)) ** (1 / summed)
    shape = (*np.ceil(side * rng.uniform(1, 1.3, summed)).astype(int).tolist(), *kept)
    axes = tuple(rng.permutation(summed).tolist())

    def plain(array, cotangent):
        rows = array.reshape(-1, *kept)
        return rows.sum(0, dtype=np.longdouble).astype(float), np.broadcast_to(cotangent, shape)

    arrays = [real_values(rng, shape, dtype, 0.001), real_values(rng, kept, dtype)]
    return Drawn(f"sum {shape} over {axes}", lambda array: array.sum(axes), arrays, plain)


def draw_product(rng, dtype):
    """The gradient of a dense layer's weights, also for each of many small batches."""
    batch, rows = [((), 256), ((), 300), ((32,), 3), ((2,), 256)][rng.integers(4)]
    left, right = rng.choice([128, 150], 2).tolist()

    def plain(first, second, cotangent):
        return second.mT @ first, second @ cotangent, first @ cotangent.mT

    def product(first, second):
        return jnp.einsum("...ri,...rj->...ij", first, second).mT

    shapes = [(*batch, *shape) for shape in ((rows, left), (rows, right), (right, left))]
    return Drawn(
        f"product {shapes}", product, [real_values(rng, shape, dtype, 0.1) for shape in shapes], plain
    )


KINDS = {"convolution": draw_convolution, "pooling": draw_pooling, "sum": draw_sum, "product": draw_product}


def with_gradients(function):
    def both(*arrays):
        result, pull_back = jax.vjp(function, *arrays[:-1])
        return result, *pull_back(arrays[-1])

    return both


def faster(function):
    return rewriting.rewritten(function, rewriting.faster_on_cpu)


def in_float64(arrays):
    return [np.asarray(array).astype(float) for array in arrays]


def errors(found, exact):
    return np.array([abs(one - other).max() for one, other in zip(in_float64(found), exact, strict=True)])


def check(kind, seed):
    """Asserts that one drawn operation is as exact as in plain `jit`, and returns the ratio of the errors."""
    rng = np.random.default_rng(seed)
    dtype = TYPES[rng.integers(len(TYPES))]
    with jax.enable_x64(dtype == jnp.float64):
        text, function, arrays, plain = KINDS[kind](rng, dtype)
        # A learner takes its gradients inside the rewritten program, and a user's `grad` goes around it.
        is_inside = rng.random() < 0.75
        text = f"seed {seed}: {text} {dtype.dtype} {is_inside=}"
        both = faster(with_gradients(function)) if is_inside else with_gradients(faster(function))
        ours = jax.jit(both, compiler_options=spreading._compiler_options(both) if is_inside else None)
        found, exact = ours(*arrays), plain(*in_float64(arrays))
        assert {each.dtype for each in found} == {dtype.dtype}, text

        sizes = np.maximum([abs(each).max() for each in exact], float(jnp.finfo(dtype).tiny))
        allowed = rounding = ROUNDINGS[dtype] * float(jnp.finfo(dtype).eps) * sizes
        # Plain `jit` is asked only where it matters, since it crashes on a few of these convolutions.
        if (errors(found, exact) > MOST_TIMES * rounding).any():
            of_jit = errors(jax.jit(with_gradients(function))(*arrays), exact)
            # It also gets some negative paddings wrong, and that is no excuse.
            allowed = np.maximum(rounding, np.fmin(of_jit, 1e-3 * sizes))
        ratios = errors(found, exact) / allowed
        assert (ratios <= MOST_TIMES).all(), f"{text}: {ratios.round(1)}"

        holed = arrays[0].copy()
        holed.flat[rng.integers(holed.size)] = np.nan
        with_nan, exact = ours(holed, *arrays[1:]), plain(*in_float64([holed, *arrays[1:]]))
        if dtype == jnp.float64 and kind == "convolution" and arrays[0].shape[-3] > 1:
            # Here XLA itself can spread a NaN over the groups, and we may do so as far as it does.
            by_jit = jax.jit(with_gradients(function))(holed, *arrays[1:])
            with_nan = [
                np.where(np.isnan(other), truth, one)
                for one, other, truth in zip(with_nan, by_jit, exact, strict=True)
            ]

    # Which cell of a pooling with a NaN takes the gradient is arbitrary. A `grad` around a transposed
    # convolution multiplies the pixels by the zero cotangent of the responses that were cut off.
    compared = 3 if kind == "convolution" and is_inside else 1
    for one, truth in list(zip(in_float64(with_nan), exact, strict=True))[:compared]:
        np.testing.assert_array_equal(np.isnan(one), np.isnan(truth), text)
    return ratios.max()


if __name__ == "__main__":
    first_seed, seconds = map(int, sys.argv[1:])
    all_ratios, failures, end = collections.defaultdict(list), 0, time.monotonic() + seconds
    for seed, kind in enumerate(itertools.cycle([*["convolution"] * 5, *KINDS]), first_seed):
        if time.monotonic() > end:
            break
        try:
            all_ratios[kind].append(check(kind, seed))
        except AssertionError as error:
            failures += 1
            print(error, flush=True)
        if seed % 100 == 0:
            jax.clear_caches()
    print(f"JAX {jax.__version__}: {failures} failures")
    for kind, ratios in all_ratios.items():
        print(f"{kind}: {len(ratios)} passed. Ratios: median {np.median(ratios):.2f}, most {max(ratios):.2f}")
