import jax
import jax.numpy as jnp
import numpy as np
import plain
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import wasserstein_distance

import genbound_jax as gb
from experiments import tightest
from genbound_jax import bounds
from genbound_jax.core.formulas import fast_rate_slope, linear_slope

pytestmark = pytest.mark.usefixtures("quick_compilation")
risks = st.one_of(st.sampled_from([0.0, 1.0]), st.floats(1e-6, 0.999))
informations = st.one_of(st.just(0.0), st.floats(1e-8, 0.693))


@given(risks, informations)
def test_roots_equal_direct_optimisation(risk, information):
    assert bounds.fast_rate(risk, information) == pytest.approx(plain.fast_rate(risk, information), abs=1e-7)
    assert bounds.binary_kl(risk, information) == pytest.approx(plain.binary_kl(risk, information), abs=1e-7)


@given(risks, informations, st.floats(0, 1))
def test_the_order_of_the_bounds(risk, information, spread):
    fast = bounds.fast_rate(risk, information)
    assert bounds.variance(risk, risk**2 + spread * (risk - risk**2), information) >= fast - 1e-9
    assert bounds.cmi_linear(risk, information) >= fast - 1e-9
    assert (
        bounds.two_sided_fast_rate(risk, information) <= min(fast, bounds.binary_kl(risk, information)) + 1e-9
    )


@pytest.mark.parametrize(
    "formula",
    [
        bounds.binary_kl,
        bounds.fast_rate,
        bounds.binary_js,
        bounds.two_sided_fast_rate,
        bounds.input_output_kl,
        bounds.cmi_linear,
        lambda risk, information: bounds.square_root(information),
        lambda risk, information: bounds.variance(risk, risk**2, information),
    ],
)
def test_jit_and_vmap_in_float32_agree_with_float64(formula):
    risk, information = (
        each.ravel() for each in np.meshgrid([0, 1e-6, 0.01, 0.5, 0.99, 1], [0, 1e-6, 0.05, 0.69])
    )
    traced = jax.jit(jax.vmap(formula))(jnp.asarray(risk), jnp.asarray(information))
    assert traced.dtype == jnp.float32
    np.testing.assert_allclose(traced, formula(risk, information), atol=2e-6, rtol=2e-6)


def test_linear_constants_are_the_least_that_theorem_3_9_allows():
    c2 = np.linspace(0.01, 0.25, 20)
    c1 = linear_slope(c2)
    np.testing.assert_allclose((c1**2 + 2 * c1 + 2) * (np.expm1(c2) - c2), c1 * c2)
    assert (fast_rate_slope(c2) < c1).all() and linear_slope(0.5) == np.inf


def test_figure_2_regions():
    def best(risk, information, exponential=False):
        return list(tightest.REGIONS)[
            tightest.tightest(np.array(risk), np.array(information), exponential=exponential)
        ]

    assert [best(0.01, 0.1), best(0.5, 0.05), best(0.9, 0.5)] == ["Fast-rate", "Binary KL", "Trivial"]
    assert best(0.4, 0.05, exponential=True) == "Square-root"


@settings(max_examples=40)
@given(st.integers(0, 10**6), st.integers(2, 6))
def test_tables_of_real_losses_keep_the_gap_and_bound_it(seed, grid):
    rng = np.random.default_rng(seed)
    train, test = rng.random((2, 12, 7)) ** rng.uniform(0.2, 4, (2, 1, 1))
    for s, reference in ((np.arange(12) % 2, False), (rng.random(12) < 0.3, True)):
        tables = bounds.count_tables(s[:, None], train, test, grid=grid, reference=reference)
        np.testing.assert_allclose(tables.gap, (test - train).mean(0), atol=1e-12)
        for name, values in bounds.table_bounds(tables).items():
            assert (values >= abs(tables.gap) - 1e-7).all(), name


def test_tables_work_under_jit_and_vmap():
    s, train, test = np.random.default_rng(0).random((3, 5, 30)) < 0.4
    traced = jax.jit(jax.vmap(lambda *one: bounds.count_tables(*one).pair.information))(s, train, test)
    pairs = np.where(s, 2 * test + train, 2 * train + test)
    np.testing.assert_allclose(traced, list(map(plain.information, s, pairs)), atol=1e-6)


def test_wasserstein_needs_no_grid():
    rng = np.random.default_rng(0)
    support, counts = np.sort(rng.random(6)), rng.random((2, 6))
    each = [
        side.sum() / counts.sum() * wasserstein_distance(support, support, side, counts.sum(0))
        for side in counts
    ]
    assert bounds.Joint(counts, support).wasserstein == pytest.approx(sum(each))


def test_empty_cells_count_in_the_f_divergences():
    tables = bounds.count_tables(np.arange(10) % 2, np.zeros(10), np.arange(10) < 2)
    by_hand = 2 * (0.1**0.5 - 0.05**0.5) ** 2 + 2 * 0.05
    assert tables.gap == pytest.approx(0.2) and tables.difference.hellinger == pytest.approx(by_hand)
    assert bounds.table_bounds(tables)["f_hellinger"] == pytest.approx(0.375, abs=1e-3)


def test_counterexample_the_plug_in_falls_short_with_unbalanced_masks():
    masks = np.random.default_rng(0).permuted(np.tile(np.arange(30)[:, None] < 10, 50), axis=0)
    losses = gb.stored_losses(train=np.zeros((30, 50)), test=np.ones((30, 50)))
    plugin, reference = (gb.estimate(masks, losses, estimator=name) for name in ("plugin", "reference"))
    assert plugin.gap == 1 and not any(note.is_serious for note in plugin.notes)
    for bound in plugin.bounds.values():
        assert min(bound.gap, bound.limit, bound.interval[1]) >= 1 - 1e-6 and not bound.withheld
    assert any("fast_rate (it read 0.918)" in note and "unbalanced" in note for note in plugin.notes)
    assert min(bound.gap for bound in reference.bounds.values()) >= 1


@pytest.mark.slow
@pytest.mark.usefixtures("plug_in_only")
def test_counterexample_plain_binning_hides_a_gap():
    masks, train, test = np.array([[0], [1]]), np.full((2, 1), 0.30), np.full((2, 1), 0.45)
    binned = gb.estimate(
        masks, gb.stored_losses(train=(2 * train).round() / 2, test=(2 * test).round() / 2), grid=3
    )
    split = gb.estimate(masks, gb.stored_losses(train=train, test=test), grid=3)
    assert binned.bounds["square_root"].gap == 0 and split.gap == pytest.approx(0.15)
    assert min(bound.gap for bound in split.bounds.values()) >= 0.15


def test_counterexample_unrounded_losses_always_reveal_the_mask():
    assert plain.information(np.arange(30) % 2, np.random.default_rng(0).random(30)) == pytest.approx(
        np.log(2)
    )


@pytest.mark.slow
@pytest.mark.usefixtures("plug_in_only")
def test_counterexample_pooling_can_raise_the_square_root_bound():
    masks, test = np.array([[0, 0], [1, 1]]), np.array([[1, 0], [1, 0]])
    apart, pooled = (
        gb.estimate(masks, gb.stored_losses(train=0 * test, test=test), pool=pool) for pool in ("none", "all")
    )
    assert apart.bounds["square_root"].gap == pytest.approx(0.589, abs=5e-4)
    assert pooled.bounds["square_root"].gap == pytest.approx(0.833, abs=5e-4)
    assert pooled.information["difference"] <= apart.information["difference"] + 1e-7


def test_counterexample_table_1_compares_at_the_wrong_constants():
    risk, square, information, constant = 0.05, 0.004, 0.05, 0.4
    variance = bounds.variance(risk, square, information, constant=constant)
    as_coded = bounds.fast_rate(risk / 0.81, information, constant=constant)
    assert bounds.fast_rate(risk, information, constant=constant) < variance < as_coded
