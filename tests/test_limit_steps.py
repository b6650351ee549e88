"""Each step of the limit, against enumeration or a plain second implementation."""

import itertools

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy.special import xlogy

import genbound_jax as gb
from genbound_jax.core.tables import KINDS
from genbound_jax.uncertainty.clustering import cluster
from genbound_jax.uncertainty.constants import CONSTANTS
from genbound_jax.uncertainty.expectation import expected_bias_and_noise
from genbound_jax.uncertainty.noise import CellSums, by_information, cell_layout, cell_noise, cell_sums
from genbound_jax.uncertainty.runs import RunLayout
from genbound_jax.uncertainty.units import by_unit


def small_units(antithetic, levels):
    masks = gb.draw_design(1, pool_size=10, n=5, k1=2, k2=8, antithetic=antithetic).masks == 1
    first, losses = np.array([0, 0, 3, 4]), np.random.default_rng(0).random((2, 2, 8, 4))
    losses = losses.round() if levels == 2 else losses
    return by_unit(first, losses, RunLayout(masks)), masks[:, :, first], losses


def cell_term(a, b):
    return (xlogy(a, a) + xlogy(b, b) - xlogy(a + b, (a + b) / 2)) / 2


@pytest.mark.parametrize(("antithetic", "levels"), list(itertools.product([True, False], [2, 3])))
def test_units_add_up_to_the_count_tables(antithetic, levels):
    (units, s, losses), cells = small_units(antithetic, levels), cell_layout(levels)
    tables = gb.bounds.count_tables(s.swapaxes(0, 1), *losses.swapaxes(1, 2), grid=levels)
    sums = cell_sums(units, cells)
    np.testing.assert_allclose(sums.tables(cells), tables.counts, atol=1e-5)
    joints = np.concatenate([getattr(tables, kind).counts for kind in KINDS], 1)
    np.testing.assert_allclose(sums.counts, joints, atol=1e-5)

    halves = (cell_sums(units._replace(losses=some), cells) for some in np.split(units.losses, [1], 2))
    mirrored = cell_sums(units._replace(losses=units.losses[::-1, ::-1]), cells)
    for whole, first, rest, ours, plain in zip(sums, *halves, sums.mirrored(cells), mirrored, strict=True):
        np.testing.assert_allclose(whole - first, rest, atol=1e-5)
        np.testing.assert_allclose(ours, plain, atol=1e-5)


def test_noise_is_the_variance_of_each_cell_over_pairs():
    (units, _, _), cells = small_units(True, 2), cell_layout(2)
    total = 0
    for table in units.losses.reshape(2, 2, 4, -1).transpose(3, 0, 2, 1):
        for cell in itertools.product((0, 1), repeat=2):
            inside = (table == cell).all(-1) * 1.0
            if inside.any():
                total += np.var(inside[0] - inside[1], ddof=1) / 4 / (8 * inside.mean())
    noise = by_information(cell_noise(cell_sums(units, cells), paired=True, pooled=False), cells)
    assert noise[KINDS.index("pair")].sum() == pytest.approx(total, rel=1e-5)


def sums_of(first, second, paired):
    """The sums of one cell, for shares at s = 0 and s = 1 of shape (runs, tables)."""
    counts, squares = (np.array([(x**power).sum(0) for x in (first, second)]) for power in (1, 2))
    runs = np.array([[len(first)], [len(second)]]) + 0 * counts
    products = (first * second).sum(0) if paired else 0 * counts[0]
    return CellSums(*(each[:, None, None] for each in (runs, counts, squares, products[None])))


@settings(max_examples=25)
@example(861, (4, 4, True))  # A cell that one of the two runs almost never falls in.
@given(st.integers(0, 10**6), st.sampled_from([(4, 4, True), (2, 2, True), (5, 2, False), (3, 3, False)]))
def test_the_expected_bias_and_noise_are_those_of_every_outcome(seed, sizes):
    rng, (zeros, ones, paired) = np.random.default_rng(seed), sizes
    law = rng.dirichlet(np.full(4, 0.4)).reshape(2, 2)
    rates, shares = np.array([law[1].sum(), law[:, 1].sum()]), rng.uniform(0.05, 1, 2) ** (seed % 2)
    outcomes = np.array(list(itertools.product((0, 1), repeat=zeros + ones))).T
    first, second = outcomes[:zeros], outcomes[zeros:]
    chances = law[first, second].prod(0) if paired else law.sum(1)[first].prod(0) * law.sum(0)[second].prod(0)
    first, second = shares[0] * first, shares[1] * second
    sums = sums_of(first, second, paired)

    average = CellSums._make(each @ chances for each in sums)
    bias, noise = expected_bias_and_noise(average, 1.0, paired=paired)
    read = cell_term(first.mean(0), second.mean(0)) @ chances
    assert bias.item() == pytest.approx(read - cell_term(*rates * shares), abs=1e-6)
    assert noise.item() == pytest.approx(
        cell_noise(sums, paired=paired, pooled=False)[0, 0] @ chances, abs=1e-6
    )


@pytest.mark.parametrize("units", [20, 2400])
def test_with_no_dependence_the_bias_of_a_common_cell_tends_to_its_noise(units):
    """A cell that half of the runs fall in, independently, has the noise 1 / (8 units)."""
    runs, means = np.full((2, 1, 1), units), np.reshape([0.2, 0.8], (2, 1, 1))
    sums = CellSums(runs, runs * means, runs * means, runs[:1] / 4)
    bias, noise = expected_bias_and_noise(sums, 0.0, paired=True)
    assert (bias.item(), noise.item()) == pytest.approx((1 / (8 * units),) * 2, rel=2 / units)


@pytest.mark.parametrize("antithetic", [True, False])
def test_clusters_keep_unlike_tables_apart(antithetic):
    rng, kinds = np.random.default_rng(0), np.arange(300) % 3
    masks = gb.draw_design(0, pool_size=600, n=300, k1=1, k2=60, antithetic=antithetic).masks == 1
    rates = np.array([[0.02, 0.5, 0.02], [0.02, 0.5, 0.9]])[:, None, None, kinds]
    units = by_unit(np.arange(300), rng.random((2, 1, 60, 300)) < rates, RunLayout(masks))
    chances = cluster(rng, units, 2, CONSTANTS, pooled=False).sum(0)
    np.testing.assert_allclose(chances.sum(0), 1, atol=1e-5)
    by_kind = chances @ np.eye(3)[kinds]
    assert by_kind.max(1).sum() > 0.99 * 300
