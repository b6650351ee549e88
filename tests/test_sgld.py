import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import draw_masks
from scipy.linalg import block_diag

import genbound_jax as gb
from experiments import gaussian_mean
from genbound_jax.langevin.information import SGLDInformation

KEY = jax.random.key(0)
pytestmark = pytest.mark.usefixtures("quick_compilation")


def tree(flat):
    """Two layers over nine numbers on the last axis."""
    return {
        "a": {"bias": flat[..., :2], "kernel": flat[..., 2:6].reshape(*flat.shape[:-1], 2, 2)},
        "b": {"kernel": flat[..., 6:]},
    }


def one_step(gradient, samples, held_out, a, **options):
    optimizer = gb.sgld(0.1, 0.1 / a**0.5, key=KEY, **options)
    extras = {"samples": tree(samples), "held_out_samples": tree(held_out), "held_out_scale": 0.5}
    return gb.sgld_information(optimizer.update(tree(gradient), optimizer.init(tree(gradient)), **extras)[1])


@pytest.mark.parametrize(
    ("options", "sigma"),
    [({"noise_std": lambda t: 0.3 / (t + 1)}, 0.15), ({"inverse_temperature": 10.0}, 0.2)],
)
def test_the_update_has_the_stated_mean_and_variance(options, sigma):
    optimizer = optax.chain(optax.scale(2.0), gb.sgld(lambda t: 0.1 * (t + 1), key=KEY, **options))
    gradient = (jnp.ones(50_000), {"w": jnp.ones(50_000)})
    first, state = optimizer.update(gradient, optimizer.init(gradient))
    second, state = jax.jit(optimizer.update)(gradient, state)
    assert second[0].mean() == pytest.approx(-0.4, abs=0.003) and second[1]["w"].std() == pytest.approx(
        sigma, rel=0.01
    )
    assert abs(np.corrcoef([first[0], second[0], second[1]["w"]]) - np.eye(3)).max() < 0.02
    assert np.isnan(gb.sgld_information(state).valid)


@pytest.mark.parametrize("own_keys", [True, False])
def test_vmapped_runs_are_uncorrelated_even_with_one_key(own_keys):
    def noise(key, params):
        optimizer = gb.sgld(0.1, 1.0, key=key)
        return optimizer.update(params, optimizer.init(params))[0]

    keys, axes = (jax.random.split(KEY, (2, 3)), 0) if own_keys else (KEY, None)
    draws = jax.jit(jax.vmap(jax.vmap(noise, (axes, 0)), (axes, 0)))(keys, jnp.zeros((2, 3, 20_000)))
    assert abs(np.corrcoef(draws.reshape(6, -1)) - np.eye(6)).max() < 0.03


def test_the_chain_reaches_the_stationary_variance_of_a_gaussian():
    eta, beta, curvature = 0.05, 4.0, 2.0
    optimizer = gb.sgld(eta, inverse_temperature=beta, key=KEY)

    def step(carry, _):
        updates, state = optimizer.update(curvature * carry[0], carry[1])
        return (carry[0] + updates, state), None

    (w, _), _ = jax.lax.scan(step, (jnp.zeros(40_000), optimizer.init(jnp.zeros(40_000))), length=100)
    assert w.var() == pytest.approx(1 / (beta * curvature * (1 - eta * curvature / 2)), rel=0.02)


@pytest.mark.parametrize("count", [2, 5, 30])
@pytest.mark.parametrize("covariance", ["low_rank", "diagonal"])
def test_every_form_equals_dense_float64(count, covariance):
    rng, a = np.random.default_rng(count), 3.0
    gradient, (samples, held_out) = (
        rng.normal(size=9),
        rng.normal(size=(2, count, 9)) @ rng.normal(size=(9, 9)) + 2,
    )
    ours = jax.jit(lambda *arrays: one_step(*arrays, a, covariance=covariance))(gradient, samples, held_out)
    full = np.cov(samples.T)
    relaxed = (
        full,
        block_diag(full[:6, :6], full[6:, 6:]),
        np.diag(np.diag(full)),
        np.eye(9) * np.trace(full) / 9,
    )
    dense = [np.linalg.slogdet(np.eye(9) + a * matrix)[1] / 2 for matrix in relaxed]
    assert dense == sorted(dense)
    np.testing.assert_allclose(ours[1:5], dense, rtol=1e-4)
    spread = np.cov(held_out.T) * (np.eye(9) if covariance == "diagonal" else 1)
    b, r = np.eye(9) + a * 0.5 * spread, gradient - held_out.mean(0)
    valid = (np.linalg.slogdet(b)[1] + np.trace(np.linalg.inv(b)) - 9 + a * r @ np.linalg.solve(b, r)) / 2
    assert ours.valid == pytest.approx(valid, rel=1e-4) and not ours.is_estimate


@pytest.mark.parametrize("count", [4, 30])
def test_float32_holds_over_twenty_orders_of_magnitude(count):
    samples = np.random.default_rng(0).normal(size=(count, 9))
    spectrum = np.linalg.svd(samples - samples.mean(0), compute_uv=False)[: count - 1] ** 2 / (count - 1)
    step = jax.jit(lambda a, each: one_step(each[0], each, each, a))
    for a in 10.0 ** np.arange(-8, 13, 2):
        ours, constant = step(a, samples), step(a, np.ones_like(samples))
        assert np.isfinite([*ours, *constant]).all() and ours.valid >= 0 and constant.valid >= 0
        assert ours.printed_full == pytest.approx(np.log1p(a * spectrum).sum() / 2, rel=1e-3)
        assert list(ours[1:5]) == sorted(ours[1:5])


def dense_forms(gradient, samples, a):
    """The valid form and the printed one, with d x d matrices."""
    b = jnp.eye(len(gradient)) + a * jnp.atleast_2d(jnp.cov(samples.T))
    r, log_det = gradient - samples.mean(0), jnp.linalg.slogdet(b)[1]
    return (
        jnp.array([log_det + jnp.trace(jnp.linalg.inv(b)) - len(b) + a * r @ jnp.linalg.solve(b, r), log_det])
        / 2
    )


def tracked_forms(gradient, samples, a, **options):
    optimizer = gb.sgld(1.0, a**-0.5, key=KEY, **options)
    _, state = optimizer.update(gradient, optimizer.init(gradient), samples=samples, held_out_samples=samples)
    return jnp.array(gb.sgld_information(state)[:5])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:These runs of sgld")
@pytest.mark.parametrize(("count", "size"), [(6, 11), (12, 5)])
def test_both_factorizations_have_the_dense_values_and_gradients_in_one_vmap(count, size):
    rng = np.random.default_rng(count)
    drawn = rng.normal(size=(3, count, size))
    drawn[1] = np.eye(count, size)  # Its eigenvalues repeat.
    drawn[2] = drawn[2, :, :2] @ rng.normal(size=(2, size))
    samples, a = np.repeat(drawn, 3, 0).astype(np.float32), np.tile(np.float32([1e-3, 1, 300]), 3)
    arguments = (rng.normal(size=(9, size)).astype(np.float32), samples, a)

    def with_gradients(forms):
        return jax.jit(jax.vmap(jax.value_and_grad(lambda *each: forms(*each)[:2].sum(), (0, 1, 2))))

    ours = jax.tree.leaves(with_gradients(tracked_forms)(*arguments))
    with jax.enable_x64():
        dense = jax.tree.leaves(with_gradients(dense_forms)(*(each.astype(float) for each in arguments)))
    for found, expected in zip(ours, dense, strict=True):
        for one, other in zip(np.asarray(found), np.asarray(expected), strict=True):
            np.testing.assert_allclose(one, other, atol=1e-3 * abs(other).max())


@pytest.mark.slow
@pytest.mark.parametrize("size", [33, 64, 301])
@pytest.mark.parametrize("covariance", ["low_rank", "diagonal"])
def test_blocks_of_columns_give_the_forms_of_the_whole(monkeypatch, size, covariance):
    gradient, *samples = np.random.default_rng(size).normal(100, size=(9, size)).astype(np.float32)

    def forms():
        return jax.jit(lambda *each: tracked_forms(*each, 0.5, covariance=covariance))(
            gradient, np.array(samples)
        )

    whole = forms()
    monkeypatch.setattr("genbound_jax.langevin.covariance._LEAST_BLOCK", 32)
    np.testing.assert_allclose(forms(), whole, rtol=1e-5)


def test_tracking_needs_a_small_share_of_the_samples_memory():
    gradient, samples = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((200_000,), (32, 200_000)))
    program = jax.jit(tracked_forms).lower(gradient, samples, 1.0).compile()
    assert program.memory_analysis().temp_size_in_bytes < 0.25 * 4 * samples.size


def test_counterexample_a_sample_log_determinant_reads_low():
    optimizer, zeros = gb.sgld(1.0, 1.0, key=KEY), jnp.zeros(100)
    ours = gb.sgld_information(
        optimizer.update(zeros, optimizer.init(zeros), samples=jax.random.normal(KEY, (10, 100)))[1]
    )
    assert ours.printed_full == pytest.approx(11.2, abs=0.7) and ours.printed_trace == pytest.approx(
        50 * np.log(2), rel=0.05
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "truth", "printed", "valid"),
    [
        ({}, 0.16776, 0, 0.215),
        ({"batch_size": 80}, 0.166, 0.050, 0.263),
        ({"batch_size": 10}, 0.129, 1.537, 1.697),
        ({"m": 2, "batch_size": 128}, 0.166, 0.076, 0.288),
    ],
)
def test_gaussian_mean_the_printed_form_can_be_below_the_truth_and_the_valid_form_is_not(
    flags, truth, printed, valid
):
    result = gaussian_mean.measure(gaussian_mean.Flags(runs=2000, **flags))
    assert result["exact_information"] == (None if flags else pytest.approx(truth, abs=1e-5))
    assert result["printed_information"] == pytest.approx(printed, rel=0.01, abs=1e-6)
    assert truth < result["valid_information"] < 1.15 * valid


@pytest.mark.slow
def test_the_gaussian_mean_command(capsys):
    gaussian_mean.main(
        ["--n", "20", "--steps", "1", "--learning-rate", "0.5", "--noise-std", "0.5", "--json"]
    )
    result = json.loads(capsys.readouterr().out)
    assert (
        result["printed_information"]
        == 0
        < result["exact_information"]
        == pytest.approx(np.log1p(1 / 20) / 2)
    )
    with pytest.raises(SystemExit, match="2"):
        gaussian_mean.main(["--noise-std", "0"])


def test_gradient_samples_scale_to_the_batch_gradient():
    batch = jnp.arange(6.0)
    extras = gb.gradient_samples(
        lambda w, x: (w * x).mean(), 1.0, batch, jnp.arange(8.0), group_size=2, population=24
    )
    assert extras["samples"]().tolist() == [0.5, 2.5, 4.5] and len(extras["held_out_samples"]()) == 4
    assert (extras["sample_scale"], extras["held_out_scale"]) == pytest.approx((0.75 / 3, 1 / 3 + 1 / 4))


def test_tracking_some_steps_is_named_an_estimate():
    def information(track_every):
        optimizer, samples = (
            gb.sgld(0.1, 0.1, key=KEY, track_every=track_every),
            jax.random.normal(KEY, (4, 3)),
        )
        state = jax.lax.fori_loop(
            0,
            7,
            lambda _, state: optimizer.update(jnp.ones(3), state, held_out_samples=samples)[1],
            optimizer.init(jnp.ones(3)),
        )
        return gb.sgld_information(state)

    every, some = information(1), information(3)
    assert (
        some.valid == pytest.approx(float(every.valid), rel=1e-5)
        and some.is_estimate
        and not every.is_estimate
    )


def test_bounds_from_information(plug_in_only):
    masks = draw_masks(101, 2, 2)
    report = gb.estimate(
        masks, gb.stored_losses(train=np.zeros((2, 2, 101, 101)), test=np.zeros((2, 2, 101, 101)))
    )

    def added(valid, is_estimate=False, **options):
        values = np.broadcast_to(valid, (2, 2))
        return gb.with_sgld_bounds(report, SGLDInformation(*[values] * 5, is_estimate), **options)

    small = added([[1.0, 1.0], [3.0, 3.0]])
    assert small.sgld["valid"] == {"mean": 2, "standard_error": pytest.approx(1)}
    assert small.bounds["sgld_square_root"].gap == pytest.approx((2 / (2 * 50)) ** 0.5)
    assert (
        small.bounds["sgld_kl"].gap == pytest.approx(1 - np.exp(-2 / 50))
        and not small.bounds["sgld_kl"].vacuous
    )
    assert added(2.0, fitted_numbers=1).bounds["sgld_kl"].gap == pytest.approx(
        1 - np.exp(-(2 + 32 * np.log(2)) / 50)
    )
    assert str(added(1e4)).count("vacuous") == 2 and "sgld_kl_estimate" in added(1.0, True).bounds
    assert "No SGLD bound" in str(added(np.nan)) and added(np.nan).bounds == report.bounds


@pytest.mark.parametrize(
    ("nats", "is_estimate", "withheld"),
    # With k = 100, 10 nats give 0.22 by the square root and 0.095 by KL, and 20 nats give 0.32 and 0.18.
    [(0.01, False, True), (0.01, True, True), (10, False, True), (20, False, False)],
)
def test_bounds_that_the_gap_refutes_are_withheld(plug_in_only, nats, is_estimate, withheld):
    report = gb.estimate(draw_masks(100, 2, 2), gb.stored_losses(np.zeros((2, 2, 100, 2))))
    report = dataclasses.replace(report, gap=0.2, test_risk=0.2, gap_interval=(0.15, 0.25))
    result = gb.with_sgld_bounds(report, SGLDInformation(*np.full((5, 2, 2), nats), is_estimate))
    added = [bound for name, bound in result.bounds.items() if name not in report.bounds]
    assert [(bound.withheld, bound.risk == 1) for bound in added] == [(withheld, withheld)] * 2
    assert ("starting weights" in str(result), "I(W; Z) at most" in str(result)) == (withheld, not withheld)
    assert gb.Report.from_dict(result.to_dict()) == result


@pytest.mark.slow
@pytest.mark.parametrize("is_warm", [True, False])
def test_a_start_that_was_fitted_to_the_training_half_gives_no_bound(is_warm):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(300, 60)).astype(np.float32), rng.integers(2, size=300)

    def loss(w, batch):
        return optax.sigmoid_binary_cross_entropy(batch[0] @ w, batch[1]).mean()

    def fit(key, train, held_out):
        w = (2.0 * train[1] - 1) @ train[0] if is_warm else jnp.zeros(60)
        optimizer = gb.sgld(0.01, 0.1, key=key)
        tracking = gb.gradient_samples(loss, w, train, held_out)
        updates, state = optimizer.update(jax.grad(loss)(w, train), optimizer.init(w), w, **tracking)
        return w + updates, state

    design = gb.draw_design(0, pool_size=300, n=30, k1=4, k2=8)
    outputs, information = gb.sweep(
        0,
        fit,
        lambda state, z: z[0] @ state[0] > 0,
        (x, y),
        design,
        held_out=True,
        summarize=gb.sgld_information,
    )
    report = gb.estimate(design, gb.tuple_losses("zero_one", outputs, y[design.indices]))
    bounds = gb.with_sgld_bounds(report, information).bounds
    assert bounds["sgld_kl"].withheld == bounds["sgld_square_root"].withheld == is_warm == (report.gap > 0.3)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"noise_std": 0.0}, "positive"),
        ({"noise_std": lambda t: -jnp.ones(())}, "positive"),
        ({"inverse_temperature": -1}, "positive"),
        ({}, "exactly one"),
        ({"noise_std": 1, "inverse_temperature": 1}, "exactly one"),
        ({"noise_std": 1, "key": 0}, "different for each run"),
    ],
)
def test_bad_settings_even_under_jit(options, cause):
    with pytest.raises(ValueError, match=cause):
        jax.jit(lambda: gb.sgld(0.1, **{"key": KEY} | options) and None)()


@pytest.mark.parametrize(
    ("samples", "cause"),
    [
        ({"w": np.ones((1, 3))}, "at least 2"),
        ({"v": np.ones((4, 3))}, "pytree"),
        ({"w": np.ones((4, 2))}, "pytree"),
    ],
)
def test_bad_samples(samples, cause):
    optimizer, gradient = gb.sgld(0.1, 0.1, key=KEY), {"w": jnp.ones(3)}
    for name in ("samples", "held_out_samples"):
        with pytest.raises(ValueError, match=cause):
            optimizer.update(gradient, optimizer.init(gradient), **{name: samples})
