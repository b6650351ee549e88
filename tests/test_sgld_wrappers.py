"""`gb.sgld` inside optax's and Flax's wrappers, on several devices, and under JAX's global settings."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import ROOT, start
from hypothesis import given, settings
from hypothesis import strategies as st

import genbound_jax as gb

KEY = jax.random.key(0)
BATCH, HELD_OUT = np.random.default_rng(0).normal(size=(2, 4, 3)).astype(np.float32)
PARAMS = {"head": np.float32([0.5, -1, 2]), "body": np.float32([1, -0.0, 3])}
pytestmark = pytest.mark.usefixtures("quick_compilation")
LABELS, MASK = {"head": "sgld", "body": "other"}, {"head": True, "body": False}
FREEZE = optax.masked(optax.set_to_zero(), {"head": False, "body": True})


def loss(params, batch):
    return jnp.tanh((batch + params["body"]) @ params["head"]).mean()


def plain(**options):
    return gb.sgld(0.1, 0.05, key=KEY, **options)


def train(optimizer, params=PARAMS, loss=loss):
    def step(_, carry):
        params, state = carry
        tracking = gb.gradient_samples(loss, params, BATCH, HELD_OUT)
        updates, state = optimizer.update(jax.grad(loss)(params, BATCH), state, params, **tracking)
        return optax.apply_updates(params, updates), state

    return jax.lax.fori_loop(0, 3, step, (params, optimizer.init(params)))


def assert_same_run(ours, expected):
    np.testing.assert_allclose(gb.sgld_information(ours), gb.sgld_information(expected), rtol=1e-4)
    np.testing.assert_allclose(ours[0]["head"], expected[0]["head"], rtol=1e-5)


@pytest.fixture(scope="module")
def head_alone():
    return train(plain(), {"head": PARAMS["head"]}, lambda params, batch: loss(PARAMS | params, batch))


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    "wrap",
    [
        lambda sgld: optax.multi_transform({"sgld": sgld, "other": optax.set_to_zero()}, LABELS),
        lambda sgld: optax.chain(optax.masked(sgld, MASK), FREEZE),
        lambda sgld: optax.chain(optax.masked(sgld, MASK), optax.named_chain(("rest", optax.chain(FREEZE)))),
    ],
    ids=["multi_transform", "masked", "nested"],
)
def test_frozen_parameters_count_as_constants(wrap, head_alone):
    assert_same_run(train(wrap(plain())), head_alone)


def test_parameters_that_move_outside_sgld_give_no_bound():
    # In its state, a bare scaling cannot be told from set_to_zero.
    state = train(optax.multi_transform({"sgld": plain(), "other": optax.scale(-0.1)}, LABELS))
    with pytest.raises(ValueError, match="hidden from sgld moved"):
        gb.sgld_information(state)
    traced = jax.jit(gb.sgld_information)(state)
    assert np.isnan(traced.valid) and traced.printed_full > 0


def test_a_mask_that_cannot_be_checked_warns():
    optimizer = optax.masked(plain(), MASK)
    samples = {"head": HELD_OUT, "body": HELD_OUT}
    with pytest.warns(RuntimeWarning, match="cannot see the parameters"):
        _, state = jax.jit(optimizer.update)(PARAMS, optimizer.init(PARAMS), held_out_samples=samples)
    with pytest.warns(RuntimeWarning, match="Nothing freezes"):
        assert gb.sgld_information(state).valid > 0
    with pytest.raises(ValueError, match="pytree like the gradient"):
        optimizer.update(PARAMS, state, samples=samples | {"stray": HELD_OUT})


@pytest.mark.parametrize(
    ("wrap", "cause"),
    [
        (lambda sgld: optax.multi_transform({"sgld": sgld, "other": optax.sgd(0.1)}, LABELS), "'other'"),
        (lambda sgld: optax.chain(sgld, optax.scale_by_backtracking_linesearch(3)), "sgld last"),
        (lambda sgld: optax.chain(optax.chain(optax.clip(1), sgld), optax.polyak_sgd()), "sgld last"),
        (lambda sgld: optax.named_chain(("sgld", sgld), ("after", optax.polyak_sgd())), "sgld last"),
        (lambda sgld: optax.MultiSteps(sgld, 2), "MultiSteps"),
    ],
    ids=["noiseless", "line_search", "nested", "named", "multi_steps"],
)
def test_an_optimizer_that_is_more_than_sgld_is_refused_even_under_a_trace(wrap, cause):
    with pytest.raises(ValueError, match=cause):
        jax.eval_shape(lambda: gb.sgld_information((PARAMS, wrap(plain()).init(PARAMS))))


def named(*transforms):
    """The names fall, so that their sorted order is not that of the transforms."""
    return optax.named_chain(*((str(9 - place), each) for place, each in enumerate(transforms)))


@settings(max_examples=60)
@given(st.data())
def test_sgld_must_be_last_however_chains_nest(data):
    others = [optax.clip(1), optax.trace(0.9), optax.contrib.reduce_on_plateau()]
    transforms = data.draw(st.lists(st.sampled_from(others), min_size=1, max_size=4))
    place = data.draw(st.integers(0, len(transforms)))
    is_last = place == len(transforms)
    transforms.insert(place, plain())
    for _ in range(data.draw(st.integers(0, 4))):
        start = data.draw(st.integers(0, len(transforms) - 1))
        end = data.draw(st.integers(start + 1, len(transforms)))
        transforms[start:end] = [data.draw(st.sampled_from([optax.chain, named]))(*transforms[start:end])]
    optimizer = data.draw(st.sampled_from([optax.chain, named]))(*transforms)
    # The average beside the optimizer is no part of its chain.
    state = jax.eval_shape(lambda: (PARAMS, optimizer.init(PARAMS), optax.ema(0.9).init(PARAMS)))
    if is_last:
        assert jax.eval_shape(gb.sgld_information, state).valid.shape == ()
    else:
        with pytest.raises(ValueError, match="sgld last"):
            jax.eval_shape(gb.sgld_information, state)


def test_a_later_transform_is_found_in_an_nnx_optimizer_and_beside_any_state():
    model, later = nnx.Linear(3, 2, rngs=nnx.Rngs(0)), optax.trace(0.9)
    counter = optax.GradientTransformation(lambda _: jnp.zeros(()), lambda g, count, _: (g, count + 1))
    for state in (
        nnx.Optimizer(model, optax.chain(named(plain()), later), wrt=nnx.Param),
        nnx.Optimizer(model, named(plain(), later), wrt=nnx.Param),
        optax.apply_if_finite(optax.chain(counter, plain(), later), 1).init(PARAMS),
    ):
        with pytest.raises(ValueError, match="sgld last"):
            gb.sgld_information(state)


def test_a_step_dropped_for_its_gradient_gives_no_bound():
    optimizer = optax.apply_if_finite(plain(), 5)
    update = jax.jit(lambda g, state: optimizer.update(g, state, held_out_samples=HELD_OUT)[1])
    state = update(BATCH[0], optimizer.init(BATCH[0]))
    assert gb.sgld_information(state).valid > 0
    assert np.isnan(gb.sgld_information(update(np.nan * BATCH[0], state)).valid)


def test_complex_parameters_have_no_noise_on_one_part():
    optimizer, gradient = plain(), 1j * BATCH[0]
    with pytest.raises(ValueError, match="complex"):
        optimizer.update(gradient, optimizer.init(gradient), held_out_samples=1j * HELD_OUT)


def test_nnx_optimizer_tracks_as_plain_optax_does():
    model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    graph, params = nnx.split(model)
    expected = train(
        plain(),
        {"layer": nnx.to_pure_dict(params)},
        lambda params, batch: jnp.tanh(batch @ params["layer"]["kernel"] + params["layer"]["bias"]).mean(),
    )

    def module_loss(model, batch):
        return jnp.tanh(model(batch)).mean()

    @nnx.jit
    def step(model, optimizer):
        tracking = gb.gradient_samples(
            lambda params, batch: module_loss(nnx.merge(graph, params), batch),
            nnx.state(model),
            BATCH,
            HELD_OUT,
        )
        optimizer.update(model, nnx.grad(module_loss)(model, BATCH), **tracking)

    optimizer = nnx.Optimizer(model, plain(), wrt=nnx.Param)
    for _ in range(3):
        step(model, optimizer)
    ours, expected = gb.sgld_information((model, optimizer)), gb.sgld_information(expected)
    np.testing.assert_allclose(ours[:2], expected[:2], rtol=1e-4)  # The valid and the full form.


@pytest.mark.slow
def test_inject_hyperparams():
    schedule = optax.linear_schedule(0.1, 0.02, 3)
    options = {"key": KEY, "inverse_temperature": 50.0, "track_every": 2}
    injected = optax.inject_hyperparams(gb.sgld)
    ours = four_steps(injected(schedule, **options), jnp.ones(1))
    np.testing.assert_allclose(ours[0], four_steps(gb.sgld(schedule, **options), jnp.ones(1))[0], rtol=1e-5)
    assert ours[1][-1] == pytest.approx(2 * 50 * float(schedule(0) + schedule(2)) / 4, rel=1e-5)
    with pytest.raises(ValueError, match=r"track_every .* but is 0"):
        injected(0.1, 0.1, key=KEY, track_every=0).init(PARAMS)


def four_steps(optimizer, gradient):
    """Updates and the valid form so far. With held-out samples of 0, each step adds a |gradient|^2 / 2."""
    held_out = jnp.zeros((2, 1), gradient.dtype)

    def step(state, _):
        updates, state = optimizer.update(gradient, state, gradient, held_out_samples=held_out)
        return state, (updates, gb.sgld_information(state).valid)

    return jax.lax.scan(step, optimizer.init(gradient), length=4)[1]


def test_injected_float16_sizes_do_not_overflow():
    optimizer = optax.inject_hyperparams(gb.sgld)(1.0, 2.0**-9, key=KEY)
    assert four_steps(optimizer, jnp.ones(1, jnp.float16))[1][0] == 2.0**17


def up_and_down(step):
    return jnp.array([0, 0.5, 0.25, 0])[step]


@pytest.mark.parametrize(
    "options",
    [{"inverse_temperature": 8.0}, {"noise_std": lambda step: jnp.sqrt(up_and_down(step) / 4)}],
    ids=["inverse_temperature", "noise_std"],
)
def test_a_step_of_size_zero_moves_nothing_and_learns_nothing(options):
    updates, valid = four_steps(gb.sgld(up_and_down, key=KEY, **options), jnp.ones(1))
    assert (updates[:, 0] == 0).tolist() == [True, False, False, True]
    np.testing.assert_allclose(valid, [0, 1, 1.5, 1.5], rtol=1e-6)


def tracked_step(samples):
    optimizer = plain()
    state = optimizer.init(samples[0])
    _, state = optimizer.update(samples[0], state, samples=samples, held_out_samples=samples[1:])
    return gb.sgld_information(state)


@pytest.mark.filterwarnings("ignore:These runs of sgld")
@pytest.mark.parametrize(("platform", "batched"), [("cpu", False), ("cuda", True), ("tpu", True)])
def test_factorizations_are_looped_on_cpus_alone(platform, batched):
    runs = jax.ShapeDtypeStruct((7, 5, 11), jnp.float32)
    module = jax.export.export(jax.jit(jax.vmap(tracked_step)), platforms=[platform])(runs).mlir_module()
    lines = [line for line in module.splitlines() if "custom_call" in line]
    calls = [line for line in lines if any(name in line for name in ("syevd", "Eigh", "potrf"))]
    assert calls and all(("tensor<7x" in call) == batched for call in calls)


@pytest.mark.slow
def test_the_information_keeps_its_gradient():
    with jax.enable_x64():
        samples, direction = np.random.default_rng(1).normal(size=(2, 4, 5))

        def total(shift):
            information = tracked_step(samples + shift * direction)
            return information.valid + information.printed_full

        both = jax.jit(jax.value_and_grad(total))
        difference = (both(1e-5)[0] - both(-1e-5)[0]) / 2e-5
        assert both(0.0)[1] == pytest.approx(float(difference), rel=1e-6)


@pytest.mark.slow
def test_a_tracked_sweep_with_many_samples_ends(tmp_path):
    table = ["table", "--data", ROOT / "examples" / "plants.csv", "--label", "kind"]
    sizes = ["--m", 2, "--batch-size", 32, "--epochs", 5, "--out", tmp_path]
    process = start("run", *table, "--optimizer", "sgld", *sizes)
    try:
        out, err = process.communicate(timeout=150)
    finally:
        process.kill()
    assert process.returncode == 0 and "sgld_kl" in out, err


def first_noise(key, params):
    optimizer = gb.sgld(0.1, 1.0, key=key)
    return optimizer.update(jnp.zeros(4), optimizer.init(params))[0]


@pytest.mark.slow
def test_one_key_gives_every_run_its_own_noise_whatever_the_chunks():
    design = gb.draw_design(0, pool_size=4, n=2, k1=2, k2=4)

    def fit(key, train):
        return first_noise(KEY, jax.random.uniform(key, (4,)))

    small, large = (
        gb.sweep(0, fit, lambda noise, x: noise, np.zeros(4), design, chunk_size=size) for size in (1, 3)
    )
    assert len(np.unique(large)) == large.size
    np.testing.assert_allclose(small, large, rtol=1e-6)


def test_an_ensemble_with_fixed_keys_has_other_noise_in_each_run():
    def ensemble(params):
        return jax.vmap(first_noise)(jax.random.split(KEY, 2), params)

    noise = jax.jit(jax.vmap(ensemble))(jnp.arange(24.0).reshape(3, 2, 4))
    assert len(np.unique(noise)) == noise.size


def test_tracked_runs_that_share_their_noise_warn(recwarn):
    def run(key, gradient):
        optimizer = gb.sgld(0.1, 1.0, key=key)
        return optimizer.update(gradient, optimizer.init(jnp.zeros(3)), held_out_samples=HELD_OUT)

    jax.eval_shape(jax.vmap(run), jax.random.split(KEY, 4), BATCH)
    assert not recwarn
    with pytest.warns(RuntimeWarning, match="same noise"):
        jax.eval_shape(jax.vmap(run, (None, 0)), KEY, BATCH)


def test_rbg_keys_give_each_run_its_own_noise_with_or_without_vmap():
    noise = jax.jit(lambda key: first_noise(key, jnp.zeros(4)))
    expected = noise(KEY)
    with jax.default_prng_impl("rbg"):
        np.testing.assert_array_equal(noise(KEY), expected)
        keys = jax.random.split(jax.random.key(0), 3)
        together = jax.vmap(noise)(keys)
        np.testing.assert_allclose(together[2], noise(jax.random.key_data(keys[2])), rtol=1e-6)
    assert len(np.unique(together)) == together.size


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_x64_neither_narrows_the_sums_nor_counts_rounding_as_information(dtype):
    samples = np.outer([1, 2, 4, 8, 16, 33], np.random.default_rng(0).normal(size=9)).astype(dtype)
    with jax.enable_x64():
        optimizer = gb.sgld(1.0, 1e-5, key=KEY)
        updates, state = jax.jit(optimizer.update)(samples[0], optimizer.init(samples[0]), samples=samples)
        full = gb.sgld_information(state).printed_full
    expected = np.log1p(1e10 * samples.var(0, ddof=1, dtype=float).sum()) / 2  # The samples lie on a line.
    assert (
        float(full) == pytest.approx(expected, rel=100 * float(np.finfo(dtype).eps))
        and updates.dtype == dtype
    )
