"""A JAX learner means what it means in plain Python, and its digest follows what it computes."""

import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import compilations, finish, start

import genbound_jax as gb
from genbound_jax.storage.store import MemoryStore
from genbound_jax.studies.trainers import Trainers
from genbound_jax.studies.variants import variants
from genbound_jax.training import sizing
from genbound_jax.training.chunks import Mapped
from genbound_jax.training.program import make_program
from genbound_jax.training.python_run import Learner

pytestmark = pytest.mark.usefixtures("quick_compilation")
X = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)
DESIGN = gb.draw_design(0, pool_size=8, n=4, k1=1, k2=2)
SAMPLES = X[DESIGN.indices.ravel()]


def run_key(mask_number):
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(0), 0), mask_number)


def assert_epochs_equal_a_python_loop(init, train_epoch, predict, epochs=(0, 1, 3)):
    found = gb.sweep_epochs(0, init, train_epoch, predict, X, DESIGN, epochs=epochs)
    key, train = run_key(1), X[DESIGN.train_indices[0, 1]]
    state = init(jax.random.fold_in(key, 0), train)
    for epoch in range(max(epochs) + 1):
        if epoch:
            state = train_epoch(jax.random.fold_in(key, epoch), state, train)
        if epoch in epochs:
            expected = predict(jax.tree.map(lambda leaf: leaf, state), SAMPLES)
            np.testing.assert_allclose(found[epoch][0, 1].ravel(), np.ravel(expected), atol=1e-5)


@pytest.mark.parametrize("sweep", [gb.sweep, gb.functional.sweep], ids=["eager", "functional"])
def test_a_state_may_hold_functions_and_text(sweep):
    def fit(key, train):
        return {"mean": train.mean(0), "activation": jnp.tanh, "name": "centred", "names": np.array(["a"])}

    outputs = sweep(0, fit, lambda state, x: state["activation"](x - state["mean"]), X, DESIGN)
    expected = np.tanh(SAMPLES - X[DESIGN.train_indices[0, 1]].mean(0))
    np.testing.assert_allclose(outputs[0, 1].reshape(8, 3), expected, atol=1e-6)


def test_python_numbers_in_a_state_change_or_stay_readable():
    def init(key, train):
        return {"steps": 0, "earlier": 0, "total": 0.0, "width": 2, "activation": jnp.tanh}

    def train_epoch(key, state, train):
        total = state["total"] + train[:, : state["width"]].sum()
        return state | {"steps": state["steps"] + 1, "earlier": state["steps"], "total": total}

    def predict(state, x):
        return state["activation"](x[:, 0] * state["total"]) + state["steps"] + 10 * state["earlier"]

    assert_epochs_equal_a_python_loop(init, train_epoch, predict)


def test_the_first_epoch_may_change_the_form_of_a_state():
    def train_epoch(key, state, train):
        if state["is_new"]:
            return {"is_new": False, "weights": train.mean(0)}
        return state | {"weights": 2 * state["weights"] + jax.random.uniform(key)}

    def predict(state, x):
        return x[:, 0] if state["is_new"] else x @ state["weights"]

    for epochs in ((0, 1, 3), (2,)):
        assert_epochs_equal_a_python_loop(lambda *_: {"is_new": True}, train_epoch, predict, epochs)


def test_a_state_that_grows_in_every_epoch_is_refused_with_its_place():
    def train_epoch(key, state, train):
        return {"history": jnp.append(state["history"], 1.0)}

    with pytest.raises(ValueError, match=r"state\['history'\].*jit=False"):
        gb.sweep_epochs(
            0, lambda *_: {"history": jnp.ones(1)}, train_epoch, lambda _, x: x, X, DESIGN, epochs=[2]
        )


@pytest.mark.slow
@pytest.mark.parametrize("starts_in_evaluation_mode", [False, True])
def test_an_nnx_model_switches_modes_between_epochs(starts_in_evaluation_mode):
    def init(key, train):
        rngs = nnx.Rngs(key)
        layers = (
            nnx.Linear(3, 2, rngs=rngs),
            nnx.BatchNorm(2, momentum=0.5, rngs=rngs),
            nnx.Dropout(0.5, rngs=rngs),
        )
        model = nnx.Sequential(*layers)
        if starts_in_evaluation_mode:
            model.eval()
        return model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)

    def train_epoch(key, state, train):
        model, optimizer = state
        model.train()
        optimizer.update(model, nnx.grad(lambda model: ((model(train) - 1) ** 2).mean())(model))
        return state

    def predict(state, x):
        state[0].eval()
        return state[0](x)

    assert_epochs_equal_a_python_loop(init, train_epoch, predict)


@pytest.mark.slow
def test_an_equinox_model_switches_modes_between_epochs():
    def init(key, train):
        return eqx.nn.Sequential([eqx.nn.Dropout(0.5), eqx.nn.MLP(3, 1, 4, 1, key=key)])

    def train_epoch(key, model, train):
        model = eqx.nn.inference_mode(model, False)
        gradient = eqx.filter_grad(lambda model: jax.vmap(lambda x: model(x, key=key))(train).mean())(model)
        return eqx.apply_updates(model, gradient)

    assert_epochs_equal_a_python_loop(
        init, train_epoch, lambda model, x: jax.vmap(eqx.nn.inference_mode(model))(x)
    )


@pytest.mark.filterwarnings("error:.*diverged")
def test_a_state_with_the_datas_missing_cells_has_not_diverged():
    x = np.where(np.eye(8, 3, dtype=bool), np.nan, X)

    def nearest(kept, samples):
        return jnp.nansum((2 * samples[:, None] - kept) ** 2, -1).argmin(1)

    outputs = gb.sweep(0, lambda key, train: 2 * train, nearest, x, DESIGN)
    np.testing.assert_array_equal(outputs[0, 0, np.arange(4), DESIGN.masks[0, 0]], np.arange(4))
    with pytest.warns(RuntimeWarning, match="runs diverged"):
        gb.sweep(0, lambda key, train: jnp.ones((4, 3)) * train.sum(), nearest, x, DESIGN)


@pytest.mark.filterwarnings("error:.*diverged")
def test_minus_infinity_is_a_score():
    outputs = gb.sweep(0, lambda key, x: jnp.log(jnp.array([1.0, 0, 1])), jnp.add, X, DESIGN)
    assert np.isneginf(outputs[..., 1]).all()


def study_trainers(fit, **params):
    every = variants({"learner": (fit, lambda state, x: state + 0 * x[:, 0])}, params)
    trainers = Trainers(0, X, epochs=(), jit=True, reads=None, chunk_size=None)
    return [trainers.of(variant, DESIGN) for variant in every]


def first_output(trainer):
    store = MemoryStore(DESIGN)
    list(trainer.fill(store))
    return trainer.restore(store.read()).outputs.flat[0]


@pytest.mark.parametrize(
    ("formula", "values"),
    [
        (lambda value: 10**value, [-2, 0.5]),
        (lambda value: value * value / 1e10, [10**5]),
        (lambda value: value * 1e50, [1e-50]),
        (lambda value: 1.0 if value > 0.5 else 2.0, [0.25, 0.75]),
        (lambda value: (value * jnp.bfloat16(1)).dtype.itemsize * 1.0, [0.5]),
    ],
    ids=["a power", "a large product", "a tiny float", "an if", "half precision"],
)
def test_hyper_parameters_mean_what_they_mean_in_python(formula, values):
    trainers = study_trainers(lambda key, train, value: formula(value), value=values)
    assert list(map(first_output, trainers)) == pytest.approx(list(map(formula, values)))


def test_floats_share_one_trace_and_one_program():
    calls = []

    def fit(key, train, rate):
        calls.append(rate)
        return rate * 1.25

    first, *others = study_trainers(fit, rate=[0.5, 0.25, 2.0])
    first_output(first)
    with compilations() as programs:
        assert list(map(first_output, others)) == [0.3125, 2.5]
    assert len(calls) == 1 and not programs


def test_a_variants_digest_does_not_depend_on_the_other_values():
    def fit(key, train, penalty, is_clipped):
        return max(penalty, 0.5) if is_clipped else penalty * train.mean()

    def digests(**params):
        return [trainer.fingerprint.digest for trainer in study_trainers(fit, **params)]

    every = digests(is_clipped=[True, False], penalty=[0.1, 1, 10])
    assert digests(is_clipped=[False], penalty=[1, 10]) == every[4:]
    assert digests(is_clipped=[False], penalty=[0.1]) == every[3:4]
    assert len(set(every[3:])) == 3


def trainer_of(fit):
    return Mapped(0, make_program(Learner(fit, None, lambda state, x: state + x)), X, DESIGN)


def root(scale, size=1):
    def solve(function, guess):
        return jax.lax.fori_loop(0, 3, lambda _, x: x - function(x), jnp.full(size, guess)).mean()

    return lambda key, x: jax.lax.custom_root(
        lambda w: w - scale * x.mean(), 0.0, solve, lambda g, y: y / g(1.0)
    )


SETTINGS = {
    "the body of custom_root": (root, 1.0, 2.0),
    "the side of searchsorted": (
        lambda side: lambda _, x: jnp.searchsorted(x[0], x, side=side).sum(),
        "left",
        "right",
    ),
    "the order of a sort": (lambda falling: lambda _, x: jnp.sort(x, 0, descending=falling)[0], False, True),
    "a fill value": (lambda fill: lambda _, x: x.at[jnp.array(9)].get(mode="fill", fill_value=fill), 0, 1),
    "a large constant": (lambda k: lambda _, x: jax.jit(lambda y: y * np.eye(40)[::k])(x.sum()).sum(), 1, -1),
    "a generator": (
        lambda name: lambda *_: jax.random.uniform(jax.random.key(0, impl=name)),
        "rbg",
        "unsafe_rbg",
    ),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_the_digest_sees(name):
    make, one, other = SETTINGS[name]
    first, again, changed = (trainer_of(make(setting)).fingerprint.digest for setting in (one, one, other))
    assert first == again != changed


def test_the_digest_sees_settings_that_change_results():
    def digest():
        return trainer_of(lambda key, x: jax.random.normal(key, (4,)) @ x).fingerprint.digest

    digests = {digest()}
    for setting in (
        jax.threefry_partitionable(False),
        jax.default_matmul_precision("bfloat16"),
        jax.enable_x64(),
    ):
        with setting:
            digests.add(digest())
    assert len(digests) == 4 and digest() in digests


def test_the_digest_holds_no_names_of_functions_classes_or_modules():
    def named(name):
        def double(x):
            return 2 * x

        double.__name__ = double.__qualname__ = double.__module__ = name
        mapped = jax.custom_batching.custom_vmap(jax.jit(double))
        mapped.def_vmap(type(name, (), {"__call__": lambda _, size, axes, x: (2 * x, True)})())
        return trainer_of(lambda key, x: mapped(x.sum())).fingerprint.digest

    assert named("one") == named("other")


def test_sizing_sees_a_loop_inside_custom_root():
    small, large = (trainer_of(root(1.0, size)).traced.as_written.jaxpr for size in (1, 2**24))
    assert sizing.cached_width(large) == 1 and sizing.cached_width(small) >= 32
    assert sizing.most_on_a_cpu(large) < 16 < sizing.most_on_a_cpu(small)


def test_convolutions_and_large_operations_train_one_run_at_a_time():
    def convolves(key, x):
        return jnp.convolve(x[0], x[1]).sum()

    def multiplies(key, x):
        return jax.lax.fori_loop(0, 9, lambda _, y: jnp.tanh(y * jnp.ones((512, 512))).mean(), x.sum())

    for fit in (convolves, multiplies):
        assert sizing.cached_width(trainer_of(fit).traced.as_written.jaxpr) == 1


def test_a_sweep_traces_its_learner_once(tmp_path):
    calls = types.SimpleNamespace(fit=0, epoch=0)

    def fit(key, train):
        calls.fit += 1
        return train.mean(0)

    def train_epoch(key, state, train):
        calls.epoch += 1
        return state / 2

    gb.sweep(0, fit, jnp.add, X, DESIGN, out=tmp_path)
    gb.sweep_epochs(0, fit, train_epoch, jnp.add, X, DESIGN, epochs=[1, 2])
    assert (calls.fit, calls.epoch) == (2, 1)


def test_lone_runs_that_share_a_key_get_their_own_sgld_noise():
    optimizer = gb.sgld(0.1, 1.0, key=jax.random.key(0))

    def fit(key, train):
        weights = jax.random.normal(key, (3,))
        return optimizer.update(jnp.zeros(3), optimizer.init(weights), weights)[0]

    design = gb.draw_design(0, pool_size=8, n=4, k1=1, k2=4)
    noise = gb.sweep(0, fit, lambda step, x: step + 0 * x, X, design, chunk_size=1)[0, :, 0, 0]
    assert len(np.unique(noise)) == noise.size


@pytest.mark.slow
def test_a_lone_cpu_device_trains_a_chunk_on_each_core(monkeypatch):
    script = """
import jax, numpy as np, genbound_jax as gb
from genbound_jax import devices
from genbound_jax.devices import spreading

spreading._usable_cores = lambda: 3
sizes, spread_at_once = [], devices.spread_at_once
devices.spread_at_once = lambda *given: sizes.append(len(given[2])) or spread_at_once(*given)
x, design = np.arange(8.0), gb.draw_design(0, pool_size=8, n=4, k1=1, k2=10)
outputs = gb.sweep(0, lambda key, x: x.sum(), lambda total, x: total + 0 * x, x, design, chunk_size=2)
np.testing.assert_array_equal(outputs[..., 0, 0], x[design.train_indices].sum(-1))
print(jax.device_count(), sizes)
"""
    monkeypatch.delenv("JAX_NUM_CPU_DEVICES", raising=False)
    out, _ = finish(start("-c", script, module=None, env={"JAX_PLATFORMS": "cpu"}))
    assert out == "1 [3, 2]\n"


GROUPED = gb.draw_design(0, pool_size=20, n=3, k1=2, k2=2, groups=np.arange(20) // 3, per_group=3)


@pytest.mark.parametrize("route", ["sweep", "sweep_epochs", "functional"])
def test_whole_groups_train_and_their_standing_samples_get_outputs(route):
    def fit(key, train, held_out):
        return train, held_out

    def sweep(sweep, design):
        return sweep(
            0, fit, lambda _, x: x, np.arange(20), design, held_out=True, summarize=lambda both: both
        )

    def by_epochs(key, fit, *arguments, **options):
        return gb.sweep_epochs(key, fit, lambda key, _, *halves: halves, *arguments, epochs=[1], **options)[1]

    if route == "functional":
        outputs, (train, held_out) = jax.jit(lambda design: sweep(gb.functional.sweep, design))(GROUPED)
    else:
        outputs, (train, held_out) = sweep(gb.sweep if route == "sweep" else by_epochs, GROUPED)
    assert train.shape == (2, 2, 9)
    np.testing.assert_array_equal(train, GROUPED.train_indices)
    np.testing.assert_array_equal(held_out, GROUPED.test_indices)
    np.testing.assert_array_equal(outputs[:, 1], GROUPED.indices)
