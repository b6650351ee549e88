"""The pass that makes convolutions and pooling fast on a CPU, against the same programs without it."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jax import lax
from jax.extend.core import jaxpr_as_fun

import genbound_jax as gb
from genbound_jax import rewriting
from genbound_jax.support.jaxprs import all_equations

pytestmark = pytest.mark.usefixtures("quick_compilation")
QUICK_AND_THOROUGH = [4, pytest.param(60, marks=pytest.mark.slow)]


def whole_numbers(shape, seed=0, most=3):
    """Their sums are exact in any order, and their maxima often tie."""
    return np.random.default_rng(seed).integers(-most, most + 1, shape).astype(np.float32)


def with_gradients(function):
    def both(*arrays):
        output, pull_back = jax.vjp(function, *arrays)
        return output, pull_back(whole_numbers(output.shape, 9).astype(output.dtype))

    return both


def assert_rewritten_alike(function, *arrays):
    program = jax.jit(function).trace(*arrays).lojax.jaxpr
    faster = rewriting.faster_on_cpu(program)
    assert faster is not program
    expected, found = jax.jit(lambda *x: (jaxpr_as_fun(program)(*x), jaxpr_as_fun(faster)(*x)))(*arrays)
    for one, other in zip(expected, found, strict=True):
        np.testing.assert_array_equal(other, one, strict=True)
    return faster


@st.composite
def convolutions(draw):
    rank = draw(st.integers(1, 3))

    def each_axis(values):
        return draw(st.tuples(*[values] * rank))

    ones, small = st.just(1), st.integers(1, 3)
    groups, channels, filters = draw(small), draw(st.sampled_from([1, 2, 17])), draw(st.integers(1, 2))
    by_batch = draw(st.sampled_from([False, False, True]))
    layouts = [draw(st.permutations(range(rank + 2))) for _ in range(3)]
    images = (2 * groups, channels) if by_batch else (2, groups * channels)
    shapes = [
        (*images, *each_axis(st.integers(1, 9 - rank))),
        (groups * filters, channels, *each_axis(small)),
    ]
    convolve = functools.partial(
        lax.conv_general_dilated,
        window_strides=each_axis(draw(st.sampled_from([ones, small]))),
        padding=each_axis(st.tuples(st.integers(-1, 3), st.integers(-1, 3))),
        lhs_dilation=each_axis(draw(st.sampled_from([ones, small]))),
        rhs_dilation=each_axis(draw(st.sampled_from([ones, st.integers(1, 2)]))),
        dimension_numbers=lax.ConvDimensionNumbers(*map(tuple, layouts)),
        **{"batch_group_count" if by_batch else "feature_group_count": groups},
    )
    arrays = [whole_numbers(shapes[i], i).transpose(np.argsort(layouts[i])) for i in range(2)]
    assume(jax.eval_shape(convolve, *arrays).size)
    return convolve, *arrays


@pytest.mark.parametrize("examples", QUICK_AND_THOROUGH)
def test_any_convolution_keeps_its_outputs_and_gradients(examples):
    @settings(max_examples=examples)
    @given(convolutions())
    def check(case):
        convolve, *arrays = case
        assert_rewritten_alike(with_gradients(convolve), *arrays)

    check()


@st.composite
def poolings(draw):
    rank = draw(st.integers(1, 3))

    def each_axis(values):
        return draw(st.tuples(*[values] * rank))

    window = each_axis(st.integers(1, 3))
    strides = window if draw(st.booleans()) else each_axis(st.integers(1, 3))
    neutral, combine = draw(st.sampled_from([(-np.inf, lax.max), (np.inf, lax.min), (0.0, lax.add)]))
    padding = each_axis(st.tuples(st.integers(0, 2), st.integers(0, 2)))

    def pool(x):
        return lax.reduce_window(
            x, neutral, combine, (1, *window, 1), (1, *strides, 1), [(0, 0), *padding, (0, 0)]
        )

    return pool, whole_numbers((2, *each_axis(st.integers(3, 7)), 3), most=1)


@pytest.mark.parametrize("examples", QUICK_AND_THOROUGH)
def test_any_pooling_keeps_its_outputs_and_the_gradient_of_tied_maxima(examples):
    @settings(max_examples=examples)
    @given(poolings())
    def check(case):
        pool, array = case
        assert_rewritten_alike(with_gradients(pool), array)

    check()


ROUTES = {
    "one window": ((2, 3, 3, 5), (3, 3, 5, 2), {"padding": "VALID"}),
    "one cell": ((2, 8, 8, 5), (1, 1, 5, 2), {"window_strides": (1, 2)}),
    "one pixel": ((2, 1, 1, 5), (3, 2, 5, 2), {"window_strides": (2, 1), "padding": [(3, 4), (1, 2)]}),
    "a window larger than the images": ((2, 2, 3, 9), (3, 3, 9, 2), {"rhs_dilation": (1, 2)}),
    "depthwise": ((2, 9, 8, 3), (3, 2, 1, 6), {"feature_group_count": 3}),
    "depthwise with strides": (
        (2, 16, 17, 3),
        (3, 3, 1, 3),
        {"feature_group_count": 3, "window_strides": (2, 2)},
    ),
    "transposed": ((2, 3, 4, 9), (4, 3, 9, 2), {"lhs_dilation": (2, 3), "padding": [(2, 1), (4, 0)]}),
}


@pytest.mark.parametrize("name", ROUTES)
def test_each_special_form_of_a_convolution(name):
    images, kernel, own_settings = ROUTES[name]
    usual = {"window_strides": (1, 1), "padding": "SAME", "dimension_numbers": ("NHWC", "HWIO", "NHWC")}
    convolve = functools.partial(lax.conv_general_dilated, **usual | own_settings)
    assert_rewritten_alike(with_gradients(convolve), whole_numbers(images), whole_numbers(kernel, 1))


def test_a_large_sum_over_leading_axes():
    assert_rewritten_alike(lambda x: (x.sum((1, 0)), x.sum(0), x.sum(1)), whole_numbers((64, 32, 4, 3)))


def channels_first(images, kernel):
    return lax.conv(images, kernel, (1, 1), "SAME")


def with_own_vjp(images, kernel):
    convolve = jax.custom_vjp(channels_first)
    convolve.defvjp(lambda *x: (channels_first(*x), x), lambda x, g: jax.vjp(channels_first, *x)[1](2 * g))
    return convolve(images, kernel)


def with_own_jvp(images, kernel):
    convolve = jax.custom_jvp(channels_first)
    convolve.defjvp(lambda x, dx: (convolve(*x), 2 * jax.jvp(channels_first, x, dx)[1]))
    return convolve(images, kernel)


CONTAINERS = {
    "scan": lambda x, k: lax.scan(lambda y, _: (channels_first(y, k), None), x, length=2)[0],
    "cond": lambda x, k: lax.cond(x.sum() > 0, channels_first, lambda x, k: -channels_first(x, k), x, k),
    "checkpoint": jax.checkpoint(lambda x, k: channels_first(channels_first(x, k), k)),
    "custom_vjp": with_own_vjp,
    "custom_jvp": with_own_jvp,
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_convolutions_are_found_inside_other_operations(name):
    def in_a_while_loop(*arrays):
        def step(state):
            return state[0] + 1, (with_gradients(CONTAINERS[name])(*arrays), CONTAINERS[name](*arrays))

        zeros = ((arrays[0], arrays), arrays[0])
        return lax.while_loop(lambda state: state[0] < 1, step, (0, zeros))

    faster = assert_rewritten_alike(
        in_a_while_loop, whole_numbers((2, 4, 5, 5)), whole_numbers((4, 4, 3, 3), 1, 1)
    )
    layouts = {
        equation.params["dimension_numbers"]
        for equation in all_equations(faster.jaxpr)
        if equation.primitive.name == "conv_general_dilated"
    }
    assert layouts == {((0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2))}


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="The layouts are those of a CPU.")
@pytest.mark.parametrize(("side", "dilation"), [(2, 1), (6, 1), (6, 2)])
def test_the_compiler_keeps_the_fast_layout_in_a_loop(side, dilation):
    def convolve(images, kernel):
        return lax.conv_general_dilated(images, kernel, (1, 1), [(1, 1), (1, 1)], (dilation, dilation))

    def descend(*arrays):
        return lax.while_loop(lambda x: x[1].sum() > 0, lambda x: with_gradients(convolve)(*x)[1], arrays)

    arrays = whole_numbers((10, 12, side, side)), whole_numbers((11, 12, 3, 3))
    faster = rewriting.faster_on_cpu(jax.make_jaxpr(descend)(*arrays))
    text = jax.jit(jaxpr_as_fun(faster)).lower(*arrays).compile().as_text()
    assert set(re.findall(r"dim_labels=([\w>-]+)", text)) == {"b01f_01io->b01f"}


def test_half_precision_keeps_its_type():
    arrays = whole_numbers((2, 4, 5, 5), most=1), whole_numbers((4, 4, 3, 3), 1, 1)
    assert_rewritten_alike(with_gradients(channels_first), *[each.astype(jnp.bfloat16) for each in arrays])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: lax.fori_loop(0, 3, lambda _, y: jnp.tanh(y), x),
        lambda x: channels_first(x.astype(int), x.astype(int)),
        lambda x: lax.reduce_window(x, 1.0, lax.mul, (1, 1, 2, 2), (1, 1, 2, 2), "VALID"),
    ],
)
def test_what_no_rule_knows_is_left_alone(function):
    program = jax.make_jaxpr(function)(whole_numbers((2, 2, 4, 4)))
    assert rewriting.faster_on_cpu(program) is program


def fit_a_cnn(key, train, rate=0.1):
    def step(_, kernel):
        return kernel - rate * jax.grad(lambda kernel: (predict(kernel, train) ** 2).mean())(kernel)

    return lax.fori_loop(0, 3, step, jax.random.normal(key, (2, 4, 3, 3)) / 6)


def predict(kernel, images):
    window = (1, 1, 2, 2)
    pooled = lax.reduce_window(channels_first(images, kernel), -np.inf, lax.max, window, window, "VALID")
    return pooled.mean((1, 2, 3))


IMAGES = np.random.default_rng(0).normal(size=(6, 4, 4, 4)).astype(np.float32)
DESIGN = gb.draw_design(0, pool_size=6, n=3, k1=1, k2=2)


@jax.jit
def plain_loop(rate):
    def run(mask_number, train):
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(0), 0), mask_number)
        return predict(fit_a_cnn(key, train, rate), IMAGES[DESIGN.indices.ravel()])

    return lax.map(lambda both: run(*both), (np.arange(2), IMAGES[DESIGN.train_indices[0]])).reshape(
        1, 2, 3, 2
    )


def test_both_sweeps_of_a_cnn_take_the_pass_and_equal_a_plain_loop(monkeypatch):
    changed, faster_on_cpu = [], rewriting.faster_on_cpu

    def watched(program):
        faster = faster_on_cpu(program)
        changed.append(faster is not program)
        return faster

    monkeypatch.setattr(rewriting, "faster_on_cpu", watched)
    for sweep in (gb.sweep, gb.functional.sweep):
        np.testing.assert_allclose(sweep(0, fit_a_cnn, predict, IMAGES, DESIGN), plain_loop(0.1), atol=1e-5)
    assert changed == ([True, True] if jax.default_backend() == "cpu" else [])


@pytest.mark.slow
def test_a_rewritten_sweep_has_the_same_gradient_in_its_learning_rate():
    def pooled_by_mean(kernel, images):
        return jnp.tanh(channels_first(images, kernel)).mean((1, 2, 3))

    def fit(key, train, rate):
        kernel = jnp.full((2, 4, 3, 3), 0.1)
        return kernel - rate * jax.grad(lambda kernel: pooled_by_mean(kernel, train).sum())(kernel)

    def swept(rate):
        return gb.functional.sweep(0, functools.partial(fit, rate=rate), pooled_by_mean, IMAGES, DESIGN).sum()

    def looped(rate):
        return sum(
            pooled_by_mean(fit(None, IMAGES[rows], rate), IMAGES).sum() for rows in DESIGN.train_indices[0]
        )

    np.testing.assert_allclose(jax.jit(jax.grad(swept))(0.3), jax.jit(jax.grad(looped))(0.3), rtol=1e-4)


@pytest.mark.parametrize(("channels", "stride", "dilation"), [(1, 2, 1), (3, 1, 2), (2, 3, 1)])
def test_the_gradient_of_each_sample_is_a_matrix_product_for_each(channels, stride, dilation):
    def response(kernel, images):
        layout, settings = ("NHWC", "HWIO", "NHWC"), {"rhs_dilation": (dilation, 1)}
        return lax.conv_general_dilated(
            images, kernel, (stride, 2), "SAME", dimension_numbers=layout, **settings
        )

    def gradient(kernel, images):
        return jax.grad(lambda kernel: (response(kernel, images) ** 2).sum())(kernel)

    arrays = whole_numbers((3, 2, channels, 5), 1), whole_numbers((4, 2, 9, 8, channels), 2)
    faster = assert_rewritten_alike(jax.vmap(gradient, (None, 0)), *arrays)
    assert "conv_general_dilated" not in {each.primitive.name for each in all_equations(faster.jaxpr)}
