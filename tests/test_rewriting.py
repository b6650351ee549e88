"""The pass that makes convolutions and pooling fast on a CPU, against the same programs without it."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from drawn_operations import KINDS, check, faster
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.extend.core import jaxpr_as_fun

import genbound_jax as gb
from genbound_jax import rewriting
from genbound_jax.support.jaxprs import all_equations

pytestmark = pytest.mark.usefixtures("quick_compilation")
QUICK_AND_THOROUGH = [4, pytest.param(30, marks=pytest.mark.slow)]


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
    rewritten = rewriting.faster_on_cpu(program)
    assert rewritten is not program
    expected, found = jax.jit(lambda *x: (jaxpr_as_fun(program)(*x), jaxpr_as_fun(rewritten)(*x)))(*arrays)
    for one, other in zip(expected, found, strict=True):
        np.testing.assert_array_equal(other, one, strict=True)
    return rewritten


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seeds", [range(2), pytest.param(range(2, 14), marks=pytest.mark.slow)], ids=str)
def test_drawn_operations_and_their_gradients_are_as_exact_as_in_plain_jit(kind, seeds):
    for seed in seeds:
        check(kind, seed)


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
    "one filter in each group": ((9, 4, 4, 4), (2, 2, 2, 2), {"feature_group_count": 2}),
    "transposed with empty phases": (
        (2, 3, 4, 9),
        (1, 2, 9, 2),
        {"lhs_dilation": (2, 3), "padding": [(0, 0)] * 2},
    ),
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
    both = with_gradients(functools.partial(convolve, **own_settings))
    assert_rewritten_alike(both, whole_numbers(images), whole_numbers(kernel, 1))


def convolve(images, kernel, **settings):
    usual = {"window_strides": (1, 1), "padding": "SAME", "dimension_numbers": ("NHWC", "HWIO", "NHWC")}
    return lax.conv_general_dilated(images, kernel, **usual | settings)


def test_a_causal_window_that_is_longer_than_its_sequence():
    sequences, kernel = whole_numbers((4, 5, 1, 16)), whole_numbers((9, 1, 16, 16), 1)
    found = jax.jit(faster(functools.partial(convolve, padding=[(8, 0), (0, 0)])))(sequences, kernel)
    padded = np.pad(sequences, [(0, 0), (8, 0), (0, 0), (0, 0)])
    np.testing.assert_array_equal(found, sum(padded[:, k : k + 5] @ kernel[k, 0] for k in range(9)))


@pytest.mark.parametrize("groups", [1, 2])
def test_long_sums_of_one_value_keep_their_digits(groups):
    images = np.full((31, 63, 65, groups), 0.9, np.float32)

    def sums(images):
        responses = functools.partial(convolve, images, feature_group_count=groups)
        return images.sum((0, 1, 2)), jax.grad(lambda k: responses(k).sum())(jnp.ones((1, 1, 1, 8 * groups)))

    for found in jax.jit(faster(sums))(images):
        np.testing.assert_allclose(found, 0.9 * 31 * 63 * 65, rtol=2e-6)


@pytest.mark.parametrize(
    ("window", "settings"), [(5, {}), (3, {"lhs_dilation": (2, 2), "padding": [(2, 1), (2, 1)]})]
)
def test_a_nan_reaches_only_the_responses_whose_window_holds_it(window, settings):
    images = np.ones((1, 4, 4, 2), np.float32)
    images[0, 0, 0, 0] = np.nan
    found = jax.jit(faster(functools.partial(convolve, **settings)))(images, np.ones((window, window, 2, 1)))
    assert np.isnan(found).sum() == np.isnan(found[0, :3, :3]).sum() == 9


@pytest.mark.parametrize("channels", [1, 9])
def test_the_precision_is_passed_on(channels):
    exactly = functools.partial(convolve, precision="highest")
    program = jax.make_jaxpr(faster(exactly))(np.ones((2, 4, 4, channels)), np.ones((3, 3, channels, 2)))
    precisions = {each.params.get("precision") for each in all_equations(program.jaxpr)}
    assert precisions == {None, (lax.Precision.HIGHEST, lax.Precision.HIGHEST)}


def test_the_users_settings_do_not_reach_a_replacement():
    images, kernel = (whole_numbers(shape).astype(jnp.bfloat16) for shape in [(2, 4, 4, 2), (3, 3, 1, 2)])
    depthwise = functools.partial(convolve, feature_group_count=2)
    with jax.disable_jit(), jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        found = faster(depthwise)(images, kernel)
    np.testing.assert_array_equal(found, depthwise(images, kernel), strict=True)


def test_a_later_grad_gives_a_tied_maximum_to_its_first_cell():
    pool = faster(lambda x: lax.reduce_window(x, -np.inf, lax.max, (4,), (4,), "VALID").sum())
    assert jax.grad(pool)(jnp.ones(4)).tolist() == [1, 0, 0, 0]


def in_64_bits(x):
    with jax.enable_x64(True):
        return channels_first(x.astype(float), x.astype(float)).astype(np.float32)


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

    rewritten = assert_rewritten_alike(
        in_a_while_loop, whole_numbers((2, 4, 5, 5)), whole_numbers((4, 4, 3, 3), 1, 1)
    )
    layouts = {
        equation.params["dimension_numbers"]
        for equation in all_equations(rewritten.jaxpr)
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
    rewritten = rewriting.faster_on_cpu(jax.make_jaxpr(descend)(*arrays))
    text = jax.jit(jaxpr_as_fun(rewritten)).lower(*arrays).compile().as_text()
    assert set(re.findall(r"dim_labels=([\w>-]+)", text)) == {"b01f_01io->b01f"}


def test_the_dense_gradient_of_a_batch_is_rewritten_and_that_of_each_sample_is_not():
    gradient = jax.grad(lambda weights, rows: ((rows @ weights) ** 2).sum())
    of_each, weights = jax.vmap(gradient, (None, 0)), whole_numbers((128, 128), most=1)
    assert_rewritten_alike(of_each, weights, whole_numbers((2, 256, 128), 1, 1))
    program = jax.make_jaxpr(of_each)(weights, whole_numbers((32, 3, 128)))
    assert rewriting.faster_on_cpu(program) is program


def test_half_precision_keeps_its_type():
    arrays = whole_numbers((2, 4, 5, 5), most=1), whole_numbers((4, 4, 3, 3), 1, 1)
    assert_rewritten_alike(with_gradients(channels_first), *[each.astype(jnp.bfloat16) for each in arrays])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: lax.fori_loop(0, 3, lambda _, y: jnp.tanh(y), x),
        lambda x: channels_first(x.astype(int), x.astype(int)),
        lambda x: channels_first(*[x.astype(jnp.float8_e4m3fn)] * 2),
        lambda x: lax.conv(x, x, (1, 1), "SAME", precision=("highest", "default")),
        in_64_bits,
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
        rewritten = faster_on_cpu(program)
        changed.append(rewritten is not program)
        return rewritten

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
    rewritten = assert_rewritten_alike(jax.vmap(gradient, (None, 0)), *arrays)
    assert "conv_general_dilated" not in {each.primitive.name for each in all_equations(rewritten.jaxpr)}
