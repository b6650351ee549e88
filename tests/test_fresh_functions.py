"""Users never called `jit`, so each call must see their functions as they are now."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import compilations, draw_masks

import genbound_jax as gb
from genbound_jax import devices

pytestmark = pytest.mark.usefixtures("quick_compilation", "plug_in_only")
DESIGN = gb.draw_design(0, pool_size=20, n=5, k1=1, k2=4)
DATA = np.arange(20, dtype=np.float32)
MEANS = DATA[DESIGN.train_indices].mean(-1)
MASKS = draw_masks(6, 1, 4)
# 0 where a sample trained, and 1 where it was held out.
HELD_OUT = (MASKS[..., None] != np.arange(2)).astype(np.float32)
knobs = types.SimpleNamespace(rate=1.0)


def fit(key, train):
    return knobs.rate * train.mean()


def step(weight, sample):
    return weight + knobs.rate * sample / 5, None


def fit_by_scan(key, train):
    return jax.lax.scan(step, jnp.zeros(()), train)[0]


def predict(weight, samples):
    return weight + 0 * samples


def start(key, train):
    return jnp.zeros(())


def epoch(key, weight, train):
    return weight + knobs.rate * train.mean()


def scaled_loss(outputs):
    return knobs.rate * outputs[0]


def scaled_gap(tables):
    return knobs.rate * tables.gap


SWEEPS = {
    "sweep": lambda: gb.sweep(0, fit, predict, DATA, DESIGN),
    "a scan of a named function": lambda: gb.sweep(0, fit_by_scan, predict, DATA, DESIGN),
    "sweep_epochs": lambda: gb.sweep_epochs(0, start, epoch, predict, DATA, DESIGN, epochs=[1])[1],
}


@pytest.mark.parametrize("name", SWEEPS)
def test_a_sweep_sees_a_changed_global(name):
    for knobs.rate in (1.0, 0.0, -5.0):
        np.testing.assert_allclose(SWEEPS[name]()[..., 0, 0], knobs.rate * MEANS, rtol=1e-6)


def test_a_sweep_sees_an_array_that_was_changed_in_place():
    weights = np.ones(5000, np.float32)

    def weighted(key, train):
        return (weights * train.mean())[2500]

    for weights[2500] in (1.0, 3.0):
        outputs = gb.sweep(0, weighted, predict, DATA, DESIGN)
        np.testing.assert_allclose(outputs[..., 0, 0], weights[2500] * MEANS, rtol=1e-6)


def test_a_loss_and_a_bound_see_a_changed_global():
    losses = gb.tuple_losses(scaled_loss, HELD_OUT, m=2)
    for knobs.rate in (0.75, 0.25):
        report = gb.estimate(MASKS, losses, custom_bounds={"mine": scaled_gap})
        assert report.gap == knobs.rate
        assert report.bounds["mine"].gap == pytest.approx(knobs.rate**2)


@pytest.mark.slow
def test_unchanged_functions_are_not_compiled_again():
    knobs.rate = 0.5

    def experiment():
        gb.sweep(0, fit, predict, DATA, DESIGN)
        gb.estimate(MASKS, gb.tuple_losses(scaled_loss, HELD_OUT, m=2), custom_bounds={"mine": scaled_gap})

    experiment()
    with compilations() as unchanged:
        experiment()
    knobs.rate = 0.375
    with compilations() as changed:
        gb.sweep(0, fit, predict, DATA, DESIGN)
    assert (len(unchanged), len(changed)) == (0, 1)


def test_a_learner_that_closes_over_an_array_is_compiled_once_for_its_values():
    def sweep_with(table):
        def fit(key, train):
            return jnp.asarray(table)[train.astype(int)].sum()

        return gb.sweep(0, fit, predict, DATA, DESIGN)[0, 0, 0, 0]

    first = np.full(3000, 7, np.float32)
    assert sweep_with(first) == 35
    with compilations() as programs:
        assert sweep_with(first.copy()) == 35
    assert not programs
    first[:] = 2
    assert sweep_with(np.full(3000, 7, np.float32)) == 35 and sweep_with(first) == 10


def test_our_own_functions_are_traced_again_only_under_other_settings():
    traces = []

    def third(_, item):
        traces.append(item)
        return item * jnp.asarray(1 / 3)

    items = np.ones(jax.device_count(), np.int32)
    assert devices.spread(third, None, items).dtype == devices.spread(third, None, items).dtype == np.float32
    with jax.enable_x64():
        assert devices.spread(third, None, items).dtype == np.float64
    assert len(traces) == 2
